"""Running totals of gradients. They stay on the device, and a batch sends at most a sample."""

import functools
import math
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

import keras
import numpy as np

from keras_gradcb._backend import backend
from keras_gradcb._stats.magnitudes import Magnitudes
from keras_gradcb._step import Tensor, array_norm

# Counting every element would cost as much as the step. So only a survey's first elements are
# all counted, which keeps a short survey exact, and later batches are sampled.
_COUNTED_IN_FULL = 1 << 24
_SAMPLE_OF_BATCH = 1 << 14
_SMALLEST_SAMPLE_OF_VARIABLE = 128
# Float32 sums move into float64 ones this often, before rounding can add up.
_BATCHES_ON_DEVICE = 256


class _Accumulator:
    """The device's totals for one set of variables."""

    def __init__(self, shapes: list[tuple[int, ...]]) -> None:
        self._sizes = [math.prod(shape) for shape in shapes]
        self.size = sum(self._sizes)
        # Random positions, since a stride could hit the same column of a kernel each time.
        self._random = np.random.default_rng(0)
        positions = [self._sample_positions(size) for size in self._sizes]
        self._positions = [keras.ops.convert_to_tensor(p, "int32") for p in positions]
        counts = np.array(list(map(len, positions)))
        self.weights = np.repeat(self._sizes / np.maximum(counts, 1), counts)
        self._add = backend().compile(_add, consumes=2)
        self.sums: list[Any] = []
        self.absolutes: list[Any] = []

    def add(self, gradients: list[Any]) -> Any:
        """Returns a sample of the elements, followed by the extremes that it may lack."""
        if not self.sums:
            dense = list(map(backend().dense, gradients))
            self.sums, self.absolutes = _zeros(dense), _zeros(dense)
        shift = np.array(self._random.integers(1 << 30), np.int32)
        totals = self._add(self.sums, self.absolutes, gradients, self._positions, shift)
        self.sums, self.absolutes, sample = totals
        return sample

    def _sample_positions(self, size: int) -> np.ndarray:
        count = max(_SMALLEST_SAMPLE_OF_VARIABLE, size * _SAMPLE_OF_BATCH // max(self.size, 1))
        return np.sort(self._random.choice(size, min(count, size), replace=False))


def _zeros(gradients: list[Any]) -> list[Any]:
    # From NumPy, since JAX would compile a `zeros_like` for each shape.
    zeros = [np.zeros(g.shape, keras.backend.standardize_dtype(g.dtype)) for g in gradients]
    return [keras.ops.convert_to_tensor(values, values.dtype.name) for values in zeros]


def _add(
    sums: list[Any], absolutes: list[Any], gradients: list[Any], positions: list[Any], shift: Any
) -> tuple[list[Any], list[Any], Any]:
    """The compiled part of `_Accumulator.add`. `shift` moves the sample to other elements."""
    ops = keras.ops
    sums, absolutes, shift = list(sums), list(absolutes), ops.convert_to_tensor(shift)
    samples, extremes = [], []
    for i, gradient in enumerate(map(backend().dense, gradients)):
        size = math.prod(sums[i].shape)
        if not size:
            continue
        sums[i] += gradient
        absolutes[i] += abs(gradient)
        flat = ops.reshape(gradient, [size])
        if positions[i].shape[0] == size:
            samples.append(flat)
        else:
            samples.append(ops.take(flat, (positions[i] + shift) % size))
            extremes.append(ops.stack([ops.min(gradient), ops.max(gradient)]))
    parts = [ops.cast(part, "float32") for part in samples + extremes]
    return sums, absolutes, ops.concatenate(parts)


class Totals:
    """Element-wise totals over batches, by variable name. Call `flush` before reading them."""

    def __init__(self) -> None:
        self.sums: dict[str, np.ndarray] = {}
        self.absolutes: dict[str, np.ndarray] = {}
        self.magnitudes = Magnitudes()
        self._weighted_sums: dict[str, np.ndarray] = {}
        # A step may reach different variables from batch to batch.
        self._accumulators: dict[tuple[str, ...], _Accumulator] = {}
        # The batches summed on the device are equally large, so one factor weights their sum.
        self._names: tuple[str, ...] = ()
        self._rows = 0
        self._batches = 0
        self._elements = 0
        # Read one batch late, so that the host need not wait for the sums.
        self._unread: tuple[Any, np.ndarray] | None = None

    def add(self, gradients: Mapping[str, Any], rows: int) -> None:
        """Adds the gradients of a batch of this many rows."""
        names, tensors = tuple(gradients), list(gradients.values())
        if (names, rows) != (self._names, self._rows) or self._batches == _BATCHES_ON_DEVICE:
            self.flush()
            self._names, self._rows = names, rows
        if names not in self._accumulators:
            self._accumulators[names] = _Accumulator([backend().dense(t).shape for t in tensors])
        accumulator = self._accumulators[names]
        sample = accumulator.add(tensors)
        self._batches += 1

        self._read_sample()
        self._elements += accumulator.size
        if self._elements <= _COUNTED_IN_FULL:
            for tensor in tensors:
                self.magnitudes.add_all(backend().to_numpy(tensor))
        else:
            self._unread = sample, accumulator.weights

    def _read_sample(self) -> None:
        if self._unread is not None:
            (sample, weights), self._unread = self._unread, None
            values = np.abs(backend().to_numpy(sample))
            self.magnitudes.add_sample(values[: len(weights)], weights, float(values.max()))

    def flush(self) -> None:
        """Moves the device's totals into the host's."""
        if not self._batches:
            return
        self._read_sample()
        device = self._accumulators[self._names]
        for name, total, absolute in zip(self._names, device.sums, device.absolutes, strict=True):
            values = backend().to_numpy(total).astype(np.float64)
            if name not in self.sums:
                for totals in (self.sums, self.absolutes, self._weighted_sums):
                    totals[name] = np.zeros(values.shape)
            self.sums[name] += values
            self._weighted_sums[name] += values * self._rows
            self.absolutes[name] += backend().to_numpy(absolute)
        device.sums, device.absolutes, self._batches = [], [], 0

    def norm_of_weighted_sum(self) -> float:
        """‖Σ rows × gradient‖ over all variables."""
        return math.hypot(*map(array_norm, self._weighted_sums.values()))


class MeanGradient:
    """The mean of many steps' gradients, each weighted by its rows."""

    def __init__(self) -> None:
        self._totals: dict[str, Tensor] = {}
        self._rows: Counter[str] = Counter()

    def add(self, gradients: Mapping[str, Tensor], rows: int) -> None:
        totals = list(map(self._totals.get, gradients))
        totals = _weighted_adder()(totals, list(gradients.values()), np.array(rows, np.float32))
        self._totals.update(zip(gradients, totals, strict=True))
        self._rows.update(dict.fromkeys(gradients, rows))

    def norms(self) -> list[float]:
        """The norm of each variable's mean gradient."""
        return [array_norm(backend().to_numpy(t)) / self._rows[n] for n, t in self._totals.items()]


@functools.cache
def _weighted_adder() -> Callable[..., list[Tensor]]:
    def add(totals: list[Tensor], gradients: list[Tensor], weight: Tensor) -> list[Tensor]:
        parts = [backend().times(backend().dense(gradient), weight) for gradient in gradients]
        return [p if total is None else total + p for total, p in zip(totals, parts, strict=True)]

    return backend().compile(add)
