"""Stacks of layers for the tests of what goes wrong inside a model."""

import keras
import numpy as np
from custom_steps import Custom, apply, gradients_of
from keras import layers, ops

import keras_gradcb as gradcb

RNG = np.random.default_rng(0)
X = RNG.normal(size=(32, 8)).astype("float32")
Y = RNG.normal(size=(32, 1)).astype("float32")
NEGATIVE = keras.initializers.Constant(-20)


def stack(*body, optimizer="adam", loss="mse", shape=(8,), head=None):
    head = head or layers.Dense(1, name="head")
    model = keras.Sequential([keras.Input(shape), *body, head])
    model.compile(optimizer, loss)
    return model


def dense(count, activation, **options):
    return [layers.Dense(16, activation, name=f"d{i}", **options) for i in range(count)]


def verdict(diagnosis):
    return [(f.kind, f.severity, f.layer) for f in diagnosis.findings]


def only(model, x=X, y=Y):
    (finding,) = gradcb.diagnose(model, x, y).findings
    return finding


class Residual(layers.Layer):
    """A skip connection in a layer's own code, where no graph shows it."""

    def __init__(self, *branch, **kwargs):
        super().__init__(**kwargs)
        self.branch = list(branch)

    def call(self, x):
        y = x
        for layer in self.branch:
            y = layer(y)
        return x + y


def hidden(count, activation="relu", width=64, **options):
    return [layers.Dense(width, activation, **options) for _ in range(count)]


class Sides(keras.Model):
    """Trains `net`, after whatever `before` does."""

    # It is no subclass, as Keras makes `Custom` functional once any test has built one that way.
    train_step = Custom.train_step

    def __init__(self, net, before):
        super().__init__()
        self.net, self.before, self.built = net, before, True
        self.compile("sgd")

    def step(self, x, y):
        self.before(x)
        weights = self.net.trainable_weights
        loss, gradients = gradients_of(lambda: ops.mean((self.net(x) - y) ** 2), weights)
        apply(self.optimizer, gradients, weights)
        return {"loss": loss}
