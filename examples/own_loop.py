"""The callbacks in a custom training loop, on TensorFlow with scikit-learn's digits.

The loop is logged for TensorBoard, and stops once the gradient has shrunk to a tenth.
"""

import keras
import tensorflow as tf
from sklearn.datasets import load_digits

import keras_gradcb as gradcb

EPOCH_LIMIT = 100

keras.utils.set_random_seed(0)
images, labels = load_digits(return_X_y=True)
data = tf.data.Dataset.from_tensor_slices((images.astype("float32") / 16, labels)).batch(64)

model = keras.Sequential([keras.Input((64,)), keras.layers.Dense(10)])
optimizer = keras.optimizers.Adam(0.02)
cross_entropy = keras.losses.SparseCategoricalCrossentropy(from_logits=True)


@tf.function
def step(x, y):
    with tf.GradientTape() as tape:
        loss = cross_entropy(y, model(x, training=True))
    return loss, tape.gradient(loss, model.trainable_weights)


@tf.function
def apply(gradients):
    optimizer.apply(gradients, model.trainable_weights)


callbacks = [
    gradcb.GradientTensorBoard("logs/own_loop"),
    gradcb.GradientNaNCheck("skip"),
    gradcb.GradientNormStopping(0.1, check="epoch", relative=True),
]
with gradcb.GradientMonitor(model, callbacks, optimizer=optimizer) as monitor:
    for _ in range(EPOCH_LIMIT):
        for x, y in data:
            loss, gradients = step(x, y)
            if monitor.update(zip(gradients, model.trainable_weights, strict=True), loss=loss):
                apply(gradients)
        monitor.end_epoch()
        if monitor.stop_training:
            break
