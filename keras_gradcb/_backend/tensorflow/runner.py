"""Feeds TensorFlow's train step: one batch at a time, or several under `steps_per_execution`."""

import contextlib
from typing import Any

import keras
import tensorflow as tf

from keras_gradcb._backend.protocol import Execution, Runner, Settings
from keras_gradcb._backend.tensorflow.calls import TracedFunction
from keras_gradcb._backend.tensorflow.step import TensorFlowStep
from keras_gradcb._keras import internals, optimizers
from keras_gradcb._step import row
from keras_gradcb._step.instrumented import InstrumentedStep
from keras_gradcb._step.records import Batch, StepOutputs, Tensor


def without_optionals(batch: Batch) -> Any:
    """`tf.data` stands in an `Optional` for each `None`."""
    return keras.tree.map_structure(
        lambda leaf: None if isinstance(leaf, tf.experimental.Optional) else leaf, batch
    )


class TensorFlowRunner(Runner):
    def __init__(self, step: InstrumentedStep) -> None:
        model = step.model
        strategy = model.distribute_strategy
        self.distributed = strategy.num_replicas_in_sync > 1
        if self.distributed and not isinstance(strategy, tf.distribute.MirroredStrategy):
            raise RuntimeError(
                f"keras_gradcb cannot measure gradients under {type(strategy).__name__}. Use "
                "MirroredStrategy, or the JAX or PyTorch backend for several machines."
            )
        self.step = step
        self.traced_step = TensorFlowStep(step)
        # Keras' function comes uncompiled: a second graph around its own is slow to optimize.
        self._function = internals.make_train_function(
            model, self.traced_step.run, _run_eagerly=True
        )
        self._traced = None
        if not model.run_eagerly:
            self._traced = TracedFunction(self._run, model.jit_compile)
        self._prepared = False
        self.run_fused = tf.function(self._run_fused, autograph=False, reduce_retracing=True)

    def open(self, *args: Any) -> Execution:
        return TensorFlowExecution(self, *args)

    def run(self, batch: Batch, settings: Tensor, keeps_gradients: bool) -> StepOutputs:
        self._prepare(batch)
        packed = (self._traced or self._run)(batch, settings)
        parts = self.step.parts(packed)
        if keeps_gradients:
            if isinstance(parts["gradients"], tf.experimental.Optional):
                parts["gradients"] = parts["gradients"].get_value()
            self.traced_step.flip_signs(parts)
        return self.step.unpack(packed, keeps_gradients)

    def create_variables(self, batch: Batch, settings: Tensor) -> None:
        """Traces an unbuilt model's step without running it. That trace is the one that runs."""
        if self._traced and not internals.is_built(self.step.model):
            self._traced.trace(batch, settings)

    def _prepare(self, batch: Batch) -> None:
        """Creates what variables it safely can, since a step that creates any is traced twice."""
        if self._prepared or not self._traced or self.step.is_custom:
            return
        self._prepared = True
        model = self.step.model
        if not model.trainable_weights or not internals.is_built(model):
            return
        # In a trace that never runs, as in a plain `fit`, which drops what `build` assigns.
        tf.function(
            lambda: optimizers.build(model.optimizer, model.trainable_weights), autograph=False
        ).get_concrete_function()
        dense = all(leaf is None or isinstance(leaf, tf.Tensor) for leaf in tf.nest.flatten(batch))
        if dense and internals.has_unbuilt_metrics(model):
            # Whatever is wrong, the trace will say it as a plain `fit` would.
            with contextlib.suppress(Exception):
                internals.build_symbolically(model, batch)

    def _run(self, batch: Batch, settings: Tensor) -> Any:
        outputs = self._function(iter([(batch, settings)]))
        parts = self.step.parts(outputs)
        # Each output costs Python time, so the gradients leave as one. XLA has no such type.
        if parts["gradients"] and self._traced and not self.step.model.jit_compile:
            parts["gradients"] = tf.experimental.Optional.from_value(tuple(parts["gradients"]))
        return outputs

    def _run_fused(self, iterator: Any, limit: Tensor) -> Any:
        """Keras' own loop shows only its last step, and cannot leave at a bad one."""

        def run(batch: Batch) -> Any:
            assert self._traced is not None
            ((key, outputs),) = self._traced.function(without_optionals(batch), None).items()
            return {key: {"logs": outputs["logs"], "row": outputs["row"]}}

        one_step = tf.function(run, autograph=False).get_concrete_function(iterator.element_spec)
        structure = tf.nest.map_structure(tf.type_spec_from_value, one_step.structured_outputs)
        values = self.step.parts(structure)["row"]

        def body(count: Tensor, _: Any, batch: Batch, last: Any, rows: Any) -> tuple:
            outputs = run(batch.get_value())
            values = self.step.parts(outputs)["row"]
            more = (count + 1 < limit) & (values[row.STEP_BAD] == 0)
            following = tf.cond(more, iterator.get_next_as_optional, lambda: batch)
            last = tf.experimental.Optional.from_value(outputs)
            return (
                count + 1,
                more & following.has_value(),
                following,
                last,
                rows.write(count, values),
            )

        first = iterator.get_next_as_optional()
        rows = tf.TensorArray(values.dtype, size=0, dynamic_size=True, element_shape=values.shape)
        start = (0, first.has_value(), first, tf.experimental.Optional.empty(structure), rows)
        _, _, batch, last, rows = tf.while_loop(lambda _, more, *rest: more, body, start)
        return batch, last, rows.stack()


class TensorFlowExecution(Execution):
    def __init__(self, runner: TensorFlowRunner, iterator: Any) -> None:
        self.runner = runner
        self._iterator = iterator
        self.is_eager = runner.step.model.run_eagerly
        self.can_fuse = not (runner.distributed or self.is_eager)

    def next_batch(self) -> Any:
        return without_optionals(next(self._iterator))

    def whole(self, batch: Batch) -> Any:
        if not self.runner.distributed:
            return batch
        shares = self.runner.step.model.distribute_strategy.experimental_local_results(batch)
        return tf.nest.map_structure(lambda *x: x[0] if x[0] is None else tf.concat(x, 0), *shares)

    def prepare(self, batch: Batch, settings: Settings) -> None:
        self.runner.create_variables(batch, _as_tensor(settings))

    def first_value(self, variable: Any) -> Tensor:
        return self.runner.traced_step.created.get(id(internals.native(variable)))

    def run(self, batch: Batch, settings: Settings, keeps_gradients: bool) -> StepOutputs:
        return self.runner.run(batch, _as_tensor(settings), keeps_gradients)

    def run_fused(self, limit: int) -> tuple[list[StepOutputs], Batch]:
        batch, last, rows = self.runner.run_fused(self._iterator, tf.constant(limit))
        rows = self.runner.step.ops.to_numpy(rows).tolist()
        outputs = self.runner.step.unpack_rows(last.get_value(), rows) if rows else []
        is_withheld = outputs and outputs[-1].result.withheld
        return outputs, without_optionals(batch.get_value()) if is_withheld else None


def _as_tensor(settings: Settings) -> Tensor:
    return None if settings is None else tf.constant(settings)


make_runner = TensorFlowRunner
