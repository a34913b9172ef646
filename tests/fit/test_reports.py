import dataclasses

import keras
import numpy as np
import pytest
from helpers import (
    BACKEND,
    Recorder,
    Weights,
    assert_reports,
    assert_same,
    batch_of,
    data,
    dense_model,
    fit,
    in_each_mode,
    numpy_gradients,
    poisoned,
    read_log,
    record,
    scripted,
    sgd_gradients,
    state,
)
from keras import layers

import keras_gradcb as gradcb


@in_each_mode
def test_reports_equal_the_weight_change_under_sgd(mode):
    x, y = data()
    model = dense_model(**mode)
    recorder = record(model, x, y, epochs=2)
    assert_reports(recorder.reports, sgd_gradients(dense_model(**mode), x, y, epochs=2))
    assert recorder.column("step") == list(range(1, 9))
    assert recorder.column("epoch") == [0] * 4 + [1] * 4
    assert recorder.column("batch") == [0, 1, 2, 3] * 2
    last = recorder.reports[-1]
    assert list(last.norms) == ["a/kernel", "a/bias", "b/kernel", "b/bias"]
    assert (last.applied, last.nonfinite, last.missing, last.loss_scale) == (True, (), (), None)
    assert last.optimizer_norms == {model.optimizer.name: last.global_norm}
    with pytest.raises(dataclasses.FrozenInstanceError):
        last.step = 0


@in_each_mode
def test_embedding_with_repeated_tokens(mode):
    def build():
        embedding = layers.Embedding(6, 2, keras.initializers.RandomNormal(seed=1))
        model = keras.Sequential([keras.Input((3,), dtype="int32"), embedding, layers.Flatten()])
        model.compile(keras.optimizers.SGD(0.1), "mse", **mode)
        return model

    x = np.array([[1, 1, 1], [1, 4, 4], [0, 1, 4], [4, 4, 4]] * 2)
    y = np.ones((8, 6), "float32")
    recorder = record(build(), x, y, gradcb.GradientNaNCheck())
    assert_reports(recorder.reports, sgd_gradients(build(), x, y))


def test_loss_is_the_steps_own():
    x, y = data()
    weights = Weights()
    recorder = record(dense_model(), x, y, weights)
    expected = [numpy_gradients(weights.seen[i], *batch_of(i, x, y))[0] for i in range(4)]
    np.testing.assert_allclose(recorder.column("loss"), expected, rtol=1e-5)


@in_each_mode
def test_norms_hold_from_tiny_to_huge(mode):
    random = np.random.default_rng(0)
    gradients = [random.normal(size=50) * 10.0**power for power in range(-30, 31, 3)]
    gradients.append(np.zeros(50))
    model, x, y = scripted(gradients, keras.optimizers.SGD(0.0), **mode)
    recorder = record(model, x, y, batch_size=1)
    np.testing.assert_allclose(
        recorder.column("global_norm"), np.linalg.norm(gradients, axis=1), rtol=1e-5
    )
    assert not any(recorder.column("nonfinite"))


def test_norm_of_a_long_tensor_is_exact():
    model, x, y = scripted([np.full(9_000_000, 0.1)])
    recorder = Recorder()
    fit(model, x, y, recorder, batch_size=1)
    assert recorder.reports[0].global_norm == pytest.approx(300, rel=1e-3)


@in_each_mode
@pytest.mark.parametrize("nan_check", [False, True])
def test_watching_changes_nothing(mode, nan_check, tmp_path):
    def train(*callbacks):
        middle = [layers.BatchNormalization(), layers.Dropout(0.3, seed=1)]
        model = dense_model(keras.optimizers.Adam(0.01), middle, metrics=["mae"], **mode)
        history = fit(model, *data(), *callbacks, epochs=2, validation_data=data(1)).history
        return state(model), history

    watching = [gradcb.GradientTensorBoard(tmp_path), gradcb.GradientHistory(), Recorder(1)]
    watching += [gradcb.GradientNormStopping(1e-9), *[gradcb.GradientNaNCheck()] * nan_check]
    (ours, our_history), (plain, history) = train(*watching), train()
    fused_by_xla = mode.get("jit_compile") or (BACKEND == "jax" and not mode)
    tolerance = 1e-6 if nan_check and fused_by_xla else 0.0
    assert_same(ours, plain, tolerance)
    assert set(our_history) == {*history, "gradient_norm"}
    assert_same([our_history[key] for key in history], list(history.values()), tolerance)


