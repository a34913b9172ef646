"""Three bad rows and too high a learning rate end a run in NaN. `GradientRecovery` saves it."""

import keras
import numpy as np
from sklearn.datasets import make_friedman1
from sklearn.metrics import r2_score

import keras_gradcb as gradcb

inputs, targets = make_friedman1(2000, noise=0.5, random_state=0)
inputs, targets = (((a - a.mean(0)) / a.std(0)).astype("float32") for a in (inputs, targets))
x, x_test, y, y_test = inputs[:1408], inputs[1408:], targets[:1408], targets[1408:]
y[[40, 700, 1234]] = -9999  # A code for "missing" that nobody took out.


def train(*callbacks):
    """Returns the R² on held-out rows, or NaN if the model predicts NaN."""
    keras.utils.set_random_seed(0)
    hidden = [keras.layers.Dense(64, "relu") for _ in range(2)]
    model = keras.Sequential([keras.Input((10,)), *hidden, keras.layers.Dense(1)])
    model.compile(keras.optimizers.SGD(0.5), "mse")
    model.fit(x, y, epochs=15, verbose=0, callbacks=list(callbacks))
    predicted = model.predict(x_test, verbose=0)
    return r2_score(y_test, predicted) if np.isfinite(predicted).all() else np.nan


score = train()
print(f"R² without recovery: {score:.2f}")
recovery = gradcb.GradientRecovery()
recovered_score = train(recovery)
print(f"R² with recovery: {recovered_score:.2f}")
print("Rows that caused the spikes:", recovery.bad_rows)
