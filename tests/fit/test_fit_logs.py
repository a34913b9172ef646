"""What the other callbacks are told about batches that were skipped."""

import keras
import numpy as np
import pytest
from custom_steps import Applies
from helpers import assert_same, batch_of, data, dense_model, fit, poisoned, scripted, values

import keras_gradcb as gradcb

pytestmark = pytest.mark.filterwarnings("ignore:Step .* is skipped", "ignore:`shuffle=True`")


class BadEpoch(keras.utils.PyDataset):
    """Its batches are all bad in the second epoch."""

    num_batches = 2

    def __init__(self):
        super().__init__()
        self.epoch = 0
        self.clock = keras.callbacks.LambdaCallback(
            on_epoch_end=lambda epoch, logs: setattr(self, "epoch", epoch + 1)
        )

    def __getitem__(self, index):
        x, y = batch_of(index, *data())
        return poisoned(x, 0) if self.epoch == 1 else x, y


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize(
    ("action", "arguments"),
    [
        ("stop", {"metrics": ["mae"]}),
        ("skip", {"metrics": ["mae"], "steps_per_execution": 2}),
        ("skip", {"cls": Applies}),
    ],
)
def test_an_epoch_without_a_good_batch_logs_nan(action, arguments, order):
    seen, batches, model = [], BadEpoch(), dense_model(**arguments)
    other = keras.callbacks.LambdaCallback(on_epoch_end=lambda _, logs: seen.append(dict(logs)))
    callbacks = [gradcb.GradientNaNCheck(action), other][::order]
    fit(model, batches, None, *callbacks, batches.clock, epochs=3, validation_data=data(1))
    assert len(seen) == (2 if action == "stop" else 3)
    assert seen[0].keys() == seen[1].keys()
    for epoch, logs in enumerate(seen):
        for key, value in logs.items():
            assert np.isnan(value) == (epoch == 1 and not key.startswith("val_"))
    assert "_get_metrics_result_or_logs" not in vars(model)


def test_a_stop_on_an_epochs_first_batch_is_no_best_checkpoint(tmp_path):
    best = keras.callbacks.ModelCheckpoint(tmp_path / "best.keras", "loss", save_best_only=True)
    losses, batches, model = [], BadEpoch(), dense_model()
    watch = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda _, logs: losses.append(logs["loss"])
    )
    callbacks = best, watch, gradcb.GradientNaNCheck("stop")
    first_loss = fit(model, batches, None, *callbacks, batches.clock, epochs=2).history["loss"][0]
    fit(model, poisoned(data()[0], 0), data()[1], *callbacks)
    assert best.best == first_loss
    np.testing.assert_equal(losses[1:], [first_loss, first_loss, np.nan])


def test_an_evaluation_in_between_is_left_alone():
    x, y = data(1)
    model, results = dense_model(), []
    evaluates = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda *_, **__: results.append(
            evaluates.model.evaluate(x, y, verbose=0)
        )
    )
    history = fit(model, poisoned(x, 0), y, gradcb.GradientNaNCheck("stop"), evaluates)
    assert np.isnan(history.history["loss"]).all()
    assert results == [model.evaluate(x, y, verbose=0)]


def test_skips_do_not_set_off_terminate_on_nan():
    x, y = data(2)
    callbacks = gradcb.GradientNaNCheck("skip"), keras.callbacks.TerminateOnNaN()
    history = fit(dense_model(), poisoned(x, 0), y, *callbacks, epochs=3)
    assert np.isfinite(history.history["loss"]).tolist() == [True] * 3


def test_an_epoch_that_only_accumulates_keeps_its_loss():
    def losses(*callbacks):
        model, x, y = scripted([1.0, 2.0], keras.optimizers.SGD(1.0, gradient_accumulation_steps=3))
        model.set_weights([np.ones(1)])
        return values(fit(model, x, y, *callbacks, batch_size=1, epochs=2).history["loss"])

    assert_same(losses(gradcb.GradientNaNCheck()), losses())


def test_a_skipped_batch_repeats_the_logs_before_it():
    losses = []
    watch = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda _, logs: losses.append(logs["loss"])
    )
    x, y = data(3)
    fit(dense_model(cls=Applies), poisoned(x, 1), y, gradcb.GradientNaNCheck("skip"), watch)
    assert losses[0] == losses[1] != losses[2]


@pytest.mark.parametrize("batch", [0, 1])
def test_a_stop_says_when_keras_may_take_it_for_the_best(batch, capsys):
    x, y = data(2)
    fit(dense_model(), poisoned(x, batch), y, gradcb.GradientNaNCheck("stop"))
    assert ("any first epoch as the best" in capsys.readouterr().out) == (batch == 0)


@pytest.mark.parametrize(("action", "batch"), [("stop", 2), ("skip", 3), ("skip", 0)])
def test_a_steps_own_logs_keep_their_keys_and_end_on_a_real_loss(action, batch):
    class Logs(Applies):
        def step(self, x, y):
            loss = super().step(x, y)["loss"]
            return {"loss": loss, "twice": 2 * loss}

    keys = []
    watch = keras.callbacks.LambdaCallback(on_train_batch_end=lambda _, logs: keys.append({*logs}))
    model, (x, y) = dense_model(cls=Logs, steps_per_execution=4 if batch else 1), data()
    logs = fit(model, poisoned(x, batch), y, watch, gradcb.GradientNaNCheck(action)).history
    assert logs["twice"][0] == 2 * logs["loss"][0] > 0
    assert all(seen == {"loss", "twice"} for seen in keys)
