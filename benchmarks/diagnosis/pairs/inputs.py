"""Data that is unscaled, mismatched or missing, and other sources of NaN."""

import keras
import numpy as np
from keras import layers, ops, optimizers

from ..data import (
    boxes,
    bundled,
    digits,
    floats,
    friedman,
    houses,
    one_hot,
    rng,
    standardized,
    table,
    texts,
    windows,
)
from ..program import compiled
from .parts import BINARY, CATEGORICAL, SPARSE, pair


@pair("unscaled", "classes")
def passenger_table_with_ids(fixed):
    """Ticket numbers and fares go in raw."""
    r, n = rng(), 900
    sex, deck, age, fare = (
        r.integers(0, 2, n),
        r.integers(1, 4, n),
        r.uniform(1, 75, n),
        r.lognormal(3, 1, n),
    )
    x = floats(np.c_[deck, r.permutation(n), sex, age, r.integers(1000, 350000, n), fare])
    y = (2.5 * sex - deck - 0.02 * age + 1.3 + r.normal(0, 0.6, n) > 0).astype(int)
    return compiled(
        [
            layers.Dense(128),
            layers.Activation("relu"),
            layers.Dropout(0.5),
            layers.Dense(2),
            layers.Activation("softmax"),
        ],
        standardized(x) if fixed else x,
        one_hot(y),
        "adam",
        CATEGORICAL,
    )


@pair("unscaled", "classes")
def raw_columns_into_tanh(fixed):
    """Columns in the hundreds go into tanh layers."""
    x, y = bundled("wine")
    u = {"kernel_initializer": "random_uniform"}
    return compiled(
        [
            layers.Dense(64, **u),
            layers.Activation("tanh"),
            layers.Dropout(0.5),
            layers.Dense(64, **u),
            layers.Activation("tanh"),
            layers.Dropout(0.5),
            layers.Dense(3, "softmax", **u),
        ],
        standardized(x) if fixed else x,
        one_hot(y),
        optimizers.SGD(0.1, momentum=0.9, nesterov=True),
        "mse",
    )


@pair("unscaled", "classes")
def three_raw_columns(fixed):
    """Three columns with large offsets go into a narrow network."""
    x, y = table(d=3)
    u = {"kernel_initializer": "random_uniform"}
    return compiled(
        [
            layers.Dense(12, "relu", **u),
            layers.Dense(3, "relu", **u),
            layers.Dense(1, "sigmoid", **u),
        ],
        x if fixed else floats(x * [4, 900, 0.3] + [2010, 41000, 7]),
        floats(y),
        "adam",
        BINARY,
        "acc",
    )


@pair("unscaled", "classes")
def pixels_to_255(fixed):
    """Pixels are not divided by 255 before momentum SGD."""
    x, y = digits((8, 8, 1))
    return compiled(
        [
            layers.Conv2D(16, 3, activation="relu"),
            layers.MaxPooling2D(),
            layers.Dropout(0.25),
            layers.Flatten(),
            layers.Dense(48, "relu"),
            layers.Dropout(0.5),
            layers.Dense(10, "softmax"),
        ],
        x if fixed else np.round(x * 255),
        one_hot(y),
        optimizers.SGD(0.02, momentum=0.9),
        CATEGORICAL,
    )


@pair("unscaled", "classes")
def pixels_divided_twice(fixed):
    """Pixels are divided by 255 in the loader and again in the model."""
    x, y = digits((8, 8, 1))
    return compiled(
        [
            layers.Rescaling(1 / 255),
            layers.Conv2D(12, 3, activation="relu"),
            layers.MaxPooling2D(),
            layers.Flatten(),
            layers.Dense(32, "relu"),
            layers.Dense(10, "softmax"),
        ],
        x * 255 if fixed else x,
        y,
        optimizers.SGD(0.01, momentum=0.9),
        SPARSE,
    )


@pair("unscaled", "values")
def prices_in_dollars(fixed):
    """Inputs are standardised, but the targets stay in the hundreds of thousands."""
    x, y = houses()
    return compiled(
        [
            layers.Dense(32, "relu", kernel_initializer="random_normal"),
            layers.Dense(16, "relu"),
            layers.Dense(1),
        ],
        standardized(x),
        standardized(y) if fixed else y,
        "adam",
        "mean_squared_error",
        "mae",
    )


@pair("unscaled", "values")
def share_price_lstm(fixed):
    """Raw prices go into, and are asked of, an LSTM."""
    x, y = windows(t=6)
    x, y = 1400 + 120 * x, 1400 + 120 * y
    if fixed:
        lo, span = x.min(), np.ptp(x)
        x, y = (x - lo) / span, (y - lo) / span
    return compiled(
        [layers.LSTM(24), layers.Dropout(0.1), layers.Dense(1)], x, y, optimizers.Adam(3e-3), "mse"
    )


@pair("unscaled", "values")
def fourth_power(fixed):
    """Inputs to 100 and targets to 1e8."""
    x = floats(rng().uniform(-100, 100, (2000, 1)))
    y = x**4
    return compiled(
        [layers.Dense(50, "sigmoid"), layers.Dense(50, "elu"), layers.Dense(1)],
        standardized(x) if fixed else x,
        standardized(y) if fixed else y,
        optimizers.Adam(0.01),
        "mse",
        None,
    )


