"""Finds the values that an output can take, whatever the weights before it become."""

import contextlib
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np

from keras_gradcb._analysis.recording import Port, Probe, Recorder, anchor_among, depend_on
from keras_gradcb._diagnosis.evidence.graph import Node
from keras_gradcb._diagnosis.evidence.loss_form import without_effects
from keras_gradcb._step import Batch
from keras_gradcb._utils.rounding import significant

_PATTERNS, _SIZES = 6, (1e2, 1e4)
_ROWS = _PATTERNS * len(_SIZES)
# Checks compare the ends with 0, 1 and each other, and a kernel may miss one by its last bits.
_DIGITS = 6
_ROUNDING = 10.0 ** (1 - _DIGITS)
_BOUNDED = 0.02  # An end is a bound if far larger values move it by under this share of the range.
_MOST_ELEMENTS = 1 << 22
_layers = keras.layers
_ACTIVATIONS = _layers.Activation, _layers.Softmax, _layers.ReLU, _layers.LeakyReLU, _layers.ELU


class OutputRange(NamedTuple):
    low: float
    high: float
    sums_to_one: bool

    @property
    def is_zero_to_one(self) -> bool:
        return (self.low, self.high) == (0, 1)

    def covers(self, outputs: np.ndarray) -> bool:
        slack = 0.01 * (self.high - self.low) if math.isfinite(self.high - self.low) else 1e-3
        low, high = self.low - _ROUNDING * abs(self.low), self.high + _ROUNDING * abs(self.high)
        return not ((outputs < low - slack) | (outputs > high + slack)).any()


def sums_to_one(rows: np.ndarray) -> bool:
    return rows.shape[-1] > 1 and rows.min() >= 0 and np.allclose(rows.sum(-1), 1, atol=0.02)


def range_by_activations(node: Node) -> OutputRange | None:
    """The common case, which needs no further step: a Keras layer, and then activations alone."""
    shape, functions = (_ROWS, *node.record.output_shape[1:]), list[Callable]()
    while isinstance(node.operation, _ACTIVATIONS) and len(node.sources) == 1:
        if node.guessed_sources:
            return None
        functions.insert(0, node.operation.call)
        node = node.sources[0]
    if not node.has_kernel or (first := _activation(node.operation)) is None:
        return None

    def tail(value: Any) -> Any:
        for function in [first, *functions]:
            value = function(value)
        return value

    if np.prod(shape) > _MOST_ELEMENTS:
        shape = (_ROWS, *(min(size, 4) for size in shape[1:-1]), shape[-1])
    with contextlib.suppress(Exception):  # An activation of the user's may refuse such values.
        return _range_of(without_effects(tail)(_extremes(shape)))
    return None


def range_by_step(
    model: keras.Model, batch: Batch, node: Node, loss_index: int
) -> OutputRange | None:
    """Runs the step again, with extreme values in place of the last weighted layers' sums."""
    layers = [last.operation for last in node.last_weighted()]
    fewest = _ROWS if len(layers) == 1 else 4 * _ROWS
    rows = (*node.record.output_shape, 0)[0]  # An output of integers has no recorded shape.
    if layers and all(map(_activation, layers)) and rows >= fewest:
        with contextlib.suppress(Exception):  # The user's code may refuse such values.
            outputs = (
                Recorder(model, _ExtremeProbe(layers)).record(batch).losses[loss_index].outputs
            )
            if outputs is not None and len(outputs) == rows:
                return _range_of(outputs.reshape(len(outputs), -1) if outputs.ndim < 2 else outputs)
    return None


def _activation(layer: Any) -> Callable[[Any], Any] | None:
    """What a Keras layer applies to its sums. A user's layer cannot be looked into."""
    layer = layer.layer if isinstance(layer, _layers.TimeDistributed) else layer
    layer = layer.cell if isinstance(layer, _layers.RNN) else layer
    is_known = type(layer).__module__.startswith("keras.") and not isinstance(layer, keras.Model)
    return getattr(layer, "activation", None) or (lambda x: x) if is_known else None


def _extremes(shape: Sequence[int], turn: int = 0) -> np.ndarray:
    """Rows that drive an activation to its ends, also through pooling, at two sizes in turn.

    Layers that meet, as in a product or a distance, must both agree and differ. So with each
    `turn` the first rows stay the same, and later ones are shifted.
    """
    rng = np.random.default_rng(0)
    by_unit, by_element = (rng.choice([-1.0, 1.0], size) for size in (shape[-1], shape[1:]))
    first = np.where(np.arange(shape[-1]) == 0, 1.0, -1.0)
    peak = np.full(shape[1:], -1.0)
    peak.flat[0] = 1.0
    patterns = [
        np.broadcast_to(p, shape[1:]) for p in (1.0, -1.0, first, by_unit, by_element, peak)
    ]
    rows = np.stack([pattern * size for pattern in patterns for size in _SIZES]).astype("float32")
    index = np.arange(shape[0])
    return rows[(index + index // _ROWS * turn * len(_SIZES)) % _ROWS]


def _ends(values: np.ndarray) -> list[float]:
    return [significant(values.min(), _DIGITS), significant(values.max(), _DIGITS)]


@np.errstate(all="ignore")
def _range_of(outputs: np.ndarray) -> OutputRange | None:
    """Even rows come from large values, and odd rows from a hundred times larger ones."""
    if np.isnan(outputs).any():
        return None
    (near_low, near_high), (low, high) = _ends(outputs[0::2]), _ends(outputs[1::2])
    width = near_high - near_low if math.isfinite(near_high - near_low) else 0.0
    return OutputRange(
        low if near_low - low <= _BOUNDED * width else -np.inf,
        high if high - near_high <= _BOUNDED * width else np.inf,
        sums_to_one(outputs),
    )


class _ExtremeProbe(Probe):
    reads_losses = compiles = True

    def __init__(self, layers: list[keras.Layer]) -> None:
        self._layers, self._turns = layers, itertools.count()

    def prepare(self, port: Port, tensor: Any) -> Any:
        layer = port.call.operation
        if not any(layer is other for other in self._layers):
            return tensor
        sums = keras.ops.convert_to_tensor(_extremes(tensor.shape, next(self._turns)), tensor.dtype)
        activation: Any = _activation(layer)
        return depend_on(activation(sums), anchor_among(layer.trainable_weights))
