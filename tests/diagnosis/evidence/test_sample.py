import time
import tracemalloc

import keras
import numpy as np
import pandas as pd
import pytest
from diagnosis_helpers import (
    IDS,
    VALUES,
    X,
    accused,
    build,
    classifier,
    mlp,
)
from helpers import on_one_backend
from keras import layers

import keras_gradcb as gradcb


@on_one_backend
def test_the_batch_comes_from_across_sorted_data():
    model = build(layers.Dense(1, kernel_initializer="zeros"))
    y = np.repeat(np.float32([0, 1, 2, 3]), 64)
    assert gradcb.diagnose(model, X, y, batch_size=16).loss == pytest.approx(np.mean(y**2))


@on_one_backend
def test_all_rows_are_searched_in_bounded_memory():
    x = np.broadcast_to(X[0].astype("float64"), (8_000_000, 6))  # 384 MB, if it were copied.
    model, y = mlp(), np.broadcast_to(1.0, (len(x), 1))
    gradcb.diagnose(model, X, VALUES)
    tracemalloc.start()
    diagnosis = gradcb.diagnose(model, x, y)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 40e6 and "all 8,000,000, and searched all" in diagnosis.scope


@on_one_backend
def test_a_model_with_large_activations_gets_fewer_rows():
    body = layers.UpSampling1D(1 << 18), layers.GlobalAveragePooling1D(), layers.Dense(1)
    diagnosis = gradcb.diagnose(build(*body, shape=(6, 1)), X[..., None], VALUES)
    assert diagnosis.layers[0].output_shape[0] == 16 and "on 16 rows" in diagnosis.scope


def test_a_dataset_that_draws_random_numbers_is_not_read_on_afterwards():
    class Noisy(keras.utils.PyDataset):
        num_batches = 99

        def __getitem__(self, index):
            time.sleep(0.01)
            return X[:16] + np.random.rand(), VALUES[:16]

    model = mlp()
    before = np.random.get_state()
    accused(model, Noisy())
    np.testing.assert_equal(np.random.get_state(), before)


@on_one_backend
def test_the_scope_names_only_the_searches_that_were_made():
    assert "all for NaN and Inf." in gradcb.diagnose(mlp(), X, VALUES).scope
    assert "impossible labels" in gradcb.diagnose(classifier(), X, IDS).scope
    frame = pd.DataFrame(np.float64(X)).astype({3: object})
    frame.loc[77, 3] = "unknown"
    assert "searched all" not in gradcb.diagnose(mlp(), frame, VALUES, batch_size=16).scope
