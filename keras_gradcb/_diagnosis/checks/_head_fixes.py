"""Gives an output the last layer and the loss of a `Head`."""

import re
from typing import Any

import keras
import numpy as np

from keras_gradcb._diagnosis.checks._layer_fixes import inner_layer, set_activations
from keras_gradcb._diagnosis.checks._loss_advice import Head, has_loss, is_linear
from keras_gradcb._diagnosis.evidence import Evidence, ModelOutput, Node, closure
from keras_gradcb._diagnosis.evidence.loss_form import CROSS_ENTROPIES
from keras_gradcb._diagnosis.fixes import Code, Fix, NotWritable, as_code, is_from_keras
from keras_gradcb._utils.names import count, listed

_ACCURACIES = re.compile(r"(sparse_?)?(categorical|binary)_?accuracy", re.IGNORECASE)


def with_head(evidence: Evidence, output: ModelOutput, head: Head, new_loss: bool = False) -> Fix:
    """Logits stay logits. `new_loss` replaces even a loss of the right kind."""
    form, activation = output.form, head.activation
    takes_logits = bool(activation) and is_linear(output) and form.family in CROSS_ENTROPIES
    takes_logits &= head.loss.endswith("crossentropy") and (
        head.units == output.units or form.from_logits
    )
    units = count(head.units, f"{'linear' if takes_logits else activation or 'linear'} unit")
    is_new = new_loss or not has_loss(output, head.loss, takes_logits)
    loss = f"{head.loss}{' from logits' * takes_logits}" if is_new else "the same loss"
    fix = Fix(evidence, f"End with {units} and {loss}")
    if is_new:
        fix.compile_output(output, loss=_loss(fix, output, head, takes_logits))
    if is_new or head.units != output.units:
        _fit_metrics(evidence, fix, output, head)
    return last_layer(fix, output, head.units, None if takes_logits else activation)


def _loss(fix: Fix, output: ModelOutput, head: Head, from_logits: bool) -> Any:
    given = fix.of_output(output, "loss")
    is_built_in = output.function and isinstance(given, keras.Loss)
    if is_built_in and has_loss(output, head.loss, not from_logits):
        return as_code(given, from_logits=from_logits)  # With its label smoothing, say.
    name = head.loss.title().replace("_", "")
    return Code(f"keras.losses.{name}(from_logits=True)") if from_logits else head.loss


def _fit_metrics(evidence: Evidence, fix: Fix, output: ModelOutput, head: Head) -> None:
    """Keras' metrics for another form of labels are swapped, or else taken out."""
    dropped: list[str] = []

    def fitted(metric: Any) -> Any:
        kind = metric if isinstance(metric, str) else type(metric).__name__
        name = getattr(metric, "name", kind)
        if _ACCURACIES.fullmatch(kind) and head.loss.endswith("crossentropy"):
            return accuracy(evidence, head.loss.replace("crossentropy", "accuracy"), name)
        if _takes(metric, output, head):
            return metric
        other = kind.removeprefix("Sparse") if kind.startswith("Sparse") else f"Sparse{kind}"
        if hasattr(keras.metrics, other) and hasattr(metric, "k"):
            return Code(f"keras.metrics.{other}(k={metric.k}, name={as_code(name)})")
        dropped.append(name)
        return None

    for option in "metrics", "weighted_metrics":
        given = [each for each in keras.tree.flatten(fix.of_output(output, option)) if each]
        if (metrics := [each for each in map(fitted, given) if each]) != given:
            fix.compile_output(output, **{option: metrics})
    fix.summary += f", and take out metrics that then fail: {listed(dropped)}" * bool(dropped)


def _takes(metric: Any, output: ModelOutput, head: Head) -> bool:
    if not (isinstance(metric, keras.Metric) and is_from_keras(metric)):
        return True
    outputs = np.full((*output.y_pred.shape[:-1], head.units), 1 / head.units, "float32")
    try:
        type(metric).from_config(metric.get_config()).update_state(output.y_true.copy(), outputs)
    except Exception:  # Each framework refuses shapes with an error of its own.
        return False
    return True


def is_monitored(evidence: Evidence, name: str) -> bool:
    callbacks = evidence.fit.callbacks if evidence.fit else []
    return any(str(getattr(callback, "monitor", "")).endswith(name) for callback in callbacks)


def accuracy(evidence: Evidence, fitting: str, name: str) -> str:
    """The accuracy that fits, under the old one's name if a callback goes by that."""
    renamed = f"keras.metrics.{fitting.title().replace('_', '')}(name={as_code(name)})"
    return Code(renamed) if is_monitored(evidence, name) else fitting


def last_layer(fix: Fix, output: ModelOutput, units: int, activation: str | None) -> Fix:
    if len(weighted := output.node.last_weighted()) != 1:
        raise NotWritable
    after = closure([output.node], lambda node: () if node.has_kernel else node.sources)
    tail, last = sorted(after, key=lambda node: len(node.ancestors())), weighted[0]
    fix.set([n.operation for n in tail if type(n.operation) is keras.layers.Dropout], rate=0.0)
    active = [node for node in tail if node.record.activation] or [last]
    wanted = dict.fromkeys(active) | {active[-1]: activation}
    is_plain = last.kernel_spread() and hasattr(inner_layer(last), "activation")
    if is_plain and units == output.units:
        return set_activations(fix, wanted)
    own = wanted.pop(last, None)
    code = _resized(fix, last, units, own) if is_plain else _extended(fix, last, units, own)
    return set_activations(fix, wanted, {last.operation: code})


def _resized(fix: Fix, node: Node, units: int, activation: str | None) -> str:
    layer = inner_layer(node)
    changes = {"units" if hasattr(layer, "units") else "filters": units, "activation": activation}
    if layer is node.operation:
        return as_code(layer, fix.names, **changes)
    return as_code(node.operation, layer=as_code(layer, fix.names, **changes))


def _extended(fix: Fix, node: Node, units: int, activation: str | None) -> str:
    """A recurrent or a normalizing layer is no head, and gets one after it."""
    head = fix.named(f"keras.layers.Dense({units}, activation={as_code(activation)})", "head")
    return f"keras.Sequential([{fix.place(node.operation).code}, {head}])"
