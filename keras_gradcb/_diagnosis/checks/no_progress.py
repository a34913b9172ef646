"""The model is no better than a constant, and no other check explains it.

That is a gain under twice its standard error and under {_results.SOME_GAIN:.0%}, on the validation
rows if there are any. It is a warning after {_results.FEWEST_STEPS} steps, and a problem after
{MANY_STEPS}. It is also a warning if no run of a trial of {no_signal.FEWEST_STEPS} steps or more
learned. A linear model of the same inputs says whether to look at the data or at the model.

Fix: a `class_weight`, if a class is rare.
"""

from collections.abc import Iterator

from keras_gradcb._diagnosis.checks import _results, constant_output, no_signal
from keras_gradcb._diagnosis.evidence import Evidence
from keras_gradcb._diagnosis.evidence.trial import CLEAR_SIGNAL
from keras_gradcb._diagnosis.records import Finding

MAY_PASS = True
fixes = constant_output.fixes

MANY_STEPS = 200
# A loss of the user's own may aim at something else than the mean, such as a quantile.
_FOLLOWS_TARGETS = 0.5


@_results.if_unexplained
def check(evidence: Evidence) -> Iterator[Finding]:
    for result in _results.final_results(evidence):
        answers, score = result.judged, result.score
        if not (answers and score and _results.is_like_constant(answers)):
            continue
        if not (result.output.custom_loss and answers.correlation > _FOLLOWS_TARGETS):
            message = f"After {evidence.steps:,} steps the model gets {score.beside_constant}."
            if score.is_held_out and result.training and result.training.score:
                message += f" On training rows it gets {result.training.score}."
            severity = "problem" if evidence.steps >= MANY_STEPS else "warning"
            layer = answers.output if len(evidence.outputs) > 1 else None
            fix = _results.next_step(evidence, answers)
            yield Finding("no_progress", severity, layer, message, fix)


@_results.if_unexplained
def in_trial(evidence: Evidence) -> Iterator[Finding]:
    trial = evidence.trial
    if not trial or trial.steps < no_signal.FEWEST_STEPS or not trial.search:
        return
    if any(run.has_learned for run in trial.search) or trial.signal >= CLEAR_SIGNAL:
        return
    # Without a constant to compare with, a trained model may have converged.
    may_be_done = evidence.is_trained and not evidence.scores
    if not may_be_done and not any(s.beats_constant for s in (*evidence.scores, *trial.scores)):
        message = (
            f"In a trial of {trial.steps} steps the loss {trial.runs[0].outcome}, and no other "
            "learning rate got the model to learn."
        )
        answers = next((result.judged for result in evidence.results if result.judged), None)
        fix = f"{_results.next_step(evidence, answers)} " if answers else ""
        fix += "A hard task may need more steps."
        yield Finding("no_progress", "warning", None, message, fix)
