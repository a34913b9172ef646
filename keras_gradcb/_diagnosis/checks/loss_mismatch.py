"""An output, its loss and its targets do not fit each other.

Each output is judged alone. Rows without weight, masked steps and an ignored class do not count.
The advice is the last layer and the loss to write.

| Evidence | Severity |
| --- | --- |
| The loss cannot change, as with a softmax over one unit; or it falls as the outputs get worse |
  Problem |
| Over {FEW_ROWS:.0%} of the class numbers run on beyond the output's units | Problem |
| Targets outside 0 to 1 under a binary cross-entropy or Dice; fractions under a sparse one;
  negative outputs under `poisson` | Problem |
| Targets that the output cannot reach | Problem if the best reachable outputs keep
  {UNREACHABLE:.0%} of a constant's loss. Warning from {HARDLY_REACHABLE:.0%}, or from a fifth of
  that if {MANY_ROWS:.0%} of the rows are out of reach |
| Outputs that are no probabilities, under a loss that takes them | Problem. Warning for a binary
  loss, which still trains between 0 and 1. Note if the loss divides positive outputs by their sum |
| Shapes that broadcast in the loss, or in a `compute_loss` of your own | Problem; a warning if
  each output can still fit its target |
| Over {SLACK:.0%} negative targets under `msle` or `poisson`; targets of 0 under `mape` | Warning |
| Probabilities under `from_logits=True`; softmax twice; sigmoids or several labels a row under a
  categorical loss | Warning |
| A regression loss on class numbers with accuracy as a metric, or on one-hot labels through a
  ReLU | Warning. Whole numbers that thin out toward the largest are taken for counts |

Names are not trusted. An output's range is measured by putting extreme values through the code
behind the last weights. A loss of your own is called on made-up outputs, which shows whether it is
a distance, a cross-entropy or an overlap, and whether it takes logits. Any other, such as a
likelihood, is checked only for shapes.

Fixes: that last layer and loss, for labels as they are. So classes that are counted from 1 get one
unit more. A loss that rewards errors gets a weight of -1.
"""

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import keras
import numpy as np

from keras_gradcb._analysis.rows import numbers
from keras_gradcb._diagnosis.checks._head_fixes import last_layer, with_head
from keras_gradcb._diagnosis.checks._loss_advice import (
    SPARSE,
    TARGET_WORDS,
    Head,
    fitting_head,
    fitting_line,
    target_range,
)
from keras_gradcb._diagnosis.checks._scaling_fixes import in_the_targets_units
from keras_gradcb._diagnosis.evidence import Evidence, ModelOutput, OutputRange, sums_to_one
from keras_gradcb._diagnosis.evidence.loss_form import CROSS_ENTROPIES, LOGARITHMIC, RELATIVE
from keras_gradcb._diagnosis.evidence.trial import with_shuffled_targets
from keras_gradcb._diagnosis.fixes import Fix, as_code
from keras_gradcb._diagnosis.ranking import Ranking, not_among, placed_by
from keras_gradcb._diagnosis.records import Finding

LEADS_TO = ("nonfinite",)

UNREACHABLE, HARDLY_REACHABLE = 0.4, 0.1
FEW_ROWS, SOME_ROWS, MANY_ROWS = 0.02, 0.1, 0.2
STRAY_LABELS = 2
_SAME_LOSS = 1e-5  # As a share of the change that halving the targets makes.
SLACK = 0.05  # How far a value may be outside its range, and the share of values that may be.
# An output is no probability if it can exceed the first, and is never sure if it ends short of 0
# or 1 by the second. Logits that span less than the third are already squashed.
ABOVE_ONE, NEVER_SURE, SQUASHED_SPAN = 1.5, 0.1, 2.1


class Mismatch(NamedTuple):
    severity: str
    message: str
    fix: str | None = None  # By default, the last layer and the loss that suit the targets.


