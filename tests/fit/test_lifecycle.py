"""What every callback promises about the model and about itself."""

import copy
import gc
import os
import threading
import weakref
import zipfile

import keras
import pytest
from helpers import (
    BACKEND,
    Recorder,
    assert_reports,
    assert_same,
    data,
    dense_model,
    fit,
    only_on,
    poisoned,
    record,
    sgd_gradients,
    stateful_model,
    values,
)

import keras_gradcb as gradcb
from keras_gradcb import _backend


def all_callbacks(log_dir):
    return [
        gradcb.GradientTensorBoard(log_dir),
        gradcb.GradientNaNCheck(),
        gradcb.GradientNormStopping(1e-9, check="epoch"),
        gradcb.GradientPrinter(),
        gradcb.GradientAutoClip(warmup=100),
        gradcb.GradientHistory(),
        gradcb.GradientRecovery(),
        gradcb.GradientBackupAndRestore(f"{log_dir}/backup"),
    ]


def patchable():
    classes = [*keras.optimizers.SGD.__mro__, keras.metrics.Mean, keras.Layer]
    return [{k: v for k, v in vars(cls).items() if callable(v)} for cls in classes]


def test_model_is_left_as_keras_made_it(tmp_path):
    model = dense_model()
    fit(model, *data())
    attributes, function, methods = set(vars(model)), model.train_function, patchable()
    fit(model, *data(), *all_callbacks(tmp_path))
    with pytest.raises(gradcb.NonFiniteGradientError):
        fit(model, poisoned(data()[0], 1), data()[1], *all_callbacks(tmp_path))
    assert set(vars(model)) == attributes
    assert model.train_function is function
    assert patchable() == methods


def test_checkpoint_saved_during_fit_holds_nothing_of_ours(tmp_path):
    def saved(name, *callbacks):
        keras.backend.clear_session(free_memory=False)
        path = str(tmp_path / f"{name}.keras")
        fit(
            stateful_model(),
            *data(1),
            *callbacks,
            keras.callbacks.ModelCheckpoint(path, save_freq=1),
        )
        with zipfile.ZipFile(path) as archive:
            assert not any(b"gradcb" in archive.read(entry) for entry in archive.namelist())
            return archive.getinfo("model.weights.h5").file_size

    assert saved("ours", *all_callbacks(tmp_path)) == saved("plain")


def test_callbacks_are_copied_reused_and_start_afresh(tmp_path):
    traces = []

    class Counting(keras.Model):
        def compute_loss(self, *args, **kwargs):
            traces.append(None)
            return super().compute_loss(*args, **kwargs)

    model = dense_model(cls=Counting)
    callbacks = [*all_callbacks(tmp_path), gradcb.GradientHistory(variables=model.weights[0])]
    fit(model, *data(32), *callbacks, batch_size=32)
    first = len(traces)
    fit(model, *data(32), *callbacks, batch_size=32)
    copies = copy.deepcopy(callbacks)
    fit(model, *data(32), *copies, batch_size=32)
    assert len(traces) - first == (8 if BACKEND == "torch" else 0)
    assert list(callbacks[-1].steps) == [5, 6, 7, 8]
    assert list(copies[-1].steps) == [9, 10, 11, 12]
    assert list(copies[-1].norms) == ["a/kernel"]


def test_subclass_needs_no_super_calls_and_may_make_them():
    class Careless(gradcb.GradientCallback):
        def __init__(self):
            self.steps = []

        def on_train_begin(self, logs=None):
            pass

        def on_train_batch_begin(self, batch, logs=None):
            pass

        def on_gradients(self, report):
            self.steps.append(report.step)

    class Careful(Careless):
        def on_epoch_end(self, epoch, logs=None):
            super().on_epoch_end(epoch, logs)
            self.steps.append(logs["gradient_norm"] > 0)

    careless, careful = Careless(), Careful()
    fit(dense_model(), *data(2), careless)
    fit(dense_model(), *data(2), careful)
    assert (careless.steps, careful.steps) == ([1, 2], [1, 2, True])


def test_on_gradients_can_read_and_change_the_model():
    class Freezer(gradcb.GradientCallback):
        def on_gradients(self, report):
            self.seen = values(self.model.weights)
            self.model.optimizer.learning_rate = 0.0

    model, twin, freezer = dense_model(), dense_model(), Freezer()
    fit(model, *data(), freezer)
    fit(twin, *data(1))
    assert_same(values(model.weights), values(twin.weights), 1e-7)
    assert_same(freezer.seen, values(model.weights))


def test_evaluate_and_predict_ignore_the_callbacks(tmp_path):
    model, callbacks = dense_model(), all_callbacks(tmp_path / "logs")
    assert model.evaluate(*data(), callbacks=callbacks, verbose=0) == model.evaluate(
        *data(), verbose=0
    )
    model.predict(data()[0], callbacks=callbacks, verbose=0)
    assert not (tmp_path / "logs").exists()


def test_two_models_in_two_threads():
    barrier = threading.Barrier(3, timeout=60)
    eager = {"run_eagerly": True} if BACKEND == "tensorflow" else {}
    models = [dense_model(**eager) for _ in range(3)]
    recorders = [Recorder(1), Recorder(1), keras.callbacks.Callback()]

    def train(i):
        in_step = keras.callbacks.LambdaCallback(
            on_train_batch_begin=lambda *_, **__: barrier.wait()
        )
        fit(models[i], *data(8, seed=i), recorders[i], in_step)

    methods = patchable()
    threads = [threading.Thread(target=train, args=(i,)) for i in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    for i in range(2):
        assert_reports(recorders[i].reports, sgd_gradients(dense_model(), *data(8, seed=i)))
    assert values([models[2].optimizer.iterations]) == [8]
    assert patchable() == methods


@pytest.mark.skipif(not os.path.isdir("/proc/self/fd"), reason="counts open files in /proc")
def test_fits_leak_no_model_thread_or_file(tmp_path):
    def train():
        model = dense_model()
        fit(model, *data(1), *all_callbacks(tmp_path))
        return weakref.ref(model)

    train()
    gc.collect()
    threads, files = threading.active_count(), len(os.listdir("/proc/self/fd"))
    models = [train() for _ in range(4)]
    for _ in range(3):
        gc.collect()
    assert [model() for model in models] == [None] * 4
    assert threading.active_count() <= threads
    assert len(os.listdir("/proc/self/fd")) <= files


def test_a_keras_whose_internals_moved_gives_an_error(monkeypatch):
    model = dense_model(keras.optimizers.SGD(gradient_accumulation_steps=2))
    model.optimizer.build(model.trainable_weights)
    monkeypatch.delitem(vars(model.optimizer), "_accumulated_gradients")
    with pytest.raises(RuntimeError, match="cannot measure gradients on Keras"):
        record(model, *data())


@only_on("jax", lacks="version that pip leaves unchecked")
def test_a_jax_that_is_too_old_is_refused_by_name(monkeypatch):
    monkeypatch.setattr("jax.__version_info__", (0, 6, 2))
    monkeypatch.setattr("jax.__version__", "0.6.2")
    monkeypatch.setattr(_backend, "_load", _backend._load.__wrapped__)
    with pytest.raises(RuntimeError, match=r"needs JAX 0\.7\.2 or later.*JAX 0\.6\.2"):
        record(dense_model(), *data())
