"""Trains on handwritten digits until the gradient is small, then prints a summary of the run.

The callbacks log the gradients for TensorBoard, guard against divergence, and stop the training.
The data is scikit-learn's copy of "Optical Recognition of Handwritten Digits" by E. Alpaydin and
C. Kaynak.
"""

import keras
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import keras_gradcb as gradcb

EPOCH_LIMIT = 200

keras.utils.set_random_seed(0)
images, labels = load_digits(return_X_y=True)
x, x_test, y, y_test = train_test_split(images / 16, labels, random_state=0, stratify=labels)

model = keras.Sequential(
    [
        keras.Input((64,)),
        keras.layers.Dense(64, activation="relu", name="hidden"),
        keras.layers.Dense(10, activation="softmax", name="output"),
    ],
    name="digits",
)
model.compile(keras.optimizers.Adam(3e-3), "sparse_categorical_crossentropy", metrics=["accuracy"])

history = model.fit(
    x,
    y,
    epochs=EPOCH_LIMIT,
    verbose=2,
    callbacks=[
        gradcb.GradientTensorBoard("logs"),
        gradcb.GradientRecovery(),
        gradcb.GradientNormStopping(0.03, check="epoch", patience=2),
    ],
)

_, accuracy = model.evaluate(x_test, y_test, verbose=0)
print(f"Trained for {len(history.epoch)} of at most {EPOCH_LIMIT} epochs.")
print(f"Held-out accuracy: {accuracy:.1%}")
print(gradcb.read_log("logs"))
print("To see the gradients, run: tensorboard --logdir logs")
