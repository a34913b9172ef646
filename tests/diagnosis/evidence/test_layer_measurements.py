import pickle

import keras
import numpy as np
import pytest
from helpers import on_one_backend
from keras import layers
from layer_stacks import Sides, X, Y, stack

import keras_gradcb as gradcb


def test_measurements_equal_numpy():
    model = stack(layers.Dense(16, "relu", name="a"))
    kernel, _, head_kernel, _ = model.get_weights()
    bias = np.float32([-50] * 4 + [0] * 12)
    model.weights[1].assign(bias)
    hidden = np.maximum(X @ kernel + bias, 0)
    error = hidden @ head_kernel - Y
    diagnosis = gradcb.diagnose(model, X, Y)
    first, head = diagnosis.layers
    assert diagnosis.healthy and diagnosis.loss == pytest.approx(np.mean(error**2), rel=1e-4)
    assert (first.name, first.activation, first.dead, head.inputs) == ("a", "relu", 0.25, ("a",))
    assert first.output_rms == pytest.approx(np.sqrt(np.mean(hidden**2)), rel=1e-4)
    expected = np.linalg.norm(2 * error / len(X) @ head_kernel.T)
    assert first.gradient_norm == pytest.approx(expected, rel=1e-4)
    assert pickle.loads(pickle.dumps(diagnosis)) == diagnosis


def test_loss_scale_that_overflows_is_lowered_and_taken_out():
    model = stack(*(layers.Dense(16, "tanh", dtype="mixed_float16") for _ in range(2)))
    plain = gradcb.diagnose(model, X, Y)
    scaler = keras.optimizers.LossScaleOptimizer(keras.optimizers.Adam(), initial_scale=2.0**24)
    model.compile(scaler, "mse")
    scaled = gradcb.diagnose(model, X, Y)
    assert not scaled.findings
    for ours, theirs in zip(scaled.layers, plain.layers, strict=True):
        assert ours.gradient_norm == pytest.approx(theirs.gradient_norm, rel=0.01)


@on_one_backend
def test_a_second_pass_is_not_fed_by_the_first():
    net = stack()
    first, second = gradcb.diagnose(Sides(net, lambda x: net(2 * x)), X, Y).layers
    assert first.inputs == second.inputs == ()
