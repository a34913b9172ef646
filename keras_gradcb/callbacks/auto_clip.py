"""Clips gradients at a threshold taken from their own history."""

import bisect
import collections
import math
from collections.abc import Sequence

from keras_gradcb._fit.run import DECIDES
from keras_gradcb._step.records import Measurement, Plan, Wants
from keras_gradcb._utils import arguments
from keras_gradcb.callbacks.base import GradientCallback

_TAG = "gradients/clip_threshold"


class _Window:
    """The latest values, also kept sorted so that a percentile costs no sort."""

    def __init__(self, size: int) -> None:
        self.seen = 0
        self._size = size
        self._latest: collections.deque[float] = collections.deque()
        self._sorted: list[float] = []

    def add(self, value: float) -> None:
        self.seen += 1
        self._latest.append(value)
        bisect.insort(self._sorted, value)
        if len(self._latest) > self._size:
            del self._sorted[bisect.bisect_left(self._sorted, self._latest.popleft())]

    def percentile(self, percent: float) -> float:
        """Interpolated linearly, as by `numpy.percentile`."""
        position = (len(self._sorted) - 1) * percent / 100
        low, high = self._sorted[math.floor(position)], self._sorted[math.ceil(position)]
        return low + (high - low) * (position % 1)


class GradientAutoClip(GradientCallback):
    """Clips the global norm to a percentile of its recent values.

    This is AutoClip (Seetharaman et al., 2020, "AutoClip: Adaptive Gradient Clipping for Source
    Separation Networks") over a sliding window. Each optimizer has its own threshold, and
    reports keep the norm from before clipping.

    Args:
        percentile: The percentile of the window to clip at, above 0 and at most 100.
        window: How many previous finite, unclipped norms count.
        warmup: How many steps pass unclipped at the start of each fit.

    Attributes:
        clipped_steps: The steps of the last fit that were clipped.

    Example:

    ```python
    model.fit(x, y, callbacks=[gradcb.GradientAutoClip(percentile=90)])
    ```
    """

    _turn = DECIDES
    _needs_fit = True

    def __init__(self, percentile: float = 90, *, window: int = 1000, warmup: int = 20) -> None:
        super().__init__()
        self.percentile = arguments.number("percentile", percentile, maximum=100)
        self.window = arguments.integer("window", window, 1)
        self.warmup = arguments.integer("warmup", warmup, 0)
        self._start()

    def _plan(self) -> Plan:
        return super()._plan() | Plan(clip=True)

    def _start(self) -> None:
        self.clipped_steps: list[int] = []
        self._windows: dict[str, _Window] = {}
        self._limits: dict[str, float] = {}

    def _wants(self, step: int, first_in_epoch: bool) -> Wants:
        return super()._wants(step, first_in_epoch) | Wants.THRESHOLDS

    def _thresholds(self, optimizer_names: Sequence[str]) -> dict[str, float]:
        # After a `compile` in mid-fit, the new optimizer takes the old one's place in the log.
        for name in self._windows.keys() - set(optimizer_names):
            del self._windows[name]
            self._limits.pop(name, None)
        return self._limits

    def _observe(self, measurement: Measurement) -> None:
        m = measurement
        if not m.completes_step:
            return
        if not m.applied_norms:
            raise RuntimeError(
                "GradientAutoClip clips what a Keras optimizer is given, and this `train_step` "
                "uses none. Apply the gradients with `optimizer.apply`, or clip in the step."
            )
        for name, norm in m.applied_norms.items():
            window = self._windows.setdefault(name, _Window(self.window))
            limit = self._limits.get(name, math.inf)
            if limit < math.inf:
                is_first = name == next(iter(self._windows))
                m.scalars[_TAG if is_first else f"{_TAG}/{name}"] = limit
            if not (m.applied and math.isfinite(norm)):
                continue
            if norm > limit and self.clipped_steps[-1:] != [m.step]:
                self.clipped_steps.append(m.step)
            window.add(norm)
            if window.seen >= self.warmup:
                # A threshold of 0 would freeze the model.
                self._limits[name] = window.percentile(self.percentile) or math.inf
