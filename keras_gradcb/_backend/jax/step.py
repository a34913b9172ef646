"""JAX's train step, which takes its state and returns it."""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import keras

from keras_gradcb._keras import optimizers
from keras_gradcb._step import (
    Examination,
    Flag,
    Holder,
    InstrumentedStep,
    LossNotes,
    ModelState,
    Tensor,
    WrittenState,
)

# Its value is part of the key under which JAX caches traces.
_trace_token = jax.make_user_context(default_value=None)


def state_variables(model: Any) -> tuple[list[Any], ...]:
    slots = model.optimizer.variables if model.optimizer else []
    return model.trainable_variables, model.non_trainable_variables, slots, model.metrics_variables


def read_state(model: keras.Model) -> tuple[list[Tensor], ...]:
    return tuple([v.value for v in group] for group in state_variables(model))


@dataclasses.dataclass
class _Update:
    """One `apply` at the top level of the step."""

    row: Holder
    inputs: Any
    results: Any
    redo: Callable[[Any], Any]  # The same update, withheld if its argument is true.


def _left_to_optimizers(before: Any, updates: list[_Update]) -> Callable[[Tensor, Tensor], bool]:
    """Tells whether nothing but guarded updates has led from a value in `before` to a new one."""
    origins = {id(value): value for value in jax.tree.leaves(before)}
    for update in updates:
        pairs = zip(jax.tree.leaves(update.inputs), jax.tree.leaves(update.results), strict=True)
        origins.update({id(new): origins[id(old)] for old, new in pairs if id(old) in origins})
    return lambda old, new: origins.get(id(new)) is old


def _standing(updates: list[_Update], kept: set[int]) -> list[Holder]:
    """The rows of the earlier updates that a bad step leaves in the model: those whose results
    are among the `id`s in `kept`, or went into a later update whose results are."""
    holders = []
    for update in reversed(updates):
        if not kept.isdisjoint(map(id, jax.tree.leaves(update.results))):
            kept = kept | set(map(id, jax.tree.leaves(update.inputs)))
            if update is not updates[-1]:
                holders.append(update.row)
    return holders


