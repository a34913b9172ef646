"""Writes the summary of one run or several as HTML."""

from collections.abc import Sequence
from html import escape

from keras_gradcb._log import picture
from keras_gradcb._summary import plot, words
from keras_gradcb._summary.logged_run import LoggedRun
from keras_gradcb._utils import pages

_MOST_EVENTS = 1000
_STYLE = """
.gradcb .words th, .gradcb .words td {text-align: left; vertical-align: top}
.gradcb .words td:nth-child(n+2) {white-space: normal}
.gradcb .words td:first-child {white-space: nowrap; width: 1%}
.gradcb .summary p {margin: 4px 0}
"""


def document(runs: Sequence[LoggedRun]) -> str:
    return pages.document(f"Gradients of {', '.join(run.name for run in runs)}", fragment(runs))


def fragment(runs: Sequence[LoggedRun]) -> str:
    curves = ""
    if any(len(run.steps) for run in runs):
        curves = pages.plot(lambda: plot.curves(runs), "Loss, global norm and learning rate")
    if len(runs) == 1:
        return pages.fragment([_summary(runs[0]), curves, _details(runs[0])], _STYLE)
    parts = [f"<h2>{len(runs)} runs</h2>", _table(words.comparison(runs)), curves]
    return pages.fragment([*parts, *(_summary(run) + _details(run) for run in runs)], _STYLE)


def _summary(run: LoggedRun) -> str:
    lines = [f"<p>{escape(sentence)}</p>" for sentence in words.sentences(run)]
    if run.failure_step is not None:
        lines[0] = f'<div class="finding" style="border-color: #c62828">{lines[0]}</div>'
    return f'<h2>{escape(words.headline(run))}</h2><div class="summary">{"".join(lines)}</div>'


def _details(run: LoggedRun) -> str:
    """A log has a picture for each fit. With many fits or no picture, a coarser one is drawn."""
    pictures = run.pictures
    if len(pictures) not in (1, 2):
        pictures = [picture.draw(grid)] if (grid := run.grid()).names else []
    parts = [pages.image("image/png", png, "Norms by layer and step") for png in pictures]
    if rows := [[f"{step:,}", text] for step, text in run.events]:
        if (hidden := len(rows) - _MOST_EVENTS) > 0:
            rows[_MOST_EVENTS // 2 : -_MOST_EVENTS // 2] = [["…", f"{hidden:,} more"]]
        parts.append(f"<h3>Events</h3>{_table([['Step', 'Event'], *rows])}")
    return "".join(parts)


def _table(rows: list[list[str]]) -> str:
    def line(cells: list[str], tag: str = "td") -> str:
        return "<tr>" + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in cells) + "</tr>\n"

    body = line(rows[0], "th") + "".join(map(line, rows[1:]))
    return f'<div class="scroll"><table class="words">{body}</table></div>'
