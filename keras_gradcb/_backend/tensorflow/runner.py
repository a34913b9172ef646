"""Feeds TensorFlow's train step: one batch at a time, or several under `steps_per_execution`."""

import contextlib
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from keras_gradcb._backend.protocol import Execution, Runner, Settings
from keras_gradcb._backend.tensorflow import first_trace
from keras_gradcb._backend.tensorflow.step import TensorFlowStep
from keras_gradcb._keras import internals, optimizers, private, trainable
from keras_gradcb._step import Batch, Flag, InstrumentedStep, Packed, StepOutputs, Tensor
from keras_gradcb._step.row import STEP_SKIPPED


def without_optionals(batch: Batch) -> Any:
    """Puts back the `None`s that `tf.data` has replaced with an `Optional`."""
    optional = tf.experimental.Optional
    return keras.tree.map_structure(lambda x: None if isinstance(x, optional) else x, batch)


class TracedFunction:
    """A `tf.function` that goes straight to its last trace while the shapes stay the same.

    `tf.function`'s own search for the right trace adds about a tenth to a small model's step.
    """

    def __init__(self, function: Callable[..., Any], jit_compile: bool | None = None) -> None:
        self.function = tf.function(
            function, autograph=False, reduce_retracing=True, jit_compile=jit_compile
        )
        self._last: tuple[Any, Any] = None, None

    def trace(self, *args: Any) -> Any:
        signature = keras.tree.map_structure(_describe, args)
        if signature != self._last[0]:
            self._last = signature, self.function.get_concrete_function(*args)
        return self._last[1]

    def __call__(self, *args: Any) -> Any:
        if tf.config.functions_run_eagerly():
            return self.function(*args)
        function = self.trace(*args)
        # Binding the arguments adds another 5%. In a plain tuple, their order is already known.
        parts = [x for arg in args for x in (arg if type(arg) is tuple else [arg]) if x is not None]
        if all(isinstance(part, tf.Tensor) for part in parts):
            return private(function, "_call_flat")(parts, function.captured_inputs)
        return function(*args)


def _describe(value: Any) -> Any:
    if isinstance(value, tf.Tensor):
        return value.dtype, value.shape
    return None if value is None else tf.type_spec_from_value(value)


