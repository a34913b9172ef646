"""Copies the values of a model's variables, and puts them back.

Dry runs and trial runs leave no trace with `preserving`. Snapshots and backups keep their copies
for longer, and so on the host.
"""

import contextlib
import math
import mmap
import random
import tempfile
from collections.abc import Iterable, Iterator
from typing import Any

import keras
import numpy as np

from keras_gradcb._analysis.generators import preserving_generators
from keras_gradcb._backend import backend
from keras_gradcb._fit.interrupts import DeferredInterrupt
from keras_gradcb._keras import internals

MOST_IN_MEMORY = 1 << 24  # Elements.
Values = list[tuple[keras.Variable, Any]]  # Variables, each with a tensor or a NumPy array.


def on_device(variables: Iterable[keras.Variable]) -> Values:
    """Copies that outlast dry runs and trial runs. On JAX, a step of `fit` would delete them."""
    ops = backend()
    return [(v, v.value if ops.is_stateless else ops.copy(v.value)) for v in variables]


def on_host(variables: Iterable[keras.Variable]) -> Values:
    return [(variable, backend().to_host(variable.value)) for variable in variables]


def in_a_file(variables: list[keras.Variable]) -> Values:
    """As `on_host`, but many values go to a temporary file, and take memory only once read."""
    if sum(math.prod(variable.value.shape) for variable in variables) > MOST_IN_MEMORY:
        with contextlib.suppress(OSError), tempfile.TemporaryFile() as file:  # It may be full.
            places = []
            for variable in variables:
                array = backend().to_numpy(variable.value)
                places.append((array.shape, array.dtype, file.tell()))
                file.write(array.ravel().view("uint8").data)
            file.flush()
            mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
            arrays = (np.ndarray(shape, dtype, mapped, start) for shape, dtype, start in places)
            return list(zip(variables, arrays, strict=True))
    return on_host(variables)


def assign(values: Iterable[tuple[keras.Variable, Any]]) -> None:
    for variable, value in values:
        # An array is copied, since on a CPU the variable may take over its memory.
        variable.assign(np.array(value) if isinstance(value, np.ndarray) else value)


@contextlib.contextmanager
def preserving(model: keras.Model, variables: list[keras.Variable]) -> Iterator[None]:
    """Puts back these variables, the layers' plain attributes, and all random generators."""
    with backend().preserving(variables), preserving_generators(), contextlib.ExitStack() as stack:
        stack.enter_context(_preserving_attributes(model))
        if internals.global_seed_generator() is None:  # Keras makes it at its first use.
            stack.callback(_drop_global_generator, random.getstate())
        yield


def _drop_global_generator(python_state: Any) -> None:
    if internals.global_seed_generator() is not None:
        internals.drop_global_seed_generator()
        random.setstate(python_state)  # Its seed came from there, and is to come again.


@contextlib.contextmanager
def _preserving_attributes(model: keras.Model) -> Iterator[None]:
    """Puts back the plain attributes of the user's own layers, such as a count of their calls.

    Tensors are among them, since one may be cached beside the size that it was made for.
    """
    own = (x for x in internals.layers(model) if not type(x).__module__.startswith("keras.src."))
    kept = [(vars(layer), dict(vars(layer))) for layer in own if layer.built]
    try:
        yield
    finally:
        for now, before in kept:
            now.update({k: v for k, v in before.items() if _is_plain(v) and _is_plain(now.get(k))})


def _is_plain(value: Any) -> bool:
    is_array = hasattr(type(value), "shape") and not isinstance(value, keras.Variable)
    return is_array or value is None or isinstance(value, int | float | str | tuple)


@contextlib.contextmanager
def restoring() -> Iterator[contextlib.ExitStack]:
    """An `ExitStack` whose unwinding a Ctrl-C does not cut short."""
    stack = contextlib.ExitStack()
    try:
        yield stack
    finally:
        with DeferredInterrupt():
            stack.close()
