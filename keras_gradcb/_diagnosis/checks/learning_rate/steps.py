"""How long the optimizer's steps are, and how evidence against the rate is weighed."""

import functools
import math
import statistics
from collections.abc import Container, Iterable, Sequence
from dataclasses import replace

import keras
import numpy as np

from keras_gradcb._diagnosis.evidence import Evidence
from keras_gradcb._diagnosis.ranking import Ranking, as_severe_as, placed_by, serious
from keras_gradcb._diagnosis.records import Finding
from keras_gradcb._keras import optimizers

HUGE_STEP, TINY_STEP = 0.5, 3e-5  # As shares of a kernel's size.
# The same for a plain model on well-scaled data, whose kernels and gradients have an RMS of 0.1.
# Adam passes these at rates of 0.05 and 1e-5.
EXTREMELY_HIGH, EXTREMELY_LOW, PLAIN_RMS = 0.45, 1.1e-4, 0.1
_MOST_KERNELS, _SCHEDULE_POINTS = 5, 50
TRY_RATES = "`diagnose(..., trial_steps=200)` tries other rates, and gives one that works."


def rate_finding(severity: str, message: str, fix: str) -> Finding:
    return Finding("learning_rate", severity, None, message, fix)


def relative_step(evidence: Evidence, among: Container[int] | None = None) -> float | None:
    """How much an early update changes a typical kernel, as a share of its size."""
    updates, sizes, norms = evidence.updates, evidence.kernel_sizes, evidence.step.norms
    weights = updates.weights.get(updates.optimizer, [])
    kernels = [w for w in weights if sizes.get(id(w), 0) > 0 and norms.get(id(w))]
    kernels = [w for w in kernels if among is None or id(w) in among]
    if not kernels or not optimizers.is_from_keras(updates.optimizer):
        return None
    clipped = min((updates.optimizer.global_clipnorm or math.inf) / evidence.gradient_norm, 1.0)

    def step(kernel: keras.Variable) -> float:
        size, slope = sizes[id(kernel)], norms[id(kernel)] / math.sqrt(math.prod(kernel.shape))
        return updates.size(size, slope * clipped) / size

    typical = statistics.median(map(step, kernels[:: math.ceil(len(kernels) / _MOST_KERNELS)]))
    # Momentum goes on lengthening SGD's steps, from 1 + m times the first to 1 / (1 - m) times.
    momentum = updates.optimizer.momentum if updates.is_sgd else 0
    return typical / max(1 - momentum**2, 0.02)


def rates_over_the_fit(evidence: Evidence) -> Sequence[float]:
    """At even intervals of the fit that was run, or for an untrained model of the one to come."""
    optimizer = evidence.updates.optimizer
    if optimizer is None or not optimizers.has_schedule(optimizer):
        return evidence.logs.get("learning_rate", []) or evidence.planned_rates
    total = evidence.steps or (evidence.fit.steps if evidence.fit else 0)
    steps = np.unique(np.linspace(0, total, _SCHEDULE_POINTS, endpoint=False).astype(int))
    return [optimizers.rate_at(optimizer, int(step) - evidence.steps) for step in steps]


def peak_rate(evidence: Evidence) -> float:
    rates = [evidence.learning_rate, *rates_over_the_fit(evidence), *evidence.updates.later_rates]
    return max((rate for rate in rates if not math.isnan(rate)), default=0.0)


def plain_step(evidence: Evidence) -> float:
    """How much an update would change a plain model's kernels, as a share of their size."""
    return evidence.updates.size(PLAIN_RMS, PLAIN_RMS) / PLAIN_RMS


def weigh(ranking: Ranking, evidence: Evidence, found: Iterable[Finding], too_high: bool) -> None:
    """Puts evidence against the rate first, or counts it against what makes the rate fail."""
    for finding in found:
        if finding.severity == "note":
            ranking.causes.append(finding)
            continue
        step = plain_step(evidence)
        is_extreme = step > EXTREMELY_HIGH if too_high else step < EXTREMELY_LOW
        rivals = [cause for cause in serious(ranking.causes) if cause.kind == "unscaled"]
        rivals += [cause for cause in ranking.causes if cause.kind == "exploding" and too_high]
        if rivals and not is_extreme:
            ranking.causes[ranking.causes.index(rivals[0])] = as_severe_as(rivals[0], [finding])
        elif not ranking.has_problem_besides("learning_rate", "unscaled"):
            others = [cause for cause in ranking.causes if cause.kind != "learning_rate"]
            # A wrong loss can also make an ordinary rate look too low or too high.
            first = [c for c in serious(others) if c.kind == "loss_mismatch" and not is_extreme]
            ranking.causes = [*(as_severe_as(cause, [finding]) for cause in first), finding]
            ranking.causes += [cause for cause in others if cause not in first]
            fix = "Fix the learning rate first, and diagnose again."
            ranking.symptoms = [
                replace(f, advice=fix)
                if too_high and (f.kind == "exploding" or evidence.is_fine_tuning)
                else f
                for f in ranking.symptoms
            ]


as_too_high = placed_by(functools.partial(weigh, too_high=True))
as_too_low = placed_by(functools.partial(weigh, too_high=False))
