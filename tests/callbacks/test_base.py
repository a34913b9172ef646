"""`GradientCallback` is an ordinary base class."""

import concurrent.futures
import copy
import dataclasses
import functools
import pickle
import time
import unittest.mock

import keras
import pytest
from helpers import Recorder, data, dense_model, fit, poisoned, read_log, scripted

import keras_gradcb as gradcb

Checkpoint = keras.callbacks.ModelCheckpoint


def test_the_base_class_takes_no_ordinary_name():
    callback = gradcb.GradientCallback()
    fit(dense_model(), *data(1), callback)
    added = set(dir(callback)) - set(dir(keras.callbacks.Callback()))
    assert {name for name in added if not name.startswith(("__", "_gradcb_"))} == {
        "get_backup_state",
        "gradient_freq",
        "gradient_request",
        "gradient_run",
        "on_gradient_result",
        "on_gradients",
        "set_backup_state",
    }


@dataclasses.dataclass
class Fields(gradcb.GradientCallback):
    _start: float = 0.0
    _run: str = "mine"
    _report: list = dataclasses.field(default_factory=list)
    gradient_freq: int = 2

    def on_gradients(self, report):
        self._report.append(report.gradients is not None)


def test_a_dataclass_with_private_fields_is_served_and_copied():
    fit(dense_model(), *data(2), callback := Fields())
    assert callback == Fields(_report=[False, True])
    assert callback == copy.deepcopy(callback) == pickle.loads(pickle.dumps(callback))


@pytest.mark.parametrize("bases", [(Recorder, Checkpoint), (Checkpoint, Recorder)])
def test_both_bases_keep_their_hooks(bases, tmp_path):
    class Both(*bases):
        def on_train_begin(self, logs=None):
            Recorder.on_train_begin(self)

    both = Both(filepath=str(tmp_path / "{batch}.weights.h5"), save_weights_only=True, save_freq=1)
    fit(dense_model(), *data(2), both)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["1.weights.h5", "2.weights.h5"]
    assert both.column("step") == [1, 2]


def test_a_built_in_keeps_working_under_overrides_without_super(tmp_path, capsys):
    class Careless:
        def on_train_begin(self, logs=None):
            self._start = self._run = self._report = self._reset = self._last_epoch = None

        def on_epoch_end(self, epoch, logs=None):
            self.stopped_by_then = getattr(self, "stopped_step", None)

        on_train_end = on_gradients = _reset = on_train_begin

    def careless(cls, *args, **kwargs):
        return type("Subclass", (Careless, cls), {})(*args, **kwargs)

    callbacks = [
        stopping := careless(gradcb.GradientNormStopping, 1e9, check="epoch"),
        careless(gradcb.GradientTensorBoard, tmp_path),
        careless(gradcb.GradientNaNCheck, "skip"),
        careless(gradcb.GradientPrinter),
    ]
    with pytest.warns(RuntimeWarning, match="Step 1 is skipped"):
        fit(dense_model(), poisoned(data(2)[0], 0), data(2)[1], *callbacks, epochs=3)
    assert stopping.stopped_by_then == 2
    assert list(read_log(tmp_path)["gradients/global_norm"]) == [1, 2]
    printed = capsys.readouterr().out
    for text in "Gradients at step 2", "skipped 1 bad batch", "stopped at step 2":
        assert printed.count(text) == 1


@pytest.mark.parametrize("group", [1, 2])
def test_without_a_list_each_batch_logs_its_own_norm(group, monkeypatch):
    """Keras then runs the batches' end hooks in other threads, which here come late."""
    submit = concurrent.futures.ThreadPoolExecutor.submit

    def late(pool, function, *args):
        return submit(pool, lambda: (time.sleep(0.1), function(*args)))

    class Collects(Recorder):
        def on_train_batch_end(self, batch, logs=None):
            norms[batch // group] = logs["gradient_norm"]

    norms, callback = {}, Collects()
    model, x, y = scripted([1.0, 2.0, 3.0, 4.0], steps_per_execution=group)
    monkeypatch.setattr(concurrent.futures.ThreadPoolExecutor, "submit", late)
    history = model.fit(x, y, batch_size=1, shuffle=False, verbose=0, callbacks=callback)
    assert callback.column("global_norm") == [1, 2, 3, 4]
    assert [norms[key] for key in sorted(norms)] == [1, 2, 3, 4][group - 1 :: group]
    assert history.history["gradient_norm"] == [2.5]


def test_a_replaced_on_gradients_is_called():
    class Wraps(gradcb.GradientCallback):
        @functools.wraps(gradcb.GradientCallback.on_gradients)
        def on_gradients(self, report):
            steps.append(report.step)

    steps, mocked = [], gradcb.GradientCallback()
    mocked.on_gradients = unittest.mock.Mock()
    fit(dense_model(), *data(2), Wraps(), mocked)
    assert (steps, mocked.on_gradients.call_count) == ([1, 2], 2)


def test_an_earlier_callback_sees_a_later_built_in_stop():
    class Looks(gradcb.GradientCallback):
        def on_epoch_end(self, epoch, logs=None):
            seen.append(stopping.stopped_step)

    seen, stopping = [], gradcb.GradientNormStopping(1e9, check="epoch")
    fit(model := dense_model(), *data(2), Looks(), stopping)
    with gradcb.GradientMonitor(model, [Looks(), stopping]) as monitor:
        monitor.update([(keras.ops.ones(w.shape), w) for w in model.weights])
    assert seen == [2, 3]


@pytest.mark.parametrize("in_monitor", [False, True])
def test_marked_hooks_run_once_each_from_the_base_down_and_ahead_of_overrides(in_monitor):
    class Mixin:
        @gradcb.always
        def on_train_begin(self, logs=None):
            calls.append("mixin")

    class Marked(gradcb.GradientHistory):
        @gradcb.always
        def on_train_begin(self, logs=None):
            calls.append(f"marked, with {len(self.steps)} steps")

        @gradcb.always
        def on_epoch_end(self, epoch, logs=None):
            calls.append(f"end of epoch {epoch}")

    class Overrides(Mixin, Marked):
        def on_train_begin(self, logs=None):
            calls.append("override")

        def on_epoch_end(self, epoch, logs=None):
            super().on_epoch_end(epoch, logs)

    model, callback = dense_model(), Overrides()
    for _ in range(2):
        calls = []
        if in_monitor:
            with gradcb.GradientMonitor(model, [callback]) as monitor:
                monitor.update([(keras.ops.ones(w.shape), w) for w in model.weights])
        else:
            fit(model, *data(1), callback)
        assert calls == ["marked, with 0 steps", "mixin", "override", "end of epoch 0"]
        assert len(callback.steps) == 1


def test_a_marked_hook_leaves_that_of_a_second_base_running(tmp_path):
    class Both(gradcb.GradientCallback, Checkpoint):
        @gradcb.always
        def on_epoch_end(self, epoch, logs=None):
            self.was_saved_before = path.exists()

    path = tmp_path / "model.weights.h5"
    fit(dense_model(), *data(1), both := Both(filepath=str(path), save_weights_only=True))
    assert path.exists() and not both.was_saved_before


def test_only_a_training_hook_can_be_marked():
    with pytest.raises(ValueError, match="`always` marks one of on_train_begin, "):
        gradcb.always(gradcb.GradientCallback.on_gradients)
