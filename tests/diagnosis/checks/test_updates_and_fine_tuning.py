"""Weights that do not change as meant, schedules, and pretrained layers."""

import re
from collections import UserList

import keras
import numpy as np
import pytest
from diagnosis_helpers import (
    IDS,
    SPARSE,
    X,
    accusations,
    accused,
    after_fit,
    build,
    classifier,
    kinds,
    quick,
    train,
)
from helpers import on_one_backend, only_on
from keras import layers, optimizers

import keras_gradcb as gradcb


def advised_optimizer(finding):
    return eval(re.search(r"`(keras\.optimizers\..*?)`", finding.advice)[1])


@pytest.mark.parametrize("policy", ["bfloat16", "mixed_bfloat16"])
def test_precision_is_blamed_just_if_a_step_leaves_the_weights_as_they_are(policy):
    model = build(layers.Dense(4, "softmax", dtype=policy), loss=SPARSE)
    found, before = accused(model, X, IDS), model.get_weights()[0]
    model.train_on_batch(X, IDS)
    is_lost = np.array_equal(before, model.get_weights()[0])
    assert kinds(found) == ["precision"] * is_lost and is_lost == (policy == "bfloat16")
    assert all("`beta_2` of 0.999 rounds to 1" in finding.message for finding in found)


def with_a_base(trainable):
    base = layers.Dense(8, "tanh", name="base", trainable=trainable)
    model = classifier(quick(), first=[base])
    train(model, X, IDS, 1)
    base.trainable = not trainable
    return model


def test_a_layer_that_is_unfrozen_without_compile():
    model = with_a_base(trainable=False)
    diagnosis = gradcb.diagnose(model, X, IDS, trial_steps=2)
    assert [finding.title for finding in accusations(diagnosis)] == ["not_updated at 'base'"]
    assert "compiled again first" in diagnosis.scope
    model.compile(quick(), SPARSE)
    assert accused(model, X, IDS) == []


@only_on("tensorflow", lacks="step that outlasts a change of `trainable`")
@pytest.mark.parametrize("trainable", [False, True])
def test_the_finding_is_what_the_stale_step_really_does(trainable):
    model = with_a_base(trainable)
    before = model.get_weights()[0]
    (finding,) = after_fit(model, X, IDS)
    assert finding.title == "not_updated at 'base'"
    has_changed = not np.array_equal(before, model.get_weights()[0])
    assert has_changed == trainable == ("still trains it" in finding.message)


@on_one_backend
def test_a_layer_that_the_model_does_not_track():
    class Holder(layers.Layer):
        def __init__(self, wrap):
            super().__init__(name="holder")
            self.parts = wrap([layers.Dense(8, name="inner")])

        def call(self, x):
            return self.parts[0](x)

    assert accused(classifier(first=[Holder(list)]), X, IDS) == []
    (finding,) = accused(classifier(first=[Holder(UserList)]), X, IDS)
    assert finding.title == "not_updated at 'holder/inner'"


@on_one_backend
def test_weights_that_do_not_move_at_all_are_not_a_low_rate():
    model, callback = classifier(), gradcb.GradientDiagnosis(verbose=0)
    start = model.get_weights()
    reset = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: model.set_weights(start))
    train(model, X, IDS, 8, reset, callback)
    assert kinds(accusations(callback.diagnosis)) == ["not_updated"]


def pretrained(inputs=X, trainable=False):
    parts = [layers.Dense(32), layers.BatchNormalization(momentum=0.5, name="norm"), layers.ReLU()]
    base = keras.Sequential([keras.Input([6]), *parts], name="base")
    train(build(base, layers.Dense(4, "softmax"), loss=SPARSE, optimizer=quick()), inputs, IDS, 2)
    base.trainable = trainable
    return base


def on_top(base, optimizer="adam"):
    return build(base, layers.Dense(4, "softmax"), loss=SPARSE, optimizer=optimizer)


@on_one_backend
def test_inputs_are_compared_with_those_that_a_base_was_trained_on():
    model = on_top(pretrained(100 * X))
    assert accused(model, 100 * X, IDS) == accused(model, 50 * X, IDS) == []
    for inputs, factor in (X, 0.01), (10_000 * X, 100):
        (finding,) = accused(model, inputs, IDS)
        assert finding.title == "unscaled at 'base/norm'"
        measured = float(re.search(r"([\d.]+) times", finding.message)[1])
        assert measured == pytest.approx(factor, rel=0.3)


@on_one_backend
def test_a_base_that_is_frozen_before_it_ever_trained():
    base = keras.Sequential([keras.Input([6]), layers.Dense(8), layers.BatchNormalization()])
    assert accused(on_top(base), X, IDS) == []
    base.trainable = False
    assert kinds(accused(on_top(base), X, IDS)) == ["not_updated"]


@on_one_backend
def test_batch_normalization_that_is_unfrozen_on_small_batches():
    base = pretrained(trainable=True)
    assert kinds(accused(on_top(base), X, IDS, batch_size=4)) == ["inference_gap"]
    assert accused(on_top(base), X, IDS, batch_size=32) == []
    base.get_layer("norm").trainable = False
    assert accused(on_top(base), X, IDS, batch_size=4) == []


