"""Runs a model's real train step without training it."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import numpy as np

from keras_gradcb._analysis.saved_state import preserving
from keras_gradcb._backend import backend, backend_module
from keras_gradcb._backend.protocol import Compiled
from keras_gradcb._keras import optimizers, patches
from keras_gradcb._step import (
    NO_GRADIENTS,
    Batch,
    InstrumentedStep,
    ModelState,
    Plan,
    StepOutputs,
    Tensor,
)
from keras_gradcb._step.rules import Dry

# After an overflow the loss scale is divided by this. So many runs bring any float32 down to 1.
_SCALE_STEP, _MOST_RUNS = 16.0, 33


class DryRun(contextlib.ExitStack):
    """A context in which steps run with every update skipped, and which leaves no trace.

    Args:
        training: If false, the step's `training=True` is turned into `False`.
        compiled: Whether the step is compiled as in `fit`, `"briefly"`, or runs eagerly.
        enclose: Makes a context for each call of `train_step`, from the numbers that `run` got.
        around_run: Makes a context for each run. If the step is compiled, `train_step` is called
            only once for all runs, also when the context is entered again.

    Attributes:
        scale_share: The share of the optimizer's loss scale that is used. Overflows lower it.
    """

    def __init__(
        self,
        model: keras.Model,
        training: bool = True,
        compiled: Compiled = False,
        enclose: Callable[[Tensor], contextlib.AbstractContextManager] = contextlib.nullcontext,
        around_run: Callable[[], contextlib.AbstractContextManager] = contextlib.nullcontext,
    ) -> None:
        super().__init__()

        @contextlib.contextmanager
        def around_step(settings: Tensor) -> Iterator[None]:
            handlers = {} if training else _inference_handlers(model)
            with patches.intercept(handlers), enclose(settings[0, 1:]):
                yield

        backend().sync(model)
        plan = Plan((Dry(),), keeps_gradients=True)
        self._step = InstrumentedStep(backend(), model, plan, enclose=around_step)
        self._mode = training, compiled
        self._around_run = around_run
        self._function: Callable[..., StepOutputs] | None = None
        self.scale_share = 1.0
        self._weights: list[keras.Variable] = []

    def __enter__(self) -> "DryRun":
        backend().sync(self._step.model)
        self._is_preserved = False
        return self

    @property
    def optimizers(self) -> tuple[keras.Optimizer, ...]:
        """Those that the step has called."""
        return tuple(self._step.optimizer_names.names)

    def run(self, batch: Batch, numbers: Sequence[float] = ()) -> StepOutputs:
        """The gradients are unscaled, and still on the device."""
        share, used = self.scale_share, self._step.optimizer_names.names
        for _ in range(_MOST_RUNS):
            with self._around_run():
                outputs = self._run(batch, np.array([[share, *numbers]], np.float32))
            if np.isfinite(outputs.result.global_norm):
                self.scale_share = share
                break
            # Handle an overflow as the loss scaler would. If even a scale of 1 fails, it is real.
            scale = outputs.result.loss_scale or 1.0
            is_dynamic = any(map(optimizers.is_dynamic_scaler, used))
            if not (scale > 1 and outputs.loss_is_finite and is_dynamic):
                break
            share /= min(_SCALE_STEP, scale)
        return outputs

    def _run(self, batch: Batch, settings: np.ndarray) -> StepOutputs:
        step, model = self._step, self._step.model
        if self._function is None:
            self._function = backend_module("dry_run").make_dry_run(step, batch, *self._mode)
        if not self._is_preserved:
            state, self._is_preserved = ModelState(step.ops, model), True
            if not step.ops.writes_in_place:  # Otherwise the backend puts back what is written.
                self._weights = [*state.weights, *state.optimizer_variables]
            variables = [*state.forward, *state.metrics, *state.seeds, *self._weights]
            self.enter_context(preserving(model, variables))
        if not model.trainable_weights:
            raise ValueError(f"`model` must have trainable weights. Received: model={model!r}")
        # A custom step may write weights itself, and the next batch must not see that.
        with step.ops.preserving(self._weights if step.is_custom else []):
            outputs = self._function(batch, settings)
        if not outputs.has_gradients:
            raise RuntimeError(NO_GRADIENTS)
        return outputs


def _inference_handlers(model: keras.Model) -> patches.Handlers:
    """Turn a step's `training=True` into `False`."""

    def call(original: Callable, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("training"):
            kwargs["training"] = False
        return original(*args, **kwargs)

    calls = [(keras.Layer, name) for name in ("__call__", "stateless_call")]
    return dict.fromkeys([*calls, (type(model), "compute_loss")], call)
