"""Records one dry run of the train step: each layer's call, and the tensors between the calls.

A tap is an identity operation that reports a tensor, and later the gradient that comes back through
it. A `Recorder` puts one on each layer's outputs, and hands what they report to a `Probe`.
"""

from __future__ import annotations

import contextlib
import copy
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_gradcb._analysis.data import widened
from keras_gradcb._analysis.dry_run import DryRun
from keras_gradcb._analysis.losses import LossCall
from keras_gradcb._analysis.terms.marks import intercept_marks
from keras_gradcb._backend import backend_module
from keras_gradcb._backend.protocol import Compiled
from keras_gradcb._backend.taps import TapListener
from keras_gradcb._keras import internals
from keras_gradcb._keras.patches import intercept, overriders
from keras_gradcb._step import Batch


def is_opaque(operation: keras.Operation) -> bool:
    """Whether the layers inside this one are not recorded, as they run once per time step."""
    return isinstance(operation, (keras.layers.RNN, keras.layers.TimeDistributed))


@dataclass(eq=False)
class Call:
    """One call of a layer, or of a bare operation in a functional model."""

    operation: keras.Operation
    path: str  # The names of the enclosing calls and its own. Empty for the model itself.
    parent: Call | None
    is_training: bool = False  # Whether it was given `training=True`.
    inputs: list[Port] = field(default_factory=list)
    outputs: list[Port] = field(default_factory=list)
    children: list[Call] = field(default_factory=list)

    def own_weights(self, kind: str = "trainable_weights") -> list[keras.Variable]:
        """The layer's weights, less those of the layers that it called."""
        inner = {id(w) for child in self.children for w in getattr(child.operation, kind, ())}
        return [w for w in getattr(self.operation, kind, ()) if id(w) not in inner]


@dataclass(eq=False)
class Port:
    """A tensor as it enters or leaves a call, with what the probe read from it."""

    call: Call
    is_output: bool
    source: Port | None  # Where the same tensor was last seen; `None` after unseen operations.
    name: str = ""  # For an output, the call's path, with `:1`, `:2` and so on for later ones.
    value: Any = None  # What `read_value` returned, or `None` if the tensor was not tapped.
    gradient: Any = None  # What `read_gradient` returned, or `None` if no gradient came back.
    is_boolean: bool = False
    bypassed: bool = False  # Whether the loss may go around this output, to its logits.
    is_reached: bool = False  # Whether a gradient has come back.
    looped: bool = False  # Whether it is in a compiled loop, whose rounds cannot be told apart.

    @property
    def maker(self) -> Call | None:
        """The call that has this tensor in its own code, or `None` for the step itself."""
        return self.call if self.is_output else self.call.parent

    def last_value(self) -> Any:
        """What was read from this tensor, here or where it came from."""
        port = self
        while port.value is None and port.source is not None:
            port = port.source
        return port.value


class Probe:
    """Chooses what a recording taps, and what it keeps. Subclasses override what they need.

    Tensors are reduced as they pass, so that a step's activations need not fit in host memory.

    Attributes:
        keeps_logits: Whether TensorFlow's cross-entropy may use the logits behind a final softmax
            or sigmoid, as it does in `fit`.
        reads_losses: Whether the calls of Keras losses and of `add_loss` are recorded too.
        compiles: Whether the step may be compiled where that pays. The `read_` methods are then
            called only after the whole step was traced.
    """

    keeps_logits = True
    reads_losses = False
    compiles = False

    def taps_input(self, port: Port) -> bool:
        """Whether to tap this input of a layer. Outputs are always tapped."""
        return False

    def prepare(self, port: Port, tensor: Any) -> Any:
        """Returns the tensor that is tapped, and that the step goes on with."""
        return tensor

    def prepare_loss(self, loss: Any) -> Any:
        """Returns the result of a Keras loss that the step goes on with."""
        return loss

    def read_value(self, port: Port, value: np.ndarray) -> Any:
        """Returns what to keep as `port.value`. The array may share memory with the tensor."""

    def read_gradient(self, port: Port, gradient: np.ndarray) -> Any:
        """Returns what to keep as `port.gradient`. The gradient still has the loss scale in it."""

    def watch(self) -> contextlib.AbstractContextManager[Any]:
        """Returns a context that encloses each run of the step."""
        return contextlib.nullcontext()


