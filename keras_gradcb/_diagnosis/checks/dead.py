"""ReLU units that are zero for the whole batch pass no gradient, and cannot recover.

It is a problem over {_blocked.BLOCKED:.0%} of a layer's units, unless a branch leads around the
layer, and a warning over {_blocked.MOSTLY_BLOCKED:.0%}. A healthy layer has up to about half of its
units off.

Fixes: scaling large inputs, initializers that keep the signal level, and a leaky ReLU.
"""

from collections.abc import Iterator

from keras_gradcb._diagnosis.checks import _advice, _blocked, _layer_fixes
from keras_gradcb._diagnosis.checks._scaling_fixes import for_large_inputs
from keras_gradcb._diagnosis.evidence import RELUS, Evidence, LayerGraph, Node
from keras_gradcb._diagnosis.fixes import Fix
from keras_gradcb._diagnosis.records import Finding
from keras_gradcb._utils.names import count

# Outputs this small are on their way to underflow, and the zeros after them are not dead units.
UNDERFLOWING = 1e-20


def check(evidence: Evidence) -> Iterator[Finding]:
    graph = evidence.graph
    # A layer that is alive in another call learns there.
    limit = _blocked.MOSTLY_BLOCKED
    alive = {id(node.operation) for node in graph.nodes if (node.record.dead or 0) <= limit}
    suspects = [node for node in graph.nodes if id(node.operation) not in alive]
    for node in suspects:
        if any(0 < other.rms < UNDERFLOWING for other in node.ancestors()):
            continue
        message = (
            f"{round((node.record.dead or 0) * node.units)} of its "
            f"{count(node.units, 'ReLU unit')} gave zero for every row of the batch, so no "
            f"gradient passes there.{_blocked.also_later(node, suspects)}"
        )
        yield Finding("dead", _blocked.severity(graph, node), node.path, message, _fix(graph, node))


def _fix(graph: LayerGraph, node: Node) -> str:
    layer = _blocked.scaling_layer(node)
    leaky = 'With activation="leaky_relu" a unit can recover.'
    if (bias := layer.mean_bias()) < 0:
        return f"The bias of '{layer.path}' is {bias:.2g} on average: start it at zero. {leaky}"
    if zeros := layer.zero_factors():
        return (
            f"The {zeros[0].name} of '{layer.path}' is all zeros, where ReLU has no slope: give "
            'it a random start, such as kernel_initializer="he_normal".'
        )
    if graph.input_rms_of(layer) == 0 and (layer.sources or graph.input_rms == 0):
        return f"The input of '{layer.path}' is all zeros: check the data and the layers before it."
    if not node.consumers:
        return "An output seldom needs a ReLU: remove it, or for positive targets use softplus."
    return _advice.scale_inputs(graph, layer) or f"Centre the inputs of '{layer.path}'. {leaky}"


def fixes(evidence: Evidence, finding: Finding) -> Iterator[Fix]:
    yield from for_large_inputs(evidence)
    if not evidence.is_trained:  # Units that training has killed began well enough.
        yield _layer_fixes.new_weights(evidence)
    relus = [n for n in _layer_fixes.changeable(evidence) if n.record.activation in RELUS]
    # An output keeps its ReLU unless that is dead itself.
    relus = [n for n in relus if n.consumers or (n.record.dead or 0) > _blocked.MOSTLY_BLOCKED]
    wanted = {node: "leaky_relu" if node.consumers else None for node in relus}
    fix = Fix(evidence, "Use activations whose units can recover")
    yield _layer_fixes.set_activations(fix, wanted)
