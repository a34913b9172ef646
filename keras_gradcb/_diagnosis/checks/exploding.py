"""The gradient or the outputs grow, until no one learning rate suits all layers.

| Evidence | Severity |
| --- | --- |
| The gradient grows through depth or time | Problem from {EXPLODED_FOR_SGD:,} times with SGD, and
  {EXPLODED:,} with other optimizers. Healthy deep residual networks start in the hundreds or
  thousands |
| The last trainable layer's outputs are {EXPLODED_FORWARD:,} times the inputs and targets, or
  grow until they overflow | Problem. A clipped cross-entropy hides this from the gradient |
| With unclipped SGD, rate × ‖g‖² is over 4 × loss, and the step is longer than the weights |
  Problem. The curvature is at least ‖g‖²/(2 × loss), and descent is unstable where rate × curvature
  is over 2 |
| A recurrent layer has ReLU, so nothing bounds its state | A note over more than {SHORT_SEQUENCE}
  steps, a warning for an LSTM from {LONG_SEQUENCE}, and a problem once it has diverged. One step
  cannot show it sooner |

Fixes: scaling large inputs, tanh and an orthogonal start in a recurrent layer, initializers that
keep the signal level, a rate that SGD bears, and clipping.
"""

import math
from collections.abc import Iterable, Iterator, Sequence

import keras

from keras_gradcb._diagnosis.checks import _advice, _depth, _layer_fixes
from keras_gradcb._diagnosis.checks._optimizer_advice import clipped, with_rate
from keras_gradcb._diagnosis.checks._scaling_fixes import for_large_inputs
from keras_gradcb._diagnosis.evidence import Evidence, Node
from keras_gradcb._diagnosis.fixes import Fix
from keras_gradcb._diagnosis.ranking import Ranking, not_among, placed_by
from keras_gradcb._diagnosis.records import Finding

LEADS_TO = CONFIRMED_BY = ("exploding", "nonfinite")

EXPLODED_FOR_SGD, EXPLODED, EXPLODED_FORWARD = 10_000, 100_000, 1_000
NEAR_OVERFLOW = 1e15
SHORT_SEQUENCE, LONG_SEQUENCE = 10, 50
_UNBOUNDED = ("relu", "leaky_relu", "elu", "selu")


def outputs(evidence: Evidence) -> Iterator[Finding]:
    """Growth that a later normalization takes out does no harm, so the last layer counts."""
    layers = [node for node in evidence.graph.weighted() if math.isfinite(node.rms)]
    end = "." if evidence.loss is None else f", and the loss is {evidence.loss:.3g}."
    return _grown(evidence, layers[-1:], EXPLODED_FORWARD, end)


def until_overflow(evidence: Evidence) -> Iterator[Finding]:
    """An overflow at the end of steady growth is the effect, not the cause."""
    if evidence.origin and evidence.origin.phase in ("forward", "loss", "backward"):
        layers = [node for node in evidence.graph.weighted() if math.isfinite(node.rms)]
        yield from _grown(evidence, layers, NEAR_OVERFLOW, ", and then overflow.")


def _grown(evidence: Evidence, layers: list[Node], limit: float, end: str) -> Iterator[Finding]:
    scale = max(1.0, evidence.graph.input_rms, evidence.target_rms)
    peak = max(layers, key=lambda node: node.rms, default=None)
    if peak is None or peak.rms < limit * scale:
        return
    path = [peak]
    while path[0].sources:
        path.insert(0, max(path[0].sources, key=lambda node: node.rms))
    path = path[_depth.onset([scale, *(max(node.rms, scale) for node in path)]) :]
    message = (
        f"Outputs grow from an RMS of {evidence.graph.input_rms_of(path[0]):.2g} before it to "
        f"{peak.rms:.1e} at '{peak.path}'{end}"
    )
    yield Finding("exploding", "problem", path[0].path, message, _fix(evidence, path))


def through_depth(evidence: Evidence) -> Iterator[Finding]:
    exits = evidence.graph.exits()
    layers = [node for node in evidence.graph.weighted() if node.gradient > 0]
    if not exits or not layers:
        return
    peak = max(layers, key=_gradient_per_element)
    last = max(node.gradient / math.sqrt(node.size) for node in exits if node.size)
    growth, path = _gradient_per_element(peak) / last, _depth.path_to_loss(peak)
    if growth > EXPLODED_FOR_SGD and len(path) > 1:
        start = len(path) - 1 - _depth.onset([node.gradient for node in reversed(path)])
        message, fix = _depth.describe("grows", path), _fix(evidence, path[: start + 1])
        yield Finding("exploding", _severity(evidence, growth), path[start].path, message, fix)


def _gradient_per_element(node: Node) -> float:
    """It is scaled down with small outputs, because normalizing those enlarges it."""
    return node.gradient / math.sqrt(max(node.size, 1)) * min(node.rms, 1.0)


def through_time(evidence: Evidence) -> Iterator[Finding]:
    for node in reversed(evidence.graph.nodes):
        if node.time_gain is not None and node.time_gain > EXPLODED_FOR_SGD:
            message = f"The gradient grows {node.time_gain:.1e} times on its way back through time."
            severity = _severity(evidence, node.time_gain)
            yield Finding("exploding", severity, node.path, message, _fix(evidence, [node]))


def _severity(evidence: Evidence, growth: float) -> str:
    return "problem" if evidence.updates.is_sgd or growth > EXPLODED else "warning"


