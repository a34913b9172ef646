"""What `diagnose` finds in the data: its scale, its rows and its padding."""

import time
import tracemalloc

import keras
import numpy as np
import pandas as pd
import pytest
from diagnosis_helpers import (
    BINARY,
    IDS,
    VALUES,
    X,
    accused,
    build,
    classifier,
    kinds,
    mlp,
    train,
)
from helpers import on_one_backend
from keras import layers, ops

import keras_gradcb as gradcb

PIXELS = (255 / (1 + np.exp(-X))).astype("float32")


def spoiled(array, rows, value=np.nan, column=0):
    array = np.array(array, "float64")
    array.reshape(len(array), -1)[rows, column] = value
    return array


@on_one_backend
@pytest.mark.parametrize(
    ("x", "words"),
    [
        (PIXELS, "RMS of 13"),
        (X * [1e4, 1, 1, 1, 1, 1], "own sizes run from"),
        (X * 1e-4, "differ by"),
        (X * [1, 1e-5, 1e-5, 1e-5, 1e-5, 1e-5], "drowns"),
    ],
    ids=["large", "one large", "tiny", "most tiny"],
)
def test_unscaled_inputs(x, words):
    finding = accused(classifier(), x, IDS)[0]
    assert (finding.kind, finding.layer, words in finding.message) == ("unscaled", None, True)
    normalization = layers.Normalization()
    normalization.adapt(x)
    assert "Normalization" in finding.advice
    assert accused(classifier(first=[normalization]), x, IDS) == []


@on_one_backend
def test_advice_names_the_scaling_layer_that_the_model_has():
    model = classifier(first=[layers.Rescaling(1 / 255, name="rescale")])
    assert accused(model, PIXELS, IDS) == []
    (finding,) = accused(model, PIXELS / 255, IDS)
    assert (finding.kind, finding.layer, "twice" in finding.message) == (
        "unscaled",
        "rescale",
        True,
    )
    (finding,) = accused(classifier(first=[layers.Normalization(name="norm")]), PIXELS, IDS)
    assert finding.layer == "norm" and finding.advice.startswith("Call `adapt(")


@on_one_backend
def test_large_numbers_that_do_no_harm():
    assert accused(classifier(first=[layers.BatchNormalization()]), PIXELS, IDS) == []
    tokens = [layers.Embedding(9000, 4), layers.Flatten()]
    assert accused(classifier(first=tokens), np.int32(PIXELS * 30), IDS) == []
    assert accused(mlp(), X, 300 + 100 * VALUES) == []


@on_one_backend
@pytest.mark.parametrize(
    ("options", "scale", "words"),
    [
        ({}, 1e5, "not of about 1"),
        ({}, 1e-6, "far less"),
        ({"hidden": "tanh"}, 500, "predicts one value"),
        ({"optimizer": "sgd"}, 500, "first step of SGD"),
    ],
)
def test_unscaled_targets(options, scale, words):
    (finding,) = accused(mlp(**options), X, scale * (3 + VALUES))
    assert finding.kind == "unscaled" and words in finding.message


@on_one_backend
def test_a_second_head_with_targets_in_the_thousands_is_not_exploding():
    inputs = keras.Input([6])
    hidden = layers.Dense(32, "relu")(layers.Dense(32, "relu")(inputs))
    model = keras.Model(inputs, [layers.Dense(4, "softmax")(hidden), layers.Dense(1)(hidden)])
    model.compile(keras.optimizers.Adam(0.02), ["sparse_categorical_crossentropy", "mse"])
    y = [IDS, 4000 + 500 * VALUES]
    assert kinds(accused(model, X, y)) == ["imbalance"]
    train(model, X, y, 15)
    diagnosis = gradcb.diagnose(model, X, y)
    assert max(record.output_rms for record in diagnosis.layers) > 2000
    assert {"exploding", "learning_rate"}.isdisjoint(kinds(diagnosis.findings))


@pytest.mark.parametrize("form", [np.asarray, pytest.param(pd.DataFrame, marks=on_one_backend)])
def test_nan_in_any_row_is_found_by_the_users_row_number(form):
    (finding,) = accused(mlp(), form(spoiled(X, [77, 201])), VALUES, batch_size=8)
    assert finding.message == "The inputs held NaN for rows 77 and 201."


