"""Finds where a NaN or Inf began.

`locate` has the entry points. They record one step with the `probe`, which notes every tensor that
is not finite, and `search` follows those tensors back to the first.
"""

from keras_gradcb._analysis.origin.locate import framework_error, locate_nonfinite, replay
from keras_gradcb._analysis.origin.search import Origin, locate_in_batch
