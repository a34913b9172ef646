"""Finds the corrupt records of a batch that was held back, and decides what is left to train on."""

import contextlib
import math
from typing import Any

import keras
import numpy as np

from keras_gradcb._backend import backend
from keras_gradcb._recovery.measure import DryRunFailed, measure, measuring, take_rows
from keras_gradcb._recovery.records import BatchRecords, KnownRows, Rows
from keras_gradcb._step import Batch

_LEAST_EFFECT = 3  # The norm must be this many times lower without the suspect rows.
# How many batches may be skipped whole, and how many dry runs may go into halving: at once, and
# for each step of the fit.
_FREE_SKIPS, _SKIPS_A_STEP = 5, 0.05
_FREE_RUNS, _RUNS_A_STEP = 50, 0.05
_MOST_RUNS = 200  # For halving one batch.
_PARTS = 2, 4, 8, 16  # Into which a batch is split, to find some rows that are finite.


class Screening:
    """Searches the batches of one fit. Records and batches are known by hashes of their values.

    Attributes:
        steps: The batches so far, with which the budgets for skips and dry runs grow.
    """

    def __init__(self, model: keras.Model) -> None:
        self._model, self.known = model, KnownRows(model)
        self.steps = self._halving_runs = 0
        self._bad_keys: set[int] = set()
        self._skipped_batches: set[int] = set()

    def bad_rows(self) -> list[int]:
        """The numbers of the corrupt records in the user's arrays. This reads all of those."""
        return self.known.locate(self._bad_keys)

    def has_suspects(self, batch: Batch) -> bool:
        return _in_any_process(self.known.find_suspects(BatchRecords(batch)))

    def find_bad_rows(self, records: BatchRecords, size: int, is_finite: bool) -> list[int] | None:
        """This process's rows that cause the spike or the NaN, or `None` if no process has any."""
        rows = self.known.find_suspects(records, with_nonfinite=not is_finite)
        if not is_finite and len(rows) > size / 2:  # As where the model masks NaN.
            rows = []
        if not (_in_any_process(rows) and self._are_the_cause(records, rows, size, is_finite)):
            if is_finite:
                return None
            rows = self._find_by_halving(records.batch, size)
            if not _in_any_process(rows):
                return None
        if len(keys := self.known.keys_of(records)):
            self._bad_keys.update(keys[rows].tolist())
        return rows

    def remainder(self, records: BatchRecords, bad_rows: list[int], size: int) -> Batch:
        """The batch without its bad rows, if skipping it would keep the others out of training:
        because the same batch has come again, or because skips are frequent. Else `None`."""
        key, skipped = int(np.sum(self.known.keys_of(records))), self._skipped_batches
        is_costly = key in skipped or len(skipped) >= _FREE_SKIPS + _SKIPS_A_STEP * self.steps
        if _in_any_process(is_costly) and not _in_any_process(len(bad_rows) == size):
            with contextlib.suppress(DryRunFailed):
                return _without(records.batch, bad_rows, size)
        skipped.add(key)
        return None

    def get_state(self) -> dict[str, Any]:
        found = [sorted(self._bad_keys), sorted(self._skipped_batches), self._halving_runs]
        known = [rows and list(rows) for rows in (self.known.seen, self.known.suspects)]
        return {"rows": known, "bad_records": found}

    def set_state(self, state: dict[str, Any]) -> None:
        self.known.seen, self.known.suspects = (rows and Rows(*rows) for rows in state["rows"])
        keys, batches, self._halving_runs = state["bad_records"]
        self._bad_keys, self._skipped_batches = set(keys), set(batches)

    def _are_the_cause(
        self, records: BatchRecords, rows: list[int], size: int, is_finite: bool
    ) -> bool:
        """Confirms suspect rows by a dry run without them. Records that are known need none."""
        keys, batch = self.known.keys_of(records), records.batch
        is_new = bool(rows) and not self._bad_keys.issuperset(keys[rows].tolist())
        if _in_any_process(len(rows) == size) or not _in_any_process(is_new):
            return True
        try:
            whole, rest = measure(self._model, [batch, _without(batch, rows, size)])
        except DryRunFailed:
            return False
        is_lower = not is_finite or not whole.norm < _LEAST_EFFECT * rest.norm
        return math.isfinite(rest.norm) and is_lower

    def _find_by_halving(self, batch: Batch, size: int) -> list[int]:
        """The rows that make a step NaN or Inf when they are put among rows that do not."""
        if self._halving_runs >= _FREE_RUNS + _RUNS_A_STEP * self.steps:
            return []
        all_rows, last_run = np.arange(size), self._halving_runs + _MOST_RUNS

        def is_finite(rows: np.ndarray) -> bool:
            if self._halving_runs >= last_run:
                raise DryRunFailed
            reordered = take_rows(batch, np.resize(rows, size))
            self._halving_runs += 1
            return math.isfinite(run(reordered).norm)

        def search(group: np.ndarray, good: np.ndarray) -> list[int]:
            order = np.resize(good, size)
            order[group] = group
            if np.isin(group, good).all() or is_finite(order):
                return []
            if len(group) == 1:
                return group.tolist()
            return [row for half in np.array_split(group, 2) for row in search(half, good)]

        parts = (part for n in _PARTS if n <= size for part in np.array_split(all_rows, n))
        with contextlib.suppress(DryRunFailed), measuring(self._model) as run:
            good = None if is_finite(all_rows) else next(filter(is_finite, parts), None)
            return [] if good is None else search(all_rows, good)
        return []


def _without(batch: Batch, bad_rows: list[int], size: int) -> Batch:
    """Other rows stand in for the bad ones, so that the shapes and the compiled step stay."""
    order = np.arange(size)
    if len(others := np.delete(order, bad_rows)):
        order[bad_rows] = np.resize(others, len(bad_rows))
    return take_rows(batch, order)


def _in_any_process(condition: object) -> bool:
    """Each process has its own rows, and all must act alike."""
    return backend().mean_over_processes([float(bool(condition))])[0] > 0
