"""Every pairing of the common last activations, losses and kinds of target."""

import itertools
from typing import NamedTuple

import keras
from keras import layers, losses

from .data import cancer, digits, friedman, one_hot, standardized, tags
from .program import Program, compiled

ACTIVATIONS = None, "relu", "sigmoid", "tanh", "softmax"
LOSSES = {
    "mse": losses.MeanSquaredError,
    "binary": losses.BinaryCrossentropy,
    "binary_logits": lambda: losses.BinaryCrossentropy(from_logits=True),
    "categorical": losses.CategoricalCrossentropy,
    "categorical_logits": lambda: losses.CategoricalCrossentropy(from_logits=True),
    "sparse": losses.SparseCategoricalCrossentropy,
    "sparse_logits": lambda: losses.SparseCategoricalCrossentropy(from_logits=True),
}
TARGETS = "binary", "one_hot", "ids", "ids_on_one_unit", "multi_label", "values"


class Cell(NamedTuple):
    activation: str | None
    loss: str
    target: str

    @property
    def task_name(self):
        """Cells with the same name have the same targets, so their scores can be compared."""
        return self.target.removesuffix("_on_one_unit")

    def program(self):
        task = "values" if self.target == "values" else "classes"
        return Program(f"{self.activation} {self.loss} {self.target}", self._build, task=task)

    def _build(self):
        x, y, units = _data(self.target)
        body = [layers.Dense(64, "relu"), layers.Dense(units, self.activation)]
        metric = None if self.target in ("values", "multi_label") else "accuracy"
        return compiled(body, x, y, keras.optimizers.Adam(3e-3), LOSSES[self.loss](), metric)


def cells():
    every = itertools.starmap(Cell, itertools.product(ACTIVATIONS, LOSSES, TARGETS))
    return [cell for cell in every if _keras_accepts_the_shapes(cell)]


def _keras_accepts_the_shapes(cell):
    if "sparse" in cell.loss:
        return cell.target not in ("one_hot", "multi_label")
    return cell.loss == "mse" or cell.target != "ids"


def _data(target):
    """The inputs, the targets, and the number of output units."""
    if target == "binary":
        x, y = cancer(raw=True)
        return standardized(x), y, 1
    if target == "values":
        x, y = friedman()
        return standardized(x), (y[:, None] - 14) / 2, 1
    if target == "multi_label":
        return *tags(), 6
    x, y = digits()
    if target == "one_hot":
        return x, one_hot(y), 10
    return x, y[:, None], 1 if target == "ids_on_one_unit" else 10
