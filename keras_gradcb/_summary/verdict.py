"""What a report begins with: whether the run was good, and what to change."""

import math
import textwrap
from typing import NamedTuple

from keras_gradcb._diagnosis.records import Finding, count_faults
from keras_gradcb._log import tags
from keras_gradcb._summary.logged_run import REWIND, SKIPS, LoggedRun
from keras_gradcb._summary.words import number
from keras_gradcb._utils.names import count, listed_rows

_MOST_SCORES, _MOST_ROWS, _LONGEST_ERROR = 3, 12, 280
UNTRIED = (
    "The code goes between `compile` and `fit`, and has not been tried. `gradcb --repair SCRIPT` "
    "or `gradcb.repair` tries each fix on held-out rows."
)
_NOT_DIAGNOSED = "For a diagnosis, run the script with `gradcb`, or add `GradientDiagnosis`."
_TRY_RECOVERY = (
    "Its gradient had spikes: `gradcb --recover` or `GradientRecovery` skips corrupt records, "
    "names their rows, and rewinds a divergence."
)
_NO_END = "The log ends in mid-fit: that fit is still running, or was cut off."
_BEFORE_A_STEP = "If Keras refuses the shapes of the targets, `gradcb --repair SCRIPT` has a fix."


class Advice(NamedTuple):
    """One thing to change. Its `code`, which may be empty, does what `action` says."""

    finding: Finding
    action: str = ""
    code: str = ""


def severity(run: LoggedRun) -> str:
    """`"problem"`, `"warning"`, `"good"`, or `"note"` if too little is known."""
    worst = [each.finding.severity for each in advice(run)]
    if run.failure_step is not None or "problem" in worst:
        return "problem"
    if worst or ending(run):
        return "warning"
    return "good" if run.scores and all(score.beats_constant for score in run.scores) else "note"


def sentences(run: LoggedRun) -> list[str]:
    """The verdict, and then what else decided the run."""
    if not len(run.steps):
        hint = _BEFORE_A_STEP if run.early_end and not run.early_end.is_interrupt else ""
        return list(filter(None, [ending(run), hint, _gaps(run)]))
    result = _diagnosed(run) if run.diagnosis else _from_history(run)
    rest = _failure(run), ending(run), _recovered(run), _gaps(run)
    if not (run.diagnosis or _gaps(run)):
        return list(filter(None, [rest[0], result, *rest[1:], _NOT_DIAGNOSED]))
    return list(filter(None, [result, *rest]))


def ending(run: LoggedRun) -> str:
    """The exception that ended the last fit."""
    if not (end := run.early_end):
        return _NO_END * run.is_unfinished
    if end.is_interrupt:
        return f"The fit was interrupted after step {run.last_step:,}."
    error = textwrap.shorten(end.error, _LONGEST_ERROR, placeholder=" ...")
    return f"The fit ended {'before its first step, ' * end.is_before_a_step}with {error}"


def advice(run: LoggedRun) -> list[Advice]:
    """Corrupt records come first, as they may have caused the rest."""
    found, recovery = [], run.recovery
    if rows := recovery.get("bad_rows"):
        number_of_rows = recovery["bad_row_count"]
        shown = listed_rows(rows, _MOST_ROWS) if len(rows) == number_of_rows else "many rows"
        text = f"Training left out {shown} of the data, which it found corrupt."
        first = f"  # The first of {number_of_rows:,}." * (len(rows) < number_of_rows)
        code = f"bad_rows = {rows}{first}\nx, y = (np.delete(a, bad_rows, axis=0) for a in (x, y))"
        title = count(number_of_rows, "bad row")
        found.append(Advice(Finding(title, "warning", None, text, "Fix or drop them."), code=code))
    if next_time := recovery.get("rate_advice"):
        text = "The run diverged at the rate that it was given."
        found.append(Advice(Finding("learning rate cut", "warning", None, text, next_time)))
    if diagnosis := run.diagnosis:
        fixes = [*diagnosis.fixes, *[("", "")] * len(diagnosis.faults)]
        found += [Advice(each, *fix) for each, fix in zip(diagnosis.faults, fixes, strict=False)]
    return found


def _diagnosed(run: LoggedRun) -> str:
    diagnosis = run.diagnosis
    assert diagnosis
    status = "no fault was found"
    if faults := count_faults(diagnosis.findings):
        kinds = ", ".join(dict.fromkeys(each.kind for each in diagnosis.faults))
        status = f"it has {faults}: {kinds}"
    elif not diagnosis.scores:
        status = "its training step shows no fault"
    elif not all(score.beats_constant for score in diagnosis.scores):
        status = "that is no clear gain" + ", for no known cause" * (not ending(run))
    elif advice(run):
        status = "no other fault was found than those that it recovered from"
    worst_first = sorted(diagnosis.scores, key=lambda s: (math.isfinite(s.value), s.gain))
    scores = [
        score.beside_constant + f" ('{score.output}')" * (len(worst_first) > 1)
        for score in worst_first[:_MOST_SCORES]
    ]
    result = f"gets {'; '.join(scores)}" if scores else "could not be scored beside a constant"
    if hidden := len(worst_first) - len(scores):
        result += f"; and more at {hidden} other outputs"
    if scores and not math.isfinite(worst_first[0].value):
        rows = "held-out" if worst_first[0].is_held_out else "training"
        result = f"answers some {rows} rows with NaN or Inf"
    is_last = diagnosis.step >= run.steps[-1]
    subject = "The model" if is_last else f"At step {diagnosis.step:,}, the model"
    return f"{subject} {result if is_last or scores else 'was not scored'}, and {status}."


def _from_history(run: LoggedRun) -> str:
    for prefix in "val_", "":
        keys = [f"{prefix}{key}" for key in (run.metric, "loss") if key]
        last = [f"{k} {number(v[-1])}" for k in keys if len(v := run.by_epoch(k)[1])]
        if last:
            return f"Its last epoch has {' and '.join(last)}."
    return ""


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


def _recovered(run: LoggedRun) -> str:
    counts = {"rewind": len(run.events_of(REWIND)), "skip": len(run.events_of(SKIPS))}
    done = [count(number, noun) for noun, number in counts.items() if number]
    if not done and run.spikes and severity(run) == "problem":
        return _TRY_RECOVERY
    return f"It had {' and '.join(done)}." if done else ""


def _gaps(run: LoggedRun) -> str:
    return " ".join(dict.fromkeys(text for _, text in run.events_of(tags.NOT_WATCHED)))