@on_one_backend
def test_what_overflows_float32_or_is_no_label_is_found_in_any_row():
    def message(model, x, y):
        return accused(model, x, y, batch_size=8)[0].message

    assert "Inf for row 77" in message(mlp(), spoiled(X, 77, 1e300), VALUES)
    assert "label 4, outside the classes 0 to 3, for row 77" in message(
        classifier(), X, spoiled(IDS, 77, 4)
    )
    model = mlp(1, "sigmoid", loss="binary_crossentropy")
    assert "from 0 to 9" in message(model, X, spoiled(BINARY, 77, 9))


@on_one_backend
def test_a_missing_value_counts_only_where_it_reaches_the_loss():
    def fill_first(x):
        return ops.concatenate([ops.nan_to_num(x[:, :1]), x[:, 1:]], axis=1)

    model = mlp(first=[layers.Lambda(fill_first, output_shape=(6,))])
    x = spoiled(X, slice(0, 200))
    assert accused(model, x, VALUES, batch_size=8) == []
    assert kinds(accused(model, spoiled(x, 222, column=3), VALUES, batch_size=8)) == ["nonfinite"]


@on_one_backend
def test_missing_amounts_get_no_talk_of_class_labels():
    (finding,) = accused(mlp(), X, spoiled(VALUES, 5))
    assert "targets held NaN" in finding.message and "label" not in finding.advice.lower()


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


@pytest.mark.parametrize("empty", [pytest.param(0, marks=on_one_backend), 8])
def test_an_empty_batch(empty):
    class Batches(keras.utils.PyDataset):
        num_batches = 9

        def __getitem__(self, index):
            rows = 0 if index == empty else 16
            return X[:rows], VALUES[:rows]

    (finding,) = accused(mlp(), Batches())
    assert f"Batch {empty} of the data is empty" in finding.message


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
def test_padding_without_a_mask():
    def findings(x, *between, wrap=lambda layer: layer, mask_zero=False):
        embed = layers.Embedding(9, 4, mask_zero=mask_zero, name="embed")
        model = mlp(first=[embed, *between, wrap(layers.LSTM(4))], shape=(60,), dtype="int32")
        return accused(model, x[:32], VALUES[:32])

    words = np.int32(PIXELS // 32 + 1)
    padded = np.pad(words, [(0, 0), (0, 54)])
    (finding,) = findings(padded)
    assert "90% of the steps are padding" in finding.message and "mask_zero=True" in finding.advice
    with pytest.warns(UserWarning, match="mask"):
        (finding,) = findings(padded, layers.Conv1D(4, 1), mask_zero=True)
    assert "drops it" in finding.advice and "mask_zero" not in finding.advice
    assert findings(padded, mask_zero=True) == findings(padded, wrap=layers.Bidirectional) == []
    assert findings(padded[:, ::-1].copy()) == []


def test_softmax_over_a_fully_masked_row():
    def attend(x):
        return ops.softmax(ops.where(x > 0, x, float("-inf")))

    (finding,) = accused(mlp(first=[layers.Lambda(attend, name="attend")]), X, VALUES)
    assert (finding.layer, "fully masked" in finding.advice) == ("attend", True)


@on_one_backend
def test_normalization_over_one_feature():
    first = [layers.LayerNormalization(name="norm"), layers.Flatten()]
    (finding,) = accused(mlp(first=first, shape=(6, 1)), X[..., None], VALUES)
    assert (finding.layer, "one feature" in finding.message) == ("norm", True)


@on_one_backend
@pytest.mark.parametrize("dtype", ["Float64", "Float32", "Int64", "object", "category"])
def test_a_missing_value_is_found_in_any_type_of_column(dtype):
    frame = pd.DataFrame(np.float64(X).round()).astype({3: dtype})
    frame.loc[77, 3] = pd.NA
    (finding,) = accused(mlp(), frame, VALUES, batch_size=16)
    assert finding.message == "The inputs held NaN for row 77."


@on_one_backend
@pytest.mark.parametrize("argument", ["y", "sample_weight"])
def test_a_missing_value_is_found_in_a_nullable_series(argument):
    series = pd.Series(np.ones(len(X)), dtype="Float64")
    series[77] = pd.NA
    (finding,) = accused(mlp(), X, **{"y": VALUES, argument: series}, batch_size=16)
    assert "row 77" in finding.message


@on_one_backend
def test_the_scope_names_only_the_searches_that_were_made():
    assert "all for NaN and Inf." in gradcb.diagnose(mlp(), X, VALUES).scope
    assert "impossible labels" in gradcb.diagnose(classifier(), X, IDS).scope
    frame = pd.DataFrame(np.float64(X)).astype({3: object})
    frame.loc[77, 3] = "unknown"
    assert "searched all" not in gradcb.diagnose(mlp(), frame, VALUES, batch_size=16).scope
