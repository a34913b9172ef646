import keras
import numpy as np
import pytest
import scipy.sparse
from helpers import (
    BACKEND,
    BATCH,
    OLDEST_KERAS,
    Recorder,
    Weights,
    assert_reports,
    batch_of,
    data,
    dense_model,
    fit,
    global_norm,
    only_on,
    poisoned,
    record,
    sgd_gradients,
    without_batch,
)
from keras import layers

import keras_gradcb as gradcb

if BACKEND == "tensorflow":
    import tensorflow as tf

pytestmark = pytest.mark.filterwarnings("ignore:Step .* is skipped")


def check(build, x, y, names=None, **arguments):
    """Against the SGD twin: without the NaN check, and with it and a NaN in one more batch."""

    def compiled():
        keras.utils.set_random_seed(0)
        model = build()
        model.compile(keras.optimizers.SGD(0.1), "mse")
        return model

    expected = sgd_gradients(compiled(), x, y, **arguments)
    reports = record(compiled(), x, y, **arguments).reports
    assert_reports(reports, expected)
    assert names is None or list(reports[0].norms) == names
    x = keras.tree.map_structure(lambda a: np.concatenate([a[:BATCH], a]), x)
    y = keras.tree.map_structure(lambda a: np.concatenate([a[:BATCH] * np.nan, a]), y)
    assert_reports(
        record(compiled(), x, y, gradcb.GradientNaNCheck("skip"), **arguments).reports[1:], expected
    )


def test_nested_shared_and_twin_names():
    def build():
        blocks = [
            keras.Sequential(
                [keras.Input((3,)), layers.Dense(3, use_bias=False, name="d")], name="block"
            )
            for _ in range(2)
        ]
        blocks[1].name = "other"
        inputs = keras.Input((3,))
        return keras.Model(inputs, blocks[1](blocks[0](blocks[0](inputs))))

    x, _ = data(2)
    check(build, x, x, names=["block/d/kernel", "block/d/kernel_1"])


def test_tied_weights():
    class Tied(layers.Layer):
        def __init__(self, dense):
            super().__init__()
            self.dense = dense

        def call(self, x):
            return x @ keras.ops.transpose(self.dense.kernel)

    def build():
        inputs, dense = keras.Input((3,)), layers.Dense(2, name="d")
        return keras.Model(inputs, Tied(dense)(dense(inputs)))

    x, _ = data(2)
    check(build, x, x, names=["d/kernel", "d/bias"])


def test_several_inputs_and_outputs_as_dicts():
    def build():
        inputs = {name: keras.Input((3,), name=name) for name in "pq"}
        joined = layers.Concatenate()(list(inputs.values()))
        return keras.Model(inputs, [layers.Dense(1)(joined), layers.Dense(1)(joined)])

    x, y = data(2)
    check(build, {"p": x, "q": x**2}, [y, -y])


def test_lora():
    def build():
        model = dense_model()
        model.get_layer("a").enable_lora(2)
        return model

    check(build, *data(2))


def test_stateful_rnn():
    def build():
        return keras.Sequential(
            [keras.Input(batch_shape=(BATCH, 3, 1)), layers.SimpleRNN(1, stateful=True)]
        )

    x, y = data(2)
    check(build, x[..., None], y)


def test_keras_applications():
    def build():
        model = keras.applications.MobileNet(
            (32, 32, 3), alpha=0.25, weights=None, include_top=False
        )
        return keras.Model(model.input, model.get_layer("conv_pw_2_relu").output)

    x = np.random.default_rng(0).normal(size=(BATCH, 32, 32, 3)).astype("float32")
    check(build, x, np.ones((BATCH, 8, 8, 32), "float32"))


@pytest.mark.filterwarnings("ignore:Gradients do not exist")
def test_a_variable_without_a_gradient(capsys):
    class Unused(layers.Layer):
        def build(self, shape):
            self.add_weight((2,), name="idle")

        def call(self, x):
            return x

    history = gradcb.GradientHistory()
    model = dense_model(middle=[Unused(name="u")])
    report = record(
        model, *data(1), history, gradcb.GradientPrinter(), gradcb.GradientNaNCheck()
    ).reports[0]
    assert report.global_norm == pytest.approx(
        global_norm(sgd_gradients(dense_model(), *data(1))[0]), rel=1e-4
    )
    if BACKEND == "jax":  # It gives zeros where the others give `None`.
        assert (report.missing, report.norms["u/idle"]) == ((), 0)
    else:
        assert report.missing == ("u/idle",) and "u/idle" not in report.norms
        assert np.isnan(history.norms["u/idle"]).all()
        assert "missing" in capsys.readouterr().out


