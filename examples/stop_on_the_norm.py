"""Logistic regression that stops by itself, at scikit-learn's solution.

The data is scikit-learn's copy of "Breast Cancer Wisconsin (Diagnostic)" by W. H. Wolberg,
W. N. Street and O. L. Mangasarian.
"""

import keras
import numpy as np
from sklearn.datasets import load_breast_cancer
from sklearn.linear_model import LogisticRegression

import keras_gradcb as gradcb

L2 = 0.01

x, y = load_breast_cancer(return_X_y=True)
x = (x - x.mean(axis=0)) / x.std(axis=0)
exact = LogisticRegression(C=1 / (2 * L2 * len(x)), tol=1e-10).fit(x, y)
exact_weights = np.append(exact.coef_, exact.intercept_)


def train(title, stopping, rate, batch_size, epochs):
    """Returns the relative distance of the trained weights from scikit-learn's."""
    print(f"\n{title}")
    keras.utils.set_random_seed(0)
    dense = keras.layers.Dense(
        1, kernel_initializer="zeros", kernel_regularizer=keras.regularizers.L2(L2)
    )
    model = keras.Sequential([keras.Input((30,)), dense])
    model.compile(keras.optimizers.SGD(rate), keras.losses.BinaryCrossentropy(from_logits=True))
    model.fit(x, y, batch_size=batch_size, epochs=epochs, verbose=0, callbacks=[stopping])
    weights = np.append(*model.get_weights())
    distance = np.linalg.norm(weights - exact_weights) / np.linalg.norm(exact_weights)
    print(f"The weights are {distance:.1%} from scikit-learn's.")
    return distance


full_batch = gradcb.GradientNormStopping(1e-4)
full_batch_distance = train("Full batches:", full_batch, 1.0, len(x), 2000)
by_batch = gradcb.GradientNormStopping(0.08)
by_batch_distance = train("Mini-batches, checked one by one:", by_batch, 0.05, 32, 200)
by_epoch = gradcb.GradientNormStopping(0.01, check="epoch")
by_epoch_distance = train("Mini-batches, checked by epoch:", by_epoch, 0.05, 32, 200)