@dataclass
class Recording:
    """One step. Calls are in the order in which they ended, ports in that of the data flow."""

    calls: list[Call] = field(default_factory=list)
    ports: list[Port] = field(default_factory=list)
    losses: list[LossCall] = field(default_factory=list)
    loss_inputs: dict[LossCall, Port] = field(default_factory=dict)  # The output that each took.
    added_losses: list[tuple[Call, LossCall]] = field(default_factory=list)
    has_marks: bool = False  # Whether `loss_term` was called.
    loss: float | None = None
    loss_is_finite: bool = True
    loss_scale: float = 1.0  # The factor in every gradient that the probe read.
    norms: dict[int, float] = field(default_factory=dict)  # By `id`, for weights with a gradient.
    logged: tuple[str, ...] = ()  # The keys of the step's logs.
    optimizers: tuple[keras.Optimizer, ...] = ()  # Those that the step calls.

    @property
    def finite(self) -> bool:
        """Whether the loss and all the weights' gradients are finite."""
        return self.loss_is_finite and bool(np.isfinite(list(self.norms.values())).all())

    @property
    def _all_losses(self) -> list[LossCall]:
        return [*self.losses, *(loss for _, loss in self.added_losses)]

    def clear(self) -> None:
        """Forgets what was read, so that a compiled step can fill this in again."""
        for port in self.ports:
            port.value, port.gradient, port.is_reached, port.looped = None, None, False, False
        for loss in self._all_losses:
            loss.clear()

    def copy(self) -> Recording:
        """One that a later run of the step does not change. It shares the layers and the arrays."""
        twins = {id(x): copy.copy(x) for x in [self, *self.calls, *self.ports, *self._all_losses]}

        def relinked(value: Any) -> Any:
            if type(value) is dict:
                return dict(map(relinked, value.items()))
            is_sequence = type(value) in (list, tuple)
            return type(value)(map(relinked, value)) if is_sequence else twins.get(id(value), value)

        for twin in twins.values():
            vars(twin).update(relinked(vars(twin)))
        return relinked(self)


def anchor_among(weights: Sequence[keras.Variable]) -> keras.Variable | None:
    """The last of the weights that `depend_on` can use."""
    for weight in reversed(weights):
        is_ordinary = keras.backend.is_float_dtype(weight.dtype) and all(weight.shape)
        if is_ordinary and not weight.overwrite_with_gradient:
            return weight
    return None


def depend_on(tensor: Any, variable: keras.Variable | None) -> Any:
    """Adds a zero that depends on `variable`, so that autodiff takes the tensor's gradient."""
    if variable is None:
        return tensor
    element = ops.cast(ops.ravel(variable)[0], tensor.dtype)
    return tensor + ops.where(False, element, ops.zeros_like(element))


def quickest_mode(model: keras.Model) -> Compiled:
    """How to run a step that runs only a few times."""
    return "briefly" if backend_module("taps").COMPILING_PAYS and model.jit_compile else False


def _listener(port: Port, probe: Probe) -> TapListener:
    @np.errstate(all="ignore")
    def on_value(value: np.ndarray) -> None:
        port.value = probe.read_value(port, widened(value))

    @np.errstate(all="ignore")
    def on_gradient(gradient: np.ndarray) -> None:
        port.gradient, port.is_reached = probe.read_gradient(port, widened(gradient)), True

    return TapListener(on_value, on_gradient, lambda: setattr(port, "looped", port.is_reached))