def test_unfreezing_between_fits():
    model, recorder = dense_model(), Recorder()
    for trainable, names in (False, 2), (True, 4):
        model.get_layer("a").trainable = trainable
        model.compile(keras.optimizers.SGD(0.1), "mse")
        weights = Weights()
        fit(model, *data(1), recorder, weights)
        assert_reports(recorder.reports, weights.changes(0.1))
        assert (
            list(recorder.reports[0].norms) == ["a/kernel", "a/bias", "b/kernel", "b/bias"][-names:]
        )


class Batches(keras.utils.PyDataset):
    def __init__(self, x, y):
        super().__init__()
        self.arrays = x, y

    def __len__(self):
        return len(self.arrays[0]) // BATCH

    def __getitem__(self, index):
        return tuple(batch_of(index, *self.arrays))


def unknown_length(x, y):
    return tf.data.Dataset.from_tensor_slices((x, y)).batch(BATCH).filter(lambda *_: True)


def torch_loader(x, y):
    import torch

    return torch.utils.data.DataLoader(list(zip(x, y, strict=True)), BATCH)


def generator(x, y):
    return (tuple(batch_of(i, x, y)) for i in range(len(x) // BATCH))


SOURCES = [
    Batches,
    generator,
    *{"tensorflow": [unknown_length], "torch": [torch_loader]}.get(BACKEND, []),
]


@pytest.mark.filterwarnings("ignore:Your input ran out")
@pytest.mark.parametrize("group", [1, 3])
@pytest.mark.parametrize("source", SOURCES)
def test_data_sources_give_the_figures_of_arrays(source, group):
    x, y = data(7)
    model, recorder = dense_model(steps_per_execution=group), Recorder()
    # Keras loses some of a generator's batches if it has to build from them.
    model.evaluate(x, y, verbose=0)
    model.optimizer.build(model.trainable_weights)
    fit(model, source(poisoned(x, 4), y), None, recorder, gradcb.GradientNaNCheck("skip"))
    assert not recorder.reports.pop(4).applied
    assert_reports(recorder.reports, sgd_gradients(dense_model(), *without_batch(4, x, y)))


@pytest.mark.parametrize(
    "arguments",
    [
        {"sample_weight": np.arange(16.0)},
        {"class_weight": {0: 0.5, 1: 3.0}},
        {"initial_epoch": 2, "epochs": 4, "steps_per_epoch": 2},
    ],
    ids=lambda arguments: next(iter(arguments)),
)
def test_fit_arguments(arguments):
    x, y = data()
    y = (y > 1).astype("float32")
    recorder = record(dense_model(), x, y, gradcb.GradientNaNCheck(), **arguments)
    assert_reports(recorder.reports, sgd_gradients(dense_model(), x, y, **arguments))
    assert recorder.reports[0].epoch == arguments.get("initial_epoch", 0)


@only_on("tensorflow", "jax", lacks="sparse inputs")
def test_sparse_inputs():
    x, y = data()
    recorder = record(dense_model(), scipy.sparse.csr_matrix(x), y, gradcb.GradientNaNCheck())
    assert_reports(recorder.reports, sgd_gradients(dense_model(), x, y))


@only_on("tensorflow", lacks="ragged tensors")
@pytest.mark.parametrize("group", [1, 3])
def test_ragged_and_absent_inputs(group):
    class Ragged(keras.Model):
        def __init__(self):
            super().__init__()
            self.inner = dense_model()

        def call(self, inputs):
            return self.inner(inputs["rows"].to_tensor(shape=[None, 3]))

    x, y = data()
    model, recorder = Ragged(), Recorder()
    model.compile(keras.optimizers.SGD(0.1), "mse", steps_per_execution=group)
    fit(
        model,
        {"rows": tf.RaggedTensor.from_tensor(x), **({} if OLDEST_KERAS else {"absent": None})},
        y,
        recorder,
        gradcb.GradientNaNCheck(),
    )
    assert_reports(recorder.reports, sgd_gradients(dense_model(), x, y))
