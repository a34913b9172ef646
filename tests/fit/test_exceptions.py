"""An exception or a Ctrl-C in a fit leaves a usable model and a complete log."""

import pickle
import signal
import threading

import keras
import pytest
from helpers import (
    BACKEND,
    BATCH,
    FUSES_STEPS,
    Recorder,
    assert_same,
    data,
    dense_model,
    fit,
    read_log,
    record,
    state,
    stateful_model,
    values,
)

import keras_gradcb as gradcb

HOOKS = ["on_train_begin", "on_epoch_begin", "on_train_batch_begin", "on_train_batch_end"]
HOOKS += ["on_test_begin", "on_epoch_end", "on_train_end"]


def raising(hook, error, after=0):
    calls = []

    def fail(*args, **kwargs):
        calls.append(None)
        if len(calls) > after:
            raise error

    callback = keras.callbacks.Callback()
    setattr(callback, hook, fail)
    return callback


def wait_for_timers():
    for thread in threading.enumerate():
        if isinstance(thread, threading.Timer):
            thread.join(10)


def test_another_callbacks_exception_at_any_hook(tmp_path):
    x, y = data(2)
    model = dense_model()
    updates = {}
    for hook in HOOKS:
        recorder = Recorder()
        start = int(values([model.optimizer.iterations])[0])
        failing = raising(hook, KeyboardInterrupt, after=int("batch" in hook))
        with pytest.raises(KeyboardInterrupt):
            fit(
                model,
                x,
                y,
                recorder,
                gradcb.GradientTensorBoard(tmp_path / hook),
                failing,
                validation_data=(x, y),
            )
        updates[hook] = list(range(start + 1, int(values([model.optimizer.iterations])[0]) + 1))
        assert recorder.column("step") == updates[hook]
        assert_same(values(pickle.loads(pickle.dumps(model)).weights), values(model.weights))
        fit(model, x, y)
        assert recorder.column("step") == updates[hook], "a later, plain fit was watched"
    wait_for_timers()
    assert updates.pop("on_train_begin") == [] and not (tmp_path / "on_train_begin").exists()
    for hook, steps in updates.items():
        assert list(read_log(tmp_path / hook).get("gradients/global_norm", [])) == steps


def test_a_leftover_stand_in_ignores_train_on_batch():
    model, recorder = dense_model(), Recorder()
    with pytest.raises(ValueError):
        fit(model, *data(), recorder, raising("on_train_batch_begin", ValueError))
    model.train_on_batch(*data(1))
    assert recorder.reports == []
    assert record(model, *data(1)).column("step") == [2]


def test_ctrl_c_in_mid_step_lets_the_step_finish(tmp_path, request):
    class Interrupting(keras.Model):
        def compute_metrics(self, *args, **kwargs):
            if pending:
                signal.raise_signal(pending.pop())
            return super().compute_metrics(*args, **kwargs)

    pending = []
    arm = keras.callbacks.LambdaCallback(on_train_begin=lambda _: pending.append(signal.SIGINT))
    model, twin = dense_model(cls=Interrupting), dense_model()
    # A background job starts with the signal ignored.
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, previous))
    with pytest.raises(KeyboardInterrupt):
        fit(model, *data(), gradcb.GradientTensorBoard(tmp_path), arm)
    fit(twin, *data(1))
    assert_same(values(model.weights), values(twin.weights), 1e-6)
    assert list(read_log(tmp_path)["gradients/global_norm"]) == [1]
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


@pytest.mark.parametrize("group", [1, 3])
def test_exception_in_on_gradients_leaves_a_usable_model(group, tmp_path):
    class Failing(gradcb.GradientCallback):
        def on_gradients(self, report):
            if report.step == 2:
                raise ZeroDivisionError

    model, twin = stateful_model(steps_per_execution=group), stateful_model()
    x, y = data(6)
    with pytest.raises(ZeroDivisionError):
        fit(model, x, y, Failing(), gradcb.GradientTensorBoard(tmp_path))
    finished = max(2, group) if FUSES_STEPS else 2
    fit(twin, x[: finished * BATCH], y[: finished * BATCH])
    assert_same(state(model), state(twin), 1e-5)
    assert list(read_log(tmp_path)["gradients/global_norm"]) == list(range(1, finished + 1))


def test_exception_inside_the_step_leaves_a_usable_model():
    class Picky(keras.layers.Layer):
        def call(self, x):
            if x.shape[0] == 3:
                raise ArithmeticError
            return x

    x, y = data()
    eager = {"run_eagerly": True} if BACKEND == "tensorflow" else {}
    model, twin = dense_model(middle=[Picky()], **eager), dense_model()
    with pytest.raises(ArithmeticError):
        fit(model, x[:11], y[:11], gradcb.GradientNaNCheck())
    fit(twin, x[:8], y[:8])
    assert_same(values(model.weights), values(twin.weights), 1e-6)
