"""Runs a model's real train step without training it."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np

from keras_gradcb._analysis.data import preserving_generators
from keras_gradcb._backend import backend, backend_module
from keras_gradcb._keras import internals, optimizers, patches
from keras_gradcb._step import (
    NO_GRADIENTS,
    Batch,
    InstrumentedStep,
    ModelState,
    Plan,
    StepOutputs,
    preserving,
)
from keras_gradcb._step.rules import Dry

_MOST_RETRIES = 32


class DryRun(contextlib.ExitStack):
    """A context in which steps run with every update withheld, and which leaves no trace.

    `enclose` gives a context for each run of `train_step` itself.
    """

    def __init__(
        self,
        model: keras.Model,
        training: bool = True,
        compiled: bool = False,
        enclose: Callable[[], contextlib.AbstractContextManager] = contextlib.nullcontext,
    ) -> None:
        super().__init__()

        @contextlib.contextmanager
        def around_step() -> Iterator[None]:
            with patches.intercept({} if training else _inference_handlers(model)), enclose():
                yield

        backend().sync(model)
        plan = Plan((Dry(),), keeps_gradients=True)
        self._step = InstrumentedStep(backend(), model, plan, enclose=around_step)
        self._mode = training, compiled
        self._function: Callable[..., StepOutputs] | None = None
        self._scale_share = 1.0
        self._weights: list[keras.Variable] = []

    def run(self, batch: Batch) -> StepOutputs:
        """The gradients are unscaled, and still on the device."""
        share = self._scale_share
        outputs = self._run(batch, share)
        # Answer an overflow as the loss scaler would. If even a scale of 1 fails, it is real.
        for _ in range(_MOST_RETRIES):
            if not self._overflowed(outputs):
                break
            share /= min(16.0, outputs.result.loss_scale or 1.0)
            outputs = self._run(batch, share)
        if np.isfinite(outputs.result.global_norm):
            self._scale_share = share
        return outputs

    def _overflowed(self, outputs: StepOutputs) -> bool:
        return (
            any(map(optimizers.is_dynamic_scaler, self._step.optimizer_names.names))
            and not np.isfinite(outputs.result.global_norm)
            and outputs.loss_is_finite
            and (outputs.result.loss_scale or 1.0) > 1
        )

    def _run(self, batch: Batch, scale_share: float) -> StepOutputs:
        step, model = self._step, self._step.model
        if self._function is None:
            self._function = backend_module("dry_run").make_dry_run(step, batch, *self._mode)
            self._preserve(ModelState(step.ops, model))
        if not model.trainable_weights:
            raise ValueError(f"`model` must have trainable weights. Received: model={model!r}")
        # A custom step may write weights itself, and the next batch must not see that.
        with preserving(step.ops, self._weights if step.is_custom else []):
            outputs = self._function(batch, np.array([[scale_share]], np.float32))
        if not outputs.has_gradients:
            raise RuntimeError(NO_GRADIENTS)
        return outputs

    def _preserve(self, state: ModelState) -> None:
        if not backend().writes_in_place:
            self._weights = [*state.weights, *state.optimizer_variables]
        variables = [*state.forward, *state.metrics, *state.seeds, *self._weights]
        self.enter_context(preserving(backend(), variables))
        self.enter_context(preserving_generators())
        if internals.global_seed_generator() is None:
            self.callback(internals.drop_global_seed_generator)


def _inference_handlers(model: keras.Model) -> patches.Handlers:
    """Turn a step's `training=True` into `False`."""

    def call(original: Callable, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("training"):
            kwargs["training"] = False
        return original(*args, **kwargs)

    calls = (
        (keras.Layer, "__call__"),
        (keras.Layer, "stateless_call"),
        (type(model), "compute_loss"),
    )
    return dict.fromkeys(calls, call)
