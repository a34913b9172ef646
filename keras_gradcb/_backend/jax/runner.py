"""Feeds JAX's train step: donated buffers, and `steps_per_execution`."""

import collections
import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp

from keras_gradcb._backend.jax.ops import sync_method
from keras_gradcb._backend.jax.step import JaxStep, read_state, state_variables
from keras_gradcb._backend.lookahead import Lookahead
from keras_gradcb._backend.protocol import Execution, Runner, Settings
from keras_gradcb._keras import internals
from keras_gradcb._keras.table import imported, moved, private
from keras_gradcb._step import row
from keras_gradcb._step.instrumented import InstrumentedStep
from keras_gradcb._step.records import Batch, StepOutputs, Tensor

_STATE_KEYS = (
    "trainable_variables",
    "non_trainable_variables",
    "optimizer_variables",
    "metrics_variables",
)


class JaxRunner(Runner):
    def __init__(self, step: InstrumentedStep) -> None:
        self.step = step
        model = step.model
        # Until a step has run, the attribute that we assign exists only in Keras' code.
        if "_jax_state" not in sync_method(model).__code__.co_names:
            raise moved("_jax_state")
        self._function = internals.make_train_function(
            model, JaxStep(step).run, steps_per_execution=1
        )
        self.compiled = step.is_compiled
        self.run = jax.jit(self._run, donate_argnums=0) if self.compiled else self._run
        self.run_fused = jax.jit(self._run_fused, donate_argnums=0)

    def open(self, *args: Any) -> Execution:
        return JaxExecution(self, *args)

    @functools.cached_property
    def places(self) -> dict[int, tuple[int, int]]:
        """Where each variable's value is in the state, by the variable's `id`."""
        groups = enumerate(state_variables(self.step.model))
        return {id(v): (i, j) for i, group in groups for j, v in enumerate(group)}

    def _run(self, state: Any, batch: Batch, settings: Tensor = None) -> tuple[Any, Any]:
        """Returns the state first: donated buffers go to the first outputs of their shape.

        If the gradients took them, every weight and slot would be copied in every step.
        """
        outputs, state = self._function(state, iter([(batch, settings)]))
        return state, outputs

    def _run_fused(self, state: Any, stack: Any, start: Tensor, stop: Tensor) -> tuple:
        """Keras' own loop shows only its last step, and cannot leave at a bad one."""

        def run(state: Any, index: Tensor) -> tuple[Any, Any]:
            state, outputs = self._run(state, jax.tree.map(lambda x: x[index], stack))
            ((key, parts),) = outputs.items()
            return {key: {"logs": parts["logs"], "row": parts["row"]}}, state

        def row_of(outputs: Any) -> Tensor:
            return self.step.parts(outputs)["row"]

        def more(carry: tuple) -> Tensor:
            index, outputs, _, _ = carry
            return (index < stop) & (row_of(outputs)[row.STEP_BAD] == 0)

        def body(carry: tuple) -> tuple:
            index, _, rows, state = carry
            outputs, state = run(state, index)
            return index + 1, outputs, rows.at[index].set(row_of(outputs)), state

        blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(run, state, start)[0])
        rows = jnp.stack([row_of(blank)] * _stack_size(stack))
        _, outputs, rows, state = jax.lax.while_loop(more, body, (start, blank, rows, state))
        return outputs, rows, state


def _stack_size(stack: Any) -> int:
    return jax.tree.leaves(stack)[0].shape[0]


def _stacks_batches() -> bool:
    """Whether Keras hands `train_function` a whole group at once, as newer versions do."""
    adapter = imported("DataAdapter")
    return "super_batch" in adapter.get_jax_iterator.__code__.co_varnames


class JaxExecution(Execution):
    def __init__(self, runner: JaxRunner, state: Any, iterator: Iterator[Any]) -> None:
        self.runner = runner
        self._model = runner.step.model
        self._batches = iterator
        self._lookahead = iterator if runner.compiled and isinstance(iterator, Lookahead) else None
        self._stack = None
        self._position = 0
        self.is_eager = not runner.compiled
        private(self._model, "_jax_state_synced")
        self._keep(tuple(map(list, state)))
        if self._model.steps_per_execution > 1 and _stacks_batches():
            group = next(iterator)
            # Batches of unequal shapes come as a list.
            if isinstance(group, list):
                self._batches = iter(group)
            else:
                self._stack = group
                self.can_fuse = runner.compiled

    def _keep(self, state: Any) -> None:
        """Hands the model its newest buffers at once, since the last ones were donated."""
        self._state = state
        vars(self._model).update(
            _jax_state=dict(zip(_STATE_KEYS, state, strict=True)), _jax_state_synced=False
        )

    def _after_dispatch(self, state: Any) -> None:
        self._keep(state)
        if self._lookahead is not None:
            self._lookahead.fetch()

    def _current_state(self) -> Any:
        # A callback that read the model may have changed it too.
        return read_state(self._model) if private(self._model, "_jax_state_synced") else self._state

    def _stacked(self, index: int) -> Any:
        return jax.tree.map(lambda x: x[index], self._stack)

    def next_batch(self) -> Any:
        if self._stack is None:
            return next(self._batches)
        if self._position == _stack_size(self._stack):
            raise StopIteration
        self._position += 1
        return self._stacked(self._position - 1)

    def run(self, batch: Batch, settings: Settings, keeps_gradients: bool) -> StepOutputs:
        state, outputs = self.runner.run(self._current_state(), batch, settings)
        self._after_dispatch(state)
        return self.runner.step.unpack(outputs, keeps_gradients)

    def run_fused(self, limit: int) -> tuple[list[StepOutputs], Batch]:
        start, stop = self._position, min(self._position + limit, _stack_size(self._stack))
        if start == stop:
            return [], None
        last, rows, state = self.runner.run_fused(self._current_state(), self._stack, start, stop)
        self._after_dispatch(state)
        step = self.runner.step
        outputs = step.unpack_rows(last, step.ops.to_numpy(rows)[start:stop].tolist())
        self._position += len(outputs)
        return outputs, self._stacked(self._position - 1) if outputs[-1].result.withheld else None

    def value_of(self, variable: Any) -> Tensor:
        if private(self._model, "_jax_state_synced") or id(variable) not in self.runner.places:
            return variable.value
        group, index = self.runner.places[id(variable)]
        return self._state[group][index]

    def result(self, logs: Any) -> Any:
        if self._lookahead is None:
            return logs, self._state
        # `fit` searches lists for layers, array by array, while the device waits. Only we get
        # these back: with a lookahead there is no user code that could replace the step.
        return logs, tuple(map(collections.UserList, self._state))


make_runner = JaxRunner
