"""Clips gradients at a threshold taken from their own history."""

import bisect
import dataclasses
import math
from typing import Any

from keras_gradcb._utils import arguments
from keras_gradcb.callbacks.base import GradientCallback, GradientRequest, GradientResult, always

_TAG = "gradients/clip_threshold"


@dataclasses.dataclass
class _Window:
    """The latest norms, also kept sorted so that a percentile costs no sort."""

    latest: list[float] = dataclasses.field(default_factory=list)
    seen: int = 0  # All norms so far, for the warm-up.

    def __post_init__(self) -> None:
        self._sorted = sorted(self.latest)

    def add(self, norm: float, size: int) -> None:
        """Adds a norm, and drops the oldest beyond `size`."""
        self.seen += 1
        self.latest.append(norm)
        bisect.insort(self._sorted, norm)
        while len(self.latest) > size:
            del self._sorted[bisect.bisect_left(self._sorted, self.latest.pop(0))]

    def percentile(self, percent: float) -> float:
        """Interpolated linearly, as by `numpy.percentile`."""
        position = (len(self._sorted) - 1) * percent / 100
        low, high = self._sorted[math.floor(position)], self._sorted[math.ceil(position)]
        return low + (high - low) * (position % 1)


class GradientAutoClip(GradientCallback):
    """Clips the global norm to a percentile of its recent values.

    This is AutoClip (Seetharaman et al., 2020, "AutoClip: Adaptive Gradient Clipping for Source
    Separation Networks") over a sliding window. Each optimizer has its own threshold, which
    `GradientTensorBoard` logs as `gradients/clip_threshold`. Reports keep the norm from before
    clipping. The threshold rises when the norms rise, so it is no guard against an explosion.

    It needs a Keras optimizer in `fit`, and does not work in a `GradientMonitor`.

    Args:
        percentile: The percentile of the window to clip at, above 0 and at most 100.
        window: The number of previous steps whose norms count, as they were before clipping.
            Steps that were skipped or not finite are left out.
        warmup: The number of steps that pass unclipped at the start of each fit.

    Attributes:
        clipped_steps: The steps of the last fit that were clipped.

    Example:

    ```python
    model.fit(x, y, callbacks=[gradcb.GradientAutoClip(percentile=90)])
    ```
    """

    def __init__(self, percentile: float = 90, *, window: int = 1000, warmup: int = 20) -> None:
        super().__init__()
        self.percentile = arguments.number("percentile", percentile, maximum=100)
        self.window = arguments.integer("window", window, 1)
        self.warmup = arguments.integer("warmup", warmup, 0)
        self.__reset()

    def __reset(self) -> None:
        self.clipped_steps: list[int] = []
        self._windows: dict[str, _Window] = {}
        self._limits: dict[str, float] = {}

    @always
    def on_train_begin(self, logs: dict | None = None) -> None:
        self.__reset()

    def gradient_request(self, step: int) -> GradientRequest:
        return GradientRequest(clip_norm=self._limits)

    def on_gradient_result(self, result: GradientResult) -> None:
        if not result.completes_step:
            return
        if result.given_norms.keys() - self._windows.keys():
            # Drops optimizers that a `compile` has replaced, so that the new one gets the main tag.
            old = self._windows
            self._windows = {n: old.get(n) or _Window() for n in result.given_norms}
            self._limits = {n: limit for n, limit in self._limits.items() if n in self._windows}
        for index, (name, window) in enumerate(self._windows.items()):
            norm, limit = result.given_norms.get(name), self._limits.get(name, math.inf)
            if norm is not None and limit < math.inf:
                self.gradient_run.log(f"{_TAG}/{name}" if index else _TAG, limit)
            if norm is None or not (result.applied and math.isfinite(norm)):
                continue
            if norm > limit and self.clipped_steps[-1:] != [result.step]:
                self.clipped_steps.append(result.step)
            window.add(norm, self.window)
            if window.seen >= self.warmup:
                # A threshold of 0 would freeze the model.
                self._limits[name] = window.percentile(self.percentile) or math.inf

    def get_backup_state(self) -> dict[str, Any]:
        windows = {name: dataclasses.asdict(window) for name, window in self._windows.items()}
        return {"clipped": self.clipped_steps, "limits": self._limits, "windows": windows}

    def set_backup_state(self, state: dict[str, Any]) -> None:
        self.clipped_steps, self._limits = list(state["clipped"]), dict(state["limits"])
        self._windows = {name: _Window(**fields) for name, fields in state["windows"].items()}
