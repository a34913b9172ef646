"""Models with their own `train_step`, in each backend's convention."""

import keras
from helpers import BACKEND

if BACKEND == "tensorflow":
    import tensorflow as tf
elif BACKEND == "jax":
    import jax
    from keras.src.backend.common.stateless_scope import get_stateless_scope


def gradients_of(loss_function, variables):
    """The loss and its gradients. On JAX, the step is inside a `StatelessScope`."""
    if BACKEND == "tensorflow":
        with tf.GradientTape() as tape:
            loss = loss_function()
        return loss, tape.gradient(loss, variables)
    if BACKEND == "torch":
        for variable in variables:
            variable.value.grad = None
        loss = loss_function()
        loss.backward()
        return loss.detach(), [variable.value.grad for variable in variables]

    def pure(values):
        outer = get_stateless_scope()
        with keras.StatelessScope(list(zip(variables, values, strict=True))) as scope:
            scope.state_mapping = {**outer.state_mapping, **scope.state_mapping}
            return loss_function()

    return jax.value_and_grad(pure)([variable.value for variable in variables])


def apply(optimizer, gradients, variables):
    if BACKEND != "jax":
        optimizer.apply(gradients, variables)
        return
    values = [v.value for v in optimizer.variables], gradients, [v.value for v in variables]
    weights, slots = optimizer.stateless_apply(*values)
    for variable, value in zip([*variables, *optimizer.variables], weights + slots, strict=True):
        variable.assign(value)


class Custom(keras.Model):
    """Subclasses write `step(x, y)` with the two functions above."""

    def error(self, x, y):
        return keras.ops.mean((self(x) - y) ** 2)

    if BACKEND == "jax":

        def train_step(self, state, data):
            groups = (
                self.trainable_variables,
                self.non_trainable_variables,
                self.optimizer.variables,
                self.metrics_variables,
            )
            pairs = [
                pair for both in zip(groups, state, strict=True) for pair in zip(*both, strict=True)
            ]
            with keras.StatelessScope(pairs):
                logs = self.step(*data)
                return logs, tuple([v.value for v in group] for group in groups)
    else:

        def train_step(self, data):
            return self.step(*data)


class Applies(Custom):
    def step(self, x, y):
        loss, gradients = gradients_of(lambda: self.error(x, y), self.trainable_weights)
        apply(self.optimizer, gradients, self.trainable_weights)
        return {"loss": loss}


class WritesWeights(Custom):
    def step(self, x, y):
        loss, gradients = gradients_of(lambda: self.error(x, y), self.trainable_weights)
        for weight, gradient in zip(self.trainable_weights, gradients, strict=True):
            weight.assign(weight - 0.1 * gradient)
        return {"loss": loss, "gradients": self.shown(gradients)}

    def shown(self, gradients):
        return gradients


class TwoPlayers(Custom):
    """As in a GAN, the second player's gradient is taken after the first has moved."""

    def __init__(self, *args):
        super().__init__(*args)
        self.players = [keras.optimizers.SGD(0.1, name="player") for _ in range(2)]
        for player, layer in zip(self.players, self.layers[1:], strict=True):
            player.build(layer.weights)
        self.player_state = [v for player in self.players for v in player.variables]

    def step(self, x, y):
        logs = {}
        for i, (player, layer) in enumerate(zip(self.players, self.layers[1:], strict=True)):
            logs[f"loss_{i}"], gradients = gradients_of(
                lambda i=i: self.error(x, y[:, i : i + 1]), layer.weights
            )
            apply(player, gradients, layer.weights)
        return logs
