"""The models that the rules of `diagnose` were developed on."""

from __future__ import annotations

from functools import partial
from typing import Any

import keras
import numpy as np
from keras import layers, ops
from keras.applications import EfficientNetB0, MobileNetV2, ResNet50
from keras.optimizers import SGD, Adam

from ..data import (
    cancer,
    diabetes,
    digit_images,
    digit_photos,
    digit_pixels,
    digit_rows,
    digit_tokens,
    digits,
    wine,
)
from .parts import (
    Data,
    application,
    assemble,
    dense_stack,
    normal,
    program,
    residual,
    trained,
    transformer_block,
)

HE = {"kernel_initializer": "he_normal"}


def mlp(depth: int, activation: Any, optimizer: Any = "adam", **options: Any) -> keras.Model:
    return assemble([64], dense_stack(depth, activation, **options), optimizer)


def normalized_mlp(depth: int, activation: str, optimizer: str) -> keras.Model:
    body = []
    for _ in range(depth):
        body += [layers.Dense(64), layers.BatchNormalization(), layers.Activation(activation)]
    return assemble([64], body, optimizer)


def cnn(depth: int, activation: str, optimizer: str = "adam", **options: Any) -> keras.Model:
    make = partial(layers.Conv2D, 8, 3, padding="same", activation=activation, **options)
    return assemble([8, 8, 1], [*(make() for _ in range(depth)), layers.Flatten()], optimizer)


def conv_block(**norm: Any) -> list[Any]:
    return [layers.Conv2D(8, 3, padding="same"), layers.BatchNormalization(**norm)]


def bias_before_batch_norm() -> keras.Model:
    body = [*conv_block(), layers.ReLU(), layers.MaxPooling2D(), *conv_block(), layers.ReLU()]
    return assemble([8, 8, 1], [*body, layers.Flatten()])


def resnet(**last_norm: Any) -> keras.Model:
    body = conv_block()
    for _ in range(6):
        body += [residual(*conv_block(), layers.ReLU(), *conv_block(**last_norm)), layers.ReLU()]
    return assemble([8, 8, 1], [*body, layers.Flatten()])


def residual_mlp(blocks: int, last_initializer: str) -> keras.Model:
    body = [
        residual(
            layers.Dense(64, "relu", **HE), layers.Dense(64, kernel_initializer=last_initializer)
        )
        for _ in range(blocks)
    ]
    return assemble([64], body, "sgd")


def token_transformer() -> keras.Model:
    body = [layers.Embedding(1000, 16), *transformer_block(16, True), *transformer_block(16, True)]
    return assemble([64], [*body, layers.Flatten()], dtype="int32")


def post_norm_transformer() -> keras.Model:
    blocks = [step for _ in range(4) for step in transformer_block(32, False)]
    return assemble([8, 8], [layers.Dense(32), *blocks, layers.GlobalAveragePooling1D()])


def binary(body: list[Any], optimizer: Any = "adam", activation: str = "sigmoid") -> keras.Model:
    return assemble([30], body, optimizer, layers.Dense(1, activation), "binary_crossentropy")


def regression(body: list[Any], optimizer: Any, **head: Any) -> keras.Model:
    return assemble([10], body, optimizer, layers.Dense(1, **head), "mse")


def autoencoder() -> keras.Model:
    body = [layers.Dense(width, "relu") for width in (64, 16, 64)]
    return assemble([64], body, head=layers.Dense(64, "sigmoid"), loss="mse")


def killed_by_learning_rate() -> keras.Model:
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model = assemble([64], dense_stack(4, "relu", 32), Adam(1.0), layers.Dense(10), loss)
    return trained(model, digits(), epochs=3)


def with_a_gap(raw: bool = False) -> Data:
    x, y = cancer(raw)
    x[5, 3] = np.nan
    return x, y


def through(function: Any, activation: str | None, width: int) -> keras.Model:
    cut = layers.Lambda(function, output_shape=lambda shape: shape)
    return assemble([64], [layers.Dense(64, "relu"), layers.Dense(width, activation), cut])


def recurrent(shape: list[int], body: list[Any], optimizer: str = "adam") -> keras.Model:
    return assemble(shape, body, optimizer)


def expanding_rnn() -> keras.Model:
    gain = keras.initializers.Orthogonal(gain=2.0)
    return recurrent([64, 1], [layers.SimpleRNN(32, "relu", recurrent_initializer=gain)], "sgd")


