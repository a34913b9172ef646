"""Runs a model's real `train_step` while listening at its optimizers."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import keras

from keras_gradcb._backend.protocol import Backend, StepOutputs, Tensor
from keras_gradcb._keras import internals, optimizers, patches
from keras_gradcb._step.examine import Examination, StateReader
from keras_gradcb._step.losses import LossNotes
from keras_gradcb._step.records import Measurement, Plan
from keras_gradcb._step.row import OptimizerNames, RowFormat, Site
from keras_gradcb._step.state import ModelState

NO_GRADIENTS = """\
The model's `train_step` showed no gradients. Either apply them with a Keras optimizer:

    self.optimizer.apply(gradients, self.trainable_weights)  # `stateless_apply` on JAX

or return them, unscaled and in the order of `trainable_weights`:

    return {"loss": loss, "gradients": gradients}"""

# apply(original, optimizer, *args, **kwargs)
ApplyHandler = Callable[..., Any]


class InstrumentedStep:
    """The instrumented step of one model under one plan. Backends supply the rest."""

    def __init__(
        self,
        backend: Backend,
        model: Any,
        plan: Plan,
        dry_run: bool = False,
        training: bool = True,
        around: Callable[[Callable[[], None]], Any] | None = None,
    ) -> None:
        self.backend = backend
        self.model = model
        self.plan = plan
        self.dry_run = dry_run
        self.optimizer_names = OptimizerNames()
        self.training = training
        self._around = around
        self._sites: dict[tuple, Site] = {}
        self._layouts: dict[str, RowFormat] = {}
        self._keys: dict[tuple, str] = {}

    @functools.cached_property
    def custom_step(self) -> bool:
        return internals.has_custom_step(self.model)

    def take_over_optimizers(self, earlier: "InstrumentedStep") -> None:
        """Names them ahead of the first step, which could not be clipped otherwise."""
        held = optimizers.optimizers_of(self.model)
        used = earlier.optimizer_names.optimizers if self.custom_step else [self.model.optimizer]
        for optimizer in used:
            if optimizer in held:
                self.optimizer_names.index(optimizer)

    @property
    def is_compiled(self) -> bool:
        return bool(self.model.jit_compile and not self.model.run_eagerly)

    def always_written(self, state: ModelState) -> list[Any]:
        """What every step writes, and the guard takes back after a bad one."""
        if not self.plan.guard:
            return []
        return [*state.forward, *state.metrics, *(state.seeds if self.plan.rewind_seeds else ())]

    def begin(self, settings: Tensor, read_state: StateReader = list) -> Examination:
        known = self.optimizer_names, self._sites
        return Examination(self.backend, self.plan, *known, settings, read_state, self.dry_run)

    def run(
        self,
        step: Examination,
        notes: LossNotes,
        batch: Any,
        train_step: Callable[[], Any],
        applies: Mapping[str, ApplyHandler],
        more: patches.Handlers,
    ) -> tuple[Any, Any]:
        """Runs one replica's `train_step`. Returns its result and what `around` gave."""
        step.notes.append(notes)
        step.rows.append(self._count_rows(batch))
        handlers = {**notes.handlers(self.custom_step), **more}
        handlers.update(self._optimizer_handlers(step, notes, applies))
        if not self.training:
            handlers.update(_inference_handlers(self.model))
        with patches.intercept(handlers):
            if self._around is None:
                return train_step(), None
            results: list[Any] = []
            extra = self._around(lambda: results.append(train_step()))
            return results[0], extra

    def take_returned(self, logs: Any) -> tuple[Any, list[Tensor] | None]:
        """Takes `"gradients"` out of a step's logs."""
        if not isinstance(logs, dict) or "gradients" not in logs:
            return logs, None
        logs = dict(logs)
        gradients, weights = logs.pop("gradients"), self.model.trainable_weights
        rule = (
            "The `gradients` that `train_step` returns must be a list with a tensor or `None` "
            f"for each of the {len(weights)} `trainable_weights`, in their order and shapes."
        )
        if not isinstance(gradients, list | tuple):
            raise TypeError(f"{rule} Received: gradients of type {type(gradients).__name__}")
        if len(gradients) != len(weights):
            raise ValueError(f"{rule} Received: {len(gradients)} gradients")
        check_shapes(gradients, weights, rule)
        if all(gradient is None for gradient in gradients):
            raise ValueError(f"{rule} Received: only `None`")
        return logs, list(gradients)

    def conclude(
        self, step: Examination, logs: Sequence[Any], returned: list[Tensor] | None, late: bool
    ) -> Any:
        """Judges a step from each replica's logs. `late`: `apply` may not have seen everything."""
        losses = None
        if late:
            for notes, entry in zip(step.notes, logs, strict=True):
                notes.note_logged_losses(entry)
            losses = [
                n.own_loss(entry if self.custom_step else None)
                for n, entry in zip(step.notes, logs, strict=True)
            ]
        if returned is not None:
            if any(site.accumulated for site in step.sites):
                raise RuntimeError(
                    "`train_step` returns one batch's `gradients`, but its optimizer applies the "
                    "mean of several. Remove the key, and the applied mean is reported."
                )
            step.examine(None, returned, self.model.trainable_weights, losses, returned=True)
            losses = None
        if not step.sites and self.backend.is_tracing() and self.model.trainable_weights:
            raise RuntimeError(NO_GRADIENTS)
        return step.conclude(losses)

    def pack(self, step: Examination, bad: Any, logs: Any, extra: Any = None) -> dict[str, Any]:
        """The step's outputs. The key names their layout, since traces may differ."""
        state, has_loss, row, gradients = step.outputs(bad)
        identity = (*(site.identity for site in step.sites), *(v.path for v in state), has_loss)
        key = self._keys.setdefault(identity, f"layout_{len(self._keys)}")
        if key not in self._layouts:
            self._layouts[key] = RowFormat(self.model, step.sites, state, has_loss)
        return {key: {"logs": logs, "row": row, "gradients": gradients, "extra": extra}}

    def open(self, outputs: Any) -> tuple[RowFormat, dict[str, Any]]:
        key = next(iter(outputs), None) if isinstance(outputs, dict) else None
        if key not in self._layouts:
            raise RuntimeError(
                "The model's `make_train_function` does not run `self.train_step` and return its "
                "result, so no gradients can be seen. Use `GradientMonitor` in a loop of your own."
            )
        return self._layouts[key], outputs[key]

    def unpack(self, outputs: Any, batch: Any = None) -> StepOutputs:
        layout, parts = self.open(outputs)
        row = self.backend.to_numpy(parts["row"])
        return StepOutputs(parts["logs"], layout, row, parts["gradients"], parts["extra"], batch)

    def measure(self, outcome: StepOutputs) -> Measurement:
        values = outcome.row.tolist()
        result = outcome.layout.measurement(values, list(outcome.gradients), self.optimizer_names)
        if result.fault is not None and outcome.unrestored:
            result.fault = dataclasses.replace(result.fault, unrestored=outcome.unrestored)
        return result

    def _count_rows(self, batch: Any) -> Any:
        plain = isinstance(batch, list | tuple) and hasattr(batch[0], "shape")
        for leaf in batch if plain else keras.tree.flatten(batch):
            shape = getattr(leaf, "shape", ())
            if getattr(shape, "rank", 0) is None or len(shape):
                return self.backend.count_rows(leaf)
        return 1

    @functools.cached_property
    def _optimizer_seams(self) -> dict[str, list[patches.Patch]]:
        names = ("apply", "stateless_apply", "scale_loss")
        return {name: patches.overriders(keras.optimizers.Optimizer, name) for name in names}

    def _optimizer_handlers(
        self, step: Examination, notes: LossNotes, applies: Mapping[str, ApplyHandler]
    ) -> patches.Handlers:
        inside = False

        def outermost(handler: ApplyHandler, original: Callable, *args: Any, **kwargs: Any) -> Any:
            nonlocal inside
            # Wrappers such as `LossScaleOptimizer` call further optimizers.
            if inside:
                return original(*args, **kwargs)
            inside = True
            try:
                return handler(original, *args, **kwargs)
            finally:
                inside = False

        def scale_loss(original: Callable, optimizer: Any, loss: Tensor) -> Tensor:
            notes.note_objective(loss, about_to_scale=True)
            if self.dry_run and optimizers.is_dynamic_scaler(optimizer):
                return keras.ops.multiply(loss, step.loss_scale(optimizer))
            return original(optimizer, loss)

        return {
            seam: functools.partial(outermost, handler)
            for name, handler in {**applies, "scale_loss": scale_loss}.items()
            for seam in self._optimizer_seams[name]
        }


def check_shapes(gradients: Sequence[Tensor], variables: Sequence[Any], rule: str) -> None:
    for gradient, variable in zip(gradients, variables, strict=True):
        shape = getattr(gradient, "shape", None)
        if shape is None or getattr(shape, "rank", 0) is None:
            continue
        if len(shape) != len(variable.shape) or any(
            size not in (None, wanted) for size, wanted in zip(shape, variable.shape, strict=True)
        ):
            raise ValueError(
                f"{rule} Received: a gradient of shape {tuple(shape)} for "
                f"'{getattr(variable, 'path', 'a variable')}' of shape {tuple(variable.shape)}"
            )


def _inference_handlers(model: Any) -> patches.Handlers:
    """Turn a step's `training=True` into `False`."""

    def call(original: Callable, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("training"):
            kwargs["training"] = False
        return original(*args, **kwargs)

    return {
        (keras.Layer, "__call__"): call,
        (keras.Layer, "stateless_call"): call,
        (type(model), "compute_loss"): call,
    }