def test_gradient_freq_is_each_callbacks_own():
    never, third = Recorder(), Recorder(gradient_freq=3)
    fit(dense_model(), *data(7), never, third)
    assert not any(never.column("gradients"))
    assert [report.step for report in third.reports if report.gradients] == [3, 6]


def test_gradient_norm_in_logs():
    seen = []
    later = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda _, logs: seen.append(logs["gradient_norm"])
    )
    x, y = data()
    recorder = Recorder()
    with pytest.warns(RuntimeWarning):
        history = fit(
            dense_model(), poisoned(x, 1), y, recorder, gradcb.GradientNaNCheck("skip"), later
        )
    norms = recorder.column("global_norm")
    np.testing.assert_array_equal(seen, norms)
    assert history.history["gradient_norm"] == [pytest.approx(np.nanmean(norms))]


def test_steps_continue_across_fits_compiles_and_checkpoints(tmp_path):
    x, y = data(2)
    model = dense_model()
    fit(model, x, y)
    assert record(model, x, y).column("step") == [3, 4]
    model.save(tmp_path / "model.keras")
    model.compile("adam", "mse")
    assert record(model, x, y).column("step") == [5, 6]
    restored = keras.saving.load_model(tmp_path / "model.keras")
    assert record(restored, x, y).column("step") == [5, 6]


class Subclassed(keras.Model):
    def __init__(self):
        super().__init__(name="m")
        self.inner = layers.Dense(1, kernel_initializer="ones", name="a")

    def call(self, x):
        return self.inner(x)


def unbuilt_sequential():
    return keras.Sequential([layers.Dense(1, kernel_initializer="ones", name="a")], name="m")


@in_each_mode
@pytest.mark.parametrize("build", [Subclassed, unbuilt_sequential])
def test_unbuilt_models(build, mode, tmp_path):
    model, twin = build(), build()
    twin(data()[0])
    for each in (model, twin):
        each.compile(keras.optimizers.SGD(0.1), "mse", **mode)
    recorder = record(
        model, *data(), gradcb.GradientNaNCheck(), gradcb.GradientTensorBoard(tmp_path)
    )
    expected = sgd_gradients(twin, *data())
    assert_reports(recorder.reports, expected)
    assert list(recorder.reports[0].norms) == ["m/a/kernel", "m/a/bias"]
    ratio = 0.1 * np.linalg.norm(expected[0][0]) / np.sqrt(3)
    assert read_log(tmp_path)["update_ratio/m/a/kernel"][1] == pytest.approx(ratio, abs=1e-6)


def test_no_trainable_weights_only_warns():
    model = dense_model()
    model.trainable = False
    model.compile("sgd", "mse")
    with pytest.warns(UserWarning, match="trainable weights"):
        recorder = record(model, *data(), gradcb.GradientNaNCheck("skip"))
    assert recorder.reports == []


def test_a_layer_with_keras_trainer_mixed_in():
    trainer = next(c for c in keras.Model.__mro__ if c.__module__.endswith(f"{BACKEND}.trainer"))

    class Trainable(trainer, layers.Dense):
        def __init__(self):
            layers.Dense.__init__(self, 1, kernel_initializer="ones")
            trainer.__init__(self)
            self.build((None, 3))
            self.compile(keras.optimizers.SGD(0.1), "mse")

    reports = record(Trainable(), *data(), gradcb.GradientNaNCheck()).reports
    assert_reports(reports, sgd_gradients(Trainable(), *data()))


def test_a_gradient_that_is_constantly_zero():
    model = dense_model(middle=[layers.Lambda(lambda x: x * 0 + keras.ops.stop_gradient(x))])
    assert record(model, *data(1)).reports[0].norms["a/kernel"] == 0
    model = dense_model(middle=[layers.Lambda(keras.ops.stop_gradient)])
    report = record(model, *data(1), gradcb.GradientNaNCheck()).reports[0]
    assert report.norms.get("a/kernel", 0) == 0 < report.global_norm


def test_the_norm_of_a_large_kernel():
    random = np.random.default_rng(0)
    x, y = (random.normal(size=(4, size)).astype("float32") for size in (600, 1000))
    layer = keras.layers.Dense(1000, use_bias=False, kernel_initializer="zeros")
    model = keras.Sequential([keras.Input((600,)), layer])
    model.compile("sgd", "mse")
    expected = -2 * x.astype("float64").T @ y / y.size
    assert_reports(record(model, x, y).reports, [[expected]], tolerance=1e-5)
