"""The one small vector that a step moves to the host, and how to read it.

A row is the step's header, one flag for each watched state variable, and then a part for each
site: the site's header, a `due` flag for each of its accumulations, one norm a variable, and
the size of each float16 gradient that the optimizer is going to square.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

from keras_gradcb._keras.internals import native
from keras_gradcb._keras.optimizers import squares_in
from keras_gradcb._step.records import Fault, Measurement
from keras_gradcb._utils.names import name_variables, unique

STEP_BAD, STEP_BAD_LOSS, STEP_LOSS, STEP_ROWS, STEP_HEADER = range(5)
CALLS, APPLIED, BAD, BAD_LOSS, SCALE, SITE_HEADER = range(6)

_LARGEST_NORM = math.sqrt(np.finfo(np.float32).max)
_LARGEST_FLOAT64_NORM = math.sqrt(np.finfo(np.float64).max)
LARGEST_FLOAT16_SIZE = math.sqrt(np.finfo(np.float16).max)


def _is_float16(variable: Any) -> bool:
    return keras.backend.standardize_dtype(variable.dtype) == "float16"


def _largest_norm(variable: Any) -> float:
    """Above this, the gradient's square overflows in the optimizer."""
    is_wide = any(name in str(variable.dtype) for name in ("float64", "complex128"))
    return _LARGEST_FLOAT64_NORM if is_wide else _LARGEST_NORM


@dataclasses.dataclass(frozen=True, eq=False)
class Site:
    """A place in the step that hands over gradients: an `apply`, or the returned logs."""

    optimizer: Any
    variables: Sequence[Any]
    missing: Sequence[Any]
    accumulated: Sequence[Sequence[int]]  # Positions in `variables`, for each accumulation.
    returned: bool = False

    @functools.cached_property
    def narrow(self) -> list[int]:
        """Positions in `variables` of those whose gradient gets squared in float16."""
        positions = [i for i, v in enumerate(self.variables) if _is_float16(v)]
        is_squared = positions and self.optimizer is not None and squares_in(self.optimizer)
        return positions if is_squared else []

    @functools.cached_property
    def identity(self) -> tuple:
        return (id(self.optimizer), self.returned, *map(id, self.variables), len(self.missing))

    @functools.cached_property
    def largest_norms(self) -> np.ndarray:
        return np.array([_largest_norm(variable) for variable in self.variables])


@dataclasses.dataclass(slots=True)
class _Part:
    """A site's share of one row."""

    site: Site
    header: list[float]
    norms: dict[str, float]
    pending: list[str]  # Names that are still accumulating.
    gradients: dict[str, Any]
    narrow_sizes: list[float]


