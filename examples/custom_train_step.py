"""A GAN with its own `train_step` and two optimizers. The step knows nothing of the callbacks.

A custom step is written for one backend, here TensorFlow. The data is scikit-learn's digits.
"""

import keras
import tensorflow as tf
from sklearn.datasets import load_digits

import keras_gradcb as gradcb

NOISE = 16


def network(name, inputs, outputs, activation=None):
    hidden = keras.layers.Dense(64, "leaky_relu")
    return keras.Sequential(
        [keras.Input((inputs,)), hidden, keras.layers.Dense(outputs, activation)], name=name
    )


class GAN(keras.Model):
    def __init__(self):
        super().__init__()
        self.generator = network("generator", NOISE, 64, "sigmoid")
        self.critic = network("critic", 64, 1)
        self.generator_optimizer = keras.optimizers.Adam(1e-3, name="generator")
        self.critic_optimizer = keras.optimizers.Adam(1e-3, name="critic")
        self.seeds = keras.random.SeedGenerator(0)

    def train_step(self, real):
        noise = keras.random.normal((tf.shape(real)[0], NOISE), seed=self.seeds)
        with tf.GradientTape(persistent=True) as tape:
            on_fake = self.critic(self.generator(noise))
            critic_loss = tf.reduce_mean(
                tf.nn.softplus(on_fake) + tf.nn.softplus(-self.critic(real))
            )
            generator_loss = tf.reduce_mean(tf.nn.softplus(-on_fake))
        for optimizer, loss, weights in [
            (self.critic_optimizer, critic_loss, self.critic.trainable_weights),
            (self.generator_optimizer, generator_loss, self.generator.trainable_weights),
        ]:
            optimizer.apply(tape.gradient(loss, weights), weights)
        return {"critic_loss": critic_loss, "generator_loss": generator_loss}


class PrintOptimizerNorms(gradcb.GradientCallback):
    """Prints the gradient norm of each optimizer on the first batch of each epoch."""

    def on_gradients(self, report):
        if report.batch == 0:
            norms = ", ".join(f"{name} {norm:.3f}" for name, norm in report.optimizer_norms.items())
            print(f"Step {report.step}: {norms}")


keras.utils.set_random_seed(0)
gan = GAN()
gan.compile()
callbacks = [
    PrintOptimizerNorms(),
    gradcb.GradientNaNCheck(),
    gradcb.GradientTensorBoard("logs/gan"),
]
gan.fit(load_digits().data.astype("float32") / 16, epochs=5, verbose=0, callbacks=callbacks)
