"""What a callback can ask to be done inside the step."""

import functools
import math
import pathlib
import runpy

import keras
import numpy as np
import pytest
from custom_steps import TwoPlayers, WritesWeights
from helpers import (
    BACKEND,
    Asks,
    Weights,
    assert_same,
    batch_of,
    data,
    dense_model,
    fit,
    global_norm,
    in_each_mode,
    poisoned,
    read_log,
    scripted,
    state,
    stateful_model,
    values,
    without_batch,
)

import keras_gradcb as gradcb

pytestmark = pytest.mark.filterwarnings("ignore:Step .* is skipped")
ZCLIP = pathlib.Path(__file__).parents[2] / "examples" / "zclip.py"


def weight(model):
    return values(model.weights)[0]


def spiked(y, batch):
    y = y.copy()
    batch_of(batch, y)[0][:] = 1e4
    return y


def numpy_zclip(gradients):
    """The sum of the clipped gradients, and the threshold at each step that has one."""
    norms = np.linalg.norm(gradients, axis=1)
    total, thresholds = gradients[:25].sum(axis=0), {}
    mean, variance = norms[:25].mean(), norms[:25].var()
    for index in range(25, len(norms)):
        std = np.sqrt(variance)
        z, thresholds[index + 1] = (norms[index] - mean) / std, mean + 2.5 * std
        kept = mean + 2.5**2 * std / z if z > 2.5 else norms[index]
        total = total + gradients[index] * kept / norms[index]
        mean = 0.97 * mean + 0.03 * kept
        variance = 0.97 * variance + 0.03 * (kept - mean) ** 2
    return total, thresholds


@in_each_mode
def test_the_zclip_example_matches_numpy(mode, tmp_path):
    gradients = np.random.default_rng(0).normal(1, 0.2, (40, 3))
    gradients[[27, 28, 35]] *= [[2], [1000], [5]]
    model, x, y = scripted(gradients, steps_per_execution=4, **mode)
    zclip = runpy.run_path(ZCLIP)["ZClip"]()
    fit(model, x, y, zclip, gradcb.GradientTensorBoard(tmp_path), batch_size=1)
    total, thresholds = numpy_zclip(gradients)
    np.testing.assert_allclose(weight(model), -total, rtol=1e-5)
    assert read_log(tmp_path)["zclip/threshold"] == pytest.approx(thresholds, rel=1e-5)
    assert len(ZCLIP.read_text().splitlines()) < 40


def unchanged(norm):
    return norm


def test_rules_that_do_not_act_leave_training_as_it_is():
    model, twin = stateful_model(), stateful_model()
    fit(model, *data(8), Asks(clip_norm=unchanged, learning_rate_factor=1), Asks(clip_norm=1e9))
    fit(twin, *data(8))
    assert_same(state(model), state(twin), 1e-6 if BACKEND == "jax" else 0)


@in_each_mode
def test_a_norm_over_the_limit_reaches_nothing(mode):
    x, y = data()
    model, twin = stateful_model(**mode), stateful_model(**mode)
    limit, check = Asks(max_norm=100), gradcb.GradientNaNCheck()
    fit(model, x, spiked(y, 1), limit, check)
    fit(twin, *without_batch(1, x, y))
    assert_same(state(model), state(twin), 1e-5)
    assert limit.column("applied") == [True, False, True, True]
    withheld = limit.results[1].withheld
    assert (withheld.by, withheld.consequence) == (("max_norm",), "No weight was changed.")
    assert_same(values(withheld.data[:1]), batch_of(1, x))


def test_a_limit_skips_nan_but_leaves_an_overflow_to_the_loss_scaler():
    optimizer = keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(1.0), initial_scale=2.0)
    model, x, y = scripted([3e38, np.nan, 2.0], optimizer)
    limit = Asks(max_norm=5)
    fit(model, x, y, limit, batch_size=1)
    assert [result.withheld and result.withheld.by for result in limit.results] == [
        None,
        ("max_norm",),
        None,
    ]
    assert (limit.column("loss_scale"), weight(model)) == ([2, 1, 1], [-2])


def doubled(norm):
    return 2 * norm


def lowered(norm):
    return norm - 3


def test_a_function_can_neither_let_nan_through_nor_reverse_the_step():
    model, x, y = scripted([1.0, np.nan, np.inf, 5.0])
    fit(model, x, y, asks := Asks(max_norm=doubled, clip_norm=lowered), batch_size=1)
    assert (asks.column("applied"), weight(model)) == ([True, False, False, True], [-2])


