"""L2 norms that neither underflow nor overflow, at the price of one read on an ordinary step."""

from collections.abc import Sequence

from keras_gradcb._backend.protocol import Backend, Tensor

# Below this sum, squares lost to float32 underflow could matter.
_SMALLEST_EXACT_SUM = 1e-24
# Brings any float32 whose square is out of range back into it, without rounding.
_SHIFT = 2.0**80


def norms_from_squares(backend: Backend, gradients: Sequence[Tensor], squares: Tensor) -> Tensor:
    """Takes the roots, and reads the gradients again only if a sum was out of range."""
    xp = backend.xp
    tiny, huge = squares < _SMALLEST_EXACT_SUM, xp.isinf(squares)

    def rescaled() -> Tensor:
        one = xp.ones_like(squares)
        factors = xp.where(tiny, one * _SHIFT, xp.where(huge, one / _SHIFT, one))
        sums = backend.rescaled_squares(gradients, squares, factors)
        # XLA turns a constant zero's (0 * shift)² into 0 * shift², which is NaN.
        norms = xp.where(tiny & xp.isnan(sums), squares, xp.sqrt(sums) / factors)
        # A finite gradient must never read as infinite, even if its norm is beyond float32.
        return xp.where(xp.isinf(norms) & xp.isfinite(sums), one * 3.4e38, norms)

    return backend.cond(xp.any(tiny | huge), rescaled, lambda: xp.sqrt(squares))


def global_norm(backend: Backend, norms: Tensor) -> Tensor:
    xp = backend.xp
    largest = xp.max(norms)
    unit = xp.where(largest > 0, largest, xp.ones_like(largest))
    return unit * xp.sqrt(xp.sum((norms / unit) ** 2))
