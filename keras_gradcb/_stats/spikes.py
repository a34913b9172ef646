"""The typical gradient norm of a run, against which a spike is measured."""

import dataclasses
import math
import statistics
from typing import Any

SPIKE_RATIO = 15  # A norm above this multiple of the typical one is a spike.
NEW_LEVEL = 50  # After so many finite spikes in a row, their level becomes the typical one.
_WINDOW = 20  # The steps of the running median.
_ORDINARY_LOSS = 0.3  # The cross-entropy of a classifier that is still learning, in nats.


@dataclasses.dataclass
class TypicalNorm:
    """A run's typical norm, which is the highest running median so far.

    If it fell as the run converges, batches with rare or hard rows would count as spikes.
    """

    recent: list[float] = dataclasses.field(default_factory=list)
    highest: float = 0.0

    @property
    def latest(self) -> float:
        """The running median, or 0 while no norm is known."""
        return statistics.median_high(self.recent) if self.recent else 0.0

    @property
    def value(self) -> float:
        """The typical norm. Until the window is half full, that is the running median."""
        return self.highest or self.latest

    def add(self, norm: float) -> None:
        if 0 < norm < math.inf:
            self.recent = [*self.recent[1 - _WINDOW :], norm]
            if len(self.recent) >= _WINDOW // 2:
                self.highest = max(self.highest, self.latest)


@dataclasses.dataclass
class Spikes:
    """Finds the spikes in a series of norms. Backups store the names of its fields."""

    usual: TypicalNorm = dataclasses.field(default_factory=TypicalNorm)  # The typical norm.
    in_a_row: int = 0
    highest: float = 0.0  # The largest of the spikes in a row.

    @classmethod
    def from_dict(cls, state: dict[str, Any]) -> "Spikes":
        return cls(**{**state, "usual": TypicalNorm(**state["usual"])})

    def add(self, norm: float, ordinary: float) -> bool:
        """Returns whether `norm` is a spike. If not, `ordinary` counts toward the typical norm."""
        if math.isfinite(norm) and norm <= (SPIKE_RATIO * self.usual.value or math.inf):
            self.usual.add(ordinary)
            self.in_a_row, self.highest = 0, 0.0
            return False
        self.in_a_row += 1
        self.highest = max(self.highest, norm) if math.isfinite(norm) else math.inf
        if self.in_a_row >= NEW_LEVEL and math.isfinite(norm):
            self.usual = TypicalNorm([norm])
        return True


def at_ordinary_loss(norm: float, loss: float | None, rows: int, heaviest: float) -> float:
    """A classifier's norm as it would be at an ordinary loss, if its own is lower.

    Near 0 a cross-entropy and its gradient shrink together, but one wrong row still has a gradient
    of full size. A fit that starts from a trained model has no earlier norms to tell how large.

    Args:
        heaviest: The largest weight of a row, or 0 if the model is no classifier.
    """
    ordinary = _ORDINARY_LOSS * max(1, heaviest / max(rows, 1))
    if not heaviest or loss is None or loss >= ordinary:
        return norm
    return norm * ordinary / loss if loss > 0 else 0.0
