import keras
import numpy as np
import pytest
from diagnosis_helpers import (
    IDS,
    VALUES,
    X,
    accused,
    classifier,
    kinds,
    mlp,
    train,
)
from helpers import on_one_backend
from keras import layers

import keras_gradcb as gradcb

PIXELS = (255 / (1 + np.exp(-X))).astype("float32")


@on_one_backend
@pytest.mark.parametrize(
    ("x", "words"),
    [
        (PIXELS, "RMS of 13"),
        (X * [1e4, 1, 1, 1, 1, 1], "own sizes run from"),
        (X * 1e-4, "differ by"),
        (X * [1, 1e-5, 1e-5, 1e-5, 1e-5, 1e-5], "drowns"),
    ],
    ids=["large", "one large", "tiny", "most tiny"],
)
def test_unscaled_inputs(x, words):
    finding = accused(classifier(), x, IDS)[0]
    assert (finding.kind, finding.layer, words in finding.message) == ("unscaled", None, True)
    normalization = layers.Normalization()
    normalization.adapt(x)
    assert "Normalization" in finding.advice
    assert accused(classifier(first=[normalization]), x, IDS) == []


@on_one_backend
def test_advice_names_the_scaling_layer_that_the_model_has():
    model = classifier(first=[layers.Rescaling(1 / 255, name="rescale")])
    assert accused(model, PIXELS, IDS) == []
    (finding,) = accused(model, PIXELS / 255, IDS)
    assert (finding.kind, finding.layer, "twice" in finding.message) == (
        "unscaled",
        "rescale",
        True,
    )
    (finding,) = accused(classifier(first=[layers.Normalization(name="norm")]), PIXELS, IDS)
    assert finding.layer == "norm" and finding.advice.startswith("Call `adapt(")


@on_one_backend
def test_large_numbers_that_do_no_harm():
    assert accused(classifier(first=[layers.BatchNormalization()]), PIXELS, IDS) == []
    tokens = [layers.Embedding(9000, 4), layers.Flatten()]
    assert accused(classifier(first=tokens), np.int32(PIXELS * 30), IDS) == []
    assert accused(mlp(), X, 300 + 100 * VALUES) == []


@on_one_backend
@pytest.mark.parametrize(
    ("options", "scale", "words"),
    [
        ({}, 1e5, "not of about 1"),
        ({}, 1e-6, "far less"),
        ({"hidden": "tanh"}, 500, "predicts one value"),
        ({"optimizer": "sgd"}, 500, "first step of SGD"),
    ],
)
def test_unscaled_targets(options, scale, words):
    (finding,) = accused(mlp(**options), X, scale * (3 + VALUES))
    assert finding.kind == "unscaled" and words in finding.message


@on_one_backend
def test_a_second_head_with_targets_in_the_thousands_is_not_exploding():
    inputs = keras.Input([6])
    hidden = layers.Dense(32, "relu")(layers.Dense(32, "relu")(inputs))
    model = keras.Model(inputs, [layers.Dense(4, "softmax")(hidden), layers.Dense(1)(hidden)])
    model.compile(keras.optimizers.Adam(0.02), ["sparse_categorical_crossentropy", "mse"])
    y = [IDS, 4000 + 500 * VALUES]
    assert kinds(accused(model, X, y)) == ["imbalance"]
    train(model, X, y, 15)
    diagnosis = gradcb.diagnose(model, X, y)
    assert max(record.output_rms for record in diagnosis.layers) > 2000
    assert {"exploding", "learning_rate"}.isdisjoint(kinds(diagnosis.findings))
