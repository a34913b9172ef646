"""Changes some settings of the user's optimizer: in words for advice, and as a fix."""

from collections.abc import Iterator

import keras

from keras_gradcb._diagnosis.evidence import Evidence
from keras_gradcb._diagnosis.fixes import Fix, NotWritable, as_code, is_from_keras
from keras_gradcb._keras import optimizers
from keras_gradcb._utils.rounding import significant

HIGH_MOMENTUM, USUAL_MOMENTUM = 0.95, 0.9
_RATES_OF_SCHEDULES = "initial_learning_rate", "end_learning_rate", "warmup_target", "values"


def scale_rate(evidence: Evidence, factor: float, peak: float | None = None) -> str:
    """How to make the rate `factor` times as high. `peak` is the rate that this gives."""
    optimizer, fit = evidence.updates.optimizer, evidence.fit
    rate = significant(peak or factor * evidence.learning_rate, 2)
    if len(evidence.updates.weights) > 1:
        return f"Multiply the rate of each optimizer in the MultiOptimizer by {factor:.2g}."
    is_scheduled = not isinstance(optimizers.rate_source(optimizer), keras.Variable)
    if is_scheduled or fit and fit.callback(keras.callbacks.LearningRateScheduler):
        return f"Multiply the rates of your schedule by {factor:.2g}."
    if not is_from_keras(optimizer):
        return f"Use a rate of {rate:.2g}."
    return f"Use a rate of {rate:.2g}, as in `{as_code(optimizer, learning_rate=rate)}`."


def shorten_steps(evidence: Evidence) -> str:
    """How to make the steps a tenth as long: by the momentum if that is high, else by the rate."""
    optimizer = evidence.updates.optimizer
    momentum = getattr(optimizer, "momentum", 0)
    if momentum <= HIGH_MOMENTUM or not optimizers.is_from_keras(optimizer):
        return scale_rate(evidence, 0.1)
    growth = f"up to {1 / (1 - momentum):.0f} times as long" if momentum < 1 else "grow without end"
    line = f"momentum={USUAL_MOMENTUM}"
    if isinstance(optimizers.rate_source(optimizer), keras.Variable):
        line = as_code(optimizer, momentum=USUAL_MOMENTUM)
    return f"A momentum of {momentum:g} makes the steps {growth}: use `{line}`."


def with_rate(evidence: Evidence, factor: float) -> Fix:
    """The fix that `scale_rate` describes."""
    optimizer, fit = evidence.updates.optimizer, evidence.fit
    source = optimizers.rate_source(optimizer)
    fix = Fix(evidence, f"Multiply the learning rate by {factor:.2g}", saves_time=factor > 1)
    if not isinstance(source, keras.Variable):
        config = source.get_config() if is_from_keras(source) else {}
        if not (rates := {k: config[k] for k in _RATES_OF_SCHEDULES if config.get(k)}):
            raise NotWritable
        scaled = keras.tree.map_structure(lambda rate: significant(factor * rate, 2), rates)
        return fix.optimizer(learning_rate=as_code(source, **scaled))
    first = evidence.logs.get("learning_rate", [evidence.learning_rate])[0]
    rate = significant(factor * first, 2)
    # A function of the epoch alone would set the old rate again.
    planned = fit.scheduled_rates(evidence.model, rate) if fit else []
    if planned and fit and planned == fit.scheduled_rates(evidence.model, 2 * rate):
        rate = significant(factor * max(planned), 2)
        fix.summary = f"Keep the learning rate at {rate:g}, without the schedule"
        return fix.callbacks(keras.callbacks.LearningRateScheduler).optimizer(learning_rate=rate)
    fix.summary = f"{'Raise' if factor > 1 else 'Lower'} the learning rate to {rate:g}"
    return fix.optimizer(learning_rate=rate)


def shorter_steps(evidence: Evidence) -> Iterator[Fix]:
    """The fix that `shorten_steps` describes, and then one that goes further."""
    if getattr(evidence.updates.optimizer, "momentum", 0) > HIGH_MOMENTUM:
        yield Fix(evidence, "Lower the momentum").optimizer(momentum=USUAL_MOMENTUM)
    yield with_rate(evidence, 0.1)
    yield with_rate(evidence, 0.01)


def clipped(evidence: Evidence) -> Iterator[Fix]:
    if not evidence.updates.clips:
        yield Fix(evidence, "Clip the gradient").optimizer(global_clipnorm=1.0)
