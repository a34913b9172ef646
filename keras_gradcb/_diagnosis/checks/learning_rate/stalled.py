"""What a fit shows of a rate that is too low."""

import math
from collections.abc import Iterator

import numpy as np

from keras_gradcb._diagnosis.checks import _results
from keras_gradcb._diagnosis.checks.learning_rate.steps import (
    TINY_STEP,
    TRY_RATES,
    as_too_low,
    peak_rate,
    rate_finding,
    relative_step,
)
from keras_gradcb._diagnosis.evidence import Evidence
from keras_gradcb._diagnosis.ranking import only_if, serious
from keras_gradcb._diagnosis.records import Finding
from keras_gradcb._stats.loss_curve import WINDOW, trend

FLAT_LOSS, BARELY_MOVED = 0.01, 0.05  # The changes of the loss and of the kernels in a stalled fit.
MOVED_LITTLE = 0.15  # The change of the kernels in a fit that lags behind a linear model.
RAISE, RAISE_OR_WAIT = f"Raise it. {TRY_RATES}", f"Raise it, or train for longer. {TRY_RATES}"


@as_too_low
def stalled_fit(evidence: Evidence) -> Iterator[Finding]:
    history, rate = evidence.history, evidence.learning_rate
    if not history or len(history.first_losses) < WINDOW or history.has_overflowed:
        return
    if evidence.has_learned or evidence.updates.optimizer is None or evidence.updates.warms_up:
        return
    # A fit that took up a trained model, with no constant to compare with, may have converged.
    may_be_done = evidence.error is None and not history.began_untrained
    if history.is_early or rate > history.first_rate or may_be_done:
        return
    half = min(history.steps // 2, WINDOW)
    first, latest = np.array(history.first_losses[:half]), np.array(history.losses[-half:])
    noise = 2 * math.sqrt((first.var() + latest.var()) / half)
    if trend(first.mean(), latest.mean(), FLAT_LOSS, noise) != "flat":
        return
    moved = max(history.changes(evidence.model).values(), default=1.0)
    if moved < min(TINY_STEP * history.steps, BARELY_MOVED):
        message = (
            f"The loss has not moved in {history.steps} steps, from {first.mean():.4g} to "
            f"{latest.mean():.4g}, and the updates are tiny: no kernel has changed by more "
            f"than {moved:.1e} of its size. The rate, {rate:.2g}, is too low."
        )
        yield rate_finding("warning", message, RAISE)


@only_if(lambda ranking: not serious([*ranking.causes, *ranking.symptoms, *ranking.damage]))
@as_too_low
def too_slow(evidence: Evidence) -> Iterator[Finding]:
    """A bad result, from weights that have hardly moved."""
    rate = evidence.learning_rate
    if evidence.has_learned or evidence.updates.warms_up or not rate or evidence.trial:
        return
    if peak_rate(evidence) > 2 * rate:  # The fit did not run at this rate.
        return
    linear = _results.lags_linear_model(evidence)
    has_failed = evidence.steps >= _results.FEWEST_STEPS and _results.has_failed(evidence)
    if not (linear or has_failed) or not (step := relative_step(evidence)):
        return
    moved = step * evidence.steps
    if evidence.history and evidence.history.steps == evidence.steps:
        moved = max(evidence.history.changes(evidence.model).values(), default=moved)
    # Without the linear model, the gradient may be small because there is nothing to learn.
    if 0 < moved < (MOVED_LITTLE if linear else min(TINY_STEP * evidence.steps, BARELY_MOVED)):
        result = "no better than a constant"
        result = f"far behind a linear one, which gets {linear.score}" if linear else result
        message = (
            f"The rate, {rate:.2g}, is too low for a fit of {evidence.steps:,} "
            f"steps, in which the kernels change by about {moved:.1e} of their size. The model is "
            f"{result}."
        )
        yield rate_finding("warning", message, RAISE_OR_WAIT)
