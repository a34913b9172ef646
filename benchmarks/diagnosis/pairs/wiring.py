"""Faults of depth, initializers, activations and wiring."""

import keras
import numpy as np
from keras import layers, ops, optimizers

from ..data import (
    digits,
    floats,
    friedman,
    one_hot,
    rng,
    signals,
    standardized,
    table,
    texts,
    windows,
)
from ..program import compiled
from .parts import BINARY, CATEGORICAL, SPARSE, pair


@pair("vanishing", "classes")
def tower_of_sigmoids(fixed):
    """Eight sigmoid layers pass almost no gradient down."""
    x, y = digits()
    return compiled(
        [
            *[layers.Dense(40, "relu" if fixed else "sigmoid") for _ in range(8)],
            layers.Dense(10, "softmax"),
        ],
        x,
        one_hot(y),
        optimizers.SGD(0.02, momentum=0.8),
        CATEGORICAL,
    )


@pair("vanishing", "classes")
def vgg_with_small_gaussians(fixed):
    """A plain conv stack starts from N(0, 0.01) as in the paper."""
    x, y = signals(t=16)

    def init():
        return "he_normal" if fixed else keras.initializers.RandomNormal(stddev=0.01)

    return compiled(
        [
            *[layers.Conv1D(12, 3, activation="relu", kernel_initializer=init()) for _ in range(5)],
            layers.Flatten(),
            layers.Dense(24, "relu", kernel_initializer=init()),
            layers.Dense(3, "softmax"),
        ],
        x,
        y,
        optimizers.SGD(0.01, momentum=0.9),
        SPARSE,
    )


@pair("vanishing", "classes")
def softmax_in_hidden_layers(fixed):
    """Every hidden layer ends in a softmax."""
    x, y = table(k=3)
    act = "relu" if fixed else "softmax"
    return compiled(
        [
            layers.Dense(64, act),
            layers.Dense(64, act),
            layers.Dense(32, act),
            layers.Dense(3, "softmax"),
        ],
        x,
        one_hot(y),
        "sgd",
        CATEGORICAL,
    )


@pair("exploding", "classes")
def textbook_net_without_activations(fixed):
    """Unit Gaussian weights and rate 3 are kept from a textbook, its activations left out."""
    x, y = digits()

    def g():
        return {
            "kernel_initializer": keras.initializers.RandomNormal(stddev=1),
            "bias_initializer": keras.initializers.RandomNormal(stddev=1),
        }

    return compiled(
        [
            layers.Dense(30, "sigmoid" if fixed else None, **g()),
            layers.Dense(10, "softmax" if fixed else None, **g()),
        ],
        x,
        one_hot(y),
        optimizers.SGD(3.0),
        CATEGORICAL if fixed else "mse",
    )


@pair("exploding", "values")
def own_layer_with_unit_gaussians(fixed):
    """A hand-written dense layer draws its weights from N(0, 1), six deep."""
    x, y = friedman()

    class Block(layers.Layer):
        def build(self, shape):
            self.w = self.add_weight(
                shape=(shape[-1], 64),
                initializer="he_normal" if fixed else keras.initializers.RandomNormal(stddev=1.0),
            )
            self.b = self.add_weight(shape=(64,), initializer="zeros")

        def call(self, v):
            return ops.relu(ops.matmul(v, self.w) + self.b)

    return compiled(
        [*[Block() for _ in range(6)], layers.Dense(1)],
        standardized(x),
        standardized(y),
        "adam",
        "mse",
        None,
    )


@pair("dead", "classes")
def all_weights_zero(fixed):
    """Kernels start at zero, so no ReLU ever fires."""
    x, y = digits()
    k = {"kernel_initializer": "glorot_uniform" if fixed else "zeros"}
    return compiled(
        [
            layers.Dense(48, "relu", **k),
            layers.Dense(24, "relu", **k),
            layers.Dense(10, "softmax", **k),
        ],
        x,
        y,
        "rmsprop",
        SPARSE,
    )


