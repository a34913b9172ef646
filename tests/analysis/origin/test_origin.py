import pickle

import keras
import numpy as np
import pytest
from custom_steps import Applies
from keras import layers, ops

import keras_gradcb as gradcb

ROWS = (3, 17)
NAMES_OPS = keras.backend.backend() != "jax"


class Apply(layers.Layer):
    def __init__(self, function, **kwargs):
        super().__init__(**kwargs)
        self.function = function

    def call(self, x):
        return self.function(x)


def identity_dense(name):
    return layers.Dense(4, kernel_initializer="identity", name=name)


def build(function=ops.tanh, nested=False, loss="mse", activation=None):
    """`function` sees the inputs unchanged, so the data decides which rows fail."""
    body = [identity_dense("first"), Apply(function, name="norm")]
    if nested:
        body = [keras.Sequential([keras.Input([4]), *body], name="encoder")]
    head = layers.Dense(3, activation, name="head")
    model = keras.Sequential([keras.Input([4]), *body, head], name="m")
    model.compile("sgd", loss)
    return model


def data(planted=None):
    rng = np.random.default_rng(0)
    x = rng.uniform(1, 2, (20, 4)).astype("float32")
    if planted is not None:
        x[ROWS, 1] = planted
    return x, rng.uniform(1, 2, (20, 3)).astype("float32")


def place(origin):
    return origin.phase, origin.layer, origin.rows


def inside(nested, name):
    return f"encoder/{name}" if nested else name


def unused_branch(x):
    return ops.where(x > 0, x * ops.log(x), 0.0)


both = pytest.mark.parametrize("nested", [False, True], ids=["flat", "nested"])


def test_finite_batch_has_no_origin():
    assert gradcb.locate_nonfinite(build(), *data()) is None


@both
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_inputs(nested, value):
    origin = gradcb.locate_nonfinite(build(nested=nested), *data(value))
    assert place(origin) == ("inputs", None, ROWS)


@both
def test_targets(nested):
    x, y = data()
    y[ROWS, 0] = np.nan
    origin = gradcb.locate_nonfinite(build(nested=nested), x, y)
    assert place(origin) == ("targets", None, ROWS)
    assert str(origin) == "the targets held NaN for rows 3 and 17"


def test_binary_cross_entropy_does_not_raise_on_nan():
    model = build(loss="binary_crossentropy", activation="sigmoid")
    x, y = data(np.nan)
    assert place(gradcb.locate_nonfinite(model, x, y - 1)) == ("inputs", None, ROWS)
    assert place(gradcb.locate_nonfinite(model, data()[0], x[:, :3] - 1)) == ("targets", None, ROWS)


def test_sample_weights():
    weights = np.ones(20, "float32")
    weights[5] = np.nan
    origin = gradcb.locate_nonfinite(build(), *data(), sample_weight=weights)
    assert str(origin) == "the sample weights held NaN for row 5"


@both
def test_weights(nested):
    model = build(nested=nested)
    model.weights[1].assign([0, np.nan, 0, 0])
    origin = gradcb.locate_nonfinite(model, *data())
    assert place(origin) == ("weights", inside(nested, "first"), ())
    assert "'bias'" in str(origin)


@both
@pytest.mark.parametrize(
    ("function", "value", "phase", "op"),
    [
        (ops.log, -1.0, "forward", "Log"),
        (ops.log, 0.0, "forward", "Log"),
        (ops.sqrt, 0.0, "backward", "Sqrt"),
        (unused_branch, -1.0, "backward", "Log"),
    ],
    ids=["log of a negative", "log of zero", "sqrt at zero", "unused branch"],
)
def test_layers(nested, function, value, phase, op):
    origin = gradcb.locate_nonfinite(build(function, nested), *data(value))
    assert place(origin) == (phase, inside(nested, "norm"), ROWS)
    assert origin.op == (op if NAMES_OPS else None)


@both
def test_custom_loss(nested):
    model = build(nested=nested, loss=lambda y, p: ops.mean(ops.log(y) * p, axis=-1))
    x, y = data()
    y[ROWS, 2] = -1
    origin = gradcb.locate_nonfinite(model, x, y)
    assert place(origin) == ("loss", None, ROWS)
    assert origin.op == ("Log" if NAMES_OPS else None)


def test_backward_pass_of_the_loss():
    model = build(loss=lambda y, p: ops.sqrt(ops.sum(ops.square(y * p), axis=-1)))
    x, y = data()
    y[ROWS, :] = 0
    origin = gradcb.locate_nonfinite(model, x, y)
    assert place(origin) == ("backward", None, ROWS)
    assert str(origin).startswith("the backward pass of the loss")


