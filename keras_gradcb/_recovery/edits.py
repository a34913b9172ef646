"""Notices a callback that writes the weights between two steps, as for pruning or a new head.

The loss then rises through no fault of the learning rate.
"""

import keras

from keras_gradcb._backend import backend
from keras_gradcb._fit import neighbours


class EditWatch:
    """Each check reads all the weights, so the caller chooses the steps."""

    def __init__(self, model: keras.Model) -> None:
        self._model = model
        self._sizes: list[float] | None = None
        self._is_needed = any(map(_runs_user_code, neighbours.of(model)))

    def remember_weights(self) -> None:
        if self._is_needed and self._sizes is None:
            self._sizes = backend().weight_sizes(self._model)

    def has_seen_edit(self) -> bool:
        """Before a step: whether the weights have changed since they were remembered."""
        before, self._sizes = self._sizes, None
        return before is not None and before != backend().weight_sizes(self._model)


def _runs_user_code(callback: keras.callbacks.Callback) -> bool:
    """In any hook, since weights are mostly edited between epochs."""
    is_built_in = type(callback).__module__.startswith(("keras.src.", "keras_gradcb."))
    return isinstance(callback, keras.callbacks.LambdaCallback) or not is_built_in
