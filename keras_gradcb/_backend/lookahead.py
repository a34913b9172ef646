"""Reads the next batch while a step runs.

On JAX a plain `fit` never waits for a step, so it prepares batches during earlier steps. We wait
for each step's norms, and would otherwise leave the device idle for as long as a batch takes.
"""

from collections.abc import Iterator
from typing import Any

import keras

_BEGIN_HOOKS = ("on_batch_begin", "on_train_batch_begin")
_GRADIENT_HOOKS = ("gradient_request", "on_gradient_result", "on_gradients")
_END_HOOKS = ("on_batch_end", "on_train_batch_end")


class Lookahead(Iterator):
    """An iterator that can take its next item early."""

    def __init__(self, source: Iterator[Any]) -> None:
        self.source = source
        self.may_fetch = False
        self._items: list[Any] = []
        self._error: Exception | None = None

    def __next__(self) -> Any:
        if self._items:
            return self._items.pop()
        error, self._error = self._error, None
        if error is not None:
            raise error
        return next(self.source)

    def fetch(self) -> None:
        if self.may_fetch and not self._items and self._error is None:
            try:
                self._items.append(next(self.source))
            except Exception as error:  # It is raised in its turn, after this step's report.
                self._error = error


def may_change_data(callback: Any) -> bool:
    """Whether a callback runs the user's code between two batches, which the data may rely on."""
    is_list = isinstance(callback, keras.callbacks.CallbackList)
    if is_list and any(map(may_change_data, callback.callbacks)):
        return True
    # Keras runs an `async_safe` callback's end hooks in a thread, so no data can wait for them.
    ends = () if getattr(callback, "async_safe", False) else _END_HOOKS
    names = *_BEGIN_HOOKS, *_GRADIENT_HOOKS, *ends
    # Look in every base class, since our hooks pass each call on to a second base's.
    owners = map(vars, [callback, *type(callback).__mro__])
    hooks = [attributes[name] for attributes in owners for name in names if name in attributes]
    modules = (getattr(hook, "__module__", None) or "" for hook in hooks)
    return not all(module.startswith(("keras.src.", "keras_gradcb.")) for module in modules)
