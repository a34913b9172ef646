"""The gradient shrinks on its way back, so the first layers or time steps hardly learn.

| Evidence | Severity |
| --- | --- |
| The first trainable layers get a tiny share of the last one's gradient | Problem under
  {VANISHED_FOR_SGD:g} with SGD, whose step shrinks with it, and under {VANISHED:g} with Adam and
  its kin, which rescale it until it nears their epsilon. Warning under {FADING:g}, counted within
  each network if the step has several optimizers |
| A tiny share of a recurrent layer's gradient gets back across unmasked padding | Problem under
  {VANISHED_FOR_SGD:g}, warning under {FADING:g} |
| All-zero weights, or underflow, stop the gradient | Problem; a warning if another branch learns. A
  note for a branch or head at or near zero whose first step opens the way |

Fixes: ReLU in place of hidden sigmoids and softmaxes, initializers that keep the signal level, and
a mask for padding.
"""

import math
from collections.abc import Iterator, Sequence
from itertools import groupby

import keras

from keras_gradcb._diagnosis.checks import _advice, _cuts, _depth, _layer_fixes
from keras_gradcb._diagnosis.evidence import SQUASHES, Evidence, LayerGraph, Node
from keras_gradcb._diagnosis.fixes import Fix
from keras_gradcb._diagnosis.ranking import is_from
from keras_gradcb._diagnosis.records import Finding
from keras_gradcb._utils.names import count

VANISHED_FOR_SGD, VANISHED, FADING = 1e-3, 1e-5, 1e-2
FEWEST_PADDED = 4  # Time steps. So few do no harm.
OPENS_WITHIN = 10  # A tiny kernel does no harm if it is smaller than so many updates.
NEGATIVE_BIAS = -1


def through_depth(evidence: Evidence) -> Iterator[Finding]:
    paths = [_depth.path_to_loss(node) for node in evidence.graph.entries() if node.reached]
    if not paths:
        return
    shares = list(map(_share_that_arrives, paths))
    limit = VANISHED_FOR_SGD if evidence.updates.is_sgd else VANISHED
    if max(shares) < limit or max(map(_share_within_networks, paths)) < FADING:
        share = max(shares)
    elif min(shares) < VANISHED:  # One branch starves, and the model learns through another.
        share = min(shares)
    else:
        return
    path = paths[shares.index(share)]
    start = path[-1 - _depth.onset([1 / node.gradient for node in reversed(path)])]
    severity, fix = "problem" if max(shares) < limit else "warning", _fix(path, start)
    if _opens_by_itself(evidence, start, share):
        severity = "note"
        fix = "Nothing to do: its weights start near zero and have a gradient, so the way opens."
    yield Finding("vanishing", severity, start.path, _depth.describe("falls", path), fix)


def _share_that_arrives(path: list[Node]) -> float:
    """The first layer's gradient over the last one's. Large outputs that are later normalized
    have a small gradient through no fault, so it is scaled up with them."""
    return path[0].gradient * max(path[0].rms, 1.0) / path[-1].gradient if len(path) > 1 else 1.0


def _share_within_networks(path: list[Node]) -> float:
    """The lowest share of the gradient that gets back through one network on this path.

    A GAN's generator has an optimizer of its own, so a mild fall in the discriminator before it
    does not slow it against any other layer.
    """
    shares = []
    for _, group in groupby(path, lambda node: node.network):
        part = list(group)
        if part[-1] is not path[-1] and part[-1].record.activation in SQUASHES:
            part.pop()  # As for a final probability, its gradient compares with nothing.
        shares.append(_share_that_arrives(part))
    return min(shares)


def _opens_by_itself(evidence: Evidence, node: Node, share: float) -> bool:
    """Whether the fall is that of one last layer whose first updates outgrow its tiny kernel."""
    kernel = node.kernel_spread()
    if not kernel or node.is_hidden() or evidence.is_trained or not evidence.updates.optimizer:
        return False
    spread, fan_in = kernel
    slope = (node.record.weight_gradient_norm or 0) / math.sqrt(fan_in * node.units)
    step = evidence.updates.size(spread, slope) if slope > 0 else 0.0
    return spread < OPENS_WITHIN * step and share > FADING * spread * math.sqrt(node.units)


