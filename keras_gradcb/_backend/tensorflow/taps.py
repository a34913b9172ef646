"""Taps on TensorFlow."""

import contextlib
import contextvars
import importlib
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_gradcb._backend.taps import OpListener, TapListener
from keras_gradcb._keras import imported, patched_names, patches

COMPILING_PAYS = False
fresh_traces = contextlib.nullcontext  # In a session, nothing is traced.
_RANDOM_OPS = "tensorflow.python.ops.gen_random_ops"
# False in an inner derivative, such as the du/dx of a physics-informed network.
_toward_weights = contextvars.ContextVar("toward_weights", default=False)


def _gradient(original: Any, tape: Any, target: Any, sources: Any, *args: Any, **kw: Any) -> Any:
    variables = (tf.Variable, keras.Variable)
    token = _toward_weights.set(any(isinstance(s, variables) for s in tf.nest.flatten(sources)))
    try:
        return original(tape, target, sources, *args, **kw)
    finally:
        _toward_weights.reset(token)


@contextlib.contextmanager
def session() -> Iterator[None]:
    # A user's `tf.function` would hide the layers inside it.
    was_eager = tf.config.functions_run_eagerly()
    tf.config.run_functions_eagerly(True)
    try:
        with patches.intercept({(tf.GradientTape, "gradient"): _gradient}):
            yield
    finally:
        tf.config.run_functions_eagerly(was_eager)


def repeating_draws() -> Callable[[], contextlib.AbstractContextManager]:
    """A random op counts its draws in a kernel that cannot be reset, so the draws are kept."""
    draws: dict[int, Any] = {}

    def context() -> contextlib.AbstractContextManager:
        counter = itertools.count()

        def draw(original: Callable, *args: Any, **kwargs: Any) -> Any:
            drawn = original(*args, **kwargs)
            first = draws.setdefault(next(counter), drawn) if can_tap(drawn) else drawn
            return first if first.shape == drawn.shape else drawn

        module = importlib.import_module(_RANDOM_OPS)
        return patches.intercept({(module, name): draw for name in patched_names(_RANDOM_OPS)})

    return context


def can_tap(tensor: Any) -> bool:
    is_eager = isinstance(tensor, tf.Tensor) and not tf.is_symbolic_tensor(tensor)
    return is_eager and tf.executing_eagerly()


def tap(tensor: Any, listener: TapListener) -> Any:
    def backward(gradient: Any) -> Any:
        if _toward_weights.get():
            listener.on_gradient(np.asarray(tf.convert_to_tensor(gradient)))
        return gradient

    listener.on_value(np.asarray(tensor))
    return tf.custom_gradient(lambda x: (x, backward))(tensor)


def _floats(tensors: Any) -> list[np.ndarray]:
    leaves = tf.nest.flatten(tensors)
    return [np.asarray(leaf) for leaf in leaves if can_tap(leaf) and leaf.dtype.is_floating]


@contextlib.contextmanager
def watch_ops(listener: OpListener) -> Iterator[None]:
    # The forward op whose gradient is running: `Log` says more than its `Reciprocal`.
    differentiated: list[str] = []
    registry = imported("_gradient_registry")

    def lookup(original: Any, table: Any, name: str) -> Any:
        found = original(table, name)

        def gradient(*args: Any) -> Any:
            differentiated.append(name)
            try:
                return found(*args)
            finally:
                differentiated.pop()

        return gradient if table is registry and found else found

    def check(name: Any, inputs: Any, _: Any, outputs: Any, *args: Any, **kwargs: Any) -> None:
        bad = [array for array in _floats(outputs) if not np.isfinite(array).all()]
        if bad:
            is_valid = (lambda array: array < np.inf) if name == "Softmax" else np.isfinite
            listener(
                differentiated[-1] if differentiated else tf.compat.as_str(name),
                any(np.isnan(array).any() for array in bad),
                all(is_valid(array).all() for array in _floats(inputs)),
            )

    imported("add_op_callback")(check)
    try:
        with patches.intercept({(type(registry), "lookup"): lookup}):
            yield
    finally:
        imported("remove_op_callback")(check)
