"""What people use instead: a hand-written step on TensorFlow, and `wandb.watch` on PyTorch."""

import os

import keras
from workloads import WORKLOADS


def alternatives(name, log_dir):
    """Label to a model that logs its own gradients."""
    make = {"tensorflow": recipe, "torch": wandb_watch}.get(keras.backend.backend())
    if make is None:
        return {}
    found = {make.__name__: make(name, log_dir, histograms=False)}
    if name == "mlp":
        found[f"{make.__name__}, histograms every step"] = make(name, log_dir, histograms=True)
    return found


def recipe(name, log_dir, histograms):
    """`check_numerics`, `global_norm` and `tf.summary`, in a copy of Keras' step."""
    import tensorflow as tf

    writer = tf.summary.create_file_writer(f"{log_dir}/recipe")

    class Recipe(keras.Model):
        def train_step(self, data):
            x, y = data
            with tf.GradientTape() as tape:
                prediction = self(x, training=True)
                loss = self.compute_loss(x, y, prediction)
            weights, step = self.trainable_weights, self.optimizer.iterations.value
            gradients = [tf.convert_to_tensor(g) for g in tape.gradient(loss, weights)]
            gradients = [tf.debugging.check_numerics(g, "gradient") for g in gradients]
            with writer.as_default(step=tf.cast(step, tf.int64)):
                tf.summary.scalar("global_norm", tf.linalg.global_norm(gradients))
                for weight, gradient in zip(weights, gradients, strict=True):
                    if histograms:
                        tf.summary.histogram(weight.path, gradient)
            self.optimizer.apply(gradients, weights)
            self.metrics[0].update_state(loss)
            return self.compute_metrics(x, y, prediction)

    plain = WORKLOADS[name]().model
    model = Recipe(plain.inputs[0], plain.outputs[0])
    model.compile(plain.optimizer, plain.loss)
    return model


def wandb_watch(name, log_dir, histograms):
    """`wandb.watch`, offline. By default it takes histograms every 1000 steps, and no norms."""
    os.environ.update(WANDB_MODE="offline", WANDB_SILENT="true", WANDB_ERROR_REPORTING="false")
    import wandb

    run = wandb.run or wandb.init(dir=log_dir)
    model = WORKLOADS[name]().model
    run.watch(model, log="gradients", log_freq=1 if histograms else 1000)
    return model
