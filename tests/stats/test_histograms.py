"""Histogram math, and what a step moves to the host."""

import keras
import numpy as np
import pytest
from helpers import FUSES_STEPS, fit, read_log, scripted

import keras_gradcb as gradcb
from keras_gradcb._backend import backend
from keras_gradcb._stats.histograms import Values


@pytest.fixture(params=["host", "device"])
def place(request, monkeypatch):
    """Without an accelerator, the CPU stands in for one."""
    monkeypatch.setattr(type(backend()), "on_host", lambda *_: request.param == "host")


def assert_matches_numpy(histogram, values):
    counts, edges = np.histogram(values, bins=30)
    assert (histogram.low, histogram.high) == pytest.approx((edges[0], edges[-1]), rel=1e-12, abs=0)
    assert histogram.counts.sum() == len(values)
    # A float32 within rounding of an edge may fall on either side.
    assert abs(np.cumsum(histogram.counts - counts)).max() <= len(values) // 30_000


@pytest.mark.parametrize("size", [7, 150_001, 300_001])
def test_histograms_match_numpy_in_float64(place, size):
    random = np.random.default_rng(size)
    for scale in (1e-34, 1e-6, 1.0, 1e36):
        for extras in ([], [0, 0], [0, np.nan, np.inf, -np.inf]):
            array = (random.standard_t(5, size) * scale).astype("float32")
            array[abs(array) < 2e-38] = scale
            array[: len(extras)] = extras
            finite = array[np.isfinite(array)].astype("float64")
            tensor = Values(keras.ops.convert_to_tensor(array))
            magnitudes, zeros = tensor.log10_histogram()
            assert_matches_numpy(tensor.histogram(), finite)
            assert_matches_numpy(magnitudes, np.log10(abs(finite[finite != 0])))
            assert zeros == extras.count(0)


def test_long_runs_of_zeros_hide_no_magnitude(place):
    array = np.zeros(400_000, "float32")
    array[[70_000, 70_001, -1]] = -0.0, -1e-5, 10
    magnitudes, zeros = Values(keras.ops.convert_to_tensor(array)).log10_histogram()
    assert_matches_numpy(magnitudes, np.log10(abs(array[array != 0].astype("float64"))))
    assert zeros == len(array) - 2


@pytest.mark.parametrize("size", [1, 70_000])
def test_degenerate_tensors(place, size):
    def full(value):
        return Values(keras.ops.full((size,), value, "float32"))

    assert full(np.nan).histogram() is None
    assert full(0.0).log10_histogram() == (None, size)
    assert list(full(100.0).histogram().buckets()[-1]) == [100, 100, size]
    assert list(full(-100.0).log10_histogram()[0].buckets()[-1]) == [2, 2, size]
    assert full(3.0).relative_change(full(2.0)) == pytest.approx(0.5)
    assert full(3.0).relative_change(full(0.0)) is None


@pytest.mark.parametrize("group", [1, 4])
def test_steps_move_one_small_vector_and_histograms_move_bins(group, monkeypatch, tmp_path):
    class Transfers(gradcb.GradientCallback):
        def on_train_batch_end(self, batch, logs=None):
            calls.append(list(sizes))
            sizes.clear()

    def counting(self, tensor):
        if not isinstance(tensor, np.ndarray):
            sizes.append(int(np.prod(tensor.shape)))
        return to_numpy(self, tensor)

    sizes, calls, to_numpy = [], [], type(backend()).to_numpy
    monkeypatch.setattr(type(backend()), "to_numpy", counting)
    monkeypatch.setattr(type(backend()), "on_host", lambda *_: False)
    gradients = np.random.default_rng(0).normal(size=(8, 100_000))
    model, x, y = scripted(gradients, steps_per_execution=group)
    callbacks = [
        gradcb.GradientTensorBoard(tmp_path),
        gradcb.GradientNaNCheck(),
        gradcb.GradientNormStopping(1e-9),
    ]
    fit(model, x, y, *callbacks, Transfers(), batch_size=1)
    assert read_log(tmp_path)["gradient_histogram/m/linear/weight"][1][:, 2].sum() == 100_000
    assert max(calls[0]) <= 40
    for ordinary in calls[1:]:
        assert len(ordinary) == (1 if FUSES_STEPS else group)
        assert sum(ordinary) <= 10 * group
