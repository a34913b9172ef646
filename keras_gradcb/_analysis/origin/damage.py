"""Notes the non-finite values that a recorded step shows."""

import contextlib
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from keras import ops

from keras_gradcb._analysis.recording import Port, Probe
from keras_gradcb._backend import backend_module

_LOWEST_BFLOAT16 = -(2 - 2**-7) * 2.0**127
_LOWEST = [_LOWEST_BFLOAT16, *(float(np.finfo(t).min) for t in ("float16", "float32", "float64"))]


class Damage(NamedTuple):
    """The non-finite part of an array."""

    kind: str  # "NaN", "Inf" or "-Inf"
    rows: tuple[int, ...]


def find_damage(arrays: Iterable[np.ndarray], batch_size: int | None) -> Damage | None:
    bad = [array for array in arrays if not np.isfinite(array).all()]
    if not bad:
        return None
    kind = "Inf" if any((array == np.inf).any() for array in bad) else "-Inf"
    if any(np.isnan(array).any() for array in bad):
        kind = "NaN"
    return Damage(kind, rows_of((~np.isfinite(array) for array in bad), batch_size))


def rows_of(masks: Iterable[np.ndarray], batch_size: int | None) -> tuple[int, ...]:
    batched = (mask for mask in masks if mask.shape[:1] == (batch_size,))
    return tuple(sorted({int(row) for mask in batched for row in np.nonzero(mask)[0]}))


class Reading(NamedTuple):
    damage: Damage | None
    clock: int  # How many ops had given a non-finite result by then.
    is_lowest: bool = False  # Whether it holds its type's lowest number.


class _OpEvent(NamedTuple):
    name: str
    gave_nan: bool
    from_finite: bool


class DamageProbe(Probe):
    reads_losses = True

    def __init__(self, batch_size: int | None, soften: bool) -> None:
        self.events: list[_OpEvent] = []
        self._batch_size = batch_size
        self._soften = soften

    def watch(self) -> contextlib.AbstractContextManager[None]:
        self.events.clear()
        return backend_module("taps").watch_ops(lambda *event: self.events.append(_OpEvent(*event)))

    def taps_input(self, port: Port) -> bool:
        return True

    def prepare(self, port: Port, tensor: Any) -> Any:
        if not self._soften:
            return tensor
        # Low enough to mask, and far from overflowing when added to or squared.
        low = ops.cast(-1e4, tensor.dtype)
        return ops.where(ops.equal(tensor, -np.inf), low, tensor)

    def read_value(self, port: Port, value: np.ndarray) -> Reading:
        is_lowest = port.is_output and bool(np.isin(value.min(initial=0), _LOWEST))
        return Reading(find_damage([value], self._batch_size), len(self.events), is_lowest)

    def read_gradient(self, port: Port, gradient: np.ndarray) -> Reading:
        return self.read_value(port, gradient)
