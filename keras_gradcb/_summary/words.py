"""A run's summary in sentences, and a table that compares several runs."""

import collections
import math
import textwrap
from collections.abc import Callable, Sequence

import numpy as np

from keras_gradcb._log import tags
from keras_gradcb._summary.logged_run import LoggedRun
from keras_gradcb._utils.names import count

_FIRST_EVENTS, _LAST_EVENTS, _MOST_SPIKES = 6, 4, 8  # That are shown.


def summary(run: LoggedRun) -> str:
    lines = [_wrapped(sentence, "") for sentence in (headline(run), *sentences(run))]
    events = [_wrapped(f"Step {step:,}: {text}", "  ") for step, text in run.events]
    if (hidden := len(events) - _FIRST_EVENTS - _LAST_EVENTS) > 1:
        events[_FIRST_EVENTS:-_LAST_EVENTS] = [f"  ... and {hidden:,} more, in `events` ..."]
    return "\n".join([*lines, "Events:", *events] if events else lines)


def headline(run: LoggedRun) -> str:
    if not len(run.steps):
        return f"Run '{run.name}' has no step yet."
    return f"Run '{run.name}': steps {run.steps[0]:,} to {run.steps[-1]:,}."


def sentences(run: LoggedRun) -> list[str]:
    if not len(run.steps):
        return []
    parts = _failure(run), _levels(run, "Loss", tags.LOSS), _norm(run), _rate(run), _spikes(run)
    return list(filter(None, parts))


def comparison(runs: Sequence[LoggedRun]) -> list[list[str]]:
    """The rows of a table with a column for each run."""
    columns = [_facts(run) for run in runs]
    rows = [[label, *(column[label] for column in columns)] for label in columns[0]]
    return [["", *(run.name for run in runs)], *rows]


def _facts(run: LoggedRun) -> dict[str, str]:
    def of(function: Callable, values: np.ndarray) -> str:
        return _number(function(values)) if len(values) else "-"

    (_, losses), (_, norms) = run.medians(tags.LOSS), run.medians(tags.GLOBAL_NORM)
    rates, (steps, all_norms) = run.curve(tags.RATE)[1], run.curve(tags.GLOBAL_NORM)
    # An overflow that the loss scaler handles is routine, and is not marked as NaN or Inf.
    is_counted = np.isfinite(all_norms) | np.isin(steps, run.curve(tags.NONFINITE)[0])
    return {
        "Last step": f"{run.steps[-1]:,}" if len(run.steps) else "-",
        "Lowest loss": of(np.min, losses),
        "Last loss": of(np.min, losses[-1:]),
        "Median norm": of(np.median, norms),
        "Largest norm": of(np.max, all_norms[is_counted]),
        "Highest rate": of(np.max, rates),
        "Last rate": of(np.max, rates[-1:]),
        "Spikes": f"{len(run.spikes):,}",
        "Went wrong at": "-" if run.failure_step is None else f"step {run.failure_step:,}",
    }


def _failure(run: LoggedRun) -> str:
    if (step := run.failure_step) is None:
        return ""
    text, rate = f"It went wrong at step {step:,}", run.at(tags.RATE, step)
    text += "" if math.isnan(rate) else f", at a learning rate of {rate:.3g}"
    text += ", and did not come back."
    seen = run.next_with_norms(step)
    if layer := run.largest_layer(seen):
        when = "was then" if seen == step else f"at step {seen:,} was"
        text += f" The gradient {when} largest in '{layer}'."
    return text


def _levels(run: LoggedRun, label: str, tag: str) -> str:
    (steps, levels), values = run.medians(tag), run.curve(tag)[1]
    if not len(levels):
        return ""
    lowest, text = levels.argmin(), f"{label}: {_number(values[0])} at first, "
    if tag == tags.LOSS and lowest < len(levels) - 1 and levels[lowest] < values[0]:
        text += f"down to {_number(levels[lowest])} around step {steps[lowest]:,}, "
    return f"{text}{_number(levels[-1])} at the end."


def _norm(run: LoggedRun) -> str:
    steps, norms = run.curve(tags.GLOBAL_NORM)
    text = _levels(run, "Global norm", tags.GLOBAL_NORM)
    if (is_finite := np.isfinite(norms)).any():
        index = np.where(is_finite, norms, -1).argmax()
        text += f" The largest was {norms[index]:.3g}, at step {steps[index]:,}."
    bad_steps, counts = run.curve(tags.NONFINITE)
    if len(bad := bad_steps[counts > 0]):
        text += f" It was NaN or Inf in {count(len(bad), 'step')}, from step {bad[0]:,}."
    return text.strip()


def _rate(run: LoggedRun) -> str:
    steps, rates = run.curve(tags.RATE)
    if not len(rates):
        return ""
    if rates.min() == rates.max():
        return f"Learning rate: {rates[0]:.3g} throughout."
    top, text = rates.argmax(), f"Learning rate: {rates[0]:.3g} at first, "
    if rates[top] > max(rates[0], rates[-1]):
        text += f"up to {rates[top]:.3g} at step {steps[top]:,}, "
    return f"{text}{rates[-1]:.3g} at the end."


def _spikes(run: LoggedRun) -> str:
    if not (steps := run.spikes):
        return "No spike."
    shown = ", ".join(map(str, steps[:_MOST_SPIKES])) + ", ..." * (len(steps) > _MOST_SPIKES)
    text = f"{count(len(steps), 'spike')}, at step{'s' * (len(steps) > 1)} {shown}."
    if layers := collections.Counter(filter(None, map(run.largest_layer, steps))):
        most = ", ".join(f"'{layer}' ({number})" for layer, number in layers.most_common(3))
        text += f" Largest in {most}."
    return text


def _number(value: float) -> str:
    return f"{value:.3g}" if math.isfinite(value) else "NaN or Inf"


def _wrapped(text: str, indent: str) -> str:
    return textwrap.fill(
        text, 100, initial_indent=indent, subsequent_indent=f"{indent}  ", break_on_hyphens=False
    )
