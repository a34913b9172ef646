"""In a trial the model memorized its rows, and learned nothing that holds for others.

No run fitted held-out rows' own targets better than shuffled ones by {trial.CLEAR_SIGNAL} standard
deviations. The held-out loss itself would mislead, as overfitting raises it. The test needs
{trial.FEWEST_HELD_OUT} held-out rows, {trial.FEWEST_UNCOMMON} of them outside the most common
class, and is only a note with fewer than {FEWEST_STEPS} steps. A task that shows no progress for
longer than the trial, such as parity, looks the same.
"""

from collections.abc import Iterator

from keras_gradcb._diagnosis.evidence import Evidence, trial
from keras_gradcb._diagnosis.ranking import Ranking, only_if, serious
from keras_gradcb._diagnosis.records import Finding

FEWEST_STEPS = 30
NEARLY_CLEAR = trial.CLEAR_SIGNAL - 0.5  # From this signal on, it is only a warning.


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
    fix = (
        "Check that the targets belong to their inputs: look for arrays that were shuffled, sorted "
        "or filtered apart. If they do, the inputs may not hold the answer, or it takes more rows."
    )
    severity = "problem" if result.signal < NEARLY_CLEAR else "warning"
    if result.steps < FEWEST_STEPS:
        severity, fix = "note", "So few steps prove little: try `trial_steps=200`."
    yield Finding("no_signal", severity, None, message, fix)
