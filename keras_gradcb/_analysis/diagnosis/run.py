"""Measures one batch and applies the rules."""

from itertools import chain
from typing import Any

import keras

from keras_gradcb._analysis.data import first_batch
from keras_gradcb._analysis.diagnosis import advice, rules_blocked, rules_scale
from keras_gradcb._analysis.diagnosis.flow import Flow
from keras_gradcb._analysis.diagnosis.measure import measure
from keras_gradcb._analysis.diagnosis.records import Finding
from keras_gradcb._analysis.diagnosis.result import Diagnosis
from keras_gradcb._analysis.diagnosis.verdict import one_per_cause
from keras_gradcb._analysis.origin import Origin, locate_in_batch
from keras_gradcb._utils import arguments

# Causes come before their effects: a dead layer also makes the gradient vanish.
_RULES = (
    rules_blocked.dead,
    rules_blocked.saturated,
    rules_scale.exploding_outputs,
    rules_blocked.saturated_output,
    rules_blocked.cut_off,
    rules_scale.exploding_through_time,
    rules_scale.exploding_gradient,
    rules_scale.vanishing,
    rules_scale.overshooting,
    rules_blocked.unused,
    rules_scale.short_memory,
)


def diagnose(
    model: keras.Model, x: Any, y: Any = None, *, sample_weight: Any = None, batch_size: int = 128
) -> Diagnosis:
    """Says from the first batch what keeps a model from training, and changes nothing.

    Args:
        model: A compiled model. If it has its own `train_step`, that step is examined.
        x: Inputs, in any form that `fit` takes.
        y: Targets, as in `fit`.
        sample_weight: Weights of the rows, as in `fit`.
        batch_size: How many rows of arrays to use. Datasets, generators and loaders keep their
            own batches.

    Returns:
        A `Diagnosis`.

    Example:

    >>> hidden = [keras.layers.Dense(32, "sigmoid") for _ in range(12)]
    >>> model = keras.Sequential([keras.Input([4]), *hidden, keras.layers.Dense(1)])
    >>> model.compile("sgd", "mse")
    >>> diagnosis = diagnose(model, np.random.rand(64, 4), np.random.rand(64, 1))
    >>> diagnosis.healthy, diagnosis.findings[0].kind
    (False, 'vanishing')
    """
    arguments.integer("batch_size", batch_size, 1)
    return diagnose_batch(model, first_batch(model, x, y, sample_weight, batch_size))


def diagnose_batch(model: keras.Model, batch: Any) -> Diagnosis:
    """As `diagnose`, for a batch as `train_step` gets it."""
    flow, recording = measure(model, batch)
    suspect = not recording.finite or any(loss.invalid_labels().any() for loss in recording.losses)
    origin = locate_in_batch(model, batch) if suspect else None
    if origin is not None:
        findings = [_nonfinite(flow, origin)]
    else:
        findings = one_per_cause(chain.from_iterable(rule(flow) for rule in _RULES))
    layers = tuple(node.record for node in flow.nodes)
    return Diagnosis(model.name, flow.loss, tuple(findings), layers)


def _nonfinite(flow: Flow, origin: Origin) -> Finding:
    if origin.phase in ("forward", "loss", "backward"):
        # An overflow at the end of steady growth is the effect, not the cause.
        for cause in rules_scale.exploding_outputs(flow, overflowed=True):
            return cause.finding
    text = str(origin)
    message = f"{text[0].upper()}{text[1:]}."
    return Finding("nonfinite", "problem", origin.layer, message, advice.nonfinite(origin))