def _hiding_its_effects(ranking: Ranking, evidence: Evidence, found: Iterable[Finding]) -> None:
    """An output that cannot serve its loss may look flat or cut off, and is neither."""
    ranking.causes += found
    if evidence.origin or not ranking.symptoms:
        return
    unfit = {finding.layer for finding in _in_batch(evidence) if finding.severity == "problem"}
    ends = [output.node for output in evidence.outputs if output.layer in unfit]
    paths = {node.path for end in ends for node in (end, *end.last_weighted())}
    ranking.symptoms = [
        f for f in ranking.symptoms if f.layer not in paths or f.kind in ("exploding", "dead")
    ]


@placed_by(_hiding_its_effects)
def check(evidence: Evidence) -> Iterator[Finding]:
    found = list(_in_batch(evidence))
    for suspect in evidence.suspects:
        found[:0] = not_among(found, (f for f in _in_batch(suspect) if f.severity == "problem"))
    yield from found


def in_compute_loss(evidence: Evidence) -> Iterator[Finding]:
    """A loss that is written out in `compute_loss` is known only by its value."""
    is_own = type(evidence.model).compute_loss is not keras.Model.compute_loss
    if evidence.outputs or not is_own or evidence.origin:
        return
    last = evidence.graph.nodes[-1].output if evidence.graph.nodes else None
    if not (last and last.changes.max() > SLACK * last.rms):  # A constant fits any order alike.
        return
    batch, y = evidence.sample.batch, evidence.y
    if not isinstance(y, np.ndarray) or not evidence.step.norms or y.dtype.kind != "f":
        return
    if not np.ptp(y, axis=0).any() or (shuffled := with_shuffled_targets(batch, 0)) is None:
        return
    halved = type(batch)([batch[0], batch[1] / 2, *batch[2:]])
    own, reordered, other = (
        loss or 0.0 for loss in evidence.step.losses_of([batch, shuffled, halved])
    )
    if abs(reordered - own) < _SAME_LOSS * abs(other - own):
        message = (
            f"`compute_loss` gives {own:.6g} whichever target goes with which row. So each output "
            "meets the targets of all rows, and the model learns their mean."
        )
        fix = "Begin `compute_loss` with `y = keras.ops.reshape(y, keras.ops.shape(y_pred))`."
        yield Finding("loss_mismatch", "problem", None, message, fix)


def _in_batch(evidence: Evidence) -> Iterator[Finding]:
    """The first mismatch of each output. One that makes the loss meaningless hides the others."""
    of_targets = _constant, _too_few_units, _broadcast, _labels, _amounts, _unreachable
    rules = *of_targets, _probabilities, _logits, _wrong_family
    for output in evidence.outputs:
        if found := next(filter(None, (rule(evidence, output) for rule in rules)), None):
            fix = found.fix or fitting_line(output)
            yield Finding("loss_mismatch", found.severity, output.layer, found.message, fix)


def _span(bounds: OutputRange) -> str:
    if math.isinf(bounds.low) and math.isinf(bounds.high):
        return "any value"
    if math.isinf(bounds.high):
        return f"only values from {bounds.low:.2g} up"
    if math.isinf(bounds.low):
        return f"only values from {bounds.high:.2g} down"
    return f"only values from {round(bounds.low, 3) + 0:.2g} to {round(bounds.high, 3):.2g}"


def _constant(evidence: Evidence, output: ModelOutput) -> Mismatch | None:
    """A loss that training cannot lower, or lowers the wrong way."""
    name, family, bounds = output.loss_name, output.form.family, output.range
    if bounds and bounds.low == bounds.high:
        why = "A softmax over one unit" if bounds.low == 1 else "This output"
        return Mismatch("problem", f"{why} is {bounds.low:g} whatever the input.")
    if output.units == 1 and family in ("categorical", "sparse", "direction"):
        if output.custom_loss or output.function == "kl_divergence":
            message = f"'{name}' only ever raises this output, which has one unit."
            return Mismatch("problem", message)
        message = f"'{name}' compares the units of a row with each other, and this output has only"
        return Mismatch("problem", f"{message} one, so training cannot change the loss.")
    # A distance between two inputs may rightly be small where the target is 1.
    is_sure = family != "overlap" or bounds and bounds.is_zero_to_one
    if family and output.form.rewards_errors and is_sure and not evidence.step.has_several_losses:
        fix = "Training lowers the loss: return its negative, or 1 less a score."
        message = f"'{name}' falls as the outputs move away from the targets."
        return Mismatch("problem", message, fix)
    return None


