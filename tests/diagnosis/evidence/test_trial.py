import keras
import numpy as np
import pytest
from custom_steps import Applies, TwoPlayers
from diagnosis_helpers import (
    IDS,
    VALUES,
    X,
    accused,
    build,
    classifier,
    kinds,
    mlp,
    train,
)
from helpers import BACKEND, data, dense_model, on_one_backend, only_on, values
from keras import layers, optimizers

import keras_gradcb as gradcb


class Counts(layers.Layer):
    """Counts the runs of its Python code, and interrupts the one that it is told to."""

    runs, interrupted = 0, None

    def call(self, x):
        Counts.runs += 1
        if Counts.runs == Counts.interrupted:
            raise KeyboardInterrupt
        return x


def test_each_run_is_gradient_descent_at_its_rate_in_one_compiled_step(capsys):
    line = layers.Dense(1, use_bias=False, kernel_initializer="zeros")
    model = build(Counts(), line, optimizer=optimizers.SGD(0.01))
    x, y = X[:32].astype("float64"), VALUES[:32]
    Counts.runs = 0
    diagnosis = gradcb.diagnose(model, x, y, trial_steps=10)
    assert BACKEND == "torch" or Counts.runs < 8
    assert [trial.learning_rate for trial in diagnosis.trials] == [0.01, 0.1]
    for trial in diagnosis.trials:
        w, expected = np.zeros((6, 1)), []
        for _ in range(10):
            expected.append(np.mean((x @ w - y) ** 2))
            w -= trial.learning_rate * 2 * x.T @ (x @ w - y) / len(x)
        assert trial.losses == pytest.approx(expected, rel=1e-4)
    bar = capsys.readouterr().out  # One for all runs, which expects three.
    assert "1/30" in bar and "20/20" in bar
    assert "The loss in each trial run" in diagnosis._repr_html_()


@on_one_backend
@pytest.mark.parametrize("rate, tries_others", [(1e-3, False), (1e-8, True)])
def test_other_rates_wait_for_the_data_to_be_scaled_unless_the_rate_is_extreme(rate, tries_others):
    keras.utils.set_random_seed(0)
    model = mlp(1, optimizer=optimizers.Adam(rate))
    diagnosis = gradcb.diagnose(model, X, 1e5 * VALUES + 3e5, trial_steps=60, verbose=0)
    assert "unscaled" in kinds(diagnosis.findings)
    assert (len(diagnosis.trials) > 1) == tries_others
    assert ("the data must be scaled first" in diagnosis.scope) != tries_others
    if not tries_others:  # The fix was tried in their place.
        assert (diagnosis.findings[0].kind, diagnosis.findings[0].severity) == (
            "unscaled",
            "problem",
        )


@on_one_backend
def test_a_warning_about_the_data_gets_other_rates_if_its_fix_cannot_be_tried():
    keras.utils.set_random_seed(0)
    diagnosis = gradcb.diagnose(mlp(1), X, 1e5 * VALUES + 3e5, trial_steps=20, verbose=0)
    assert diagnosis.findings[0].kind == "unscaled" and len(diagnosis.trials) > 1


@on_one_backend
def test_a_wrong_loss_shortens_the_trial_also_if_the_rate_is_ignored():
    model = mlp(1, "softmax", loss="binary_crossentropy")
    diagnosis = gradcb.diagnose(model, X, VALUES > 0, trial_steps=10, ignore="learning_rate")
    assert len(diagnosis.trials) == 1


@on_one_backend
def test_no_other_rate_is_tried_for_layers_that_cannot_learn():
    hidden = [layers.Dense(8, "relu", kernel_initializer="zeros") for _ in range(2)]
    diagnosis = gradcb.diagnose(build(*hidden, layers.Dense(1)), X, VALUES, trial_steps=20)
    assert len(diagnosis.trials) == 1 and "another problem must be fixed" in diagnosis.scope


@on_one_backend
def test_a_run_at_a_higher_rate_ends_once_its_loss_stays_high():
    """At 100 times the rate, each step multiplies the loss by 1.21, so step 5 has doubled it."""
    line = layers.Dense(1, use_bias=False, kernel_initializer="zeros")
    model = build(line, optimizer=optimizers.SGD(0.00175))
    x = np.ones((32, 6), "float32")
    runs = gradcb.diagnose(model, x, np.full((32, 1), 5.0), trial_steps=60, verbose=0).trials
    assert [(run.factor, len(run.losses)) for run in runs[:3]] == [(1, 60), (10, 60), (100, 24)]


def noisy(optimizer, cls=keras.Model):
    inputs = keras.Input([6])
    hidden = layers.Dropout(0.3)(layers.BatchNormalization()(layers.Dense(4)(Counts()(inputs))))
    model = cls(inputs, layers.Dense(1)(hidden))
    model.compile(optimizer, "mse", metrics=["mae"])
    return model


