"""See, check and act on the gradients of any Keras 3 `fit`."""

from keras_gradcb._analysis.compute import compute_gradients
from keras_gradcb._analysis.origin import Origin, locate_nonfinite
from keras_gradcb._analysis.survey.result import GradientSurvey
from keras_gradcb._analysis.survey.run import survey_gradients
from keras_gradcb._analysis.terms.marks import loss_term
from keras_gradcb._analysis.terms.result import LossGradients, loss_gradients
from keras_gradcb._diagnosis import Diagnosis, Evidence, Finding, diagnose
from keras_gradcb._fit.connect import always
from keras_gradcb._fit.request import GradientRequest
from keras_gradcb._fit.run import GradientRun
from keras_gradcb._monitor import GradientMonitor
from keras_gradcb._step import GradientResult
from keras_gradcb._step.records import GradientReport
from keras_gradcb._summary.log import GradientLog, read_log
from keras_gradcb.callbacks.auto_clip import GradientAutoClip
from keras_gradcb.callbacks.backup import GradientBackupAndRestore
from keras_gradcb.callbacks.base import GradientCallback
from keras_gradcb.callbacks.diagnosis import GradientDiagnosis
from keras_gradcb.callbacks.history import GradientHistory
from keras_gradcb.callbacks.nan_check import GradientNaNCheck, NonFiniteGradientError
from keras_gradcb.callbacks.norm_stopping import GradientNormStopping
from keras_gradcb.callbacks.printer import GradientPrinter
from keras_gradcb.callbacks.recovery import DivergenceError, GradientRecovery
from keras_gradcb.callbacks.tensorboard import GradientTensorBoard

__version__ = "0.1.0"

__all__ = [
    "Diagnosis",
    "DivergenceError",
    "Evidence",
    "Finding",
    "GradientAutoClip",
    "GradientBackupAndRestore",
    "GradientCallback",
    "GradientDiagnosis",
    "GradientHistory",
    "GradientLog",
    "GradientMonitor",
    "GradientNaNCheck",
    "GradientNormStopping",
    "GradientPrinter",
    "GradientRecovery",
    "GradientReport",
    "GradientRequest",
    "GradientResult",
    "GradientRun",
    "GradientSurvey",
    "GradientTensorBoard",
    "LossGradients",
    "NonFiniteGradientError",
    "Origin",
    "always",
    "compute_gradients",
    "diagnose",
    "locate_nonfinite",
    "loss_gradients",
    "loss_term",
    "read_log",
    "survey_gradients",
]
