"""What would stall or fail on a GPU, found by counting. Without one, the CPU stands in."""

import keras
import numpy as np
import pytest
from helpers import (
    BACKEND,
    FUSES_STEPS,
    assert_same,
    data,
    dense_model,
    fit,
    in_each_mode,
    only_on,
    poisoned,
    read_log,
    record,
    scripted,
    state,
    stateful_model,
    values,
    without_batch,
)

import keras_gradcb as gradcb
from keras_gradcb._backend import backend

if BACKEND == "tensorflow":
    import tensorflow as tf

pytestmark = pytest.mark.filterwarnings("ignore:Step .* is skipped")
traced = only_on("tensorflow", "jax", lacks="traced step")


@pytest.fixture(autouse=True)
def accelerator(monkeypatch):
    monkeypatch.setattr(type(backend()), "on_host", lambda *_: False)
    if BACKEND != "torch":
        monkeypatch.setattr(type(backend()), "cond_blocks", lambda _: True)


def spy(monkeypatch, method):
    """The first arguments with which the backend's method is called from here on."""
    seen, original = [], getattr(type(backend()), method)

    def call(self, first, *args):
        seen.append(first)
        return original(self, first, *args)

    monkeypatch.setattr(type(backend()), method, call)
    return seen


def typical_callbacks(log_dir, **logging):
    board = gradcb.GradientTensorBoard(log_dir, **logging)
    return board, gradcb.GradientNaNCheck("skip"), gradcb.GradientNormStopping(1e-9)


def graph_nodes(model):
    """All ops of the instrumented TensorFlow step, also those inside its functions."""
    (runner,) = model.train_function._gradcb_steps.values()
    (trace,) = runner._traced.function._list_all_concrete_functions()
    graph = trace.graph.as_graph_def()
    return [*graph.node, *(node for f in graph.library.function for node in f.node_def)]


