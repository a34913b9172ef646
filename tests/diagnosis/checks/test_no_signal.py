import numpy as np
import pytest
from diagnosis_helpers import (
    IDS,
    X,
    accused,
    classifier,
    kinds,
    mlp,
    train,
)
from helpers import on_one_backend
from keras import optimizers

SHUFFLED = np.random.default_rng(1).permutation(IDS)


@on_one_backend
@pytest.mark.parametrize("epochs", [0, 20])
def test_labels_that_do_not_belong_to_their_inputs(epochs):
    model = classifier(optimizers.Adam(0.01))
    if epochs:
        train(model, X, SHUFFLED, epochs)
    assert kinds(accused(model, X, SHUFFLED, trial_steps=50)) == ["no_signal"]


@on_one_backend
def test_a_rare_class_is_too_little_to_test_for_a_signal():
    x = np.random.default_rng(0).normal(size=(1024, 6))
    model = mlp(1, "sigmoid", loss="bce", optimizer=optimizers.Adam(0.01))
    assert accused(model, x, np.arange(1024) % 50 == 0, trial_steps=50) == []


@on_one_backend
def test_a_signal_that_raw_inputs_drown_is_not_said_to_be_missing():
    raw = np.c_[X[:, :4], np.random.default_rng(0).uniform(1e3, 1e4, (256, 2))]
    found = kinds(accused(classifier(), raw, IDS, trial_steps=50))
    assert found[0] == "unscaled" and "no_signal" not in found
