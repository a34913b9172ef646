"""Everything that imports a framework or touches a private Keras name."""

import functools
import importlib
from typing import TYPE_CHECKING

import keras

if TYPE_CHECKING:
    from keras_gradcb._backend.protocol import Backend

_SUPPORTED = ("tensorflow", "jax", "torch")
_OLDEST_JAX = (0, 7, 2)  # The first with `jax.new_ref` and `jax.make_user_context`.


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
    if name == "jax":
        _refuse_old_jax()
    return importlib.import_module(f"{__name__}.{name}.ops").BACKEND


def _refuse_old_jax() -> None:
    # JAX is no dependency of ours, so pip has not checked it.
    framework = importlib.import_module("jax")
    if framework.__version_info__ < _OLDEST_JAX:
        raise RuntimeError(
            f"keras_gradcb needs JAX {'.'.join(map(str, _OLDEST_JAX))} or later. Run "
            f"`pip install --upgrade jax`. Received: JAX {framework.__version__}"
        )
