"""Outputs, losses and targets that do not fit each other."""

import keras
from keras import layers, ops, optimizers

from ..data import (
    boxes,
    bundled,
    digits,
    floats,
    friedman,
    standardized,
    table,
    tags,
    texts,
    windows,
)
from ..program import compiled
from .parts import BINARY, CATEGORICAL, SPARSE, logit_bce, pair


@pair("loss_mismatch", "classes")
def softmax_of_one_unit(fixed):
    """A softmax over a single unit is always 1."""
    x, y = table(d=20)
    return compiled(
        [
            layers.Dense(50, "relu"),
            layers.Dropout(0.2),
            layers.Dense(50),
            layers.Activation("relu"),
            layers.Dropout(0.2),
            layers.Dense(1),
            layers.Activation("sigmoid" if fixed else "softmax"),
        ],
        x,
        floats(y),
        optimizers.RMSprop(),
        BINARY,
    )


@pair("loss_mismatch", "classes")
def categorical_loss_on_one_unit(fixed):
    """Categorical cross-entropy is given one sigmoid unit."""
    x, y = texts()
    return compiled(
        [
            layers.Embedding(200, 16),
            layers.Conv1D(16, 3, activation="relu"),
            layers.GlobalMaxPooling1D(),
            layers.Dropout(0.3),
            layers.Dense(1, "sigmoid"),
        ],
        x,
        floats(y)[:, None],
        "adam",
        BINARY if fixed else CATEGORICAL,
    )


@pair("loss_mismatch", "classes")
def topics_into_binary_head(fixed):
    """A two-class network is reused for many classes."""
    x, y = texts(t=8, k=5)
    return compiled(
        [
            layers.Embedding(200, 16),
            layers.GRU(16),
            layers.Dropout(0.2),
            layers.Dense(5, "softmax") if fixed else layers.Dense(1),
        ],
        x,
        y,
        optimizers.Adam(2e-3),
        SPARSE if fixed else logit_bce(),
    )


@pair("loss_mismatch", "classes")
def labels_one_and_two(fixed):
    """The two classes are coded 1 and 2 under binary cross-entropy."""
    x, y = bundled("breast_cancer")
    return compiled(
        [
            layers.Dense(16, "relu", kernel_initializer="random_uniform"),
            layers.Dense(8, "relu"),
            layers.Dense(1),
        ],
        standardized(x),
        floats(y if fixed else y + 1),
        "nadam",
        logit_bce(),
    )


@pair("loss_mismatch", "classes")
def masks_of_255(fixed):
    """Segmentation masks are left at 0 and 255 under a hand-written Dice loss."""
    x, m, _ = boxes()

    def dice(t, p):
        return -(2 * ops.sum(t * p) + 1) / (ops.sum(t) + ops.sum(p) + 1)

    return compiled(
        [
            layers.Conv2D(8, 3, padding="same", activation="relu"),
            layers.Conv2D(8, 3, padding="same", activation="relu"),
            layers.Conv2D(1, 1, activation="sigmoid"),
        ],
        x,
        m if fixed else m * 255,
        optimizers.Adam(1e-3),
        dice,
    )


@pair("loss_mismatch", "values")
def sigmoid_on_regression(fixed):
    """A sigmoid cannot reach targets that lie between 1 and 28."""
    x, y = friedman()
    return compiled(
        [
            layers.Dense(64, "relu"),
            layers.Dropout(0.1),
            layers.Dense(32, "relu"),
            layers.Dense(1, None if fixed else "sigmoid"),
        ],
        standardized(x),
        y,
        optimizers.RMSprop(3e-3),
        "mse",
    )


@pair("loss_mismatch", "values")
def relu_on_signed_series(fixed):
    """A ReLU output cannot give the negative half of a series."""
    x, y = windows()
    return compiled(
        [layers.SimpleRNN(16), layers.Dense(1, None if fixed else "relu")],
        x,
        y,
        "adam",
        "mae",
        "mse",
    )


@pair("loss_mismatch", "classes")
def logits_taken_for_probabilities(fixed):
    """The last layer gives logits, but the loss is named by a string."""
    x, y = digits((8, 8, 1))
    return compiled(
        [
            layers.Conv2D(12, 3, activation="relu"),
            layers.MaxPooling2D(),
            layers.Flatten(),
            layers.Dense(32, "relu"),
            layers.Dense(10),
        ],
        x,
        y,
        "adam",
        keras.losses.SparseCategoricalCrossentropy(from_logits=True) if fixed else SPARSE,
    )


@pair("loss_mismatch", "classes")
def class_numbers_under_mse(fixed):
    """Softmax outputs are compared with class numbers by squared error."""
    x, y = digits((8, 8))
    return compiled(
        [layers.Flatten(), layers.Dense(64, "relu"), layers.Dense(10, "softmax")],
        x,
        y[:, None],
        "adam",
        SPARSE if fixed else "mse",
    )


@pair("loss_mismatch", "classes")
def softmax_for_many_tags(fixed):
    """Rows have several tags, but the head is a softmax with the categorical loss."""
    x, y = tags()
    return compiled(
        [
            layers.Dense(64, "relu"),
            layers.Dropout(0.1),
            layers.Dense(6, "sigmoid" if fixed else "softmax"),
        ],
        x,
        y,
        optimizers.SGD(0.02, momentum=0.9, nesterov=True),
        BINARY if fixed else CATEGORICAL,
    )


@pair("loss_mismatch", "values")
def standardised_autoencoder_with_bce(fixed):
    """Cross-entropy is asked to rebuild standardised columns."""
    x = standardized(bundled("breast_cancer")[0])
    return compiled(
        [
            layers.Dense(24, "relu"),
            layers.Dense(10, "relu"),
            layers.Dense(24, "relu"),
            layers.Dense(30),
        ],
        x,
        x.copy(),
        "adam",
        "mse" if fixed else logit_bce(),
        None,
    )


@pair("loss_mismatch", "values")
def own_loss_broadcasts(fixed):
    """A hand-written loss subtracts a row from a column, so the mean is the best answer."""
    x, y = friedman()

    def squared(t, p):
        t = ops.reshape(t, (-1, 1) if fixed else (-1,))
        return ops.mean(ops.square(t - p))

    return compiled(
        [layers.Dense(48, "elu"), layers.Dense(24, "elu"), layers.Dense(1)],
        standardized(x),
        standardized(y),
        "adam",
        squared,
        "mae",
    )


@pair("loss_mismatch", "classes")
def overlap_minimised(fixed):
    """The overlap score itself is passed as the loss, and so is driven to zero."""
    x, m, _ = boxes()

    def jaccard(t, p):
        both = ops.sum(t * p, (1, 2, 3))
        score = (both + 1) / (ops.sum(t + p, (1, 2, 3)) - both + 1)
        return 1 - score if fixed else score

    return compiled(
        [
            layers.Conv2D(6, 3, padding="same"),
            layers.BatchNormalization(),
            layers.ReLU(),
            layers.Conv2D(1, 3, padding="same", activation="sigmoid"),
        ],
        x,
        m,
        "adam",
        jaccard,
    )
