"""The answer to where a NaN or Inf was born."""

from collections.abc import Sequence
from dataclasses import dataclass, field

_ROWS_SHOWN = 6


@dataclass(frozen=True)
class Origin:
    """Where a NaN or Inf was born. `str()` says it in words.

    Attributes:
        phase: `"inputs"`, `"targets"` (with sample weights), `"weights"`, `"forward"`, `"loss"`
            or `"backward"`.
        layer: The innermost layer, as a `/` path, or `None` if the place is in no layer.
        rows: The rows of the batch that it was born in; empty where it belongs to no row.
        op: The operation's name, or `None` where the backend cannot tell.
    """

    phase: str
    layer: str | None = None
    rows: tuple[int, ...] = ()
    op: str | None = None
    _event: str = field(default="gave NaN", repr=False, compare=False)
    _subject: str | None = field(default=None, repr=False, compare=False)

    def __str__(self) -> str:
        place = f"layer '{self.layer}'" if self.layer else "the model"
        subject = self._subject or {
            "inputs": "the inputs",
            "targets": "the targets",
            "weights": f"the weights of {place}",
            "loss": "the loss",
        }.get(self.phase, f"the {self.phase} pass of {place}")
        op = f" ({self.op})" if self.op else ""
        return f"{subject}{op} {self._event}{_for_rows(self.rows)}"


def _for_rows(rows: Sequence[int]) -> str:
    words = [str(row) for row in rows]
    if len(words) > _ROWS_SHOWN:
        words[_ROWS_SHOWN - 1 :] = [f"{len(words) - _ROWS_SHOWN + 1} more"]
    if len(words) > 1:
        return f" for rows {', '.join(words[:-1])} and {words[-1]}"
    return f" for row {words[0]}" if words else ""