def _fix(path: Sequence[Node], start: Node | None = None) -> str:
    for activation in SQUASHES:
        found = [node for node in path if node.record.activation == activation and node.consumers]
        if len(found) > 1 or start in found:
            return (
                f"Each hidden {activation} passes at most a quarter of the gradient, and it "
                f'meets {len(found)}. Use activation="relu" with kernel_initializer="he_normal" '
                "in their place, or put BatchNormalization before each."
            )
    if start and (bias := start.mean_bias()) < NEGATIVE_BIAS:
        return f"Its bias is {bias:.2g} on average, which switches its units off: start it at zero."
    if start and not start.weights and start.record.activation is None:
        return f"Look at what '{start.path}' ({start.record.type}) does to the scale of its input."
    lacking = [] if any(len(node.sources) > 1 for node in path) else ["residual connections"]
    lacking += [] if any(node.normalizes for node in path) else ["normalization"]
    add = f"add {' or '.join(lacking)}, or " if lacking else ""
    return _advice.scale_kernels(path, too_large=False) or (
        f"Give the gradient a shorter way past these {count(len(path), 'layer')}: {add}use fewer "
        "layers."
    )


def to_zero(evidence: Evidence) -> Iterator[Finding]:
    for cut in _cuts.find_cuts(evidence):
        if cut.reason == "underflow":
            message = (
                f"{cut.description}: the signal shrinks layer by layer until it underflows to zero."
            )
            yield Finding("vanishing", "problem", cut.starved[-1].path, message, _fix(cut.starved))
        elif cut.reason == "zero_weights" and cut.blocker:
            yield _zero_weights(evidence, cut, cut.blocker)


def _zero_weights(evidence: Evidence, cut: _cuts.Cut, blocker: Node) -> Finding:
    zeros = blocker.zero_factors()
    message = f"{cut.description}, because the {zeros[0].name} of '{blocker.path}' is all zeros."
    first_layers = (node for node in evidence.graph.entries() if node in cut.starved)
    is_symmetric = cut.is_total and any(node.zero_factors() for node in first_layers)
    if any(evidence.step.norms.get(id(weight)) for weight in zeros) and not is_symmetric:
        fix = "Nothing to do: that weight has a gradient, so the way opens after one step."
        return Finding("vanishing", "note", blocker.path, message, fix)
    fix = (
        f"Layers that start at zero hold each other there. Give the {zeros[0].name} and those "
        'before it a random start, such as kernel_initializer="glorot_uniform".'
    )
    severity = "problem" if cut.is_total else "warning"
    return Finding("vanishing", severity, blocker.path, message, fix)


def across_padding(evidence: Evidence) -> Iterator[Finding]:
    recurrent = {n: n.by_time_step for n in evidence.graph.nodes if n.by_time_step is not None}
    # A layer that reads backward meets the padding first, and learns for both.
    if not recurrent or any(n.operation.go_backwards for n in recurrent) or evidence.has_learned:
        return
    padding = evidence.step.padding()
    for node, steps in recurrent.items():
        if not steps.max() > 0 or not FEWEST_PADDED < padding * len(steps) < len(steps):
            continue
        if (share := steps[: math.ceil((1 - padding) * len(steps))].max() / steps.max()) < FADING:
            message = (
                f"In a typical row the last {padding:.0%} of the steps are padding, and no "
                f"mask skips them. Only {share:.1e} of the gradient gets back across them."
            )
            severity = "problem" if share < VANISHED_FOR_SGD else "warning"
            yield Finding("vanishing", severity, node.path, message, _mask(evidence.graph, node))


def _mask(graph: LayerGraph, node: Node) -> str:
    front = 'pad at the front instead: `pad_sequences(..., padding="pre")`.'
    before = graph.before(node)
    for other in before:
        layer = other.operation
        if getattr(layer, "mask_zero", False) or isinstance(layer, keras.layers.Masking):
            return (
                f"'{other.path}' makes a mask, but a layer on the way drops it, or the padding has "
                f"another value. Fix that, or {front}"
            )
    for other in before:
        if isinstance(other.operation, keras.layers.Embedding):
            return f"Pad with 0 and give '{other.path}' `mask_zero=True`, or {front}"
    return f"Put `Masking(mask_value=...)` before it, or {front}"


def fixes(evidence: Evidence, finding: Finding) -> Iterator[Fix]:
    if is_from(across_padding, evidence, finding):
        for layer in (node.operation for node in evidence.graph.entries()):
            fix = Fix(evidence, "Mask the padding")
            if type(layer) is keras.layers.Embedding and not layer.mask_zero:
                yield fix.configure(layer, mask_zero=True)
            elif isinstance(layer, keras.layers.RNN):
                yield fix.before_inputs({0: "keras.layers.Masking()"})
        return
    yield from _layer_fixes.relu_in_place_of(evidence, SQUASHES)
    yield _layer_fixes.new_weights(evidence)
