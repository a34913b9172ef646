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
    classifier,
    kinds,
    mlp,
)
from helpers import on_one_backend
from keras import layers, ops


def spoiled(array, rows, value=np.nan, column=0):
    array = np.array(array, "float64")
    array.reshape(len(array), -1)[rows, column] = value
    return array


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


@pytest.mark.parametrize("empty", [pytest.param(0, marks=on_one_backend), 8])
def test_an_empty_batch(empty):
    class Batches(keras.utils.PyDataset):
        num_batches = 9

        def __getitem__(self, index):
            rows = 0 if index == empty else 16
            return X[:rows], VALUES[:rows]

    (finding,) = accused(mlp(), Batches())
    assert f"Batch {empty} of the data is empty" in finding.message


def test_softmax_over_a_fully_masked_row():
    def attend(x):
        return ops.softmax(ops.where(x > 0, x, float("-inf")))

    (finding,) = accused(mlp(first=[layers.Lambda(attend, name="attend")]), X, VALUES)
    assert (finding.layer, "fully masked" in finding.advice) == ("attend", True)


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
