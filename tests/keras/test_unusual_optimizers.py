"""Optimizers that users write: wrappers, further arguments and updates in place."""

import numpy as np
import pytest
from custom_steps import Custom, gradients_of
from helpers import (
    assert_reports,
    assert_same,
    data,
    dense_model,
    fit,
    only_on,
    poisoned,
    record,
    scripted,
    sgd_gradients,
    values,
    without_batch,
)
from keras.optimizers import SGD, LossScaleOptimizer, Optimizer

import keras_gradcb as gradcb

pytestmark = pytest.mark.filterwarnings("ignore:Step .* is skipped")


class Wrapper(Optimizer):
    def __init__(self, inner):
        super().__init__(learning_rate=0.0)
        self.inner = inner

    def build(self, variables):
        self.inner.build(variables)
        super().build(variables)

    @property
    def variables(self):
        return self._variables + self.inner.variables

    def scale_loss(self, loss):
        return self.inner.scale_loss(loss)

    def apply(self, grads, trainable_variables=None):
        self.inner.apply(grads, trainable_variables)

    def stateless_apply(self, slots, grads, weights):
        own = len(self._variables)
        weights, inner = self.inner.stateless_apply(slots[own:], grads, weights)
        return weights, [*slots[:own], *inner]


class ScalesItself(SGD):
    def scale_loss(self, loss):
        return loss * 64

    def update_step(self, gradient, variable, learning_rate):
        super().update_step(gradient / 64, variable, learning_rate)


class InPlace(Optimizer):
    def update_step(self, gradient, variable, learning_rate):
        gradient *= learning_rate
        self.assign_sub(variable, gradient)


@pytest.mark.parametrize(
    ("make", "scale"),
    [
        (lambda: InPlace(0.1), None),
        (lambda: Wrapper(InPlace(0.1)), None),
        (lambda: Wrapper(SGD(0.1, loss_scale_factor=1024.0)), 1024),
        (lambda: Wrapper(LossScaleOptimizer(SGD(0.1), initial_scale=256)), 256),
        (lambda: ScalesItself(0.1), 64),
    ],
    ids=["in place", "wrapper", "static scale inside", "dynamic scale inside", "own scale"],
)
def test_reports_are_those_of_plain_sgd(make, scale):
    x, y = data()
    model = dense_model(make())
    first = list(gradcb.compute_gradients(model, x[:4], y[:4]).values())
    recorder = record(model, poisoned(x, 1), y, gradcb.GradientNaNCheck("skip"))
    expected = sgd_gradients(dense_model(), *without_batch(1, x, y))
    assert not recorder.reports.pop(1).applied
    assert_reports(recorder.reports, expected)
    assert_same(first, expected[0], 1e-4)
    assert recorder.column("loss_scale") == [scale] * 3


def test_a_wrapped_scaler_sees_its_overflow():
    model, x, y = scripted([1.0, 1e36, 2.0], Wrapper(LossScaleOptimizer(SGD(1.0), 1024)))
    recorder = record(model, x, y, gradcb.GradientNaNCheck(), batch_size=1)
    assert recorder.column("applied") == [True, False, True]
    assert recorder.column("loss_scale") == [1024, 1024, 512]


def test_a_wrapped_optimizer_that_accumulates():
    model, x, y = scripted([1.0, 3.0, 5.0, 7.0], Wrapper(SGD(1.0, gradient_accumulation_steps=2)))
    assert record(model, x, y, batch_size=1).column("global_norm") == [2, 6]
    assert record(model, x, y, batch_size=1).column("step") == [3, 4]


class Damped(SGD):
    def apply(self, grads, trainable_variables=None, factor=1.0):
        super().apply([g * factor for g in grads], trainable_variables)


def calling(call):
    class Calls(Custom):
        def step(self, x, y):
            loss, gradients = gradients_of(lambda: self.error(x, y), self.trainable_weights)
            call(self.optimizer, gradients, self.trainable_weights)
            return {"loss": loss}

    return Calls


@pytest.mark.parametrize(
    "call",
    [
        lambda optimizer, g, w: optimizer.apply(g, w, 0.5),
        lambda optimizer, g, w: optimizer.apply(factor=0.5, grads=g, trainable_variables=iter(w)),
    ],
    ids=["position", "keyword"],
)
def test_further_arguments_reach_apply(call):
    model, twin = dense_model(Damped(0.2), cls=calling(call)), dense_model()
    recorder = record(model, *data(), gradcb.GradientNaNCheck())
    assert_reports(recorder.reports, sgd_gradients(twin, *data()))
    assert_same(values(model.weights), values(twin.weights), 1e-6)


def test_an_apply_whose_gradients_cannot_be_found_is_refused_by_name():
    class Renamed(SGD):
        def apply(self, slopes, weights=None):
            super().apply(slopes, weights)

    cls = calling(lambda optimizer, g, w: optimizer.apply(slopes=g, weights=w))
    with pytest.raises(TypeError, match="Renamed.apply"):
        record(dense_model(Renamed(), cls=cls), *data())


@only_on("torch", lacks="conversion that NumPy warns of")
@pytest.mark.filterwarnings("error")
def test_a_watched_fit_gives_no_warning(tmp_path):
    callbacks = gradcb.GradientTensorBoard(tmp_path), gradcb.GradientNaNCheck()
    assert np.isfinite(fit(dense_model(), *data(), *callbacks).history["gradient_norm"])