def _too_few_units(evidence: Evidence, output: ModelOutput) -> Mismatch | None:
    """A stray label, or a marker such as 255, is left to `nonfinite`."""
    if output.form.family != "sparse" or evidence.sample.is_suspect:
        return None
    more = (each.training for each in evidence.labels if each.output.layer == output.layer)
    labels = next(more, output.targets)
    larger = labels[(labels >= output.units) & (labels != output.call.ignored_class)]
    if larger.size <= max(FEW_ROWS * labels.size, STRAY_LABELS):
        return None
    if (larger != larger.round()).any() or larger.min() > 2 * output.units:
        return None
    message = (
        f"This output has {output.units} units, for classes 0 to {output.units - 1}, but "
        f"{larger.size / labels.size:.0%} of the labels are larger, up to {larger.max():g}."
    )
    fix = f"Give '{output.layer}' {larger.max() + 1:g} units."
    if labels.min() == 1 and larger.max() == output.units:
        fix = "Count the classes from 0: `y = y - 1`."
    return Mismatch("problem", message, fix)


def _broadcast(evidence: Evidence, output: ModelOutput) -> Mismatch | None:
    (targets, outputs), name = output.aligned, output.loss_name
    shapes = (
        f"targets of shape {_shape(output.y_true)} and outputs of shape {_shape(output.y_pred)}"
    )
    if output.custom_loss:
        if not output.custom_loss.mixes_rows(output.y_true, outputs):
            return None
        message = f"'{name}' compares each output with the targets of all rows"
        fix = "Begin the loss with `y_true = keras.ops.reshape(y_true, keras.ops.shape(y_pred))`."
        if output.y_true.shape == outputs.shape:
            shapes = "targets and outputs get different shapes, which"
            fix = "Index or squeeze `y_true` and `y_pred` alike, so that their shapes stay equal."
        return Mismatch("problem", f"{message}: inside it, {shapes} broadcast.", fix)
    if output.form.family in (None, "sparse") or targets.shape == outputs.shape:
        return None
    many, one = ("targets", "output") if targets.size > outputs.size else ("outputs", "target")
    message = f"In '{name}', {shapes} broadcast, so several {many} share one {one}."
    if outputs.ndim > targets.ndim or outputs.shape[1:-1] != targets.shape[1:-1]:
        fix = (
            "Make one output a row: set `return_sequences=False` on the last recurrent layer, or "
            f"put `Flatten()` or a global pooling before '{output.layer}'."
        )
        return Mismatch("warning", message, None if outputs.ndim < targets.ndim else fix)
    is_harmless = targets.size < outputs.size and not _unreachable(evidence, output)
    return Mismatch("warning" if is_harmless else "problem", message)


def _shape(array: np.ndarray) -> str:
    return str(("rows", *array.shape[1:])).replace("'", "")


