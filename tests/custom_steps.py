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
