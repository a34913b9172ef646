"""What a fit shows of a rate that is too high."""

import math
from collections.abc import Iterator

import numpy as np

from keras_gradcb._diagnosis.checks import _results
from keras_gradcb._diagnosis.checks._optimizer_advice import shorten_steps
from keras_gradcb._diagnosis.checks.learning_rate.steps import (
    HUGE_STEP,
    PLAIN_RMS,
    TRY_RATES,
    as_too_high,
    rate_finding,
    relative_step,
)
from keras_gradcb._diagnosis.evidence import Evidence
from keras_gradcb._diagnosis.ranking import Ranking, only_if, serious
from keras_gradcb._diagnosis.records import Finding

LARGE_STEP, LARGE_STEP_FOR_SGD = 0.15, 0.03  # As shares of a kernel's size.
ABOVE_USUAL = 0.04  # The same for a plain model: Adam at 0.004, or SGD at 0.04.
GROWN, UNLEARNED = 3, 0.95  # A kernel's growth, and an error that is no better than a constant's.
# A loss has diverged at these multiples of its lowest or its first value, unless it is still
# below the last multiple of the first.
ABOVE_BEST, ABOVE_FIRST, BELOW_FIRST = 10, 3, 0.8
_REBUILD, _RESTART = "Build the model again.", "Start again from fresh weights."


def _too_high(evidence: Evidence, message: str, restart: str) -> Finding:
    return rate_finding("problem", message, f"{restart} {shorten_steps(evidence)} {TRY_RATES}")


@as_too_high
def grown_kernels(evidence: Evidence) -> Iterator[Finding]:
    """Healthy kernels grow too, so the model must be worse than it began."""
    is_unlearned = (evidence.error or 0) > UNLEARNED and not evidence.has_bad_data
    if is_unlearned and evidence.initial and (evidence.loss or 0) >= (evidence.initial.loss or 0):
        yield from _large_steps(evidence, must_have_grown=True)


@only_if(lambda ranking: bool(serious(ranking.damage)))
@as_too_high
def damaged_layers(evidence: Evidence) -> Iterator[Finding]:
    yield from _large_steps(evidence, must_have_grown=False)


def _is_only_damaged(ranking: Ranking) -> bool:
    return bool(serious(ranking.damage)) and not serious([*ranking.causes, *ranking.symptoms])


@only_if(_is_only_damaged)
@as_too_high
def damage_on_easy_data(evidence: Evidence) -> Iterator[Finding]:
    if evidence.updates.optimizer is None or not _results.has_failed(evidence):
        return
    is_high = evidence.updates.size(PLAIN_RMS, PLAIN_RMS) / PLAIN_RMS > ABOVE_USUAL
    if is_high and (linear := _results.lags_linear_model(evidence)):
        message = (
            f"Training at a rate of {evidence.learning_rate:.2g} has damaged layers that worked "
            f"at the start, on data from which a linear model gets {linear.score}. That is the "
            "mark of steps that are too long."
        )
        yield _too_high(evidence, message, _REBUILD)


def _large_steps(evidence: Evidence, must_have_grown: bool) -> Iterator[Finding]:
    if evidence.has_learned or evidence.updates.optimizer is None or not evidence.initial:
        return
    now, first = evidence.kernel_sizes, evidence.initial.kernel_sizes
    growths = [now[key] / size for key, size in first.items() if size and key in now]
    growth = max((g if math.isfinite(g) else math.inf for g in growths), default=1.0)
    step = relative_step(evidence.initial) or 0.0
    large = LARGE_STEP_FOR_SGD if evidence.updates.is_sgd else LARGE_STEP
    grown = f"are up to {growth:.3g} times as large"
    if math.isinf(growth):
        large, grown = 3 * large, "hold NaN or Inf"  # Which has many other causes.
    if growth > GROWN and step > large or step > HUGE_STEP and not must_have_grown:
        message = (
            f"The learning rate ({evidence.learning_rate:.2g}) is too high, and the model has "
            f"diverged: one step changes a fresh kernel by about {step:,.0%} of its size, and the "
            f"kernels {grown} by now."
        )
        yield _too_high(evidence, message, _REBUILD)


@as_too_high
def diverging_fit(evidence: Evidence) -> Iterator[Finding]:
    history = evidence.history
    if not (history and history.losses and evidence.updates.optimizer) or evidence.has_learned:
        return
    first, best = history.first_loss, history.best_loss
    level = history.losses[-1] if history.has_overflowed else history.level
    is_above_first = evidence.error is not None and level > ABOVE_FIRST * first
    if best > 0 and (level > ABOVE_BEST * best or is_above_first) and level > BELOW_FIRST * first:
        end = " and then to NaN or Inf" if history.has_overflowed else ""
        message = (
            f"The loss has diverged, from {best:.3g} to {level:.3g}{end}, by step {history.steps}, "
            f"at a learning rate of {evidence.learning_rate:.2g}. Steps that raise the loss are "
            "too long: the rate is too high."
        )
        yield _too_high(evidence, message, _RESTART)


@only_if(lambda ranking: not ranking.has_problem("learning_rate"))
@as_too_high
def diverged_epochs(evidence: Evidence) -> Iterator[Finding]:
    losses = np.array(evidence.logs.get("loss", []))
    lowest = np.minimum.accumulate(losses)
    risen = np.flatnonzero((losses > ABOVE_FIRST * lowest) & (lowest > 0))
    if risen.size and evidence.updates.optimizer and _results.has_failed(evidence):
        message = (
            f"The loss rose from {lowest[risen[0]]:.3g} to {losses[risen[0]]:.3g} in epoch "
            f"{risen[0] + 1}, and the model is now no better than a constant. Steps that raise "
            "the loss are too long."
        )
        yield _too_high(evidence, message, _RESTART)
