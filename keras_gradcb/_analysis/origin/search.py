"""Finds where a NaN or Inf was born.

A non-finite value is accused only if it leads, unbroken, to the loss or to a weight's gradient.
So a `-inf` attention mask, or a missing value that the model fills in, is left alone.
"""

from collections.abc import Iterable
from typing import Any

import keras
import numpy as np

from keras_gradcb._analysis.data import first_batch, float_arrays
from keras_gradcb._analysis.origin.damage import Damage, DamageProbe, Reading, find_damage, rows_of
from keras_gradcb._analysis.origin.record import Origin
from keras_gradcb._analysis.recording import Call, Port, Recording, record_step


def locate_nonfinite(
    model: keras.Model, x: Any, y: Any = None, *, sample_weight: Any = None
) -> Origin | None:
    """Finds where one batch's NaN or Inf is born, and changes nothing.

    Args:
        model: A compiled model. If it has its own `train_step`, that step is examined.
        x: Inputs, in any form that `fit` takes. Arrays are one batch, whatever their length; of
            a dataset, generator or loader the first batch is used.
        y: Targets, as in `fit`.
        sample_weight: Weights of the rows, as in `fit`.

    Returns:
        An `Origin`, or `None` if the loss and the gradients are finite. A class label out of
        range is always reported, although only some devices turn it into NaN.

    Example:

    >>> model = keras.Sequential([keras.Input([2]), keras.layers.Dense(1)])
    >>> model.compile("sgd", "mse")
    >>> x = np.ones((8, 2))
    >>> x[3, 0] = np.nan
    >>> print(locate_nonfinite(model, x, np.ones((8, 1))))
    the inputs held NaN for row 3
    """
    return locate_in_batch(model, first_batch(model, x, y, sample_weight, None))


def locate_in_batch(model: keras.Model, batch: Any) -> Origin | None:
    """As `locate_nonfinite`, for a batch as `train_step` gets it."""
    search = _Search(model, batch, soften=False)
    if search.heard.finite:
        return search.bad_labels()
    if search.met_minus_infinity():
        # If the step fails alike with each -inf made finite, those were masks, not the cause.
        softened = _Search(model, batch, soften=True)
        if not softened.heard.finite and softened.loss_is_finite == search.loss_is_finite:
            return softened.origin()
    return search.origin()


def _bad(reading: Reading | None) -> bool:
    return reading is not None and reading.damage is not None


def _holds_nan(port: Port) -> bool:
    return _bad(port.value) and port.value.damage.kind == "NaN"


def _gave(damage: Damage | None) -> str:
    return f"gave {damage.kind}" if damage else "gave NaN or Inf"


def _maker(port: Port) -> Call | None:
    """The call whose own code computed this tensor."""
    return port.call if port.is_output else port.call.parent


def _path(call: Call | None) -> str | None:
    return call.path or None if call else None


