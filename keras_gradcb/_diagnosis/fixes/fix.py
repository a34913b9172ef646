"""One change to a program, and those of its lines that change layers."""

import functools
import itertools
import re
from collections.abc import Iterable, Mapping
from typing import Any, Self

import keras

from keras_gradcb._diagnosis.evidence import ModelOutput
from keras_gradcb._diagnosis.fixes import source
from keras_gradcb._diagnosis.fixes.places import Place, for_each
from keras_gradcb._diagnosis.fixes.settings import NotWritable, SettingsFix
from keras_gradcb._diagnosis.fixes.source import Code, as_arguments, as_code
from keras_gradcb._keras import copying
from keras_gradcb._utils.names import unique

# These attributes of a layer do not change its predictions, so they need not be in a saved model.
_FOR_TRAINING = "momentum", "rate", "trainable"


class Fix(SettingsFix):
    """A layer is changed in place where Keras allows it. Otherwise the model is built again."""

    @property
    def changes_layers(self) -> bool:
        return self._is_rebuilt or "_places" in vars(self)

    @functools.cached_property
    def _places(self) -> dict[int, Place]:
        return Place.of_all(self._model)

    def place(self, layer: Any) -> Place:
        if id(layer) not in self._places:
            raise NotWritable
        return self._places[id(layer)]

    def named(self, layer: str, name: str) -> str:
        """The code of a layer, with a name that the model does not have yet. Keras' own names are
        unique only among the layers that one process has made."""
        return source.with_name(layer, unique([*self._names(), name])[-1])

    def _names(self) -> list[str]:
        return [layer.name for layer in self._model.layers]

    def for_each(self, layers: Iterable[Any], *statements: str) -> Self:
        """Runs statements that speak of `layer`, and change no more than its weights."""
        places = map(self.place, dict.fromkeys(layers))
        for _, siblings in itertools.groupby(places, lambda place: place.owners[-1:]):
            self.run(*for_each(list(siblings), statements, self._places))
        return self

    def set(self, layers: Iterable[Any], **values: Any) -> Self:
        """Changes attributes of layers, which keep their weights."""
        layers = list(dict.fromkeys(layers))
        if not values.keys() <= {*_FOR_TRAINING}:
            hidden = [layer for layer in layers if not self.place(layer).is_in_config]
            self.by_hand += [as_code(layer, **values) for layer in hidden]
        statements = []
        for name, value in values.items():
            is_function = name == "activation"
            value = Code(f"keras.activations.{value or 'linear'}") if is_function else value
            statements.append(f"layer.{name} = {as_code(value)}")
        if layers and "trainable" in values:
            self.compile()
        return self.for_each(layers, *statements)

    def initialize(self, layers: Iterable[Any], initializer: str, weight: str = "kernel") -> Self:
        """Draws a weight of each layer again. A layer of the user's may name it in any way."""
        new, layers = f"keras.initializers.{initializer}()", list(layers)
        option = f"{weight.removesuffix('_kernel')}_initializer"
        known = [x for x in layers if hasattr(x, option) and getattr(x, weight, None) is not None]
        assign = f"layer.{weight}.assign(layer.{option}(layer.{weight}.shape))"
        self.for_each(known, f"layer.{option} = {new}", assign)
        others = [x for x in layers if x not in known and not source.is_from_keras(x)]
        is_kernel = "    if len(weight.shape) > 1:", f"        weight.assign({new}(weight.shape))"
        loop = "for weight in layer.trainable_weights:", *is_kernel
        return self.for_each(others if weight == "kernel" else [], *loop)

    def replace(self, new: Mapping[Any, str]) -> Self:
        """Puts other layers, given as code, in place of these. The rest keep their weights."""
        return self._replace({x: source.with_name(code, x.name) for x, code in new.items()})

    def _replace(self, new: Mapping[Any, str]) -> Self:
        places = {self.place(layer): code for layer, code in new.items()}
        self.by_hand += [code for place, code in places.items() if not place.is_in_graph]
        pairs = ", ".join(f"{place.code}: {code}" for place, code in places.items())
        is_nested = any(len(place.owners) > 1 for place in places)
        self.run(f"new_layers = {{{pairs}}}")
        return self._clone("new_layers.get(layer, layer)", is_nested)

    def configure(self, layer: Any, **changes: Any) -> Self:
        """Makes a layer again with other arguments, and with the weights that it has."""
        self.run("own_weights = model.get_weights()", f"layer = {self.place(layer).code}")
        self._replace({layer: source.with_config("layer", **changes)})
        self.by_hand = [as_code(layer, **changes)] * bool(self.by_hand)
        return self.run("model.set_weights(own_weights)")

    def with_policy(self, policy: str) -> Self:
        """Gives all layers this dtype policy. They keep their weights."""
        models = [p for p in self._places.values() if isinstance(p.layer, keras.Model)]
        if not all(copying.is_graph(p.layer) and p.is_in_graph for p in models):
            self.by_hand = [f"keras.config.set_dtype_policy({as_code(policy)})"]
        self.run("own_weights = model.get_weights()")
        self._clone(source.with_config("layer", dtype=policy), is_recursive=len(models) > 1)
        if policy == "mixed_float16" and not hasattr(self._model.optimizer, "inner_optimizer"):
            inner = as_code(self._model.optimizer, self.names)
            self.compile(optimizer=Code(f"keras.optimizers.LossScaleOptimizer({inner})"))
        layers = (place.layer for place in self._places.values())
        adapted = [layer for layer in layers if type(layer) is keras.layers.Normalization]
        self.run("model.set_weights(own_weights)")
        return self.for_each(adapted, "layer.finalize_state()")

    def _clone(self, expression: str, is_recursive: bool) -> Self:
        """Builds the model again from what the expression makes of each `layer`."""
        self._is_rebuilt = True
        if any(self._has_own_parts(value) for value in self._given.values()):
            self.run("model.compiled = False  # Or `clone_model` would compile from a config.")
        arguments = f"clone_function=lambda layer: {expression}{', recursive=True' * is_recursive}"
        return self.run(f"model = keras.models.clone_model(model, {arguments})").compile()

    def before_inputs(self, layers: Mapping[int, str], *then: str) -> Self:
        """Puts layers, given as code, behind the inputs at these places in `model.inputs`.

        `then` has lines that prepare each, which speak of it as `first_layer`.
        """
        if not self._can_rebuild(layers.values()):
            return self
        is_sequential = isinstance(self._model, keras.Sequential)
        self.run(*["new_inputs = list(model.inputs)"] * (not is_sequential))
        for index, layer in layers.items():
            name = "prepare_input" if is_sequential else f"prepare_input_{index}"
            self.run(f"first_layer = {self.named(layer, name)}", *then)
            if is_sequential:
                return self._rebuild(f"[{self._input()}, first_layer, *model.layers]")
            self.run(f"new_inputs[{index}] = first_layer(new_inputs[{index}])")
        self.run("new_outputs = keras.Function(model.inputs, model.output).call(new_inputs)")
        return self._rebuild("model.input, new_outputs")

    def after_output(self, output: ModelOutput, layer: str) -> Self:
        """Ends an output with a layer, given as code, which takes over the output's name."""
        if not self._can_rebuild([layer]):
            return self
        if isinstance(self._model, keras.Sequential):
            self.run(f"last_layer = {self.named(layer, 'scale_output')}")
            return self._rebuild(f"[{self._input()}, *model.layers, last_layer]")
        index = self._index_of(output)
        name = self._model.output_names[index]
        for old in (each for each in self._model.layers if each.name == name):
            self.run(f"{self.place(old).code}.name = {as_code(f'{name}_unscaled')}")
        name = name if name in self._names() else f"{name}_scaled"  # That of a bare operation.
        self.run(f"last_layer = {source.with_name(layer, name)}")
        if not keras.tree.is_nested(self._model.output):
            return self._rebuild("model.input, last_layer(model.output)")
        self.run("new_outputs = list(model.outputs)")
        self.run(f"new_outputs[{index}] = last_layer(new_outputs[{index}])")
        return self._rebuild("model.input, keras.tree.pack_sequence_as(model.output, new_outputs)")

    def _input(self) -> str:
        shape, dtype = self._model.inputs[0].shape, self._model.inputs[0].dtype
        arguments = {"batch_shape": shape} if shape[0] else {"shape": shape[1:]}
        name = self._model.inputs[0].name
        if not re.fullmatch(r"(keras_tensor|input_layer)(_\d+)?", name):
            arguments["name"] = name
        arguments |= {} if dtype == "float32" else {"dtype": dtype}
        return f"keras.Input({as_arguments(arguments)})"

    def _can_rebuild(self, layers: Iterable[str]) -> bool:
        can_rebuild = copying.is_graph(self._model) and self.place(self._model).is_in_config
        self.by_hand += [] if can_rebuild else layers
        return can_rebuild

    def _rebuild(self, arguments: str) -> Self:
        self._is_rebuilt = True
        kind = "keras.Sequential" if isinstance(self._model, keras.Sequential) else "keras.Model"
        kind = kind if source.is_from_keras(self._model) else "type(model)"
        name = ", name=model.name" * source.has_given_name(self._model)
        return self.run(f"model = {kind}({arguments}{name})").compile()
