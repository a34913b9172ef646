"""Brings together each output of a model, its loss and its targets."""

import functools
import math
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np

from keras_gradcb._analysis.losses import LossCall, keras_function
from keras_gradcb._diagnosis.evidence import loss_form, output_range
from keras_gradcb._diagnosis.evidence.graph import Node
from keras_gradcb._diagnosis.evidence.layers import RecordedStep

RANGES = "output ranges"  # Their key in `Evidence.constants`.
LEARNED = 0.7  # An output has learned once its squared error is under this share of a constant's.
_ONE_HOT = 0.9  # The share of rows that must have a single 1. The others may have no class.


@dataclass(eq=False)
class ModelOutput:
    """An output that a Keras loss takes.

    Attributes:
        node: The call that makes it.
        call: The call of the loss.
        form: What that loss expects.
        custom_loss: A loss of the user's own, as a function of arrays.
        y_true: The targets as the loss got them.
        y_pred: The outputs, with at least two axes.
        range: The values that it can take, if they could be found.
        more_targets: The `targets` of many more rows, if they are known.
    """

    node: Node
    call: LossCall
    form: loss_form.LossForm
    custom_loss: loss_form.CustomLoss | None
    y_true: np.ndarray
    y_pred: np.ndarray
    range: output_range.OutputRange | None = None
    more_targets: np.ndarray | None = None

    @property
    def loss_name(self) -> str:
        return self.call.name

    @property
    def function(self) -> str | None:
        """The name of the loss, if it is one of Keras' own."""
        return keras_function(self.call.loss)

    @functools.cached_property
    def is_normalized_by_loss(self) -> bool:
        """Whether the loss turns these outputs into probabilities, by dividing by their sum."""
        if self.form.family not in ("categorical", "sparse") or self.form.from_logits:
            return False
        if self.y_pred.min() < 0 or output_range.sums_to_one(self.y_pred):
            return False
        return loss_form.CustomLoss(self.call.loss, self.y_pred.shape).normalizes(self.y_true)

    @property
    def units(self) -> int:
        return self.y_pred.shape[-1]

    @property
    def layer(self) -> str:
        """The path of the layer to name. A container's own code counts toward the one before."""
        inner = self.node.last_weighted() if isinstance(self.node.operation, keras.Model) else []
        return inner[0].path if inner else self.node.path

    @functools.cached_property
    def aligned(self) -> tuple[np.ndarray, np.ndarray]:
        """Targets and outputs, with axes of one added or dropped as Keras' losses do."""
        targets, outputs = self.y_true, self.y_pred
        if targets.ndim == outputs.ndim + 1 and targets.shape[-1] == 1:
            return targets[..., 0], outputs
        lacks_axis = targets.ndim == outputs.ndim - 1 and targets.shape == outputs.shape[:-1]
        return targets[..., None] if lacks_axis else targets, outputs

    @functools.cached_property
    def counted(self) -> np.ndarray:
        """For each vector of targets, whether it is whole and has a weight in the loss."""
        targets = self.aligned[0]
        counted = np.isfinite(targets).all(axis=-1)
        if self.call.ignored_class is not None:
            counted &= (targets != self.call.ignored_class).all(axis=-1)
        for weights in self.call.weights, self.call.mask:
            if weights is not None and weights.ndim and len(weights) == len(counted):
                shared = weights.size == len(weights) or weights.size != counted.size
                nonzero = weights.reshape(len(weights), -1) != 0
                nonzero = nonzero.any(axis=1, keepdims=True) if shared else nonzero
                counted &= np.broadcast_to(nonzero, (len(counted), counted[0].size)).reshape(
                    counted.shape
                )
        return counted

    @functools.cached_property
    def targets(self) -> np.ndarray:
        """The targets that count, one vector a row."""
        return self.aligned[0][self.counted].astype("float64")

    @property
    def known_targets(self) -> np.ndarray:
        return self.targets if self.more_targets is None else self.more_targets

    @functools.cached_property
    def target_kind(self) -> str:
        targets = self.known_targets
        values = np.unique(targets)
        if values.tolist() == [0, 1]:
            if targets.shape[-1] == 1:
                return "binary"
            return "one_hot" if np.mean(targets.sum(-1) == 1) > _ONE_HOT else "multi_label"
        if len(values) == 2 and (values == values.round()).all():
            return "two_values"
        if output_range.sums_to_one(targets):
            return "one_hot"
        is_whole = (values == values.round()).all() and targets.shape[-1] == 1
        is_dense = values[0] >= 0 and values[-1] < 2 * len(values) <= len(targets)
        return "ids" if is_whole and (is_dense or self.form.family == "sparse") else "values"

    @property
    def target_rms(self) -> float:
        is_amount = self.form.family not in (*loss_form.CROSS_ENTROPIES, "overlap")
        return math.sqrt(np.mean(self.targets**2)) if is_amount else 0.0

    @functools.cached_property
    @np.errstate(all="ignore")
    def error(self) -> float | None:
        """The squared error over that of the best constant: 1 until something is learned."""
        family, targets, outputs = self.form.family, self.targets, self.y_pred
        if family is None or self.aligned[0].shape[:-1] != outputs.shape[:-1]:
            return None
        outputs = outputs[self.counted].astype("float64")
        if family == "sparse":
            targets = (targets == np.arange(self.units)).astype("float32")
        if self.form.from_logits:
            rivals = np.logaddexp.reduce(outputs, axis=-1, keepdims=True)
            outputs = np.exp(outputs - (np.logaddexp(outputs, 0) if family == "binary" else rivals))
        elif self.is_normalized_by_loss:
            outputs = outputs / outputs.sum(axis=-1, keepdims=True)
        if targets.shape != outputs.shape or not (spread := targets.var(axis=0).mean()) > 0:
            return None
        error = float(np.mean((outputs - targets) ** 2) / spread)
        return error if math.isfinite(error) else math.inf