@both
def test_label_out_of_range(nested):
    model = build(nested=nested, loss="sparse_categorical_crossentropy", activation="softmax")
    labels = np.arange(20) % 3
    labels[list(ROWS)] = 3
    origin = gradcb.locate_nonfinite(model, data()[0], labels)
    assert place(origin) == ("targets", None, ROWS)
    assert "label 3, outside the classes 0 to 2" in str(origin)


def test_ignored_class_is_in_range():
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True, ignore_class=-1)
    assert gradcb.locate_nonfinite(build(loss=loss), data()[0], np.arange(20) % 3 - 1) is None


def test_added_loss_names_its_layer():
    class Penalty(layers.Layer):
        def call(self, x):
            self.add_loss(ops.mean(ops.log(x)))
            return x

    model = keras.Sequential([keras.Input([4]), identity_dense("a"), Penalty(name="kl")])
    model.compile("sgd", "mse")
    origin = gradcb.locate_nonfinite(model, data(-1.0)[0], data()[0])
    assert (origin.phase, origin.layer) == ("loss", "kl")


def test_bare_operation_in_a_functional_model():
    inputs = keras.Input([4])
    model = keras.Model(inputs, layers.Dense(3)(ops.sqrt(identity_dense("a")(inputs))))
    model.compile("sgd", "mse")
    origin = gradcb.locate_nonfinite(model, *data(0.0))
    assert (origin.phase, origin.rows) == ("backward", ROWS)
    assert origin.layer.startswith("sqrt")


@pytest.mark.parametrize(("value", "phase"), [(-1.0, "forward"), (0.0, "backward")])
def test_code_between_sublayers_belongs_to_their_container(value, phase):
    class Block(layers.Layer):
        def __init__(self):
            super().__init__(name="block")
            self.a, self.b = identity_dense("a"), layers.Dense(3, name="b")

        def call(self, x):
            return self.b(ops.sqrt(self.a(x)))

    model = keras.Sequential([keras.Input([4]), Block()])
    model.compile("sgd", "mse")
    assert place(gradcb.locate_nonfinite(model, *data(value))) == (phase, "block", ROWS)


class MaskedAttention(layers.Layer):
    def __init__(self, function):
        super().__init__(name="attention")
        self.function = function

    def call(self, x, bias):
        return ops.softmax(self.function(x) + bias) * x


@pytest.mark.parametrize("mask_is_input", [False, True])
@pytest.mark.parametrize(
    ("function", "value", "phase"),
    [(ops.log, -1.0, "forward"), (ops.sqrt, 0.0, "backward"), (ops.tanh, None, None)],
)
def test_minus_infinity_mask_is_not_blamed(mask_is_input, function, value, phase):
    inputs = [keras.Input([4]), keras.Input([4])]
    make_mask = Apply(lambda m: ops.where(m < 0, -np.inf, 0.0), name="mask")
    bias = inputs[1] if mask_is_input else make_mask(inputs[1])
    hidden = MaskedAttention(function)(identity_dense("a")(inputs[0]), bias)
    model = keras.Model(inputs, layers.Dense(3)(hidden))
    model.compile("sgd", "mse")
    x, y = data(value)
    mask = np.tile(np.float32([0, 0, 0, -np.inf if mask_is_input else -1]), (20, 1))
    origin = gradcb.locate_nonfinite(model, [x, mask], y)
    assert (origin and place(origin)) == (phase and (phase, "attention", ROWS))


def test_missing_values_that_the_model_fills_in_are_not_blamed():
    fill = Apply(lambda x: ops.where(ops.isnan(x), 1.0, x))
    body = [fill, identity_dense("a"), Apply(ops.log, name="log"), layers.Dense(3)]
    model = keras.Sequential([keras.Input([4]), *body])
    model.compile("sgd", "mse")
    x, y = data(-1.0)
    x[5, 0] = np.nan
    assert place(gradcb.locate_nonfinite(model, x, y)) == ("forward", "log", ROWS)


def test_infinite_slope_that_a_where_blocks_is_not_blamed():
    body = [identity_dense("a"), Apply(ops.sqrt, name="guilty"), identity_dense("b")]
    body += [Apply(lambda x: ops.where(x < 1.2, x + 1, 0.0)), Apply(ops.sqrt, name="innocent")]
    model = keras.Sequential([keras.Input([4]), *body, layers.Dense(3)])
    model.compile("sgd", "mse")
    origin = gradcb.locate_nonfinite(model, *data(0.0))
    assert place(origin) == ("backward", "guilty", ROWS)


