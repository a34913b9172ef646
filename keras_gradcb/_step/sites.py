"""The places at which a step hands over gradients, and the optimizers that take them."""

import dataclasses
import functools
import math
from collections.abc import Sequence

import keras
import numpy as np

from keras_gradcb._keras.optimizers import squares_in
from keras_gradcb._step.ops import Flag, Ops
from keras_gradcb._step.records import Tensor
from keras_gradcb._utils.names import unique

# Above these, a square overflows.
_ROOTS = {bits: math.sqrt(np.finfo(f"float{bits}").max) for bits in (16, 32, 64)}
SETTINGS_COLUMNS = 33  # One for gradients without an optimizer, and one for each optimizer.


@dataclasses.dataclass(frozen=True, eq=False)
class Site:
    """A call of `apply` in the step, or the gradients that the step returns."""

    optimizer: keras.Optimizer | None
    variables: Sequence[keras.Variable]
    missing: Sequence[keras.Variable]
    accumulated: Sequence[Sequence[int]]  # Positions in `variables`, for each accumulation.
    returned: bool

    @functools.cached_property
    def identity(self) -> tuple:
        return (id(self.optimizer), self.returned, *map(id, self.variables), len(self.missing))

    @functools.cached_property
    def narrow(self) -> list[int]:
        """Positions in `variables` of those whose gradient gets squared in float16."""
        positions = [i for i, dtype in enumerate(self._dtypes) if dtype == "float16"]
        is_squared = positions and self.optimizer is not None and squares_in(self.optimizer)
        return positions if is_squared else []

    def spread(self, by_accumulation: list[Tensor], otherwise: Tensor) -> list[Tensor]:
        """For each variable, the value of the accumulation that it is in."""
        values = {p: by_accumulation[i] for i, group in enumerate(self.accumulated) for p in group}
        return [values.get(position, otherwise) for position in range(len(self.variables))]

    def has_safe_squares(self, ops: Ops, norms: Tensor, narrow_sizes: Tensor) -> Flag:
        xp = ops.xp
        largest = self._largest_norms  # As a tensor of the norms' type, unless those are NumPy's.
        safe = xp.all(norms <= (largest if xp is np else ops.times(xp.ones_like(norms), largest)))
        return safe & xp.all(narrow_sizes <= _ROOTS[16]) if self.narrow else safe

    def too_large(self, norms: Sequence[float], narrow_sizes: Sequence[float]) -> list[int]:
        """As `has_safe_squares`, on the host: the positions of those that are not."""
        narrow = [i for i, size in zip(self.narrow, narrow_sizes, strict=True) if size > _ROOTS[16]]
        return [*np.flatnonzero(np.array(norms) > self._largest_norms), *narrow]

    @functools.cached_property
    def _dtypes(self) -> list[str]:
        return [keras.backend.standardize_dtype(variable.dtype) for variable in self.variables]

    @functools.cached_property
    def _largest_norms(self) -> np.ndarray:
        wide = np.isin(self._dtypes, ["float64", "complex128"])
        return np.where(wide, _ROOTS[64], _ROOTS[32])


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
        """Where a rule's settings hold this optimizer's number. It may be set before any trace."""
        if self._columns.setdefault(name, len(self._columns)) >= SETTINGS_COLUMNS:
            raise RuntimeError(
                f"A callback can clip or limit at most {SETTINGS_COLUMNS - 1} optimizers in a "
                "step. Give these optimizers a `global_clipnorm` instead."
            )
        return self._columns[name]

    def column_of(self, optimizer: keras.Optimizer | None) -> int:
        return self.column(None if optimizer is None else self.name(optimizer))