def _measured_range(step: RecordedStep, output: ModelOutput) -> output_range.OutputRange | None:
    """Training seldom changes it, so a fit keeps it until an output lies outside, or its end."""
    index = step.recording.losses.index(output.call)
    known = step.constants.setdefault(RANGES, {})
    found = known.get(key := (index, output.node.path))
    if not (found and found.covers(output.y_pred)):
        found = output_range.range_by_step(step.model, step.batch, output.node, index)
    known[key] = found
    return found if found and found.covers(output.y_pred) else None


def find_outputs(step: RecordedStep) -> tuple[ModelOutput, ...]:
    found = []
    for call, last in step.recording.loss_inputs.items():
        port: Any = last
        while port is not None and not (port.is_output and port.call in step.nodes):
            port = port.source
        y_true, y_pred = call.targets, call.outputs
        if port is None or y_true is None or y_pred is None or not (y_true.ndim and y_pred.ndim):
            continue
        y_true.flags.writeable = y_pred.flags.writeable = False  # All checks share them.
        node, shape = step.nodes[port.call], y_pred.shape
        custom = None if keras_function(call.loss) else loss_form.CustomLoss(call.loss, shape)
        y_pred = y_pred[:, None] if y_pred.ndim == 1 else y_pred
        form = custom.form(y_true, y_pred) if custom else loss_form.form_by_name(call.loss)
        if custom and form.family == "sparse" and call.ignored_class is None:
            call.ignored_class = custom.ignored_class(y_true, y_pred)
        output = ModelOutput(node, call, form, custom, y_true, y_pred)
        if output.aligned[0].ndim < 2 or not output.targets.size:
            continue
        output.range = output_range.range_by_activations(node)
        if output.range is None and form.family:
            output.range = _measured_range(step, output)
        found.append(output)
    return tuple(found)