class RowFormat:
    """The shape of the rows that one trace of the step gives."""

    def __init__(self, model: Any, sites: list[Site], state: list[Any], has_loss: bool) -> None:
        self.sites = sites
        self._model = model
        self._state = state
        self._has_loss = has_loss

    @functools.cached_property
    def _names(self) -> dict[int, str]:
        handed = [v for site in self.sites for v in [*site.variables, *site.missing]]
        names = name_variables(self._model, [*handed, *self._state])
        # A step may hand over the framework's variable instead of Keras' wrapper.
        for variable in self._model.weights:
            raw = id(native(variable))
            if raw in names:
                names[raw] = names[id(variable)]
        return names

    @functools.cached_property
    def variables(self) -> dict[str, Any]:
        """Name to variable, in the order of reports."""
        handed = [v for site in self.sites for v in [*site.variables, *site.missing]]
        variables: dict[str, Any] = {}
        for variable in [*self._model.trainable_weights, *handed]:
            variables.setdefault(self._names[id(variable)], variable)
        return variables

    @functools.cached_property
    def _site_names(self) -> list[list[str]]:
        return [[self._names[id(v)] for v in site.variables] for site in self.sites]

    @functools.cached_property
    def _is_one_ordered_site(self) -> bool:
        return self._site_names == [list(self.variables)]

    def measurement(
        self, values: list[float], gradients: Sequence[Any], optimizer_names: "OptimizerNames"
    ) -> Measurement:
        parts = self._parts(values, gradients)
        shown = [part for part in parts if part.site.returned] or parts
        updates = [part for part in parts if not part.site.returned] or parts

        norms, tensors = self._merge(shown)
        summed_norm = sum(norms.values())
        nonfinite: tuple[str, ...] = ()
        if not math.isfinite(summed_norm):
            nonfinite = tuple(name for name, norm in norms.items() if not math.isfinite(norm))

        applied_norms = optimizer_norms = _by_optimizer(updates, optimizer_names)
        if shown and shown[0].site.returned:
            optimizer_norms = _by_optimizer(updates, optimizer_names, norms)

        applied = all(part.header[APPLIED] for part in updates)
        # A batch that an accumulating optimizer never saw leaves its step pending.
        dropped = not applied and any(part.site.accumulated for part in updates)
        missing = {self._names[id(v)] for part in shown for v in part.site.missing} - norms.keys()
        return Measurement(
            completes_step=bool(norms) and not dropped,
            applied=applied,
            norms=norms,
            global_norm=_global_norm(norms),
            summed_norm=summed_norm,
            optimizer_norms=optimizer_norms,
            applied_norms=applied_norms,
            repeated_updates=_repeated_updates(parts),
            nonfinite=nonfinite,
            missing=tuple(name for name in self.variables if name in missing) if missing else (),
            loss=values[STEP_LOSS] if self._has_loss else None,
            loss_scale=next((p.header[SCALE] for p in updates if p.header[SCALE]), None),
            rows=values[STEP_ROWS],
            fault=self._fault(values, parts, optimizer_names) if values[STEP_BAD] else None,
            variables=self.variables,
            gradients=tensors,
        )

    def _merge(self, parts: list[_Part]) -> tuple[dict[str, float], dict[str, Any]]:
        """The norms, in the order of reports, and the gradients."""
        if self._is_one_ordered_site and parts and not parts[0].pending:
            return parts[0].norms, parts[0].gradients
        norms: dict[str, float] = {}
        tensors: dict[str, Any] = {}
        for part in parts:
            # A variable that is updated twice shows its last gradient, unless one was bad.
            left_out = part.pending + [n for n, norm in norms.items() if not math.isfinite(norm)]
            norms.update(_without(part.norms, left_out))
            tensors.update(_without(part.gradients, left_out))
        return {name: norms[name] for name in self.variables if name in norms}, tensors

    def _parts(self, values: list[float], gradients: Sequence[Any]) -> list[_Part]:
        """The sites that ran."""
        parts = []
        start, first_gradient = STEP_HEADER + len(self._state), 0
        for site, names in zip(self.sites, self._site_names, strict=True):
            flags = start + SITE_HEADER
            norms = flags + len(site.accumulated)
            sizes = norms + len(names)
            end = sizes + len(site.narrow)
            if values[start + CALLS]:
                pending = [
                    names[position]
                    for due, positions in zip(values[flags:norms], site.accumulated, strict=True)
                    if not due
                    for position in positions
                ]
                tensors = gradients[first_gradient : first_gradient + len(names)]
                parts.append(
                    _Part(
                        site,
                        values[start:flags],
                        dict(zip(names, values[norms:sizes], strict=True)),
                        pending,
                        dict(zip(names, tensors, strict=False)),
                        values[sizes:end],
                    )
                )
            start, first_gradient = end, first_gradient + len(names)
        return parts

    def _fault(self, values: list[float], parts: list[_Part], names: "OptimizerNames") -> Fault:
        norms = [item for part in parts for item in part.norms.items()]
        nonfinite = {name for name, norm in norms if not math.isfinite(norm)}
        too_large = {name for name, norm in norms if norm > _largest_norm(self.variables[name])}
        for part in parts:
            sizes = zip(part.site.narrow, part.narrow_sizes, strict=True)
            large = [part.site.variables[i] for i, size in sizes if size > LARGEST_FLOAT16_SIZE]
            too_large.update(self._names[id(variable)] for variable in large)
        flags = values[STEP_HEADER : STEP_HEADER + len(self._state)]
        # In a loop, the calls before the bad one were applied.
        standing = [part.site for part in parts if part.header[APPLIED] or part.header[CALLS] > 1]
        return Fault(
            nonfinite=tuple(name for name in self.variables if name in nonfinite),
            too_large=tuple(name for name in self.variables if name in too_large - nonfinite),
            state=tuple(
                self._names[id(v)] for v, bad in zip(self._state, flags, strict=True) if bad
            ),
            loss=bool(values[STEP_BAD_LOSS] or any(part.header[BAD_LOSS] for part in parts)),
            standing_optimizers=tuple(
                dict.fromkeys(names[s.optimizer] for s in standing if s.optimizer is not None)
            ),
            weights_written=bool(standing) and all(site.returned for site in self.sites),
            overlaps=not {id(v) for site in standing for v in site.variables}.isdisjoint(
                map(id, self._state)
            ),
        )


def _by_optimizer(
    parts: list[_Part], names: "OptimizerNames", instead: dict[str, float] | None = None
) -> dict[str, float]:
    """The global norm of each optimizer's variables, from its own norms or those `instead`."""
    result: dict[str, float] = {}
    for part in parts:
        share = _without(part.norms, part.pending)
        if instead is not None:
            share = {name: instead[name] for name in share if name in instead}
        if share and part.site.optimizer is not None:
            name = names[part.site.optimizer]
            if math.isfinite(result.get(name, 0.0)):
                result[name] = _global_norm(share)
    return result


def _repeated_updates(parts: list[_Part]) -> dict[Any, int]:
    counts: dict[Any, int] = {}
    for part in parts:
        if part.site.optimizer is not None and len(part.pending) < len(part.norms):
            optimizer = part.site.optimizer
            counts[optimizer] = counts.get(optimizer, 0) + int(part.header[CALLS])
    return {optimizer: count for optimizer, count in counts.items() if count > 1}


def _global_norm(norms: dict[str, float]) -> float:
    result = math.hypot(*norms.values())
    # `hypot` prefers Inf to NaN.
    return result if result != math.inf else sum(norms.values())


def _without(values: dict[str, Any], names: list[str]) -> dict[str, Any]:
    if not names:
        return values
    left_out = set(names)
    return {name: value for name, value in values.items() if name not in left_out}


class OptimizerNames:
    """Unique names for optimizers, in the order in which a step first used them."""

    def __init__(self) -> None:
        self.optimizers: list[Any] = []
        self.names: list[str] = []

    def index(self, optimizer: Any) -> int:
        if optimizer not in self.optimizers:
            self.optimizers.append(optimizer)
            self.names = unique([*self.names, optimizer.name])
        return self.optimizers.index(optimizer)

    def __getitem__(self, optimizer: Any) -> str:
        index = self.index(optimizer)
        return self.names[index]
