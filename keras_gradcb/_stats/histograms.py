"""Histograms and norms of NumPy arrays, computed in chunks so that no array is copied whole."""

import math
from collections.abc import Iterable

import numpy as np
from PIL import Image

BINS = 30
# Temporary arrays of this size stay in the CPU's cache.
_CHUNK = 1 << 18
# Up to this size, exact bin edges are worth the time that float64 takes.
_LARGEST_IN_FLOAT64 = 1 << 16
# Values whose range is outside these limits would under- or overflow while binned in float32.
_NARROWEST_RANGE, _WIDEST_RANGE = 1e-30, 1e30


def buckets(low: float, high: float, counts: np.ndarray) -> np.ndarray:
    """A histogram as TensorBoard stores it: a row of left edge, right edge and count for a bin."""
    edges = np.linspace(low, high, BINS + 1)
    return np.stack([edges[:-1], edges[1:], counts], axis=1)


class FiniteValues:
    """The finite elements of an array. Its two histograms share one search for their range."""

    def __init__(self, array: np.ndarray) -> None:
        values = _elements(array)
        self._total = values.size
        low, high = _range(values)
        if not (high - low == 0 or _NARROWEST_RANGE < high - low < _WIDEST_RANGE):
            values = values[np.isfinite(values)].astype(np.float64)
            low, high = _range(values)
        self._low, self._high, self._size, self._chunks = low, high, values.size, _chunks(values)

    @np.errstate(all="ignore")
    def histogram(self) -> np.ndarray | None:
        """The `buckets` of the values, or `None` if there are none."""
        if not self._size:
            return None
        shifted = (chunk - self._low for chunk in self._chunks)
        return buckets(self._low, self._high, self._count(shifted, self._low, self._high))

    @np.errstate(all="ignore")
    def log10_histogram(self) -> tuple[np.ndarray | None, float]:
        """The `buckets` of log10 of the non-zero magnitudes, and the array's share of zeros."""
        largest = max(abs(self._low), abs(self._high))
        if not largest:
            return None, self._size / max(self._total, 1)
        minima, zeros = zip(*map(_smallest_and_zeros, self._chunks), strict=True)
        low, high = math.log(min(minima)), math.log(largest)
        counts = self._count((_log_above(chunk, low) for chunk in self._chunks), low, high)
        # The logarithm of 0 was clipped into the first bin, or into the only one.
        counts[0 if low < high else -1] -= sum(zeros)
        histogram = buckets(math.log10(min(minima)), math.log10(largest), counts)
        return histogram, sum(zeros) / self._total

    def _count(self, shifted: Iterable[np.ndarray], low: float, high: float) -> np.ndarray:
        """`shifted` gives the chunks minus `low`, which are overwritten."""
        if low == high:
            return np.array([0] * (BINS - 1) + [self._size])
        width = high / BINS - low / BINS  # Divided first, as the difference may overflow.
        counts = np.zeros(BINS, np.int64)
        for positions in shifted:
            positions /= width
            bins = positions.clip(0, BINS - 1, out=positions).astype(np.uint8)
            # Pillow counts bytes as they are, where `np.bincount` would widen them to 64 bits.
            counts += Image.frombuffer("L", (len(bins), 1), bins).histogram()[:BINS]
        return counts


@np.errstate(all="ignore")
def relative_change(after: np.ndarray, before: np.ndarray) -> float | None:
    """‖after - before‖ / ‖before‖, or `None` if `before` is all zeros."""
    change = size = 0.0
    for new, old in zip(_chunks(_elements(after)), _chunks(_elements(before)), strict=True):
        difference = new - old
        change += float(np.einsum("i,i", difference, difference))
        size += float(np.einsum("i,i", old, old))
    return math.sqrt(change / size) if size else None


def _elements(array: np.ndarray) -> np.ndarray:
    """The array as a vector. A complex element counts as two: its real and its imaginary part."""
    flat = (np.stack([array.real, array.imag]) if np.iscomplexobj(array) else array).reshape(-1)
    return flat.astype(np.float64) if flat.size <= _LARGEST_IN_FLOAT64 else flat


def _chunks(values: np.ndarray) -> list[np.ndarray]:
    return [values[start : start + _CHUNK] for start in range(0, values.size, _CHUNK)]


def _range(values: np.ndarray) -> tuple[float, float]:
    return (float(values.min()), float(values.max())) if values.size else (0.0, 0.0)


def _log_above(values: np.ndarray, low: float) -> np.ndarray:
    logs = np.abs(values)
    return np.subtract(np.log(logs, out=logs), low, out=logs)


def _smallest_and_zeros(values: np.ndarray) -> tuple[float, int]:
    """The smallest magnitude above 0, and the number of zeros."""
    zeros = int(np.count_nonzero(values == 0))
    if zeros == len(values):
        return math.inf, zeros
    # Magnitudes are ordered as their bits are, and subtracting 1 wraps the zeros to the top.
    # With a mask in its place, the histograms of a sparse gradient take twice as long.
    bits = np.abs(values).view(f"uint{8 * values.itemsize}")
    bits -= 1
    return float((bits.min(keepdims=True) + 1).view(values.dtype)[0]), zeros
