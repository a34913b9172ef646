"""L2 norms that neither underflow nor overflow, and read the gradients once on an ordinary step."""

import math
from types import ModuleType

import numpy as np

from keras_gradcb._step.ops import Ops
from keras_gradcb._step.records import Tensor

# Below this sum, squares lost to float32 underflow could matter.
_SMALLEST_EXACT_SUM = 1e-24
# Brings any float32 whose square is out of range back into it, without rounding.
_SHIFT = 2.0**80
_LARGEST_FLOAT32 = 3.4e38


def norms_from_squares(ops: Ops, gradients: list[Tensor], squares: Tensor) -> Tensor:
    """Takes the square roots, and reads the gradients again if a sum was out of range.

    An accelerator always reads them again, which is quicker than waiting for the host.
    """
    xp = ops.xp
    tiny, huge = squares < _SMALLEST_EXACT_SUM, xp.isinf(squares)

    def rescaled() -> Tensor:
        one = xp.ones_like(squares)
        factors = xp.where(tiny, one * _SHIFT, xp.where(huge, one / _SHIFT, one))
        sums = ops.rescaled_squares(gradients, squares, factors)
        # XLA turns a constant zero's (0 * shift)² into 0 * shift², which is NaN.
        norms = xp.where(tiny & xp.isnan(sums), squares, xp.sqrt(sums) / factors)
        # A finite gradient must never read as infinite, even if its norm is beyond float32.
        return xp.where(xp.isinf(norms) & xp.isfinite(sums), one * _LARGEST_FLOAT32, norms)

    if ops.cond_blocks():
        return rescaled()
    return ops.cond(xp.any(tiny | huge), rescaled, lambda: xp.sqrt(squares))


def l2_norm(values: Tensor, xp: ModuleType) -> Tensor:
    """The norm of a small vector. Dividing by the largest element keeps the squares in range."""
    largest = xp.max(xp.abs(values))
    unit = xp.where((largest > 0) & xp.isfinite(largest), largest, xp.ones_like(largest))
    return unit * xp.sqrt(xp.sum(xp.abs(values / unit) ** 2))


@np.errstate(all="ignore")
def array_norm(array: np.ndarray) -> float:
    """The norm of an array of any size, which is read once if its squares are in range."""
    flat = array.ravel(order="K")
    square = float(np.vdot(flat, flat).real)
    if _SMALLEST_EXACT_SUM < square < math.inf or not flat.size:
        return math.sqrt(square)
    return float(l2_norm(flat * np.ones(1), np))  # In float64, as the norm may be beyond float32.