@pair("unscaled", "values")
def raw_houses_with_sgd(fixed):
    """Raw areas and years with plain SGD overflow at once."""
    x, y = houses()
    return compiled(
        [layers.Dense(20, "relu"), layers.Dense(1)],
        standardized(x) if fixed else x,
        y / 1e5,
        "sgd",
        "mse",
        "mae",
    )


@pair("no_signal", "classes")
def features_from_shuffled_generator(fixed):
    """Features come from a shuffling generator, labels in folder order."""
    x, y = digits()
    order = np.argsort(y, kind="stable")
    x, y = floats(np.maximum((x[order] - 0.3) @ rng().normal(0, 0.3, (64, 48)), 0)), y[order]
    if not fixed:
        x = rng(1).permutation(x)
    return compiled(
        [layers.Dense(64, "relu"), layers.Dropout(0.5), layers.Dense(10, "softmax")],
        x,
        one_hot(y),
        "rmsprop",
        CATEGORICAL,
    )


@pair("no_signal", "values")
def files_in_text_order(fixed):
    """Files are listed as 1, 10, 100 while labels are in number order."""
    x, _, c = boxes(1500)
    order = sorted(range(len(x)), key=int if fixed else str)
    return compiled(
        [
            layers.Conv2D(8, 3, strides=2, activation="relu"),
            layers.Flatten(),
            layers.Dense(32, "relu"),
            layers.Dense(4),
        ],
        x[order],
        c,
        "adam",
        "mse",
        "mae",
    )


@pair("no_signal", "classes")
def reviews_shuffled_alone(fixed):
    """Texts and labels are shuffled by two separate calls."""
    x, y = texts(4000)
    a, b = rng(1).permutation(4000), rng(2).permutation(4000)
    return compiled(
        [
            layers.Embedding(200, 16),
            layers.GlobalAveragePooling1D(),
            layers.Dense(16, "relu"),
            layers.Dense(1, "sigmoid"),
        ],
        x[a],
        floats(y[a if fixed else b]),
        "adam",
        BINARY,
    )


@pair("no_signal", "values")
def reshape_for_transpose(fixed):
    """A features-by-rows matrix is reshaped where it had to be transposed."""
    x, y = friedman()
    stored = np.ascontiguousarray(standardized(x).T)
    x = stored.T.copy() if fixed else stored.reshape(x.shape)
    return compiled(
        [layers.Dense(40, "tanh"), layers.Dense(20, "relu"), layers.Dense(1)],
        x,
        standardized(y),
        optimizers.Adamax(4e-3),
        "mse",
    )


@pair("nonfinite", "classes")
def gaps_in_a_column(fixed):
    """A few cells of the table are missing."""
    x, y = table()
    x[rng().random(len(x)) < 0.01, 3] = np.nan
    return compiled(
        [
            layers.Dense(32, "relu"),
            layers.BatchNormalization(),
            layers.Dropout(0.2),
            layers.Dense(2, "softmax"),
        ],
        np.nan_to_num(x) if fixed else x,
        one_hot(y),
        "adam",
        CATEGORICAL,
    )


@pair("nonfinite", "classes")
def constant_column_standardised(fixed):
    """Standardising divides by the zero spread of a constant column."""
    x, y = digits((8, 8))
    with np.errstate(all="ignore"):
        x = floats((x - x.mean(0)) / (x.std(0) + (1e-6 if fixed else 0)))
    return compiled([layers.SimpleRNN(32), layers.Dense(10, "softmax")], x, y, "rmsprop", SPARSE)


@pair("nonfinite", "values")
def shifted_target_ends_in_nan(fixed):
    """Shifting a series to make the target leaves NaN in its last row."""
    x, y = windows(t=5)
    y[-1] = np.nan
    if fixed:
        x, y = x[:-1], y[:-1]
    return compiled([layers.GRU(12), layers.Dense(1)], x, y, "adam", "mse", "mae")


@pair("nonfinite", "classes")
def distance_without_epsilon(fixed):
    """The root of a zero distance has no finite slope."""
    x, y = digits()
    r = rng()
    other = np.array(
        [r.choice(np.flatnonzero(y == c)) if r.random() < 0.5 else r.integers(len(y)) for c in y]
    )
    other[::150] = np.arange(len(y))[::150]
    tower = keras.Sequential([layers.Dense(48, "relu"), layers.Dense(16)])
    a, b = keras.Input((64,)), keras.Input((64,))
    floor = 1e-7 if fixed else 0.0
    d = layers.Lambda(
        lambda v: ops.sqrt(ops.sum(ops.square(v[0] - v[1]), 1, keepdims=True) + floor),
        output_shape=(1,),
    )([tower(a), tower(b)])

    def contrastive(t, p):
        return ops.mean((1 - t) * p * p + t * ops.square(ops.relu(1 - p)))

    return compiled(
        keras.Model([a, b], d),
        [x, x[other]],
        floats(y != y[other])[:, None],
        "rmsprop",
        contrastive,
        None,
    )


@pair("nonfinite", "values")
def own_log_error(fixed):
    """A hand-written logarithmic error takes the log of negative predictions."""
    x, y = friedman()

    def rmsle(t, p):
        p = ops.maximum(p, 1e-7) if fixed else p
        return ops.sqrt(ops.mean(ops.square(ops.log(p + 1) - ops.log(t + 1))))

    return compiled(
        [
            layers.Dense(48, "relu", kernel_initializer="he_normal"),
            layers.Dense(1, kernel_initializer="he_normal"),
        ],
        standardized(x),
        y[:, None] / 5,
        optimizers.Adam(5e-3),
        rmsle,
        None,
    )
