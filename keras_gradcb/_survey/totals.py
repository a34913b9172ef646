"""Running totals of gradients. They stay on the device, and a batch moves only a small sample."""

import math
from typing import Any

import keras
import numpy as np

from keras_gradcb._backend import backend
from keras_gradcb._survey.magnitudes import Magnitudes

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
        # Not a stride, which could fall in step with a kernel's columns.
        self._random = np.random.default_rng(0)
        positions = [self._sample_positions(size) for size in self._sizes]
        self._positions = [keras.ops.convert_to_tensor(p, "int32") for p in positions]
        self.weights = np.concatenate(
            [
                np.full(len(p), n / max(len(p), 1))
                for p, n in zip(positions, self._sizes, strict=True)
            ]
        )
        self._add = backend().compile(_add)
        self.sums: list[Any] = []
        self.absolutes: list[Any] = []

    def add(self, gradients: list[Any]) -> Any:
        """Returns a sample of the magnitudes, followed by each variable's largest."""
        if not self.sums:
            self.sums, self.absolutes = _zeros(gradients), _zeros(gradients)
        shift = np.array(self._random.integers(1 << 30), np.int32)
        self.sums, self.absolutes, sample = self._add(
            self.sums, self.absolutes, gradients, self._positions, shift
        )
        return sample

    def _sample_positions(self, size: int) -> np.ndarray:
        count = max(_SMALLEST_SAMPLE_OF_VARIABLE, size * _SAMPLE_OF_BATCH // max(self.size, 1))
        return np.sort(self._random.choice(size, min(count, size), replace=False))


def _zeros(gradients: list[Any]) -> list[Any]:
    return [keras.ops.zeros_like(backend().dense(gradient)) for gradient in gradients]


def _add(
    sums: list[Any], absolutes: list[Any], gradients: list[Any], positions: list[Any], shift: Any
) -> tuple[list[Any], list[Any], Any]:
    ops = keras.ops
    sums, absolutes, shift = list(sums), list(absolutes), ops.convert_to_tensor(shift)
    samples, peaks = [], []
    for i, gradient in enumerate(map(backend().dense, gradients)):
        size = math.prod(sums[i].shape)
        if not size:
            continue
        magnitude = abs(gradient)
        sums[i] += gradient
        absolutes[i] += magnitude
        peaks.append(ops.reshape(ops.max(magnitude), [1]))
        if positions[i].shape[0] == size:
            samples.append(ops.reshape(magnitude, [size]))
        else:
            samples.append(
                abs(ops.take(ops.reshape(gradient, [size]), (positions[i] + shift) % size))
            )
    return sums, absolutes, ops.concatenate([ops.cast(part, "float32") for part in samples + peaks])


class Totals:
    """Element-wise totals over batches, by variable name. Call `finish` before reading them."""

    def __init__(self) -> None:
        self.sums: dict[str, np.ndarray] = {}
        self.absolutes: dict[str, np.ndarray] = {}
        self.magnitudes = Magnitudes()
        # A step may reach different variables from batch to batch.
        self._accumulators: dict[tuple[str, ...], _Accumulator] = {}
        self._on_device: tuple[str, ...] = ()
        self._batches = 0
        self._elements = 0
        self._usual_rows = 0
        # The sum of gradient × (rows − usual rows), so that ordinary batches need no third total.
        self._excess: dict[str, Any] = {}

    def add(self, gradients: dict[str, Any], rows: int) -> None:
        names, tensors = tuple(gradients), list(gradients.values())
        if names != self._on_device or self._batches % _BATCHES_ON_DEVICE == 0:
            self.finish()
            self._on_device = names
        if names not in self._accumulators:
            self._accumulators[names] = _Accumulator([backend().dense(t).shape for t in tensors])
        accumulator = self._accumulators[names]
        sample = accumulator.add(tensors)
        self._batches += 1

        self._elements += accumulator.size
        if self._elements <= _COUNTED_IN_FULL:
            for tensor in tensors:
                self.magnitudes.add_all(backend().to_numpy(tensor))
        else:
            values, count = backend().to_numpy(sample), len(accumulator.weights)
            self.magnitudes.add_sample(values[:count], accumulator.weights, float(values.max()))

        self._usual_rows = self._usual_rows or rows
        if rows != self._usual_rows:
            for name, tensor in gradients.items():
                excess = backend().dense(tensor) * float(rows - self._usual_rows)
                self._excess[name] = self._excess.get(name, 0.0) + excess

    def finish(self) -> None:
        """Moves the device's totals into `sums` and `absolutes`."""
        accumulator = self._accumulators.get(self._on_device)
        if accumulator is None:
            return
        pairs = (self.sums, accumulator.sums), (self.absolutes, accumulator.absolutes)
        for totals, tensors in pairs:
            for name, tensor in zip(self._on_device, tensors, strict=False):
                if name not in totals:
                    totals[name] = np.zeros(tuple(tensor.shape))
                totals[name] += backend().to_numpy(tensor)
            tensors.clear()

    def norm_of_weighted_sum(self) -> float:
        """‖Σ rows × gradient‖ over all variables."""
        squares = 0.0
        for name, total in self.sums.items():
            weighted = total * self._usual_rows
            if name in self._excess:
                weighted += backend().to_numpy(self._excess[name])
            squares += float(np.vdot(weighted, weighted))
        return math.sqrt(squares)
