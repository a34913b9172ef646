"""Runs a model's real train step without training it."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np

from keras_gradcb._analysis.data import preserving_generators
from keras_gradcb._backend import backend, backend_module
from keras_gradcb._keras import internals, optimizers, patches
from keras_gradcb._step import NO_GRADIENTS, Batch, InstrumentedStep, ModelState, Plan, StepOutputs
from keras_gradcb._step.rules import Dry

_MOST_TRIES = 33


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
        share, used = self._scale_share, self._step.optimizer_names.names
        for _ in range(_MOST_TRIES):
            outputs = self._run(batch, share)
            if np.isfinite(outputs.result.global_norm):
                self._scale_share = share
                break
            # Answer an overflow as the loss scaler would. If even a scale of 1 fails, it is real.
            scale = outputs.result.loss_scale or 1.0
            is_dynamic = any(map(optimizers.is_dynamic_scaler, used))
            if not (scale > 1 and outputs.loss_is_finite and is_dynamic):
                break
            share /= min(16.0, scale)
        return outputs

    def _run(self, batch: Batch, scale_share: float) -> StepOutputs:
        step, model = self._step, self._step.model
        if self._function is None:
            self._function = backend_module("dry_run").make_dry_run(step, batch, *self._mode)
            self._preserve(ModelState(step.ops, model))
        if not model.trainable_weights:
            raise ValueError(f"`model` must have trainable weights. Received: model={model!r}")
        # A custom step may write weights itself, and the next batch must not see that.
        with step.ops.preserving(self._weights if step.is_custom else []):
            outputs = self._function(batch, np.array([[scale_share]], np.float32))
        if not outputs.has_gradients:
            raise RuntimeError(NO_GRADIENTS)
        return outputs

    def _preserve(self, state: ModelState) -> None:
        if not backend().writes_in_place:
            self._weights = [*state.weights, *state.optimizer_variables]
        variables = [*state.forward, *state.metrics, *state.seeds, *self._weights]
        self.enter_context(backend().preserving(variables))
        self.enter_context(preserving_generators())
        if internals.global_seed_generator() is None:
            self.callback(internals.drop_global_seed_generator)


def _inference_handlers(model: keras.Model) -> patches.Handlers:
    """Turn a step's `training=True` into `False`."""

    def call(original: Callable, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("training"):
            kwargs["training"] = False
        return original(*args, **kwargs)

    calls = [(keras.Layer, name) for name in ("__call__", "stateless_call")]
    return dict.fromkeys([*calls, (type(model), "compute_loss")], call)
