"""Listens to the Keras losses of a recorded step, and checks their class labels."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_gradcb._analysis.data import widened
from keras_gradcb._backend import backend_module
from keras_gradcb._backend.taps import TapListener
from keras_gradcb._keras.patches import intercept
from keras_gradcb._step import Tensor


@dataclass(eq=False)
class LossCall:
    """One call of a Keras loss, or one term of `add_loss`."""

    name: str
    classes: int | None = None  # Set for a loss on integer labels.
    ignored_class: int | None = None
    labels: np.ndarray | None = None
    values: np.ndarray | None = None

    def invalid_labels(self) -> np.ndarray:
        return np.zeros(0, bool) if self.labels is None else ~self._are_valid(self.labels)

    def listen(self, field: str, tensor: Tensor) -> Tensor:
        taps = backend_module("taps")
        if taps.can_tap(tensor):
            listener = TapListener(lambda value: setattr(self, field, widened(value).copy()))
            taps.tap(ops.stop_gradient(tensor), listener)
        return tensor

    def run(
        self, call: Callable, loss: keras.Loss, /, y_true: Any, y_pred: Any, *args: Any, **kw: Any
    ) -> Tensor:
        """Calls the loss with labels out of range replaced, as some kernels raise on those."""
        takes_labels = getattr(loss, "fn", None) is keras.losses.sparse_categorical_crossentropy
        if takes_labels and ops.is_tensor(y_pred):
            self.classes = y_pred.shape[loss.get_config().get("axis", -1)]
            self.ignored_class = loss.get_config().get("ignore_class")
            labels = self.listen("labels", ops.cast(y_true, "float32"))
            y_true = ops.where(self._are_valid(labels), labels, 0.0)
        unreduced = {(type(loss), "call"): lambda f, *a, **k: self.listen("values", f(*a, **k))}
        with intercept(unreduced):
            return call(loss, y_true, y_pred, *args, **kw)

    def _are_valid(self, labels: Tensor) -> Tensor:
        in_range = (labels > -1) & (labels < self.classes)
        return in_range if self.ignored_class is None else in_range | (labels == self.ignored_class)
