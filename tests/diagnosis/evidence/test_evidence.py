import keras
import numpy as np
import pytest
from diagnosis_helpers import VALUES, X, build, mlp, train
from helpers import assert_same, on_one_backend, state
from keras import layers

import keras_gradcb as gradcb


def test_its_fields_equal_the_closed_form_of_a_linear_model():
    model = build(layers.Dense(1, name="line"), optimizer=keras.optimizers.SGD(0.25))
    kernel, bias = model.get_weights()
    evidence = gradcb.Evidence(model, X[:32], VALUES[:32])
    residual = X[:32] @ kernel + bias - VALUES[:32]
    gradient = np.append(X[:32].T @ residual, residual.sum()) * 2 / 32

    np.testing.assert_array_equal(evidence.x, X[:32])
    np.testing.assert_array_equal(evidence.y, VALUES[:32])
    assert evidence.loss == pytest.approx(np.mean(residual**2), rel=1e-5)
    assert evidence.gradient_norm == pytest.approx(np.linalg.norm(gradient), rel=1e-5)
    assert evidence.error == pytest.approx(np.mean(residual**2) / VALUES[:32].var(), rel=1e-5)
    (output,) = evidence.outputs
    np.testing.assert_allclose(output.y_pred - output.y_true, residual, atol=1e-5)
    assert output.layer == evidence.layers[0].name == "line" and evidence.learning_rate == 0.25
    assert evidence.origin is evidence.initial is evidence.trial is evidence.history is None


@on_one_backend
def test_it_measures_only_when_asked_and_only_once():
    calls = []
    model = mlp(first=[layers.Lambda(lambda x: calls.append(1) or x, output_shape=(6,))])
    calls.clear()
    evidence = gradcb.Evidence(model, X, VALUES, trial_steps=5)
    assert evidence.learning_rate > 0 and not calls
    assert evidence.loss > 0 and (steps := len(calls))
    assert evidence.layers and evidence.outputs and len(calls) == steps
    assert evidence.trial.runs and len(calls) > steps + 5


@on_one_backend
def test_it_is_read_only():
    evidence = gradcb.Evidence(mlp(), X, VALUES)
    for field in "model", "loss", "outputs", "new":
        with pytest.raises(AttributeError, match="read-only"):
            setattr(evidence, field, None)
    with pytest.raises(ValueError, match="read-only"):
        evidence.outputs[0].y_pred[:] = 0
    evidence.x[:] = 0
    assert evidence.x.any()


def test_the_initial_evidence_has_fresh_weights_and_leaves_the_trained_ones():
    model = build(layers.Dense(1, kernel_initializer="zeros"), optimizer="sgd")
    train(model, X, VALUES)
    before, evidence = state(model), gradcb.Evidence(model, X, VALUES, batch_size=256)
    assert evidence.initial.loss == pytest.approx(np.mean(VALUES**2), rel=1e-5)
    assert evidence.initial.weights_norm == 0 and evidence.loss < evidence.initial.loss
    assert_same(state(model), before)


@on_one_backend
def test_an_origin_has_the_row_numbers_of_the_users_array():
    x = X.copy()
    x[200:, 0] = np.nan
    rows = gradcb.Evidence(mlp(), x, VALUES, batch_size=32).origin.rows
    assert len(rows) == 7 and min(rows) >= 200


@on_one_backend
def test_the_rate_of_a_model_that_is_not_built_yet():
    model = keras.Sequential([layers.Dense(1)])
    model.compile(keras.optimizers.SGD(0.5), "mse")
    assert gradcb.Evidence(model, X, VALUES).learning_rate == 0.5
