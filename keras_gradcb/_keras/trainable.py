"""Reads and sets which layers and variables train."""

import contextlib
from collections.abc import Iterator

import keras

from keras_gradcb._keras import internals

Flags = list[list[bool]]  # For each layer, its own flag and then those of its variables.


def flags_of(model: keras.Model) -> Flags:
    return [
        [bool(item.trainable) for item in (layer, *internals.declared_variables(layer))]
        for layer in internals.layers(model)
    ]


def set_flags(model: keras.Model, flags: Flags | None) -> bool:
    """Returns whether anything changed. Flags from before the model was built are ignored."""
    own = flags_of(model)
    if not flags or flags == own or list(map(len, flags)) != list(map(len, own)):
        return False
    pairs = list(zip(internals.layers(model), flags, strict=True))
    # A layer's flag reaches all that is inside it, so outer layers come first.
    for layer, wanted in sorted(pairs, key=lambda pair: -len(internals.layers(pair[0]))):
        if layer.trainable != wanted[0]:
            layer.trainable = wanted[0]
    for layer, wanted in pairs:
        for variable, flag in zip(internals.declared_variables(layer), wanted[1:], strict=True):
            variable.trainable = flag
    return True


@contextlib.contextmanager
def temporarily(model: keras.Model, flags: Flags) -> Iterator[None]:
    before = flags_of(model)
    has_changed = set_flags(model, flags)
    try:
        yield
    finally:
        if has_changed:
            set_flags(model, before)
