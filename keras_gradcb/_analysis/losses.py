"""Listens to the Keras losses of a recorded step, and checks their class labels."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_gradcb._analysis.data import widened
from keras_gradcb._backend.taps import TapListener, taps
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

    def listen_to_values(self, values: Tensor) -> Tensor:
        _Field(self, "values").listen(values)
        return values

    def run(
        self, call: Callable, loss: keras.Loss, /, y_true: Any, y_pred: Any, *args: Any, **kw: Any
    ) -> Tensor:
        """Calls the loss with labels out of range replaced, as some kernels raise on those."""
        takes_labels = getattr(loss, "fn", None) is keras.losses.sparse_categorical_crossentropy
        if takes_labels and ops.is_tensor(y_pred):
            self.classes = y_pred.shape[loss.get_config().get("axis", -1)]
            self.ignored_class = loss.get_config().get("ignore_class")
            labels = ops.cast(y_true, "float32")
            _Field(self, "labels").listen(labels)
            y_true = ops.where(self._are_valid(labels), labels, 0.0)
        unreduced = {(type(loss), "call"): lambda f, *a, **k: self.listen_to_values(f(*a, **k))}
        with intercept(unreduced):
            return call(loss, y_true, y_pred, *args, **kw)

    def _are_valid(self, labels: Tensor) -> Tensor:
        in_range = (labels > -1) & (labels < self.classes)
        return in_range if self.ignored_class is None else in_range | (labels == self.ignored_class)


@dataclass
class _Field(TapListener):
    record: LossCall
    attribute: str

    def listen(self, tensor: Tensor) -> None:
        if taps().can_tap(tensor):
            taps().tap(ops.stop_gradient(tensor), self)

    def on_value(self, value: np.ndarray) -> None:
        setattr(self.record, self.attribute, widened(value).copy())
