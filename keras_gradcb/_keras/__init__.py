"""All reliance on private names and patched methods, and what Keras' optimizers do."""

from keras_gradcb._keras.table import imported, private
