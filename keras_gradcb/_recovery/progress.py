"""Loss and norm statistics of the applied steps. A rewind restores an earlier copy."""

import dataclasses
import math
from typing import Any

from keras_gradcb._stats.loss_curve import WINDOW, LossCurve
from keras_gradcb._stats.spikes import TypicalNorm


@dataclasses.dataclass
class Progress(LossCurve):
    """Backups store these fields by name."""

    typical: dict[str, TypicalNorm] = dataclasses.field(default_factory=dict)  # By optimizer.
    norms: list[float] = dataclasses.field(default_factory=list)  # The latest, before clipping.
    early_loss: float = math.nan  # After the first steps, which may only find the mean target.
    flat_steps: int = 0  # Steps in a row with a gradient of exactly 0.

    @classmethod
    def from_dict(cls, state: dict[str, Any]) -> "Progress":
        typical = {name: TypicalNorm(**norm) for name, norm in state["typical"].items()}
        return cls(**{**state, "typical": typical})

    @property
    def typical_norm(self) -> float:
        return math.hypot(*(norm.value for norm in self.typical.values()))

    @property
    def latest_norm(self) -> float:
        return math.hypot(*(norm.latest for norm in self.typical.values()))

    def add_step(self, norms: dict[str, float], loss: float | None, clip_norm: float) -> None:
        self.flat_steps = 0 if any(norms.values()) else self.flat_steps + 1
        for name, norm in norms.items():
            self.typical.setdefault(name, TypicalNorm()).add(min(norm, clip_norm))
        self.norms = [*self.norms[1 - WINDOW :], math.hypot(*norms.values())]
        if self.add(loss):
            if len(self.losses) == WINDOW:
                self.update_best()
            if len(self.losses) == 1 or self.steps == WINDOW:
                self.early_loss = self.best_loss

    def accept_present_loss(self) -> None:
        """Makes it the best: for a rise that the data or the objective explains, or that lasts."""
        if self.losses:
            self.best_loss = max(self.level, self.present_loss)
