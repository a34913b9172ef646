"""Searching the user's arrays in chunks."""

import numpy as np
import pandas as pd
import pytest
from helpers import on_one_backend

from keras_gradcb._analysis import rows

pytestmark = on_one_backend


@pytest.mark.parametrize("form", [np.asarray, pd.DataFrame, lambda x: x[:, None]])
def test_each_column_and_fault_gives_its_first_rows_across_chunks(form, monkeypatch):
    monkeypatch.setattr(rows, "_SEARCHED_ELEMENTS", 6)
    x = np.zeros((40, 2), "float32")
    x[1::2, 0], x[30, 0], x[37, 1] = np.nan, np.inf, np.nan
    table = rows.Table.of(form(x), None, None)
    assert table.find(table.arrays[0], rows.NOT_FINITE) == {*range(1, 16, 2), 30, 37}
