"""What was pickled with the first release, commit 1190277, still opens and works.

The file holds a fit of the weight w = 1 on the loss w², in two steps of SGD at a rate of 1/8.
"""

import pathlib
import pickle

import keras
import numpy as np
import pytest

STORED = pathlib.Path(__file__).with_name("first_release.pickle")


def test_results_and_callbacks_of_the_first_release(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    stored = pickle.loads(STORED.read_bytes())
    history = stored["callbacks"][0]
    assert [report.global_norm for report in stored["reports"]] == [2, 1.5]
    assert list(history.norms["m/d/kernel"]) == [2, 1.5]
    assert str(stored["error"].origin) == "the inputs held NaN for rows 0 and 1"
    assert "Problem: nonfinite" in str(stored["diagnosis"])

    model = keras.Sequential([keras.layers.Dense(1, use_bias=False, kernel_initializer="ones")])
    model.compile("sgd", "mse")
    model.fit(np.full((1, 1), 3.0), np.zeros((1, 1)), verbose=0, callbacks=stored["callbacks"])
    assert history.global_norms == pytest.approx([18])
