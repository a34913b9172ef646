"""The runs in one `log_dir`, and which of them a fit belongs to.

No run is ever overwritten, except for the steps that a resumed run repeats.
"""

import contextlib
import itertools
import os
import re
from typing import NamedTuple

from keras_gradcb._log import files, reader
from keras_gradcb._log.writer import EventLog
from keras_gradcb._utils import storage

FIRST = "gradients"
NAME = re.compile(rf"{FIRST}(_\d+)?")


class Place(NamedTuple):
    """The run that a fit continues, and the step after which it does."""

    run: str | None = None  # `None` for a new one.
    after_step: int = 0  # From the log, as weights may have been loaded without their optimizer.


def folder_of(log_dir: str, run: str) -> str:
    return f"{log_dir.rstrip('/')}/{run}"


def runs_in(log_dir: str) -> dict[str, list[str]]:
    """The event files of each run. The run that a fit last joined comes last."""
    names = filter(NAME.fullmatch, storage.names_in(log_dir))
    found = {
        name: paths for name in names if (paths := files.event_files(folder_of(log_dir, name)))
    }
    return dict(sorted(found.items(), key=lambda item: os.path.basename(item[1][-1])))


def find_place(log_dir: str, last_step: int, epoch: int, fingerprints: set[float] | None) -> Place:
    """Finds the run of a model that was trained before, but not in this process.

    Args:
        last_step: The model's last step, as far as its optimizer knows.
        epoch: The epoch with which the fit begins.
        fingerprints: The norms of its weights, or `None` if the counts alone are to decide.
    """

    def is_own(end: reader.RunEnd) -> bool:
        return fingerprints is None or not fingerprints.isdisjoint(end.fingerprints)

    def is_enough(_: int, end: reader.RunEnd) -> bool:
        return is_own(end) and (not epoch or min(end.epoch_ends, default=epoch) < epoch)

    # A model from the middle of a finished run gets a new one, but keeps its step numbers.
    branch = Place()
    for run, paths in reversed(runs_in(log_dir).items()):
        end = reader.read_end(paths, is_enough)
        if end.fingerprints and not is_own(end):
            continue
        step = end.epoch_ends.get(epoch - 1, 0)
        was_interrupted = epoch and not end.is_finished and (step or last_step)
        if was_interrupted or end.last_step == max(step, last_step) > 0:
            return Place(run, step)
        branch = branch if branch.after_step else Place(None, step)
    return branch


def open_new(log_dir: str) -> tuple[str, EventLog]:
    """Opens the first unused one of `gradients`, `gradients_2` and so on, and returns its name."""
    for number in itertools.count(1):
        run = FIRST if number == 1 else f"{FIRST}_{number}"
        if log := _open_if_unused(folder_of(log_dir, run)):
            return run, log
    raise AssertionError


def _open_if_unused(folder: str) -> EventLog | None:
    with contextlib.ExitStack() as stack:
        if not storage.is_remote(folder):
            # Of programs that start together, only one can make this lock.
            os.makedirs(folder, exist_ok=True)
            try:
                os.mkdir(lock := f"{folder}/.lock")
            except FileExistsError:
                return None
            stack.callback(os.rmdir, lock)
        return None if files.event_files(folder) else EventLog(folder)
