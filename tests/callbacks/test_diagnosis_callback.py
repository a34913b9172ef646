import copy

import diagnosis_helpers as tasks
import keras
import numpy as np
import pytest
from diagnosis_helpers import accusations, classifier, train
from helpers import on_one_backend, only_on
from keras import layers

import keras_gradcb as gradcb

RNG = np.random.default_rng(0)
X = RNG.uniform(size=(64, 4)).astype("float32")
Y = X.sum(axis=1, keepdims=True)


def build(*body, optimizer="adam"):
    model = keras.Sequential([keras.Input([4]), *body, layers.Dense(1, kernel_initializer="ones")])
    model.compile(optimizer, "mse")
    return model


def test_training_is_unchanged_and_the_generator_loses_no_batch():
    def train(callbacks):
        keras.utils.set_random_seed(0)
        model = build(layers.Dense(8), layers.BatchNormalization(), layers.Dropout(0.5))
        rows = np.random.default_rng(0).integers(64, size=(100, 16))
        batches = ((X[batch], Y[batch]) for batch in rows)
        history = model.fit(batches, steps_per_epoch=3, epochs=2, callbacks=callbacks, verbose=0)
        return history.history["loss"], model.get_weights()

    callback = copy.deepcopy(gradcb.GradientDiagnosis())
    (plain_loss, plain_weights), (loss, weights) = train([]), train([callback])
    assert loss == plain_loss
    for ours, theirs in zip(weights, plain_weights, strict=True):
        np.testing.assert_array_equal(ours, theirs)
    assert callback.diagnosis.healthy


def test_relus_killed_by_the_learning_rate_are_reported_once(capsys):
    hidden = layers.Dense(8, "relu", kernel_initializer="ones", name="hidden")
    model = build(hidden, optimizer=keras.optimizers.Adam(2.0))
    callback = gradcb.GradientDiagnosis()
    model.fit(X, Y, epochs=2, callbacks=[callback], verbose=0)
    output = " ".join(capsys.readouterr().out.split())
    assert output.count("Problem: dead at 'hidden'") == 1
    assert "after epoch 1" in output and "at the start" not in output
    assert "learning rate (2)" in output
    assert not callback.diagnosis.healthy


@on_one_backend
@pytest.mark.parametrize(("rate", "expected"), [(1e-7, ["has not moved"]), (1e-3, [])])
def test_a_loss_that_stays_put_under_tiny_updates(rate, expected):
    callback = gradcb.GradientDiagnosis(verbose=0)
    train(classifier(keras.optimizers.Adam(rate)), tasks.X, tasks.IDS, 4, callback)
    assert [f.message[9:22] for f in accusations(callback.diagnosis)] == expected


@on_one_backend
@pytest.mark.parametrize("first", [0.0, 1e-7])
def test_a_warm_up_by_a_callback_is_left_alone(first, capsys):
    warm_up = keras.callbacks.LearningRateScheduler(lambda epoch: [first, 1e-6, 1e-3, 1e-2][epoch])
    train(
        classifier(),
        tasks.X.repeat(3, 0),
        tasks.IDS.repeat(3),
        4,
        warm_up,
        gradcb.GradientDiagnosis(),
    )
    assert capsys.readouterr().out == ""


@on_one_backend
def test_kernels_that_grow_while_the_loss_falls_have_not_diverged(capsys):
    model = tasks.build(layers.Dense(1), optimizer="sgd")
    train(model, tasks.X, 150 + 40 * tasks.VALUES, 2, gradcb.GradientDiagnosis())
    assert capsys.readouterr().out == ""


@on_one_backend
@pytest.mark.parametrize("diverges", [True, False], ids=["steady growth", "one bad row"])
def test_a_loss_that_diverges(diverges):
    # The curvature is about 2.5, so descent is unstable from a rate of 0.8 on.
    model = tasks.build(layers.Dense(1), optimizer=keras.optimizers.SGD(1.0 if diverges else 1e-4))
    y, callback = tasks.VALUES.copy(), gradcb.GradientDiagnosis(verbose=0)
    y[-1] = y[-1] if diverges else 100
    model.fit(tasks.X, y, epochs=3, shuffle=False, callbacks=[callback], verbose=0)
    assert any("loss has diverged" in f.message for f in callback.diagnosis.findings) == diverges


