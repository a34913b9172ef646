"""Wraps a callback class's Keras hooks, so that an override needs no `super()` call."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

from keras_gradcb._fit.hook import Hook, join

F = TypeVar("F", bound=Callable[..., None])
_HOOKS = ["on_train_begin", *(name for name in vars(Hook) if name.startswith("on_"))]


def always(hook: F) -> F:
    """Marks a Keras hook of a `GradientCallback` as one that no subclass can switch off.

    A marked hook runs even if a subclass overrides it without calling `super()`. The built-in
    callbacks mark most of theirs. It runs ahead of the override, and but for `on_train_begin` also
    ahead of the unmarked hooks of all gradient callbacks, which therefore see its outcome.

    If several classes of a callback mark the same hook, each runs once, the base class's first.
    So a marked hook should not call `super()`.

    Args:
        hook: The method `on_train_begin`, `on_epoch_begin`, `on_train_batch_begin`,
            `on_train_batch_end`, `on_epoch_end` or `on_train_end`.

    Raises:
        ValueError: If `hook` is any other method.

    Example:

    ```python
    class CountSteps(gradcb.GradientCallback):
        @gradcb.always
        def on_train_begin(self, logs=None):
            self.steps = 0

        def on_gradients(self, report):
            self.steps += 1

    class Greeting(CountSteps):
        def on_train_begin(self, logs=None):
            print("Starting at", self.steps)  # 0, without a call of `super()`.

    model.fit(x, y, callbacks=[Greeting()])
    ```
    """
    if getattr(hook, "__name__", None) not in _HOOKS:
        raise ValueError(f"`always` marks one of {', '.join(_HOOKS)}. Received: hook={hook!r}")
    return cast(F, _MarkedHook(hook))


class _MarkedHook:
    """When its class is created, moves the hook to `_gradcb_<name>`, where no override hides it."""

    def __init__(self, hook: Callable[..., None]) -> None:
        self._hook = hook

    def __set_name__(self, cls: type, name: str) -> None:
        setattr(cls, f"_gradcb_{name}", self._hook)
        setattr(cls, name, _call_next_class(cls, name))


def connect(cls: Any, is_base: bool = False) -> None:
    """Wraps the hooks of `cls` that are not wrapped yet, and lists those marked with `always`."""
    cls._gradcb_marked_hooks = {}
    for name in _HOOKS:
        marked = [vars(base).get(f"_gradcb_{name}") for base in reversed(cls.__mro__)]
        cls._gradcb_marked_hooks[name] = list(filter(None, marked))
        method = _call_next_class(cls, name) if is_base else getattr(cls, name)
        if name in vars(cls) or not hasattr(method, "is_connected"):
            setattr(cls, name, _connected(name, method))


def _call_next_class(cls: Any, name: str) -> Callable[..., Any]:
    """A hook that only calls the next class's, which may be that of a second base."""

    def hook(self: Any, *args: Any, **kwargs: Any) -> Any:
        return getattr(super(cls, self), name)(*args, **kwargs)

    hook.__name__, hook.__qualname__ = name, f"{cls.__qualname__}.{name}"
    return hook


def _connected(name: str, method: Callable[..., Any]) -> Callable[..., Any]:
    # One callback runs the fit's `Hook` and all marked hooks, so that this happens once. The last
    # one prepares the step, after the others have made their changes. The first does the rest, so
    # that all of them see the outcome.
    position = -1 if name == "on_train_batch_begin" else 0
    begins = name == "on_train_begin"

    @functools.wraps(method, updated=())
    def hook(self: Any, *args: Any, **kwargs: Any) -> Any:
        if getattr(type(self), name) is not hook:  # Reached through `super()`.
            return method(self, *args, **kwargs)
        if begins and not hasattr(self._gradcb_hook, "is_monitor"):
            self._gradcb_hook = join(self)
        fit, is_over = self._gradcb_hook, True
        callbacks = [self] if begins or not fit else fit.dispatcher.callbacks
        try:
            if callbacks[position] is self:
                if hasattr(fit, name):
                    getattr(fit, name)(*args, **kwargs)
                for callback in callbacks:
                    for marked in callback._gradcb_marked_hooks[name]:
                        marked(callback, *args, **kwargs)
            result, is_over = method(self, *args, **kwargs), name == "on_train_end"
            return result
        finally:
            if fit and is_over:
                fit.dispatcher.flush()

    vars(hook)["is_connected"] = True
    return hook
