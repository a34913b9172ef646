"""The report for a terminal, in the order of the page, and short enough for one screen."""

import textwrap
from collections.abc import Sequence

from keras_gradcb._log import tags
from keras_gradcb._summary import verdict, words
from keras_gradcb._summary.comparison import MAIN_COLUMNS, Comparison
from keras_gradcb._summary.logged_run import LoggedRun
from keras_gradcb._utils.names import as_columns
from keras_gradcb._utils.terminal import wrap

_WIDTH, _LONGEST_CODE, _FAULTS_WIDTH = 100, 190, 36
_MOST_ADVICE, _MOST_CODE_LINES, _MOST_EVENTS, _MOST_VERDICTS = 3, 8, 4, 2  # That are shown.
_UNTRIED = "This is untested: `gradcb --repair` tests it."


def of_run(run: LoggedRun) -> str:
    in_verdict = tags.FIT_ENDED, tags.NOT_WATCHED, *[words.FINDING] * bool(run.diagnosis)
    groups = [each for each in words.grouped_events(run) if not each[0][1].startswith(in_verdict)]
    events = [_cut(f"{words.steps_of(group)}: {group[0][1]}", "  ") for group in groups]
    if hidden := sum(map(len, groups[_MOST_EVENTS:])):
        events[_MOST_EVENTS:] = [f"  ... and {hidden:,} more."]
    curves = words.of_epochs(run), words.of_layers(run), " ".join(words.details(run))
    rest = [line for sentence in curves for line in _lines(sentence)]
    return _joined(_opening(run), _advice(run), rest + ["Events:", *events] * bool(events))


def of_runs(runs: Sequence[LoggedRun], most_rows: int | None = None) -> str:
    """It ends with what to change in one run: the last that has a fault, or else the best."""
    if len(runs) == 1:
        return of_run(runs[0])
    comparison = Comparison(runs)
    cells = (row[:MAIN_COLUMNS] for row in comparison.table())
    heading, *rows = ([*first, _cut(faults, width=_FAULTS_WIDTH)] for *first, faults in cells)
    table = as_columns([heading, *rows[:most_rows]]).splitlines()
    if hidden := len(rows) + 1 - len(table):
        table.append(f"... and {hidden:,} more.")
    faulty = [run for run in runs if verdict.severity(run) in ("problem", "warning")]
    run, sentences = (faulty or comparison.ranked[:1])[-1], " ".join(comparison.sentences())
    others = [_opening(each) for each in runs if each is not run and len(runs) <= _MOST_VERDICTS]
    return _joined(_lines(sentences), table, *others, _opening(run), _advice(run, 1))


def _opening(run: LoggedRun) -> list[str]:
    return [words.headline(run), *_lines(" ".join(verdict.sentences(run)))]


def _advice(run: LoggedRun, most: int = _MOST_ADVICE) -> list[str]:
    """The first finding is given in full, and what a recovery advises, which is short."""
    lines, found = [], verdict.advice(run)
    in_full = len(found) - len(run.diagnosis.faults if run.diagnosis else ()) + 1
    for place, each in enumerate(found[:most], 1):
        text = f"{place}. {each.finding}"
        lines += _lines(text, "   ") if place <= in_full else [_cut(text)]
        if each.code and place <= in_full:
            code = [f"# {each.action}. {_UNTRIED}"] * bool(each.action) + each.code.splitlines()
            if len(code) > _MOST_CODE_LINES + 1:
                code[_MOST_CODE_LINES:] = ["# The report's page has the rest."]
            lines += [
                f"     {line[:_LONGEST_CODE]}" + " ..." * (len(line) > _LONGEST_CODE)
                for line in code
            ]
    lines += [f"... and {len(found) - most} more."] * (len(found) > most)
    return ["What to change:", *lines] * bool(lines)


def _lines(text: str, indent: str = "") -> list[str]:
    lines = wrap(text, _WIDTH - len(indent))
    return lines[:1] + [indent + line for line in lines[1:]]


def _cut(text: str, indent: str = "", width: int = _WIDTH) -> str:
    return indent + textwrap.shorten(text, width - len(indent), placeholder=" ...")


def _joined(*blocks: list[str]) -> str:
    return "\n\n".join("\n".join(lines) for lines in blocks if lines)
