"""Whatever a step writes, a bad batch and a dry run leave it as it was."""

import keras
import numpy as np
import pytest
from custom_steps import Applies, apply, gradients_of
from helpers import (
    BACKEND,
    assert_same,
    data,
    dense_model,
    fit,
    in_each_mode,
    only_on,
    poisoned,
    state,
    values,
    without_batch,
)
from keras import layers, ops
from state_support import SharpnessAware, check_restored

import keras_gradcb as gradcb

if BACKEND == "torch":
    import torch

pytestmark = pytest.mark.filterwarnings("ignore:Step .* is skipped")


@in_each_mode
def test_weights_that_the_step_moves_before_its_update(mode):
    check_restored(lambda: dense_model(cls=SharpnessAware, **mode))


class Averaging(Applies):
    """Keeps a frozen mean of the last kernel, and lowers its own rate."""

    def __init__(self, *args):
        super().__init__(*args)
        self.average = layers.Dense(1, kernel_initializer="zeros", trainable=False)
        self.average.build((None, 4))

    def step(self, x, y):
        logs = super().step(x, y)
        self.average.kernel.assign(0.5 * self.average.kernel + 0.5 * self.get_layer("b").kernel)
        self.optimizer.learning_rate = self.optimizer.learning_rate * 0.9
        return logs


@in_each_mode
def test_an_averaged_copy_and_a_rate_that_the_step_sets(mode):
    check_restored(lambda: dense_model(cls=Averaging, **mode), bad=1)


def test_a_weight_that_is_copied_from_another():
    class Targets(Averaging):
        def step(self, x, y):
            self.average.kernel.assign(self.get_layer("b").kernel.value)
            return Applies.step(self, x, y)

    check_restored(lambda: dense_model(cls=Targets), bad=2)


@only_on("tensorflow", "torch", lacks="layers that a step can build")
def test_statistics_of_a_layer_that_the_bad_step_builds():
    class Lazy(keras.Model):
        def __init__(self):
            super().__init__()
            self.norm, self.built = layers.BatchNormalization(), True

        def call(self, x):
            return x

        def train_step(self, batch):
            self.norm(batch[0], training=True)  # Builds it.
            weights = self.norm.trainable_weights
            _, gradients = gradients_of(
                lambda: ops.sum(self.norm(batch[0], training=True)), weights
            )
            apply(self.optimizer, gradients, weights)
            return {}

    model = Lazy()
    model.compile("sgd", run_eagerly=True)
    with pytest.raises(gradcb.NonFiniteGradientError, match="No weight was changed"):
        fit(model, poisoned(data()[0], 0), data()[1], gradcb.GradientNaNCheck())
    assert_same(values(model.weights), [np.full(3, value) for value in (1, 0, 0, 1)])


def test_a_bad_first_step_does_not_hand_fit_empty_averages():
    def build():
        return dense_model(keras.optimizers.SGD(0.1, use_ema=True, ema_momentum=0.5))

    x, y = data(3)
    model, twin = build(), build()
    fit(model, poisoned(x, 0), y, gradcb.GradientNaNCheck("stop"))
    assert_same(values(model.weights), values(twin.weights))
    model = build()
    fit(model, poisoned(x, 0), y, gradcb.GradientNaNCheck("skip"))
    fit(twin, *without_batch(0, x, y))
    assert_same(state(model), state(twin), 1e-6)


@only_on("tensorflow", "torch", lacks="update that stays applied when the loss turns out bad later")
def test_the_message_admits_an_update_that_is_partly_taken_back():
    class FailsLate(SharpnessAware):
        def step(self, x, y):
            return {"loss": super().step(x, y)["loss"] * np.nan}

    model = dense_model(cls=FailsLate)
    with pytest.raises(gradcb.NonFiniteGradientError, match="applied, though perhaps not to"):
        fit(model, *data(), gradcb.GradientNaNCheck())
    assert_same(values(model.weights), values(dense_model().weights))
    assert values([model.optimizer.iterations]) == [1]


@only_on("tensorflow", "torch", lacks="trainable weights that a layer can write")
def test_a_trainable_weight_that_a_layer_writes():
    class Centres(layers.Layer):
        def build(self, shape):
            self.centre = self.add_weight(shape[1:], "zeros")

        def call(self, x):
            self.centre.assign(0.5 * (self.centre + ops.mean(x, axis=0)))
            return x - self.centre

        def compute_output_shape(self, shape):
            return shape

    check_restored(lambda: dense_model(middle=[Centres()]))


def test_a_step_that_writes_nan_from_finite_gradients_is_bad():
    class Normalizes(Applies):
        def step(self, x, y):
            bias = self.get_layer("b").bias
            bias.assign(bias / ops.norm(bias))  # It starts at zero.
            zeros = [ops.zeros(weight.shape) for weight in self.trainable_weights]
            apply(self.optimizer, zeros, self.trainable_weights)
            return {"loss": ops.mean(x)}

    model = dense_model(cls=Normalizes)
    before = values(model.weights)
    with pytest.raises(gradcb.NonFiniteGradientError, match="wrote NaN or Inf to 'b/bias'"):
        fit(model, *data(), gradcb.GradientNaNCheck())
    assert_same(values(model.weights), before)


@only_on("tensorflow", lacks="eager step that builds the model")
def test_a_bad_first_batch_keeps_what_build_assigned():
    class Pretrained(layers.Dense):
        def build(self, shape):
            super().build(shape)
            self.kernel.assign(ops.full(self.kernel.shape, 7.0))

    class Lazy(keras.Model):
        def __init__(self):
            super().__init__()
            self.dense = Pretrained(1)

        def build(self, shape):
            pass

        def call(self, x):
            return self.dense(x)

    model = Lazy()
    model.compile("sgd", "mse", run_eagerly=True)
    x, y = data()
    fit(model, poisoned(x, 0), y, gradcb.GradientNaNCheck("stop"))
    assert (values(model.weights)[0] == 7).all()


@only_on("tensorflow", "torch", lacks="weights that are written in place")
@pytest.mark.parametrize("cls", [keras.Model, Applies, SharpnessAware])
def test_only_a_step_that_writes_weights_copies_them(cls, monkeypatch):
    owner, name = (torch.Tensor, "clone") if BACKEND == "torch" else (None, "read_value")
    model = dense_model(cls=cls, run_eagerly=True)
    kernel, copies = model.get_layer("a").kernel.value, []
    owner = owner or type(kernel)
    original = getattr(owner, name)

    def counting(self, *args, **kwargs):
        same = self.data_ptr() == kernel.data_ptr() if BACKEND == "torch" else self is kernel
        copies.append(same)
        return original(self, *args, **kwargs)

    monkeypatch.setattr(owner, name, counting)
    fit(model, *data(), gradcb.GradientNaNCheck())
    assert any(copies) == (cls is SharpnessAware)


def test_a_monitor_does_not_claim_what_it_cannot_undo():
    model = dense_model()
    pairs = [(ops.full(weight.shape, np.nan), weight) for weight in model.weights]
    with (
        pytest.raises(gradcb.NonFiniteGradientError, match="is not taken back") as caught,
        gradcb.GradientMonitor(model, gradcb.GradientNaNCheck()) as monitor,
    ):
        monitor.update(pairs)
    assert "No weight was changed" not in str(caught.value)
