"""Feeds TensorFlow's train step: one batch at a time, or several under `steps_per_execution`."""

import contextlib
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_gradcb._backend.protocol import Execution, Runner, StepOutputs, Tensor
from keras_gradcb._backend.tensorflow.calls import TracedFunction
from keras_gradcb._backend.tensorflow.step import TensorFlowStep
from keras_gradcb._keras import internals, optimizers
from keras_gradcb._step import row as layout
from keras_gradcb._step.instrumented import InstrumentedStep


def without_optionals(batch: Any) -> Any:
    """`tf.data` stands in an `Optional` for each `None`."""
    return keras.tree.map_structure(
        lambda leaf: None if isinstance(leaf, tf.experimental.Optional) else leaf, batch
    )


class TensorFlowRunner(Runner):
    def __init__(self, watcher: InstrumentedStep) -> None:
        model = watcher.model
        strategy = model.distribute_strategy
        self.distributed = strategy.num_replicas_in_sync > 1
        if self.distributed and not isinstance(strategy, tf.distribute.MirroredStrategy):
            raise RuntimeError(
                f"keras_gradcb cannot measure gradients under {type(strategy).__name__}. Use "
                "MirroredStrategy, or the JAX or PyTorch backend for several machines."
            )
        self.watcher = watcher
        self.step = TensorFlowStep(watcher)
        # Keras' function comes uncompiled: a second graph around its own is slow to optimize.
        self._function = internals.make_train_function(model, self.step.run, _run_eagerly=True)
        self._traced = None
        if not model.run_eagerly:
            self._traced = TracedFunction(self._run, model.jit_compile)
        self._prepared = False
        self.run_fused = tf.function(self._run_fused, autograph=False, reduce_retracing=True)

    def run(self, batch: Any, settings: Tensor) -> StepOutputs:
        self._prepare(batch)
        outcome = self.watcher.unpack((self._traced or self._run)(batch, settings), batch)
        outcome.gradients = self._read(outcome.gradients)
        return outcome

    def create_variables(self, batch: Any, settings: Tensor) -> None:
        """Traces an unbuilt model's step without running it. That trace is the one that runs."""
        if self._traced and not self._model_is_built():
            self._traced.trace(batch, settings)

    def _model_is_built(self) -> bool:
        return all(layer.built for layer in internals.layers(self.watcher.model))

    def _prepare(self, batch: Any) -> None:
        """Creates what variables it safely can, since a step that creates any is traced twice."""
        if self._prepared or not self._traced or self.watcher.custom_step:
            return
        self._prepared = True
        model = self.watcher.model
        if not model.trainable_weights or not self._model_is_built():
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

    def _run(self, batch: Any, settings: Tensor) -> Any:
        outputs = self._function(iter([(batch, settings)]))
        parts = self.watcher.open(outputs)[1]
        # Each output costs Python time, so the gradients leave as one. XLA has no such type.
        if parts["gradients"] and self._traced and not self.watcher.model.jit_compile:
            parts["gradients"] = tf.experimental.Optional.from_value(tuple(parts["gradients"]))
        return outputs

    def _read(self, gradients: Any) -> Iterator[Tensor]:
        bundled = isinstance(gradients, tf.experimental.Optional)
        for gradient in gradients.get_value() if bundled else gradients:
            yield self.watcher.backend.times(gradient, -1) if self.step.negates else gradient

    def _run_fused(self, iterator: Any, limit: Tensor) -> Any:
        """Keras' own loop shows only its last step, and cannot leave at a bad one."""

        def run(batch: Any) -> Any:
            assert self._traced is not None
            ((key, outputs),) = self._traced.function(without_optionals(batch), None).items()
            return {key: {"logs": outputs["logs"], "row": outputs["row"]}}

        one_step = tf.function(run, autograph=False).get_concrete_function(iterator.element_spec)
        structure = tf.nest.map_structure(tf.type_spec_from_value, one_step.structured_outputs)
        row = self.watcher.open(structure)[1]["row"]

        def body(count: Tensor, _: Any, batch: Any, last: Any, rows: Any) -> tuple:
            outputs = run(batch.get_value())
            row = self.watcher.open(outputs)[1]["row"]
            more = (count + 1 < limit) & (row[layout.STEP_BAD] == 0)
            following = tf.cond(more, iterator.get_next_as_optional, lambda: batch)
            last = tf.experimental.Optional.from_value(outputs)
            return count + 1, more & following.has_value(), following, last, rows.write(count, row)

        first = iterator.get_next_as_optional()
        rows = tf.TensorArray(row.dtype, size=0, dynamic_size=True, element_shape=row.shape)
        start = (0, first.has_value(), first, tf.experimental.Optional.empty(structure), rows)
        _, _, batch, last, rows = tf.while_loop(lambda _, more, *rest: more, body, start)
        return batch, last, rows.stack()


class TensorFlowExecution(Execution):
    def __init__(self, runner: TensorFlowRunner, iterator: Any) -> None:
        self.runner = runner
        self._iterator = iterator
        self.is_eager = runner.watcher.model.run_eagerly
        self.can_fuse = not (runner.distributed or self.is_eager)

    def next_batch(self) -> Any:
        return without_optionals(next(self._iterator))

    def whole(self, batch: Any) -> Any:
        if not self.runner.distributed:
            return batch
        shares = self.runner.watcher.model.distribute_strategy.experimental_local_results(batch)
        return tf.nest.map_structure(lambda *x: x[0] if x[0] is None else tf.concat(x, 0), *shares)

    def prepare(self, batch: Any, settings: np.ndarray | None) -> None:
        self.runner.create_variables(batch, _as_tensor(settings))

    def first_value(self, variable: Any) -> Tensor:
        return self.runner.step.created.get(id(internals.native(variable)))

    def run(self, batch: Any, settings: np.ndarray | None, keeps_gradients: bool) -> StepOutputs:
        return self.runner.run(batch, _as_tensor(settings))

    def run_fused(self, limit: int) -> list[StepOutputs]:
        batch, last, rows = self.runner.run_fused(self._iterator, tf.constant(limit))
        rows = self.runner.watcher.backend.to_numpy(rows)
        if not len(rows):
            return []
        shape, outputs = self.runner.watcher.open(last.get_value())
        outcomes = [StepOutputs(None, shape, row) for row in rows]
        outcomes[-1].logs = outputs["logs"]
        if outcomes[-1].bad:
            outcomes[-1].batch = without_optionals(batch.get_value())
        return outcomes


def _as_tensor(settings: np.ndarray | None) -> Tensor:
    return None if settings is None else tf.constant(settings)
