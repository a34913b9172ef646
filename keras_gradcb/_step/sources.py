"""Where a step's gradients come from, and the names of the optimizers that take them."""

import dataclasses
import functools
import math
from collections.abc import Sequence

import keras
import numpy as np

from keras_gradcb._keras import optimizers
from keras_gradcb._step.ops import Flag, Ops
from keras_gradcb._step.records import Tensor
from keras_gradcb._utils.names import unique

# For floats of each width, the largest number whose square does not overflow.
_LARGEST_SAFE = {bits: math.sqrt(np.finfo(f"float{bits}").max) for bits in (16, 32, 64)}
SETTINGS_COLUMNS = 33  # One for gradients without an optimizer, and one for each optimizer.


@dataclasses.dataclass(frozen=True, eq=False)
class GradientSource:
    """A call of an optimizer's `apply` in the step, or the gradients that the step returns."""

    optimizer: keras.Optimizer | None
    variables: Sequence[keras.Variable]  # Those that have a gradient.
    missing: Sequence[keras.Variable]  # Those whose gradient is `None`.
    accumulated: Sequence[Sequence[int]]  # Positions in `variables`, for each accumulation.
    is_returned: bool

    @functools.cached_property
    def identity(self) -> tuple:
        return (id(self.optimizer), self.is_returned, *map(id, self.variables), len(self.missing))

    @functools.cached_property
    def squared_in_float16(self) -> list[int]:
        """The positions of the variables whose gradient the optimizer squares in float16."""
        positions = [i for i, dtype in enumerate(self._dtypes) if dtype == "float16"]
        is_squared = positions and self.optimizer and optimizers.squares_in(self.optimizer)
        return positions if is_squared else []

    def per_variable(self, by_accumulation: list[Tensor], otherwise: Tensor) -> list[Tensor]:
        """For each variable, the value of the accumulation that it belongs to."""
        values = {p: by_accumulation[i] for i, group in enumerate(self.accumulated) for p in group}
        return [values.get(position, otherwise) for position in range(len(self.variables))]

    def has_safe_squares(self, ops: Ops, norms: Tensor, float16_sizes: Tensor) -> Flag:
        """Whether all gradients are finite, and small enough for the optimizer to square."""
        xp = ops.xp
        limits = self._largest_norms  # As a tensor of the norms' type, unless those are NumPy's.
        safe = xp.all(norms <= (limits if xp is np else ops.times(xp.ones_like(norms), limits)))
        if self.squared_in_float16:
            safe &= xp.all(float16_sizes <= _LARGEST_SAFE[16])
        return safe

    def too_large(self, norms: Sequence[float], float16_sizes: Sequence[float]) -> list[int]:
        """The positions of the variables that fail `has_safe_squares` by size, on the host."""
        is_too_large = np.array(norms) > self._largest_norms
        is_too_large[self.squared_in_float16] |= np.array(float16_sizes) > _LARGEST_SAFE[16]
        return np.flatnonzero(is_too_large).tolist()

    @functools.cached_property
    def _dtypes(self) -> list[str]:
        return [keras.backend.standardize_dtype(variable.dtype) for variable in self.variables]

    @functools.cached_property
    def _largest_norms(self) -> np.ndarray:
        is_wide = np.isin(self._dtypes, ["float64", "complex128"])
        return np.where(is_wide, _LARGEST_SAFE[64], _LARGEST_SAFE[32])


class OptimizerNames:
    """Unique names for a model's optimizers, in the order in which its step first used them."""

    def __init__(self) -> None:
        self.names: dict[keras.Optimizer, str] = {}
        self._columns: dict[str | None, int] = {None: 0}

    def name(self, optimizer: keras.Optimizer) -> str:
        if optimizer not in self.names:
            self.names[optimizer] = unique([*self.names.values(), optimizer.name])[-1]
        return self.names[optimizer]

    def column(self, name: str | None) -> int:
        """The column of the settings that holds this optimizer's numbers.

        It goes by name, because a request may name an optimizer before the step has used it.
        """
        if self._columns.setdefault(name, len(self._columns)) >= SETTINGS_COLUMNS:
            raise RuntimeError(
                f"A callback can clip or limit at most {SETTINGS_COLUMNS - 1} optimizers in a "
                "step. Give these optimizers a `global_clipnorm` instead."
            )
        return self._columns[name]
