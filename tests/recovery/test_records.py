"""Which values count as corrupt, over many random tables."""

import keras
import numpy as np
import pytest
from helpers import on_one_backend

from keras_gradcb._recovery.records import BatchRecords, KnownRows

pytestmark = on_one_backend
ROWS, TRIALS = 2000, 20


def suspects(x, y):
    records = BatchRecords((np.float32(x), np.float32(y)))
    return KnownRows(keras.Sequential()).find_suspects(records)


def tables():
    for seed in range(TRIALS):
        random = np.random.default_rng(seed)
        yield random, random.normal(size=(ROWS, 10)), random.normal(size=ROWS)


TAILS = {
    "lognormal": lambda random: random.lognormal(0, 3, ROWS),
    "Pareto": lambda random: random.pareto(0.8, ROWS),
    "Cauchy": lambda random: random.standard_cauchy(ROWS),
    "counts": lambda random: random.poisson(random.lognormal(0, 2.5, ROWS)),
    "rare claims": lambda random: (random.random(ROWS) < 0.003) * random.uniform(500, 5000, ROWS),
    "common shocks": lambda random: random.normal(2000, 50, ROWS) ** (random.random(ROWS) < 0.1),
}


@pytest.mark.parametrize("draw", TAILS.values(), ids=TAILS)
def test_a_heavy_tail_is_valid(draw):
    assert [suspects(x, draw(random)) for random, x, _ in tables()] == [[]] * TRIALS


@pytest.mark.parametrize("mark", ["flag", "category", "threshold"])
def test_huge_targets_that_an_input_explains_are_valid(mark):
    for random, x, y in tables():
        x[:, 1], x[:, 2] = 0, random.integers(200, size=ROWS)
        rows = {"flag": [7], "category": np.arange(8), "threshold": np.argsort(x[:, 0])[-8:]}[mark]
        x[7, 1], x[:8, 2] = mark == "flag", 77
        y[rows] += 5000
        assert suspects(x, y) == []


@pytest.mark.parametrize("where", ["target", "input", "both"])
@pytest.mark.parametrize("count", [1, 3, 30])
def test_a_code_that_nothing_explains_is_found(where, count):
    misses = 0
    for random, x, y in tables():
        rows, code = (
            np.sort(random.choice(ROWS, count, replace=False)),
            random.choice([-999, 9999, 1e6]),
        )
        y[rows] = y[rows] if where == "input" else code
        x[rows, 3] = x[rows, 3] if where == "target" else code
        misses += suspects(x, y) != rows.tolist()
    assert misses <= 1


def test_a_code_is_found_among_valid_huge_targets():
    for _, x, y in tables():
        x[:, 1] = np.arange(ROWS) < 8
        y[:8], y[500] = y[:8] + 4000, -9999
        assert suspects(x, y) == [500]


def test_a_code_is_judged_by_its_own_column_and_an_outage_does_not_explain_it():
    for _, x, y in tables():
        x[:, 0], x[:, 1], y = np.arange(ROWS), 1013 + x[:, 1], 100 + y
        x[7, 2], y[500:505] = -999, -9999
        assert suspects(x, y) == [7, *range(500, 505)]


def test_a_large_value_that_is_no_code_is_valid_whatever_marks_it():
    for _, x, y in tables():
        y[::400] += 1500
        assert suspects(x, y) == []
