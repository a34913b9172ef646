"""A run that is resumed by `GradientBackupAndRestore` ends as an unbroken one."""

import json
import os
import pathlib
import signal
import subprocess
import sys

import keras
import numpy as np
import preempted_run
import pytest
from custom_steps import Applies, TwoPlayers
from helpers import (
    OLDEST_KERAS,
    Recorder,
    assert_same,
    data,
    dense_model,
    fit,
    on_one_backend,
    only_on,
    state,
    stateful_model,
    values,
)
from keras.optimizers import SGD, Adam, LossScaleOptimizer, Nadam
from recovery_helpers import Preempt, Preempted

import keras_gradcb as gradcb
from keras_gradcb._recovery import archive

pytestmark = pytest.mark.filterwarnings("ignore:Step .* is skipped")


def interrupt(model, folder, *callbacks, step=7, **arguments):
    backup = gradcb.GradientBackupAndRestore(folder, **arguments)
    with pytest.raises(Preempted):
        fit(model, *data(), backup, *callbacks, Preempt(step), epochs=4)


def resume(model, folder, *callbacks, **arguments):
    recorder, backup = Recorder(), gradcb.GradientBackupAndRestore(folder, **arguments)
    fit(model, *data(), backup, *callbacks, recorder, epochs=4)
    return recorder.column("step")


@only_on("jax", lacks="fit that empties the model")
def test_a_model_that_a_failed_plain_fit_has_emptied_is_restored(tmp_path):
    model, (x, y) = dense_model(), data()
    interrupt(model, tmp_path)
    with pytest.raises(TypeError):
        model.fit(((x[:0], y[:0]) for _ in range(2)), shuffle=False, verbose=0)
    assert resume(model, tmp_path) == list(range(5, 17))


def test_a_resumed_run_ends_with_the_weights_incidents_and_curves_of_an_unbroken_one(tmp_path):
    shuffle = not OLDEST_KERAS  # That one draws from a generator that cannot be saved.
    unbroken = preempted_run.run(tmp_path / "unbroken", shuffle=shuffle)
    assert unbroken["factor"] == 0.5 and all(unbroken["steps"])
    with pytest.raises(Preempted):
        preempted_run.run(tmp_path, Preempt(69), order=-1, shuffle=shuffle)
    np.testing.assert_equal(preempted_run.run(tmp_path, order=-1, shuffle=shuffle), unbroken)
    assert not (tmp_path / "backup").exists()


@on_one_backend
def test_kill_9_while_it_saves(tmp_path):
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, preempted_run.__file__, tmp_path, "650"]
    assert subprocess.run(command, env=environment, check=False).returncode == -signal.SIGKILL
    assert sorted(os.listdir(tmp_path / "backup")) == [archive.NAME, f"{archive.NAME}.part"]
    np.testing.assert_equal(preempted_run.run(tmp_path), preempted_run.run(tmp_path / "unbroken"))


@only_on("tensorflow", "torch", lacks="optimizer that is built by its first step")
def test_an_optimizer_that_the_step_builds_and_the_global_seed(tmp_path):
    class Noisy(Applies):
        def error(self, x, y):
            return super().error(x + keras.random.normal(keras.ops.shape(x)), y)

    def make():
        keras.backend.clear_session(free_memory=False)
        keras.utils.set_random_seed(0)
        optimizer = LossScaleOptimizer(Nadam(0.01), 4.0, dynamic_growth_steps=3)
        return dense_model(optimizer, cls=Noisy, run_eagerly=True)

    interrupt(make(), tmp_path)
    assert resume(model := make(), tmp_path) == list(range(5, 17))
    fit(twin := make(), *data(), epochs=4)
    assert_same(state(model), state(twin))


@on_one_backend
def test_several_optimizers_keep_their_order_through_a_search_for_rows(tmp_path):
    x, y = data()
    y = np.hstack([y, y])
    y[9] = -9999

    def run(*callbacks):
        model = dense_model(Adam(), cls=TwoPlayers)
        model.players = model.__dict__.pop("players")  # After the compiled optimizer.
        fit(model, x, y, gradcb.GradientRecovery(verbose=0), *callbacks, epochs=3)
        return values(model.weights)

    with pytest.raises(Preempted):
        run(gradcb.GradientBackupAndRestore(tmp_path), Preempt(7))
    assert_same(run(gradcb.GradientBackupAndRestore(tmp_path)), run())


