"""Percentiles of a stream of magnitudes, in constant memory."""

import math

import numpy as np

# A float32's exponent and first five mantissa bits name its bin, which is at most 3.2% wide.
_DROPPED_BITS = 18
_BINS = 1 << (31 - _DROPPED_BITS)
# Temporaries of this size stay in the CPU's cache.
_CHUNK = 1 << 16
_STANDARD_ERRORS = 2


class Magnitudes:
    """Counts finite values by magnitude. A sampled value stands for several."""

    def __init__(self) -> None:
        self.largest = 0.0
        self._counts = np.zeros(_BINS)
        self._variances = np.zeros(_BINS)

    def add_all(self, values: np.ndarray) -> None:
        """Counts every element."""
        flat = values.reshape(-1)
        for start in range(0, len(flat), _CHUNK):
            chunk = np.abs(flat[start : start + _CHUNK])
            self._counts += np.bincount(_bins(chunk), minlength=_BINS)
            self.largest = max(self.largest, float(chunk.max()))

    def add_sample(self, magnitudes: np.ndarray, weights: np.ndarray, largest: float) -> None:
        """Each of `magnitudes` stands for its weight in values, none of them above `largest`."""
        bins = _bins(magnitudes)
        self._counts += np.bincount(bins, weights, _BINS)
        self._variances += np.bincount(bins, weights * (weights - 1), _BINS)
        self.largest = max(self.largest, largest)

    def percentile(self, percent: float) -> tuple[float, float, float]:
        """The estimate, then the lowest and highest value that the sampling error allows."""
        if percent == 100:
            return self.largest, self.largest, self.largest
        below = np.cumsum(self._counts)
        rank = (below[-1] - 1) * percent / 100
        index = int(np.searchsorted(below, rank, side="right"))
        tail = self._variances[index:] if percent > 50 else self._variances[: index + 1]
        # The sample may have missed the tail altogether, so allow for one sampled value more.
        missed = (self._variances.sum() / below[-1]) ** 2
        error = _STANDARD_ERRORS * math.sqrt(tail.sum() + missed)
        return self._at(below, rank), self._at(below, rank - error), self._at(below, rank + error)

    def _at(self, below: np.ndarray, rank: float) -> float:
        """The value of this rank, interpolated between neighbours as by `numpy.percentile`."""
        if rank >= below[-1] - 1:
            return self.largest
        whole, share = divmod(max(rank, 0.0), 1)
        indices = np.searchsorted(below, [whole, whole + 1], side="right").astype(np.int32)
        middles = ((indices << _DROPPED_BITS) | (1 << _DROPPED_BITS - 1)).view(np.float32)
        low, high = np.where(indices == 0, 0.0, np.minimum(middles, self.largest)).tolist()
        return low + (high - low) * float(share)


def _bins(magnitudes: np.ndarray) -> np.ndarray:
    return magnitudes.astype(np.float32, copy=False).view(np.int32) >> _DROPPED_BITS
