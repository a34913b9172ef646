"""Each way of training, against the closed form, with the NaN check off and on, and a NaN."""

import keras
import numpy as np
import pytest
from helpers import (
    BACKEND,
    BATCH,
    OLDEST_KERAS,
    Recorder,
    Weights,
    assert_reports,
    assert_same,
    batch_of,
    data,
    dense_model,
    fit,
    global_norm,
    in_each_mode,
    numpy_gradients,
    only_on,
    poisoned,
    read_log,
    record,
    scripted,
    sgd_gradients,
    state,
    stateful_model,
    values,
    without_batch,
)
from keras import optimizers

import keras_gradcb as gradcb

pytestmark = pytest.mark.filterwarnings("ignore:Step .* is skipped")

BUILT_IN = sorted(
    name
    for name, cls in vars(optimizers).items()
    if isinstance(cls, type)
    and issubclass(cls, optimizers.Optimizer)
    and name not in ("Optimizer", "LossScaleOptimizer", "MultiOptimizer")
)
needs_multi_optimizer = pytest.mark.skipif(
    not hasattr(optimizers, "MultiOptimizer"), reason="this Keras has no MultiOptimizer"
)


def multi(**arguments):
    inner = {"a/.*": optimizers.Adam(0.01, **arguments)}
    return optimizers.MultiOptimizer(
        optimizers.OptimizerMap(optimizers.SGD(0.1, **arguments), inner)
    )


def check_mode(
    build, accumulate=1, batches=6, epochs=1, bad=3, nan_checks=(False, True), tolerance=1e-4
):
    """`build()` trains with the closed form's gradients, as without us, and drops a bad batch."""
    x, y = data(batches)
    twin, weights = build(steps_per_execution=1), Weights()
    fit(twin, x, y, weights, epochs=epochs)
    per_batch = [
        numpy_gradients(weights.seen[i], *batch_of(i % batches, x, y))[1]
        for i in range(batches * epochs)
    ]
    expected = [
        [np.mean(g, axis=0) for g in zip(*per_batch[i : i + accumulate], strict=True)]
        for i in range(0, len(per_batch) - accumulate + 1, accumulate)
    ]
    if False in nan_checks:
        model, recorder = build(), Recorder(gradient_freq=4)
        fit(model, x, y, recorder, epochs=epochs)
        assert_reports(recorder.reports, expected, tolerance)
        assert recorder.column("step") == list(range(1, len(expected) + 1))
        assert_same(state(model), state(twin), 1e-6)

    # One more batch, which is bad.
    x, y = (np.insert(a, [bad * BATCH] * BATCH, np.nan, axis=0) for a in (x, y))
    model, recorder, check = build(), Recorder(), gradcb.GradientNaNCheck("skip")
    fit(model, x, y, recorder, check, epochs=epochs)
    assert_reports([report for report in recorder.reports if report.applied], expected, tolerance)
    assert check.skipped_steps[0] == bad // accumulate + 1 and len(check.skipped_steps) == epochs
    assert_same(state(model), state(twin), 1e-6)
    return recorder


def builder(optimizer, **fixed):
    return lambda **arguments: dense_model(optimizer(), **{**fixed, **arguments})


@pytest.mark.parametrize("name", BUILT_IN)
def test_every_built_in_optimizer(name):
    if name == "Muon" and OLDEST_KERAS:
        pytest.skip("this Keras has no working Muon")
    check_mode(builder(getattr(optimizers, name)), batches=3, bad=1, nan_checks=[True])


@pytest.mark.parametrize(
    "arguments",
    [
        {"clipnorm": 0.01},
        {"clipvalue": 0.01},
        {"global_clipnorm": 0.01},
        {
            "weight_decay": 0.1,
            "use_ema": True,
            "ema_overwrite_frequency": 2,
            "learning_rate": optimizers.schedules.ExponentialDecay(0.1, 1, 0.5),
        },
    ],
    ids=lambda arguments: next(iter(arguments)),
)
def test_optimizer_options(arguments):
    check_mode(builder(lambda: optimizers.Adam(**arguments)))


