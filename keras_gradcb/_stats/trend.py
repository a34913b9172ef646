"""How a series of norms or losses has developed, kept in constant memory."""

import dataclasses
import itertools
import math
import statistics

_WINDOW = 20  # So many of the first and of the latest values are kept.
_OUTLINE = 512  # The most values that are kept of the whole series.
# Levels within this ratio count as equal. Even a decay as slow as 1/√t falls by more than that
# from the second third of a series to the last.
_SAME_LEVEL = 0.8
_SMALLEST_FALL = 0.01  # As a share of the first values. Anything less is no improvement.


@dataclasses.dataclass
class Trend:
    """A summary of the finite values of a series. Backups store the names of its fields."""

    count: int = 0
    first: float = math.nan
    lowest: float = math.inf
    earliest: list[float] = dataclasses.field(default_factory=list)
    recent: list[float] = dataclasses.field(default_factory=list)
    outline: list[float] = dataclasses.field(default_factory=list)  # Every `stride`-th value.
    stride: int = 1

    @property
    def is_long(self) -> bool:
        """Whether there are enough values to compare the start with the end."""
        return self.count >= 5 * _WINDOW

    def add(self, value: float) -> None:
        """Adds a value. One that is not finite is left out."""
        if not math.isfinite(value):
            return
        if self.count < _WINDOW:
            self.earliest.append(value)
        if self.count % self.stride == 0:
            self.outline.append(value)
            if len(self.outline) == _OUTLINE:
                self.outline, self.stride = self.outline[::2], self.stride * 2
        self.count += 1
        self.first, self.lowest = self.earliest[0], min(self.lowest, value)
        self.recent = [*self.recent[1 - _WINDOW :], value]

    def plateau(self) -> float | None:
        """The level at which the series has settled, if its last two thirds have the same."""
        third = len(self.outline) // 3
        if third < 4:
            return None
        earlier = statistics.median(self.outline[-2 * third : -third])
        later = statistics.median(self.outline[-third:])
        return later if _SAME_LEVEL * earlier <= later <= 1 / _SAME_LEVEL * earlier else None

    def level_before_dip(self) -> float:
        """The recent median if the last value is a dip in a noisy series, else 0."""
        if len(self.recent) <= _WINDOW // 2:
            return 0.0
        *before, last = self.recent
        is_noisy = sum(b > a for a, b in itertools.pairwise(before)) >= len(before) / 4
        level = statistics.median(before)
        return level if is_noisy and last < _SAME_LEVEL * level else 0.0

    def has_fallen(self) -> bool:
        """Whether the latest values lie below the earliest by more than their noise."""
        size = max(1, min(_WINDOW, self.count // 2))
        start, end = statistics.fmean(self.earliest[:size]), statistics.fmean(self.recent[-size:])
        # From differences of neighbours, so that a steady fall does not count as noise.
        jumps = [abs(b - a) for a, b in itertools.pairwise(self.recent[-size:])]
        noise, least = 2 * statistics.median(jumps or [0.0]), _SMALLEST_FALL * abs(start)
        on_average = start - end > max(least, noise / math.sqrt(size))
        return on_average or self.first - end > max(least, noise)
