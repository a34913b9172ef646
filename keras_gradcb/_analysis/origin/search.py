"""Follows a step's NaN or Inf back to its `Origin`.

A value is blamed only if it leads, unbroken, to the loss or to a weight's gradient. So the search
starts at the loss or at the gradients, and goes from each tensor to those it was computed from.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import keras
import numpy as np

from keras_gradcb._analysis.data import float_arrays
from keras_gradcb._analysis.origin import probe
from keras_gradcb._analysis.origin.probe import NonFiniteValues, find_nonfinite
from keras_gradcb._analysis.recording import Call, Port, Recorder
from keras_gradcb._utils.names import listed_rows

_DATA_PHASES = "inputs", "targets"


@dataclass(frozen=True)
class Origin:
    """Where a NaN or Inf began. `str()` says it in words.

    `locate_nonfinite` returns one, and `NonFiniteGradientError.origin` is one.

    Attributes:
        phase: `"inputs"`, `"targets"` (which includes sample weights), `"weights"`, `"forward"`,
            `"loss"` or `"backward"`.
        layer: The path of the innermost layer, such as `"encoder/norm"`. It is `None` if the place
            is in no layer, as for the backward pass of the loss.
        rows: The rows of the batch in which it began. It is empty if no row is to blame.
        op: The name of the operation, such as `"Sqrt"`, or `None` if the backend cannot tell.
            On JAX it is `"Softmax"` or `None`.

    Example:

    >>> root = keras.layers.Lambda(keras.ops.sqrt, name="root")
    >>> model = keras.Sequential([keras.Input([1]), root, keras.layers.Dense(1)])
    >>> model.compile("sgd", "mse")
    >>> origin = locate_nonfinite(model, np.array([[4.0], [-1.0]]), np.zeros((2, 1)))
    >>> origin.phase, origin.layer, origin.rows
    ('forward', 'root', (1,))
    """

    phase: str
    layer: str | None = None
    rows: tuple[int, ...] = ()
    op: str | None = None
    _event: str = field(default="gave NaN", repr=False, compare=False)
    _subject: str | None = field(default=None, repr=False, compare=False)

    def __str__(self) -> str:
        place = f"layer '{self.layer}'" if self.layer else "the model"
        subject = f"the {self.phase} pass of {place}"
        if self.phase in (*_DATA_PHASES, "loss"):
            subject = f"the {self.phase}"
        elif self.phase == "weights":
            subject = f"the weights of {place}"
        op = f" ({self.op})" if self.op else ""
        rows = f" for {listed_rows(self.rows)}" if self.rows else ""
        return f"{self._subject or subject}{op} {self._event}{rows}"


def locate_in_batch(model: keras.Model, batch: Any) -> Origin | None:
    """As `locate_nonfinite`, for a batch as `train_step` gets it."""
    search = _Search(model, batch, finite_masks=False)
    if search.recording.finite:
        return search.bad_labels()
    if any(_kind(port.value) == "-Inf" for port in search.recording.ports):
        # If the step fails alike with each -inf made finite, those were masks, not the cause.
        second = _Search(model, batch, finite_masks=True)
        if not second.recording.finite and second.loss_is_finite == search.loss_is_finite:
            return second.origin()
    return search.origin()


def _kind(found: NonFiniteValues | None) -> str:
    """What a port's value or gradient holds. It is empty if that is finite, or was not seen."""
    return found.kind if found else ""


def _origin(
    phase: str, call: Call | None, found: NonFiniteValues, op: str | None, subject: str | None
) -> Origin:
    verb = "held" if phase in (*_DATA_PHASES, "weights") else "gave"
    layer = call.path if call and call.path else None
    return Origin(phase, layer, found.rows, op, f"{verb} {found.kind or 'NaN or Inf'}", subject)