def _starts_level(layer: keras.Layer) -> bool:
    start = getattr(layer, "recurrent_initializer", None)
    return isinstance(start, keras.initializers.Orthogonal) and start.gain <= 1


def _fix(evidence: Evidence, path: Sequence[Node]) -> str:
    if recurrent := [node for node in path if isinstance(node.operation, keras.layers.RNN)]:
        activation = recurrent[0].record.activation or "linear"
        is_level = _starts_level(recurrent[0].operation)
        wanted = [] if is_level else ['recurrent_initializer="orthogonal" at gain 1']
        wanted += [] if activation == "tanh" else [f'activation="tanh" in place of {activation}']
        fix = f"Give '{recurrent[0].path}' {' and '.join(wanted) or 'shorter sequences'}."
    elif sum(isinstance(node.operation, keras.layers.BatchNormalization) for node in path) > 2:
        fix = (
            "A deep stack of BatchNormalization amplifies the gradient at any weight scale: add "
            "residual connections, or use fewer layers."
        )
    elif kernels := _advice.scale_kernels(path, too_large=True):
        fix = kernels
    elif sum(len(node.sources) > 1 for node in path) > 1:
        fix = (
            "Each residual branch adds to the signal: begin each with a normalization layer, or "
            'end each with kernel_initializer="zeros".'
        )
    else:
        fix = f"Normalize the output of '{path[0].path}', or make its weights smaller."
    clip = " Clipping (`global_clipnorm` on the optimizer) limits the damage meanwhile."
    return fix if evidence.updates.clips else fix + clip


def steps(evidence: Evidence) -> Iterator[Finding]:
    graph = evidence.graph
    layers = [node for node in graph.nodes if node.weights]
    if not layers or (limit := stable_rate(evidence)) is None:
        return
    rate, norm = evidence.learning_rate, evidence.gradient_norm
    large_inputs = [node for node in graph.entries() if _advice.scale_inputs(graph, node)]
    node = max(large_inputs or layers, key=lambda node: node.record.weight_gradient_norm or 0)
    message = (
        f"The gradient's norm is {norm:.1e}, so one step at a learning rate of {rate:.2g} moves "
        f"the weights by {rate * norm:.2g}, while their own norm is {evidence.weights_norm:.2g}."
    )
    fixes = [_advice.scale_inputs(graph, node), _advice.scale_kernels(graph.nodes, too_large=True)]
    if (size := evidence.target_rms) > _advice.LARGE_RMS:
        fixes.append(f"The targets are large (RMS {size:.3g}): scale them to about 1.")
    lower = "If that is not enough, lower" if any(fixes) else "Lower"
    fixes.append(f"{lower} the learning rate well below {limit:.1g}, or set `global_clipnorm`.")
    yield Finding("exploding", "problem", node.path, message, " ".join(filter(None, fixes)))


def stable_rate(evidence: Evidence) -> float | None:
    """The rate that plain SGD must stay under, if its step overshoots."""
    if not evidence.loss or evidence.loss < 0 or not evidence.gradient_norm > 0:
        return None
    limit = 4 * evidence.loss / evidence.gradient_norm / evidence.gradient_norm
    # Normalized networks recover from an overshoot, unless it is longer than their weights.
    return limit if evidence.learning_rate > limit and step_exceeds_weights(evidence) else None


def step_exceeds_weights(evidence: Evidence) -> bool:
    step = evidence.learning_rate * evidence.gradient_norm
    return evidence.updates.is_plain_sgd and step > evidence.weights_norm


def _unless_seen(ranking: Ranking, evidence: Evidence, findings: Iterable[Finding]) -> None:
    ranking.causes += not_among(ranking.symptoms, findings)


@placed_by(_unless_seen)
def unbounded_state(evidence: Evidence) -> Iterator[Finding]:
    for node in evidence.graph.nodes:
        if isinstance(node.operation, keras.layers.RNN) and node.input and not evidence.has_learned:
            activation, length = node.record.activation, node.input.shape[1]
            if activation in _UNBOUNDED and length > SHORT_SEQUENCE:
                message = (
                    f"With {activation} as its activation nothing bounds its state, so any growth "
                    f"in a step compounds over {length} steps."
                )
                is_lstm = isinstance(node.operation.cell, keras.layers.LSTMCell)
                severity = "warning" if is_lstm and length >= LONG_SEQUENCE else "note"
                fix = 'Use the default, activation="tanh".'
                yield Finding("exploding", severity, node.path, message, fix)
                return


def fixes(evidence: Evidence, finding: Finding) -> Iterator[Fix]:
    yield from for_large_inputs(evidence)
    nodes = _layer_fixes.changeable(evidence)
    if recurrent := [node for node in nodes if isinstance(node.operation, keras.layers.RNN)]:
        fix = Fix(evidence, "Bound the state of the recurrent layers")
        cells = [x for x in map(_layer_fixes.inner_layer, recurrent) if not _starts_level(x)]
        fix.initialize(cells, "Orthogonal", "recurrent_kernel")
        yield _layer_fixes.set_activations(fix, dict.fromkeys(recurrent, "tanh"))
    yield (weights := _layer_fixes.new_weights(evidence))
    if limit := stable_rate(evidence):
        yield with_rate(evidence, limit / 10 / evidence.learning_rate)
    if not weights.code:  # Clipping would help a little, and leave the cause in place.
        yield from clipped(evidence)
