"""`read_log` and what it returns."""

import glob
import itertools
import os
from pathlib import Path
from typing import Any

import keras
import numpy as np

from keras_gradcb._log import files, reader, runs, tags
from keras_gradcb._summary import page, plot, words
from keras_gradcb._summary.course import Course
from keras_gradcb._utils import arguments, storage
from keras_gradcb._utils.names import listed

_QUICK_BYTES = 20 << 20  # A smaller log is read before a progress bar could be.


class GradientLog:
    """A run as its log shows it. Print it for the run's story.

    Attributes:
        name: The folder that was read.
        steps: All steps that have a value.
        global_norms, losses, learning_rates: One value for each of `steps`, or NaN.
        scalars: Tag to `(steps, values)`.
        histograms: Tag to `(steps, values)`. A value has a row for each bucket: its left edge, its
            right edge and its count.
        events: `(step, text)` for each spike, skip, rewind, NaN, finding, stop and resume.
        history: Keras' epoch logs, as in `History.history`. Values that are no number are left out.
    """

    def __init__(self, name: str, contents: reader.Contents) -> None:
        self.name = name
        self.scalars = {
            tag: (np.array(series.steps), np.array(series.values, "float64"))
            for tag, series in contents.scalars.items()
            if series.steps
        }
        self.history = {
            tag.removeprefix(tags.HISTORY): values.tolist()
            for tag, (_, values) in self.scalars.items()
            if tag.startswith(tags.HISTORY)
        }
        self.histograms = {
            tag: (np.array(series.steps), series.values)
            for tag, series in contents.others.items()
            if series.steps and isinstance(series.values[0], np.ndarray)
        }
        texts = contents.others.get(tags.EVENTS, reader.Series([]))
        pairs = zip(texts.steps, texts.values, strict=True)
        self.events = [(step, line) for step, text in pairs for line in text.splitlines()]
        each = [steps for steps, _ in self.scalars.values()]
        self.steps = np.unique(np.concatenate([np.zeros(0, "int64"), *each]))
        self.global_norms, self.losses, self.learning_rates = map(
            self._column, (tags.GLOBAL_NORM, tags.LOSS, tags.RATE)
        )
        drawn = contents.others.get(tags.LAYERS, reader.Series([]))
        fits = np.searchsorted(contents.starts, drawn.steps, "right")
        self._pictures = list(dict(zip(fits, drawn.values, strict=True)).values())

    def to_frame(self) -> Any:
        """Returns a pandas table, with a row for each step and a column for each scalar tag."""
        import pandas

        columns = {tag: self._column(tag) for tag in self.scalars}
        return pandas.DataFrame(columns, pandas.Index(self.steps, name="step"))

    def plot(self) -> Any:
        """Returns a Matplotlib figure of the loss, the global norm and the learning rate."""
        return plot.curves([course_of(self)])

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the story, the pictures and the events as one self-contained HTML page."""
        Path(path).write_text(page.document([course_of(self)]), encoding="utf-8")

    def _repr_html_(self) -> str:
        return page.fragment([course_of(self)])

    def __str__(self) -> str:
        return words.story(course_of(self))

    def __repr__(self) -> str:
        return f"<GradientLog of {self.name!r}: {len(self.steps):,} steps>"

    def _column(self, tag: str) -> np.ndarray:
        column = np.full(len(self.steps), np.nan)
        if tag in self.scalars:
            steps, values = self.scalars[tag]
            column[np.searchsorted(self.steps, steps)] = values
        return column


def course_of(log: GradientLog) -> Course:
    return Course(log.name, log.steps, log.scalars, log.events, vars(log)["_pictures"])


def read_log(log_dir: str | os.PathLike[str]) -> GradientLog:
    """Reads what `GradientTensorBoard` wrote, unsampled. The run may still be going on.

    Args:
        log_dir: The folder or URL that the callback was given, for its newest run. For another,
            give that run's own folder, such as `logs/gradients`.

    Example:

    ```python
    model.fit(x, y, epochs=3, callbacks=[gradcb.GradientTensorBoard("logs")])
    print(gradcb.read_log("logs"))
    ```
    """
    folder = arguments.path("log_dir", log_dir)
    found = list(runs.runs_in(storage.resolved(folder)).values())
    is_own_folder = not found
    paths = found[-1] if found else files.event_files(storage.resolved(folder))
    size = sum(map(storage.size_of, paths))
    bar = keras.utils.Progbar(size >> 20, verbose=size > _QUICK_BYTES, unit_name="MB")
    contents = reader.read(paths, lambda done: bar.update(done >> 20, finalize=False))
    bar.update(size >> 20)
    is_ours = any(tag.startswith("gradients/") for tag in contents.scalars)
    if is_own_folder and not (is_ours or (paths and runs.NAME.fullmatch(Path(folder).name))):
        near = _runs_near(folder)
        hint = f"Runs near it: {listed(near, 20)}." if near else "There is no run near it."
        raise FileNotFoundError(f"'{folder}' holds no log of GradientTensorBoard. {hint}")
    return GradientLog(folder, contents)


def read_all(log_dir: str) -> list[GradientLog]:
    """Every run in the folder, with the newest last."""
    names = list(runs.runs_in(storage.resolved(log_dir)))
    return (
        [read_log(runs.folder_of(log_dir, n)) for n in names] if names[1:] else [read_log(log_dir)]
    )


def _runs_near(folder: str) -> list[str]:
    """A few levels down, or else beside it."""
    for root in folder, os.path.dirname(os.path.normpath(folder)):
        start = glob.escape(os.path.join(root, ""))
        patterns = (f"{start}{'*/' * depth}{runs.FIRST}/*tfevents*" for depth in range(4))
        found = itertools.islice(itertools.chain.from_iterable(map(glob.iglob, patterns)), 1000)
        if near := sorted({str(Path(path).parents[1]) for path in found}):
            return near
    return []
