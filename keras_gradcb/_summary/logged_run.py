"""What a log shows of its run: its levels, its spikes, and where it went wrong."""

import collections
import dataclasses
import functools
import json
import math
from typing import Any, NamedTuple

import numpy as np

from keras_gradcb._diagnosis.records import Score
from keras_gradcb._diagnosis.report import stored
from keras_gradcb._log import tags
from keras_gradcb._stats.layers import by_layer
from keras_gradcb._stats.loss_curve import find_divergence, window_medians
from keras_gradcb._stats.spikes import Spikes

Curve = tuple[np.ndarray, np.ndarray]  # Steps and values.
# Events are known by how their text begins. Stored logs have these texts, so never remove one.
_SPIKE_EVENTS = tags.SPIKE, "GradientRecovery skipped"
_ERROR_EVENTS = "GradientNaNCheck ended", "GradientRecovery gave up"
SKIPS = "GradientRecovery skipped", "GradientRecovery filtered", "GradientNaNCheck skipped"
REWIND = "GradientRecovery rewound"
_INTERRUPT = f"{tags.FIT_ENDED}KeyboardInterrupt"
_SPIKE_DISTANCE = 20  # Steps by which a spike may come before the rise of the loss that it starts.
_NO_METRICS = "loss", "learning_rate", "gradient_norm"
_NORM_RATIO = 1000  # In a log without a loss, a norm that ends this many times higher has diverged.


class EarlyEnd(NamedTuple):
    """An exception that has ended a fit."""

    error: str  # Its type and its first line.
    is_interrupt: bool
    is_before_a_step: bool


