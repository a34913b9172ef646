"""The model memorized its rows, and learned nothing that holds for others.

In a trial, no run fitted held-out rows' own targets better than shuffled ones by
{trial.CLEAR_SIGNAL} standard deviations. The held-out loss itself would mislead, as overfitting
raises it. The test needs {trial.FEWEST_HELD_OUT} held-out rows, {trial.FEWEST_UNCOMMON} of them
outside the most common class, and is only a note with fewer than {FEWEST_STEPS} steps. A task that
shows no progress for longer than the trial, such as parity, looks the same.

After a fit it is a warning if the model beats a constant on its training rows alone, the validation
loss never fell by {FALLEN:.0%}, and a linear model finds nothing either. Too few rows look the
same.

It is also a warning if {ALL_ALIKE} rows or more, from all over the data, have one class or mask.
"""

from collections.abc import Iterator

import numpy as np

from keras_gradcb._diagnosis.checks import _results
from keras_gradcb._diagnosis.evidence import Evidence, trial
from keras_gradcb._diagnosis.evidence.loss_form import CROSS_ENTROPIES
from keras_gradcb._diagnosis.ranking import Ranking, only_if, serious
from keras_gradcb._diagnosis.records import Finding
from keras_gradcb._stats.loss_curve import trend

MAY_PASS = True

FEWEST_STEPS, FALLEN, ALL_ALIKE = 30, 0.1, 100
NEARLY_CLEAR = trial.CLEAR_SIGNAL - 0.5  # From this signal on, it is only a warning.
_CHECK_ORDER = (
    "Check that the targets belong to their inputs: look for arrays that were shuffled, sorted or "
    "filtered apart. If they do, the inputs may not hold the answer, or it takes more rows."
)


def _nothing_hides_a_signal(ranking: Ranking) -> bool:
    """Raw inputs or a wrong loss can, and are to be fixed first."""
    has_other_cause = any(cause.kind != "learning_rate" for cause in serious(ranking.causes))
    return not has_other_cause and not ranking.has_problem_besides("learning_rate")


@only_if(_nothing_hides_a_signal)
def check(evidence: Evidence) -> Iterator[Finding]:
    result = evidence.trial
    if not (result and result.memorized and result.lacks_signal):
        return
    message = (
        f"In a trial of {result.steps} steps the model memorized its rows: their loss "
        f"{result.memorized.outcome} at a rate of {result.memorized.learning_rate:.2g}. But no run "
        f"fitted {result.held_out_rows} other rows' own targets clearly better than shuffled ones."
    )
    fix = _CHECK_ORDER
    severity = "problem" if result.signal < NEARLY_CLEAR else "warning"
    if result.steps < FEWEST_STEPS:
        severity, fix = "note", "So few steps prove little: try `trial_steps=200`."
    yield Finding("no_signal", severity, None, message, fix)


@_results.if_unexplained
def one_target(evidence: Evidence) -> Iterator[Finding]:
    rows, outputs = evidence.training_rows, evidence.outputs
    is_classifier = len(outputs) == 1 and outputs[0].form.family in CROSS_ENTROPIES
    if is_classifier and rows and rows.is_representative and len(rows.targets) == 1:
        targets = rows.targets[0]
        if len(targets) >= ALL_ALIKE and not np.ptp(targets.astype("float32"), axis=0).any():
            message = f"All {len(targets):,} training rows that were read have the same target."
            fix = "A constant fits them perfectly. Check the code that makes the targets."
            yield Finding("no_signal", "warning", None, message, fix)


@_results.if_unexplained
def after_fit(evidence: Evidence) -> Iterator[Finding]:
    losses = evidence.logs.get("val_loss", [0.0])
    if trend(losses[0], min(losses), FALLEN) == "falling":
        return
    for result in _results.final_results(evidence):
        own, score = result.training, result.score
        if not (own and own.score and score and _results.is_like_constant(result.held_out)):
            continue
        has_signal = _results.beats_constant(_results.linear_model(evidence, own))
        if own.score.beats_constant and own.gain > _results.SOME_GAIN and not has_signal:
            message = (
                f"The model has memorized its rows, on which it gets {own.score}"
                f"{_results.of_output(evidence, own)}. But it gets {score.beside_constant}."
            )
            yield Finding("no_signal", "warning", None, message, _CHECK_ORDER)
            return
