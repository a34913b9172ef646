"""Wraps a callback class's Keras hooks, so that an override needs no `super()` call."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

from keras_gradcb._fit.hook import Hook, join

F = TypeVar("F", bound=Callable[..., None])
_HOOKS = ["on_train_begin", *(name for name in vars(Hook) if name.startswith("on_"))]


def always(hook: F) -> F:
    """Marks a built-in's Keras hook as one to run ahead of any override and any other callback.

    `connect` moves it to the name `_gradcb_<hook>`, where no subclass hides it.
    """
    vars(hook)["runs_always"] = True
    return hook


def connect(cls: type, is_base: bool = False) -> None:
    for name in _HOOKS:
        method = getattr(cls, name)
        if is_marked := name in vars(cls) and hasattr(method, "runs_always"):
            setattr(cls, f"_gradcb_{name}", method)
        if is_base or is_marked:
            method = _passing_on(cls, name)
        if name in vars(cls) or not hasattr(method, "is_connected"):
            setattr(cls, name, _connected(name, method))


def _passing_on(cls: Any, name: str) -> Callable[..., Any]:
    """Calls the next class's hook, which may be that of a second base."""

    @functools.wraps(getattr(cls, name), ("__name__", "__qualname__", "__doc__"), ())
    def hook(self: Any, *args: Any, **kwargs: Any) -> Any:
        return getattr(super(cls, self), name)(*args, **kwargs)

    return hook


def _connected(name: str, method: Callable[..., Any]) -> Callable[..., Any]:
    # One callback runs the fit's `Hook`, so that happens once. The last one arms the step, after
    # the others have had their say. The first does the rest, so that all of them see the outcome.
    position, built_in = -1 if name == "on_train_batch_begin" else 0, f"_gradcb_{name}"
    begins = name == "on_train_begin"

    @functools.wraps(method, updated=())
    def hook(self: Any, *args: Any, **kwargs: Any) -> Any:
        if getattr(type(self), name) is not hook:  # Reached through `super()`.
            return method(self, *args, **kwargs)
        if begins and not self._gradcb_in_monitor:
            self._gradcb_hook = join(self)
        fit, is_over = self._gradcb_hook, True
        callbacks = [self] if begins or not fit else fit.dispatcher.callbacks
        try:
            if callbacks[position] is self:
                if hasattr(fit, name):
                    getattr(fit, name)(*args, **kwargs)
                for callback in callbacks:
                    if hasattr(callback, built_in):
                        getattr(callback, built_in)(*args, **kwargs)
            result, is_over = method(self, *args, **kwargs), name == "on_train_end"
            return result
        finally:
            if fit and is_over:
                fit.dispatcher.flush()

    vars(hook)["is_connected"] = True
    return hook
