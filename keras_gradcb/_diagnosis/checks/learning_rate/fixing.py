"""The fixes for each sign of a wrong rate."""

from collections.abc import Iterator

from keras_gradcb._diagnosis.checks import exploding
from keras_gradcb._diagnosis.checks._optimizer_advice import HIGH_MOMENTUM, shorter_steps, with_rate
from keras_gradcb._diagnosis.checks.learning_rate import fine_tuning, schedules, stalled
from keras_gradcb._diagnosis.checks.learning_rate.trials import advised_factor, in_trial
from keras_gradcb._diagnosis.evidence import Evidence
from keras_gradcb._diagnosis.fixes import Fix
from keras_gradcb._diagnosis.ranking import is_from
from keras_gradcb._diagnosis.records import Finding

USUAL_RATE, USUAL_EPSILON = 1e-3, 1e-7
LARGE_EPSILON = 1e-3  # From this on, Adam's and RMSprop's steps shrink with a typical gradient.


def fixes(evidence: Evidence, finding: Finding) -> Iterator[Fix]:
    optimizer = evidence.updates.optimizer
    if is_from(schedules.dead_schedule, evidence, finding):
        yield from schedules.longer_schedule(evidence)
    elif not evidence.learning_rate:
        yield Fix(evidence, "Raise the learning rate").optimizer(learning_rate=USUAL_RATE)
    elif finding.advice in (stalled.RAISE, stalled.RAISE_OR_WAIT):
        return  # Only a trial can say by how much.
    elif is_from(in_trial, evidence, finding) and (factor := advised_factor(evidence)):
        if factor > 1 and getattr(optimizer, "epsilon", 0) >= LARGE_EPSILON:
            yield Fix(evidence, "Lower epsilon", saves_time=True).optimizer(epsilon=USUAL_EPSILON)
        if factor < 1 and getattr(optimizer, "momentum", 0) > HIGH_MOMENTUM:
            yield next(shorter_steps(evidence))
        yield with_rate(evidence, factor)
    elif (factor := fine_tuning.safe_factor(evidence)) < 1:
        yield with_rate(evidence, factor)
    elif not evidence.is_trained and (limit := exploding.stable_rate(evidence)):
        yield with_rate(evidence, limit / 10 / evidence.learning_rate)
    else:
        yield from shorter_steps(evidence)
