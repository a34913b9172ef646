"""Glorot and Bengio (2010): how the initialisation decides whether the gradient survives depth.

With weights drawn from U(-1/sqrt(n), 1/sqrt(n)), then the standard, each layer multiplies the
variance of the back-propagated signal by 1/3, and so its norm by 1/sqrt(3) = 0.58. With their
normalised initialisation the factor is 1, less the little that tanh takes.
"""

import keras
from sklearn.datasets import load_digits

import keras_gradcb as gradcb

DEPTH = 5
x, y = load_digits(return_X_y=True)
x = (x - x.mean(axis=0)) / 16

initializers = {
    "standard": lambda: keras.initializers.VarianceScaling(1 / 3, distribution="uniform"),
    "normalised": keras.initializers.GlorotUniform,
}
diagnoses = {}
for name, initializer in initializers.items():
    keras.utils.set_random_seed(0)
    hidden = [
        keras.layers.Dense(1000, "tanh", use_bias=False, kernel_initializer=initializer())
        for _ in range(DEPTH)
    ]
    model = keras.Sequential([keras.Input([64]), *hidden, keras.layers.Dense(10, "softmax")])
    model.compile("sgd", "sparse_categorical_crossentropy")

    diagnoses[name] = gradcb.diagnose(model, x, y)
    layers = diagnoses[name].layers[:DEPTH]
    factor = (layers[0].gradient_norm / layers[-1].gradient_norm) ** (1 / (DEPTH - 1))
    print(f"{name}: each layer passes back {factor:.2f} of the signal")
    print("  gradient at the outputs:", *(f"{layer.gradient_norm:.3f}" for layer in layers))
    # From the second layer on, these are level either way: the activations shrink toward the
    # output just as the signal shrinks toward the input.
    print("  gradient of the weights:", *(f"{layer.weight_gradient_norm:.3f}" for layer in layers))