@dataclasses.dataclass
class LoggedRun:
    """The contents of a `GradientLog`, with what its summary, plot and page conclude from them."""

    name: str
    steps: np.ndarray
    scalars: dict[str, Curve]
    events: list[tuple[int, str]]
    # By tag: the steps and texts that are for the report.
    records: dict[str, list[tuple[int, str]]]

    @property
    def last_step(self) -> int:
        return max(self.steps[-1:], default=0)

    def events_of(self, starts: str | tuple[str, ...]) -> list[tuple[int, str]]:
        return [(step, text) for step, text in self.events if text.startswith(starts)]

    @functools.cached_property
    def diagnosis(self) -> stored.StoredDiagnosis | None:
        """The last one."""
        found = self.records.get(tags.DIAGNOSIS)
        return stored.from_text(*found[-1]) if found else None

    @property
    def scores(self) -> list[Score]:
        return self.diagnosis.scores if self.diagnosis else []

    @functools.cached_property
    def recovery(self) -> dict[str, Any]:
        found = self.records.get(tags.RECOVERY)
        return json.loads(found[-1][1]) if found else {}

    @property
    def fit_ends(self) -> np.ndarray:
        """The last step of each fit that has ended without an error."""
        return self.curve(tags.LAST_FINGERPRINT)[0]

    @property
    def is_unfinished(self) -> bool:
        """Whether the last fit has no end. Logs without epochs mark none."""
        has_ended = max(self.fit_ends, default=0) >= self.last_step
        return tags.FINGERPRINT in self.scalars and not (has_ended or self.events_of(_ERROR_EVENTS))

    @property
    def early_end(self) -> EarlyEnd | None:
        """That of the last fit."""
        step, text = (self.events_of(tags.FIT_ENDED) or [(-1, "")])[-1]
        if step < self.last_step:
            return None
        error, has_stepped = text.removeprefix(tags.FIT_ENDED), 0 < step == self.last_step
        return EarlyEnd(error, text.startswith(_INTERRUPT), not has_stepped)

    def by_epoch(self, key: str) -> Curve:
        return self.curve(f"{tags.HISTORY}{key}")

    @functools.cached_property
    def epochs(self) -> Curve:
        """Each epoch's last step, and its number from 1. A further fit's epochs count on."""
        steps, numbers = self.curve(tags.EPOCH)
        has_restarted = (np.diff(numbers) <= 0).any()
        return steps, np.arange(len(steps)) + 1 if has_restarted else numbers.astype(int) + 1

    def epoch_at(self, step: int) -> int:
        steps, numbers = self.epochs
        return int(numbers[np.searchsorted(steps[:-1], step)])

    @functools.cached_property
    def best_step(self) -> int | None:
        """The end of the epoch with the lowest validation loss, if there are several."""
        steps, losses = self.by_epoch("val_loss")
        has_best = len(steps) > 1 and np.isfinite(losses).any()
        return int(steps[np.nanargmin(losses)]) if has_best else None

    @functools.cached_property
    def metric(self) -> str | None:
        """The key in the epochs' logs that says most after the loss: an accuracy, or the first."""
        keys = [t.removeprefix(tags.HISTORY) for t in self.scalars if t.startswith(tags.HISTORY)]
        keys = [key for key in keys if key not in _NO_METRICS and not key.startswith("val_")]
        return min(keys, key=lambda key: ("acc" not in key, "loss" in key), default=None)

    def curve(self, tag: str) -> Curve:
        return self.scalars.get(tag, (np.zeros(0, "int64"), np.zeros(0)))

    def medians(self, tag: str) -> Curve:
        """The median of each window of steps, at its last step. NaN counts as infinite."""
        steps, values = self.curve(tag)
        ends, medians = window_medians(values)
        return steps[ends], medians

    def at(self, tag: str, step: int) -> float:
        """The last value up to that step."""
        steps, values = self.curve(tag)
        index = np.searchsorted(steps, step, "right")
        return values[index - 1] if index else math.nan

    @functools.cached_property
    def spikes(self) -> list[int]:
        """The first step of each. A log without an overview did not mark them."""
        if tags.PEAK in self.scalars:
            steps = {step for step, _ in self.events_of(_SPIKE_EVENTS)}
        else:
            detector, pairs = Spikes(), zip(*self.curve(tags.GLOBAL_NORM), strict=True)
            steps = {int(step) for step, norm in pairs if detector.add(norm, norm)}
        return sorted(step for step in steps if step - 1 not in steps)

    def largest_layer(self, step: int) -> str | None:
        """The layer with the largest norm, if all norms were logged on that step and are finite."""
        norms = {}
        for name, (steps, values) in self._norms.items():
            if (index := np.searchsorted(steps, step)) < len(steps) and steps[index] == step:
                norms[name] = values[index]
        if not norms or not np.isfinite(list(norms.values())).all():
            return None
        layers, sizes = by_layer(list(norms), np.array(list(norms.values())))
        return layers[sizes.argmax()]

    def next_with_norms(self, step: int) -> int:
        """The first step from this one on with the variables' norms, or this one if none is."""
        later = (steps[np.searchsorted(steps, step) :][:1] for steps, _ in self._norms.values())
        return min((int(first[0]) for first in later if len(first)), default=step)

    @functools.cached_property
    def failure_step(self) -> int | None:
        """Where the trouble began, if the run ends far worse than it once was, or in an error."""
        has_loss = tags.LOSS in self.scalars
        steps, values = self.curve(tags.LOSS if has_loss else tags.GLOBAL_NORM)
        if not len(steps):
            return None
        index = find_divergence(values, None if has_loss else _NORM_RATIO)
        for start in np.searchsorted(steps, self.fit_ends[self.fit_ends < steps[-1]], "right"):
            # A rise that is there before a fit's first update comes from its new loss or data.
            if index and 0 <= start - index < _SPIKE_DISTANCE and np.isfinite(values[start]):
                index = (later := find_divergence(values[start:])) and start + later
        if index is not None:
            return self._spike_near(int(steps[index])) if index else int(steps[0])
        ended = max((step for step, _ in self.events_of(_ERROR_EVENTS)), default=0)
        return self._spike_near(ended) if ended >= steps[-1] else None

    def _spike_near(self, rise: int) -> int:
        return next((step for step in self.spikes if abs(step - rise) <= _SPIKE_DISTANCE), rise)

    @functools.cached_property
    def layers(self) -> dict[str, Curve]:
        """Each layer's norm. A value holds from its step on, and is the largest until the next."""
        parts = collections.defaultdict[str, list[Curve]](list)
        steps = np.unique(np.concatenate([self.steps[:0], *(s for s, _ in self._norms.values())]))
        for last, text in self.records.get(tags.LAYER_NORMS, ()):
            grid = json.loads(text)
            steps = steps[(steps < grid["first"]) | (steps > last)]
            for name, norms in grid["norms"].items():
                starts = grid["first"] + grid["width"] * np.arange(len(norms))
                parts[name].append((starts, np.array(norms, "float64")))
        if len(steps):  # A fit that was killed has only the norms of some steps.
            rows = [
                v[np.searchsorted(s, steps, "right").clip(1) - 1] for s, v in self._norms.values()
            ]
            for name, row in zip(*by_layer(list(self._norms), np.array(rows)), strict=True):
                parts[name].append((steps, row))
        return {name: _joined(curves) for name, curves in parts.items()}

    @functools.cached_property
    def _norms(self) -> dict[str, Curve]:
        own = (tag for tag in self.scalars if tag.startswith(tags.NORM))
        return {tag.removeprefix(tags.NORM): self.scalars[tag] for tag in own}


def _joined(curves: list[Curve]) -> Curve:
    """Where two have the same step, the later one counts."""
    steps, values = map(np.concatenate, zip(*reversed(curves), strict=True))
    steps, indices = np.unique(steps, return_index=True)
    return steps, values[indices]
