"""Notices a custom step that trains the model out of our sight."""

import math
import warnings
from collections.abc import Callable
from typing import Any

from keras_gradcb._backend import backend
from keras_gradcb._backend.protocol import Execution, StepOutputs
from keras_gradcb._keras import optimizers
from keras_gradcb._step.instrumented import NO_GRADIENTS, InstrumentedStep


class UnseenUpdates:
    """Looks before and after each step, since callbacks may make updates of their own."""

    def __init__(self, model: Any) -> None:
        self.seen_gradients = False
        self._model = model
        self._ran = False
        self._idle: list[Any] = []

    def follow(self, watcher: InstrumentedStep) -> None:
        self._watcher = watcher
        held = optimizers.optimizers_of(self._model) if watcher.custom_step else []
        self._idle = [inner for optimizer in held for inner in optimizers.innermost(optimizer)]

    def checked(
        self, execution: Execution, run: Callable[[], list[StepOutputs]]
    ) -> list[StepOutputs]:
        counts = {optimizer: _count(execution, optimizer) for optimizer in self._idle}
        # An eager step may use its optimizer on some batches only, so one without is no error yet.
        undecided = not self.seen_gradients and self._watcher.custom_step and execution.is_eager
        fingerprint = self._fingerprint() if undecided else None
        outcomes = run()
        if outcomes and not outcomes[-1].layout.sites:
            self._check_step_without_gradients(fingerprint)
        elif outcomes:
            self.seen_gradients = True
        self._ran |= bool(outcomes)
        if counts:
            self._check_counts(execution, counts)
        return outcomes

    def check_fit(self) -> None:
        if self._ran and not self.seen_gradients and self._model.trainable_weights:
            raise RuntimeError(NO_GRADIENTS)

    def _check_counts(self, execution: Execution, counts: dict[Any, int]) -> None:
        used = self._watcher.optimizer_names.optimizers
        seen = [inner for optimizer in used for inner in optimizers.innermost(optimizer)]
        self._idle = [optimizer for optimizer in self._idle if optimizer not in seen]
        for optimizer in self._idle:
            if _count(execution, optimizer) > counts[optimizer]:
                raise RuntimeError(
                    f"The optimizer '{optimizer.name}' made updates whose gradients could not be "
                    "seen. This happens when `train_step` calls a concrete function, or an "
                    "`apply` that was stored beforehand. Call `optimizer.apply` in the step itself."
                )

    def _fingerprint(self) -> list[float]:
        backend().sync(self._model)
        weights = [backend().as_gradient(v) for v in self._model.trainable_weights]
        sums = backend().sums_of_squares(weights) if weights else []
        return [float(backend().to_numpy(value)) for value in sums]

    def _check_step_without_gradients(self, fingerprint: list[float] | None) -> None:
        if not self._model.trainable_weights:
            if not self._ran:
                warnings.warn(
                    "The model has no trainable weights, so there are no gradients to watch.",
                    stacklevel=2,
                )
        elif fingerprint and any(
            old != new and not math.isnan(old)
            for old, new in zip(fingerprint, self._fingerprint(), strict=False)
        ):
            raise RuntimeError(NO_GRADIENTS)


def _count(execution: Execution, optimizer: Any) -> int:
    if not optimizer.built:
        return 0
    return int(backend().to_numpy(execution.value_of(optimizers.call_counter(optimizer))))
