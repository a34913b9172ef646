"""Learning rates that are far too high or too low."""

import keras
import numpy as np
from keras import layers, optimizers

from ..data import digits, floats, one_hot, rng, signals, table, texts
from ..program import compiled
from .parts import CATEGORICAL, SPARSE, pair


@pair("learning_rate", "values")
def parabola_with_big_steps(fixed):
    """SGD at 0.1 on a parabola."""
    x = floats(rng().uniform(0, 5, (320, 1)))
    y = floats(5 * x * x + rng(1).standard_t(5, x.shape))
    return compiled(
        [
            layers.Dense(50, "relu"),
            layers.Dense(30, "relu", kernel_initializer="random_uniform"),
            layers.Dense(1),
        ],
        x,
        y,
        optimizers.SGD(1e-4 if fixed else 0.1),
        "mse",
    )


@pair("learning_rate", "classes")
def adam_at_a_tenth(fixed):
    """Adam gets a rate meant for SGD."""
    x, y = digits((8, 8, 1))
    return compiled(
        [
            layers.Conv2D(12, 3, padding="same", activation="relu"),
            layers.Conv2D(12, 3, activation="relu"),
            layers.MaxPooling2D(),
            layers.Dropout(0.25),
            layers.Flatten(),
            layers.Dense(48, "relu"),
            layers.Dropout(0.5),
            layers.Dense(10, "softmax"),
        ],
        x,
        one_hot(y),
        optimizers.Adam(1e-3 if fixed else 0.1),
        CATEGORICAL,
    )


@pair("learning_rate", "classes")
def frozen_base_tiny_rate(fixed):
    """A new head is trained with SGD at 1e-5."""
    x, y = digits((8, 8, 1))
    return compiled(
        [
            layers.Conv2D(
                16, 3, activation="relu", kernel_initializer="he_normal", trainable=False
            ),
            layers.MaxPooling2D(),
            layers.Flatten(),
            layers.Dense(64, "relu"),
            layers.Dense(64, "relu"),
            layers.Dense(10, "softmax"),
        ],
        x,
        one_hot(y),
        optimizers.SGD(1e-2 if fixed else 1e-5, momentum=0.9),
        CATEGORICAL,
    )


@pair("learning_rate", "classes")
def adadelta_default(fixed):
    """An old script relies on Adadelta's rate being 1; it is now 0.001."""
    x, y = signals()
    return compiled(
        [
            layers.Conv1D(16, 5, activation="relu"),
            layers.MaxPooling1D(),
            layers.Dropout(0.25),
            layers.Flatten(),
            layers.Dense(32, "relu"),
            layers.Dense(3, "softmax"),
        ],
        x,
        one_hot(y),
        optimizers.Adadelta(1.0) if fixed else optimizers.Adadelta(),
        CATEGORICAL,
    )


@pair("learning_rate", "classes")
def xor_too_slowly(fixed):
    """Small SGD steps do not leave the XOR plateau."""
    x = floats(np.tile([[0, 0], [0, 1], [1, 0], [1, 1]], (64, 1)))
    return compiled(
        [layers.Dense(8), layers.Activation("tanh"), layers.Dense(1), layers.Activation("sigmoid")],
        x,
        floats(x[:, 0] != x[:, 1]),
        optimizers.SGD(1.0 if fixed else 0.002, momentum=0.11, nesterov=True),
        "mse",
        None,
    )


@pair("learning_rate", "classes")
def transformer_rate_too_high(fixed):
    """A post-norm encoder is trained with Adam at 0.1."""
    x, y = texts(t=8, k=4)
    i = keras.Input((8,), dtype="int32")
    h = layers.Embedding(200, 24)(i)
    h = layers.LayerNormalization()(h + layers.MultiHeadAttention(2, 12)(h, h))
    h = layers.LayerNormalization()(h + layers.Dense(24)(layers.Dense(48, "relu")(h)))
    h = layers.Dense(16, "relu")(layers.Dropout(0.1)(layers.GlobalAveragePooling1D()(h)))
    return compiled(
        keras.Model(i, layers.Dense(4, "softmax")(h)),
        x,
        y,
        optimizers.Adam(1e-3 if fixed else 0.1),
        SPARSE,
    )


@pair("learning_rate", "classes")
def schedule_decays_at_once(fixed):
    """decay_steps was thought to count epochs, so the rate is gone within a few batches."""
    x, y = table(k=4)
    rate = optimizers.schedules.ExponentialDecay(1e-3, 2000 if fixed else 2, 0.5)
    return compiled(
        [layers.Dense(48, "relu"), layers.Dense(48, "relu"), layers.Dense(4, "softmax")],
        x,
        y,
        optimizers.Adam(rate),
        SPARSE,
    )
