"""The list of pairs, and the losses that they share."""

from functools import partial

import keras

from ..program import Program

BINARY, CATEGORICAL = "binary_crossentropy", "categorical_crossentropy"
SPARSE = "sparse_categorical_crossentropy"

# From a pair's name to its faulty program and its fixed one.
PAIRS = {}


def pair(fault, task):
    """Registers a function that takes `fixed` and returns a compiled model with its data."""

    def register(build):
        name = build.__name__
        PAIRS[name] = (
            Program(name, partial(build, fixed=False), fault, task),
            Program(f"{name} fixed", partial(build, fixed=True), None, task),
        )
        return build

    return register


def logit_bce():
    """PyTorch's loss on probabilities refuses targets outside 0 to 1. This one trains on them."""
    return keras.losses.BinaryCrossentropy(from_logits=True)
