"""Histogram math, on the host and on a device."""

import keras
import numpy as np
import pytest

from keras_gradcb._backend import backend
from keras_gradcb._stats.summaries import Summaries


@pytest.fixture(params=["host", "device"])
def place(request, monkeypatch):
    """Without an accelerator, the CPU stands in for one."""
    monkeypatch.setattr(type(backend()), "on_host", lambda *_: request.param == "host")


def of_gradient(array):
    """The histogram of the values, that of the magnitudes, and the share of zeros."""
    summaries = Summaries()
    summaries.add_gradients({"w": keras.ops.convert_to_tensor(array)})
    values = summaries.take()
    return tuple(values[f"gradient_{kind}/w"] for kind in ("histogram", "log10", "zeros"))


def of_weight(*arrays, with_histogram=True):
    """The histogram and the update ratio."""
    summaries = Summaries(with_histogram)
    summaries.add_weights({"w": list(map(keras.ops.convert_to_tensor, arrays))})
    values = summaries.take()
    return values["weight_histogram/w"], values["update_ratio/w"]


def assert_matches_numpy(buckets, values):
    counts, edges = np.histogram(values, bins=30)
    assert (buckets[0, 0], buckets[-1, 1]) == pytest.approx((edges[0], edges[-1]), rel=1e-12, abs=0)
    assert buckets[:, 2].sum() == len(values)
    # A float32 within rounding of an edge may fall on either side.
    assert abs(np.cumsum(buckets[:, 2] - counts)).max() <= len(values) // 30_000


@pytest.mark.parametrize("size", [7, 150_001, 300_001])
def test_histograms_match_numpy_in_float64(place, size):
    random = np.random.default_rng(size)
    for scale in (1e-34, 1e-6, 1.0, 1e36):
        for extras in ([], [0, 0], [0, np.nan, np.inf, -np.inf]):
            array = (random.standard_t(5, size) * scale).astype("float32")
            array[abs(array) < 2e-38] = scale
            array[: len(extras)] = extras
            finite = array[np.isfinite(array)].astype("float64")
            values, magnitudes, zeros = of_gradient(array)
            assert_matches_numpy(values, finite)
            assert_matches_numpy(magnitudes, np.log10(abs(finite[finite != 0])))
            assert zeros == extras.count(0) / size


@pytest.mark.parametrize("shape", [(5,), (1, 5), (5, 1, 1)])
def test_the_widest_and_the_narrowest_range(place, shape):
    for row in [-3e38, -1.1e38, 0.1e38, 2.1e38, 3e38], 1 + np.array([0, 1, 2, 4, 7]) * 2.0**-23:
        array = np.array(row, "float32")
        assert_matches_numpy(of_weight(array.reshape(shape))[0], array.astype("float64"))


def test_long_runs_of_zeros_hide_no_magnitude(place):
    array = np.zeros(800_000, "float32")
    array[[70_000, 70_001, -1]] = -0.0, -1e-5, 10
    _, magnitudes, zeros = of_gradient(array)
    assert_matches_numpy(magnitudes, np.log10(abs(array[array != 0].astype("float64"))))
    assert zeros == (len(array) - 2) / len(array)


@pytest.mark.parametrize("shape", [(), (70_000,)])
def test_degenerate_tensors(place, shape):
    def full(value):
        return np.full(shape, value, "float32")

    assert of_gradient(full(np.nan)) == (None, None, 0)
    assert of_gradient(full(0.0))[1:] == (None, 1)
    assert list(of_gradient(full(100.0))[0][-1]) == [100, 100, full(0).size]
    assert list(of_gradient(full(-100.0))[1][-1]) == [2, 2, full(0).size]
    assert of_weight(full(3.0), full(2.0))[1] == pytest.approx(0.5)
    assert of_weight(full(3.0), full(0.0))[1] is of_weight(full(3.0))[1] is None
    assert of_weight(full(3.0), full(2.0), with_histogram=False) == (None, pytest.approx(0.5))
