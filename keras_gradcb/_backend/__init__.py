"""Everything that imports a framework or touches a private Keras name."""

import functools
import importlib
from typing import TYPE_CHECKING

import keras

if TYPE_CHECKING:
    from keras_gradcb._backend.protocol import Backend

_SUPPORTED = ("tensorflow", "jax", "torch")


def backend() -> "Backend":
    """The backend that Keras runs on. No other framework is imported."""
    return _load(keras.backend.backend())


@functools.cache
def _load(name: str) -> "Backend":
    if name not in _SUPPORTED:
        raise RuntimeError(
            f"keras_gradcb needs a Keras backend that can train: {', '.join(_SUPPORTED)}. "
            f"Received: KERAS_BACKEND={name}"
        )
    return importlib.import_module(f"{__name__}.{name}").BACKEND
