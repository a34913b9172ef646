"""The report as HTML: the verdict, what to change, the curves, the layers, and then the details."""

import functools
from collections.abc import Sequence
from html import escape

from keras_gradcb._diagnosis.report.marks import COLORS
from keras_gradcb._diagnosis.report.page import box, paragraph
from keras_gradcb._summary import plot, verdict, words
from keras_gradcb._summary.comparison import Comparison
from keras_gradcb._summary.logged_run import REWIND, LoggedRun
from keras_gradcb._utils import pages

_MOST_EVENTS = 200  # Of one group.
_OPEN_REWINDS = 10  # So many are each shown without a click.
_MOST_CURVES, _MOST_DRAWN_RUNS = 6, 3  # In one figure, and with a figure of their own.
_COLORS = COLORS | {"good": "#2a7d4f"}
_STYLE = """
.gradcb .verdict {font-size: 1.15em} .gradcb .verdict p + p {font-size: .87em}
.gradcb .quiet {color: #546e7a; margin: 8px 0} .gradcb .quiet p {margin: 0}
.gradcb .words th, .gradcb .words td {text-align: left; vertical-align: top; white-space: nowrap}
.gradcb .event {border-top: 1px solid #eceff1; padding: 5px 0; font-size: 14px}
.gradcb .event p {margin: 2px 0} .gradcb summary {cursor: pointer; color: #1f6fb2}
.gradcb .run > summary {font-size: 1.1em; padding: 8px 0; border-top: 2px solid #dde3e6}
"""


def document(runs: Sequence[LoggedRun]) -> str:
    name = runs[0].name if len(runs) == 1 else f"{len(runs)} runs"
    return pages.document(f"Report of {name}", fragment(runs))


def fragment(runs: Sequence[LoggedRun]) -> str:
    if len(runs) == 1:
        return pages.fragment([_quiet(words.headline(runs[0])), *_of_run(runs[0])], _STYLE)
    comparison = Comparison(runs)
    ranked = comparison.ranked
    drawn = ranked if len(runs) <= _MOST_CURVES else [*ranked[: _MOST_CURVES - 1], ranked[-1]]
    parts = [_quiet(f"{len(runs)} runs"), _verdict(comparison.sentences(), "note")]
    parts += [_table(comparison.table()), "<h2>Curves</h2>", _figure(drawn, comparison)]
    parts += [_quiet(f"These are the best {len(drawn) - 1} and the worst.")] * (drawn is not ranked)
    parts.append("<h2>Each run</h2>")
    with_figure = list(dict.fromkeys(map(id, [runs[-1], ranked[0], *reversed(ranked)])))
    for run in reversed(runs):
        body = "".join(_of_run(run, id(run) in with_figure[:_MOST_DRAWN_RUNS]))
        start = f'<details class="run"{" open" * (run is runs[-1])}>'
        parts.append(f"{start}<summary>{escape(words.headline(run))}</summary>{body}</details>")
    return pages.fragment(parts, _STYLE)


def _of_run(run: LoggedRun, has_figure: bool = True) -> list[str]:
    parts = [_verdict(verdict.sentences(run), verdict.severity(run))]
    if advice := verdict.advice(run):
        parts += ["<h2>What to change</h2>", *map(_advice, advice)]
        parts += [_quiet(verdict.UNTRIED)] * any(each.action for each in advice)
    if not len(run.steps):
        return parts
    parts += ["<h2>Curves and layers</h2>", paragraph(words.of_epochs(run))]
    parts += [_figure([run]) if has_figure else "", paragraph(words.of_layers(run))]
    parts += ["<h2>Details</h2>", paragraph(" ".join(words.details(run)))]
    parts += map(_events, words.grouped_events(run))
    return [*parts, _quiet(run.diagnosis.scope) if run.diagnosis else ""]


def _verdict(sentences: list[str], severity: str) -> str:
    start = f'<div class="finding verdict" style="border-color: {_COLORS[severity]}">'
    return f"{start}{''.join(map(paragraph, sentences))}</div>" if sentences else ""


def _advice(advice: verdict.Advice) -> str:
    finding, code = advice.finding, f"# {advice.action}.\n" * bool(advice.action) + advice.code
    text = paragraph(f"{finding.message} {finding.advice}")
    title = f"{finding.severity.capitalize()}: {finding.title}"
    return box(title, COLORS[finding.severity], text, f"<pre>{escape(code)}</pre>" * bool(code))


def _figure(runs: Sequence[LoggedRun], comparison: Comparison | None = None) -> str:
    if not any(len(run.steps) for run in runs):
        return ""
    draw = functools.partial(plot.figure, runs, comparison)
    description = "Training and validation curves by epoch, and the gradient on the same steps"
    return pages.plot(draw, description, functools.partial(draw, is_narrow=True))


def _events(group: list[tuple[int, str]]) -> str:
    def line(step: int, text: str) -> str:
        return f"<p><strong>Step {step:,}</strong> {paragraph(text).removeprefix('<p>')}"

    lines = [line(*event) for event in group[:_MOST_EVENTS]]
    lines += [f"<p>… and {len(group) - _MOST_EVENTS:,} more.</p>"] * (len(group) > _MOST_EVENTS)
    shown = _OPEN_REWINDS if group[0][1].startswith(REWIND) else 1
    if rest := group[shown:]:
        label = f"{len(rest):,} more like it, up to step {rest[-1][0]:,}"
        lines[shown:] = [f"<details><summary>{label}</summary>{''.join(lines[shown:])}</details>"]
    return f'<div class="event">{"".join(lines)}</div>'


def _quiet(text: str) -> str:
    return f'<div class="quiet">{paragraph(text)}</div>'


def _table(rows: list[list[str]]) -> str:
    def line(cells: list[str], tag: str = "td") -> str:
        return "<tr>" + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in cells) + "</tr>\n"

    body = line(rows[0], "th") + "".join(map(line, rows[1:]))
    return f'<div class="scroll"><table class="words">{body}</table></div>'
