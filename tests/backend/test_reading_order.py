"""When batches are read. On JAX the next one may be read while a step runs."""

import itertools

import keras
import pytest
from helpers import (
    Recorder,
    assert_same,
    batch_of,
    data,
    dense_model,
    fit,
    only_on,
    poisoned,
    read_log,
    state,
)

import keras_gradcb as gradcb

pytestmark = [
    only_on("jax", lacks="step that returns before its work is done"),
    pytest.mark.filterwarnings("ignore:`shuffle=True`"),
]


@pytest.mark.parametrize(("others", "ahead"), [([], 1), ([Recorder()], 0)])
def test_the_next_batch_is_read_early_unless_user_code_comes_first(others, ahead):
    def last_read(*callbacks):
        x, y = data(8)
        x, read = poisoned(x, 4), []

        def batches():
            for index in range(8):
                read.append(index)
                yield tuple(batch_of(index, x, y))

        fit(dense_model(), batches(), None, *callbacks, verbose=1)
        return read[-1]

    class Stop(keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs=None):
            self.model.stop_training = batch == 4

    # Some versions of Keras read ahead themselves.
    assert last_read(gradcb.GradientNaNCheck("stop"), *others) == last_read(Stop()) + ahead


@pytest.mark.parametrize("group", [1, 2])
@pytest.mark.parametrize(
    "hook", ["on_train_batch_begin", "on_train_batch_end", "on_epoch_begin", "on_epoch_end"]
)
def test_a_callback_that_steers_the_data_trains_as_without_us(hook, group):
    def train(*ours):
        x, y = data(3)
        calls = []

        def batches():
            for index in itertools.cycle(range(3)):
                inputs, targets = batch_of(index, x, y)
                yield inputs, targets + len(calls)

        steering = keras.callbacks.LambdaCallback(**{hook: lambda *_, **__: calls.append(None)})
        model = dense_model(steps_per_execution=group)
        fit(model, batches(), None, steering, *ours, steps_per_epoch=4, epochs=3)
        return state(model)

    assert_same(train(gradcb.GradientNormStopping(1e-9, verbose=0)), train())


def test_an_error_in_the_data_comes_after_the_last_good_step_is_logged(tmp_path):
    x, y = data(4)

    def batches():
        for index in range(4):
            yield tuple(batch_of(index, x, y))
        raise OSError("the disk is gone")

    model, twin = dense_model(), dense_model()
    with pytest.raises(OSError, match="the disk is gone"):
        fit(model, batches(), None, gradcb.GradientTensorBoard(tmp_path))
    with pytest.raises(OSError, match="the disk is gone"):
        fit(twin, batches())
    steps = int(twin.optimizer.iterations.numpy())
    assert steps >= 3
    assert list(read_log(tmp_path)["gradients/global_norm"]) == list(range(1, steps + 1))
    assert_same(state(model), state(twin))


@pytest.mark.parametrize("params", [{}, {"steps": 99}])
def test_a_list_of_ones_own_loses_no_batch_at_an_epochs_end(params):
    def train(*ours):
        x, y = data(5)
        batches = (tuple(batch_of(index, x, y)) for index in itertools.cycle(range(5)))
        model = dense_model()
        listed = keras.callbacks.CallbackList(list(ours), add_history=True, model=model, **params)
        model.fit(batches, steps_per_epoch=2, epochs=3, callbacks=listed)
        return state(model)

    assert_same(train(gradcb.GradientHistory()), train())


@pytest.mark.parametrize("place", ["beside an inner list", "in the list's own hook"])
def test_user_code_is_found_wherever_it_is_listed(place):
    def train(*ours):
        x, y = data(1)
        calls, model = [], dense_model()

        class Steering(keras.callbacks.CallbackList):
            def on_train_batch_begin(self, batch, logs=None):
                calls.append(None)
                super().on_train_batch_begin(batch, logs)

        callbacks = Steering(list(ours), add_history=True, model=model)
        if place == "beside an inner list":
            steering = keras.callbacks.LambdaCallback(
                on_train_batch_begin=lambda *_, **__: calls.append(None)
            )
            callbacks = [keras.callbacks.CallbackList(list(ours)), steering]
        batches = ((x, y + len(calls)) for _ in itertools.count())
        model.fit(batches, steps_per_epoch=5, verbose=0, callbacks=callbacks)
        return state(model)

    assert_same(train(gradcb.GradientHistory()), train())
