import re

import keras
import numpy as np
import pytest
from diagnosis_helpers import (
    IDS,
    SPARSE,
    VALUES,
    X,
    accusations,
    accused,
    classifier,
    kinds,
    mlp,
    train,
)
from helpers import on_one_backend
from keras import layers, optimizers

import keras_gradcb as gradcb


@on_one_backend
@pytest.mark.parametrize(
    ("optimizer", "rate", "word"),
    [
        ("Adam", 1e-6, "low"),
        ("Adadelta", 1e-3, "low"),
        ("Adam", 3.0, "high"),
        ("SGD", 30.0, "high"),
    ],
)
def test_a_wrong_rate_is_named_with_one_that_trains(optimizer, rate, word):
    model = classifier(getattr(optimizers, optimizer)(rate))
    finding = accused(model, X, IDS, trial_steps=30)[0]
    assert finding.kind == "learning_rate" and f"far too {word}" in finding.message
    fixed = classifier(eval(re.search("`(.*)`", finding.advice)[1], {"keras": keras}))
    assert train(fixed, X, IDS, 8)[-1] < 0.5 * np.log(4)


@on_one_backend
@pytest.mark.parametrize(
    "rate", [1e-3, optimizers.schedules.CosineDecay(0.0, 99, 0, "", 0.01, 1e5)]
)
def test_a_typical_rate_and_a_warm_up_are_left_alone(rate):
    diagnosis = gradcb.diagnose(classifier(optimizers.Adam(rate)), X, IDS, trial_steps=30)
    assert diagnosis.findings == () and "at the model's own rate" in diagnosis.scope


@on_one_backend
@pytest.mark.parametrize(("rate", "advice"), [(1e-7, "Raise it."), (2e-5, "Raise it, or train")])
def test_a_rate_that_is_too_low_gets_no_fix_that_lowers_it(rate, advice, tmp_path):
    callbacks = gradcb.GradientTensorBoard(tmp_path), gradcb.GradientDiagnosis(verbose=0)
    train(classifier(optimizers.Adam(rate)), X, IDS, 8, *callbacks)
    text = " ".join(str(gradcb.read_log(tmp_path)).split())
    assert "1. Warning: learning_rate" in text and advice in text
    assert "Lower the" not in text and "model.compile" not in text


class Unclonable(layers.Dense):
    def get_config(self):
        raise NotImplementedError


@on_one_backend
@pytest.mark.parametrize("dense", [layers.Dense, Unclonable])
def test_a_diverged_model_is_tried_from_fresh_weights_or_said_not_to_clone(dense):
    model = mlp(first=[dense(32, "relu")], optimizer=optimizers.SGD(0.6))
    assert np.isnan(train(model, X, VALUES)[-1])
    diagnosis = gradcb.diagnose(model, X, VALUES, trial_steps=30)
    if dense is Unclonable:
        assert "cannot be cloned" in diagnosis.scope
        assert kinds(accusations(diagnosis)) == ["nonfinite"]
    else:
        assert "already diverged" in diagnosis.findings[0].message and diagnosis.trials[-1].fresh


@on_one_backend
def test_a_mismatch_comes_before_the_rate_that_it_makes_look_low():
    twice = mlp(4, "softmax", layers.Softmax(), loss=SPARSE, optimizer=optimizers.SGD(1e-3))
    assert kinds(accused(twice, X, IDS, trial_steps=30)) == ["loss_mismatch", "learning_rate"]
    hopeless = gradcb.diagnose(mlp(1, "sigmoid"), X, 50 + VALUES, trial_steps=30)
    assert len(hopeless.trials) == 1 and "No other rate was tried" in hopeless.scope


@on_one_backend
def test_large_inputs_that_a_trial_copes_with_are_only_noted():
    model = classifier(optimizers.Adam(0.01))
    assert kinds(accused(model, 40 * X, IDS)) == ["unscaled"]
    assert accused(model, 40 * X, IDS, trial_steps=30) == []
