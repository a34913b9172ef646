"""The gradient callbacks work beside each other and beside Keras' own, in any order."""

import keras
import numpy as np
import pytest
from helpers import (
    BACKEND,
    Recorder,
    assert_reports,
    assert_same,
    data,
    dense_model,
    fit,
    global_norm,
    poisoned,
    read_log,
    scripted,
    sgd_gradients,
    values,
)

import keras_gradcb as gradcb


def test_order_does_not_change_what_each_sees(tmp_path):
    class Vandal(gradcb.GradientCallback):
        def on_gradients(self, report):
            report.norms.clear()
            report.gradients["a/kernel"][:] = 0

    def run(order):
        recorder, log_dir = Recorder(1), tmp_path / str(order)
        callbacks = [Vandal(1), recorder, gradcb.GradientTensorBoard(log_dir)]
        callbacks += [gradcb.GradientNormStopping(1e-9), gradcb.GradientNaNCheck()]
        with pytest.raises(gradcb.NonFiniteGradientError):
            fit(dense_model(), poisoned(data()[0], 3), data()[1], *callbacks[::order])
        assert_reports(recorder.reports[:3], sgd_gradients(dense_model(), *data(3)))
        assert recorder.column("applied") == [True, True, True, False]
        return {tag: list(steps) for tag, steps in read_log(log_dir).items()}

    assert run(1) == run(-1)


@pytest.mark.parametrize("order", [1, -1])
def test_beside_keras_own_callbacks(order, tmp_path):
    def train(folder, *ours):
        model = dense_model(keras.optimizers.SGD(0.1, use_ema=True))
        theirs = [
            keras.callbacks.SwapEMAWeights(swap_on_epoch=True),
            keras.callbacks.ModelCheckpoint(
                str(folder / "best.weights.h5"), save_weights_only=True
            ),
            keras.callbacks.CSVLogger(folder / "log.csv"),
            keras.callbacks.EarlyStopping(patience=9),
        ]
        if BACKEND == "tensorflow":
            theirs.append(keras.callbacks.TensorBoard(str(folder)))
        folder.mkdir()
        callbacks = [list(ours), theirs][::order]
        fit(model, *data(), *callbacks[0], *callbacks[1], epochs=2, validation_data=data(1))
        model.load_weights(folder / "best.weights.h5")
        return values(model.weights)

    folder = tmp_path / "ours"
    assert_same(train(folder, gradcb.GradientTensorBoard(folder)), train(tmp_path / "plain"))
    assert list(read_log(folder)["gradients/global_norm"]) == list(range(1, 9))
    assert ("gradient_norm" in (folder / "log.csv").read_text()) == (order == 1)
    assert (folder / "train").exists() == (BACKEND == "tensorflow")


def test_early_stopping_monitors_the_gradient_norm():
    model, x, y = scripted([1.0, 2.0])
    early = keras.callbacks.EarlyStopping(monitor="gradient_norm", mode="min", patience=2)
    history = fit(model, x, y, gradcb.GradientCallback(), early, batch_size=1, epochs=9)
    assert history.history["gradient_norm"] == [1.5] * 3


@pytest.mark.parametrize("order", [1, -1])
def test_resumed_run_has_no_doubled_or_missing_step(order, tmp_path):
    def callbacks():
        return [
            gradcb.GradientTensorBoard(tmp_path),
            keras.callbacks.BackupAndRestore(str(tmp_path / "backup")),
        ][::order]

    class Crash(gradcb.GradientCallback):
        def on_gradients(self, report):
            if report.step == 7:
                raise MemoryError

    with pytest.raises(MemoryError):
        fit(dense_model(), *data(), *callbacks(), Crash(), epochs=3)
    fit(dense_model(), *data(), *callbacks(), epochs=3)
    curve = read_log(tmp_path)["gradients/global_norm"]
    assert list(curve) == list(range(1, 13))
    expected = sgd_gradients(dense_model(), *data(), epochs=3)
    np.testing.assert_allclose(list(curve.values()), list(map(global_norm, expected)), rtol=1e-3)