def _labels(evidence: Evidence, output: ModelOutput) -> Mismatch | None:
    """Targets that are not what a cross-entropy is defined for."""
    family, targets, name = output.form.family, output.targets, output.loss_name
    if getattr(output.call.loss, "reduction", None) in (None, "none"):
        return None  # The step may go on to mask some of them.
    ends_at_one = output.range and output.range.high == 1
    is_bounded = family == "binary" or family == "overlap" and ends_at_one
    if is_bounded and not -SLACK <= targets.min() <= targets.max() <= 1 + SLACK:
        if loss := output.custom_loss:  # It may mask them, or carry other numbers in them.
            clean = output.y_true.clip(0, 1)
            right = 20 * clean - 10 if output.form.from_logits else clean.clip(1e-4, 1 - 1e-4)
            if not loss(output.y_true, right) < loss(clean, right) - 0.01:
                return None
        message = (
            f"The targets run {target_range(output)}, and '{name}' is defined for 0 to 1. For "
            "these it falls below what right answers score, and rewards outputs that run to one "
            "end."
        )
        return Mismatch("problem", message)
    if family == "sparse" and np.mean(targets != targets.round()) > 0.5:
        message = f"'{name}' takes class numbers, and cuts the fractions off these targets."
        return Mismatch("problem", message)
    if family == "categorical" and np.mean(np.count_nonzero(targets, axis=-1) > 1) > SOME_ROWS:
        totals = targets.sum(axis=-1)
        if targets.min() < 0 or np.mean((totals > ABOVE_ONE) & (np.ptp(totals) > 0)) > SOME_ROWS:
            message = (
                f"'{name}' has the classes of a row compete for a total of 1, but the targets are "
                f"{TARGET_WORDS[output.target_kind]}, whose rows add up to as much as "
                f"{totals.max():.3g}."
            )
            return Mismatch("warning", message)
    return None


def _amounts(evidence: Evidence, output: ModelOutput) -> Mismatch | None:
    """Targets or outputs that a loss for positive numbers is not defined for."""
    name, instead = output.loss_name, 'Compile with `loss="mse"` or `loss="mae"`.'
    if output.function == RELATIVE and (share := np.mean(output.targets == 0)) > 0:
        message = f"'{name}' divides by the targets, and {share:.1%} of them are 0."
        return Mismatch("warning", f"{message} Those outweigh all others.", instead)
    if output.function in LOGARITHMIC and np.mean(output.targets < 0) > SLACK:
        message = f"'{name}' is defined for targets from 0 up, and these run"
        return Mismatch("warning", f"{message} {target_range(output)}.", instead)
    if output.function == "poisson" and output.y_pred.min() < 0:
        message = f"'{name}' takes the logarithm of the outputs, and some are negative."
        return Mismatch("problem", message)
    return None


def _unreachable(evidence: Evidence, output: ModelOutput) -> Mismatch | None:
    """Targets outside the output's range."""
    family, bounds, targets = output.form.family, output.range, output.targets
    if bounds is None:
        return None
    if family == "margin" and bounds.low >= 0:
        message = f"'{output.loss_name}' wants -1 or less for a no, but this gives {_span(bounds)}."
        return Mismatch("warning", message)
    several = family == "binary" and output.target_kind in ("multi_label", "values")
    if family != "distance" and not (several and bounds.sums_to_one):
        return None

    def nearest(values: np.ndarray) -> np.ndarray:
        values = values.clip(bounds.low, bounds.high)
        if not bounds.sums_to_one or values.shape[-1] != output.units:
            return values
        return (values + 1e-9) / (values + 1e-9).sum(axis=-1, keepdims=True)

    missed = np.abs(nearest(targets) - targets)
    best, constant = float(np.mean(missed**2)), float(targets.var(axis=0).mean())
    if loss := output.custom_loss:  # It may mask some targets.
        best = loss(output.y_true, nearest(output.aligned[0]))
        constant = loss(output.y_true, np.broadcast_to(targets.mean(axis=0), output.y_pred.shape))
    share = np.mean(missed.max(axis=-1) > 0.01 * targets.std())
    limit = HARDLY_REACHABLE / 5 if share > MANY_ROWS else HARDLY_REACHABLE
    if not (best > limit * constant and share > FEW_ROWS):
        return None
    message = (
        f"This output can give {'rows that add up to 1' if bounds.sums_to_one else _span(bounds)}, "
        f"and the targets run {target_range(output)}: "
        f"{max(share, np.mean(missed.max(axis=-1) > 0.01)):.0%} of them are out of its reach."
    )
    return Mismatch("problem" if best > UNREACHABLE * constant else "warning", message)


