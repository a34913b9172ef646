"""All use of private names and patched methods, and what Keras' optimizers do."""

from keras_gradcb._keras.internals import native
from keras_gradcb._keras.optimizers import ApplyCall
from keras_gradcb._keras.patches import Handlers
from keras_gradcb._keras.table import imported, moved, patched_names, private
