"""A schedule that takes the rate away too soon."""

from collections.abc import Iterator

import keras
import numpy as np

from keras_gradcb._diagnosis.checks import _results
from keras_gradcb._diagnosis.checks.learning_rate.steps import (
    as_too_low,
    rate_finding,
    rates_over_the_fit,
)
from keras_gradcb._diagnosis.evidence import Evidence
from keras_gradcb._diagnosis.fixes import Fix, as_code
from keras_gradcb._diagnosis.ranking import only_if
from keras_gradcb._diagnosis.records import Finding
from keras_gradcb._keras import optimizers
from keras_gradcb._stats.loss_curve import trend
from keras_gradcb._utils.rounding import significant

DEAD_RATE, DEAD_SHARE, STILL_FALLING = 0.01, 0.5, 0.02


# A callback may have cut the rate because the run had already diverged.
@only_if(lambda ranking: not ranking.has_problem("learning_rate"))
@as_too_low
def dead_schedule(evidence: Evidence) -> Iterator[Finding]:
    rates = np.array(rates_over_the_fit(evidence) if evidence.is_settled else [])
    if len(rates) < 2 or not rates.max() > 0 or _results.has_mastered(evidence):
        return
    alive = np.flatnonzero(rates > DEAD_RATE * rates.max())[-1] + 1
    if alive > (1 - DEAD_SHARE) * len(rates) or _had_converged(evidence, rates):
        return
    message = (
        f"The schedule takes the rate from {rates.max():.2g} to {rates[alive]:.2g} within the "
        f"first {alive / len(rates):.0%} of the fit, and it ends at {rates[-1]:.2g}. From "
        "then on the weights hardly change."
    )
    fix = (
        "Let it decay over the whole fit. `LearningRateScheduler` passes its function the last "
        "epoch's rate, so any factor compounds, and `ReduceLROnPlateau` takes a `min_lr`."
    )
    if optimizers.has_schedule(optimizer := evidence.updates.optimizer):
        steps = max(evidence.steps, evidence.fit.steps if evidence.fit else 0)
        takes_length = hasattr(optimizers.rate_source(optimizer), "decay_steps")
        span = f"`decay_steps={steps}`" if takes_length else f"all {steps:,} of them"
        fix = f"A schedule counts steps, not epochs: let it decay over {span}."
    yield rate_finding("warning", message, fix)


def _had_converged(evidence: Evidence, rates: np.ndarray) -> bool:
    """Whether a loss had stopped falling while the rate was still near its peak."""
    share = np.flatnonzero(rates > rates.max() / 3)[-1] / len(rates)
    for losses in (evidence.logs.get(key, []) for key in ("loss", "val_loss")):
        epoch = min(round(share * len(losses)), len(losses) - 1)
        if epoch > 0 and trend(losses[epoch - 1], losses[epoch], STILL_FALLING) != "falling":
            return True
    return False


def longer_schedule(evidence: Evidence) -> Iterator[Fix]:
    optimizer, steps = evidence.updates.optimizer, evidence.fit.steps if evidence.fit else 0
    source = optimizers.rate_source(optimizer)
    peak = significant(max(rates_over_the_fit(evidence)), 2)
    if steps and hasattr(source, "decay_steps"):
        fix = Fix(evidence, "Let the rate decay over the whole fit")
        yield fix.optimizer(learning_rate=as_code(source, fix.names, decay_steps=steps))
    fix = Fix(evidence, f"Keep the learning rate at {peak:g}, without the schedule")
    if not optimizers.has_schedule(optimizer):
        scheduler = keras.callbacks.LearningRateScheduler
        has_scheduler = evidence.fit and evidence.fit.callback(scheduler)
        fix.callbacks(scheduler if has_scheduler else keras.callbacks.ReduceLROnPlateau)
    is_at_peak = peak == significant(evidence.learning_rate, 2)
    yield fix if is_at_peak and fix.code else fix.optimizer(learning_rate=peak)
