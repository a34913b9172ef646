"""The `imbalance` finding of `diagnose`."""

import re

import keras
import numpy as np
import pytest
from diagnosis_helpers import IDS, SPARSE, VALUES, X, accusations, accused, build, kinds, train
from helpers import on_one_backend
from keras import layers, ops

import keras_gradcb as gradcb

Y = {"kind": IDS, "amount": 5000 + 1000 * VALUES}


def heads(**options):
    inputs = keras.Input([6])
    trunk = layers.Dense(32, "relu")(layers.Dense(32, "relu")(inputs))
    outputs = {
        "kind": layers.Dense(4, "softmax", name="kind")(trunk),
        "amount": layers.Dense(1, name="amount")(trunk),
    }
    model = keras.Model(inputs, outputs, name="m")
    model.compile(keras.optimizers.Adam(0.01), {"kind": SPARSE, "amount": "mse"}, **options)
    return model


def imbalances(*arguments):
    return [f for f in gradcb.diagnose(*arguments).findings if f.kind == "imbalance"]


def test_a_swamped_head_is_named_and_its_advice_fixes_it():
    model = heads()
    first = accused(model, X, Y)[0]
    assert (first.kind, first.severity, first.layer) == ("imbalance", "problem", "kind")
    exec(re.search(r"`(model\.compile.*)`", first.advice)[1], {"model": model})
    assert not imbalances(model, X, Y)
    train(model, X, Y, 4)
    assert np.mean(model.predict(X, verbose=0)["kind"].argmax(axis=1) == IDS) > 0.75


@on_one_backend
def test_after_a_failed_fit_and_in_the_callback():
    model, watch = heads(), gradcb.GradientDiagnosis(verbose=0)
    train(model, X, Y, 3, watch)
    assert "imbalance" in kinds(accusations(watch.diagnosis))
    (finding,) = imbalances(model, X, Y)
    assert finding.layer == "kind" and "fresh weights" in finding.advice


def decayed(factor):
    body = [
        layers.Dense(units, activation, kernel_regularizer=keras.regularizers.L2(factor))
        for units, activation in [(32, "relu"), (32, "relu"), (4, "softmax")]
    ]
    return build(*body, loss=SPARSE, optimizer=keras.optimizers.Adam(0.01))


@on_one_backend
@pytest.mark.parametrize("epochs", [0, 10])
def test_a_regularizer_that_swamps_the_data_and_a_typical_one(epochs):
    strong, usual = decayed(1.0), decayed(1e-3)
    if epochs:
        assert train(strong, X, IDS, epochs)[-1] > 1.3 > 0.5 > train(usual, X, IDS, epochs)[-1]
    first = accused(strong, X, IDS)[0]
    assert (first.kind, first.layer is None) == ("imbalance", False)
    assert "regularizers' factors" in first.advice
    assert not accused(usual, X, IDS)


class Anchored(keras.Sequential):
    offset = 0.0

    def compute_loss(self, x, y, y_pred, sample_weight=None, training=True):
        anchor = ops.mean((self(ops.zeros_like(x[:1])) - self.offset) ** 2)
        fit = ops.mean((y_pred - y) ** 2)
        return 1000 * gradcb.loss_term("fit", fit) + gradcb.loss_term("anchor", anchor)


@on_one_backend
@pytest.mark.parametrize(("offset", "is_swamped"), [(1e-3, False), (1.0, True)])
def test_a_term_that_is_small_because_it_is_solved_does_not_count(offset, is_swamped):
    model = Anchored([keras.Input([6]), layers.Dense(16, "tanh"), layers.Dense(1)])
    model.offset = offset
    model.compile("adam")
    norms = gradcb.loss_gradients(model, X, VALUES).norms
    assert norms["fit"] > 100 * norms["anchor"] > 0
    found = imbalances(model, X, VALUES)
    assert [(f.layer, "weight of 'fit'" in f.advice) for f in found] == [(None, True)] * is_swamped


class Sampling(layers.Layer):
    def __init__(self):
        super().__init__()
        self.seeds = keras.random.SeedGenerator(0)

    def call(self, mean, log_variance):
        divergence = (mean**2 + ops.exp(log_variance) - 1 - log_variance) / 2
        self.add_loss(0.1 * ops.mean(divergence))
        noise = keras.random.normal(ops.shape(mean), seed=self.seeds)
        return mean + ops.exp(log_variance / 2) * noise


@on_one_backend
def test_a_variational_autoencoder_is_left_in_peace():
    inputs = keras.Input([6])
    hidden = layers.Dense(32, "relu")(inputs)
    code = Sampling()(layers.Dense(6)(hidden), layers.Dense(6)(hidden))
    model = keras.Model(inputs, layers.Dense(6)(layers.Dense(32, "relu")(code)))
    model.compile(keras.optimizers.Adam(0.01), "mse")
    assert not imbalances(model, X, X)
    assert train(model, X, X, 10)[-1] < 0.3
    assert not imbalances(model, X, X)
