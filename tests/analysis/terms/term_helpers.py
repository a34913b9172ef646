"""Models whose loss has several terms."""

import keras
import numpy as np
from helpers import BACKEND, BATCH, data, global_norm, sgd_gradients
from keras import layers, ops

import keras_gradcb as gradcb

X, Y = data(1)
TRUNK = slice(0, 2)  # Of the trainable weights below, those that all terms reach.


def dense(units, name, activation=None, **options):
    seeded = keras.initializers.GlorotUniform(len(name) + units)
    return layers.Dense(units, activation, kernel_initializer=seeded, name=name, **options)


def two_heads(pack=lambda wide, narrow: [wide, narrow], middle=(), **trunk_options):
    """Not compiled. The outputs' names are not in alphabetical order."""
    inputs = keras.Input([3])
    x = dense(4, "trunk", "tanh", **trunk_options)(inputs)
    for layer in middle:
        x = layer(x)
    return keras.Model(inputs, pack(dense(1, "wide")(x), dense(1, "narrow")(x)), name="m")


def compiled(model, loss=None, **options):
    model.compile(keras.optimizers.SGD(1.0), loss, **options)
    return model


class OwnLoss(keras.Model):
    """`function(model, x, y, y_pred)` is its loss."""

    def __init__(self, function, middle=()):
        super().__init__(name="m")
        body = [dense(4, "trunk", "tanh"), *middle, dense(1, "head")]
        self.net, self.function = keras.Sequential([keras.Input([3]), *body], name="net"), function
        self.built = True

    def call(self, x, training=False):
        return self.net(x, training=training)

    def compute_loss(self, x, y, y_pred, sample_weight=None, training=True):
        return self.function(self, x, y, y_pred)


def marked(first=1.0, second=1.0, **options):
    def loss(model, x, y, y_pred):
        fit = gradcb.loss_term("fit", ops.mean((y_pred - y) ** 2))
        return first * fit + second * gradcb.loss_term("size", ops.mean(y_pred**4))

    return compiled(OwnLoss(loss, **options))


def slope(function, x):
    """The derivative by `x` of a function that acts row by row."""
    if BACKEND == "tensorflow":
        import tensorflow as tf

        with tf.GradientTape() as tape:
            tape.watch(x)
            u = function(x)
        return tape.gradient(u, x)
    if BACKEND == "jax":
        import jax

        return jax.grad(lambda x: function(x).sum())(x)
    import torch

    x = x if x.requires_grad else x.detach().requires_grad_()
    return torch.autograd.grad(function(x).sum(), x, create_graph=True)[0]


def step_of(twin, x=X, y=Y, **arguments):
    """The gradient of a model under SGD at rate 1, as its weights' change."""
    (gradient,) = sgd_gradients(twin, x, y, rate=1.0, **{"batch_size": BATCH, **arguments})
    return gradient


def assert_terms(terms, alone, compared=slice(None), tolerance=2e-3):
    """`alone` has the gradient of a twin for each term."""
    flat = {name: np.concatenate([g.ravel() for g in alone[name][compared]]) for name in alone}
    assert terms.norms.keys() == terms.losses.keys() == flat.keys()
    for name, vector in flat.items():
        np.testing.assert_allclose(terms.norms[name], global_norm([vector]), rtol=tolerance)
        for other in flat.keys() - {name}:
            cosine = vector @ flat[other] / global_norm([vector]) / global_norm([flat[other]])
            np.testing.assert_allclose(terms.cosines[name, other], cosine, atol=tolerance)


def norm_of_sum(terms):
    norms = terms.norms
    cross = sum(norms[a] * norms[b] * cosine for (a, b), cosine in terms.cosines.items())
    return np.sqrt(sum(norm**2 for norm in norms.values()) + cross)