class Counter(keras.callbacks.Callback):
    def on_train_begin(self, logs=None):
        self.state = {"epochs": [], "array": np.zeros(2, "bfloat16"), "dict": {"tuple": (1, None)}}

    def on_epoch_end(self, epoch, logs=None):
        self.state["epochs"].append(np.int64(epoch))
        self.state["array"] += 1

    def get_backup_state(self):
        return self.state

    def set_backup_state(self, state):
        self.state = state


@on_one_backend
def test_callbacks_of_ones_own_join_in_wherever_they_stand(tmp_path):
    interrupt(dense_model(), tmp_path, Counter(), Counter(), step=10)
    counters = [Counter(), Counter()]
    with pytest.warns(UserWarning, match="no state for 'GradientHistory'"):
        resume(dense_model(), tmp_path, *counters, gradcb.GradientHistory())
    for counter in counters:
        array = counter.state.pop("array")
        assert array.dtype == "bfloat16" and array.tolist() == [4, 4]
        assert counter.state == {"epochs": [0, 1, 2, 3], "dict": {"tuple": (1, None)}}
        assert "on_epoch_end" not in vars(counter)


@on_one_backend
@pytest.mark.parametrize("bad", [{1, 2}, {(3,): 4}, np.array([print])])
def test_a_state_that_needs_a_pickle_is_refused_and_the_backup_kept(bad, tmp_path):
    class Spoils(Counter):
        def on_epoch_begin(self, epoch, logs=None):
            self.state["late"] = bad if epoch else None

    with pytest.raises(TypeError, match="JSON values and NumPy arrays.* at 'callbacks/Spoils/late"):
        resume(dense_model(), tmp_path, Spoils())
    assert resume(dense_model(), tmp_path)[0] == 5


@on_one_backend
def test_shuffling_and_a_diagnosis_go_on_and_the_next_fit_starts_anew(tmp_path, capsys):
    def run(*callbacks):
        keras.backend.clear_session(free_memory=False)
        keras.utils.set_random_seed(0)
        model, watch = dense_model(SGD(1e-7)), gradcb.GradientDiagnosis(3)
        fit(model, *data(8), watch, *callbacks, epochs=7, shuffle=True)
        return model, watch.diagnosis

    (twin, expected), printed = run(), capsys.readouterr().out
    with pytest.raises(Preempted):
        run(gradcb.GradientBackupAndRestore(tmp_path), Preempt(30))
    model, diagnosis = run(gradcb.GradientBackupAndRestore(tmp_path))
    assert_same(state(model), state(twin))
    resumes = (
        f"GradientBackupAndRestore resumes from '{tmp_path}' at epoch 4 of 7, after step 24.\n"
    )
    assert diagnosis == expected and capsys.readouterr().out == printed + resumes != resumes
    assert fit(model, *data(), epochs=2).epoch == [0, 1]


@on_one_backend
def test_states_follow_the_automatic_names_of_a_model_that_is_built_again(tmp_path):
    def make():
        return dense_model(middle=[keras.layers.Dense(4, kernel_initializer="identity")])

    def callbacks():
        return gradcb.GradientAutoClip(50, warmup=3), gradcb.GradientHistory()

    interrupt(make(), tmp_path, *callbacks())
    (clip, history), (twin_clip, twin_history) = callbacks(), callbacks()
    resume(model := make(), tmp_path, clip, history)
    fit(make(), *data(), twin_clip, twin_history, epochs=4)
    assert clip.clipped_steps == twin_clip.clipped_steps != []
    assert list(history.norms) == [weight.path for weight in model.weights]
    assert_same(list(history.norms.values()), list(twin_history.norms.values()))


