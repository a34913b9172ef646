"""A skipped step and a dry run also restore what is written with the framework's own tools."""

import keras
import pytest
from custom_steps import Applies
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
)
from keras import layers
from state_support import SharpnessAware, check_restored

import keras_gradcb as gradcb

if BACKEND == "tensorflow":
    import tensorflow as tf
elif BACKEND == "torch":
    import torch

pytestmark = pytest.mark.filterwarnings("ignore:Step .* is skipped")

on_tensorflow = only_on("tensorflow", lacks="tf.Variable or tf.random")
on_torch = only_on("torch", lacks="buffers or in-place ops")


def in_place(weight, change):
    with torch.no_grad():
        weight.value[...].add_(change)


def through_data(weight, change):
    weight.value.data += change


def rebinding(weight, change):
    weight.value.data = weight.value.data + change


def foreach(weight, change):
    with torch.no_grad():
        torch._foreach_add_([weight.value], [change])


def scatter(weight, change):
    weight.value.scatter_nd_add(tf.range(weight.shape[0])[:, None], change)


def sliced(weight, change):
    weight.value[:].assign(weight + change)


def in_a_cond(weight, change):
    tf.cond(tf.size(tf.where(change != 7)) > 0, lambda: [weight.assign_add(change)][:0], list)


SHIFTS = {
    "torch": [in_place, through_data, rebinding, foreach],
    "tensorflow": [scatter, sliced, in_a_cond],
}.get(BACKEND, [])


@pytest.mark.parametrize("shift", SHIFTS)
@pytest.mark.parametrize("bad", [0, 2] if BACKEND == "torch" else [0])
def test_the_frameworks_own_ways_to_write(shift, bad):
    cls = type("Shifts", (SharpnessAware,), {"shift": staticmethod(shift)})
    check_restored(lambda: dense_model(cls=cls), bad=bad)


@on_torch
@pytest.mark.parametrize("bad", [0, 1])
@pytest.mark.parametrize("attention", [False, True])
def test_a_frozen_parameter_that_a_wrapped_module_writes(attention, bad):
    class Codebook(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.code = torch.nn.Parameter(torch.zeros(4), requires_grad=False)
            torch.manual_seed(0)
            self.spare = (
                torch.nn.MultiheadAttention(2, 1).requires_grad_(False) if attention else None
            )

        def forward(self, x):
            self.code.data.lerp_(x.detach().mean(0), 0.5)
            return x - self.code

    def build():
        return dense_model(middle=[layers.TorchModuleWrapper(Codebook(), output_shape=(None, 4))])

    check_restored(build, bad=bad)


@on_tensorflow
@in_each_mode
def test_tf_variables_on_the_model_and_its_layers(mode):
    class Counts(Applies):
        def __init__(self, *args):
            super().__init__(*args)
            self.counts = {"steps": [tf.Variable(0, dtype=tf.int64)]}
            self.get_layer("a").total = tf.Variable(0.0, trainable=False)

        def step(self, x, y):
            self.counts["steps"][0].assign_add(1)
            self.get_layer("a").total.assign_add(tf.reduce_sum(x))
            return super().step(x, y)

    def read(model):
        return state(model) + values([model.counts["steps"][0], model.get_layer("a").total])

    check_restored(lambda: dense_model(cls=Counts, **mode), read)
    with pytest.raises(gradcb.NonFiniteGradientError, match="wrote NaN or Inf to 'a/total'.$"):
        model = dense_model(cls=Counts, **mode)
        fit(model, poisoned(data()[0], 0), data()[1], gradcb.GradientNaNCheck())


@on_tensorflow
@pytest.mark.parametrize("source", ["global stream", "seeded op", "generator"])
def test_tensorflows_random_numbers(source):
    class Noise(layers.Layer):
        def build(self, shape):
            self.generator = tf.random.Generator.from_seed(5)

        def call(self, x):
            if source == "generator":
                return x + self.generator.normal(tf.shape(x))
            return x + tf.random.normal(tf.shape(x), seed=5 if source == "seeded op" else None)

        def compute_output_shape(self, shape):
            return shape

    def train(interlude):
        keras.utils.set_random_seed(1)
        model = dense_model(middle=[Noise()], run_eagerly=True)
        fit(model, x, y)
        interlude(model)
        fit(model, x, y)
        return values(model.weights)

    x, y = data(2)
    plain = train(lambda model: None)
    assert_same(train(lambda model: gradcb.diagnose(model, x, y)), plain)
    if source != "seeded op":  # Its count of draws cannot be read, so it cannot be put back.
        check = gradcb.GradientNaNCheck("stop")
        assert_same(train(lambda model: fit(model, poisoned(x, 0), y, check)), plain)


@on_torch
def test_the_buffers_of_a_wrapped_module():
    class Smooths(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.norm = torch.nn.BatchNorm1d(4)
            self.register_buffer("level", torch.zeros(4))
            self.register_buffer("ones", torch.ones(1).expand(4))

        def forward(self, x):
            self.level = 0.5 * (self.level + x.detach().mean(0))
            return self.norm(x) * self.ones - self.level

    def build():
        return dense_model(middle=[layers.TorchModuleWrapper(Smooths(), output_shape=(None, 4))])

    check_restored(build, lambda m: state(m) + values(m.layers[2].module.buffers()), bad=1)


@on_torch
def test_a_first_write_in_place_that_comes_late_is_admitted_and_then_foreseen():
    class Sometimes(Applies):
        def step(self, x, y):
            if x[0, 0] == 7:
                in_place(self.get_layer("a").bias, 1.0)
            return super().step(x, y)

    x, y = data(2)
    x[4, 0] = 7
    model = dense_model(cls=Sometimes)
    with pytest.raises(gradcb.NonFiniteGradientError, match="wrote 'a/bias' in place") as caught:
        fit(model, poisoned(x, 1), y, gradcb.GradientNaNCheck())
    assert "No weight was changed" not in str(caught.value)
    before = values(model.weights)
    with pytest.raises(gradcb.NonFiniteGradientError, match="No weight was changed"):
        fit(model, poisoned(x, 1)[4:], y[4:], gradcb.GradientNaNCheck())
    assert_same(values(model.weights), before)


@on_torch
def test_the_generator_of_keras_device_is_put_back(monkeypatch):
    """No accelerator is at hand, so Keras is only told that it has one."""
    generator = torch.Generator().manual_seed(0)
    monkeypatch.setattr("keras.src.backend.torch.random.get_device", lambda: "mps")
    monkeypatch.setattr(torch.mps, "get_rng_state", lambda device: generator.get_state())
    monkeypatch.setattr(torch.mps, "set_rng_state", lambda s, device: generator.set_state(s))

    class Draws(Applies):
        def step(self, x, y):
            return super().step(x + torch.randn(x.shape, generator=generator).to(x), y)

    inputs = keras.Input((3,))
    model = Draws(inputs, layers.Dense(1, kernel_initializer="ones")(inputs))
    model.compile("sgd")
    x, y = data(1)
    before = generator.get_state()
    gradcb.compute_gradients(model, x, y)
    fit(model, poisoned(x, 0), y, gradcb.GradientNaNCheck("stop"))
    assert torch.equal(generator.get_state(), before)
