import keras
import numpy as np
import pytest
from helpers import on_one_backend
from keras import layers, ops
from layer_stacks import RNG, Residual, X, Y, dense, only, stack, verdict

import keras_gradcb as gradcb


@pytest.mark.parametrize(("variance", "factor"), [(1 / 3, 3**-0.5), (1, 1)])
def test_glorot_and_bengio(variance, factor):
    body = []
    for seed in range(5):
        start = keras.initializers.VarianceScaling(variance, distribution="uniform", seed=seed)
        body.append(layers.Dense(300, "tanh", use_bias=False, kernel_initializer=start))
    # Small inputs keep tanh linear, which is the regime of the paper's formula.
    records = gradcb.diagnose(stack(*body), X / 10, Y).layers[:5]
    per_layer = (records[0].gradient_norm / records[4].gradient_norm) ** (1 / 4)
    assert per_layer == pytest.approx(factor, rel=0.07)
    # Meanwhile the weights' gradients stay level, and would hide the decay.
    assert 0.7 < records[1].weight_gradient_norm / records[4].weight_gradient_norm < 1.4


def test_deep_sigmoid_gives_one_finding_whose_advice_works():
    finding = only(stack(*dense(12, "sigmoid")))
    assert (finding.kind, finding.severity, finding.layer) == ("vanishing", "problem", "d11")
    assert "sigmoid" in finding.advice and "he_normal" in finding.advice
    assert not gradcb.diagnose(
        stack(*dense(12, "relu", kernel_initializer="he_normal")), X, Y
    ).findings


@pytest.mark.parametrize(("optimizer", "severity"), [("sgd", "problem"), ("adam", "warning")])
def test_adam_tolerates_more_fading_than_sgd(optimizer, severity):
    assert only(stack(*dense(7, "sigmoid"), optimizer=optimizer)).severity == severity


def test_single_shrinking_layer_is_named():
    first, second, third = dense(3, "tanh")
    finding = only(stack(first, layers.Rescaling(1e-8, name="shrink"), second, third))
    assert (finding.kind, finding.layer) == ("vanishing", "shrink")


@pytest.mark.parametrize(
    ("stddev", "depth", "kind"),
    [(0.01, 6, "vanishing"), (1e-8, 7, "vanishing"), (3, 6, "exploding"), (1e6, 7, "exploding")],
    ids=["small", "underflow", "large", "overflow"],
)
def test_misscaled_kernels_name_their_initializer(stddev, depth, kind):
    start = keras.initializers.RandomNormal(stddev=stddev, seed=keras.random.SeedGenerator(1))
    finding = only(stack(*dense(depth, "relu", kernel_initializer=start)))
    assert (finding.kind, finding.severity) == (kind, "problem")
    assert "RandomNormal" in finding.advice


def test_gradient_that_explodes_under_level_outputs():
    class Wiggle(layers.Layer):
        def call(self, x):
            return ops.sin(x * 1e7)

    first, second = dense(2, "tanh")
    finding = only(stack(first, Wiggle(name="wiggle"), second))
    assert (finding.kind, finding.severity, finding.layer) == ("exploding", "problem", "wiggle")


@pytest.mark.parametrize("scale", [0.0, 1e-6], ids=["zero", "layer scale"])
def test_residual_branch_that_starts_closed_is_healthy(scale):
    gate = layers.LayerNormalization(gamma_initializer=keras.initializers.Constant(scale))
    assert gradcb.diagnose(stack(Residual(layers.Dense(8, "relu"), gate)), X, Y).healthy


@pytest.mark.parametrize(
    ("gain", "expected"),
    [(0.3, [("short_memory", "note", "rnn")]), (1, []), (8, [("exploding", "problem", "rnn")])],
)
def test_gradient_through_time(gain, expected):
    rnn = layers.SimpleRNN(
        32, recurrent_initializer=keras.initializers.Orthogonal(gain), name="rnn"
    )
    sequences = RNG.normal(scale=0.1, size=(32, 40, 2)).astype("float32")
    assert verdict(gradcb.diagnose(stack(rnn, shape=(40, 2)), sequences, Y)) == expected


def test_padding_is_not_short_memory():
    body = [layers.Embedding(50, 4, mask_zero=True), layers.Bidirectional(layers.GRU(4))]
    tokens = np.pad(RNG.integers(1, 9, (32, 3)), [(0, 0), (9, 0)])
    diagnosis = gradcb.diagnose(stack(*body, shape=(12,)), tokens, Y)
    assert not diagnosis.findings
    assert sum(record.memory is not None for record in diagnosis.layers) == 2


@on_one_backend
def test_a_head_that_starts_near_zero_is_a_note():
    head = layers.Dense(1, kernel_initializer=keras.initializers.RandomUniform(-1e-6, 1e-6))
    assert only(stack(*dense(2, "gelu"), head=head)).severity == "note"
