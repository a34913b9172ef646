"""Histograms and sizes of tensors, computed where the tensor lives.

Host memory is read in place with NumPy. On a device the same code runs in `keras.ops`, and only
a range and the bins are moved.
"""

import dataclasses
import functools
import math
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np

from keras_gradcb._backend import backend

BINS = 30
# Temporaries of this size stay in the CPU's cache.
_HOST_CHUNK = 1 << 17
# Up to this size, exact edges are worth the time that float64 takes.
_LARGEST_IN_FLOAT64 = 1 << 16
# Smaller tensors cost less to move than to launch kernels for.
_SMALLEST_ON_DEVICE = 1 << 16


@dataclasses.dataclass(frozen=True)
class Histogram:
    low: float
    high: float
    counts: np.ndarray

    def buckets(self) -> np.ndarray:
        """Rows of left edge, right edge and count, as TensorBoard stores them."""
        edges = np.linspace(self.low, self.high, BINS + 1)
        return np.stack([edges[:-1], edges[1:], self.counts], axis=1)


def as_text(tensor: Any) -> str:
    return np.array2string(backend().to_numpy(tensor))


class Values:
    """A tensor's elements. A complex one counts as two: its real and its imaginary part."""

    def __init__(self, tensor: Any) -> None:
        if not isinstance(tensor, np.ndarray):
            tensor = backend().as_gradient(tensor)
        if "complex" in str(tensor.dtype):
            tensor = backend().to_numpy(tensor)
            tensor = np.stack([tensor.real, tensor.imag])
        elif not isinstance(tensor, np.ndarray):
            tensor = backend().dense(tensor)
            if math.prod(tensor.shape) <= _SMALLEST_ON_DEVICE or backend().on_host(tensor):
                tensor = backend().to_numpy(tensor)
        self.size = math.prod(tensor.shape)
        self._on_host = isinstance(tensor, np.ndarray)
        self._xp: Any = np if self._on_host else keras.ops
        self._all = tensor.reshape(-1) if self._on_host else tensor
        if self.size <= _LARGEST_IN_FLOAT64 and self._on_host:
            self._all = self._all.astype(np.float64)

    @np.errstate(all="ignore")
    def histogram(self) -> Histogram | None:
        """Of the finite values, if there are any."""
        if not self.size:
            return None
        low, high = self._range
        if not self._is_ordinary():
            return self._finite().histogram()
        return Histogram(low, high, self._count(self._chunks(), low, high))

    @np.errstate(all="ignore")
    def log10_histogram(self) -> tuple[Histogram | None, int]:
        """Of the finite, non-zero magnitudes, and the number of zeros."""
        if not self.size:
            return None, 0
        if not self._is_ordinary():
            return self._finite().log10_histogram()
        largest = max(map(abs, self._range))
        if not largest:
            return None, self.size

        smallest, zeros = self._smallest_and_zeros()
        low, high = math.log10(smallest), math.log10(largest)
        logs = (self._xp.log(self._xp.abs(chunk)) for chunk in self._chunks())
        ends = math.log(smallest), math.log(largest)
        counts = self._count(logs, *ends)
        # The logarithm of 0 was clipped into the first bin, or into the only one.
        counts[0 if ends[0] < ends[1] else -1] -= zeros
        return Histogram(low, high, counts), zeros

    @np.errstate(all="ignore")
    def relative_change(self, before: "Values") -> float | None:
        """‖self - before‖ / ‖before‖, or `None` if `before` is all zeros."""
        sums = []
        for new, old in zip(self._chunks(), before._chunks(), strict=True):
            sums += [self._squares(new - old), self._squares(old)]
        change, size = self._fetch(sums).reshape(-1, 2).sum(axis=0)
        return math.sqrt(change / size) if size else None

    @functools.cached_property
    def _range(self) -> tuple[float, float]:
        low, high = self._fetch([self._xp.min(self._all), self._xp.max(self._all)])
        # A device's minimum and maximum may pass over NaN.
        if not self._on_host and self._fetch([self._xp.any(self._xp.isnan(self._all))])[0]:
            return math.nan, math.nan
        return float(low), float(high)

    def _smallest_and_zeros(self) -> tuple[float, int]:
        """The smallest magnitude above zero, and the number of zeros."""
        if self._on_host:
            smallest, zeros = zip(*map(_smallest_and_zeros, self._chunks()), strict=True)
            return min(smallest), sum(zeros)
        ops, is_zero = keras.ops, self._all == 0
        smallest = ops.min(ops.where(is_zero, math.inf, ops.abs(self._all)))
        return self._fetch([smallest])[0], int(self._fetch([ops.count_nonzero(is_zero)])[0])

    def _is_ordinary(self) -> bool:
        """Whether all values are finite, and their own precision is enough to bin them."""
        low, high = self._range
        if self._on_host and self._all.dtype == np.float64:
            return math.isfinite(low) and math.isfinite(high)
        span = high - low
        return span == 0 or 1e-30 < span < 1e30

    def _finite(self) -> "Values":
        values = backend().to_numpy(self._all).reshape(-1)
        return Values(values[np.isfinite(values)].astype(np.float64))

    def _count(self, chunks: Iterator[Any], low: float, high: float) -> np.ndarray:
        if low == high:
            return np.array([0] * (BINS - 1) + [self.size])
        width = high / BINS - low / BINS
        positions = (self._xp.clip((chunk - low) / width, 0, BINS - 1) for chunk in chunks)
        if self._on_host:
            return _bincount(chunk.astype(np.uint8) for chunk in positions)
        counts = backend().bincount(keras.ops.cast(next(positions), "int32"), BINS)
        return backend().to_numpy(counts).astype(np.int64)

    def _chunks(self) -> Iterator[Any]:
        if self._on_host:
            return (self._all[i : i + _HOST_CHUNK] for i in range(0, self.size, _HOST_CHUNK))
        return iter([self._all])

    def _squares(self, values: Any) -> Any:
        return np.einsum("i,i", values, values) if self._on_host else self._xp.sum(values * values)

    def _fetch(self, scalars: list[Any]) -> np.ndarray:
        values = scalars if self._on_host else backend().to_numpy(keras.ops.stack(scalars))
        return np.array(values, np.float64)


def _smallest_and_zeros(values: np.ndarray) -> tuple[float, int]:
    magnitudes = np.abs(values)
    if smallest := magnitudes.min():
        return float(smallest), 0
    zeros = int(np.count_nonzero(magnitudes == 0))
    if zeros == len(values):
        return math.inf, zeros
    # Magnitudes are ordered as their bits are, and subtracting 1 wraps the zeros to the top.
    bits = magnitudes.view(f"uint{8 * values.itemsize}")
    bits -= 1
    return float((bits.min(keepdims=True) + 1).view(values.dtype)[0]), zeros


def _bincount(chunks: Iterator[np.ndarray]) -> np.ndarray:
    counts, pairs = np.zeros(BINS, np.int64), None
    for bins in chunks:
        if len(bins) < _HOST_CHUNK:
            counts += np.bincount(bins, minlength=BINS)
        else:
            # Counting is the slow part, so two bytes are counted as one number.
            more = np.bincount(bins.view(np.uint16), minlength=BINS * 256)
            pairs = more if pairs is None else np.add(pairs, more, out=pairs)
    if pairs is None:
        return counts
    table = pairs.reshape(BINS, 256)[:, :BINS]
    return counts + table.sum(axis=0) + table.sum(axis=1)
