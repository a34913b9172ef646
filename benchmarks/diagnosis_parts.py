"""Data and building blocks for the models on which `diagnose` is scored."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
from keras import layers
from sklearn import datasets

Data = tuple[np.ndarray, np.ndarray]


@dataclass(frozen=True)
class Case:
    """A model, its data, and the kind of fault planted in it (`None`: none)."""

    name: str
    planted: str | None
    data: Callable[[], Data]
    build: Callable[[], keras.Model]
    steps: int = 1000

    def make(self, seed: int = 0) -> tuple[keras.Model, np.ndarray, np.ndarray]:
        keras.utils.set_random_seed(seed)
        return self.build(), *self.data()


def _shuffled(x: np.ndarray, y: np.ndarray) -> Data:
    order = np.random.default_rng(0).permutation(len(x))
    return x[order].astype("float32"), y[order]


def _standardized(x: np.ndarray) -> np.ndarray:
    return (x - x.mean(axis=0)) / x.std(axis=0)


def digits(shape: Sequence[int] = (64,), scale: float = 1 / 16) -> Data:
    x, y = datasets.load_digits(return_X_y=True)
    return _shuffled(x.reshape(-1, *shape) * scale, y)


def digit_images() -> Data:
    return digits((8, 8, 1))


def digit_rows() -> Data:
    return digits((8, 8))


def digit_pixels() -> Data:
    return digits((64, 1))


def digit_tokens() -> Data:
    x, y = digits(scale=1)
    return x.astype("int32"), y


def digit_photos() -> Data:
    x, y = digit_images()
    return x.repeat(4, axis=1).repeat(4, axis=2).repeat(3, axis=3), y


def cancer(raw: bool = False) -> Data:
    x, y = datasets.load_breast_cancer(return_X_y=True)
    return _shuffled(x if raw else _standardized(x), y[:, None].astype("float32"))


def wine(raw: bool = False) -> Data:
    x, y = datasets.load_wine(return_X_y=True)
    return _shuffled(x if raw else _standardized(x), y)


def diabetes(raw: bool = False) -> Data:
    """The targets are left unscaled: 25 to 346."""
    x, y = datasets.load_diabetes(return_X_y=True, scaled=False)
    return _shuffled(x if raw else _standardized(x), y[:, None].astype("float32"))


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
