"""See, check and act on the gradients of any Keras 3 `fit`."""

from keras_gradcb._monitor import GradientMonitor
from keras_gradcb._records import GradientReport
from keras_gradcb.callbacks.auto_clip import GradientAutoClip
from keras_gradcb.callbacks.base import GradientCallback
from keras_gradcb.callbacks.history import GradientHistory
from keras_gradcb.callbacks.nan_check import GradientNaNCheck, NonFiniteGradientError
from keras_gradcb.callbacks.norm_stopping import GradientNormStopping
from keras_gradcb.callbacks.printer import GradientPrinter
from keras_gradcb.callbacks.tensorboard import GradientTensorBoard

__version__ = "0.1.0"

__all__ = [
    "GradientAutoClip",
    "GradientCallback",
    "GradientHistory",
    "GradientMonitor",
    "GradientNaNCheck",
    "GradientNormStopping",
    "GradientPrinter",
    "GradientReport",
    "GradientTensorBoard",
    "NonFiniteGradientError",
]