class _Search:
    """One recorded step, and the walk from its failure back to the cause."""

    def __init__(self, model: keras.Model, batch: Any, soften: bool) -> None:
        self._model = model
        self._soften = soften
        self._x, self._y, self._sample_weight = keras.utils.unpack_x_y_sample_weight(batch)
        shapes: list[Any] = [getattr(leaf, "shape", ()) for leaf in keras.tree.flatten(self._x)]
        self._batch_size = next((shape[0] for shape in shapes if len(shape)), None)
        self._probe = DamageProbe(self._batch_size, soften)
        self.heard: Recording = record_step(model, batch, self._probe)
        # A step may show no loss at all. Then a NaN among its networks' outputs stands for one.
        hidden = self.heard.loss is None and any(map(_holds_nan, self._top_outputs()))
        self.loss_is_finite = self.heard.loss_is_finite and not hidden
        self._order = {port: index for index, port in enumerate(self.heard.ports)}

    def met_minus_infinity(self) -> bool:
        return any(_bad(p.value) and p.value.damage.kind == "-Inf" for p in self.heard.ports)

    def bad_labels(self) -> Origin | None:
        for loss in self.heard.losses:
            invalid = loss.invalid_labels()
            if loss.labels is not None and loss.classes and invalid.any():
                label = f"{loss.labels[invalid][0]:g}"
                event = f"held the label {label}, outside the classes 0 to {loss.classes - 1},"
                rows = rows_of([invalid], self._batch_size)
                if label == "nan":
                    event = "held NaN"
                return Origin("targets", rows=rows, _event=event if rows else event.rstrip(","))
        return None

    def origin(self) -> Origin:
        found = self._from_gradients() if self.loss_is_finite else self._from_loss()
        if found.phase not in ("inputs", "targets") and (pooled := self._pooled_nan()):
            found = self._follow_forward(pooled)
        if found.phase in ("inputs", "targets"):
            return found
        return self.bad_labels() or self._bad_weights() or found

    def _pooled_nan(self) -> Port | None:
        """Finds a NaN that max pooling hid: the maximum of only NaN may be the lowest float."""
        for call in self.heard.calls:
            if any(port.value and port.value.is_lowest for port in call.outputs):
                inner = [port for child in call.children for port in child.outputs]
                if port := next(filter(_holds_nan, [*call.inputs, *inner]), None):
                    return port
        return None

    def _top_outputs(self) -> list[Port]:
        return [port for call in self.heard.calls if call.parent is None for port in call.outputs]

    def _from_loss(self) -> Origin:
        outputs = [port for port in self._top_outputs() if _bad(port.value)]
        if outputs:
            return self._follow_forward(outputs[-1])
        op = self._op(self._forward_end(), None)  # The loss comes after the last layer.
        for call, added in self.heard.added_losses:
            if damage := self._damage(added.values):
                inner = [port for child in call.children for port in child.outputs]
                if port := self._worst([*call.inputs, *inner, *call.outputs]):
                    return self._follow_forward(port)
                subject = f"the loss added by layer '{call.path}'" if call.path else None
                return Origin("loss", _path(call), (), op, _gave(damage), subject)
        damage = self._damage([loss.values for loss in self.heard.losses])
        rows = damage.rows if damage else ()
        return self._bad_targets() or Origin("loss", None, rows, op, _gave(damage))

    def _forward_end(self) -> int:
        return max((port.value.clock for port in self.heard.ports if port.value), default=0)

    def _follow_forward(self, port: Port) -> Origin:
        while earlier := self._worst(self._candidates(port)):
            port = earlier
        damage, maker = port.value.damage, _maker(port)
        if maker is None and (found := self._held("inputs", self._x)):
            return found
        before = [p for p in self.heard.ports[: self._order[port]] if p.value]
        op = self._op(before[-1].value.clock if before else 0, port.value.clock)
        if op is None and maker is not None:  # It may precede the layer's inner layers.
            op = self._op(0, port.value.clock)
        return Origin("forward", _path(maker), damage.rows, op, _gave(damage))

    def _candidates(self, port: Port) -> list[Port]:
        """The ports that this one may have been computed from."""
        if port.source is not None:
            return [port.source]
        maker = _maker(port)
        inner = maker.children if maker else [c for c in self.heard.calls if c.parent is None]
        seen = [*(maker.inputs if maker else ()), *(p for call in inner for p in call.outputs)]
        return [other for other in seen if self._order[other] < self._order[port]]

    def _worst(self, ports: Iterable[Port]) -> Port | None:
        """The likeliest carrier: NaN before Inf before -Inf, and then the latest."""
        rank = {"-Inf": 0, "Inf": 1, "NaN": 2}
        bad = (port for port in ports if _bad(port.value))
        return max(bad, key=lambda p: (rank[p.value.damage.kind], self._order[p]), default=None)

    def _from_gradients(self) -> Origin:
        spoiled = {key for key, norm in self.heard.norms.items() if not np.isfinite(norm)}
        owners = [c for c in self.heard.calls if any(id(w) in spoiled for w in c.own_weights())]
        harmful: dict[Port, None] = {}
        for port in self.heard.ports:
            if _bad(port.gradient) and (
                (port.is_output and port.call in owners)
                or (not port.is_output and port.call.parent in owners)
                or any(other in harmful for other in self._candidates(port))
            ):
                harmful[port] = None

        # The backward pass meets the ports in reverse, so the last one is next to the birth.
        first = next(reversed(harmful), None)
        if first is not None:
            culprit = first.call.parent if first.is_output else first.call
        else:
            culprit = next((c for c in reversed(owners) if c.path), owners[0] if owners else None)
        damage = first.gradient.damage if first else None
        op = self._backward_op(first, culprit)
        rows = damage.rows if damage else ()
        if culprit is None:
            if first is None and (found := self._held("inputs", self._x)):
                return found
            subject = "the backward pass of the loss"
            return self._bad_targets() or Origin("backward", None, rows, op, _gave(damage), subject)
        # A value that the forward pass hid, as `tanh` hides Inf, can still spoil a gradient.
        if hidden := self._worst(culprit.inputs):
            return self._follow_forward(hidden)
        return Origin("backward", _path(culprit), rows, op, _gave(damage))

    def _backward_op(self, first: Port | None, culprit: Call | None) -> str | None:
        end = first.gradient.clock if first else None
        later = self.heard.ports[self._order[first] + 1 :] if first else []
        entered = later if first else (culprit.outputs if culprit else [])
        forward_end = self._forward_end()
        clocks = [p.gradient.clock for p in entered if p.gradient]
        start = max((clock for clock in clocks if end is None or clock < end), default=forward_end)
        if culprit and not any(event.from_finite for event in self._probe.events[start:end]):
            # No backward op made the NaN. A forward one did, in the unused branch of a `where`.
            ports = [port for port in [*culprit.inputs, *culprit.outputs] if port.value]
            clocks = [port.value.clock for port in ports]
            if clocks and (op := self._op(min(clocks), max(clocks))):
                return op
        return self._op(start, end)

    def _op(self, start: int, end: int | None) -> str | None:
        """Of the ops in this span, the one that made NaN from finite numbers, or the likeliest."""
        events = self._probe.events[start:end]
        best = max(events, key=lambda e: (e.from_finite and e.gave_nan, e.gave_nan), default=None)
        if best is not None and not best.from_finite:
            made = [event for event in events[: events.index(best)] if event.from_finite]
            best = made[-1] if made else best
        return best.name if best else None

    def _damage(self, structure: Any) -> Damage | None:
        return find_damage(float_arrays(structure), self._batch_size)

    def _held(self, phase: str, data: Any, subject: str | None = None) -> Origin | None:
        arrays = float_arrays(data)
        if self._soften and phase == "inputs":
            arrays = [np.where(array == -np.inf, 0, array) for array in arrays]
        damage = find_damage(arrays, self._batch_size)
        if damage is None:
            return None
        return Origin(phase, None, damage.rows, None, f"held {damage.kind}", subject)

    def _bad_targets(self) -> Origin | None:
        found = self._held("targets", self._y)
        return found or self._held("targets", self._sample_weight, "the sample weights")

    def _bad_weights(self) -> Origin | None:
        owned = [(call, w) for call in self.heard.calls for w in call.own_weights("weights")]
        # Last come the weights of no recorded call: a step need not call the model itself.
        for call, weight in [*owned, *((None, w) for w in self._model.weights)]:
            damage = find_damage(float_arrays(weight.value), None)
            # A constant that holds -inf is a mask.
            if damage and (weight.trainable or damage.kind != "-Inf"):
                owner = f" of layer '{call.path}'" if call and call.path else ""
                subject = f"the weight '{weight.name}'{owner}"
                return Origin("weights", _path(call), (), None, f"held {damage.kind}", subject)
        return None
