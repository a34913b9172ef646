"""The building blocks of the models."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
from keras import layers

from ..program import Program

Data = tuple[np.ndarray, np.ndarray]


def program(
    name: str,
    fault: str | None,
    data: Callable[[], Data],
    model: Callable[[], keras.Model],
    steps: int = 1000,
) -> Program:
    """Joins a function that loads data with one that builds a compiled model."""
    return Program(name, lambda: (model(), *data()), fault, steps=steps)


def normal(stddev: float) -> keras.initializers.Initializer:
    # Without a seed of its own, one initializer object gives every layer the same weights.
    return keras.initializers.RandomNormal(stddev=stddev, seed=keras.random.SeedGenerator())


def dense_stack(depth: int, activation: Any, width: int = 64, **options: Any) -> list[Any]:
    return [layers.Dense(width, activation, **options) for _ in range(depth)]


def chain(x: Any, steps: Sequence[Callable[[Any], Any]]) -> Any:
    for step in steps:
        x = step(x)
    return x


def assemble(
    shape: Sequence[int],
    body: Sequence[Callable[[Any], Any]],
    optimizer: Any = "adam",
    head: Any = None,
    loss: Any = "sparse_categorical_crossentropy",
    dtype: str = "float32",
) -> keras.Model:
    """Compiles `body` and `head`, which by default is a softmax over ten classes."""
    inputs = keras.Input(tuple(shape), dtype=dtype)
    head = layers.Dense(10, "softmax") if head is None else head
    model = keras.Model(inputs, head(chain(inputs, body)))
    model.compile(optimizer, loss)
    return model


def residual(*branch: Callable[[Any], Any]) -> Callable[[Any], Any]:
    return lambda x: layers.Add()([x, chain(x, branch)])


def self_attention(width: int) -> Callable[[Any], Any]:
    return lambda x: layers.MultiHeadAttention(2, width // 2)(x, x)


def transformer_block(width: int, pre_norm: bool) -> list[Any]:
    attend = [self_attention(width)]
    mix = [layers.Dense(2 * width, "gelu"), layers.Dense(width)]
    first, second = layers.LayerNormalization(), layers.LayerNormalization()
    if pre_norm:
        return [residual(first, *attend), residual(second, *mix)]
    return [residual(*attend), first, residual(*mix), second]


def application(constructor: Callable[..., keras.Model], **options: Any) -> keras.Model:
    model = constructor(weights=None, input_shape=(32, 32, 3), classes=10, **options)
    model.compile("adam", "sparse_categorical_crossentropy")
    return model


def trained(model: keras.Model, data: Data, epochs: int) -> keras.Model:
    model.fit(*data, epochs=epochs, verbose=0)
    return model
