"""A custom normalization has a finite output and a NaN gradient. Find the layer and the rows."""

import keras
from keras import ops
from sklearn.datasets import load_digits

import keras_gradcb as gradcb

x, y = load_digits(return_X_y=True)
x = x / 16
x[[323, 337]] = 0  # Two blank images: rows 3 and 17 of the eleventh batch.


class RMSNorm(keras.layers.Layer):
    def __init__(self, epsilon: float) -> None:
        super().__init__(name="norm")
        self.epsilon = epsilon

    def call(self, inputs):
        rms = ops.sqrt(ops.mean(ops.square(inputs), axis=-1, keepdims=True) + self.epsilon)
        # The 1e-6 keeps the output finite, but the square root still has no gradient at zero.
        # The root mean square is passed on as one more feature.
        return ops.concatenate([inputs / (rms + 1e-6), rms], axis=-1)


def build(epsilon: float) -> keras.Model:
    keras.utils.set_random_seed(0)
    project = keras.layers.Dense(32, use_bias=False)
    encoder = keras.Sequential([keras.Input([64]), project, RMSNorm(epsilon)], name="encoder")
    model = keras.Sequential([keras.Input([64]), encoder, keras.layers.Dense(10, "softmax")])
    model.compile("adam", "sparse_categorical_crossentropy")
    return model


model = build(epsilon=0.0)
try:
    model.fit(x, y, shuffle=False, callbacks=[gradcb.GradientNaNCheck()], verbose=0)
except gradcb.NonFiniteGradientError as error:
    print(error)
    origin_in_batch = error.origin
else:
    raise AssertionError("The blank images should have given a NaN.")

# The same question can be asked without training, of any batch.
origin_in_data = gradcb.locate_nonfinite(model, x, y)
print("In the whole data set,", origin_in_data)
origin_after_fix = gradcb.locate_nonfinite(build(epsilon=1e-12), x, y)
print("With an epsilon under the root:", origin_after_fix)
