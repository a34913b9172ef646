"""Balances the two terms of a physics-informed network: u'' + 100u = 0, u(0) = 1, u'(0) = 0.

The equation's gradient swamps the boundary's, and the network settles for u = 0. With the weights
that `loss_gradients` suggests, it finds cos(10x). Give a seed as the argument for another start.
"""

import sys

import keras
import numpy as np
from keras import ops

import keras_gradcb as gradcb

SEED, STEPS = int(sys.argv[1]) if sys.argv[1:] else 0, 6000
points = np.linspace(0, 1, 128, dtype="float32")[:, None]


def derivative(function):
    """Differentiates a function that acts row by row. Keras leaves this to the backend."""

    def on_tensorflow(x):
        import tensorflow as tf

        with tf.GradientTape() as tape:
            tape.watch(x)
            u = function(x)
        return tape.gradient(u, x)

    def on_jax(x):
        import jax

        return jax.grad(lambda x: function(x).sum())(x)

    def on_torch(x):
        import torch

        x = x if x.requires_grad else x.detach().requires_grad_()
        return torch.autograd.grad(function(x).sum(), x, create_graph=True)[0]

    on = {"tensorflow": on_tensorflow, "jax": on_jax, "torch": on_torch}
    return on[keras.backend.backend()]


class Oscillator(keras.Model):
    def __init__(self, factors):
        super().__init__()
        hidden = [keras.layers.Dense(32, "tanh") for _ in range(3)]
        self.u = keras.Sequential([keras.Input([1]), *hidden, keras.layers.Dense(1)], name="u")
        self.factors = factors

    def call(self, x):
        return self.u(x)

    def compute_loss(self, x, y, y_pred, sample_weight=None, training=True):
        slope, origin = derivative(self.u), ops.zeros((1, 1))
        residual = ops.mean((derivative(slope)(x) + 100 * y_pred) ** 2)
        edge = ops.sum((self.u(origin) - 1) ** 2 + slope(origin) ** 2)
        equation = gradcb.loss_term("equation", residual)
        boundary = gradcb.loss_term("boundary", edge)
        return self.factors["equation"] * equation + self.factors["boundary"] * boundary


def build(factors):
    keras.utils.set_random_seed(SEED)
    model = Oscillator(factors)
    rate = keras.optimizers.schedules.CosineDecay(1e-2, STEPS)
    model.compile(keras.optimizers.Adam(rate), steps_per_execution=100)
    return model


def train(model):
    model.fit(np.tile(points, (STEPS, 1)), batch_size=len(points), shuffle=False, verbose=0)
    exact = np.cos(10 * points)
    error = np.linalg.norm(model.predict(points, verbose=0) - exact) / np.linalg.norm(exact)
    print(f"Error with the weights {model.factors}: {error:.1%}")
    return error


model = build({"equation": 1.0, "boundary": 1.0})
terms = gradcb.loss_gradients(model, points)
print(terms)
error = train(model)
diagnosis = gradcb.diagnose(model, points)
print(diagnosis)
balanced_error = train(build(terms.suggest_loss_weights()))