class TensorFlowRunner(Runner):
    def __init__(self, step: InstrumentedStep) -> None:
        model, strategy = step.model, step.model.distribute_strategy
        self._distributed = strategy.num_replicas_in_sync > 1
        if self._distributed and not isinstance(strategy, tf.distribute.MirroredStrategy):
            raise RuntimeError(
                f"keras_gradcb cannot measure gradients under {type(strategy).__name__}. Use "
                "MirroredStrategy, or the JAX or PyTorch backend for several machines."
            )
        self.step, self.is_eager, self._body = step, model.run_eagerly, TensorFlowStep(step)
        try:
            # Take Keras' function uncompiled: a second graph around its own is slow to optimize.
            model.run_eagerly = True
            self._function = internals.make_train_function(model, self._body.run)
        finally:
            model.run_eagerly = self.is_eager
        self._traced = TracedFunction(self._run, model.jit_compile)
        self._loop = tf.function(self._run_fused, autograph=False, reduce_retracing=True)
        self._flags = None if self.is_eager else first_trace.flags_of(model)
        self._needs_preparing = not (self.is_eager or step.is_custom)

    def open(self, *args: Any) -> Execution:
        return Execution(args[0], can_fuse=not (self._distributed or self.is_eager))

    def run(self, execution: Any, batch: Batch, settings: Settings, keeps: bool) -> StepOutputs:
        batch = without_optionals(batch)
        if self._needs_preparing:
            self._prepare(batch)
        packed = (self._run if self.is_eager else self._traced)(batch, _as_tensor(settings))
        if keeps:
            self._body.flip_signs(self.step.contents(packed))
        return self.step.unpack(packed, keeps)

    def run_fused(self, execution: Any, limit: int) -> list[StepOutputs]:
        batch, last, rows = self._loop(execution.batches, tf.constant(limit))
        rows = self.step.ops.to_numpy(rows).tolist()
        outputs = self.step.unpack_rows(last.get_value(), rows) if rows else []
        if outputs and (withheld := outputs[-1].result.withheld):
            withheld.data = without_optionals(batch.get_value())
        return outputs

    def merge_batch(self, batch: Batch) -> Batch:
        batch = without_optionals(batch)
        if not self._distributed:
            return batch
        shares = self.step.model.distribute_strategy.experimental_local_results(batch)
        return tf.nest.map_structure(lambda *x: x[0] if x[0] is None else tf.concat(x, 0), *shares)

    def distribute_like(self, batch: Batch, merged: Batch) -> Batch:
        if not self._distributed:
            return merged
        strategy = self.step.model.distribute_strategy
        shares = strategy.experimental_local_results(without_optionals(batch))
        sizes = [tf.shape(tf.nest.flatten(share)[0])[0] for share in shares]

        def share(context: Any) -> Batch:
            index = context.replica_id_in_sync_group
            return tf.nest.map_structure(
                lambda x: x if x is None else tf.split(x, sizes)[index], merged
            )

        return strategy.experimental_distribute_values_from_function(share)

    def create_variables(self, batch: Batch, settings: Settings) -> None:
        if not (self.is_eager or internals.is_built(self.step.model)):
            # Tracing builds the model, and the step then reuses this trace.
            self._traced.trace(without_optionals(batch), _as_tensor(settings))

    def first_value(self, variable: keras.Variable) -> Tensor | None:
        return self._body.created.get(id(internals.native(variable)))

    def _prepare(self, batch: Batch) -> None:
        """Creates what variables it safely can, since a step that creates any is traced twice."""
        model, self._needs_preparing = self.step.model, False
        if not model.trainable_weights or not internals.is_built(model):
            return
        # Build in a trace that never runs. A plain `fit` does, and so loses what `build` assigns.
        tf.function(
            lambda: optimizers.build(model.optimizer, model.trainable_weights), autograph=False
        ).get_concrete_function()
        dense = all(leaf is None or isinstance(leaf, tf.Tensor) for leaf in tf.nest.flatten(batch))
        if dense and internals.has_unbuilt_metrics(model):
            # An error here comes again in the trace, worded as in a plain `fit`.
            with contextlib.suppress(Exception):
                internals.build_symbolically(model, batch)

    def _run(self, batch: Batch, settings: Tensor) -> Packed:
        model, flags = self.step.model, self._flags
        with trainable.temporarily(model, flags) if flags else contextlib.nullcontext():
            packed = self._function(iter([(batch, settings)]))
        self.step.contents(packed)  # Raises before any update, if the function is not Keras' own.
        return packed

    def _run_fused(self, iterator: Any, limit: Tensor) -> Any:
        """Keras' own loop shows only its last step, and cannot stop at a skipped one."""

        def run(batch: Batch) -> Packed:
            packed = self._traced.function(without_optionals(batch), None)
            return self.step.without_gradients(packed)

        def body(count: Tensor, _: Flag, batch: Batch, last: Any, rows: Any) -> tuple:
            packed = run(batch.get_value())
            row = self.step.contents(packed)["row"]
            more = (count + 1 < limit) & (row[STEP_SKIPPED] == 0)
            following = tf.cond(more, iterator.get_next_as_optional, lambda: batch)
            last = tf.experimental.Optional.from_value(packed)
            return count + 1, more & following.has_value(), following, last, rows.write(count, row)

        one_step = tf.function(run, autograph=False).get_concrete_function(iterator.element_spec)
        structure = tf.nest.map_structure(tf.type_spec_from_value, one_step.structured_outputs)
        row, first = self.step.contents(structure)["row"], iterator.get_next_as_optional()
        rows = tf.TensorArray(row.dtype, size=0, dynamic_size=True, element_shape=row.shape)
        start = (0, first.has_value(), first, tf.experimental.Optional.empty(structure), rows)
        _, _, batch, last, rows = tf.while_loop(lambda _, more, *rest: more, body, start)
        return batch, last, rows.stack()


def _as_tensor(settings: Settings) -> Tensor:
    return None if settings is None else tf.constant(settings)


make_runner = TensorFlowRunner
