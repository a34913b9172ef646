"""The inputs or the targets are far from a size of about 1, or from what a pretrained base expects.

Inputs are judged where they reach the first trainable layer, so token ids, and pixels ahead of a
`Rescaling`, are left alone. So is a model that has learned.

| Evidence | Why there |
| --- | --- |
| Inputs with an RMS over {_advice.LARGE_RMS:g} that saturate a layer or make SGD overshoot; over
  {LARGE} if the outputs start far worse than a constant; over {HUGE_INPUTS:,} | Adam copes with
  moderately large inputs, so size alone is no evidence |
| Inputs that differ by under {TINY_INPUTS} | The weights would have to grow 50-fold |
| Half of the features vary by under {TINY_INPUTS}, and the widest by {UNEVEN:,} times more | The
  widest drowns the others |
| Targets with an RMS over {HUGE_TARGETS:,}; over {LARGE} if SGD's step exceeds the weights, or Adam
  needs over {MANY_STEPS:,} steps to get there from a tanh | Targets in the hundreds mostly train.
  Adam's step does not grow with the error |
| Targets with an RMS under {TINY_TARGETS} | One update changes the outputs by more |
| What reaches a pretrained base's first batch normalization is {UNFAMILIAR} times as large, or
  {FAINT} times as narrowly spread, as its moving statistics record; {FOREIGN} times if it is not
  frozen | Those statistics are of the data that the base was trained on. Other pictures of the
  same scale can be a few times fainter |

Targets that must stay positive are to be divided, and others standardized. A warning becomes a
problem if a trial learns nothing as it is, and does learn with the fix.

Fixes: a `Rescaling` or `Normalization` behind the inputs, or a `Rescaling` after the output, so
that the model keeps your units. Where the loss's size matters, as to SGD, it gets a weight. A
pretrained base gets the usual ranges of pixels that are nearest to its statistics.
"""

import itertools
from collections.abc import Iterable, Iterator

import keras
import numpy as np

from keras_gradcb._diagnosis.checks import _advice, exploding
from keras_gradcb._diagnosis.checks._scaling_fixes import (
    for_inputs,
    for_pretrained_inputs,
    for_targets,
)
from keras_gradcb._diagnosis.evidence import Evidence, LayerGraph, ModelOutput, Node, TensorStats
from keras_gradcb._diagnosis.evidence.excerpt import numeric_leaves
from keras_gradcb._diagnosis.evidence.loss_form import LOGARITHMIC, RELATIVE
from keras_gradcb._diagnosis.evidence.pretrained import has_statistics
from keras_gradcb._diagnosis.evidence.tensors import rms, values
from keras_gradcb._diagnosis.fixes import Fix
from keras_gradcb._diagnosis.ranking import Ranking, placed_by, serious
from keras_gradcb._diagnosis.records import Finding
from keras_gradcb._utils.rounding import significant

LEADS_TO = ("saturated", "exploding", "vanishing", "dead", "nonfinite")

LARGE, HUGE_INPUTS, HUGE_TARGETS = 25, 1_000, 10_000
TINY_INPUTS, TINY_TARGETS = 0.02, 1e-3
NEGLIGIBLE = 1e-5  # Inputs that differ by less are a problem with any optimizer.
UNEVEN, MANY_STEPS = 1_000, 3_000
UNFAMILIAR, FAINT, FOREIGN = 4, 8, 20
_NEARLY_PERFECT = 0.05  # Of a constant's squared error.
# Outputs start far off at so many times a constant's squared error, or the targets' mean square.
WORSE_THAN_CONSTANT, LARGER_THAN_TARGETS = 1.3, 9
_STANDARDIZE = "`keras.layers.Normalization()` as the first layer, after its `adapt(np.asarray(x))`"


def _without_its_effects(ranking: Ranking, evidence: Evidence, found: Iterable[Finding]) -> None:
    """Advice on how to build the layers does not apply to those of a pretrained base."""
    if serious(causes := list(found)):
        paths = {node.path for node in evidence.pretrained}
        ranking.symptoms = [
            f for f in ranking.symptoms if f.layer not in paths or f.kind not in LEADS_TO
        ]
    ranking.causes += causes


@placed_by(_without_its_effects)
def for_pretrained_base(evidence: Evidence) -> Iterator[Finding]:
    if evidence.pretrained and evidence.sample.size > 1:
        yield from itertools.islice(itertools.chain(_unfamiliar(evidence), _blank(evidence)), 1)