def _probabilities(evidence: Evidence, output: ModelOutput) -> Mismatch | None:
    """A loss that wants probabilities."""
    if output.form.family not in CROSS_ENTROPIES or output.form.from_logits:
        return None
    bounds, is_binary = output.range, output.form.family == "binary"
    wants = f"'{output.loss_name}' takes probabilities"
    low, high = float(output.y_pred.min()), float(output.y_pred.max())
    is_unbounded = bounds is None or bounds.high > ABOVE_ONE
    # An output of exactly 0, as ReLU and dropout give, is still clipped and has no gradient.
    if is_unbounded and output.is_normalized_by_loss and np.mean(output.y_pred == 0) < SLACK:
        message = f"'{output.loss_name}' divides each row by its sum, and `predict` does not."
        return Mismatch("note", message, "Divide the predictions likewise to get probabilities.")
    if low < -SLACK or high > 1 + SLACK or bounds and (bounds.low < -SLACK or is_unbounded):
        if isinstance(output.node.operation, keras.layers.Dropout):
            message = f"{wants}, and dropout turns them into 0 or enlarges them."
            fix = f"Remove '{output.node.path}', or move it before the last layer."
            return Mismatch("warning", message, fix)
        gives = f"can give {_span(bounds)}" if bounds else f"gave {low:.2g} to {high:.2g}"
        message = f"{wants}, but this output {gives}. Beyond 0 and 1 there is no useful gradient."
        return Mismatch("warning" if is_binary else "problem", message)
    if bounds and not is_binary and not bounds.sums_to_one:
        message = f"{wants} that add up to 1 in each row, and this output's do not."
        return Mismatch("warning", message)
    if bounds and (bounds.high < 1 - NEVER_SURE or bounds.low > NEVER_SURE):
        twice = "It is a softmax of what is already squashed" if bounds.sums_to_one else wants
        message = f"{twice}, and with the activations before it, it can give {_span(bounds)}."
        message += " The model can never be sure, and the loss stays high."
        return Mismatch("warning", message)
    return None


def _logits(evidence: Evidence, output: ModelOutput) -> Mismatch | None:
    """A loss that applies the sigmoid or softmax itself."""
    if output.form.family not in CROSS_ENTROPIES or not output.form.from_logits:
        return None
    bounds, squash = output.range, "sigmoid" if output.form.family == "binary" else "softmax"
    applies = f"'{output.loss_name}' takes logits and applies a {squash}"
    if bounds and (bounds.high - bounds.low < SQUASHED_SPAN or bounds.low >= 0):
        message = f"{applies} itself, but this output can give {_span(bounds)}."
    elif bounds is None and sums_to_one(output.y_pred):
        message = f"{applies} itself, but this output's rows already add up to 1."
    else:
        return None
    if output.node.bypassed:
        message += " TensorFlow works around that; JAX and PyTorch do not."
    return Mismatch("warning", message)


def _wrong_family(evidence: Evidence, output: ModelOutput) -> Mismatch | None:
    """Pairings that can reach their targets, and are seldom what was meant."""
    if output.form.family != "distance":
        return None
    kind, step = output.target_kind, evidence.step
    classifies = any("acc" in key for key in step.recording.logged) and not step.has_several_losses
    is_rectified = output.range and (output.range.low, output.range.high) == (0, math.inf)
    message = (
        f"'{output.loss_name}' is a regression loss, and the targets are {TARGET_WORDS[kind]}."
    )
    if kind == "ids" and classifies and not _are_amounts(output):
        return Mismatch("warning", f"{message} It takes class 1 to lie between classes 0 and 2.")
    if kind == "one_hot" and is_rectified:
        message += " A ReLU unit that falls below zero never predicts its class."
        return Mismatch("warning", message)
    if kind == "one_hot" and classifies:
        return Mismatch("note", f"{message} A cross-entropy learns classes faster.")
    return None


def _are_amounts(output: ModelOutput) -> bool:
    """Counts and ratings thin out toward their largest value, and class numbers seldom do."""
    counts = np.unique(output.targets, return_counts=True)[1]
    thins_out = output.units == 1 and len(counts) > 3 and 4 * counts[-1] < counts.max()
    return thins_out or output.function == "poisson"


