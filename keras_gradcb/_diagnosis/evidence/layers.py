"""Records one training step, and turns it into a graph of measured layers."""

import dataclasses
import math
from collections import Counter
from collections.abc import Iterator, Sequence, Set
from typing import Any

import keras
import numpy as np

from keras_gradcb._analysis.data import float_arrays
from keras_gradcb._analysis.dry_run import DryRun
from keras_gradcb._analysis.recording import (
    Call,
    Recorder,
    Recording,
    anchor_among,
    is_opaque,
    quickest_mode,
)
from keras_gradcb._diagnosis.evidence.graph import LayerGraph, Node
from keras_gradcb._diagnosis.evidence.tensors import LayerProbe, activation_of, rms
from keras_gradcb._diagnosis.evidence.wiring import Wiring
from keras_gradcb._diagnosis.records import LayerRecord
from keras_gradcb._keras import internals
from keras_gradcb._step import Batch

# A row with a loss above this is not fitted, under cross-entropy or squared error alike.
_UNFITTED_LOSS = 0.1
_MOST_REPEATS = 16  # These miss a branch that is dropped half of the time once in 65,000.
_NO_GRADIENT_AT_ALL = ("No gradients provided", "does not require grad")


class RecordedStep:
    """One training step that changed nothing, with a tap on each layer.

    Args:
        constants: What is kept for a whole fit. Its diagnoses then share their traces of the step.

    Attributes:
        norms: The gradient's norm for each variable that has one, by `id`.
        nodes: The calls that compute something themselves.
        has_labels: Whether a loss takes class numbers.
        has_invalid_labels: Whether one of them is outside the classes.
    """

    def __init__(self, model: keras.Model, batch: Batch, constants: dict) -> None:
        self.model, self.batch, self.constants = model, batch, constants
        self._loss_anchor: keras.Variable | None = None
        try:
            self.recording = self._record(reconnect=False)
        except (ValueError, RuntimeError) as error:
            # TensorFlow and PyTorch refuse a step with no gradient at all, which is a finding.
            if not any(words in str(error) for words in _NO_GRADIENT_AT_ALL):
                raise
            self._loss_anchor = anchor_among(model.trainable_weights)
            self.recording = dataclasses.replace(self._record(reconnect=False), norms={})
        self.norms, self.nodes = self.recording.norms, _nodes(model, self.recording)
        self.has_labels = any(loss.classes for loss in self.recording.losses)
        self.has_invalid_labels = any(loss.invalid_labels().any() for loss in self.recording.losses)
        self.has_several_losses = len(self.recording.loss_inputs) > 1
        self._x, self._y, _ = keras.utils.unpack_x_y_sample_weight(batch)

    def _record(self, reconnect: bool) -> Recording:
        model, anchor = self.model, self._loss_anchor
        # A trace is kept for as long as the fit keeps its own.
        trained = internals.train_function(model), *map(id, model.trainable_weights)
        key = f"recorder {reconnect} {id(anchor)}"
        made_for, recorder = self.constants.pop(key, (None, None))
        if made_for != trained:
            recorder = Recorder(model, LayerProbe(reconnect, anchor))
        recording = recorder.record(self.batch)
        if recorder.is_reusable:
            self.constants[key] = trained, recorder
        return recording

    def graph(self) -> LayerGraph:
        """If the gradient is cut somewhere, a second step finds out where."""
        nodes = list(self.nodes.values())
        if self.recording.finite and _is_cut(nodes):
            reconnected = dataclasses.replace(self._record(reconnect=True), norms=self.norms)
            nodes = list(_nodes(self.model, reconnected).values())
        return LayerGraph(nodes, max(map(rms, float_arrays(self._x)), default=0.0))

    def target_rms(self) -> float:
        return 0.0 if self.has_labels else max(map(rms, _numeric_arrays(self._y)), default=0.0)

    def wrong_share(self) -> float:
        """The share of the rows whose own loss is far from zero."""
        losses = [loss.values for loss in self.recording.losses if loss.values is not None]
        return max((float(np.mean(each > _UNFITTED_LOSS)) for each in losses), default=0.0)

    def padding(self) -> float:
        """The share of the steps of a typical input sequence that pad its end."""
        return max(map(_padding, _numeric_arrays(self._x)), default=0.0)

    def dropped_weights(self) -> set[int]:
        """Repeats the step with new random draws, as stochastic depth drops whole branches."""
        missing = {id(w) for w in self.model.trainable_weights if not self.norms.get(id(w))}
        found: set[int] = set()
        with DryRun(self.model, compiled=quickest_mode(self.model)) as dry_run:
            for _ in range(_MOST_REPEATS):
                if missing <= found or not self.norms:
                    break
                result = dry_run.run(self.batch).result
                found |= {id(result.variables[name]) for name, n in result.norms.items() if n}
        return missing & found

    def losses_of(self, batches: Sequence[Batch]) -> list[float | None]:
        """The loss of the same step on other batches, under the same random draws."""
        dry_run = DryRun(self.model, compiled=quickest_mode(self.model))
        losses = []
        for batch in batches:
            with dry_run:
                losses.append(dry_run.run(batch).result.loss)
        return losses

    def uncalled(self, dropped: Set[int]) -> Iterator[tuple[str, bool]]:
        """The path of each trainable layer that took no part in the step, and whether it is a copy
        of a network that did, as a moving average is. `dropped` weights count as taking part."""
        called = {id(call.operation): call.operation for call in self.recording.calls}
        networks = [_shapes(layer) for layer in called.values() if isinstance(layer, keras.Model)]
        trained = {key for key, norm in self.norms.items() if norm}.union(dropped)
        for path, layer in _uncalled(self.model, "", set(called), trained):
            yield path, _shapes(layer) in networks


