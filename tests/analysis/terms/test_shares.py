"""Each term's gradient is that of a twin with that term alone, and they add up to the step's."""

import keras
import numpy as np
import pytest
from custom_steps import Custom, apply, gradients_of
from helpers import BACKEND, assert_same, dense_model, global_norm, on_one_backend, only_on, state
from keras import layers, ops
from term_helpers import (
    TRUNK,
    OwnLoss,
    X,
    Y,
    assert_terms,
    compiled,
    dense,
    marked,
    norm_of_sum,
    slope,
    step_of,
    two_heads,
)

import keras_gradcb as gradcb
from keras_gradcb import loss_gradients, loss_term


@pytest.mark.parametrize(
    "pack", [lambda w, n: [w, n], lambda w, n: {"wide": w, "narrow": n}], ids=["list", "dict"]
)
def test_outputs_with_loss_weights_and_sample_weights(pack):
    def build(*weights):
        return compiled(two_heads(pack), pack("mse", "mae"), loss_weights=pack(*weights))

    y, rows = pack(10 * Y, -Y), pack(np.float32([1, 0, 2, 3]), np.float32([2, 2, 0, 1]))
    model = build(3.0, 0.5)
    terms = loss_gradients(model, X, y, sample_weight=rows)
    alone = {
        "wide": step_of(build(3.0, 0.0), X, y, sample_weight=rows),
        "narrow": step_of(build(0.0, 0.5), X, y, sample_weight=rows),
    }
    assert_terms(terms, alone, TRUNK)
    logs = model.evaluate(X, y, sample_weight=rows, return_dict=True, verbose=0)
    total = 3 * terms.losses["wide"] + 0.5 * terms.losses["narrow"]
    assert total == pytest.approx(logs["loss"], rel=1e-5)
    whole = step_of(model, X, y, sample_weight=rows)
    assert norm_of_sum(terms) == pytest.approx(global_norm(whole[TRUNK]), rel=1e-4)


class Penalty(layers.Layer):
    def __init__(self, factor):
        super().__init__(name="penalty")
        self.factor = factor

    def call(self, x):
        self.add_loss(self.factor * ops.mean((x - 1) ** 2))
        return x


def test_add_loss_and_both_kinds_of_regularizer():
    def build(data, added, decay):
        regularizers = {
            "kernel_regularizer": keras.regularizers.L2(decay),
            "activity_regularizer": keras.regularizers.L1(decay),
        }
        model = two_heads(lambda wide, _: wide, [Penalty(added)], **regularizers)
        return compiled(model, "mse", loss_weights=[data])

    terms = loss_gradients(build(1.0, 2.0, 0.3), X, Y)
    alone = {
        "wide": step_of(build(1.0, 0.0, 0.0)),
        "penalty": step_of(build(0.0, 2.0, 0.0)),
        "regularization": step_of(build(0.0, 0.0, 0.3)),
    }
    assert_terms(terms, alone, TRUNK)
    loss = build(1.0, 2.0, 0.3).evaluate(X, Y, verbose=0)
    assert sum(terms.losses.values()) == pytest.approx(loss, rel=1e-5)
    assert "regularization" not in terms.suggest_loss_weights()


def test_second_derivatives_in_compute_loss_and_an_unmarked_rest():
    def build(bend, fit, rest):
        def loss(model, x, y, y_pred):
            curvature = slope(lambda x: slope(model.net, x), x)
            return (
                bend * loss_term("bend", ops.mean(curvature**2))
                + fit * loss_term("fit", ops.mean((y_pred - y) ** 2))
                + rest * ops.mean(y_pred)
            )

        return compiled(OwnLoss(loss))

    terms = loss_gradients(model := build(5.0, 1.0, 2.0), X, Y)
    twins = {"bend": (5.0, 0, 0), "fit": (0, 1.0, 0), "other": (0, 0, 2.0)}
    assert_terms(terms, {name: step_of(build(*weights)) for name, weights in twins.items()})
    assert terms.losses["other"] == pytest.approx(2 * model.predict(X, verbose=0).mean(), rel=1e-4)


class TwoTerms(Custom):
    weights_of_terms = 1.0, 1.0

    def step(self, x, y):
        def loss():
            first, second = self.weights_of_terms
            size = loss_term("size", ops.mean(self(x) ** 2))
            return first * loss_term("fit", self.error(x, y)) + second * size

        value, gradients = gradients_of(loss, self.trainable_weights)
        apply(self.optimizer, self.treated(gradients), self.trainable_weights)
        return {"loss": value}

    def treated(self, gradients):
        return gradients


def test_a_custom_step():
    def build(*weights):
        model = dense_model(keras.optimizers.SGD(1.0), cls=TwoTerms)
        model.weights_of_terms = weights
        return model

    alone = {"fit": step_of(build(2.0, 0.0)), "size": step_of(build(0.0, 7.0))}
    assert_terms(loss_gradients(build(2.0, 7.0), X, Y), alone)


def test_a_step_that_clips_by_itself_is_refused():
    class Clips(TwoTerms):
        def treated(self, gradients):
            return [ops.clip(gradient, -0.05, 0.05) for gradient in gradients]

    with pytest.raises(ValueError, match="do not add up.*clips"):
        loss_gradients(dense_model(cls=Clips), X, Y)


def test_every_term_has_the_masks_of_the_next_step_and_nothing_is_changed():
    def build(*weights):
        return marked(*weights, middle=[layers.Dropout(0.5, seed=3), layers.BatchNormalization()])

    model = build(1.0, 1.0)
    model.optimizer.build(model.trainable_weights)
    before = state(model)
    terms = loss_gradients(model, X, Y)
    assert_same(state(model), before)
    assert_terms(terms, {"fit": step_of(build(1.0, 0.0)), "size": step_of(build(0.0, 1.0))})
    assert_same(step_of(model), step_of(build(1.0, 1.0)))