def refused_shapes(evidence: Evidence) -> Iterator[Finding]:
    """For evidence of a step whose losses were left out, since they raise an error."""
    for output in evidence.outputs:
        targets, outputs = output.aligned
        wanted = (*outputs.shape[:-1], 1) if output.form.family == "sparse" else outputs.shape
        if targets.shape != wanted:
            message = (
                f"'{output.loss_name}' refuses targets of shape {_shape(output.y_true)} with "
                f"outputs of shape {_shape(output.y_pred)}."
            )
            yield Finding("loss_mismatch", "problem", output.layer, message, fitting_line(output))


def fixes(evidence: Evidence, finding: Finding) -> Iterator[Fix]:
    for output in (each for each in evidence.outputs_with_data if each.layer == finding.layer):
        targets, outputs = output.aligned
        if output.form.rewards_errors and not _broadcast(evidence, output):
            fix = Fix(evidence, "Turn the loss around, so that training raises this score")
            yield fix.compile_output(output, loss_weights=-fix.of_output(output, "loss_weights"))
        elif outputs.ndim > targets.ndim:
            yield from _one_output_a_row(evidence, output)
        elif output.function in (RELATIVE, *LOGARITHMIC) and not output.targets.min() > 0:
            if output.function == "poisson" and output.targets.min() == 0:
                yield with_head(evidence, output, fitting_head(output))
            else:
                yield with_head(evidence, output, Head(output.units, None, "mse"), new_loss=True)
        else:
            yield from _heads(evidence, output)


def _heads(evidence: Evidence, output: ModelOutput) -> Iterator[Fix]:
    head, kind, targets = fitting_head(output), output.target_kind, output.known_targets
    low, high = targets.min(), targets.max()
    if kind == "two_values" and low < 0:
        head = Head(head.units, "tanh", "hinge")
    elif kind == "two_values" and output.y_pred[0].size == output.units and head.units == 1:
        head = Head(int(high) + 1, "softmax", SPARSE)
    if head.loss == SPARSE:
        head = head._replace(units=max(head.units, _largest_label(evidence) + 1))
    if kind != "two_values" or head.activation != "sigmoid":
        is_broken = bool(output.custom_loss and _broadcast(evidence, output))
        yield with_head(evidence, output, head, new_loss=is_broken)
    if kind == "ids" and output.form.family == "distance" and output.units == 1:
        yield with_head(evidence, output, Head(1, None, "mse"))
    is_squashed = output.range and output.range.is_zero_to_one and not output.range.sums_to_one
    is_mask = kind == "two_values" and head.activation == "sigmoid"
    if (is_squashed or is_mask) and head.loss != SPARSE and low >= 0 and high > 1 + SLACK:
        fix = Fix(evidence, "Stretch the outputs to the range of the targets")
        if output.form.family in CROSS_ENTROPIES:
            fix.compile_output(output, loss="mse")
        fix = fix if is_squashed else last_layer(fix, output, output.units, "sigmoid")
        yield in_the_targets_units(evidence, fix, output, float(high), 0.0)


def _largest_label(evidence: Evidence) -> int:
    """Of all rows, since a rare class may be missing from those that were read."""
    table = evidence.fit and evidence.fit.training.table
    if not table or len(table.targets) > 1 or evidence.outputs[0].call.ignored_class is not None:
        return 0
    labels = numbers(table.targets[0], slice(None))
    return 0 if labels is None else int(np.nanmax(labels))


def _one_output_a_row(evidence: Evidence, output: ModelOutput) -> Iterator[Fix]:
    before = [node.operation for node in evidence.graph.before(output.node)]
    recurrent = [layer for layer in before if getattr(layer, "return_sequences", False)]
    fix = Fix(evidence, "Make one output a row")
    if recurrent and isinstance(recurrent[-1], keras.layers.RNN):
        yield fix.configure(recurrent[-1], return_sequences=False)
    elif type(last := output.node.last_weighted()[0].operation) is keras.layers.Dense:
        layers = f"keras.layers.Flatten(), {as_code(last, fix.names)}"
        yield fix.replace({last: f"keras.Sequential([{layers}])"})
