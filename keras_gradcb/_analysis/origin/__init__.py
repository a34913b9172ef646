"""Says where a NaN or Inf was born: `search` follows the `damage` back, and gives a `record`."""

from keras_gradcb._analysis.origin.record import Origin
from keras_gradcb._analysis.origin.replay import framework_error, replay
from keras_gradcb._analysis.origin.search import locate_in_batch, locate_nonfinite