def _children(layer: keras.Layer) -> list[keras.Layer]:
    return internals.layers(layer, include_self=False, recursive=False)


def _shapes(layer: keras.Layer) -> list[tuple[int, ...]]:
    return [tuple(weight.shape) for weight in layer.weights]


def _uncalled(
    layer: keras.Layer, prefix: str, called: set[int], trained: set[int]
) -> Iterator[tuple[str, keras.Layer]]:
    for child in _children(layer):
        weights = child.trainable_weights
        if id(child) not in called and weights and trained.isdisjoint(map(id, weights)):
            inner_called = any(id(inner) in called for inner in _children(child))
            # `MultiHeadAttention` and the like may use a sublayer's weights without calling it.
            if not inner_called and not type(layer).__module__.startswith("keras.src.layers."):
                yield prefix + child.name, child
        elif not is_opaque(child):
            yield from _uncalled(child, f"{prefix}{child.name}/", called, trained)


def _padding(sequences: np.ndarray) -> float:
    """The median share of steps at the end that hold what most rows end with."""
    if sequences.ndim < 2 or not sequences.size:
        return 0.0
    steps = sequences.reshape(*sequences.shape[:2], -1)
    is_filler = (steps == np.median(steps[:, -1], axis=0)).all(axis=-1)
    return float(np.median(np.cumprod(is_filler[:, ::-1], axis=1).mean(axis=1)))


def _numeric_arrays(structure: Any) -> list[np.ndarray]:
    leaves = [leaf for leaf in keras.tree.flatten(structure) if hasattr(leaf, "dtype")]
    integers = [leaf for leaf in leaves if keras.backend.is_int_dtype(leaf.dtype)]
    return float_arrays([leaves, [keras.ops.cast(leaf, "float32") for leaf in integers]])


def _is_cut(nodes: list[Node]) -> bool:
    reached = {id(n.operation) for n in nodes if n.record.gradient_norm is not None or n.bypassed}
    return any(node.weights and id(node.operation) not in reached for node in nodes)


def _own_weights(call: Call) -> dict[int, keras.Variable]:
    weights = call.own_weights()
    if call.children:
        inner = {id(w) for child in _children(call.operation) for w in child.weights}
        weights = [weight for weight in weights if id(weight) not in inner]
    return {id(weight): weight for weight in weights}


def _computes(call: Call) -> bool:
    """False for a container that only hands on what its layers gave."""
    if not call.outputs or any(port.looped for port in call.outputs):
        return False
    own_output = any(port.source is None for port in call.outputs)
    return not call.children or own_output or bool(_own_weights(call))


def _nodes(model: keras.Model, recording: Recording) -> dict[Call, Node]:
    nodes = {call: _node(model, call, recording) for call in recording.calls if _computes(call)}
    Wiring(recording, nodes).connect()
    names: Counter[str] = Counter()
    for node in nodes.values():
        earlier = names[node.path]
        names[node.path] += 1
        node.record = dataclasses.replace(
            node.record,
            name=f"{node.path}:{earlier}" if earlier else node.path,
            inputs=tuple(source.record.name for source in node.sources),
        )
    return nodes


def _node(model: keras.Model, call: Call, recording: Recording) -> Node:
    outputs = [port.value for port in call.outputs if port.value is not None]
    gradients = [p.gradient.norm / recording.loss_scale for p in call.outputs if p.gradient]
    weights = _own_weights(call)
    norms = [recording.norms[key] for key in weights if key in recording.norms]
    first = outputs[0] if outputs else None
    memory, input_gradient = _through_time(call, recording.loss_scale)
    record = LayerRecord(
        name=call.path or model.name,
        type=type(call.operation).__name__,
        activation=activation_of(call.operation),
        output_shape=first.shape if first else (),
        output_rms=first.rms if first else None,
        gradient_norm=math.hypot(*gradients) if gradients else None,
        weight_gradient_norm=math.hypot(*norms) if norms else None,
        memory=memory,
    )
    node = Node(record, record.name, call.operation, weights, output=first)
    node.is_training = call.is_training
    if len(recording.optimizers) > 1 and "/" in call.path:
        node.network = call.path.partition("/")[0]
    if call.inputs:
        node.input = call.inputs[0].last_value()
        node.by_time_step = call.inputs[0].gradient and call.inputs[0].gradient.by_time_step
    if first:
        node.units, node.size = first.units, math.prod(first.shape)
        node.set_activation(record.activation, first)
    feeds_loss = _leaves_model(call, recording) and (bool(norms) or not weights)
    node.bypassed = not gradients and any(port.bypassed for port in call.outputs) and feeds_loss
    if input_gradient is not None and node.gradient:
        node.time_gain = input_gradient / node.gradient
    return node


def _leaves_model(call: Call, recording: Recording) -> bool:
    """Whether no layer takes this call's output."""
    if not any(port.bypassed for port in call.outputs):
        return False
    carriers = set(call.outputs)
    for port in recording.ports:
        if port.source in carriers:
            if not port.is_output:
                return False
            carriers.add(port)
    return True


def _through_time(call: Call, loss_scale: float) -> tuple[float | None, float | None]:
    """A recurrent layer's memory, and the gradient at its input, scaled to inputs of size 1."""
    port = call.inputs[0] if call.inputs else None
    if port is None or port.gradient is None or port.gradient.by_time_step is None:
        return None, None
    steps = port.gradient.by_time_step
    steps = steps[steps > 0]  # Padding has no gradient.
    if steps.size == 0 or not np.isfinite(steps).all():
        return None, None
    gradient = port.gradient.norm / loss_scale * min(port.value.rms, 1.0)
    return float(steps.min() / steps.max()), gradient