class Recorder:
    """Intercepts the calls of layers and losses, and writes them into a `Recording`."""

    def __init__(self, model: keras.Model, probe: Probe, training: bool = True) -> None:
        self._model, self._probe, self._taps = model, probe, backend_module("taps")
        self._compiled, self._traces = probe.compiles and quickest_mode(model), 0
        self.recording = Recording()
        self._dry_run = DryRun(model, training, self._compiled, self._around_step, self._around_run)

    @property
    def is_reusable(self) -> bool:
        """Whether it holds one trace, so that recording a like batch need not make another."""
        return bool(self._compiled) and self._traces == 1

    def record(self, batch: Batch) -> Recording:
        """Makes a dry run of the model's train step on a batch, and records it with the probe."""
        self._dry_run.scale_share = 1.0
        with self._dry_run:
            outputs = self._dry_run.run(batch)
        recording, result = self.recording.copy(), outputs.result
        recording.norms = {id(result.variables[name]): n for name, n in result.norms.items()}
        recording.loss, recording.loss_is_finite = result.loss, outputs.loss_is_finite
        recording.loss_scale = result.loss_scale or 1.0
        recording.optimizers = self._dry_run.optimizers
        recording.logged = tuple(map(str, outputs.logs)) if isinstance(outputs.logs, dict) else ()
        return recording

    def _around_run(self) -> contextlib.AbstractContextManager:
        """Clears the last run's values, also between the repeats after a loss scale's overflow."""
        self.recording.clear()
        return self._taps.session()

    @contextlib.contextmanager
    def _around_step(self, numbers: Any) -> Iterator[None]:
        """Runs whenever the step is traced, which is each time unless it is compiled."""
        self.recording, self._traces = Recording(), self._traces + 1
        self._current: Call | None = None
        self._in_opaque = self._in_loss = False
        # By a tensor's `id`. The weak reference tells whether that `id` has been reused since.
        self._seen: dict[int, tuple[weakref.ref[Any], Port]] = {}
        self._outputs_named: Counter[str] = Counter()
        # A few of Keras' own losses replace `Loss.__call__`. A user's is expected to call it.
        losses = overriders(keras.Loss, "__call__")
        handlers = {
            # Inside `Layer.__call__`, so that activity regularizers see the tapped output.
            (keras.Operation, "__call__"): self._on_call,
            (keras.Layer, "stateless_call"): self._on_stateless_call,
            (keras.Layer, "add_loss"): self._on_add_loss,
            **{p: self._on_loss for p in losses if p[0].__module__.startswith("keras.src.losses.")},
            # Rematerialization would call the layers again in the backward pass.
            (keras.Layer, "rematerialized_call"): lambda _, layer, call, /, *a, **k: call,
        }
        # Otherwise a layer's own `jax.jit` would keep these taps, and the fit would run them too.
        own_traces = self._taps.fresh_traces() if self._compiled else contextlib.nullcontext()
        with own_traces, self._probe.watch(), intercept(handlers), intercept_marks(self._on_mark):
            yield

    def _on_mark(self, name: str, value: Any) -> Any:
        self.recording.has_marks = True
        return value

    def _on_call(self, original: Callable, operation: Any, /, *args: Any, **kwargs: Any) -> Any:
        return self._record(operation, lambda a, k: original(operation, *a, **k), args, kwargs)

    def _on_stateless_call(self, original: Any, layer: Any, /, *args: Any, **kwargs: Any) -> Any:
        # The layer's variables come first, and are no inputs.
        names = ["trainable_variables", "non_trainable_variables"][len(args) :]
        variables, state = [*args[:2], *map(kwargs.pop, names)], []

        def run(args: Any, kwargs: Any) -> Any:
            outputs, *rest = original(layer, *variables, *args, **kwargs)
            state.extend(rest)
            return outputs

        return (self._record(layer, run, args[2:], kwargs), *state)

    def _record(self, operation: Any, run: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Makes one call as `run(args, kwargs)`, with taps on what goes in and comes out."""
        if self._in_opaque or internals.is_shape_inference((args, kwargs)):
            return run(args, kwargs)
        parent = self._current
        prefix = f"{parent.path}/" if parent and parent.path else ""
        path = "" if operation is self._model else prefix + operation.name
        call = Call(operation, path, parent, kwargs.get("training") is True)
        args, kwargs = self._tap_all(call, (args, kwargs), is_output=False)
        self._current = call
        self._in_opaque = is_opaque(operation)
        try:
            outputs = run(args, kwargs)
        finally:
            self._current, self._in_opaque = parent, False
        outputs = self._tap_all(call, outputs, is_output=True)
        self.recording.calls.append(call)
        if parent:
            parent.children.append(call)
        return outputs

    def _tap_all(self, call: Call, structure: Any, is_output: bool) -> Any:
        # A tensor passed twice, as in self-attention, stays one tensor.
        tensors = {id(x): x for x in keras.tree.flatten(structure) if ops.is_tensor(x)}
        tapped = {key: self._tap(call, tensor, is_output) for key, tensor in tensors.items()}
        if all(tapped[key] is tensor for key, tensor in tensors.items()):
            return structure
        return keras.tree.map_structure(lambda x: tapped.get(id(x), x), structure)

    def _last_seen(self, tensor: Any) -> Port | None:
        reference, port = self._seen.get(id(tensor), (lambda: None, None))
        return port if reference() is tensor else None

    def _tap(self, call: Call, tensor: Any, is_output: bool) -> Any:
        """Adds a port for the tensor, and returns the tensor that the step goes on with."""
        port = Port(call, is_output, self._last_seen(tensor))
        (call.outputs if is_output else call.inputs).append(port)
        self.recording.ports.append(port)
        port.is_boolean = keras.backend.standardize_dtype(tensor.dtype) == "bool"
        if not self._taps.can_tap(tensor):
            return tensor
        is_wanted = is_output or self._probe.taps_input(port)
        if is_wanted and keras.backend.is_float_dtype(tensor.dtype):
            original, listener = tensor, _listener(port, self._probe)
            tensor = self._taps.tap(self._probe.prepare(port, tensor), listener)
            internals.carry_attributes(original, tensor, logits=self._probe.keeps_logits)
            if not is_output and port.source is None:
                self._seen[id(original)] = (weakref.ref(original), port)
            port.bypassed = internals.has_logits(tensor)
        elif not is_output and port.source is not None:
            return tensor
        if is_output:
            earlier = self._outputs_named[call.path]
            self._outputs_named[call.path] += 1
            port.name = f"{call.path}:{earlier}" if earlier else call.path
        self._seen[id(tensor)] = (weakref.ref(tensor), port)
        return tensor

    def _on_add_loss(self, original: Callable, layer: keras.Layer, loss: Any) -> Any:
        # An activity regularizer adds its loss just after the layer's call has ended.
        candidates = filter(None, [self._current, *self.recording.calls[-1:]])
        call = next((call for call in candidates if call.operation is layer), None)
        if call and self._probe.reads_losses and not self._in_opaque:
            for term in keras.tree.flatten(loss):
                self.recording.added_losses.append((call, record := LossCall(call.path)))
                record.listen("values", term)
        return original(layer, loss)

    def _on_loss(self, original: Callable, loss: keras.Loss, /, *args: Any, **kwargs: Any) -> Any:
        if not self._probe.reads_losses or internals.is_shape_inference((args, kwargs)):
            return original(loss, *args, **kwargs)
        self.recording.losses.append(record := LossCall(loss.name, loss))
        is_inner, self._in_loss = self._in_loss, True
        port = self._last_seen(args[1] if len(args) > 1 else kwargs.get("y_pred"))
        if port and port.is_output and not is_inner:
            self.recording.loss_inputs[record] = port
            record.listen_to_arguments(*args, **kwargs)
        try:
            return self._probe.prepare_loss(record.run(original, *args, **kwargs))
        finally:
            self._in_loss = is_inner
