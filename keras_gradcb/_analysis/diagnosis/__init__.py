"""Says why a model does not train.

`measure` turns a recorded step into a `flow` of layers. `verdict`, its `rules_*` and `advice` turn
that into `records`, and `result` shows them through `plot`, `graph` and `page`.
"""

from keras_gradcb._analysis.diagnosis.records import Finding
from keras_gradcb._analysis.diagnosis.result import Diagnosis
from keras_gradcb._analysis.diagnosis.run import diagnose, diagnose_batch
