"""Finds the terms of a loss as the step runs, and puts a gate on each.

A gate leaves its term's value alone, and multiplies the gradient that comes back through it.
"""

import collections
import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops

from keras_gradcb._analysis.terms.marks import intercept_marks
from keras_gradcb._backend import backend_module
from keras_gradcb._backend.taps import TapListener
from keras_gradcb._keras import internals, patches, private
from keras_gradcb._step import Tensor

REGULARIZATION, OTHER = "regularization", "other"


class Term(NamedTuple):
    """Identifies a term of the loss."""

    kind: str  # "output", "added" (by `add_loss`), "marked", `REGULARIZATION` or `OTHER`.
    name: str
    path: tuple = ()  # For an output, its place in what the model returns.


@dataclasses.dataclass(eq=False)
class Part:
    """What is known of one term. It holds only plain values, so that it can outlive the model.

    Attributes:
        value: The term's value, before its weight.
        weight: An output's entry in `loss_weights`. That of any other term is not known.
        layer: The path of the layer that makes an output.
        inside: For a mark in a compiled loss function, that loss's output.
        has_gradient: Whether it gives any variable a gradient.
        norm: The norm of its gradient on the variables that are compared.
    """

    term: Term
    value: float = math.nan
    weight: float = 1.0
    layer: str | None = None
    inside: Term | None = None
    has_gradient: bool = False
    norm: float = 0.0


class GateFactors(NamedTuple):
    """The gates' factors in one run. They are an input, so that all runs share a compilation."""

    marked: float  # On the terms that `loss_term` marks.
    unmarked: float  # On all others.
    chosen: int = -1  # The index of a term that has `factor` instead.
    factor: float = 0.0
    keeps_values: float = 1.0  # At 0 the terms' values are removed from the loss as well.