def _blank(evidence: Evidence) -> Iterator[Finding]:
    """For a base without batch normalization, or one whose statistics have moved on."""
    first = next((n for n in evidence.graph.nodes if n.has_kernel), evidence.pretrained[0])
    entries = [
        n for n in (*evidence.graph.before(first), first) if n.input and n.input.shape[0] > 1
    ]
    # Zero padding widens the range, and a `Normalization` may make up for a narrow one.
    unpadded = [n for n in entries if not any("Padding" in a.record.type for a in n.ancestors())]
    inputs = unpadded[-1].input if unpadded and first in evidence.pretrained else None
    if inputs and len(inputs.shape) > 3 and 0 < (width := inputs.ranges.max()) < TINY_INPUTS:
        message = f"The pixels that reach the pretrained base differ by {width:.2g} at most."
        # The layer that `_unfamiliar` names, as in a fit this finding takes over from that one.
        named = next(
            (node for node in evidence.pretrained if has_statistics(node.operation)), first
        )
        yield Finding("unscaled", "problem", named.path, message, _preprocess(too_small=True))


def _preprocess(too_small: bool) -> str:
    hint = "Look for a scaling that is made twice" if too_small else "A scaling seems to be missing"
    return (
        f"Give the base the preprocessing that it was trained with, exactly once. {hint}: a "
        "KerasHub task and EfficientNet take pixels from 0 to 255, and a KerasHub backbone and "
        "most other applications need their image converter or `preprocess_input` first."
    )


def _beside_statistics(evidence: Evidence) -> tuple[Node, bool, float, float] | None:
    """The first batch normalization, whether it is frozen, and the size and the spread of its
    inputs as multiples of those that it has recorded."""
    norms = evidence.graph.batch_norms()
    node = next(iter(norms), None)
    if not (node and node.input and has_statistics(layer := node.operation)):
        return None
    is_frozen = not (layer.trainable and node.is_training)
    is_last_axis = layer.axis in (-1, len(node.input.shape) - 1)
    # Statistics that are being trained lag behind, and so does what a trained layer feeds them.
    is_moving = evidence.is_trained and (not is_frozen or any(n.weights for n in node.ancestors()))
    if is_moving or not is_last_axis or not np.isfinite(node.input.rms) or node.input.shape[0] < 2:
        return None
    mean, variance = values(layer.moving_mean), values(layer.moving_variance)
    spread = np.maximum(node.input.sizes**2 - node.input.means**2, 0)
    is_live = variance > layer.epsilon  # Some pretrained channels are dead.
    if not is_live.any():
        return None
    size = np.sqrt(np.median(((spread + (node.input.means - mean) ** 2) / variance)[is_live]))
    width = np.sqrt(np.median((node.input.changes**2 / variance)[is_live]))
    return node, is_frozen, float(size), float(width)


def _unfamiliar(evidence: Evidence) -> Iterator[Finding]:
    if not (measured := _beside_statistics(evidence)):
        return
    node, is_frozen, size, width = measured
    if width < 1 / (FAINT if is_frozen else FOREIGN):
        message = f"vary only {width:.2g} times as much as"
    elif size > (UNFAMILIAR if is_frozen else FOREIGN):
        message = f"are {size:.3g} times as far from their mean as"
    else:
        return
    message = f"The values that reach it {message} those that it was pretrained on."
    if pixels := numeric_leaves(evidence.x):
        message += f" The model's inputs run from {pixels[0].min():.3g} to {pixels[0].max():.3g}."
    fix = _preprocess(too_small=width < 1)
    severity = "problem" if width < 1 / FOREIGN or is_frozen and size > FOREIGN else "warning"
    is_harmless = evidence.error is not None and evidence.error < _NEARLY_PERFECT and is_frozen
    yield Finding("unscaled", "note" if is_harmless else severity, node.path, message, fix)


def _with_saturation(ranking: Ranking, evidence: Evidence, found: Iterable[Finding]) -> None:
    """A saturated layer shows that large inputs do harm, unless another fault explains it."""
    is_saturated = any(symptom.kind == "saturated" for symptom in ranking.symptoms)
    if not any(cause.kind == "unscaled" for cause in ranking.causes):
        ranking.causes += _unscaled(evidence, is_saturated=True) if is_saturated else found


@placed_by(_with_saturation)
def check(evidence: Evidence) -> Iterator[Finding]:
    return _unscaled(evidence, is_saturated=False)


def _unscaled(evidence: Evidence, is_saturated: bool) -> Iterator[Finding]:
    """At most one finding for the inputs, and one for the targets."""
    if evidence.has_learned:
        return
    inputs = (
        _tiny(evidence, n, n.input)
        or _large(evidence, n, n.input, is_saturated)
        or _uneven(n, n.input)
        for n in evidence.graph.entries()
        if n.input and np.isfinite(n.input.rms) and _takes_the_data(n)
    )
    targets = (_targets(evidence, o) for o in evidence.outputs if o.form.family == "distance")
    for found in inputs, targets:
        yield from sorted(filter(None, found), key=lambda finding: finding.severity == "note")[:1]


