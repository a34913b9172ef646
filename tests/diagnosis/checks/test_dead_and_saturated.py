import keras
import numpy as np
import pytest
from helpers import on_one_backend
from keras import layers, ops
from layer_stacks import NEGATIVE, Residual, Sides, X, Y, dense, only, stack, verdict

import keras_gradcb as gradcb


def test_dead_layer_in_a_nested_model_gives_one_finding():
    first, _, third = dense(3, "relu")
    body = [first, layers.Dense(16, "relu", bias_initializer=NEGATIVE, name="off"), third]
    finding = only(stack(keras.Sequential([keras.Input([8]), *body], name="encoder")))
    assert (finding.kind, finding.severity, finding.layer) == ("dead", "problem", "encoder/off")
    assert "-20" in finding.advice


@pytest.mark.parametrize(("function", "kind"), [(ops.relu, "dead"), (ops.tanh, "saturated")])
def test_activation_in_a_layers_own_code(function, kind):
    class Block(layers.Layer):
        def __init__(self):
            super().__init__(name="block")
            self.inner = layers.Dense(4, bias_initializer=NEGATIVE, name="inner")

        def call(self, x):
            return function(self.inner(x))

    finding = only(stack(Block()))
    assert (finding.kind, finding.severity, finding.layer) == (kind, "problem", "block/inner")


def test_dead_residual_branch_is_only_a_warning():
    branch = [layers.Dense(8), layers.Dense(8, "relu", bias_initializer=NEGATIVE, name="off")]
    model = stack(layers.Dense(8), Residual(*branch, layers.Dense(8), name="block"))
    assert verdict(gradcb.diagnose(model, X, Y)) == [("dead", "warning", "block/off")]


@pytest.mark.parametrize(("sign", "healthy"), [(1, True), (-1, False)], ids=["right", "wrong"])
def test_saturated_output_is_a_problem_only_when_wrong(sign, healthy):
    model = stack(head=layers.Dense(1, "sigmoid", name="head"))
    model.weights[0].assign(np.eye(8, 1) * 50 * sign)
    x = np.sign(X)
    diagnosis = gradcb.diagnose(model, x, np.float32(x[:, :1] > 0))
    assert verdict(diagnosis) == ([] if healthy else [("saturated", "problem", "head")])


@on_one_backend
def test_a_layer_that_is_alive_in_another_call_is_not_dead():
    net = stack(layers.Dense(4, "relu", kernel_initializer="ones"))
    assert not gradcb.diagnose(Sides(net, lambda x: net(-x)), abs(X) / 8, Y).findings
