"""What a histogram step logs of each gradient and weight, computed where the tensor lives.

On a device, each tensor takes one compiled call that nothing waits for, and one fetch brings all
their results. Tensors in the host's memory are left to NumPy, which needs no compiling.
"""

import functools
import math
import os
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from keras import ops

from keras_gradcb._backend import backend
from keras_gradcb._stats.histograms import BINS, FiniteValues, buckets, relative_change
from keras_gradcb._step import Tensor

# Smaller arrays spend their time in Python, which runs on one core only.
_SMALLEST_FOR_A_THREAD = 1 << 17
_HALF = 1 << 16  # A count leaves the device in two halves, each of which float32 holds exactly.
_PART = 2 + 2 * BINS  # The numbers of one histogram: its range, and the halves of its counts.

# The first part of a tag, to a histogram's buckets, a number, or `None` if there is no value.
Summary = dict[str, np.ndarray | float | None]


class Summaries:
    """Collects one step's summaries of tensors, which are given by their variables' names."""

    def __init__(self, weight_histograms: bool = True) -> None:
        self._weight_histograms = weight_histograms
        self._ready: list[tuple[str, Summary]] = []
        # By float type: a name, a vector on the device, and the function that reads it.
        self._pending: dict[Any, list[tuple[str, Tensor, Callable]]] = {}

    def add_gradients(self, gradients: Mapping[str, Tensor]) -> None:
        """Adds `gradient_histogram`, `gradient_log10` and `gradient_zeros` for each."""
        groups = {name: [gradient] for name, gradient in gradients.items()}
        self._add(groups, _gradient_on_host, _describe_gradient, _read_gradient)

    def add_weights(self, weights: Mapping[str, Sequence[Tensor]]) -> None:
        """Adds `weight_histogram` and `update_ratio` for each.

        Args:
            weights: Name to the value after the update and, if it is known, the one before it.
        """
        self._add(weights, self._weight_on_host, _describe_weight, self._read_weight)

    def take(self) -> dict[str, Any]:
        """Waits for the device, returns all values by tag, and forgets them."""
        ready, pending, self._ready, self._pending = self._ready, self._pending, [], {}
        for entries in pending.values():
            names, vectors, readers = zip(*entries, strict=True)
            numbers = backend().to_numpy(ops.concatenate(list(vectors))).astype(np.float64)
            parts = np.split(numbers, np.cumsum([vector.shape[0] for vector in vectors[:-1]]))
            for name, read, part in zip(names, readers, parts, strict=True):
                ready.append((name, read(part)))
        return {f"{kind}/{name}": summary[kind] for name, summary in ready for kind in summary}

    def _add(
        self, groups: Mapping[str, Sequence], on_host: Callable, describe: Callable, read: Callable
    ) -> None:
        """Summarizes each group with `on_host`, or with `describe` on its device and `read`."""
        large = {}
        for name, group in groups.items():
            tensors = [backend().dense(backend().as_gradient(tensor)) for tensor in group]
            first, size = tensors[0], math.prod(tensors[0].shape)
            if size and not backend().on_host(first) and "complex" not in str(first.dtype):
                vector = _compiled(describe, len(first.shape))(*tensors)
                entry = name, vector, functools.partial(read, size)
                self._pending.setdefault(vector.dtype, []).append(entry)
            elif size >= _SMALLEST_FOR_A_THREAD:
                large[name] = list(map(backend().to_numpy, tensors))
            else:
                self._ready.append((name, on_host(*map(backend().to_numpy, tensors))))
        # Only now, as the work above holds the interpreter's lock, and would stall the threads.
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            summaries = pool.map(lambda arrays: on_host(*arrays), large.values())
            self._ready += zip(large, summaries, strict=True)

    def _weight_on_host(self, after: np.ndarray, before: np.ndarray | None = None) -> Summary:
        histogram = FiniteValues(after).histogram() if self._weight_histograms else None
        ratio = None if before is None else relative_change(after, before)
        return {"weight_histogram": histogram, "update_ratio": ratio}

    def _read_weight(self, size: int, numbers: np.ndarray) -> Summary:
        histogram = _read_histogram(numbers)[0] if self._weight_histograms else None
        change, before = numbers[_PART:].tolist()
        ratio = math.sqrt(change / before) if before else None
        return {"weight_histogram": histogram, "update_ratio": ratio}


def as_text(tensor: Tensor) -> str:
    """A tensor's values, under NumPy's print options."""
    return np.array2string(backend().to_numpy(tensor))


def _gradient_on_host(gradient: np.ndarray) -> Summary:
    values = FiniteValues(gradient)
    histogram, (log10, zeros) = values.histogram(), values.log10_histogram()
    return {"gradient_histogram": histogram, "gradient_log10": log10, "gradient_zeros": zeros}


def _read_gradient(size: int, numbers: np.ndarray) -> Summary:
    histogram, finite = _read_histogram(numbers)
    log10, nonzero = _read_histogram(numbers[_PART:], math.log10)
    zeros = (finite - nonzero) / size
    return {"gradient_histogram": histogram, "gradient_log10": log10, "gradient_zeros": zeros}


@functools.cache
def _compiled(describe: Callable, rank: int) -> Callable:
    """One for each rank, since TensorFlow would relax a shared trace to an unknown rank."""
    return backend().compile(describe)


def _describe_gradient(values: Tensor) -> Tensor:
    """One vector with the histogram of the values, and that of their magnitudes' logarithms."""
    finite, sizes = ops.isfinite(values), ops.abs(values)
    return ops.concatenate([*_bin(values, finite), *_bin(sizes, finite & (sizes > 0), ops.log)])


def _describe_weight(after: Tensor, before: Tensor | None = None) -> Tensor:
    """One vector with the histogram, and the squared norms of the change and of the old value."""
    before = ops.zeros_like(after) if before is None else before
    squares = ops.stack(backend().sums_of_squares([after - before, before]))
    return ops.concatenate([*_bin(after, ops.isfinite(after)), squares])


def _bin(values: Tensor, counted: Tensor, scale: Callable = lambda x: x) -> list[Tensor]:
    """The range of the `counted` values, and their counts in bins of equal width on `scale`.

    Nothing is reshaped, which would gather a sharded tensor.
    """
    # Constants are made on the device, as PyTorch waits for one that comes from the host.
    zero = ops.zeros((), values.dtype)
    low = ops.min(ops.where(counted, values, zero + math.inf))
    high = ops.max(ops.where(counted, values, zero - math.inf))
    first, last = scale(low), scale(high)
    # A power of two that keeps the differences from over- and underflowing.
    unit = ops.where((abs(first) > 1) | (abs(last) > 1), zero + 2.0**-24, zero + 2.0**24)
    positions = (scale(values) * unit - first * unit) / (last * unit - first * unit) * BINS
    # A range of one value gives NaN, and so the last bin.
    positions = ops.where(positions < BINS, ops.floor(abs(positions)), zero + (BINS - 1))
    counts = backend().bincount(ops.where(counted, positions, zero + BINS), BINS + 1)[:BINS]
    halves = [ops.cast(half, values.dtype) for half in (counts // _HALF, counts % _HALF)]
    return [ops.stack([low, high]), *halves]


def _read_histogram(part: np.ndarray, scale: Callable = float) -> tuple[np.ndarray | None, int]:
    """The buckets from what `_bin` returned, if it counted any values, and how many it counted."""
    counts = (part[2 : 2 + BINS] * _HALF + part[2 + BINS : _PART]).astype(np.int64)
    total = int(counts.sum())
    return buckets(scale(part[0]), scale(part[1]), counts) if total else None, total