def _takes_the_data(node: Node) -> bool:
    """False for token ids, and behind a frozen network, whose features have their own scale."""
    before = [n.operation for n in node.ancestors() if getattr(n.operation, "weights", ())]
    # An embedding may be joined to amounts, which then reach the layer as they are.
    is_first = all(
        isinstance(x, keras.layers.Normalization | keras.layers.Embedding) for x in before
    )
    return is_first and not isinstance(node.operation, keras.layers.Embedding)


def _is_normalized(node: Node) -> bool:
    after_activation = (n for c in node.consumers if not c.weights for n in c.consumers)
    return any(other.normalizes for other in (node, *node.consumers, *after_activation))


def _scaler(graph: LayerGraph, node: Node) -> Node | None:
    """The last layer before this one that changes the inputs' range tenfold."""
    for other in reversed(graph.before(node)):
        if other.input and other.output:
            before, after = other.input.ranges.max(), other.output.ranges.max()
            if max(before, after) > 10 * min(before, after):
                return other
    return None


def _tiny(evidence: Evidence, node: Node, inputs: TensorStats) -> Finding | None:
    width = float(inputs.ranges.max())
    is_constant = width == 0 and inputs.rms > 0  # Such as a decoder's start.
    if width >= TINY_INPUTS or inputs.shape[0] < 2 or is_constant:
        return None
    message = f"The values that reach '{node.path}' differ by {width:.2g} at most."
    severity = "problem" if evidence.updates.is_sgd or width < NEGLIGIBLE else "warning"
    severity = "note" if _is_normalized(node) or len(evidence.graph.entries()) > 1 else severity
    if (scaler := _scaler(evidence.graph, node)) and scaler.input:
        message += (
            f" They are rescaled twice: those that reach '{scaler.path}' already differ by only "
            f"{scaler.input.ranges.max():.2g}."
        )
        fix = f"Scale once: remove '{scaler.path}', or the division that comes before it."
        return Finding("unscaled", severity, scaler.path, message, fix)
    fix = f"Look for a division that is made twice. Otherwise, use {_STANDARDIZE}."
    if width == 0:
        fix = "They are all zero: look for an integer division or a cast in their preparation."
    return Finding("unscaled", severity, None, message, fix)


def _large(evidence: Evidence, node: Node, inputs: TensorStats, saturates: bool) -> Finding | None:
    is_large = inputs.rms > _advice.LARGE_RMS and not node.normalizes
    if not (is_large and _harms(evidence, node, inputs.rms, saturates)):
        return None
    message = (
        f"The values that reach '{node.path}' have an RMS of {inputs.rms:.3g}, not of about 1."
    )
    sizes, is_image = inputs.sizes[inputs.sizes > 0], len(inputs.shape) > 3
    if not is_image and sizes.max() > 30 * sizes.min():
        message += f" The features' own sizes run from {sizes.min():.2g} to {sizes.max():.2g}."
    fix = f"Standardize the inputs: use {_STANDARDIZE}."
    if is_image and inputs.ranges.max() <= 255:
        fix = "Scale the pixels: put `keras.layers.Rescaling(1 / 255)` first."
    scaler, layer = _scaler(evidence.graph, node), None
    for other in evidence.graph.before(node):
        if isinstance(other.operation, keras.layers.Normalization):
            layer = other.path
            fix = f"Call `adapt(np.asarray(x))` on '{layer}', and compile again."
        elif isinstance(other.operation, keras.layers.Rescaling) or other is scaler:
            layer, fix = other.path, f"Set the scale of '{other.path}' so that it gives about 1."
    return Finding("unscaled", "warning", layer, message, fix)


def _harms(evidence: Evidence, node: Node, size: float, saturates: bool) -> bool:
    """Whether inputs of this RMS can be seen to do harm."""
    if size > LARGE and not _is_normalized(node):
        is_flat = any((other.record.saturated or 0) > 0.5 for other in (node, *node.consumers))
        if size > HUGE_INPUTS or is_flat or any(map(_starts_far_off, evidence.outputs)):
            return True
    if (limit := exploding.stable_rate(evidence)) is not None:
        # The stable rate falls with the square of the inputs' size.
        return limit * size**2 > evidence.learning_rate or size > LARGE
    return saturates


def _starts_far_off(output: ModelOutput) -> bool:
    """Whether the outputs are much worse than a constant: sure and wrong, or too large."""
    if output.form.family == "distance":
        mean_square = np.mean(output.y_pred.astype("float64") ** 2)
        return bool(mean_square > LARGER_THAN_TARGETS * output.target_rms**2)
    return output.error is not None and output.error > WORSE_THAN_CONSTANT


