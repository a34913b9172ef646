"""Notices a custom step that trains the model in a way that we cannot intercept."""

import math
import warnings

import keras

from keras_gradcb._backend import backend
from keras_gradcb._backend.protocol import Execution, Runner
from keras_gradcb._keras import optimizers
from keras_gradcb._step import NO_GRADIENTS, StepOutputs


class UnseenUpdates:
    """Compares before and after each step, since callbacks may make updates between steps."""

    def __init__(self, model: keras.Model) -> None:
        self.seen_gradients = False
        self._model = model
        self._ran = False

    def follow(self, runner: Runner) -> None:
        self._step, self._is_eager = runner.step, runner.is_eager
        held = optimizers.optimizers_of(self._model) if self._step.is_custom else []
        # The optimizers that the step has not been seen to use.
        self._unused = [inner for optimizer in held for inner in optimizers.innermost(optimizer)]

    def before_step(self, execution: Execution) -> None:
        self._counts = {optimizer: _count(execution, optimizer) for optimizer in self._unused}
        # An eager step may use its optimizer on some batches only, so one without is no error yet.
        undecided = not self.seen_gradients and self._step.is_custom and self._is_eager
        self._checksums = backend().weight_sizes(self._model) if undecided else []

    def after_step(self, execution: Execution, outputs: StepOutputs) -> None:
        if not outputs.has_gradients:
            self._check_step_without_gradients()
        self.seen_gradients |= outputs.has_gradients
        self._ran = True
        if self._unused:
            self._check_counts(execution)
        if outputs.result.completes_step and not outputs.result.given_norms:
            for rule in filter(lambda rule: rule.needs_optimizer, self._step.plan.rules):
                raise RuntimeError(
                    f"A callback asks for `{rule.name}`, which acts on what a Keras optimizer is "
                    "given, and this `train_step` uses none. Apply the gradients with "
                    "`optimizer.apply`, or do that in the step itself."
                )

    def check_fit(self) -> None:
        if self._ran and not self.seen_gradients and self._model.trainable_weights:
            raise RuntimeError(NO_GRADIENTS)

    def _check_counts(self, execution: Execution) -> None:
        used = self._step.optimizer_names.names
        seen = [inner for optimizer in used for inner in optimizers.innermost(optimizer)]
        self._unused = [optimizer for optimizer in self._unused if optimizer not in seen]
        for optimizer in self._unused:
            if _count(execution, optimizer) > self._counts[optimizer]:
                raise RuntimeError(
                    f"The optimizer '{optimizer.name}' made updates whose gradients could not be "
                    "seen. This happens when `train_step` calls a concrete function, or an "
                    "`apply` that was stored beforehand. Call `optimizer.apply` in the step itself."
                )

    def _check_step_without_gradients(self) -> None:
        if not self._model.trainable_weights:
            if not self._ran:
                message = "The model has no trainable weights, so there are no gradients to watch."
                warnings.warn(message, stacklevel=2)
        elif self._checksums:
            pairs = zip(self._checksums, backend().weight_sizes(self._model), strict=False)
            if any(old != new and not math.isnan(old) for old, new in pairs):
                raise RuntimeError(NO_GRADIENTS)


def _count(execution: Execution, optimizer: keras.Optimizer) -> int:
    """How often the optimizer has been called."""
    if not optimizer.built:
        return 0
    return int(backend().to_numpy(execution.value_of(optimizers.call_counter(optimizer))))
