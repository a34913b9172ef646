"""Gives a model the weights of a freshly initialized clone, for a while."""

import contextlib
import random
from collections.abc import Iterator

import keras

from keras_gradcb._analysis.generators import preserving_generators
from keras_gradcb._analysis.saved_state import Values, assign, restoring
from keras_gradcb._backend import backend
from keras_gradcb._keras import internals

# Config keys that end like this do not affect a weight's first value. They often hold functions
# that cannot be deserialized, so a clone is made without them.
_LEFT_OUT = ("activation", "_regularizer", "_constraint")


class CannotClone(Exception):
    """Its text is a sentence for the user."""


def fresh_values(model: keras.Model) -> Values:
    """New first values for the layers that train, the same at every call.

    Layers are cloned one by one. So a frozen base and adapted statistics stay as they are, and a
    subclassed model needs no config.
    """
    values: Values = []
    with preserving_generators(reseeds=True), internals.preserving_names():
        # An initializer without a seed takes one from here. The user's own is often 0 or 42.
        random.seed(7919)
        for layer in internals.layers(model):
            variables = internals.declared_variables(layer)
            if any(variable.trainable for variable in variables):
                values += _cloned(layer, variables)
    return values


def _cloned(layer: keras.Layer, variables: list[keras.Variable]) -> Values:
    try:
        config = layer.get_config()
        unused = [k for k in config if k.endswith(_LEFT_OUT) and isinstance(config[k], dict | str)]
        clone = type(layer).from_config({k: v for k, v in config.items() if k not in unused})
        clone.build_from_config(layer.get_build_config())
        twins = internals.declared_variables(clone)
        if [v.shape for v in twins] != [v.shape for v in variables]:
            raise ValueError("its clone has other weights")
    except Exception as error:  # A user's layer may fail in any way.
        raise CannotClone(
            f"The model cannot be cloned, as '{layer.name}' cannot be rebuilt from its config "
            f"({type(error).__name__})."
        ) from error
    return [(v, backend().copy(twin)) for v, twin in zip(variables, twins, strict=True)]


@contextlib.contextmanager
def holding(values: Values) -> Iterator[None]:
    """Gives the variables these values, and afterwards their own again."""
    with restoring() as stack:
        stack.enter_context(backend().preserving([variable for variable, _ in values]))
        assign(values)
        yield
