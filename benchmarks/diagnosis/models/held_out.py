"""Ten models written after the rules of `diagnose` were settled. Do not tune them on these."""

from __future__ import annotations

from typing import Any

import keras
import numpy as np
from keras import layers, ops

from ..data import cancer, diabetes, digit_images, digit_rows, digits, wine
from .parts import Data, assemble, chain, dense_stack, normal, program, residual, self_attention


class Highway(layers.Layer):
    """Srivastava et al. 2015, with its gates nearly closed at the start."""

    def __init__(self) -> None:
        super().__init__()
        self.transform = layers.Dense(64, "relu")
        self.gate = layers.Dense(64, bias_initializer=keras.initializers.Constant(-3))

    def call(self, x: Any) -> Any:
        gate = ops.sigmoid(self.gate(x))
        return gate * self.transform(x) + (1 - gate) * x


def unet() -> keras.Model:
    inputs = keras.Input([8, 8, 1])
    top = layers.Conv2D(8, 3, padding="same", activation="relu")(inputs)
    bottom = layers.Conv2D(16, 3, strides=2, padding="same", activation="relu")(top)
    up = layers.Conv2DTranspose(8, 3, strides=2, padding="same", activation="relu")(bottom)
    outputs = layers.Conv2D(1, 1, activation="sigmoid")(layers.Concatenate()([top, up]))
    model = keras.Model(inputs, outputs)
    model.compile("rmsprop", "mse")
    return model


def noisy_digits() -> Data:
    clean = digit_images()[0]
    return (clean + np.random.default_rng(0).normal(0, 0.2, clean.shape)).astype("float32"), clean


def wide_and_deep() -> keras.Model:
    deep = [*dense_stack(6, "selu", 32, kernel_initializer="lecun_normal"), layers.Dropout(0.3)]
    body = [lambda x: layers.Concatenate()([x, chain(x, deep)])]
    return assemble([13], body, keras.optimizers.SGD(0.01, 0.9), layers.Dense(3, "softmax"))


def conv_bilstm() -> keras.Model:
    body = [
        layers.Conv1D(16, 3, padding="causal", activation="silu"),
        layers.Bidirectional(layers.LSTM(16, return_sequences=True)),
        layers.Bidirectional(layers.LSTM(16)),
    ]
    return assemble([8, 8], body, "adamw")


def normalized_inside() -> keras.Model:
    normalization = layers.Normalization()
    normalization.adapt(cancer(raw=True)[0])
    body = [normalization, *dense_stack(4, "softsign", 32)]
    return assemble([30], body, "sgd", layers.Dense(1, "sigmoid"), "binary_crossentropy")


def attention_without_skips() -> keras.Model:
    blocks = [step for _ in range(8) for step in (self_attention(16), layers.Dense(16, "gelu"))]
    return assemble([8, 8], [layers.Dense(16), *blocks, layers.GlobalAveragePooling1D()])


def transformer_with_large_weights() -> keras.Model:
    def branch() -> list[Any]:
        return [layers.Dense(16, act, kernel_initializer=normal(1.0)) for act in ("gelu", None)]

    blocks = [
        step for _ in range(4) for step in (residual(self_attention(16)), residual(*branch()))
    ]
    return assemble([8, 8], [layers.Dense(16), *blocks, layers.Flatten()], "sgd")


def negative_targets() -> Data:
    x, y = diabetes()
    return x, -y / 100


def relu_output_after_training() -> keras.Model:
    model = assemble([10], dense_stack(2, "elu", 32), "adam", layers.Dense(1, "relu"), "mse")
    model.fit(*negative_targets(), epochs=10, verbose=0)
    return model


def sigmoid_cnn_on_raw_pixels() -> keras.Model:
    body = [layers.Conv2D(8, 5, activation="sigmoid", kernel_initializer=normal(1.0))]
    body += [layers.GlobalMaxPooling2D(), layers.Dense(32, "sigmoid")]
    return assemble([8, 8, 1], body, "sgd")


def hard_routing() -> keras.Model:
    choose = layers.Lambda(lambda x: ops.one_hot(ops.argmax(x, axis=-1), 3), output_shape=(3,))
    return assemble([64], [layers.Dense(32, "relu"), layers.Dense(3), choose], "rmsprop")


HELD_OUT = [
    program("highway", None, digits, lambda: assemble([64], [Highway() for _ in range(15)])),
    program("denoising_unet", None, noisy_digits, unet),
    program("wide_and_deep", None, wine, wide_and_deep),
    program("conv_bilstm", None, digit_rows, conv_bilstm),
    program("normalized_inside", None, lambda: cancer(raw=True), normalized_inside),
    program("attention_without_skips", "vanishing", digit_rows, attention_without_skips),
    program("large_weight_transformer", "exploding", digit_rows, transformer_with_large_weights),
    program("relu_output", "loss_mismatch", negative_targets, relu_output_after_training),
    program(
        "raw_pixels_sigmoid", "unscaled", lambda: digits((8, 8, 1), 16), sigmoid_cnn_on_raw_pixels
    ),
    program("hard_routing", "disconnected", digits, hard_routing),
]
