import keras
import pytest
from helpers import on_one_backend
from keras import layers, ops
from layer_stacks import Sides, X, Y, dense, only, stack, verdict

import keras_gradcb as gradcb


@pytest.mark.parametrize("function", [ops.stop_gradient, ops.round])
def test_cut_is_named(function):
    cut = layers.Lambda(function, output_shape=(16,), name="cut")
    finding = only(stack(*dense(2, "tanh"), cut))
    assert (finding.kind, finding.severity, finding.layer) == ("disconnected", "problem", "cut")
    assert "'d1' and 1 layer before it" in finding.message


def test_loss_without_any_gradient():
    model = stack(*dense(1, "tanh"), loss=lambda y, p: ops.cast(p > y, "float32"))
    assert verdict(gradcb.diagnose(model, X, Y)) == [("disconnected", "problem", "head")]


def test_layer_that_is_never_called():
    class Forgetful(keras.Model):
        def __init__(self):
            super().__init__()
            self.used, self.spare = layers.Dense(1), layers.Dense(1, name="spare")
            self.spare.build((None, 8))

        def call(self, x):
            return self.used(x)

    model = Forgetful()
    model.compile("adam", "mse")
    assert verdict(gradcb.diagnose(model, X, Y)) == [("disconnected", "problem", "spare")]


@on_one_backend
def test_an_averaged_copy_is_not_a_forgotten_layer():
    model = Sides(stack(), lambda x: None)
    model.average = keras.models.clone_model(model.net)
    assert not gradcb.diagnose(model, X, Y).findings


@on_one_backend
def test_an_output_of_integers():
    to_class = layers.Lambda(lambda x: keras.ops.argmax(x, axis=-1, keepdims=True))
    model = keras.Sequential([keras.Input(X.shape[1:]), layers.Dense(4), to_class])
    model.compile("sgd", "mse")
    assert gradcb.diagnose(model, X, Y[:, :1]).findings[0].kind == "disconnected"