@on_one_backend
def test_a_number_of_batches_replays_the_epoch_also_for_the_same_model_object(tmp_path):
    model, twin = dense_model(), dense_model()
    interrupt(model, tmp_path, step=8, save_freq=3)
    assert resume(model, tmp_path, save_freq=3) == list(range(7, 19))
    fit(twin, *data())
    fit(twin, *(a[:8] for a in data()))
    fit(twin, *data(), epochs=3)
    assert_same(values(model.weights), values(twin.weights))


@on_one_backend
def test_a_run_that_had_stopped_comes_to_the_same_stop(tmp_path):
    for first_step in 1, 5:
        stopping = gradcb.GradientNormStopping(1e9, patience=6, verbose=0)
        steps = resume(dense_model(), tmp_path, stopping, delete_checkpoint=False)
        assert (steps[0], stopping.stopped_step) == (first_step, 6)


@on_one_backend
def test_keras_own_backup_is_resumed_or_refused_whole(tmp_path):
    with pytest.raises(Preempted):
        plain = keras.callbacks.BackupAndRestore(str(tmp_path))
        fit(stateful_model(), *data(), plain, Preempt(7), epochs=4)
    other = dense_model(Adam(), [keras.layers.Dense(5)])
    before = values(other.weights)
    with pytest.raises(ValueError, match="damaged, or from another model"):
        resume(other, tmp_path)
    assert_same(values(other.weights), before)
    assert resume(model := stateful_model(), tmp_path) == list(range(5, 17))
    fit(twin := stateful_model(), *data(), epochs=4)
    assert_same(state(model), state(twin))


def with_format(path, version):
    arrays = dict(np.load(path))
    index = {**json.loads(arrays["index"].tobytes()), "format": version}
    np.savez(path, **{**arrays, "index": np.frombuffer(json.dumps(index).encode(), "uint8")})


def with_a_flipped_bit(path):
    content = bytearray(path.read_bytes())
    content[content.index(np.load(path)["2"].tobytes())] ^= 1
    path.write_bytes(content)


REFUSALS = {
    "cut short": (lambda path: os.truncate(path, 3000), dense_model, "incomplete or damaged"),
    "empty": (lambda path: os.truncate(path, 0), dense_model, "incomplete or damaged"),
    "flipped bit": (with_a_flipped_bit, dense_model, "incomplete or damaged"),
    "later format": (lambda path: with_format(path, 3), dense_model, "format 3.*Upgrade"),
    "other layers": (pathlib.Path, stateful_model, "another model. Among its weights"),
    "other optimizer": (pathlib.Path, lambda: dense_model(Adam()), "has SGD where this one has"),
    "other slots": (pathlib.Path, lambda: dense_model(SGD(momentum=0.9)), "variables of SGD"),
}


@on_one_backend
@pytest.mark.parametrize("damage, make, message", REFUSALS.values(), ids=REFUSALS)
def test_a_backup_that_does_not_fit_changes_nothing(damage, make, message, tmp_path):
    interrupt(dense_model(), tmp_path)
    damage(tmp_path / archive.NAME)
    with pytest.raises((OSError, ValueError), match=message):
        resume(model := make(), tmp_path)
    assert_same(values(model.weights), values(make().weights))
    assert (tmp_path / archive.NAME).exists()


@on_one_backend
def test_a_double_checkpoint_falls_back_on_the_one_before(tmp_path):
    interrupt(dense_model(), tmp_path, step=10, double_checkpoint=True)
    os.truncate(tmp_path / archive.NAME, 3000)
    with pytest.warns(UserWarning, match="The one before it"):
        assert resume(dense_model(), tmp_path)[0] == 5


@only_on("tensorflow", lacks="remote file system in memory")
def test_a_remote_folder():
    model, folder = dense_model(), "ram://backup"
    interrupt(model, folder, step=10, double_checkpoint=True)
    assert resume(model, folder)[0] == 9
    assert resume(model, folder)[0] == 17, "the backup was deleted"


@on_one_backend
def test_an_unbuilt_model_is_refused_at_once(tmp_path):
    backup = gradcb.GradientBackupAndRestore(tmp_path)
    backup.set_model(keras.Sequential([keras.layers.Dense(1)]))
    with pytest.raises(ValueError, match="built before `fit`"):
        backup.on_train_begin()