def trial(model):
    return gradcb.diagnose(model, X[:32], VALUES[:32], trial_steps=3)


def interrupted_trial(model):
    Counts.runs, Counts.interrupted = 0, 12
    try:
        with pytest.raises(KeyboardInterrupt):
            trial(model)
    finally:
        Counts.interrupted = None


def scaled_nadam():
    return optimizers.LossScaleOptimizer(optimizers.Nadam(optimizers.schedules.CosineDecay(0.1, 9)))


@pytest.mark.parametrize(
    ("make", "interlude"),
    [
        pytest.param(lambda: noisy("adam"), trial, id="plain"),
        pytest.param(lambda: noisy("adam"), interrupted_trial, id="Ctrl-C", marks=on_one_backend),
        pytest.param(lambda: noisy(scaled_nadam()), trial, id="wrapped", marks=on_one_backend),
        pytest.param(lambda: noisy("adam", Applies), trial, id="own step", marks=on_one_backend),
    ],
)
def test_a_trial_leaves_no_trace_before_or_after_a_fit(make, interlude):
    def outcome(interlude):
        keras.backend.clear_session(free_memory=False)
        keras.utils.set_random_seed(0)
        model, seen = make(), []
        for _ in range(2):
            interlude(model)
            seen += [model.optimizer.built, values(model.optimizer.variables), layers.Dense(1).name]
            seen += [train(model, X[:64], VALUES[:64], 1), values(model.variables)]
        return seen

    np.testing.assert_equal(outcome(interlude), outcome(lambda model: None))


@on_one_backend
def test_trials_are_repeatable():
    model = noisy("adam")
    assert trial(model) == trial(model)


@on_one_backend
def test_a_result_without_findings_is_no_all_clear():
    text = " ".join(str(gradcb.diagnose(classifier(), X, IDS)).split())
    assert "128 rows from across all 256" in text and "No trial was run" in text
    assert "trial_steps" in text and "healthy" not in text


@on_one_backend
def test_a_trial_reads_a_generator_and_rejects_a_bad_count():
    batches = ((X[rows], IDS[rows]) for rows in np.arange(2560).reshape(-1, 32) % 256)
    model = classifier(optimizers.Adam(1e-7))
    assert kinds(accused(model, batches, trial_steps=30)) == ["learning_rate"]
    with pytest.raises(ValueError, match="Received: trial_steps=-1"):
        gradcb.diagnose(model, X, IDS, trial_steps=-1)


def test_a_trial_of_a_model_with_two_outputs():
    inputs = keras.Input([6])
    model = keras.Model(inputs, [layers.Dense(1)(inputs), layers.Dense(1)(inputs)])
    model.compile(optimizers.SGD(0.1), ["mse", "mae"])
    x, y = X[:32], [VALUES[:32], -VALUES[:32]]
    (own, *_) = gradcb.diagnose(model, x, y, trial_steps=3).trials
    assert own.losses == pytest.approx(train(model, x, y), rel=1e-4)


@only_on("tensorflow", lacks="`tf.train` or `tf.distribute`")
def test_a_trial_with_tensorflows_checkpoints_and_strategies(tmp_path):
    import tensorflow as tf

    model = mlp()
    trial(model)
    saved = tf.train.Checkpoint(optimizer=model.optimizer).save(tmp_path / "after")
    assert not any("momentum" in name for name, _ in tf.train.list_variables(saved))
    with tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]).scope():
        model = mlp()
    assert "outside its `tf.distribute` scope" in trial(model).scope


@on_one_backend
def test_a_schedule_is_not_asked_for_more_than_it_has():
    class Table(optimizers.schedules.LearningRateSchedule):
        def __call__(self, step):
            return np.linspace(0.01, 0.001, 8)[int(keras.ops.convert_to_numpy(step))]

    model = classifier(optimizers.Adam(Table()))
    assert accused(model, X, IDS) == []
    train(model, X, IDS, 1, callback := gradcb.GradientDiagnosis())
    assert callback.diagnosis.healthy


def test_a_step_that_logs_no_loss_is_tried_by_the_sum_of_its_losses():
    model, (x, y) = dense_model(cls=TwoPlayers), data()
    y = np.hstack([y, y])[:, :2]
    diagnosis = gradcb.diagnose(model, x[:8], y[:8], trial_steps=3)
    (run,) = diagnosis.trials
    assert "may work against each other" in diagnosis.scope
    logs = model.fit(x[:8], y[:8], epochs=3, verbose=0).history
    assert run.losses == pytest.approx(np.add(logs["loss_0"], logs["loss_1"]), 1e-4)
