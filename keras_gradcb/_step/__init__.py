"""The instrumented train step, written once for all backends."""

from keras_gradcb._step.examine import StepRun, UpdateDecision, WrittenState
from keras_gradcb._step.instrumented import NO_GRADIENTS, InstrumentedStep, Packed
from keras_gradcb._step.norms import array_norm
from keras_gradcb._step.ops import Flag, Holder, NativeState, Ops
from keras_gradcb._step.records import Batch, GradientResult, SkippedBatch, StepOutputs, Tensor
from keras_gradcb._step.rules import Plan
from keras_gradcb._step.sources import OptimizerNames
from keras_gradcb._step.state import ModelState
