"""TensorFlow's tensors."""

from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_gradcb._backend.tensorflow import state
from keras_gradcb._keras import Handlers, imported, native, private
from keras_gradcb._step import Flag, Holder, Ops, Tensor

_Function = type(tf.function(lambda: None))


class _VariableHolder(Holder):
    """A variable carries the value out of a `cond` or a loop."""

    def __init__(self, graph: Any, like: Tensor) -> None:
        # `tf.Variable` would be refused in any trace but a function's first.
        with tf.init_scope():
            zeros = tf.zeros(like.shape, like.dtype)
            self._variable = imported("ResourceVariable")(zeros, trainable=False)
        # A graph holds its variables only weakly.
        graph.add_to_collection("gradcb_holders", self._variable)

    def read(self) -> Tensor:
        return self._variable.read_value()

    def write(self, value: Tensor) -> None:
        self._variable.assign(value)

    def read_and_reset(self) -> Tensor:
        value = self.read()
        self.write(tf.zeros_like(value))
        return value


class TensorFlowOps(Ops):
    native_state = staticmethod(state.native_state)
    preserving_generators = staticmethod(state.separate_random_stream)

    def scope(self) -> Any:
        return None if tf.executing_eagerly() else tf.compat.v1.get_default_graph()

    def nested_holder(self, outer_scope: Any, like: Tensor) -> Holder:
        return _VariableHolder(outer_scope, like)

    def can_hold_nested_losses(self) -> bool:
        return tf.distribute.get_strategy().num_replicas_in_sync == 1

    def custom_step_handlers(self, note_objective: Callable[[Tensor], None]) -> Handlers:
        def gradient(original: Callable, tape: Any, target: Any, *args: Any, **kwargs: Any) -> Any:
            note_objective(target)
            return original(tape, target, *args, **kwargs)

        def call(original: Callable, function: Any, *args: Any, **kwargs: Any) -> Any:
            # An old trace of the user's `tf.function` would bypass the step, and a new one would
            # keep it after the fit. So a copy is traced instead.
            if type(function) is not _Function:
                return original(function, *args, **kwargs)
            if tf.executing_eagerly():
                return function.python_function(*args, **kwargs)
            return original(private(function, "_clone")(function.python_function), *args, **kwargs)

        return {(tf.GradientTape, "gradient"): gradient, (_Function, "__call__"): call}

    def cond_blocks(self) -> bool:
        return any(device.device_type != "CPU" for device in tf.config.list_logical_devices())

    def cond(self, condition: Flag, then: Callable[[], Any], otherwise: Callable[[], Any]) -> Any:
        return keras.ops.cond(condition, then, otherwise)

    def as_gradient(self, value: Any) -> Tensor:
        if isinstance(value, tf.IndexedSlices):
            return _with_values(value, self.as_gradient(value.values))
        if isinstance(value, tf.RaggedTensor):
            value = value.flat_values
        value = tf.convert_to_tensor(value)
        is_wide = value.dtype == tf.float64 or value.dtype.is_complex
        return value if is_wide else tf.cast(value, tf.float32)

    def times(self, gradient: Tensor, factor: Any) -> Tensor:
        if isinstance(gradient, tf.IndexedSlices):
            return _with_values(gradient, self.times(gradient.values, factor))
        gradient = tf.convert_to_tensor(gradient)
        factor = factor if tf.is_tensor(factor) else np.asarray(factor)
        return gradient * tf.cast(factor, gradient.dtype)

    def dense(self, gradient: Tensor) -> Tensor:
        if not isinstance(gradient, tf.IndexedSlices):
            return gradient
        rows = gradient.dense_shape[0]
        return tf.math.unsorted_segment_sum(gradient.values, gradient.indices, rows)

    def sums_of_squares(self, gradients: Sequence[Tensor]) -> list[Tensor]:
        # `l2_loss` is the one kernel that squares and sums in a single pass.
        return [2 * tf.nn.l2_loss(_real_parts(_distinct_rows(gradient))) for gradient in gradients]

    def finite_markers(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        values = (_real_parts(self.as_gradient(tensor)) for tensor in tensors)
        # Not `x * 0`, which graph optimizers fold to 0.
        return [
            v if v.shape.rank == 0 else tf.where(tf.reduce_all(tf.math.is_finite(v)), 0.0, np.nan)
            for v in values
        ]

    def join(self, parts: Sequence[Any]) -> Tensor:
        wide = any(tf.is_tensor(part) and part.dtype == tf.float64 for part in parts)
        dtype = tf.float64 if wide else tf.float32
        tensors = [
            tf.cast(p, dtype) if tf.is_tensor(p) else tf.constant(float(p), dtype) for p in parts
        ]
        if all(tensor.shape.rank == 0 for tensor in tensors):
            return tf.stack(tensors) if tensors else tf.zeros([0], dtype)
        return tf.concat([t if t.shape.rank == 1 else tf.reshape(t, [1]) for t in tensors], 0)

    def count_rows(self, tensor: Tensor) -> Any:
        return tf.cast(tf.shape(tensor)[0], tf.int32)

    def compile(self, function: Callable, reads: Sequence = (), consumes: int = 0) -> Callable:
        return tf.function(function, autograph=False, reduce_retracing=True)

    def is_tracing(self) -> bool:
        return not tf.executing_eagerly()

    def copy(self, variable: keras.Variable) -> Tensor:
        # TensorFlow copies on write, so this costs nothing until the variable changes.
        return tf.convert_to_tensor(native(variable))

    def to_numpy(self, tensor: Tensor) -> np.ndarray:
        if isinstance(tensor, tf.SparseTensor):
            tensor = tf.sparse.to_dense(tf.sparse.reorder(tensor))
        elif isinstance(tensor, tf.RaggedTensor):
            tensor = tensor.to_tensor()
        elif isinstance(tensor, np.ndarray):
            return tensor
        if not isinstance(tensor, tf.Tensor):
            tensor = tf.convert_to_tensor(self.dense(tensor))
        return np.asarray(tensor)  # `numpy()` would copy.

    def on_host(self, tensor: Tensor) -> bool:
        return "CPU" in tensor.device

    def bincount(self, positions: Tensor, bins: int) -> Tensor:
        # On a GPU `bincount` refuses to be deterministic, and int32 goes through host memory.
        return tf.cast(tf.histogram_fixed_width(positions, [-0.5, bins - 0.5], bins), tf.int64)

    def check_numerics(self, norms: Sequence[float], message: str) -> Exception | None:
        # Eagerly, because XLA drops this op from a compiled step.
        try:
            tf.debugging.check_numerics(tf.constant(list(norms), tf.float64), message)
        except tf.errors.InvalidArgumentError as error:
            return error.with_traceback(None)
        return None


def _with_values(slices: Any, values: Tensor) -> Tensor:
    return tf.IndexedSlices(values, slices.indices, slices.dense_shape)


def _real_parts(tensor: Tensor) -> Tensor:
    """A complex tensor as its real and imaginary parts. Any other is returned as it is."""
    if not tensor.dtype.is_complex:
        return tensor
    return tf.stack([tf.math.real(tensor), tf.math.imag(tensor)])


def _distinct_rows(gradient: Tensor) -> Tensor:
    """Sums repeated rows into the first of them. Unlike `tf.unique`, this has static shapes."""
    if not isinstance(gradient, tf.IndexedSlices):
        return gradient
    count = tf.shape(gradient.indices)[0]
    first = tf.math.unsorted_segment_min(tf.range(count), gradient.indices, gradient.dense_shape[0])
    return tf.math.unsorted_segment_sum(gradient.values, tf.gather(first, gradient.indices), count)


OPS = TensorFlowOps()