def test_constraints():
    def build(**arguments):
        model = dense_model(**arguments)
        model.weights[0].constraint = keras.constraints.MaxNorm(0.5)
        return model

    check_mode(build)


@needs_multi_optimizer
@pytest.mark.parametrize("accumulate", [1, 2])
def test_multi_optimizer(accumulate):
    steps = accumulate if accumulate > 1 else None
    check_mode(builder(lambda: multi(gradient_accumulation_steps=steps)), accumulate)


@needs_multi_optimizer
def test_multi_optimizer_whose_parts_accumulate_differently():
    inner = {"a/.*": optimizers.SGD(0.1, gradient_accumulation_steps=2)}

    def build():
        return dense_model(
            optimizers.MultiOptimizer(
                optimizers.OptimizerMap(
                    optimizers.SGD(0.1),
                    {k: v.from_config(v.get_config()) for k, v in inner.items()},
                )
            )
        )

    first, second = record(build(), *data(2)).reports
    expected = sgd_gradients(build(), *data(2))
    assert_reports([first, second], [expected[0][2:], expected[1]])


@in_each_mode
def test_accumulation_across_an_epochs_end(mode):
    build = builder(lambda: optimizers.Adam(0.01, gradient_accumulation_steps=3), **mode)
    recorder = check_mode(build, accumulate=3, batches=4, epochs=2, bad=2)
    assert recorder.column("step") == [1, 2]
    assert recorder.column("epoch") == [0, 1]


def test_raise_under_accumulation_names_the_pending_step(tmp_path):
    model, x, y = scripted([1, 3, 5, np.nan], optimizers.SGD(1.0, gradient_accumulation_steps=2))
    with pytest.raises(gradcb.NonFiniteGradientError, match="Step 2"):
        fit(
            model,
            x,
            y,
            gradcb.GradientNaNCheck(),
            gradcb.GradientTensorBoard(tmp_path),
            batch_size=1,
        )
    assert read_log(tmp_path)["gradients/nonfinite"] == {2: 1}
    (report,) = record(model, x[:1], y[:1]).reports
    assert (report.step, report.global_norm) == (2, 3)


@pytest.mark.parametrize("accumulate", [1, 2])
@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
def test_loss_scale(dynamic, accumulate):
    def optimizer():
        steps = accumulate if accumulate > 1 else None
        inner = optimizers.SGD(0.1, loss_scale_factor=128.0, gradient_accumulation_steps=steps)
        return (
            optimizers.LossScaleOptimizer(inner, 128.0, dynamic_growth_steps=4)
            if dynamic
            else inner
        )

    scales = check_mode(builder(optimizer), accumulate).column("loss_scale")
    assert (scales[0], scales[-1]) == (128, 256 if dynamic else 128)


@in_each_mode
def test_steps_per_execution_with_a_short_last_group(mode):
    build = builder(optimizers.Adam, steps_per_execution=4, **mode)
    recorder = check_mode(build, batches=6, epochs=2, bad=2)
    assert recorder.column("batch") == list(range(7)) * 2


def test_steps_per_execution_with_accumulation():
    build = builder(lambda: optimizers.Adam(gradient_accumulation_steps=2), steps_per_execution=5)
    check_mode(build, accumulate=2, batches=8)


@pytest.mark.parametrize("action", ["raise", "stop"])
def test_nan_inside_a_group_leaves_the_last_good_step(action, capsys):
    x, y = data(8)
    model, twin = stateful_model(steps_per_execution=5), stateful_model()
    try:
        fit(model, poisoned(x, 3), y, gradcb.GradientNaNCheck(action))
        message = capsys.readouterr().out
    except gradcb.NonFiniteGradientError as error:
        message = str(error)
    fit(twin, x[:12], y[:12])
    assert_same(state(model), state(twin), 1e-5)
    assert "Step 4: the inputs" in message


