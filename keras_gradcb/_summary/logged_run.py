"""What a log shows of its run: its levels, its spikes, and where it went wrong."""

import dataclasses
import functools
import math

import numpy as np

from keras_gradcb._log import tags
from keras_gradcb._log.overview import SPIKE
from keras_gradcb._stats.layers import NormGrid, by_layer
from keras_gradcb._stats.loss_curve import find_divergence, window_medians
from keras_gradcb._stats.spikes import Spikes

Curve = tuple[np.ndarray, np.ndarray]  # Steps and values.
# Events are known by how their text begins. Stored logs have these texts, so never remove one.
_SPIKE_EVENTS = SPIKE, "GradientRecovery skipped"
_ERROR_EVENTS = "GradientNaNCheck ended", "GradientRecovery gave up"
_SPIKE_DISTANCE = 20  # Steps by which a spike may come before the rise of the loss that it starts.
_NORM_RATIO = 1000  # In a log without a loss, a norm that ends this many times higher has diverged.
_GRID_COLUMNS = 400


@dataclasses.dataclass
class LoggedRun:
    """The contents of a `GradientLog`, with what its summary, plot and page conclude from them."""

    name: str
    steps: np.ndarray
    scalars: dict[str, Curve]
    events: list[tuple[int, str]]
    pictures: list[bytes]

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
            steps = {step for step, text in self.events if text.startswith(_SPIKE_EVENTS)}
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
        if index is not None:
            return self._spike_near(int(steps[index])) if index else int(steps[0])
        ended = max((s for s, text in self.events if text.startswith(_ERROR_EVENTS)), default=0)
        return self._spike_near(ended) if ended >= steps[-1] else None

    def _spike_near(self, rise: int) -> int:
        return next((step for step in self.spikes if abs(step - rise) <= _SPIKE_DISTANCE), rise)

    def grid(self) -> NormGrid:
        """The norms by variable and step. Each holds until the next that was logged."""
        if not self._norms:
            return NormGrid()
        first, last = int(self.steps[0]), int(self.steps[-1])
        width = math.ceil((last - first + 1) / _GRID_COLUMNS)
        ends = np.arange(first + width - 1, last + width, width)
        rows = [v[np.searchsorted(s, ends, "right").clip(1) - 1] for s, v in self._norms.values()]
        return NormGrid(list(self._norms), list(np.transpose(rows)), first, last, width)

    @functools.cached_property
    def _norms(self) -> dict[str, Curve]:
        own = (tag for tag in self.scalars if tag.startswith(tags.NORM))
        return {tag.removeprefix(tags.NORM): self.scalars[tag] for tag in own}
