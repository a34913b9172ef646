"""Short-lived stand-ins for a model's own functions during a `fit`.

`fit` skips `on_train_end` after an exception, so nothing may wait for that to clean up. Each
stand-in removes itself when it is called, and one that is left behind does no harm.
"""

from collections.abc import Callable
from typing import Any

from keras_gradcb._backend import internals

_INTERFERING = ("make_train_function", "train_on_batch")


class StandIn:
    """Replaces a method or function on one model, until it is called or removed."""

    def __init__(self, model: Any, name: str, function: Callable[..., Any]) -> None:
        self.original = internals.private(model, name)
        self._attributes = vars(model)
        self._name = name
        self._function: Callable[..., Any] | None = function
        self._was_own = name in self._attributes
        self._attributes[name] = self

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        function = self._function or self.original
        self.remove()
        return function(*args, **kwargs)

    def remove(self) -> None:
        """Leaves in place whatever has been assigned since, such as `compile`'s `None`."""
        self._function = None
        if self._attributes.get(self._name) is self:
            if self._was_own:
                self._attributes[self._name] = self.original
            else:
                del self._attributes[self._name]


def arm(model: Any, train: Callable[..., Any], arm_again: Callable[[], None]) -> None:
    """Has the next step of the model's `fit` run `train`.

    Later callbacks come in between. Two of the model's methods would use up or replace our
    `train_function` there, so they run without it, and are followed by `arm_again`.
    """

    def step(*args: Any) -> Any:
        disarm(model)
        return train(*args)

    def unarmed(name: str) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            disarm(model)
            result = getattr(model, name)(*args, **kwargs)
            arm_again()
            return result

        return call

    StandIn(model, "train_function", step)
    for name in _INTERFERING:
        StandIn(model, name, unarmed(name))


def disarm(model: Any) -> None:
    attributes = vars(model)
    for name in ("train_function", *_INTERFERING):
        if isinstance(stand_in := attributes.get(name), StandIn):
            stand_in.remove()
