import keras
import numpy as np
import pytest
from keras import layers
from layer_stacks import NEGATIVE, X, Y, hidden, stack
from sklearn import datasets

import keras_gradcb as gradcb


def real_data(name, standardized=False):
    x, y = getattr(datasets, f"load_{name}")(
        return_X_y=True, **({"scaled": False} if name == "diabetes" else {})
    )
    x = (x - x.mean(0)) / x.std(0) if standardized else x / 16 if name == "digits" else x
    order = np.random.default_rng(0).permutation(len(x))
    return x[order].astype("float32"), y[order, None].astype("float32")


def classifier(body, inputs, classes, optimizer="adam", **head):
    loss, head = "sparse_categorical_crossentropy", layers.Dense(classes, "softmax", **head)
    return stack(*body, optimizer=optimizer, loss=loss, shape=(inputs,), head=head)


def problems(diagnosis):
    return [finding.kind for finding in diagnosis.findings if finding.severity == "problem"]


def test_models_that_look_ill_and_train_on_real_data():
    def fast():
        return keras.optimizers.Adam(0.01)

    large_targets = stack(*hidden(2), optimizer=fast(), shape=(10,))
    assert problems(gradcb.diagnose(large_targets, *real_data("diabetes", True))) == []
    frozen_base = classifier(hidden(2, trainable=False), 64, 10, fast())
    assert problems(gradcb.diagnose(frozen_base, *real_data("digits"))) == []
    zero_head = classifier(hidden(2), 64, 10, kernel_initializer="zeros")
    assert problems(gradcb.diagnose(zero_head, *real_data("digits"))) == []


@pytest.mark.parametrize(("name", "kind"), [("diabetes", "exploding"), ("wine", "saturated")])
def test_unscaled_real_inputs(name, kind):
    if name == "diabetes":
        model = stack(*hidden(1), optimizer=keras.optimizers.SGD(0.01), shape=(10,))
    else:
        model = classifier(hidden(2, "tanh", 16), 13, 3, "sgd")
    diagnosis = gradcb.diagnose(model, *real_data(name))
    assert problems(diagnosis) == ["unscaled", kind]
    assert "inputs are unscaled" in diagnosis.findings[1].advice


def test_a_missing_value_in_real_data():
    x, y = real_data("breast_cancer", True)
    x[5, 3] = np.nan
    head = layers.Dense(1, "sigmoid")
    model = stack(*hidden(1, "tanh"), loss="binary_crossentropy", shape=(30,), head=head)
    assert problems(gradcb.diagnose(model, x, y)) == ["nonfinite"]


def test_faults_on_separate_branches_each_get_a_finding():
    inputs = keras.Input([8])
    left = layers.Dense(4, "relu", bias_initializer=NEGATIVE, name="left")(inputs)
    right = layers.Dense(4, "tanh", bias_initializer=NEGATIVE, name="right")(inputs)
    model = keras.Model(inputs, layers.Dense(1)(layers.Concatenate()([left, right])))
    model.compile("adam", "mse")
    diagnosis = gradcb.diagnose(model, X, Y)
    assert {(f.kind, f.layer) for f in diagnosis.findings} == {
        ("dead", "left"),
        ("saturated", "right"),
    }
    assert not diagnosis.healthy


def test_a_batch_needs_rows():
    with pytest.raises(ValueError, match="Received: batch_size=0"):
        gradcb.diagnose(stack(), X, Y, batch_size=0)