def test_the_nan_check_acts_beside_a_limit_on_its_own_findings_only():
    x, y = data()
    check, limit = gradcb.GradientNaNCheck("skip"), Asks(max_norm=100)
    fit(dense_model(), poisoned(x, 2), spiked(y, 0), check, limit)
    assert check.skipped_steps == [3]
    assert limit.results[2].withheld.by == ("max_norm", "check_finite")


def test_a_spike_does_not_stay_in_the_accumulators():
    optimizer = keras.optimizers.SGD(1.0, gradient_accumulation_steps=2)
    model, x, y = scripted([1000.0, 1.0, 1000.0, 3.0, 5.0, 7.0], optimizer)
    fit(model, x, y, limit := Asks(max_norm=10), batch_size=1)
    assert (limit.column("global_norm"), weight(model)) == ([2, 6], [-8])


def test_a_limit_takes_back_a_step_that_writes_the_weights_itself():
    x, y = data()
    model, twin = dense_model(cls=WritesWeights), dense_model()
    fit(model, x, spiked(y, 1), Asks(max_norm=100))
    fit(twin, *without_batch(1, x, y))
    assert_same(values(model.weights), values(twin.weights), 1e-6)


@pytest.mark.parametrize(
    "make",
    [
        lambda rate: keras.optimizers.AdamW(rate, weight_decay=0.5),
        lambda rate: keras.optimizers.LossScaleOptimizer(
            keras.optimizers.SGD(
                keras.optimizers.schedules.ExponentialDecay(rate, 1, 0.8),
                momentum=0.9,
                gradient_accumulation_steps=2,
            )
        ),
    ],
    ids=["weight decay", "schedule, scaler and accumulation"],
)
def test_a_rate_factor_trains_as_that_rate_would(make):
    model, twin = dense_model(make(0.08)), dense_model(make(0.01))
    fit(model, *data(), Asks(learning_rate_factor=0.5), Asks(learning_rate_factor=0.25))
    fit(twin, *data())
    assert_same(values(model.weights), values(twin.weights), 1e-6)
    assert_same(
        values([model.optimizer.learning_rate]), values([twin.optimizer.learning_rate * 8]), 1e-6
    )


def capped(norm, cap):
    return keras.ops.minimum(norm, cap)


def test_numbers_change_without_a_new_trace_and_rules_come_and_go():
    traces = []

    def loss(y, output):
        traces.append(None)
        return output

    def run(on_steps):
        model, x, y = scripted([8.0] * 6)
        model.compile(keras.optimizers.SGD(1.0), loss, steps_per_execution=3)
        traces.clear()
        fit(model, x, y, Asks(on_steps), batch_size=1)
        return weight(model), len(traces)

    def cap(value):
        return {"clip_norm": functools.partial(capped, cap=value), "learning_rate_factor": value}

    constant, changing = (run({i + 1: cap(f(i)) for i in range(6)}) for f in (lambda i: 1, abs))
    assert (constant[0], changing[0]) == ([-6], [-55])
    assert changing[1] == constant[1] == run({i + 1: {"clip_norm": 1} for i in range(6)})[1]
    assert run({2: {"clip_norm": 1}, 5: {"max_norm": 1}})[0] == [-33]


def test_each_optimizer_by_name_from_the_first_step_on():
    x, y = data(2)
    weights, asks = Weights(), Asks(clip_norm={"player_1": 0.01, "playre": 1})
    with pytest.warns(UserWarning, match="'playre', which no step used.*'player', 'player_1'"):
        fit(dense_model(cls=TwoPlayers), x, np.hstack([y, -y]), asks, weights)
    for change, report in zip(weights.changes(0.1), asks.reports, strict=True):
        assert global_norm(change[:2]) == pytest.approx(report.optimizer_norms["player"], rel=1e-4)
        assert global_norm(change[2:]) == pytest.approx(0.01, rel=1e-3)


def test_a_rate_factor_without_an_optimizer_is_refused():
    with pytest.raises(RuntimeError, match="learning_rate_factor.*uses none"):
        fit(dense_model(cls=WritesWeights), *data(), Asks(learning_rate_factor=0.5))


def test_an_own_loop_is_limited_but_not_clipped():
    model, _, _ = scripted([1.0])

    def update(monitor, value):
        return monitor.update([(keras.ops.full((1,), value), model.weights[0])])

    with gradcb.GradientMonitor(model, [Asks({4: {"clip_norm": 1}}, max_norm=5)]) as monitor:
        assert [update(monitor, value) for value in (5.0, 5.1, math.nan)] == [True, False, False]
        with pytest.raises(ValueError, match="`clip_norm`, which works only inside `fit`"):
            update(monitor, 1.0)
