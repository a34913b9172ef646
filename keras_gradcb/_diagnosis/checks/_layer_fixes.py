"""Changes to the layers that several kinds of finding call for."""

import math
from collections.abc import Iterable, Iterator
from typing import Any

import keras

from keras_gradcb._diagnosis.checks import _advice
from keras_gradcb._diagnosis.evidence import Evidence, Node
from keras_gradcb._diagnosis.fixes import Fix, as_code, is_from_keras

_ACTIVATION_LAYERS = keras.layers.Softmax, keras.layers.ReLU, keras.layers.Lambda


def inner_layer(node: Node) -> Any:
    """The layer that holds the node's kernel and activation."""
    layer = node.operation
    layer = layer.layer if isinstance(layer, keras.layers.TimeDistributed) else layer
    return layer.cell if isinstance(layer, keras.layers.RNN) else layer


def changeable(evidence: Evidence) -> list[Node]:
    """Pretrained layers stay as they are."""
    return [n for n in evidence.graph.nodes if id(n.operation) not in evidence.pretrained_layers]


def set_activations(fix: Fix, wanted: dict[Node, str | None], replaced: Any = ()) -> Fix:
    """`replaced` has other layers to replace, since a model is built again only once."""
    new = dict(replaced)
    layers = {inner_layer(n): name for n, name in wanted.items() if n.record.activation != name}
    for layer, name in layers.items():
        if isinstance(layer, _ACTIVATION_LAYERS):
            new[layer] = f"keras.layers.Activation({as_code(name or 'linear')})"
    for name in dict.fromkeys(layers.values()):
        fix.set([x for x in layers if layers[x] == name and x not in new], activation=name)
    return fix.replace(new) if new else fix


def level_weights(fix: Fix, nodes: Iterable[Node], rectified: bool) -> Fix:
    """Draws the kernels again that do not keep the signal level, and zeroes shifted biases."""
    nodes = [node for node in nodes if node.weights]
    off = [inner_layer(node) for node in nodes if not _is_level(node, rectified)]
    fix.initialize(off, "HeNormal" if rectified else "LecunNormal")
    layers, zeros = (n.operation for n in nodes if n.kernel_spread()), keras.initializers.Zeros
    biased = [x for x in layers if not isinstance(getattr(x, "bias_initializer", None), zeros)]
    return fix.initialize(biased, "Zeros", "bias")


def _is_level(node: Node, rectified: bool) -> bool:
    if not (kernel := node.kernel_spread()):
        return is_from_keras(node.operation)
    gain = kernel[0] / math.sqrt((2 if rectified else 1) / kernel[1])
    return _advice.TOO_NARROW < gain < _advice.TOO_WIDE


def new_weights(evidence: Evidence) -> Fix:
    nodes = changeable(evidence)
    fix = Fix(evidence, "Start from weights that keep the signal level")
    return level_weights(fix, nodes, _advice.is_rectified(nodes))


def relu_in_place_of(evidence: Evidence, activations: Iterable[str | None]) -> Iterator[Fix]:
    """In the hidden layers. A gate or an attention is left alone, as its range has a purpose."""
    nodes, activations = changeable(evidence), set(activations)
    found = [
        node
        for node in nodes
        if node.record.activation in activations
        and node.is_hidden()
        and all(len(consumer.sources) == 1 for consumer in node.consumers)
        and not isinstance(node.operation, keras.layers.RNN)
    ]
    if found:
        names = " and ".join(sorted({node.record.activation or "" for node in found}))
        fix = level_weights(Fix(evidence, f"Use ReLU in place of the hidden {names}"), nodes, True)
        yield set_activations(fix, dict.fromkeys(found, "relu"))
