import pickle

import keras
import numpy as np
import pytest
from custom_steps import Custom, apply, gradients_of
from helpers import on_one_backend
from keras import layers, ops
from sklearn import datasets

import keras_gradcb as gradcb

RNG = np.random.default_rng(0)
X = RNG.normal(size=(32, 8)).astype("float32")
Y = RNG.normal(size=(32, 1)).astype("float32")
NEGATIVE = keras.initializers.Constant(-20)


def stack(*body, optimizer="adam", loss="mse", shape=(8,), head=None):
    head = head or layers.Dense(1, name="head")
    model = keras.Sequential([keras.Input(shape), *body, head])
    model.compile(optimizer, loss)
    return model


def dense(count, activation, **options):
    return [layers.Dense(16, activation, name=f"d{i}", **options) for i in range(count)]


def verdict(diagnosis):
    return [(f.kind, f.severity, f.layer) for f in diagnosis.findings]


def only(model, x=X, y=Y):
    (finding,) = gradcb.diagnose(model, x, y).findings
    return finding


class Residual(layers.Layer):
    """A skip connection in a layer's own code, where no graph shows it."""

    def __init__(self, *branch, **kwargs):
        super().__init__(**kwargs)
        self.branch = list(branch)

    def call(self, x):
        y = x
        for layer in self.branch:
            y = layer(y)
        return x + y


def real_data(name, standardized=False):
    x, y = getattr(datasets, f"load_{name}")(
        return_X_y=True, **({"scaled": False} if name == "diabetes" else {})
    )
    x = (x - x.mean(0)) / x.std(0) if standardized else x / 16 if name == "digits" else x
    order = np.random.default_rng(0).permutation(len(x))
    return x[order].astype("float32"), y[order, None].astype("float32")


def hidden(count, activation="relu", width=64, **options):
    return [layers.Dense(width, activation, **options) for _ in range(count)]


def classifier(body, inputs, classes, optimizer="adam", **head):
    loss, head = "sparse_categorical_crossentropy", layers.Dense(classes, "softmax", **head)
    return stack(*body, optimizer=optimizer, loss=loss, shape=(inputs,), head=head)


def problems(diagnosis):
    return [finding.kind for finding in diagnosis.findings if finding.severity == "problem"]


def test_models_that_look_ill_and_train_on_real_data():
    def fast():
        return keras.optimizers.Adam(0.01)

    large_targets = stack(*hidden(2), optimizer=fast(), shape=(10,))
    assert problems(gradcb.diagnose(large_targets, *real_data("diabetes", True))) == []
    frozen_base = classifier(hidden(2, trainable=False), 64, 10, fast())
    assert problems(gradcb.diagnose(frozen_base, *real_data("digits"))) == []
    zero_head = classifier(hidden(2), 64, 10, kernel_initializer="zeros")
    assert problems(gradcb.diagnose(zero_head, *real_data("digits"))) == []


@pytest.mark.parametrize(("name", "kind"), [("diabetes", "exploding"), ("wine", "saturated")])
def test_unscaled_real_inputs(name, kind):
    if name == "diabetes":
        model = stack(*hidden(1), optimizer=keras.optimizers.SGD(0.01), shape=(10,))
    else:
        model = classifier(hidden(2, "tanh", 16), 13, 3, "sgd")
    diagnosis = gradcb.diagnose(model, *real_data(name))
    assert problems(diagnosis) == ["unscaled", kind]
    assert "inputs are unscaled" in diagnosis.findings[1].advice


def test_a_missing_value_in_real_data():
    x, y = real_data("breast_cancer", True)
    x[5, 3] = np.nan
    head = layers.Dense(1, "sigmoid")
    model = stack(*hidden(1, "tanh"), loss="binary_crossentropy", shape=(30,), head=head)
    assert problems(gradcb.diagnose(model, x, y)) == ["nonfinite"]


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


def test_measurements_equal_numpy():
    model = stack(layers.Dense(16, "relu", name="a"))
    kernel, _, head_kernel, _ = model.get_weights()
    bias = np.float32([-50] * 4 + [0] * 12)
    model.weights[1].assign(bias)
    hidden = np.maximum(X @ kernel + bias, 0)
    error = hidden @ head_kernel - Y
    diagnosis = gradcb.diagnose(model, X, Y)
    first, head = diagnosis.layers
    assert diagnosis.healthy and diagnosis.loss == pytest.approx(np.mean(error**2), rel=1e-4)
    assert (first.name, first.activation, first.dead, head.inputs) == ("a", "relu", 0.25, ("a",))
    assert first.output_rms == pytest.approx(np.sqrt(np.mean(hidden**2)), rel=1e-4)
    expected = np.linalg.norm(2 * error / len(X) @ head_kernel.T)
    assert first.gradient_norm == pytest.approx(expected, rel=1e-4)
    assert pickle.loads(pickle.dumps(diagnosis)) == diagnosis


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


def test_dead_layer_in_a_nested_model_gives_one_finding():
    first, _, third = dense(3, "relu")
    body = [first, layers.Dense(16, "relu", bias_initializer=NEGATIVE, name="off"), third]
    finding = only(stack(keras.Sequential([keras.Input([8]), *body], name="encoder")))
    assert (finding.kind, finding.severity, finding.layer) == ("dead", "problem", "encoder/off")
    assert "-20" in finding.advice


@pytest.mark.parametrize(("function", "kind"), [(ops.relu, "dead"), (ops.tanh, "saturated")])
def test_activation_in_a_layers_own_code(function, kind):
    class Block(layers.Layer):
        def __init__(self):
            super().__init__(name="block")
            self.inner = layers.Dense(4, bias_initializer=NEGATIVE, name="inner")

        def call(self, x):
            return function(self.inner(x))

    finding = only(stack(Block()))
    assert (finding.kind, finding.severity, finding.layer) == (kind, "problem", "block/inner")


