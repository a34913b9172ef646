"""Weights that are float16, float8, complex or empty."""

import keras
import numpy as np
import pytest
from helpers import (
    BACKEND,
    Linear,
    assert_same,
    data,
    dense_model,
    fit,
    mean_output,
    poisoned,
    read_log,
    record,
    state,
    values,
)
from keras import layers, ops
from keras.optimizers import SGD, Adam, RMSprop

import keras_gradcb as gradcb

pytestmark = pytest.mark.filterwarnings("ignore:Step .* is skipped")


@pytest.mark.parametrize(
    ("make", "gradient", "is_bad"),
    [
        (lambda: Adam(epsilon=1e-3), [300, 1, 1, 1], True),
        (lambda: RMSprop(epsilon=1e-3), [200, 200, 200, 200], False),
        (lambda: Adam(epsilon=1e-3, clipvalue=1.0), [300, 1, 1, 1], False),
        (lambda: SGD(), [300, 1, 1, 1], False),
        (lambda: SGD(global_clipnorm=1.0), [200, 200, 200, 200], True),
    ],
)
def test_a_float16_step_is_skipped_only_if_it_would_overflow(make, gradient, is_bad):
    def train(*callbacks):
        model = keras.Sequential([keras.Input((4,)), Linear(dtype="float16", name="w")], name="m")
        model.compile(make(), mean_output)
        x = np.array([[1, 1, 1, 1], gradient], "float32")
        fit(model, x, np.zeros(2), *callbacks, batch_size=1)
        return state(model)

    assert all(np.isfinite(value).all() for value in train()) != is_bad
    if is_bad:
        with pytest.raises(gradcb.NonFiniteGradientError, match="overflows for 'm/w/weight'"):
            train(gradcb.GradientNaNCheck())
    else:
        assert_same(train(gradcb.GradientNaNCheck()), train(), 1e-3)


class Weighted(layers.Layer):
    def __init__(self, shape, weight_dtype, function):
        super().__init__(name="odd")
        self.w = self.add_weight(shape, "ones", weight_dtype, name="w")
        self.function = function

    def call(self, x):
        return self.function(x, self.w.value)

    def compute_output_shape(self, shape):
        return shape


class Descent(keras.optimizers.Optimizer):
    def update_step(self, gradient, variable, learning_rate):
        self.assign_sub(variable, gradient)


def rotate(x, w):
    z = ops.cast(x, "complex64") * w
    return ops.real(z) + 3 * ops.imag(z)


def complex_model():
    return dense_model(Descent(1.0), [Weighted((4,), "complex64", rotate)])


def test_a_complex_gradient_counts_both_parts(tmp_path):
    model, (x, y) = complex_model(), data(2)
    computed = gradcb.compute_gradients(model, x[:4], y[:4])["odd/w"]
    callbacks = [
        gradcb.GradientTensorBoard(tmp_path),
        gradcb.GradientNaNCheck("skip"),
        gradcb.GradientNormStopping(1e-9, check="epoch", norm="global"),
        gradcb.GradientPrinter(values=True),
        gradcb.GradientAutoClip(warmup=1),
    ]
    report, bad = record(model, poisoned(x, 1), y, *callbacks).reports
    change = 1 - ops.convert_to_numpy(model.get_layer("odd").w)
    assert abs(change.imag).max() > 0.1 and not bad.applied
    assert_same([report.gradients["odd/w"], computed], [change, change], 1e-5)
    assert report.norms["odd/w"] == pytest.approx(np.linalg.norm(change), rel=1e-5)
    log = read_log(tmp_path)
    buckets, parts = log["gradient_histogram/odd/w"][1], [*change.real, *change.imag]
    assert buckets[:, 2].sum() == 8
    assert [buckets[0, 0], buckets[-1, 1]] == pytest.approx([min(parts), max(parts)], abs=1e-5)
    assert log["update_ratio/odd/w"][1] == pytest.approx(np.linalg.norm(change) / 2, rel=1e-4)
    assert log["gradients/stopping_norm"][2] == pytest.approx(report.global_norm, rel=1e-5)


@pytest.mark.filterwarnings("error::numpy.exceptions.ComplexWarning")
def test_the_tools_on_a_complex_weight():
    model, (x, y) = complex_model(), data(1)
    norm = np.linalg.norm(gradcb.compute_gradients(model, x, y)["odd/w"])
    (layer,) = (layer for layer in gradcb.diagnose(model, x, y).layers if layer.name == "odd")
    assert layer.weight_gradient_norm == pytest.approx(norm, rel=1e-5)
    assert gradcb.locate_nonfinite(model, poisoned(x, 0), y).phase == "inputs"
    with pytest.raises(TypeError, match="'odd/w' of type complex64"):
        gradcb.survey_gradients(model, x, y, verbose=0)


def with_last(*stack):
    model = keras.Sequential([keras.Input((3,)), layers.Dense(1, name="a"), *stack])
    model.compile("adam", "mse")
    return model


def float8_model():
    model = with_last()
    model.quantize("float8")
    model.compile("adam", "mse")
    return model


def empty_model(dtype="float32"):
    return with_last(Weighted((0,), dtype, lambda x, w: x + ops.cast(ops.sum(w), x.dtype)))


@pytest.mark.parametrize("build", [float8_model, empty_model, lambda: empty_model("float16")])
def test_every_tool_takes_float8_and_empty_weights(build, tmp_path):
    model, (x, y) = build(), data(2)
    if build is float8_model and BACKEND == "tensorflow":
        with pytest.raises(RuntimeError, match="cannot take a float8 layer's gradient"):
            gradcb.locate_nonfinite(model, x, y)
    else:
        at_output = list(gradcb.compute_gradients(model, x, y, wrt="outputs").values())[-1]
        np.testing.assert_allclose(at_output, 2 * (values([model(x)])[0] - y) / 8, rtol=0.15)
        assert gradcb.locate_nonfinite(model, x, y) is None
        assert gradcb.locate_nonfinite(model, x, poisoned(y, 1)).rows == (5,)
        assert gradcb.diagnose(model, x, y).healthy
    survey = gradcb.survey_gradients(model, x, y, batch_size=4, shuffle=False, verbose=0)
    callbacks = gradcb.GradientTensorBoard(tmp_path), gradcb.GradientNaNCheck("skip")
    good, bad = record(model, x, poisoned(y, 1), *callbacks, gradcb.GradientPrinter()).reports
    assert good.global_norm == pytest.approx(survey.global_norms[0], rel=1e-5)
    assert not bad.applied and all(np.isfinite(value).all() for value in state(model))
