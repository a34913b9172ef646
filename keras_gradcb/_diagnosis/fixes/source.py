"""Writes values and Keras objects as Python code."""

import ast
import inspect
import json
import numbers
import operator
import re
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np

from keras_gradcb._keras import optimizers

_MODULES = "layers losses metrics optimizers optimizers.schedules initializers regularizers"
_MODULES += " constraints activations"
_USUAL = {"activation": ["linear"], "dtype": ["float32"]}
_MOST_NUMBERS = 100  # Of an array that is written out.


class Code(str):
    """Text that is code already, and so gets no quotes."""


def as_code(value: Any, names: dict[str, Any] | None = None, **changes: Any) -> Code:
    """An object is written as the call that makes it, with `changes` to its arguments.

    Classes and functions of the user's own go by their names, and are added to `names`.
    """
    if isinstance(value, Code):
        return value
    if isinstance(value, str):
        return Code(json.dumps(value) if value.isascii() else repr(value))
    if value is None or isinstance(value, bool | numbers.Integral):
        return Code(value)
    if isinstance(value, numbers.Real):
        return Code(repr(float(f"{value:.7g}")))
    if isinstance(value, dict):
        pairs = (f"{as_code(key)}: {as_code(item, names)}" for key, item in value.items())
        return Code(f"{{{', '.join(pairs)}}}")
    if isinstance(value, list | tuple):
        items = ", ".join(as_code(item, names) for item in value)
        return Code(
            f"[{items}]" if isinstance(value, list) else f"({items}{',' * (len(value) == 1)})"
        )
    if isinstance(value, np.ndarray) and value.size <= _MOST_NUMBERS:
        return as_code(value.tolist())
    if inspect.isclass(value) or not _has_config(value):
        return _name_of(value, names)
    arguments = {**dict(_arguments(value)), **changes}
    arguments = dict(sorted(arguments.items(), key=lambda pair: pair[0] == "name"))
    return Code(f"{_name_of(type(value), names)}({as_arguments(arguments, names)})")


def as_arguments(arguments: dict[str, Any], names: dict[str, Any] | None = None) -> str:
    return ", ".join(f"{name}={as_code(value, names)}" for name, value in arguments.items())


def with_name(layer: str, name: str) -> str:
    """Adds a name to the code of a layer, unless that has one."""
    call: Any = ast.parse(layer, mode="eval").body
    if any(keyword.arg == "name" for keyword in call.keywords):
        return layer
    return f"{layer[:-1]}{'' if layer.endswith('()') else ', '}name={as_code(name)})"


def with_config(layer: str, **changes: Any) -> str:
    """The code of a new layer, from that of a present one."""
    return f"{layer}.from_config({layer}.get_config() | {as_code(changes)})"


def stand_ins(names: dict[str, Any]) -> Iterator[str]:
    """A comment on each name that the user's script does not have."""
    for name, value in names.items():
        if getattr(value, "__qualname__", "") != name:
            what = getattr(value, "__qualname__", None) or f"{type(value).__name__} object"
            yield f"# `{name}` stands for your own {what!r}."


def is_from_keras(value: Any) -> bool:
    return (value if inspect.isroutine(value) else type(value)).__module__.startswith("keras.")


def _has_config(value: Any) -> bool:
    """Whether its config has all that its constructor takes. An inherited one may not."""
    try:
        config = _config(value)
    except (AttributeError, NotImplementedError):
        return False
    parameters = inspect.signature(type(value).__init__).parameters.values()
    named = {each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD}
    return is_from_keras(value) or named <= {"self", *config}


def _config(value: Any) -> dict[str, Any]:
    return optimizers.settings(value) if isinstance(value, keras.Optimizer) else value.get_config()


def _name_of(value: Any, names: dict[str, Any] | None) -> Code:
    name = getattr(value, "__name__", None) or f"my_{type(value).__name__.lower()}"
    for module in _MODULES.split():
        public = getattr(operator.attrgetter(module)(keras), name, None)
        # On PyTorch, an optimizer is of a subclass with the same name.
        is_it = public is not None and (public is value or public in getattr(value, "__mro__", ()))
        if is_it and getattr(value, "__module__", "").startswith("keras."):
            return Code(f"keras.{module}.{name}")
    name = re.sub(r"\W|^\d", "_", name.replace("<lambda>", "my_function"))
    while names is not None and names.setdefault(name, value) is not value:
        name += "_"
    return Code(name)


def _arguments(value: Any) -> Iterator[tuple[str, Any]]:
    """Those of its constructor that are not at their defaults."""
    parameters: dict[str, inspect.Parameter] = {}
    for owner in (each for each in type(value).__mro__ if "__init__" in vars(each)):
        own = inspect.signature(vars(owner)["__init__"]).parameters
        parameters = {**own, **parameters}
        if not any(each.kind is each.VAR_KEYWORD for each in own.values()):
            break  # It hands nothing on to its base.
    for name, stored in _config(value).items():
        if name not in parameters:
            continue
        default, given = parameters[name].default, getattr(value, name, stored)
        if isinstance(stored, dict) and "class_name" in stored:  # A serialized object.
            stored = given.name if isinstance(given, keras.DTypePolicy) else given
            is_named = type(given).__name__.lower() == str(default).replace("_", "")
            if is_named and not any(_arguments(given)):
                continue
        elif name.endswith("activation") and callable(given) and not is_from_keras(given):
            stored = given
        usual = [default, *_USUAL.get(name, ())]
        # A metric's name is the key of its logs, so even one that Keras gave must stay.
        if name == "name" and isinstance(value, keras.Metric):
            usual = []
        elif name == "name" and not has_given_name(value):
            continue
        if name == "learning_rate" or isinstance(stored, np.ndarray) or stored not in usual:
            yield name, stored


def has_given_name(value: Any) -> bool:
    """Keras' own names depend on how many layers were made before, so code cannot rely on them."""
    plain = re.sub(r"_\d+$", "", value.name).replace("_", "").lower()
    return plain not in (type(value).__name__.lower(), "functional")
