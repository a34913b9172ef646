"""The lines of a fix, and those of them that change `compile` and `fit`."""

from collections.abc import Mapping
from typing import Any, Self

import keras

from keras_gradcb._diagnosis.evidence import Evidence, ModelOutput
from keras_gradcb._diagnosis.evidence.updates import rate_variable
from keras_gradcb._diagnosis.fixes import source
from keras_gradcb._diagnosis.fixes.source import Code, as_arguments, as_code
from keras_gradcb._keras import copying, optimizers

_LINE_LENGTH = 88


class NotWritable(Exception):
    """The fix needs a part of the program that no code can name, such as a hidden layer."""


class SettingsFix:
    """Lines that go between `compile` and `fit`. A trial run executes these very lines.

    They speak of `keras`, `np`, `model`, and the arguments of `fit` by their names. Each method
    adds to them, and returns the fix.

    Attributes:
        summary: What it does, as a sentence without its full stop.
        names: The user's own functions and classes that the lines speak of.
        by_hand: Layers that the user must write into their own class. If there are any, the fix
            cannot be made.
        affects_training: If not, no trial run is needed to judge it.
        saves_time: Whether a longer fit may do as well without it.
    """

    def __init__(
        self,
        evidence: Evidence,
        summary: str,
        affects_training: bool = True,
        saves_time: bool = False,
    ) -> None:
        self.summary, self.affects_training, self.saves_time = summary, affects_training, saves_time
        self.names: dict[str, Any] = {}
        self.by_hand: list[str] = []
        self._evidence, self._model = evidence, evidence.model
        self._given = copying.compile_arguments(self._model) | {"optimizer": self._model.optimizer}
        self._lines: list[str] = []
        self._compiled: dict[str, Any] | None = None  # The changes to `compile`, if it is called.
        self._is_rebuilt = False
        # In a fit, a callback may have left the optimizer at another rate than the script gives it.
        rates = evidence.logs.get("learning_rate") if rate_variable(self._model) is not None else []
        self._first_rate = {"learning_rate": rates[0]} if rates else {}

    @property
    def code(self) -> str:
        if self._compiled is None:
            return "\n".join([*source.stand_ins(self.names), *self._lines])
        usual = {"run_eagerly": False, "steps_per_execution": 1}
        usual["jit_compile"] = copying.usual_jit_compile(self._model)
        given = {k: v for k, v in self._given.items() if v is not None and v != usual.get(k)}
        kept = []
        needs_first_rate = self._first_rate and "optimizer" not in self._compiled
        if needs_first_rate and optimizers.is_plain(given["optimizer"]):
            self.optimizer()
        for name in ["optimizer", "loss"]:
            if name in given and name not in self._compiled and self._has_own_parts(given[name]):
                given[name] = Code(f"own_{name}" if self._is_rebuilt else f"model.{name}")
                kept += [f"own_{name} = model.{name}"] * self._is_rebuilt
        parts = [as_arguments({k: v}, self.names) for k, v in (given | self._compiled).items()]
        call = "model.compile("
        if not type(self._model).compile.__module__.startswith(("keras.", "keras_hub.")):
            call, parts = "keras.Model.compile(", ["model", *parts]  # The user's takes others.
        line = f"{call}{', '.join(parts)})"
        if len(line) > _LINE_LENGTH:
            line = "\n".join([call, *(f"    {part}," for part in parts), ")"])
        return "\n".join([*source.stand_ins(self.names), *kept, *self._lines, line])

    @property
    def compiles(self) -> bool:
        return self._compiled is not None

    def _has_own_parts(self, value: Any) -> bool:
        if isinstance(value, keras.Optimizer) and not optimizers.is_plain(value):
            return True
        as_code(value, names := dict[str, Any]())
        return bool(names)

    def compile(self, **changes: Any) -> Self:
        self._compiled = {**(self._compiled or {}), **changes}
        return self

    def compile_output(self, output: ModelOutput, **changes: Any) -> Self:
        """Changes the loss, its weight or the metrics of one output."""
        keys = self._output_keys()
        for name, value in changes.items():
            values = self.by_output(name)
            values[self._index_of(output)] = value
            if isinstance(self._given["loss" if name == "loss_weights" else name], Mapping):
                value = {k: v for k, v in zip(keys, values, strict=True) if v is not None}
            elif len(keys) > 1:
                value = [[] if v is None and name.endswith("metrics") else v for v in values]
            self.compile(**{name: value})
        return self

    def of_output(self, output: ModelOutput, name: str) -> Any:
        return self.by_output(name)[self._index_of(output)]

    def by_output(self, name: str) -> list[Any]:
        """An argument of `compile` for each output, with the changes so far."""
        given, keys = (self._given | (self._compiled or {}))[name], self._output_keys()
        if isinstance(given, Mapping):
            values = [given.get(key) for key in keys]
        elif isinstance(given, list | tuple) and (not name.endswith("metrics") or len(keys) > 1):
            values = list(given)
        else:
            values = [given] * len(keys)
        if len(values) != len(keys):
            raise NotWritable
        if name == "loss_weights":
            losses = self.by_output("loss")
            return [
                1.0 if v is None and loss else v for v, loss in zip(values, losses, strict=True)
            ]
        return values

    def _output_keys(self) -> list[str]:
        if not copying.is_graph(self._model):
            loss = self._given["loss"]
            paths = [output.node.path for output in self._evidence.outputs]
            return sorted(loss) if isinstance(loss, Mapping) else paths
        if isinstance(self._model, keras.Sequential):
            return [self._model.layers[-1].name]
        is_dict = isinstance(self._model.output, Mapping)
        return sorted(self._model.output) if is_dict else list(self._model.output_names)

    def _index_of(self, output: ModelOutput) -> int:
        """Its place among the model's outputs, some of which may have no loss."""
        names, name = getattr(self._model, "output_names", []), output.node.path.partition("/")[0]
        if names.count(name) == 1:
            return names.index(name)
        # Keras calls the losses in the order in which they were given.
        keys, loss = self._output_keys(), self._given["loss"]
        order = map(keys.index, loss) if isinstance(loss, Mapping) else range(len(keys))
        indices = [index for index in order if self.by_output("loss")[index] is not None]
        if len(indices) != len(self._evidence.outputs):
            raise NotWritable
        return indices[[each.call for each in self._evidence.outputs].index(output.call)]

    def optimizer(self, **changes: Any) -> Self:
        outer = self._model.optimizer
        inner = getattr(outer, "inner_optimizer", outer)
        if not optimizers.is_plain(inner):
            raise NotWritable
        code = as_code(inner, self.names, **self._first_rate | changes)
        code = code if inner is outer else as_code(outer, inner_optimizer=code)
        return self.compile(optimizer=code)

    def fit(self, name: str, value: Any) -> Self:
        """Changes an argument of `fit`."""
        return self.run(f"# Give `fit` the argument {name}={name}.", f"{name} = {as_code(value)}")

    def callbacks(self, without: type, *added: str) -> Self:
        """Takes the callbacks of one class out of the fit, and adds others."""
        present = self._evidence.fit.callbacks if self._evidence.fit else []
        others = [callback for callback in present if not isinstance(callback, without)]
        kept = ["*callbacks"] * bool(others)
        if others and others != present:
            kind = f"keras.callbacks.{without.__name__}"
            kept = [f"*(each for each in callbacks if not isinstance(each, {kind}))"]
        return self.fit("callbacks", Code(f"[{', '.join([*kept, *added])}]"))

    def shuffle_rows(self) -> Self:
        """Puts the arrays in one random `row_order`."""
        assert self._evidence.fit and self._evidence.fit.training.table
        data = vars(self._evidence.fit.training)
        arrays = {
            name: data[name] for name in ("x", "y", "sample_weight") if data[name] is not None
        }
        rows = "len(y)" if "y" in arrays and not keras.tree.is_nested(arrays["y"]) else None
        rows = rows or "len(keras.tree.flatten(x)[0])"
        self.run(f"row_order = np.random.default_rng(0).permutation({rows})")
        for name, array in arrays.items():
            picked = f"np.asarray({name})[row_order]"
            if hasattr(array, "iloc") or hasattr(array, "tocsr"):
                picked = f"{name}.{'iloc' if hasattr(array, 'iloc') else 'tocsr()'}[row_order]"
            elif keras.tree.is_nested(array):
                picked = f"keras.tree.map_structure(lambda a: np.asarray(a)[row_order], {name})"
            self.run(f"{name} = {picked}")
        return self

    def run(self, *lines: str) -> Self:
        self._lines += lines
        return self