@on_one_backend
@pytest.mark.parametrize("is_frozen, second_factor", [(False, 0.1), (True, 10)])
def test_a_trial_begins_below_a_rate_that_endangers_pretrained_weights(is_frozen, second_factor):
    keras.utils.set_random_seed(0)
    model = on_top(pretrained(trainable=not is_frozen), optimizers.Adam(0.1))
    shuffled = np.random.default_rng(0).permutation(IDS)  # So that the first run decides nothing.
    assert gradcb.diagnose(model, X, shuffled, trial_steps=10).trials[1].factor == second_factor


@on_one_backend
def test_a_pretrained_transformer_bears_a_lower_rate_than_a_new_one():
    tokens = keras.Input([2, 512])
    attended = layers.MultiHeadAttention(4, 128)(tokens, tokens)
    base = keras.Model(tokens, layers.Flatten()(layers.LayerNormalization()(tokens + attended)))
    x = np.random.default_rng(0).normal(size=(32, 2, 512)).astype("float32")

    def found(optimizer):
        head = layers.Dense(4, "softmax")
        model = build(base, head, loss=SPARSE, optimizer=optimizer, shape=(2, 512))
        return accused(model, x, IDS[:32])

    assert found("adam") == []
    base.set_weights([w + 0.01 * (w.ndim == 1) for w in base.get_weights()])
    (finding,) = found(optimizers.AdamW(1e-3, weight_decay=0.02, clipnorm=1.0))
    assert finding.kind == "learning_rate" and "pretrained" in finding.message
    lower = advised_optimizer(finding)
    assert (type(lower).__name__, lower.weight_decay, lower.clipnorm) == ("AdamW", 0.02, 1.0)
    assert 1e-5 <= float(lower.learning_rate) <= 1e-4 and found(lower) == []
    warming = optimizers.schedules.CosineDecay(0.0, 900, warmup_target=1e-3, warmup_steps=64)
    assert "rates of your schedule" in found(optimizers.Adam(warming))[0].advice


@on_one_backend
def test_a_schedule_that_ends_too_soon_is_found_before_and_after_the_fit():
    def fit(steps):
        model = classifier(optimizers.Adam(optimizers.schedules.CosineDecay(2e-3, steps)))
        before = accused(model, X, IDS, batch_size=32, epochs=10)
        assert kinds(after_fit(model, X, IDS, epochs=10)) == kinds(before)
        return before

    (finding,) = fit(10)
    assert "decay_steps=80" in finding.advice and fit(80) == []


@on_one_backend
def test_a_scheduler_is_read_and_never_run():
    class Decay:
        calls = 0

        def __call__(self, epoch, rate):
            self.calls += 1
            return rate * 1e-3 if epoch else 0.01

    model, decay = classifier(optimizers.Adam(0.0)), Decay()
    callbacks = [keras.callbacks.LearningRateScheduler(decay)]
    (finding,) = accused(model, X, IDS, epochs=6, callbacks=callbacks)
    assert "from 0.01 to 1e-05" in finding.message
    assert decay.calls == float(model.optimizer.learning_rate) == 0
    assert after_fit(model, X, IDS, epochs=6, callbacks=callbacks) == [finding]


@on_one_backend
def test_a_high_momentum_is_lowered_in_place_of_the_rate():
    hidden = [layers.Dense(32, "relu") for _ in range(3)]
    model = build(*hidden, layers.Dense(1), optimizer=optimizers.SGD(0.3, 0.99, nesterov=True))
    lower = advised_optimizer(after_fit(model, X, 3 * X[:, :1] ** 2, epochs=3)[0])
    assert (lower.momentum, lower.nesterov) == (0.9, True)
    assert float(lower.learning_rate) == pytest.approx(0.3)


@on_one_backend
@pytest.mark.parametrize("rate", [1e-6, 3.0])
def test_the_advised_rate_gets_no_advice_in_turn(rate):
    def found(optimizer):
        keras.utils.set_random_seed(0)
        return accused(classifier(optimizer), X, IDS, trial_steps=50, verbose=0)

    finding = found(optimizers.RMSprop(rate, rho=0.8))[0]
    advised = advised_optimizer(finding)
    assert advised.rho == 0.8 and found(advised) == []


@on_one_backend
@pytest.mark.parametrize(("rate", "is_reported"), [(0.003, True), (0.3, False)])
def test_a_large_gain_at_another_rate_is_reported_and_a_small_one_is_not(rate, is_reported):
    diagnosis = gradcb.diagnose(
        classifier(optimizers.SGD(rate)), X, IDS, trial_steps=100, verbose=0
    )
    own, best = diagnosis.trials[0], min(diagnosis.trials, key=lambda run: run.loss_after)
    assert (own.loss_after - best.loss_after > 0.5) == is_reported
    assert kinds(accusations(diagnosis)) == ["learning_rate"] * is_reported


@on_one_backend
def test_tiny_inputs_are_not_cured_by_an_absurd_rate():
    frozen = layers.Dense(6, kernel_initializer="identity", trainable=False)
    model = build(frozen, layers.Dense(4, "softmax"), loss=SPARSE, optimizer=optimizers.Adam(3e-3))
    (finding,) = accused(model, X / 255, IDS, trial_steps=40, verbose=0)
    assert finding.kind == "unscaled" and "Adam(" not in finding.advice