def _uneven(node: Node, inputs: TensorStats) -> Finding | None:
    ranges = inputs.ranges[inputs.ranges > 0]
    if len(inputs.shape) > 3 or ranges.size < 2 or node.normalizes:
        return None
    small = float(np.quantile(ranges, 0.5, method="lower"))
    if ranges.max() < UNEVEN * small or small > TINY_INPUTS:
        return None
    message = (
        f"Half of the features that reach '{node.path}' vary by {small:.2g} or less, and the "
        f"widest by {ranges.max():.2g}, which drowns them."
    )
    return Finding("unscaled", "warning", None, message, f"Standardize each: use {_STANDARDIZE}.")


def _targets(evidence: Evidence, output: ModelOutput) -> Finding | None:
    if not (harm := _harm_of_targets(evidence, output)):
        return None
    size, typical = output.target_rms, float(np.quantile(np.abs(output.targets), 0.9))
    message = f"The targets of '{output.layer}' have an RMS of {size:.3g}"
    keeps_sign = _keeps_sign(output)
    scaled = "y / np.abs(y).mean()" if keeps_sign else "(y - y.mean()) / y.std()"
    fix = f"Train on `{scaled}`, and undo that on the predictions."
    if 10 * typical < size and size > LARGE:
        message += f", though nine in ten are under {typical:.2g}"
        logarithm = "" if keeps_sign else ", or take their logarithm"
        fix = f"Look for placeholders such as -9999{logarithm}. {fix}"
    severity = "problem" if size > 100 * HUGE_TARGETS else "warning"
    return Finding("unscaled", severity, None, message + harm, fix)


def _keeps_sign(output: ModelOutput) -> bool:
    """Centred targets would be negative or near zero, which some losses and outputs cannot take."""
    is_positive = output.range is not None and output.range.low >= 0
    return is_positive or output.function in (*LOGARITHMIC, RELATIVE)


def _harm_of_targets(evidence: Evidence, output: ModelOutput) -> str | None:
    """The end of a sentence that says what their size does, if it does harm."""
    size, last = output.target_rms, output.node.last_weighted()
    if isinstance(scaler := output.node.operation, keras.layers.Rescaling):
        with np.errstate(all="ignore"):
            size = rms((output.targets - np.asarray(scaler.offset)) / np.asarray(scaler.scale))
    if size > HUGE_TARGETS:
        return ", not of about 1."
    if output.targets.std() > 0 and size < TINY_TARGETS and (output.error or 0) > 100:
        return ", far less than one update changes the outputs."
    is_deep = any(node.weights for layer in last for node in layer.ancestors())
    if size < LARGE or evidence.updates.optimizer is None or not is_deep:
        return None
    if exploding.step_exceeds_weights(evidence) and exploding.stable_rate(evidence) is None:
        return ", so the first step of SGD is longer than the weights themselves."
    steps = 0 if evidence.step.has_several_losses else _steps_to_reach(evidence, last, size)
    if steps <= MANY_STEPS:
        return None
    return (
        f". What feeds it lies between -1 and 1, so at this learning rate its weights need about "
        f"{steps:,.0f} steps to get there. Meanwhile it predicts one value."
    )


def _steps_to_reach(evidence: Evidence, last: list[Node], size: float) -> float:
    """Adam and its kin move each weight by the same amount, however large the error."""
    feeders, updates = [node for layer in last for node in layer.sources], evidence.updates
    while len(feeders) == 1 and not feeders[0].weights and not feeders[0].record.activation:
        feeders = feeders[0].sources
    is_bounded = feeders and all(n.record.activation in ("tanh", "sigmoid") for n in feeders)
    if not is_bounded or updates.is_sgd or not updates.learning_rate or updates.warms_up:
        return 0.0
    needed = size / max(layer.input.shape[-1] if layer.input else 1 for layer in last)
    step = updates.size(needed, size)
    return significant(needed / step, 2) if step > 0 else 0.0


def fixes(evidence: Evidence, finding: Finding) -> Iterator[Fix]:
    nodes = [node for node in evidence.graph.nodes if node.path == finding.layer]
    amounts = [each for each in evidence.outputs_with_data if each.form.family == "distance"]
    for output in amounts:
        if (found := _targets(evidence, output)) and found.message == finding.message:
            yield for_targets(evidence, output, _keeps_sign(output))
            return
    if nodes and nodes[0] in evidence.pretrained:
        measured = _beside_statistics(evidence)
        yield from for_pretrained_inputs(evidence, measured and measured[-1])
        return
    yield from for_inputs(evidence, next(iter(nodes), None))
    if "trial" in vars(evidence):  # It cannot tell small inputs from large targets.
        yield from (for_targets(evidence, each, _keeps_sign(each)) for each in amounts[:1])
