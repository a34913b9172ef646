"""Which of several runs did best, and where they parted."""

import functools
import math
import os
from collections.abc import Callable, Sequence

import numpy as np

from keras_gradcb._diagnosis.records import shown
from keras_gradcb._log import tags
from keras_gradcb._stats.loss_curve import find_parting
from keras_gradcb._summary import verdict
from keras_gradcb._summary.logged_run import LoggedRun
from keras_gradcb._summary.words import number

MAIN_COLUMNS = 5  # Of the table, for a terminal.
_SAME_LOSS = 0.02  # Two losses that differ by less than this share are alike.


class Comparison:
    """Judges runs by the best measure that they share: the score, the validation loss, or the loss.

    Attributes:
        names: By the `id` of each run, its name without the folder that they are all in.
        ranked: The runs, with the best first. In their own order if they have no common measure.
    """

    def __init__(self, runs: Sequence[LoggedRun]) -> None:
        self.runs, start = runs, os.path.commonprefix([run.name.rstrip("/") for run in runs])
        self.names = {id(run): run.name[start.rfind("/") + 1 :] for run in runs}
        trained = [run for run in runs if len(run.steps)]
        kinds = {_score_kind(run) for run in trained if not self._has_no_result(run)}
        self._is_score = len(kinds) == 1 and "" not in kinds
        self.measure, self._value = "", lambda run: math.nan
        if self._is_score:
            self.measure, self._value = kinds.pop(), _score
        # Otherwise they are of different tasks, or the runs show no loss, as a GAN's may not.
        elif len(kinds - {""}) <= 1 and trained and all(map(_has_loss, trained)):
            has_validation = all(len(run.by_epoch("val_loss")[0]) for run in trained)
            self.measure = f"{'validation' if has_validation else 'training'} loss"
            self._value = functools.partial(_last_loss, has_validation=has_validation)
        self.ranked = sorted(runs, key=self._badness)

    @staticmethod
    def _has_no_result(run: LoggedRun) -> bool:
        return not _score_kind(run) and (run.failure_step is not None or bool(verdict.ending(run)))

    def _badness(self, run: LoggedRun) -> float:
        value = self._value(run)
        return math.inf if math.isnan(value) else -value if self._is_score else value

    def _shown(self, run: LoggedRun) -> str:
        value = self._value(run)
        if not self._is_score:
            return number(value)
        return shown(self.measure, value) if math.isfinite(value) else "no score"

    def sentences(self) -> list[str]:
        best, second, worst = self.ranked[0], self.ranked[1], self.ranked[-1]
        if self._badness(best) == math.inf:
            return ["The runs have no measure in common, so none is called the best."]
        a, b, z = (f"'{self.names[id(run)]}'" for run in (best, second, worst))
        result = f"{self.measure} {self._shown(best)}, against {self._shown(second)} for {b}"
        result += f" and {self._shown(worst)} for the worst, {z}" * (worst is not second)
        text = f"{a} did {'better' if worst is second else 'best'}: {result}."
        if self._are_alike(best, second):
            text = f"{a} and {b} did about equally well: {a} has {result}."
        return [text, *filter(None, [self._parting_text(f"{a} and {z}")])]

    def _are_alike(self, first: LoggedRun, second: LoggedRun) -> bool:
        gap = abs(self._value(first) - self._value(second))
        if not (self._is_score and first.scores):
            return gap <= _SAME_LOSS * abs(self._value(first))
        # The standard error of a share of so many rows, which is near enough for an R² too.
        share, rows = np.clip(_score(first), 0, 1), first.scores[0].rows
        return gap <= math.sqrt(share * (1 - share) / rows)

    @functools.cached_property
    def parting(self) -> tuple[int, str] | None:
        """The step from which the best and the worst run differ for good, and in which loss."""
        best, worst = self.ranked[0], self.ranked[-1]
        found = []
        for tag, name in (tags.LOSS, "training"), (f"{tags.HISTORY}val_loss", "validation"):
            (steps, first), (others, second) = best.curve(tag), worst.curve(tag)
            steps, i, j = np.intersect1d(steps, others, assume_unique=True, return_indices=True)
            if len(steps) and (index := find_parting(first[i], second[j])) is not None:
                found.append((int(steps[index]), name))
        return min(found) if found and self.measure else None

    def _parting_text(self, pair: str) -> str:
        ends = [int(run.steps[-1]) for run in (self.ranked[0], self.ranked[-1]) if len(run.steps)]
        if not self.parting:
            if len(ends) < 2:
                return ""
            until = f" up to step {min(ends):,}, where one of them ended" * (ends[0] != ends[1])
            return f"The losses of {pair} did not part for good{until}."
        (step, name), best = self.parting, self.ranked[0]
        if step <= best.steps[0]:
            return f"The {name} losses of {pair} were apart from the start."
        epoch = f", in epoch {best.epoch_at(step)}" if len(best.epochs[0]) else ""
        return f"The {name} losses of {pair} parted at step {step:,}{epoch}."

    def table(self) -> list[list[str]]:
        """A row of headings, and one for each run."""
        rows = [self._facts(run) for run in self.ranked]
        return [list(rows[0]), *(list(row.values()) for row in rows)]

    def _facts(self, run: LoggedRun) -> dict[str, str]:
        def of(function: Callable, values: np.ndarray) -> str:
            return number(function(values)) if len(values) else "-"

        (_, losses), (_, norms) = run.medians(tags.LOSS), run.medians(tags.GLOBAL_NORM)
        rates, (steps, all_norms) = run.curve(tags.RATE)[1], run.curve(tags.GLOBAL_NORM)
        # An overflow that the loss scaler handles is routine, and is not marked as NaN or Inf.
        is_counted = np.isfinite(all_norms) | np.isin(steps, run.curve(tags.NONFINITE)[0])
        result = str(run.scores[0]) if run.scores else "-"
        return {
            "Run": self.names[id(run)],
            self.measure[:1].upper() + self.measure[1:] or "Score": (
                self._shown(run) if self.measure and len(run.steps) else result
            ),
            "Best epoch": f"{run.epoch_at(run.best_step)}" if run.best_step else "-",
            "Last step": f"{run.steps[-1]:,}" if len(run.steps) else "-",
            "Faults": _faults(run),
            "Model": run.diagnosis.model_name if run.diagnosis else "-",
            "Lowest loss": of(np.min, losses),
            "Last loss": of(np.min, losses[-1:]),
            "Median norm": of(np.median, norms),
            "Largest norm": of(np.max, all_norms[is_counted]),
            "Highest rate": of(np.max, rates),
            "Last rate": of(np.max, rates[-1:]),
            "Spikes": f"{len(run.spikes):,}",
        }


def _faults(run: LoggedRun) -> str:
    found = [each.finding.kind for each in verdict.advice(run)]
    found += [f"went wrong at step {run.failure_step or 0:,}"] * (run.failure_step is not None)
    found += ["ended early"] * bool(verdict.ending(run))
    return ", ".join(dict.fromkeys(found)) or ("none found" if run.diagnosis else "-")


def _has_loss(run: LoggedRun) -> bool:
    return tags.LOSS in run.scalars or run.failure_step is not None


def _score_kind(run: LoggedRun) -> str:
    if not (scores := run.scores):
        return ""
    name = " and ".join(dict.fromkeys(score.name for score in scores))
    rows = "held-out" if scores[0].is_held_out else "training"
    return f"{'mean ' * (len(scores) > 1)}{rows} {name}"


def _score(run: LoggedRun) -> float:
    return float(np.mean([score.value for score in run.scores])) if run.scores else math.nan


def _last_loss(run: LoggedRun, has_validation: bool) -> float:
    _, losses = run.by_epoch("val_loss") if has_validation else run.medians(tags.LOSS)
    return losses[-1] if len(losses) else math.nan
