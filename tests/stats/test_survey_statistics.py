"""Properties of the survey's estimators, on seeded random input."""

import numpy as np
import pytest

from keras_gradcb._stats.magnitudes import Magnitudes
from keras_gradcb._stats.noise import noise_scale


@pytest.mark.parametrize("seed", range(20))
def test_counted_percentiles_match_numpy_at_any_scale(seed):
    random = np.random.default_rng(seed)
    values = random.standard_t(2, int(10 ** random.uniform(0, 5.2))) * 10 ** random.uniform(-30, 30)
    values[random.random(len(values)) < random.uniform(0, 0.8)] = 0
    magnitudes = Magnitudes()
    for part in np.array_split(values, 3):
        magnitudes.add_all(part)
    for percent in (*random.uniform(0, 100, 5), 99.9, 100):
        value, low, high = magnitudes.percentile(percent)
        assert value == pytest.approx(np.percentile(abs(values), percent), rel=0.02, abs=0)
        assert low == value == high


def test_a_sampled_percentile_states_its_error():
    random = np.random.default_rng(0)
    values = abs(random.standard_t(3, 200_000))
    expected, covered = np.percentile(values, 99.9), 0
    for _ in range(40):
        magnitudes = Magnitudes()
        magnitudes.add_sample(random.choice(values, 10_000), np.full(10_000, 20.0), values.max())
        _, low, high = magnitudes.percentile(99.9)
        covered += low <= expected <= high
    assert covered >= 34


def estimate(gradients, rows):
    return noise_scale(np.linalg.norm(gradients, axis=1), rows, np.linalg.norm(rows @ gradients))


@pytest.mark.parametrize("seed", range(10))
def test_noise_scale_finds_the_true_ratio_with_uneven_batches(seed):
    random = np.random.default_rng(seed)
    mean, deviations = random.normal(size=20), random.uniform(0.1, 5, 20)
    rows = random.integers(1, 64, 500)
    gradients = mean + random.normal(size=(500, 20)) * deviations / np.sqrt(rows)[:, None]
    result = estimate(gradients, rows)
    assert result == pytest.approx(deviations @ deviations / (mean @ mean), rel=0.1)
    assert estimate(gradients * 1e-30, rows) == pytest.approx(result)


def test_noise_scale_is_the_papers_formula_for_equal_batches():
    gradients = np.random.default_rng(0).normal(1, 1, size=(6, 5))
    b, total = 8, 48
    small, large = (gradients**2).sum(axis=1).mean(), (gradients.mean(axis=0) ** 2).sum()
    signal = (total * large - b * small) / (total - b)
    trace = (small - large) / (1 / b - 1 / total)
    assert estimate(gradients, np.full(6, b)) == pytest.approx(trace / signal)
