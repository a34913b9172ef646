"""Runs the model as `evaluate` would, and takes from its losses what they would compare."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import keras
import numpy as np

from keras_gradcb._analysis.data import as_tensors, widened
from keras_gradcb._analysis.recording import quickest_mode
from keras_gradcb._analysis.saved_state import preserving
from keras_gradcb._backend import backend, backend_module
from keras_gradcb._diagnosis.evidence.answers import Answers, answers_of, joined, task_of
from keras_gradcb._diagnosis.evidence.excerpt import Excerpt, count_rows, rows_of
from keras_gradcb._diagnosis.evidence.layers import RecordedStep
from keras_gradcb._diagnosis.evidence.outputs import ModelOutput
from keras_gradcb._keras import imported, internals, patches, private
from keras_gradcb._step import Batch, ModelState

T = TypeVar("T")
_MOST_ACTIVATIONS, _LARGEST_BATCH = 1 << 25, 512
_FEWEST_ROWS, _BATCHES = 64, 4  # A large model is scored on so many of its largest batches.


class Forward:
    """Forward passes that leave no trace.

    Args:
        model: A copy of the step's model, to run in its place.

    Attributes:
        size: The rows of a batch.
        most_rows: The rows to score, which are fewer for a large model.
    """

    def __init__(
        self, step: RecordedStep, outputs: Sequence[ModelOutput], rows: int, model: Any = None
    ) -> None:
        self._model, self._step, self.outputs = model or step.model, step, outputs
        given = count_rows(step.batch)
        per_row = max(sum(node.size for node in step.nodes.values()) // given, 1)
        self.size = min(max(_MOST_ACTIVATIONS // per_row, min(given, 8)), _LARGEST_BATCH, rows)
        self.most_rows = max(_BATCHES * _MOST_ACTIVATIONS // per_row, _FEWEST_ROWS)
        if has_fixed_batch(self._model):
            self.size = given
        self._compiled: dict[bool, Callable[[Batch], Any]] = {}

    def answers(self, excerpt: Excerpt, training: bool = False) -> list[Answers]:
        """Those of each output."""
        tasks = {output.node: task_of(output) or "" for output in self.outputs}
        parts = self.read(excerpt, lambda each: answers_of(each, tasks[each.node]), training)
        return list(map(joined, parts, self.outputs))

    def read(
        self, excerpt: Excerpt, reduce: Callable[[ModelOutput], T], training: bool = False
    ) -> list[Sequence[T]]:
        """What `reduce` makes of each batch, by output. In training mode the batches are as large
        as those of `fit`."""
        most = excerpt.batch_size if training else self.size
        parts = []
        with self.leaving_no_trace(training):
            for block in excerpt.blocks:
                length = count_rows(block)
                # Each shape is compiled on its own, so a short block is not filled up.
                size = min(most, length) if len(excerpt.blocks) > 1 else most
                for start in range(0, length, size):
                    # A short batch is filled up, so that one compilation serves all.
                    batch = rows_of(block, np.arange(start, start + size) % length)
                    found = self._outputs(batch, training, min(size, length - start))
                    parts.append(list(map(reduce, found)))
        return list(zip(*parts, strict=True))

    @contextlib.contextmanager
    def with_new_statistics(self, excerpt: Excerpt) -> Iterator[None]:
        """Gives batch normalization the statistics of one large batch, for a while."""
        layers = internals.layers(self._model)
        block = excerpt.blocks[0]
        rows = np.random.default_rng(0).permutation(count_rows(block))
        with self.leaving_no_trace(training=True):
            with contextlib.ExitStack() as stack:
                for layer in layers:
                    if isinstance(layer, keras.layers.BatchNormalization):
                        stack.enter_context(internals.shadowed(layer, momentum=0.0))
                self._loss_arguments(True, as_tensors(rows_of(block, np.resize(rows, self.size))))
            yield

    @contextlib.contextmanager
    def leaving_no_trace(self, training: bool) -> Iterator[None]:
        state = ModelState(backend(), self._model)
        with (
            preserving(self._model, [*state.forward, *state.metrics, *state.seeds]),
            backend_module("dry_run").forward_only(self._model, training),
        ):
            yield

    def _outputs(self, batch: Batch, training: bool, rows: int) -> list[ModelOutput]:
        run: Callable[[Batch], Any] = functools.partial(self._loss_arguments, training)
        if quickest_mode(self._model):
            if training not in self._compiled:
                self._compiled[training] = backend().compile_briefly(run, self._model.variables)
            run = self._compiled[training]
        calls, found = run(as_tensors(batch)), []
        for output in self.outputs:
            y_true, y_pred, weights, mask = (
                None if t is None else widened(backend().to_numpy(t))
                for t in calls[[*self._step.recording.loss_inputs].index(output.call)]
            )
            assert y_true is not None and y_pred is not None
            y_pred = y_pred[:, None] if y_pred.ndim == 1 else y_pred
            if y_pred.shape[-1] != output.units or len(y_pred) != count_rows(batch):
                raise ValueError("the loss does not get one output for each row")
            weights, mask = (a if a is None or not a.ndim else a[:rows] for a in (weights, mask))
            call = dataclasses.replace(output.call, weights=weights, mask=mask)
            other = dataclasses.replace(
                output, call=call, y_true=y_true[:rows], y_pred=y_pred[:rows]
            )
            if other.aligned[0].shape[-1] != output.aligned[0].shape[-1] and task_of(output):
                raise ValueError("`compute_loss` gives the loss other targets than `train_step`")
            found.append(other)
        return found

    def _loss_arguments(self, training: bool, batch: Batch) -> list[list[Any]]:
        """The targets, outputs, weights and mask of each loss that takes one of the outputs."""
        model, calls = self._model, []
        x, y, weights = keras.utils.unpack_x_y_sample_weight(batch)
        y_pred = (
            model(x, training=training) if private(model, "_call_has_training_arg") else model(x)
        )
        outputs = {id(tensor) for tensor in keras.tree.flatten(y_pred)}

        def on_loss(_: Any, loss: Any, y_true: Any, y_pred: Any, sample_weight: Any = None) -> Any:
            if id(y_pred) in outputs:
                calls.append([y_true, y_pred, sample_weight, imported("get_keras_mask")(y_pred)])
            return keras.ops.zeros((), loss.dtype)

        losses = patches.overriders(keras.Loss, "__call__")
        own = [pair for pair in losses if pair[0].__module__.startswith("keras.src.losses.")]
        spare = internals.spare_loss(model)
        with internals.shadowed(model, **spare), patches.intercept(dict.fromkeys(own, on_loss)):
            private(model, "_compute_loss")(x, y, y_pred, weights, training)
        if len(calls) != len(self._step.recording.loss_inputs):
            raise ValueError("`compute_loss` does not call the losses that `train_step` calls")
        return calls


def has_fixed_batch(model: keras.Model) -> bool:
    layers = internals.layers(model, include_self=False)
    return any(getattr(layer, "batch_shape", (None,))[0] for layer in layers)
