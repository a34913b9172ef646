"""What the checks of a run's result share."""

from collections.abc import Iterator

from keras_gradcb._diagnosis.evidence import Answers, Evidence, Result
from keras_gradcb._diagnosis.ranking import Ranking, only_if, serious
from keras_gradcb._diagnosis.records import LEAST_GAIN
from keras_gradcb._stats.loss_curve import trend

FEWEST_STEPS = 50  # Before these, a bad result says nothing.
# A *gain* is the share of the way from a constant's score to a perfect one.
MASTERED, SOME_GAIN, FAR_BETTER = 0.9, 0.15, 0.35
_STILL_FALLING = 0.02  # The share by which the last epoch has lowered the loss.
_TOO_NOISY = 0.25  # The standard error of a gain from which there are too few rows to judge.


def _is_unexplained(ranking: Ranking) -> bool:
    """Layers that training has only partly blocked do not explain a bad result."""
    is_blocked = any(finding.severity == "problem" for finding in ranking.damage)
    return not is_blocked and not serious([*ranking.causes, *ranking.symptoms])


if_unexplained = only_if(_is_unexplained)


def final_results(evidence: Evidence) -> Iterator[Result]:
    """Those of a model that has trained for long enough to be judged by them."""
    return iter(evidence.results if evidence.steps >= FEWEST_STEPS else ())


def beats_constant(answers: Answers | None) -> bool:
    return bool(answers and answers.score and answers.score.beats_constant)


def is_like_constant(answers: Answers | None) -> bool:
    """Whether there are enough rows to say that it does no better than a constant."""
    score = answers and answers.score
    if not score or score.noise > _TOO_NOISY:
        return False
    return score.gain < max(min(2 * score.noise, SOME_GAIN), LEAST_GAIN)


def has_failed(evidence: Evidence) -> bool:
    """Whether it was trained, and an output is no better than a constant on its training rows."""
    return evidence.is_trained and any(is_like_constant(r.training) for r in evidence.results)


def has_mastered(evidence: Evidence) -> bool:
    """Whether every output is nearly perfect, so that nothing can have done much harm."""
    scores = evidence.scores if evidence.is_trained else ()
    return bool(scores) and all(score.gain > MASTERED for score in scores)


def of_output(evidence: Evidence, answers: Answers) -> str:
    """Words that name the output, if there are several."""
    return f" at '{answers.output}'" if len(evidence.outputs) > 1 else ""


def linear_model(evidence: Evidence, answers: Answers) -> Answers | None:
    """What a linear model answers to training rows that it was not fitted to."""
    found = (each.linear[0] for each in evidence.labels if each.output.layer == answers.output)
    return next((each for each in found if each and each.score), None)


def lags_linear_model(evidence: Evidence) -> Answers | None:
    """The answers of a linear model, if it does far better than the trained one."""
    for result in final_results(evidence):
        linear = result.training and linear_model(evidence, result.training)
        if linear and result.training and linear.gain > max(result.training.gain, 0) + FAR_BETTER:
            return linear
    return None


def next_step(evidence: Evidence, answers: Answers) -> str:
    """Advice for a bad result without a known cause: whether to look at the data or the model."""
    losses, linear = evidence.logs.get("loss", []), linear_model(evidence, answers)
    steps = []
    if len(losses) > 1 and trend(losses[-2], losses[-1], _STILL_FALLING) == "falling":
        steps.append("The loss is still falling, so train for longer.")
    if linear and beats_constant(linear) and linear.gain > SOME_GAIN:
        steps.append(
            f"A linear model of the same inputs gets {linear.score}, so they do hold the answer: "
            "look at the layers and the optimizer."
        )
    else:
        steps.append("Look at a few rows to see that the targets belong to their inputs.")
    if not evidence.trial:
        steps.append("`diagnose(..., trial_steps=200)` tests other learning rates and the labels.")
    return " ".join(steps)