HEALTHY = [
    program("relu_mlp", None, digits, lambda: mlp(2, "relu")),
    program("deep_he_relu", None, digits, lambda: mlp(20, "relu", **HE)),
    program("deep_tanh", None, digits, lambda: mlp(12, "tanh", "sgd")),
    program("shallow_sigmoid", None, digits, lambda: mlp(3, "sigmoid", Adam(3e-3))),
    program("batch_norm_sigmoid", None, digits, lambda: normalized_mlp(10, "sigmoid", "adam")),
    program("bias_before_batch_norm", None, digit_images, bias_before_batch_norm),
    program("resnet", None, digit_images, resnet, steps=400),
    program(
        "zero_gamma_resnet", None, digit_images, lambda: resnet(gamma_initializer="zeros"), 400
    ),
    program("zero_kernel_residual", None, digits, lambda: residual_mlp(8, "zeros")),
    program(
        "zero_head",
        None,
        digits,
        lambda: assemble(
            [64],
            dense_stack(2, "relu"),
            head=layers.Dense(10, "softmax", kernel_initializer="zeros"),
        ),
    ),
    program("token_transformer", None, digit_tokens, token_transformer, steps=400),
    program("post_norm_transformer", None, digit_rows, post_norm_transformer, steps=600),
    program("lstm", None, digit_rows, lambda: recurrent([8, 8], [layers.LSTM(32)])),
    program("long_gru", None, digit_pixels, lambda: recurrent([64, 1], [layers.GRU(64)]), 2000),
    program(
        "unscaled_targets", None, diabetes, lambda: regression(dense_stack(2, "relu"), Adam(0.01))
    ),
    program("frozen_base", None, digits, lambda: mlp(2, "relu", Adam(0.01), trainable=False)),
    program(
        "converged", None, cancer, lambda: trained(binary(dense_stack(2, "relu")), cancer(), 100)
    ),
    program("logistic_regression", None, cancer, lambda: binary([], "sgd")),
    program(
        "raw_inputs_adam", None, lambda: cancer(raw=True), lambda: binary(dense_stack(2, "relu"))
    ),
    program("autoencoder", None, lambda: (digits()[0], digits()[0]), autoencoder),
    program("MobileNetV2", None, digit_photos, lambda: application(MobileNetV2, alpha=0.35), 400),
    program("EfficientNetB0", None, digit_photos, lambda: application(EfficientNetB0), steps=250),
    program("ResNet50", None, digit_photos, lambda: application(ResNet50), steps=120),
]

BROKEN = [
    program("deep_sigmoid_sgd", "vanishing", digits, lambda: mlp(10, "sigmoid", "sgd")),
    program("deep_sigmoid_adam", "vanishing", digits, lambda: mlp(20, "sigmoid")),
    program("sigmoid_cnn", "vanishing", digit_images, lambda: cnn(10, "sigmoid", "sgd")),
    program(
        "tiny_weights",
        "vanishing",
        digits,
        lambda: mlp(8, "relu", "sgd", kernel_initializer=normal(0.01)),
    ),
    program("very_deep_glorot_relu", "vanishing", digits, lambda: mlp(50, "relu", "sgd")),
    program("hidden_softmax", "vanishing", digits, lambda: mlp(5, "softmax", "sgd")),
    program("zero_tanh", "vanishing", digits, lambda: mlp(3, "tanh", kernel_initializer="zeros")),
    program(
        "large_weights",
        "exploding",
        digits,
        lambda: mlp(10, "relu", "sgd", kernel_initializer=normal(1.0)),
    ),
    program("unnormalized_residual", "exploding", digits, lambda: residual_mlp(30, "he_normal")),
    program("very_deep_batch_norm", "exploding", digits, lambda: normalized_mlp(70, "relu", "sgd")),
    program("expanding_rnn", "exploding", digit_pixels, expanding_rnn),
    program(
        "raw_inputs_sgd",
        "unscaled",
        lambda: diabetes(raw=True),
        lambda: regression(dense_stack(1, "relu"), SGD(0.01)),
    ),
    program(
        "negative_bias",
        "dead",
        digits,
        lambda: mlp(3, "relu", bias_initializer=keras.initializers.Constant(-5)),
    ),
    program(
        "zero_relu_cnn", "dead", digit_images, lambda: cnn(2, "relu", kernel_initializer="zeros")
    ),
    program("killed_by_learning_rate", "learning_rate", digits, killed_by_learning_rate),
    program(
        "raw_inputs_tanh",
        "unscaled",
        lambda: wine(raw=True),
        lambda: assemble([13], dense_stack(2, "tanh", 16), "sgd", layers.Dense(3, "softmax")),
    ),
    program(
        "large_bias_sigmoid",
        "saturated",
        digits,
        lambda: mlp(2, "sigmoid", "sgd", bias_initializer=keras.initializers.Constant(10)),
    ),
    program(
        "softmax_of_one",
        "loss_mismatch",
        cancer,
        lambda: assemble([30], dense_stack(1, "relu"), head=layers.Dense(1, "softmax"), loss="mse"),
    ),
    program("stop_gradient", "disconnected", digits, lambda: through(ops.stop_gradient, None, 2)),
    program("rounding", "disconnected", digits, lambda: through(ops.round, "sigmoid", 4)),
    program("missing_value", "nonfinite", with_a_gap, lambda: binary(dense_stack(1, "tanh"))),
    program("log_of_negative", "nonfinite", digits, lambda: through(ops.log, None, 16)),
    program(
        "sqrt_at_zero",
        "nonfinite",
        digits,
        lambda: through(lambda x: ops.sqrt(x * ops.cast(x > 0, x.dtype)), None, 16),
    ),
]

DEVELOPMENT = HEALTHY + BROKEN