@only_on("tensorflow", "torch", lacks="random numbers outside Keras' seeds")
def test_the_frameworks_own_random_numbers_are_the_same_for_each_term():
    framework = __import__(BACKEND)

    def loss(model, x, y, y_pred):
        noise = framework.random.normal([4, 1]) if BACKEND != "torch" else framework.randn(4, 1)
        return loss_term("up", ops.mean(noise * y_pred)) + loss_term(
            "down", -ops.sum(noise * y_pred)
        )

    terms = loss_gradients(compiled(OwnLoss(loss)), X, Y)
    assert terms.cosines["up", "down"] == pytest.approx(-1)
    assert terms.norms["down"] == pytest.approx(4 * terms.norms["up"], rel=1e-4)


def test_a_term_a_billion_times_smaller_is_not_lost_in_rounding():
    def loss(model, x, y, y_pred):
        return 1e-9 * loss_term("size", ops.mean(y_pred**4)) + ops.mean((y_pred - y) ** 2)

    terms = loss_gradients(compiled(OwnLoss(loss)), X, Y)
    expected = 1e-9 * global_norm(step_of(marked(0.0, 1.0)))
    assert terms.norms["size"] == pytest.approx(expected, rel=1e-3)


def test_mixed_precision_gives_unscaled_gradients():
    exact = loss_gradients(compiled(two_heads(), ["mse", "mse"]), X, [30 * Y, Y])
    keras.config.set_dtype_policy("mixed_float16")
    try:
        model = compiled(two_heads(), ["mse", "mse"])
    finally:
        keras.config.set_dtype_policy("float32")
    assert isinstance(model.optimizer, keras.optimizers.LossScaleOptimizer)
    assert loss_gradients(model, X, [30 * Y, Y]).norms == pytest.approx(exact.norms, rel=0.02)


@only_on("tensorflow", "jax", lacks="traces that outlive a call")
def test_a_mark_in_a_compiled_function_is_found_and_leaves_nothing_in_it():
    framework = __import__(BACKEND)

    def both(y, y_pred):
        return loss_term("fit", ops.mean((y_pred - y) ** 2)) + loss_term(
            "size", ops.mean(y_pred**4)
        )

    traced = (framework.jit if BACKEND == "jax" else framework.function)(both)
    traced(ops.convert_to_tensor(Y), ops.convert_to_tensor(Y))
    model = compiled(OwnLoss(lambda model, x, y, y_pred: traced(y, y_pred)))
    assert loss_gradients(model, X, Y).norms == pytest.approx(loss_gradients(marked(), X, Y).norms)
    assert_same(step_of(model), step_of(marked()), 1e-6)


def test_a_mark_returns_its_value_and_leaves_one_graph():
    value = ops.ones(())
    assert loss_term("any", value) is value
    if BACKEND == "torch":
        import torch

        double = torch.compile(lambda x: 2 * loss_term("x", x + 1), fullgraph=True, backend="eager")
        assert double(value) == 4


@on_one_backend
def test_a_name_marked_twice_is_one_term():
    def loss(model, x, y, y_pred):
        halves = [loss_term("fit", ops.sum((y_pred - y)[i::2] ** 2) / 4) for i in (0, 1)]
        return sum(halves) + loss_term("size", ops.mean(y_pred**4))

    twice, once = (loss_gradients(m, X, Y) for m in (compiled(OwnLoss(loss)), marked()))
    assert twice.norms == pytest.approx(once.norms, rel=1e-5)
    assert twice.losses == pytest.approx(once.losses, rel=1e-5)


@on_one_backend
def test_marks_in_an_outputs_loss_take_its_place():
    def loss(y, y_pred):
        return loss_term("fit", (y_pred - y) ** 2) + loss_term("size", y_pred**4)

    model = keras.Sequential([keras.Input([3]), dense(4, "trunk", "tanh"), dense(1, "head")])
    terms, expected = (loss_gradients(m, X, Y) for m in (compiled(model, loss), marked()))
    assert terms.norms == pytest.approx(expected.norms, rel=1e-5)
    assert terms.losses == pytest.approx(expected.losses, rel=1e-5)


@on_one_backend
def test_a_mark_within_a_mark_keeps_its_share():
    def loss(model, x, y, y_pred):
        size = loss_term("size", ops.mean(y_pred**4))
        return loss_term("fit", ops.mean((y_pred - y) ** 2) + size)

    terms = loss_gradients(compiled(OwnLoss(loss)), X, Y)
    assert terms.norms == pytest.approx(loss_gradients(marked(), X, Y).norms, rel=1e-4)


@on_one_backend
def test_a_dataset_gives_its_first_batch():
    batches = ((X + i, Y) for i in range(3))
    assert loss_gradients(marked(), batches).norms == loss_gradients(marked(), X, Y).norms
    assert gradcb.LossGradients is type(loss_gradients(marked(), X, Y, batch_size=2))


@on_one_backend
def test_a_mark_named_other_joins_the_unmarked_rest():
    def loss(model, x, y, y_pred):
        half = ops.mean(y_pred**4) / 2
        return loss_term("fit", ops.mean((y_pred - y) ** 2)) + loss_term("other", half) + half

    terms, expected = (loss_gradients(m, X, Y) for m in (compiled(OwnLoss(loss)), marked()))
    assert list(terms.norms) == ["fit", "other"]
    assert terms.norms["other"] == pytest.approx(expected.norms["size"], rel=1e-4)
    assert terms.losses["other"] == pytest.approx(expected.losses["size"], rel=1e-4)