class Gates:
    """Intercepts the calls by which terms enter the loss.

    Attributes:
        parts: The terms, in the order of their first gates.
        values: Each term's values in the latest run, by the gate that saw them.
        outputs: The loss and the weight of each output, by its path.
        structure: What the model returns, with 0 in place of each tensor.
    """

    def __init__(self, model: keras.Model) -> None:
        self.parts: dict[Term, Part] = {}
        self.values: dict[Term, dict[Any, float]] = collections.defaultdict(dict)
        self.outputs: dict[tuple, tuple[keras.Loss, float]] = {}
        self.structure: Any = None
        self._model, self._taps = model, backend_module("taps")
        self._same_draws = self._taps.repeating_draws()

    @contextlib.contextmanager
    def around_step(self, numbers: Tensor) -> Iterator[None]:
        """Encloses one run of the step. `numbers` is a tensor of the `GateFactors`."""
        self._factors = GateFactors(*(numbers[i] for i in range(len(GateFactors._fields))))
        self._paths = _layer_paths(self._model)
        # The innermost layer that returned a tensor, by its `id`. Holding it keeps that unique.
        self._makers: dict[int, tuple[Tensor, str]] = {}
        self._last_called: Any = None
        self._pending: Iterator[Any] | None = None  # The outputs that the compiled loss has left.
        self._output: Term | None = None  # The output whose loss is running.
        handlers: dict[patches.Patch, Callable] = {
            (keras.Operation, "__call__"): self._on_call,
            (keras.Layer, "add_loss"): self._on_add_loss,
            (keras.Layer, "_get_regularization_losses"): self._on_regularizers,
            **dict.fromkeys(patches.overriders(keras.Loss, "__call__"), self._on_loss),
        }
        marks = intercept_marks(self._on_mark)
        with patches.intercept(handlers), marks, self._taps.fresh_traces(), self._same_draws():
            yield

    def _on_call(self, original: Callable, operation: Any, /, *args: Any, **kwargs: Any) -> Any:
        outputs = original(operation, *args, **kwargs)
        self._last_called = operation
        if path := self._paths.get(id(operation)):
            for tensor in keras.tree.flatten(outputs):
                self._makers.setdefault(id(tensor), (tensor, path))
        return outputs

    def _on_add_loss(self, original: Callable, layer: keras.Layer, loss: Any) -> Any:
        part = Part(Term("added", self._paths.get(id(layer)) or layer.name))
        # An activity regularizer adds its loss just after the layer's call has ended.
        if layer.activity_regularizer is not None and layer is self._last_called:
            part = Part(Term(REGULARIZATION, REGULARIZATION))
        return original(layer, keras.tree.map_structure(lambda x: self._gate(part, x), loss))

    def _on_regularizers(self, original: Callable, layer: keras.Layer) -> list[Tensor]:
        part = Part(Term(REGULARIZATION, REGULARIZATION))
        weights = (weight for weight in layer.trainable_weights if weight.regularizer is not None)
        # Each read of `losses` comes here, and a weight's penalty must count once.
        return [self._gate(part, x, id(w)) for x, w in zip(original(layer), weights, strict=True)]

    def _on_loss(self, original: Callable, loss: keras.Loss, /, *args: Any, **kwargs: Any) -> Any:
        """The model's compiled loss comes here first, and then calls each output's loss in turn."""
        y_pred = args[1] if len(args) > 1 else kwargs.get("y_pred")
        if loss is private(self._model, "_compile_loss"):
            self.structure = keras.tree.map_structure(lambda _: 0, y_pred)
            self._pending = _entries(loss)
            try:
                return original(loss, *args, **kwargs)
            finally:
                self._pending = None
        if self._pending is None or self._output is not None:
            return original(loss, *args, **kwargs)
        path, _, weight, name = next(self._pending)
        layer = self._makers.get(id(y_pred), (None, None))[1]
        # Keras calls an output that has no name after its loss, which would say little here.
        if not (getattr(self._model, "output_names", None) or path and isinstance(path[-1], str)):
            name = layer or "_".join(["output", *map(str, path)])
        part = Part(Term("output", name, tuple(path)), weight=_as_number(weight), layer=layer)
        self.outputs[part.term.path], self._output = (loss, part.weight), part.term
        try:
            return self._gate(part, original(loss, *args, **kwargs))
        finally:
            self._output = None

    def _on_mark(self, name: str, value: Any) -> Any:
        term = Term("marked", name)
        part = self.parts.get(term) or Part(term)
        part.inside = self._output or part.inside
        return self._gate(part, value.value if isinstance(value, keras.Variable) else value)

    def _gate(self, part: Part, value: Any, key: Any = None) -> Any:
        """Notes a value of the term, and returns it gated. Values with one `key` count once."""
        if internals.is_shape_inference(value):
            return value
        term = part.term
        self.parts[term] = part
        # A mark in a loss function has a value for each row. Keras sums what is added.
        reduce = np.mean if term.kind == "marked" else np.sum

        def note(array: Any) -> None:
            self.values[term][key or object()] = float(reduce(np.asarray(array, "float64")))

        if isinstance(value, int | float | np.number | np.ndarray):
            note(value)
            return value
        if not ops.is_tensor(value):
            raise TypeError(f"The loss term '{term.name}' must be a tensor. Received: {value!r}")
        if self._taps.can_tap(value):
            self._taps.tap(ops.stop_gradient(ops.cast(value, "float32")), TapListener(note))
        dtype, factors = keras.backend.standardize_dtype(value.dtype), self._factors
        if not keras.backend.is_float_dtype(dtype):
            return value
        factor = factors.marked if term.kind == "marked" else factors.unmarked
        factor = ops.where(factors.chosen == list(self.parts).index(term), factors.factor, factor)
        wide = ops.cast(value, "float64" if dtype == "float64" else "float32")
        factor, kept = (ops.cast(number, wide.dtype) for number in (factor, factors.keeps_values))
        # `wide - constant` is 0, and has all of the gradient.
        constant = ops.stop_gradient(wide)
        return ops.cast(kept * constant + factor * (wide - constant), dtype)


def _entries(compiled_loss: keras.Loss) -> Iterator[Any]:
    """Each output's path, loss, weight and name. Lazy, as the call may yet build them."""
    yield from private(compiled_loss, "_flat_losses")


def _as_number(weight: Any) -> float:
    """An entry of `loss_weights`. It is NaN for a variable, which a traced step cannot read."""
    if weight is None:
        return 1.0
    return float(weight) if isinstance(weight, int | float | np.number) else math.nan


def _layer_paths(model: keras.Model) -> dict[int, str]:
    """Paths by each layer's `id`. A layer in several containers belongs to the outermost."""
    paths, pending = {id(model): ""}, [model]
    for container in pending:
        for layer in internals.layers(container, include_self=False, recursive=False):
            if id(layer) not in paths:
                paths[id(layer)] = f"{paths[id(container)]}/{layer.name}".removeprefix("/")
                pending.append(layer)
    return paths