class JaxStep:
    """The function that Keras compiles in place of `train_step`."""

    def __init__(self, step: InstrumentedStep) -> None:
        if getattr(keras.config, "is_nnx_enabled", bool)():
            raise RuntimeError(
                "keras_gradcb cannot see the train step while NNX is enabled. Unset "
                "KERAS_NNX_ENABLED, or use `GradientMonitor` in a loop of your own."
            )
        self._step = step
        self._train_step = step.model.train_step

    def run(self, state: Any, data: tuple[Any, Tensor]) -> tuple[Any, Any]:
        step = self._step
        batch, settings = data
        exam = step.begin(settings)
        updates: list[_Update] = []
        # The step may write into its lists.
        before = [list(group) for group in state]
        applies = {
            "stateless_apply": functools.partial(self._stateless_apply, exam, updates),
            "apply": functools.partial(self._apply, exam, updates),
        }
        notes = LossNotes(step.ops, can_nest=False)
        train_step = functools.partial(self._train_step, state, batch)
        with self._fresh_traces():
            logs, state = step.run(exam, notes, batch, train_step, applies, {})
        logs, returned = step.take_returned(logs)

        if step.plan.takes_back:
            written = self._written(updates, before, state)
            exam.read_state = lambda: written
        bad = step.conclude(exam, [logs], returned, late=True)
        if step.plan.takes_back:
            state = self._take_back(exam, bad, updates, before, state)
        return step.pack(exam, bad, logs), state

    def _written(self, updates: list[_Update], before: Any, after: Any) -> WrittenState:
        """The forward state, and the weights that the step wrote itself, with both their values."""
        state = ModelState(self._step.ops, self._step.model)
        forward, weights = set(map(id, state.forward)), set(map(id, state.weights))
        untouched = _left_to_optimizers(before, updates)
        groups = state_variables(self._step.model)[:2], before[:2], after[:2]
        return [
            (variable, [old], [new])
            for variable, old, new in zip(*(itertools.chain(*g) for g in groups), strict=True)
            if id(variable) in forward or (id(variable) in weights and not untouched(old, new))
        ]

    def _fresh_traces(self) -> contextlib.AbstractContextManager:
        """Keeps a `jax.jit` inside a custom step from using, or keeping, another step's trace."""
        if not self._step.is_custom:
            return contextlib.nullcontext()
        return _trace_token(object()) if self._step.ops.is_tracing() else jax.disable_jit()

    def _take_back(
        self, exam: Examination, bad: Any, updates: list[_Update], before: Any, after: Any
    ) -> Any:
        """The state, with a bad step taken out.

        The loss and the new statistics are only known now. Selecting between old and new weights
        would copy them all, so the last update is issued again with the full verdict, and the
        compiler drops the first.
        """
        untouched = _left_to_optimizers(before, updates)
        leaves, structure = jax.tree.flatten(after)
        pairs = list(zip(jax.tree.leaves(before), leaves, strict=True))
        again = {}
        if updates:
            first, second = jax.tree.leaves(updates[-1].results), updates[-1].redo(bad)
            again = dict(zip(map(id, first), jax.tree.leaves(second), strict=True))
        moving_on = set()
        if not self._step.plan.rewinds_seeds:
            model = self._step.model
            seeds = set(map(id, ModelState(self._step.ops, model).seeds))
            values = zip(model.non_trainable_variables, after[1], strict=True)
            moving_on = {id(value) for variable, value in values if id(variable) in seeds}
        exam.revoke(bad, _standing(updates, {id(new) for old, new in pairs if untouched(old, new)}))

        def choose(old: Tensor, new: Tensor) -> Tensor:
            value = again.get(id(new), new)
            is_settled = untouched(old, new) or id(new) in moving_on
            return value if is_settled else jnp.where(bad, old, value)

        return structure.unflatten(itertools.starmap(choose, pairs))

    def _stateless_apply(
        self,
        exam: Examination,
        updates: list[_Update],
        original: Callable,
        optimizer: Any,
        optimizer_variables: Sequence[Tensor],
        grads: Sequence[Tensor],
        trainable_variables: Sequence[Tensor],
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        variables = optimizers.own_variables(optimizer)
        if self._step.plan.is_dry and not optimizer.built:
            variables = self._step.model.trainable_variables
        call = optimizers.read_apply(original, optimizer, grads, variables)

        def apply(slots: Any, gradients: Any, weights: Any) -> Any:
            return original(optimizer, slots, gradients, weights, *args, **kwargs)

        if call.is_void() or len(optimizer_variables) != len(optimizer.variables):
            return apply(optimizer_variables, grads, trainable_variables)
        values = list(trainable_variables), list(optimizer_variables)
        return self._guarded(exam, updates, apply, call, values)

    def _apply(
        self, exam: Examination, updates: list[_Update], /, *args: Any, **kwargs: Any
    ) -> Any:
        """An `apply` inside the step's own `StatelessScope`."""
        call = optimizers.read_apply(*args, **kwargs)
        if call.is_void():
            return call.make(call.gradients)
        groups = call.variables, call.optimizer.variables
        written = [*groups[0], *groups[1]]

        def read() -> tuple[list[Tensor], ...]:
            return tuple([variable.value for variable in group] for group in groups)

        def pure(slots: list[Tensor], gradients: list[Tensor], weights: list[Tensor]) -> Any:
            with keras.StatelessScope(list(zip(written, weights + slots, strict=True))):
                call.make(gradients)
                return read()

        weights, slots = self._guarded(exam, updates, pure, call, read())
        for variable, value in zip(written, [*weights, *slots], strict=True):
            variable.assign(value)
        return None

    def _guarded(
        self,
        exam: Examination,
        updates: list[_Update],
        apply: Callable,
        call: optimizers.ApplyCall,
        values: tuple[list[Tensor], ...],
    ) -> Any:
        """Takes the weights and the optimizer's variables, and returns them as updated."""
        ops, optimizer = exam.ops, call.optimizer
        with keras.StatelessScope(list(zip(optimizer.variables, values[1], strict=True))):
            verdict = exam.examine(optimizer, call.gradients, call.variables)
            gradients = verdict.scaled(call.gradients)
            slots = [variable.value for variable in optimizer.variables]

        def update(proceed: Flag, slots: Any, gradients: Any, values: Any) -> Any:
            with verdict.at_its_rate():
                updated = functools.partial(apply, slots, gradients, values[0])
                return ops.cond(proceed, lambda: tuple(updated()), lambda: values)

        if not self._step.plan.takes_back:
            return update(verdict.proceed, slots, gradients, values)
        tracing = ops.is_tracing()
        if tracing:
            update = jax.jit(update, inline=True)  # Traced once, though issued twice.
        results = update(verdict.proceed, slots, gradients, values)

        def redo(bad: Flag) -> Any:
            if tracing:
                return update(~bad, slots, gradients, values)
            return values if bad else results

        if ops.scope() == exam.scope:
            updates.append(_Update(verdict.row, values, results, redo))
        # New lists, which the step may write into.
        return list(results[0]), list(results[1])
