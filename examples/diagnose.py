"""A deep sigmoid network does not learn. Ask why, follow the advice, and train."""

import keras
from sklearn.datasets import load_digits

import keras_gradcb as gradcb

x, y = load_digits(return_X_y=True)
x = x / 16


def build(activation: str, initializer: str) -> keras.Model:
    keras.utils.set_random_seed(0)
    hidden = [
        keras.layers.Dense(64, activation, kernel_initializer=initializer, name=f"hidden_{i}")
        for i in range(1, 13)
    ]
    head = keras.layers.Dense(10, "softmax", name="digit")
    model = keras.Sequential([keras.Input([64]), *hidden, head], name=f"deep_{activation}")
    model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
    return model


def train(model: keras.Model) -> float:
    history = model.fit(x, y, epochs=5, validation_split=0.2, verbose=0).history
    accuracy = history["val_accuracy"][-1]
    print(f"Accuracy on unseen digits after 5 epochs: {accuracy:.0%}\n")
    return accuracy


model = build("sigmoid", "glorot_uniform")
diagnosis = gradcb.diagnose(model, x, y)
print(diagnosis)
diagnosis.save("diagnosis.html")
accuracy = train(model)

# The advice: ReLU, with He's initializer.
model = build("relu", "he_normal")
fixed_diagnosis = gradcb.diagnose(model, x, y)
print(fixed_diagnosis)
fixed_accuracy = train(model)