@pytest.mark.parametrize("group", [1, 4])
def test_a_step_is_one_small_read_and_its_histograms_one_more(group, monkeypatch, tmp_path):
    class Reads(gradcb.GradientCallback):
        def on_train_batch_begin(self, batch, logs=None):
            read.clear()

        def on_train_batch_end(self, batch, logs=None):
            calls.append([int(np.prod(t.shape)) for t in read if not isinstance(t, np.ndarray)])

    model, calls = dense_model(middle=[keras.layers.Dense(20_000)], steps_per_execution=group), []
    fit(model, *data(1), *typical_callbacks(tmp_path / "warm"))
    read = spy(monkeypatch, "to_numpy")
    fit(model, *data(12), *typical_callbacks(tmp_path, histogram_steps=9), Reads())
    histograms = calls.pop(7 // group)
    assert read_log(tmp_path)["weight_histogram/dense/kernel"][9][:, 2].sum() == 80_000
    assert [size > 20 * group for size in histograms].count(True) == 1 and histograms[-1] < 1200
    assert len(histograms) == (3 if FUSES_STEPS and group > 1 else group + 1)
    for ordinary in calls[1:]:
        assert len(ordinary) == (1 if FUSES_STEPS else group) and sum(ordinary) <= 20 * group


def test_the_log_is_the_hosts(tmp_path, monkeypatch):
    fit(dense_model(), *data(), *typical_callbacks(tmp_path / "device", histogram_steps=1))
    monkeypatch.setattr(type(backend()), "on_host", lambda *_: True)
    fit(dense_model(), *data(), *typical_callbacks(tmp_path / "host", histogram_steps=1))
    device, host = read_log(tmp_path / "device"), read_log(tmp_path / "host")
    assert {tag: list(steps) for tag, steps in device.items()} == {t: list(host[t]) for t in host}
    for tag in (tag for tag in host if tag.endswith(("kernel", "bias"))):
        assert_same(list(device[tag].values()), list(host[tag].values()), 1e-6)


def test_only_the_chosen_weights_are_copied(tmp_path, monkeypatch):
    model, copied = dense_model(), spy(monkeypatch, "copy")
    fit(model, *data(), gradcb.GradientTensorBoard(tmp_path, variables="a/kernel"))
    assert [variable.path for variable in copied] == ["a/kernel"]
    assert [tag for tag in read_log(tmp_path) if "ratio" in tag] == ["update_ratio/a/kernel"]


@only_on("jax", lacks="count of compilations")
def test_histograms_compile_two_programs_for_a_shape(tmp_path, caplog):
    import jax

    model = dense_model(middle=[keras.layers.Dense(13) for _ in range(3)])
    fit(model, *data(1), gradcb.GradientTensorBoard(tmp_path, variables="b/bias"))
    with jax.log_compiles():
        fit(model, *data(), gradcb.GradientTensorBoard(tmp_path, variables="dense_./"))
    programs = [line for line in caplog.messages if line.startswith("Compiling")]
    # For four variables of two shapes. One more joins their results, unless it is known already.
    assert len(programs) in (4, 5)


@traced
def test_only_the_cond_that_skips_is_left(tmp_path):
    model = stateful_model()
    fit(model, *data(), *typical_callbacks(tmp_path))
    if BACKEND == "tensorflow":
        kinds = [node.op for node in graph_nodes(model)]
        assert sum(kind.endswith(("If", "While")) for kind in kinds) == 1
        assert "OptionalFromValue" not in kinds
    else:
        from keras_gradcb._backend.jax.step import read_state

        (runner,) = model.train_function._gradcb_steps.values()
        program = runner.compiled.lower(read_state(model), data(1)).compile().as_text()
        assert (program.count(" conditional("), program.count(" while(")) == (1, 0)


@traced
@in_each_mode
def test_norms_hold_from_tiny_to_huge_without_a_cond(mode):
    random = np.random.default_rng(0)
    gradients = [random.normal(size=50) * 10.0**power for power in range(-30, 31, 3)]
    gradients += [np.zeros(50), np.full(50, np.inf)]
    model, x, y = scripted(gradients, keras.optimizers.SGD(0.0), **mode)
    norms = record(model, x, y, batch_size=1).column("global_norm")
    np.testing.assert_allclose(norms, np.linalg.norm(gradients, axis=1), rtol=1e-5)


@traced
@in_each_mode
def test_a_bad_batch_is_taken_back_without_a_cond(mode):
    (x, y), model, twin = data(), stateful_model(**mode), stateful_model(**mode)
    fit(model, poisoned(x, 1), y, gradcb.GradientNaNCheck("skip"))
    fit(twin, *without_batch(1, x, y))
    assert_same(state(model), state(twin), 1e-3)


@only_on("tensorflow", lacks="int32 variables that stay on the CPU")
def test_xla_is_given_only_the_integers_that_the_step_writes():
    class Counts(keras.layers.Layer):
        def build(self, shape):
            self.calls = self.add_weight((), "zeros", "int64", trainable=False)
            self.unused = self.add_weight((), "zeros", "int32", trainable=False)

        def call(self, x):
            self.calls.assign_add(1)
            return x

    (x, y), model = data(), dense_model(middle=[layer := Counts()], jit_compile=True)
    fit(model, poisoned(x, 1), y, gradcb.GradientNaNCheck("skip"))
    assert values([layer.calls]) == [3]
    reads = [node for node in graph_nodes(model) if node.op == "ReadVariableOp"]
    assert {node.attr["dtype"].type for node in reads} == {tf.float32, tf.int64}


@only_on("tensorflow", lacks="ops that refuse to be deterministic")
def test_histograms_use_no_op_that_a_gpu_refuses_or_leaves_to_the_host():
    from keras_gradcb._stats.summaries import _describe_gradient

    graph = tf.function(_describe_gradient).get_concrete_function(tf.zeros((3, 4))).graph
    assert not any("Bincount" in op.type for op in graph.get_operations())
    integers = [t for op in graph.get_operations() for t in op.outputs if t.dtype == tf.int32]
    assert all(tensor.shape != (3, 4) and tensor.shape != (12,) for tensor in integers)


@only_on("torch", lacks="support for Apple's GPUs")
def test_no_op_is_used_that_an_apple_gpu_refuses(tmp_path):
    import torch
    from torch.utils._python_dispatch import TorchDispatchMode

    class Watches(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            if isinstance(result, torch.Tensor):
                seen.add((func.overloadpacket.__name__, result.dtype))
            return result

    model, (x, y), seen = dense_model(), data(), set()
    with Watches():
        clip = gradcb.GradientAutoClip(warmup=1)
        fit(model, x, y, *typical_callbacks(tmp_path, histogram_steps=1), clip)
        gradcb.survey_gradients(model, x, y, verbose=0)
        gradcb.diagnose(model, x, y, trial_steps=2)
    assert {dtype for name, dtype in seen if name == "index_add_"} == {torch.int32}
    # `lift_fresh` wraps a NumPy array on the host.
    assert {name for name, dtype in seen if dtype == torch.float64} <= {"lift_fresh"}


@only_on("torch", lacks="`torch.nn` modules")
def test_cudnn_is_off_for_a_recurrent_module_in_evaluation_mode():
    import torch

    class Recurrent(torch.nn.GRU):
        def forward(self, x):
            modes.add((self.training, torch.backends.cudnn.enabled))
            return super().forward(x)[0]

    modes, module = set(), keras.layers.TorchModuleWrapper(Recurrent(3, 1, batch_first=True))
    model, x = keras.Sequential([module]), np.ones((2, 4, 3), "float32")
    model.compile("sgd", "mse")
    gradcb.compute_gradients(model, x, x[..., :1])
    for training in True, False:
        modes.clear()
        gradcb.compute_gradients(model, x, x[..., :1], training=training)
        assert (training, training) in modes and torch.backends.cudnn.enabled


@only_on("jax", lacks="choice of platforms")
def test_layers_are_examined_without_a_cpu_device(monkeypatch):
    import jax
    from jax._src import xla_bridge

    def local_devices(process_index=None, backend=None, host_id=None):
        if backend == "cpu":
            raise RuntimeError("Unknown backend cpu")
        return original(process_index, backend, host_id)

    def look():
        diagnosis, terms = gradcb.diagnose(model, x, y), gradcb.loss_gradients(model, x, y)
        origin = gradcb.locate_nonfinite(model, poisoned(x, 1), y)
        norms = [record.gradient_norm for record in diagnosis.layers]
        return [*norms, *terms.losses.values(), *origin.rows]

    middle = [keras.layers.Lambda(jax.jit(lambda x: jax.nn.softmax(x)), lambda shape: shape)]
    model, (x, y), original = dense_model(middle=middle), data(), xla_bridge.local_devices
    expected = look()
    for owner in jax, xla_bridge:
        monkeypatch.setattr(owner, "local_devices", local_devices)
    assert look() == pytest.approx(expected, rel=1e-4)
