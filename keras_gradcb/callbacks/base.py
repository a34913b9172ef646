"""The base class of all gradient callbacks."""

import functools
from collections.abc import Callable
from typing import Any

import keras
import numpy as np

from keras_gradcb._backend import backend
from keras_gradcb._fit.hook import Hook, join
from keras_gradcb._fit.run import Member
from keras_gradcb._keras import internals
from keras_gradcb._step.records import GradientReport, Measurement, Plan, Wants
from keras_gradcb._utils import arguments


def _on_train_begin(callback: "GradientCallback", logs: Any = None) -> None:
    if callback._model is None:
        raise RuntimeError(
            f"{type(callback).__name__} has no model. Pass it to `fit` or `GradientMonitor`, or "
            "give its `CallbackList` a `model`."
        )
    callback._hook = join(callback, callback._model, callback.params)


def _in_turn(which: str, action: Callable[..., None]) -> Callable[..., None]:
    """Has the `which` ("first" or "last") of a fit's callbacks act for all of them."""

    def act(callback: "GradientCallback", *args: Any, **kwargs: Any) -> None:
        if getattr(callback._hook, which, None) is callback:
            action(callback._hook, *args, **kwargs)

    return act


_PLUMBING: dict[str, Callable[..., None]] = {
    "on_train_begin": _on_train_begin,
    "on_epoch_begin": _in_turn("first", lambda hook, epoch, logs=None: hook.begin_epoch(epoch)),
    "on_train_batch_begin": _in_turn("last", lambda hook, batch, logs=None: hook.arm(batch)),
    "on_train_batch_end": _in_turn(
        "first", lambda hook, batch, logs=None: hook.add_batch_logs(logs)
    ),
    "on_epoch_end": _in_turn("first", lambda hook, epoch, logs=None: hook.end_epoch(logs)),
    "on_train_end": _in_turn("first", lambda hook, logs=None: hook.finish()),
}


def _plumbed(name: str, method: Callable[..., Any]) -> Callable[..., Any]:
    """Adds our part to a Keras hook, so that an override needs no `super()` call."""

    @functools.wraps(method, updated=())
    def hook(self: "GradientCallback", *args: Any, **kwargs: Any) -> Any:
        # Only the outermost override plumbs; the others are reached through `super()`.
        if getattr(type(self), name) is hook and not self._in_monitor:
            _PLUMBING[name](self, *args, **kwargs)
        return method(self, *args, **kwargs)

    return hook


def _plumb(cls: type) -> None:
    for name in _PLUMBING:
        if name in vars(cls) or not hasattr(getattr(cls, name), "_plumbed"):
            hook = _plumbed(name, getattr(cls, name))
            hook._plumbed = True  # type: ignore[attr-defined]
            setattr(cls, name, hook)


class GradientCallback(keras.callbacks.Callback, Member):
    """Base class for callbacks that see the gradients of `fit`.

    Override `on_gradients`. Keras' usual hooks can be overridden too, without calling `super()`.

    Args:
        gradient_freq: Reports hold the gradient arrays on each step divisible by this.
            0, the default, means never.

    Example:

    ```python
    class SpikeAlarm(gradcb.GradientCallback):
        def on_gradients(self, report):
            if report.global_norm > 100:
                print(f"Spike at step {report.step}")

    model.fit(x, y, callbacks=[SpikeAlarm()])
    ```
    """

    # Defaults for a subclass that never calls `super().__init__()`, and for copies.
    gradient_freq = 0
    params: dict | None = None
    _model: Any = None
    _hook: Hook | None = None
    _in_monitor = False
    _transient: tuple[str, ...] = ("_model", "_hook", "_run", "_in_monitor")

    def __init__(self, gradient_freq: int = 0) -> None:
        super().__init__()
        self.gradient_freq = arguments.integer("gradient_freq", gradient_freq, 0)

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        _plumb(cls)

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key not in self._transient}

    def on_gradients(self, report: GradientReport) -> None:
        """Called once a step, in order, right after the step."""

    def set_model(self, model: Any) -> None:
        internals.refuse_keras_2(model)
        super().set_model(model)

    def _say(self, text: str) -> None:
        self._run.say(text)

    def _plan(self) -> Plan:
        return Plan(gradients=bool(self.gradient_freq))

    def _wants(self, step: int, first_in_epoch: bool) -> Wants:
        if self.gradient_freq and step % self.gradient_freq == 0:
            return Wants.GRADIENTS | super()._wants(step, first_in_epoch)
        return super()._wants(step, first_in_epoch)

    def _report(self, measurement: Measurement) -> None:
        if getattr(self.on_gradients, "__func__", None) is GradientCallback.on_gradients:
            return
        m = measurement
        arrays = None
        # A step that ran before `gradient_freq` was set has kept no gradients.
        if m.gradients and self.gradient_freq and m.step % self.gradient_freq == 0:
            arrays = {name: np.array(backend().to_numpy(m.gradients[name])) for name in m.norms}
        # Copies, so that one callback cannot change what the next one sees.
        self.on_gradients(
            GradientReport(
                step=m.step,
                epoch=m.epoch,
                batch=m.batch,
                norms=dict(m.norms),
                global_norm=m.global_norm,
                summed_norm=m.summed_norm,
                gradients=arrays,
                loss=m.loss,
                loss_scale=m.loss_scale,
                nonfinite=m.nonfinite,
                missing=m.missing,
                applied=m.applied,
                optimizer_norms=dict(m.optimizer_norms),
            )
        )


_plumb(GradientCallback)