@pytest.mark.parametrize(("epoch_freq", "expected"), [("auto", [1, 2, 4, 5]), (3, [3])])
def test_schedule(epoch_freq, expected, capsys):
    """`expected` lists the epochs after which the diagnosis is renewed."""
    model = build(optimizer=keras.optimizers.SGD(0.01))
    callback = gradcb.GradientDiagnosis(epoch_freq, verbose=0)
    losses = []

    def note(*_):
        losses.append(callback.diagnosis.loss)

    true_losses = [float(np.mean((keras.ops.convert_to_numpy(model(X)) - 2 * Y) ** 2))]
    notes = keras.callbacks.LambdaCallback(on_epoch_end=note, on_train_end=note)
    model.fit(X, 2 * Y, epochs=5, batch_size=64, callbacks=[callback, notes], verbose=0)
    seen = [*true_losses, *losses[:4], losses[-1]]
    renewed = [i for i in range(1, 6) if seen[i] != pytest.approx(seen[i - 1], rel=1e-4)]
    assert renewed == expected
    assert capsys.readouterr().out == ""


@pytest.mark.parametrize("arguments", [{"epoch_freq": 0}, {"epoch_freq": "often"}, {"verbose": 7}])
def test_bad_arguments(arguments):
    with pytest.raises(ValueError, match=f"Received: {next(iter(arguments))}="):
        gradcb.GradientDiagnosis(**arguments)


@pytest.mark.parametrize("policy", ["float32", "mixed_float16"])
def test_each_diagnosis_of_a_fit_is_of_its_own_weights(policy):
    """On JAX they share one trace. A fresh `Evidence` of the same moment is the oracle."""
    kept, expected = [], []

    def keep(evidence):
        fresh = gradcb.Evidence(evidence.model, X, Y)
        kept.append(evidence)
        expected.append((fresh.loss, fresh.layers, fresh.outputs[0].call.values))
        return []

    model = build(layers.Dense(8, "relu", dtype=policy))
    if policy != "float32":  # This scale overflows, so each diagnosis also repeats its step.
        model.compile(keras.optimizers.LossScaleOptimizer(keras.optimizers.Adam(), 2.0**18), "mse")
    callback = gradcb.GradientDiagnosis(epoch_freq=4, checks=[keep], verbose=0)
    model.fit(X, Y, batch_size=64, epochs=12, shuffle=False, callbacks=[callback], verbose=0)

    assert len({loss for loss, _, _ in expected}) >= 3
    for evidence, (loss, records, row_losses) in zip(kept, expected, strict=True):
        assert evidence.loss == pytest.approx(loss, rel=1e-3)
        np.testing.assert_allclose(evidence.outputs[0].call.values, row_losses, 1e-3)
        norms = [[each.gradient_norm for each in side] for side in (evidence.layers, records)]
        np.testing.assert_allclose(*norms, 1e-2)


@only_on("jax", lacks="compiled diagnoses")
def test_further_diagnoses_of_a_fit_trace_nothing():
    def calls_in(epochs):
        calls = []
        model = build(layers.Lambda(lambda x: calls.append(1) or x, output_shape=(4,)))
        callback = gradcb.GradientDiagnosis(epoch_freq=1, verbose=0)
        model.fit(X, Y, epochs=epochs, callbacks=[callback], verbose=0)
        return len(calls)

    assert calls_in(5) == calls_in(2)


@only_on("jax", lacks="`jax.jit`")
def test_a_layers_own_compiled_function_brings_no_tap_into_training(monkeypatch):
    import jax

    class Compiled(layers.Layer):
        def __init__(self):
            super().__init__()
            self.inner = layers.Activation("tanh")
            self.function = jax.jit(lambda x: self.inner(x))

        def call(self, x):
            return self.function(x)

    sent, debug = [], jax.debug.callback
    monkeypatch.setattr(jax.debug, "callback", lambda f, x: debug(lambda x: sent.append(f(x)), x))

    def reports_in(steps):
        sent.clear()
        model, callback = build(layers.Dense(4), Compiled()), gradcb.GradientDiagnosis(verbose=0)
        model.fit(np.tile(X, (steps, 1)), np.tile(Y, (steps, 1)), 64, callbacks=[callback])
        return len(sent)

    assert 0 < reports_in(1) == reports_in(5)


@on_one_backend
def test_the_last_diagnosis_sees_an_output_range_that_has_shrunk():
    class Scale(layers.Layer):
        def build(self, shape):
            self.factor = self.add_weight((), "ones", trainable=False)

        def call(self, x):
            return x * self.factor

    model = tasks.build(layers.Dense(1, "sigmoid"), scale := Scale(), shape=(4,))
    shrink = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: scale.factor.assign(0.1))
    callback = gradcb.GradientDiagnosis(verbose=0)
    model.fit(X, Y / 4, epochs=2, callbacks=[shrink, callback], verbose=0)
    assert callback.diagnosis.findings[0].kind == "loss_mismatch"