@pytest.mark.parametrize(
    "policy, tolerance", [("mixed_float16", 1e-2), ("mixed_bfloat16", 5e-2), ("float64", 1e-6)]
)
def test_precisions(policy, tolerance):
    if policy == "float64" and BACKEND == "jax":
        pytest.skip("jax has no float64 unless it is enabled for the whole process")

    def build(**arguments):
        keras.config.set_dtype_policy(policy)
        optimizer = optimizers.SGD(0.1)
        if policy == "mixed_float16":
            optimizer = optimizers.LossScaleOptimizer(optimizer, 256.0)
        return dense_model(optimizer, **arguments)

    check_mode(build, tolerance=tolerance)


@in_each_mode
@pytest.mark.parametrize("nan_check", [False, True])
def test_an_overflow_that_the_loss_scaler_handles(nan_check, mode, tmp_path):
    keras.config.set_dtype_policy("mixed_float16")
    x, y = data(6)
    model, twin = dense_model(**mode), dense_model(**mode)
    stopping = gradcb.GradientNormStopping(1e-6)
    checks = [gradcb.GradientNaNCheck()] * nan_check
    recorder = record(model, x, y + 5, stopping, gradcb.GradientTensorBoard(tmp_path), *checks)
    changes = sgd_gradients(twin, x, y + 5)
    applied = [global_norm(change) > 0 for change in changes]
    assert recorder.column("applied") == applied and not applied[0] and applied[-1]
    assert_reports(recorder.reports[-1:], changes[-1:], 1e-3)
    assert_same(state(model), state(twin), 1e-3)
    assert stopping.stopped_step is None
    log = read_log(tmp_path)
    assert list(log["gradients/loss_scale"].values())[:2] == [2**15, 2**14]
    assert "gradients/nonfinite" not in log


def test_a_backward_nan_shows_once_the_scale_is_down_to_1():
    optimizer = optimizers.LossScaleOptimizer(optimizers.SGD(), initial_scale=4.0)
    model, x, y = scripted([1.0] * 5)
    model.compile(optimizer, lambda y, output: keras.ops.sqrt(output))
    with pytest.raises(gradcb.NonFiniteGradientError) as caught:
        fit(model, x, y, gradcb.GradientNaNCheck(), batch_size=1)
    assert caught.value.step == 3
    assert values([optimizer.dynamic_scale]) == [1]


@only_on("torch", lacks="torch.compile")
@pytest.mark.slow
def test_torch_compile():
    from torch._dynamo.utils import counters

    x, y = data()
    model, twin = dense_model(jit_compile=True), dense_model(jit_compile=True)
    # Compiled code from a plain fit must neither bypass the hook nor keep it.
    fit(model, x, y)
    counters.clear()
    recorder = record(model, poisoned(x, 1), y, gradcb.GradientNaNCheck("skip"))
    # The forward pass with its loss, and the update; and none anew for a later step.
    assert counters["stats"]["unique_graphs"] <= 3
    assert sum(counters["graph_break"].values()) <= 5
    fit(model, x, y)
    fit(twin, x, y)
    expected = sgd_gradients(twin, *without_batch(1, x, y))
    fit(twin, x, y)
    assert recorder.column("applied") == [True, False, True, True]
    assert_reports([report for report in recorder.reports if report.applied], expected)
    assert_same(state(model), state(twin))


@only_on("tensorflow", lacks="second trace for a step that creates variables")
def test_the_update_is_traced_once():
    updates = []

    class Counting(optimizers.Adam):
        def update_step(self, gradient, variable, learning_rate):
            updates.append(variable)
            super().update_step(gradient, variable, learning_rate)

    model = stateful_model(Counting())
    fit(model, *data(), gradcb.GradientNaNCheck())
    assert len(updates) == len(model.trainable_weights)


@only_on("tensorflow", lacks="`tf.function`")
def test_functions_run_eagerly_on_request(request):
    import tensorflow as tf

    x, y = data()
    expected = sgd_gradients(dense_model(), x, y)
    eager = []

    def note(values):
        eager.append(tf.executing_eagerly())
        return values

    model = dense_model(middle=[keras.layers.Lambda(note, output_shape=(4,))])
    tf.config.run_functions_eagerly(True)
    request.addfinalizer(lambda: tf.config.run_functions_eagerly(False))
    assert_reports(record(model, x, y).reports, expected)
    assert eager.count(True) == 4
