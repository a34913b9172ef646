"""Writes the `compile` call that gives a model's outputs new weights."""

from collections.abc import Mapping
from typing import Any

import keras

from keras_gradcb._analysis.terms.gates import Gates
from keras_gradcb._keras import private


class _Code(str):
    """Text that is printed without quotes, also inside a list or dict."""

    __repr__ = str.__str__


class CompileLine:
    """Keeps only text and numbers, so that it can outlive the model. Outputs go by their paths."""

    def __init__(self, model: keras.Model, gates: Gates) -> None:
        given = {id(leaf): path for path, leaf in keras.tree.flatten_with_path(model.loss)}
        self._losses = {path: _source(loss, given) for path, (loss, _) in gates.outputs.items()}
        self._weights = {path: weight for path, (_, weight) in gates.outputs.items()}
        self._structure = gates.structure
        # Compiling again would drop the metrics. Only those that were given by name can be written.
        metrics = private(model, "_compile_metrics")
        self._metrics = "".join(
            f", {name}={value!r}"
            for name in ("metrics", "weighted_metrics")
            if (value := metrics and private(metrics, f"_user_{name}"))
            and all(isinstance(leaf, str | None) for leaf in keras.tree.flatten(value))
        )
        # Names are safe only if each output has a loss, and a name of its own.
        names = list(getattr(model, "output_names", None) or [])  # Keras' list holds the model.
        paths = [(index,) for index in range(len(names))]
        has_unique_names = len(set(names)) == len(gates.structure or ()) == len(names)
        self._names = names if has_unique_names and list(gates.outputs) == paths else []

    def with_weights(self, weights: Mapping[tuple, float]) -> str:
        """The call as code. An output that is not in `weights` keeps its weight."""
        losses, packed = self._packed(self._losses), self._packed({**self._weights, **weights})
        arguments = f"loss={losses!r}, loss_weights={packed!r}{self._metrics}"
        return f"model.compile(model.optimizer, {arguments})"

    def _packed(self, values: Mapping[tuple, Any]) -> Any:
        """One value for each output, by name or else in the structure that the model returns."""
        if self._names:
            return {name: values[(index,)] for index, name in enumerate(self._names)}

        def pack(part: Any, path: tuple) -> Any:
            if path in values or not keras.tree.is_nested(part):
                return values.get(path)
            if isinstance(part, Mapping):
                packed = {key: pack(item, (*path, key)) for key, item in part.items()}
                return {key: item for key, item in packed.items() if item is not None}
            return [pack(item, (*path, index)) for index, item in enumerate(part)]

        return pack(self._structure, ())


def _source(loss: keras.Loss, given: Mapping[int, tuple]) -> str:
    """Code for a loss: its name if it was given by name, and else its place in `model.loss`."""
    path = given.get(id(loss), given.get(id(getattr(loss, "fn", loss))))
    if path is None:
        return loss.name
    return _Code("model.loss" + "".join(f"[{key!r}]" for key in path))
