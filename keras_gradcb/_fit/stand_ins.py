"""Short-lived stand-ins for a model's own functions during a `fit`.

`fit` skips `on_train_end` after an exception, so nothing may wait for that to clean up. Each
stand-in removes itself when it is called, and one that is left behind does no harm.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

from keras_gradcb._keras import internals, private


class StandIn:
    """Replaces a method or function on one model, until it is called or removed."""

    def __init__(self, model: Any, name: str, function: Callable[..., Any]) -> None:
        self.original = private(model, name)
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


def replace_next_step(model: Any, train: Callable[..., Any], repeat: Callable[[], None]) -> None:
    """Has the next step of the model's `fit` run `train`.

    Later callbacks come in between. If they call or replace `train_function`, as `train_on_batch`
    and `make_train_function` do, Keras' own function runs, and then `repeat` replaces it again.
    """

    def call_original(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        restore_step(model)
        result = function(*args, **kwargs)
        repeat()
        return result

    def step(*args: Any) -> Any:
        if internals.interrupts_fit(sys._getframe(2)):  # The stand-in's caller.
            return call_original(function, *args)
        restore_step(model)
        return train(*args)

    function = StandIn(model, "train_function", step).original
    make = functools.partial(call_original, model.make_train_function)
    StandIn(model, "make_train_function", make)


def restore_step(model: Any) -> None:
    """Undoes `replace_next_step`."""
    attributes = vars(model)
    for name in "train_function", "make_train_function":
        if isinstance(stand_in := attributes.get(name), StandIn):
            stand_in.remove()