class _Search:
    """Records one step, and walks from its failure back to the cause."""

    def __init__(self, model: keras.Model, batch: Any, finite_masks: bool) -> None:
        self._model = model
        self._x, self._y, self._sample_weight = keras.utils.unpack_x_y_sample_weight(batch)
        shapes: list[Any] = [getattr(leaf, "shape", ()) for leaf in keras.tree.flatten(self._x)]
        self._batch_size = next((shape[0] for shape in shapes if len(shape)), None)
        self._probe = probe.NonFiniteProbe(self._batch_size, finite_masks)
        self.recording = recording = Recorder(model, self._probe).record(batch)
        # A step may show no loss at all. Then a NaN in its networks' outputs counts as one in it.
        has_hidden_nan = recording.loss is None and self._first_nan(None) is not None
        self.loss_is_finite = recording.loss_is_finite and not has_hidden_nan
        self._order = {port: index for index, port in enumerate(recording.ports)}
        self._forward_ops = max((p.value.ops_before for p in recording.ports if p.value), default=0)

    def origin(self) -> Origin:
        """Bad data is blamed first, then bad weights, and only then the computation."""
        found = self._from_gradients() if self.loss_is_finite else self._from_loss()
        if found.phase not in _DATA_PHASES and (pooled := self._pooled_nan()):
            found = self._from_value(pooled)
        if found.phase in _DATA_PHASES:
            return found
        return self.bad_labels() or self._bad_weights() or found

    def _from_loss(self) -> Origin:
        """Starts at a loss that is not finite."""
        if outputs := [port for port in self._available_to(None) if _kind(port.value)]:
            return self._from_value(outputs[-1])
        op = self._probe.likeliest_op(self._forward_ops, None)  # The loss follows the last layer.
        for call, added in self.recording.added_losses:
            if (found := find_nonfinite(float_arrays(added.values), None)).kind:
                if port := self._worst([*self._available_to(call), *call.outputs]):
                    return self._from_value(port)
                subject = f"the loss added by layer '{call.path}'" if call.path else None
                return _origin("loss", call, found, op, subject)
        values = float_arrays([loss.values for loss in self.recording.losses])
        found = find_nonfinite(values, self._batch_size)
        return self._bad_targets() or _origin("loss", None, found, op, None)

    def _from_value(self, port: Port) -> Origin:
        """Starts at a value that is not finite, and goes back through the forward pass."""
        while earlier := self._worst(self._sources(port)):
            port = earlier
        if port.maker is None and (origin := self._bad_data("inputs", self._x)):
            return origin
        before = [p.value.ops_before for p in self.recording.ports[: self._order[port]] if p.value]
        op = self._probe.likeliest_op(before[-1] if before else 0, port.value.ops_before)
        if op is None and port.maker is not None:  # It may precede the layer's sublayers.
            op = self._probe.likeliest_op(0, port.value.ops_before)
        return _origin("forward", port.maker, port.value, op, None)

    def _from_gradients(self) -> Origin:
        """Starts at the weights whose gradient is not finite, though the loss is."""
        bad = {key for key, norm in self.recording.norms.items() if not np.isfinite(norm)}
        owners = [c for c in self.recording.calls if any(id(w) in bad for w in c.own_weights())]
        # The ports whose non-finite gradient flows on into those weights.
        harmful: set[Port] = set()
        for port in self.recording.ports:
            if _kind(port.gradient) and (port.maker in owners or harmful & {*self._sources(port)}):
                harmful.add(port)

        # The backward pass meets the ports in reverse, so the last one is next to the cause.
        first = max(harmful, key=self._order.__getitem__, default=None)
        if first is not None:
            culprit = first.call.parent if first.is_output else first.call
        else:
            culprit = next((c for c in reversed(owners) if c.path), owners[0] if owners else None)
        found = first.gradient if first else NonFiniteValues()
        op = self._backward_op(first, culprit)
        if culprit is None:
            if first is None and (origin := self._bad_data("inputs", self._x)):
                return origin
            subject = "the backward pass of the loss"
            return self._bad_targets() or _origin("backward", None, found, op, subject)
        # A value that the forward pass hid, as `tanh` hides Inf, can still spoil a gradient.
        if hidden := self._worst(culprit.inputs):
            return self._from_value(hidden)
        return _origin("backward", culprit, found, op, None)

    def _backward_op(self, first: Port | None, culprit: Call | None) -> str | None:
        """The operation to blame for the first non-finite gradient, which `culprit` computed."""
        end, passed = None, culprit.outputs if culprit else []
        if first:
            end, passed = first.gradient.ops_before, self.recording.ports[self._order[first] + 1 :]
        starts = [port.gradient.ops_before for port in passed if port.gradient]
        start = max((n for n in starts if end is None or n < end), default=self._forward_ops)
        if culprit and not any(op.from_finite for op in self._probe.ops[start:end]):
            # No backward op made the NaN. A forward one did, in the unused branch of a `where`.
            span = [p.value.ops_before for p in [*culprit.inputs, *culprit.outputs] if p.value]
            if span and (op := self._probe.likeliest_op(min(span), max(span))):
                return op
        return self._probe.likeliest_op(start, end)

    def _pooled_nan(self) -> Port | None:
        """Finds a NaN that max pooling hid: the maximum of only NaN may be the lowest float."""
        for call in self.recording.calls:
            is_suspect = any(port.value and port.value.has_lowest for port in call.outputs)
            if is_suspect and (port := self._first_nan(call)):
                return port
        return None

    def _first_nan(self, call: Call | None) -> Port | None:
        return next((p for p in self._available_to(call) if _kind(p.value) == "NaN"), None)

    def _available_to(self, call: Call | None) -> list[Port]:
        """What a call's own code computes with: its inputs, and the outputs of its sublayers.

        `None` stands for the step itself, which has the outputs of the networks that it called.
        """
        inner = call.children if call else [c for c in self.recording.calls if c.parent is None]
        return [*(call.inputs if call else ()), *(port for c in inner for port in c.outputs)]

    def _sources(self, port: Port) -> list[Port]:
        """The ports that this one may have been computed from."""
        if port.source is not None:
            return [port.source]
        return [p for p in self._available_to(port.maker) if self._order[p] < self._order[port]]

    def _worst(self, ports: Iterable[Port]) -> Port | None:
        """The likeliest to carry the fault: NaN before Inf before -Inf, and then the latest."""
        bad, kinds = [port for port in ports if _kind(port.value)], list(probe.KINDS)
        return min(bad, key=lambda p: (kinds.index(p.value.kind), -self._order[p]), default=None)

    def bad_labels(self) -> Origin | None:
        """Finds class labels that are out of range, whether or not they gave NaN."""
        for loss in self.recording.losses:
            invalid = loss.invalid_labels()
            if loss.labels is not None and loss.classes and invalid.any():
                label, rows = loss.labels[invalid][0], probe.rows_of([invalid], self._batch_size)
                event = f"held the label {label:g}, outside the classes 0 to {loss.classes - 1}"
                event += "," if rows else ""
                return Origin("targets", rows=rows, _event="held NaN" if np.isnan(label) else event)
        return None

    def _bad_data(self, phase: str, data: Any, subject: str | None = None) -> Origin | None:
        arrays = float_arrays(data)
        if self._probe.finite_masks and phase == "inputs":
            arrays = [np.where(array == -np.inf, 0, array) for array in arrays]
        found = find_nonfinite(arrays, self._batch_size)
        return _origin(phase, None, found, None, subject) if found.kind else None

    def _bad_targets(self) -> Origin | None:
        origin = self._bad_data("targets", self._y)
        return origin or self._bad_data("targets", self._sample_weight, "the sample weights")

    def _bad_weights(self) -> Origin | None:
        owned = [(call, w) for call in self.recording.calls for w in call.own_weights("weights")]
        # Last come the weights of no recorded call: a step need not call the model itself.
        for call, weight in [*owned, *((None, w) for w in self._model.weights)]:
            found = find_nonfinite(float_arrays(weight.value), None)
            # A constant that holds -inf is a mask.
            if found.kind and (weight.trainable or found.kind != "-Inf"):
                owner = f" of layer '{call.path}'" if call and call.path else ""
                return _origin("weights", call, found, None, f"the weight '{weight.name}'{owner}")
        return None
