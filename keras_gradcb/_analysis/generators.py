"""Leaves the random generators of Python, NumPy and the framework as an analysis found them."""

import contextlib
import contextvars
import pickle
import random
from collections.abc import Callable, Collection, Iterator
from typing import Any

import keras
import numpy as np

from keras_gradcb._backend import backend

_shared = contextvars.ContextVar[Collection[Callable]]("shared_generators", default=())


def generator_states() -> dict[Callable, Any]:
    """The states of Python's and NumPy's random generators, by the function that sets each."""
    return {random.setstate: random.getstate(), np.random.set_state: np.random.get_state()}


@contextlib.contextmanager
def preserving_generators(reseeds: bool = False) -> Iterator[None]:
    """Puts back the random generators of Python, NumPy and the framework on leaving.

    That leaves out those which are `shared_with_data`, except Python's if the caller `reseeds` it.
    """
    states = generator_states()
    left_alone = set(_shared.get()) - ({random.setstate} if reseeds else set())
    try:
        with backend().preserving_generators():
            yield
    finally:
        for set_state in states.keys() - left_alone:
            set_state(states[set_state])


@contextlib.contextmanager
def shared_with_data(setters: Collection[Callable]) -> Iterator[None]:
    """Names the generators from which another thread draws for a fit's data.

    If they were put back, that thread would make the same batches again.
    """
    token = _shared.set(setters)
    try:
        yield
    finally:
        _shared.reset(token)


def seed_numpy(seed: int) -> None:
    """Seeds its generator, unless that is `shared_with_data`."""
    if np.random.set_state not in _shared.get():
        np.random.seed(seed)


def drawn_in_threads(x: Any, before: dict[Callable, Any]) -> list[Callable]:
    """The generators that threads may use as they read ahead in `x`, which is no array.

    Args:
        before: The `generator_states` from before the first batch was read.
    """
    now = generator_states()
    if hasattr(x, "element_spec"):  # Most `tf.data` pipelines run no Python.
        return [key for key in now if pickle.dumps(now[key]) != pickle.dumps(before[key])]
    has_threads = keras.backend.backend() == "tensorflow" or getattr(x, "workers", 1) > 1
    return list(now) if has_threads else []
