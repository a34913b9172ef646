"""A rate that undoes pretraining."""

import math
import statistics
from collections.abc import Iterator

import keras

from keras_gradcb._diagnosis.checks import _results
from keras_gradcb._diagnosis.checks._optimizer_advice import scale_rate
from keras_gradcb._diagnosis.checks.learning_rate.steps import (
    PLAIN_RMS,
    as_too_high,
    peak_rate,
    rate_finding,
    relative_step,
)
from keras_gradcb._diagnosis.evidence import Evidence
from keras_gradcb._diagnosis.ranking import only_if, serious
from keras_gradcb._diagnosis.records import Finding
from keras_gradcb._keras import internals
from keras_gradcb._utils.rounding import significant

# The steps that pretrained kernels bear, as shares of their size. A large transformer forgets at
# far smaller ones than a convolutional network. Advice stays below them by the margin.
SAFE_FOR_PRETRAINED, SAFE_FOR_TRANSFORMER, _SAFETY_MARGIN = 0.15, 0.005, 5
LARGE_TRANSFORMER = 1_000_000  # Parameters.
FEWEST_TO_FORGET = 20  # Steps, before which a new head has not had time to learn at any rate.


@only_if(lambda ranking: not serious(ranking.causes))
def for_pretrained_weights(evidence: Evidence) -> Iterator[Finding]:
    # A model that already solves its task has been compiled again to go on training.
    if not (evidence.is_trained or evidence.origin or evidence.has_learned):
        yield from _too_high_for_pretrained(evidence, "warning", "")


@as_too_high
def lost_pretraining(evidence: Evidence) -> Iterator[Finding]:
    if evidence.steps >= FEWEST_TO_FORGET and _results.has_failed(evidence) and not evidence.origin:
        result = f" After {evidence.steps:,} steps the model is no better than a constant."
        yield from _too_high_for_pretrained(evidence, "problem", result)


def _too_high_for_pretrained(evidence: Evidence, severity: str, result: str) -> Iterator[Finding]:
    step, safe = pretrained_step(evidence)
    peak = evidence.learning_rate if evidence.updates.is_sgd else peak_rate(evidence)
    if step > safe:
        message = (
            f"A learning rate of {peak:.2g} is too high for pretrained weights: one step changes "
            f"their kernels by about {step:.1%} of their size, and over {safe:.1%} tends to undo "
            f"the pretraining.{result}"
        )
        rate = significant(peak * safe_factor(evidence), 1)
        start = "Load the pretrained weights again. " if result else ""
        yield rate_finding(severity, message, start + scale_rate(evidence, rate / peak, rate))


def safe_factor(evidence: Evidence) -> float:
    """By how much to multiply the rate for the pretrained weights. 1 if they bear it."""
    step, safe = pretrained_step(evidence)
    return safe / step / _SAFETY_MARGIN if step > safe else 1.0


def pretrained_step(evidence: Evidence) -> tuple[float, float]:
    """The share of a pretrained kernel's size that a step changes, and the most that is safe."""
    nodes = [n for n in evidence.pretrained if not isinstance(n.operation, keras.layers.Embedding)]
    # LoRA's kernels are new, and are meant for a higher rate.
    kernels = [w for n in nodes for w in n.weights.values() if "lora" not in w.name]
    layers = (x for x in internals.layers(evidence.model) if id(x) in evidence.pretrained_layers)
    is_large = sum(math.prod(w.shape) for w in kernels) > LARGE_TRANSFORMER
    is_transformer = is_large and any("Attention" in type(each).__name__ for each in layers)
    sizes = list(filter(None, (evidence.kernel_sizes.get(id(w)) for w in kernels)))
    step = None
    if sizes and evidence.updates.is_sgd:
        step = relative_step(evidence, set(map(id, kernels)))
    elif sizes and evidence.updates.optimizer is not None:
        # Not from the present gradient, which in a collapsed model is below Adam's epsilon.
        size = statistics.median(sizes)
        step = evidence.updates.size(size, PLAIN_RMS, rate=peak_rate(evidence)) / size
    return step or 0.0, SAFE_FOR_TRANSFORMER if is_transformer else SAFE_FOR_PRETRAINED