@pair("dead", "values")
def narrow_relu_output(fixed):
    """A narrow network's ReLU output starts below zero for every row."""
    x = floats(rng().uniform(0.5, 5, (400, 1)))
    act = "leaky_relu" if fixed else "relu"
    model, x, y = compiled(
        [layers.Dense(4, act), layers.Dense(2, act), layers.Dense(1, act)],
        x,
        2 * x - 1,
        optimizers.Adam(0.01),
        keras.losses.MeanSquaredError(),
        None,
    )
    # An unlucky draw, made the same on every backend.
    r = rng(0)
    model.set_weights(
        [
            floats(r.uniform(-1, 1, w.shape) * np.sqrt(6 / sum(w.shape))) if w.ndim == 2 else w
            for w in model.get_weights()
        ]
    )
    return model, x, y


@pair("saturated", "classes")
def tanh_with_weights_from_rand(fixed):
    """Weights drawn from 0 to 1 over positive inputs pin every tanh at 1."""
    x, y = digits()

    def k():
        return "glorot_uniform" if fixed else keras.initializers.RandomUniform(0, 1)

    return compiled(
        [
            layers.Dense(40, "tanh", kernel_initializer=k()),
            layers.Dense(20, "tanh", kernel_initializer=k()),
            layers.Dense(10, "softmax"),
        ],
        x,
        one_hot(y),
        optimizers.SGD(0.05),
        CATEGORICAL,
    )


@pair("saturated", "values")
def own_steep_step(fixed):
    """A hand-written activation imitates a step with a very steep sigmoid."""
    x, y = friedman()

    def gate(v):
        return ops.sigmoid(v * (2.0 if fixed else 1e5))

    return compiled(
        [layers.Dense(24, gate), layers.Dense(12, gate), layers.Dense(1)],
        standardized(x),
        standardized(y),
        optimizers.SGD(0.03, momentum=0.9),
        "mse",
        "mae",
    )


@pair("disconnected", "values")
def rounding_layer(fixed):
    """A layer rounds the code, so no gradient reaches the encoder."""
    x, y = friedman()

    class Whole(layers.Layer):
        def call(self, v):
            return v if fixed else ops.round(v)

    return compiled(
        [
            layers.Dense(20, "relu"),
            layers.Dense(20, "relu"),
            layers.Dense(3, "sigmoid"),
            Whole(),
            layers.Dense(1),
        ],
        standardized(x),
        standardized(y),
        "adam",
        "mae",
        None,
    )


@pair("disconnected", "values")
def layer_norm_over_one_feature(fixed):
    """An encoder normalises a one-channel series over its channel, which wipes it out."""
    x, y = windows()
    i = keras.Input((8, 1))
    h = (
        layers.LayerNormalization(epsilon=1e-6)(i + layers.MultiHeadAttention(2, 8)(i, i))
        if not fixed
        else i + layers.MultiHeadAttention(2, 8)(i, i)
    )
    h = layers.Dropout(0.1)(layers.Dense(32, "relu")(layers.Flatten()(h)))
    return compiled(keras.Model(i, layers.Dense(1)(h)), x, y, "adam", "mse", "mae")


@pair("disconnected", "classes")
def subclass_skips_its_body(fixed):
    """call() hands the inputs, not the hidden layers' result, to the head."""
    x = floats(rng().normal(size=(1600, 2)))
    y = (np.hypot(*x.T) > 1.18).astype(int)

    class Net(keras.Model):
        def __init__(self):
            super().__init__()
            self.a, self.b, self.head = (
                layers.Dense(24, "relu"),
                layers.Dense(24, "relu"),
                layers.Dense(2, "softmax"),
            )

        def call(self, inputs):
            h = self.b(self.a(inputs))
            return self.head(h if fixed else inputs)

    model = Net()
    model(x[:2])
    return compiled(model, x, y, "adam", SPARSE)


@pair("vanishing", "classes")
def padding_after_the_words(fixed):
    """Long unmasked padding after short texts washes out the recurrent state."""
    x, y = texts(t=6, shortest=4)
    x = np.pad(x, ((0, 0), (22, 0) if fixed else (0, 22)))
    return compiled(
        [layers.Embedding(200, 8), layers.LSTM(8), layers.Dense(1, "sigmoid")],
        x,
        floats(y),
        optimizers.SGD(0.1, momentum=0.9),
        BINARY,
    )
