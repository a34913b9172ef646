"""Calling TensorFlow's trace directly keeps a batch's tensors in their order."""

import keras
import numpy as np
import pytest
from helpers import (
    Asks,
    assert_reports,
    only_on,
    record,
    sgd_gradients,
)

SGD = keras.optimizers.SGD


@only_on("tensorflow", lacks="trace that is called with flat arguments")
@pytest.mark.parametrize("kind", ["alike", "the same", "a dict"])
def test_tensors_of_one_shape_keep_their_places(kind):
    import tensorflow as tf

    def make():
        inputs = keras.Input((1,))
        output = keras.layers.Dense(1, kernel_initializer=keras.initializers.Constant(2))(inputs)
        model = keras.Model({"x": inputs} if kind == "a dict" else inputs, output)
        model.compile(SGD(0.1), "mse")
        return model

    def batch(x, y, weights):
        return {"x": x} if kind == "a dict" else x, x if kind == "the same" else y, weights

    columns = np.random.default_rng(0).random((3, 10, 1), "float32")
    batches = tf.data.Dataset.from_tensor_slices(tuple(columns)).batch(4).map(batch)
    reports = record(make(), batches, None, Asks(max_norm=1e6)).reports
    assert_reports(reports, sgd_gradients(make(), batches))
