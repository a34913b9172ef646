"""Notes which tensors and operations of a recorded step are not finite."""

import contextlib
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
from keras import ops

from keras_gradcb._analysis.recording import Port, Probe
from keras_gradcb._backend import backend_module

# Ordered by how likely each is to be a fault. A -Inf is often just a mask.
KINDS: dict[str, Callable] = {"NaN": np.isnan, "Inf": np.isposinf, "-Inf": np.isneginf}
# Low enough to act as a mask, and far from overflowing when it is added to or squared.
_FINITE_MASK = -1e4
_LOWEST_BFLOAT16 = -(2 - 2**-7) * 2.0**127
_LOWEST = [_LOWEST_BFLOAT16, *(float(np.finfo(t).min) for t in ("float16", "float32", "float64"))]


class NonFiniteValues(NamedTuple):
    """The NaN or Inf in some arrays, if they have any."""

    kind: str = ""  # The first of `KINDS` that occurs, or empty if all values are finite.
    rows: tuple[int, ...] = ()  # The rows of the batch that are not finite.
    # These two are set only for a tensor of the recorded step.
    ops_before: int = 0  # How many operations had given NaN or Inf when the tensor passed.
    has_lowest: bool = False  # Whether it holds the lowest number of a float type.


def find_nonfinite(arrays: Iterable[np.ndarray], batch_size: int | None) -> NonFiniteValues:
    """Inspects arrays. Without a `batch_size`, the result names no rows."""
    bad = [array for array in arrays if not np.isfinite(array).all()]
    kinds = (kind for kind, test in KINDS.items() if any(test(array).any() for array in bad))
    return NonFiniteValues(next(kinds, ""), rows_of((~np.isfinite(a) for a in bad), batch_size))


def rows_of(masks: Iterable[np.ndarray], batch_size: int | None) -> tuple[int, ...]:
    """The rows in which any mask is true. Masks whose first axis is not the batch are ignored."""
    batched = (mask for mask in masks if mask.shape[:1] == (batch_size,))
    return tuple(sorted({int(row) for mask in batched for row in np.nonzero(mask)[0]}))


class _NonFiniteOp(NamedTuple):
    """An operation of the framework whose result was NaN or Inf."""

    name: str
    gave_nan: bool
    from_finite: bool  # Whether its inputs were all finite.


class NonFiniteProbe(Probe):
    """Reduces each value and gradient to its `NonFiniteValues`, and lists the failed operations.

    Args:
        batch_size: The number of rows in the batch, if it is known.
        finite_masks: Whether to replace each -inf with a finite number as it passes.
    """

    reads_losses = True

    def __init__(self, batch_size: int | None, finite_masks: bool) -> None:
        self._batch_size, self.finite_masks = batch_size, finite_masks
        self.ops: list[_NonFiniteOp] = []

    def watch(self) -> contextlib.AbstractContextManager[None]:
        self.ops.clear()
        return backend_module("taps").watch_ops(lambda *op: self.ops.append(_NonFiniteOp(*op)))

    def taps_input(self, port: Port) -> bool:
        return True

    def prepare(self, port: Port, tensor: Any) -> Any:
        if not self.finite_masks:
            return tensor
        return ops.where(ops.equal(tensor, -np.inf), ops.cast(_FINITE_MASK, tensor.dtype), tensor)

    def read_value(self, port: Port, value: np.ndarray) -> NonFiniteValues:
        has_lowest = port.is_output and bool(np.isin(value.min(initial=0), _LOWEST))
        found = find_nonfinite([value], self._batch_size)
        return found._replace(ops_before=len(self.ops), has_lowest=has_lowest)

    def read_gradient(self, port: Port, gradient: np.ndarray) -> NonFiniteValues:
        return self.read_value(port, gradient)

    def likeliest_op(self, start: int, end: int | None) -> str | None:
        """The name of the operation to blame, among `ops[start:end]`.

        That is the first to make NaN from finite numbers. A NaN that was made from an Inf is
        blamed on the last operation before it that had finite inputs.
        """
        span = self.ops[start:end]
        if not span:
            return None
        worst = max(span, key=lambda op: (op.from_finite and op.gave_nan, op.gave_nan))
        causes = [op for op in span[: span.index(worst) + 1] if op.from_finite]
        return causes[-1].name if causes else worst.name
