"""Records what goes into and comes out of the Keras losses of a step, and checks class labels."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_gradcb._analysis.data import widened
from keras_gradcb._backend import backend_module
from keras_gradcb._backend.taps import TapListener
from keras_gradcb._keras import imported, private
from keras_gradcb._keras.patches import intercept
from keras_gradcb._step import Tensor

_MOST_KEPT = 1 << 22  # Elements of one output, to bound the memory. Of more, some rows are kept.
_NUMBER_TYPES = "float", "bfloat", "int", "uint", "bool"
_LOSSES_ON_LABELS = (
    "sparse_categorical_crossentropy",
    "sparse_categorical_focal_crossentropy",
    "categorical_generalized_cross_entropy",
    "ctc",
)


def keras_function(loss: Any, or_subclass: bool = False) -> str | None:
    """The name of the function behind one of Keras' own losses, or else `None`.

    A user's subclass of such a loss may compute anything, so it counts only with `or_subclass`.
    """
    function: Any = getattr(loss, "fn", None)
    parts = [function] if or_subclass else [function, type(loss)]
    is_keras = all(getattr(part, "__module__", "").startswith("keras.") for part in parts)
    return function.__name__ if is_keras else None


def options_of(loss: keras.Loss) -> dict[str, Any]:
    """The arguments of one of Keras' own losses. `get_config` would import TensorFlow."""
    return private(loss, "_fn_kwargs")


@dataclass(eq=False)
class LossCall:
    """One call of a Keras loss, or one term of `add_loss`. The step fills in the arrays."""

    name: str  # The loss's name, or the path of the layer that called `add_loss`.
    loss: keras.Loss | None = None
    classes: int | None = None  # Set for a loss on integer labels.
    ignored_class: int | None = None
    labels: np.ndarray | None = None
    values: np.ndarray | None = None  # The loss of each row.
    total: np.ndarray | None = None  # The result, with the rows' weights.
    # The arguments, if the loss took a layer's output. Of large ones only some rows are kept.
    targets: np.ndarray | None = None
    outputs: np.ndarray | None = None
    weights: np.ndarray | None = None
    mask: np.ndarray | None = None

    def clear(self) -> None:
        self.labels = self.values = self.total = None
        self.targets = self.outputs = self.weights = self.mask = None

    def invalid_labels(self) -> np.ndarray:
        """Marks the labels that are out of range. It is empty for a loss without labels."""
        return np.zeros(0, bool) if self.labels is None else ~self.are_valid(self.labels)

    def listen(self, field: str, tensor: Tensor, stride: int = 1) -> Tensor:
        """Returns the tensor, and has every `stride`-th row of it stored in the named field."""

        def keep(value: np.ndarray) -> None:
            setattr(self, field, widened(value[::stride] if value.ndim else value).copy())

        taps = backend_module("taps")
        if taps.can_tap(tensor):
            taps.tap(ops.stop_gradient(tensor), TapListener(keep))
        return tensor

    def listen_to_arguments(self, y_true: Any, y_pred: Any, sample_weight: Any = None) -> None:
        stride = math.ceil((math.prod(y_pred.shape) + 1) / _MOST_KEPT)
        mask = imported("get_keras_mask")(y_pred)
        given = {"targets": y_true, "outputs": y_pred, "weights": sample_weight, "mask": mask}
        for field, tensor in given.items():
            dtype = keras.backend.standardize_dtype(tensor.dtype) if ops.is_tensor(tensor) else ""
            if dtype.startswith(_NUMBER_TYPES):
                self.listen(field, ops.cast(tensor, "float32"), stride)

    def run(self, call: Callable, /, y_true: Any, y_pred: Any, *args: Any, **kwargs: Any) -> Tensor:
        """Calls the loss with labels out of range replaced, as some kernels raise on those."""
        loss = self.loss
        if keras_function(loss, or_subclass=True) in _LOSSES_ON_LABELS and ops.is_tensor(y_pred):
            self.classes = y_pred.shape[options_of(loss).get("axis", -1)]
            self.ignored_class = options_of(loss).get("ignore_class")
            labels = self.listen("labels", ops.cast(y_true, "float32"))
            y_true = ops.where(self.are_valid(labels), labels, 0.0)
        unreduced = {(type(loss), "call"): lambda f, *a, **k: self.listen("values", f(*a, **k))}
        with intercept(unreduced):
            return self.listen("total", call(loss, y_true, y_pred, *args, **kwargs))

    def are_valid(self, labels: Tensor) -> Tensor:
        """Marks the labels that this loss accepts. They may be an array or a tensor."""
        in_range = (labels > -1) & (labels < self.classes)
        return in_range if self.ignored_class is None else in_range | (labels == self.ignored_class)
