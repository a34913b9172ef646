"""Balances two heads on handwritten digits: their class, and their ink, which is in the thousands.

The ink's gradient swamps the class's, which stays at chance. Give a seed as the argument for
another start. The data is scikit-learn's copy of the UCI digits, by E. Alpaydin and C. Kaynak.
"""

import sys

import keras
from sklearn.datasets import load_digits
from sklearn.utils import shuffle

import keras_gradcb as gradcb

SEED = int(sys.argv[1]) if sys.argv[1:] else 0
pixels, digit = shuffle(*load_digits(return_X_y=True), random_state=0)
x, ink = pixels / 16, 16 * pixels.sum(axis=1)
train_x, train_y = x[300:], {"digit": digit[300:], "ink": ink[300:]}


def build(loss_weights=None):
    keras.utils.set_random_seed(SEED)
    inputs = keras.Input([64])
    trunk = keras.layers.Dense(64, "relu")(keras.layers.Dense(64, "relu")(inputs))
    trunk = keras.layers.LayerNormalization()(trunk)
    outputs = {
        "digit": keras.layers.Dense(10, "softmax", name="digit")(trunk),
        "ink": keras.layers.Dense(1, name="ink")(trunk),
    }
    model = keras.Model(inputs, outputs, name="two_heads")
    loss = {"digit": "sparse_categorical_crossentropy", "ink": "mse"}
    model.compile(keras.optimizers.Adam(0.005), loss, loss_weights=loss_weights)
    return model


def train(model):
    model.fit(train_x, train_y, epochs=40, verbose=0)
    guess = model.predict(x[:300], verbose=0)
    accuracy = (guess["digit"].argmax(axis=1) == digit[:300]).mean()
    error = abs(guess["ink"][:, 0] / ink[:300] - 1).mean()
    print(f"On other digits: {accuracy:.0%} right, and the ink is off by {error:.1%}.")
    return accuracy


model = build()
terms = gradcb.loss_gradients(model, train_x, train_y)
print(terms)
accuracy = train(model)
diagnosis = gradcb.diagnose(model, train_x, train_y)
print(diagnosis)
balanced_accuracy = train(build(terms.suggest_loss_weights()))