def test_overflow_that_the_loss_scaler_can_handle_is_not_blamed():
    model = keras.Sequential([keras.Input([4]), layers.Dense(3, dtype="mixed_float16")])
    optimizer = keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(), initial_scale=2.0**24)
    model.compile(optimizer, "mse")
    optimizer.build(model.trainable_weights)
    assert gradcb.locate_nonfinite(model, *data()) is None
    assert float(optimizer.dynamic_scale.numpy()) == 2.0**24


def test_origin_reads_as_a_sentence_and_can_be_pickled():
    origin = gradcb.Origin("backward", "encoder/norm", (3, 17), "Sqrt")
    expected = "the backward pass of layer 'encoder/norm' (Sqrt) gave NaN for rows 3 and 17"
    assert str(pickle.loads(pickle.dumps(origin))) == expected
    many = gradcb.Origin("forward", "a", tuple(range(30)))
    assert str(many).endswith("for rows 0, 1, 2, 3, 4 and 25 more")


def test_nan_check_replays_the_failing_batch_with_its_dropout_masks():
    x, y = (np.tile(array, (4, 1)) for array in data())

    # The oracle is a twin dropout layer, with a seed that spares the first step.
    for seed in range(100):
        twin = layers.Dropout(0.02, seed=seed)
        masks = [ops.convert_to_numpy(twin(x[:8], training=True)) == 0 for _ in range(10)]
        step = next((index for index, mask in enumerate(masks) if mask.any()), 0)
        if step > 0:
            break

    body = [identity_dense("a"), layers.Dropout(0.02, seed=seed), Apply(ops.log, name="log")]
    model = keras.Sequential([keras.Input([4]), *body, layers.Dense(3)])
    model.compile(keras.optimizers.SGD(0.0), "mse")
    with pytest.raises(gradcb.NonFiniteGradientError) as error:
        model.fit(x, y, batch_size=8, verbose=0, callbacks=[gradcb.GradientNaNCheck()])
    assert error.value.step == step + 1
    rows = tuple(np.flatnonzero(masks[step].any(axis=1)))
    assert place(error.value.origin) == ("forward", "log", rows)
    assert str(error.value.origin) in str(error.value)


def logging_as(key, tracked=False):
    class Logs(Applies):
        def __init__(self, *args):
            super().__init__(*args)
            self.tracker = keras.metrics.Mean(name="running")

        def error(self, x, y):
            return super().error(x, y) + ops.log(ops.min(y))

        def step(self, x, y):
            loss = super().step(x, y)["loss"]
            if tracked:
                self.tracker.update_state(loss)
            return {key: self.tracker.result() if tracked else loss}

    inputs = keras.Input([4])
    hidden = Apply(ops.sqrt, name="root")(identity_dense("first")(inputs))
    model = Logs(inputs, layers.Dense(3)(hidden))
    model.compile("sgd")
    return model


@pytest.mark.parametrize(("key", "tracked"), [("d_loss", False), ("g_loss", True), ("w", False)])
def test_a_loss_under_another_name(key, tracked):
    model = logging_as(key, tracked)
    assert gradcb.locate_nonfinite(model, *data()) is None
    assert place(gradcb.locate_nonfinite(model, *data(np.nan))) == ("inputs", None, ROWS)
    assert place(gradcb.locate_nonfinite(model, *data(-1))) == ("forward", "root", ROWS)
    if "loss" in key or keras.backend.backend() != "jax":
        x, y = data()
        assert gradcb.locate_nonfinite(model, x, -y).phase == "loss"
        with pytest.raises(gradcb.NonFiniteGradientError, match="the loss is not finite"):
            model.fit(x, -y, verbose=0, callbacks=[gradcb.GradientNaNCheck()])


@pytest.mark.parametrize(
    ("planted", "expected"), [(np.nan, ("inputs", None)), (-1, ("forward", "root"))]
)
@pytest.mark.parametrize("pixels", [np.s_[:], np.s_[0, 0]], ids=["image", "pixel"])
def test_a_nan_that_max_pooling_hides(planted, expected, pixels):
    x = np.random.default_rng(0).uniform(1, 2, (8, 8, 8, 1)).astype("float32")
    x[5][pixels] = planted
    stack = [Apply(ops.sqrt, name="root"), layers.Conv2D(32, 3, activation="relu")]
    stack += [layers.MaxPooling2D(), layers.Conv2D(32, 3), layers.Flatten(), layers.Dense(1)]
    model = keras.Sequential([keras.Input([8, 8, 1]), *stack])
    model.compile("sgd", "mse")
    assert place(gradcb.locate_nonfinite(model, x, np.ones((8, 1)))) == (*expected, (5,))
