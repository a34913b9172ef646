"""Training after a survey is bit for bit the training without one."""

import functools

import keras
import numpy as np
import pytest

import keras_gradcb as gradcb

X, Y = np.split(np.random.default_rng(0).normal(size=(24, 4)).astype("float32"), [3], axis=1)


class Noisy(keras.Model):
    """Has no variables, and no dropout layer to draw a seed for, until it is first called."""

    def build(self):
        self.inner = keras.Sequential(stateful_layers())

    def call(self, x, training=False):
        return self.inner(x, training=training)


class UnseededNoise(keras.Layer):
    def call(self, x):
        return x + keras.random.normal(keras.ops.shape(x))


def stateful_layers():
    layers = keras.layers
    return [layers.Dense(4), layers.BatchNormalization(), layers.Dropout(0.5), layers.Dense(1)]


def built():
    return keras.Sequential([keras.Input([3]), *stateful_layers()])


def unbuilt():
    return Noisy()


def unseeded():
    # Keras makes its global generator on first use.
    if keras.backend.backend() == "jax":
        pytest.skip("JAX cannot trace a draw from the global generator.")
    return keras.Sequential([UnseededNoise(), keras.layers.Dense(1)])


class Augmented(keras.utils.PyDataset):
    """Draws from NumPy's generator, and fails at its fourth batch."""

    num_batches = 5

    def __getitem__(self, index):
        if index == 3:
            raise OSError("The disk is gone.")
        return X[:8] + np.random.normal(size=(8, 3)).astype("float32"), Y[:8]


def survey(model):
    gradcb.survey_gradients(model, X, Y, batch_size=8, verbose=0)


def failing_survey(model):
    with pytest.raises(Exception, match="The disk is gone"):
        gradcb.survey_gradients(model, Augmented(), verbose=0)


def train(make_model, interlude):
    keras.backend.clear_session(free_memory=False)
    keras.utils.set_random_seed(0)
    model = make_model()
    model.compile("adam", "mse", metrics=["mae"])
    outcome = []
    for _ in range(2):
        interlude(model)
        if outcome:
            outcome.append(model.get_metrics_result())
        outcome.append(model.fit(X, Y, batch_size=8, verbose=0).history)
    return [*outcome, [v.numpy() for v in model.variables + model.optimizer.variables]]


@functools.cache
def train_without_survey(make_model):
    return train(make_model, lambda model: None)


@pytest.mark.parametrize(
    ("make_model", "interlude"),
    [(built, survey), (built, failing_survey), (unbuilt, survey), (unseeded, survey)],
)
def test_training_is_bit_identical(make_model, interlude):
    np.testing.assert_equal(train(make_model, interlude), train_without_survey(make_model))