def test_dead_residual_branch_is_only_a_warning():
    branch = [layers.Dense(8), layers.Dense(8, "relu", bias_initializer=NEGATIVE, name="off")]
    model = stack(layers.Dense(8), Residual(*branch, layers.Dense(8), name="block"))
    assert verdict(gradcb.diagnose(model, X, Y)) == [("dead", "warning", "block/off")]


def test_faults_on_separate_branches_each_get_a_finding():
    inputs = keras.Input([8])
    left = layers.Dense(4, "relu", bias_initializer=NEGATIVE, name="left")(inputs)
    right = layers.Dense(4, "tanh", bias_initializer=NEGATIVE, name="right")(inputs)
    model = keras.Model(inputs, layers.Dense(1)(layers.Concatenate()([left, right])))
    model.compile("adam", "mse")
    diagnosis = gradcb.diagnose(model, X, Y)
    assert {(f.kind, f.layer) for f in diagnosis.findings} == {
        ("dead", "left"),
        ("saturated", "right"),
    }
    assert not diagnosis.healthy


@pytest.mark.parametrize("scale", [0.0, 1e-6], ids=["zero", "layer scale"])
def test_residual_branch_that_starts_closed_is_healthy(scale):
    gate = layers.LayerNormalization(gamma_initializer=keras.initializers.Constant(scale))
    assert gradcb.diagnose(stack(Residual(layers.Dense(8, "relu"), gate)), X, Y).healthy


@pytest.mark.parametrize(("sign", "healthy"), [(1, True), (-1, False)], ids=["right", "wrong"])
def test_saturated_output_is_a_problem_only_when_wrong(sign, healthy):
    model = stack(head=layers.Dense(1, "sigmoid", name="head"))
    model.weights[0].assign(np.eye(8, 1) * 50 * sign)
    x = np.sign(X)
    diagnosis = gradcb.diagnose(model, x, np.float32(x[:, :1] > 0))
    assert verdict(diagnosis) == ([] if healthy else [("saturated", "problem", "head")])


@pytest.mark.parametrize("function", [ops.stop_gradient, ops.round])
def test_cut_is_named(function):
    cut = layers.Lambda(function, output_shape=(16,), name="cut")
    finding = only(stack(*dense(2, "tanh"), cut))
    assert (finding.kind, finding.severity, finding.layer) == ("disconnected", "problem", "cut")
    assert "'d1' and 1 layer before it" in finding.message


def test_loss_without_any_gradient():
    model = stack(*dense(1, "tanh"), loss=lambda y, p: ops.cast(p > y, "float32"))
    assert verdict(gradcb.diagnose(model, X, Y)) == [("disconnected", "problem", "head")]


def test_layer_that_is_never_called():
    class Forgetful(keras.Model):
        def __init__(self):
            super().__init__()
            self.used, self.spare = layers.Dense(1), layers.Dense(1, name="spare")
            self.spare.build((None, 8))

        def call(self, x):
            return self.used(x)

    model = Forgetful()
    model.compile("adam", "mse")
    assert verdict(gradcb.diagnose(model, X, Y)) == [("disconnected", "problem", "spare")]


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


def test_loss_scale_that_overflows_is_lowered_and_taken_out():
    model = stack(*(layers.Dense(16, "tanh", dtype="mixed_float16") for _ in range(2)))
    plain = gradcb.diagnose(model, X, Y)
    scaler = keras.optimizers.LossScaleOptimizer(keras.optimizers.Adam(), initial_scale=2.0**24)
    model.compile(scaler, "mse")
    scaled = gradcb.diagnose(model, X, Y)
    assert not scaled.findings
    for ours, theirs in zip(scaled.layers, plain.layers, strict=True):
        assert ours.gradient_norm == pytest.approx(theirs.gradient_norm, rel=0.01)


def test_a_batch_needs_rows():
    with pytest.raises(ValueError, match="Received: batch_size=0"):
        gradcb.diagnose(stack(), X, Y, batch_size=0)


@on_one_backend
def test_a_head_that_starts_near_zero_is_a_note():
    head = layers.Dense(1, kernel_initializer=keras.initializers.RandomUniform(-1e-6, 1e-6))
    assert only(stack(*dense(2, "gelu"), head=head)).severity == "note"


class Sides(Custom):
    """Trains `net`, after whatever `before` does."""

    def __init__(self, net, before):
        super().__init__()
        self.net, self.before, self.built = net, before, True
        self.compile("sgd")

    def step(self, x, y):
        self.before(x)
        weights = self.net.trainable_weights
        loss, gradients = gradients_of(lambda: ops.mean((self.net(x) - y) ** 2), weights)
        apply(self.optimizer, gradients, weights)
        return {"loss": loss}


@on_one_backend
def test_a_layer_that_is_alive_in_another_call_is_not_dead():
    net = stack(layers.Dense(4, "relu", kernel_initializer="ones"))
    assert not gradcb.diagnose(Sides(net, lambda x: net(-x)), abs(X) / 8, Y).findings


@on_one_backend
def test_an_averaged_copy_is_not_a_forgotten_layer():
    model = Sides(stack(), lambda x: None)
    model.average = keras.models.clone_model(model.net)
    assert not gradcb.diagnose(model, X, Y).findings


@on_one_backend
def test_a_second_pass_is_not_fed_by_the_first():
    net = stack()
    first, second = gradcb.diagnose(Sides(net, lambda x: net(2 * x)), X, Y).layers
    assert first.inputs == second.inputs == ()
