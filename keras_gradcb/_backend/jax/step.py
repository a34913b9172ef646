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

from keras_gradcb._backend.protocol import Holder, Tensor
from keras_gradcb._keras import optimizers
from keras_gradcb._step.examine import Examination
from keras_gradcb._step.instrumented import InstrumentedStep
from keras_gradcb._step.losses import LossNotes
from keras_gradcb._step.state import ModelState

# Its value is part of the key under which JAX caches traces.
_trace_token = jax.make_user_context(default_value=None)


def cond(condition: Any, then: Callable[[], Any], otherwise: Callable[[], Any]) -> Any:
    if isinstance(condition, jax.core.Tracer):
        return jax.lax.cond(condition, then, otherwise)
    return then() if condition else otherwise()


def state_variables(model: Any) -> tuple[list[Any], ...]:
    slots = model.optimizer.variables if model.optimizer else []
    return model.trainable_variables, model.non_trainable_variables, slots, model.metrics_variables


@dataclasses.dataclass
class _Update:
    """One `apply` at the top level of the step."""

    holder: Holder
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
    """The updates before the last whose results are kept, directly or through a later one."""
    holders = []
    for update in reversed(updates):
        if not kept.isdisjoint(map(id, jax.tree.leaves(update.results))):
            kept = kept | set(map(id, jax.tree.leaves(update.inputs)))
            if update is not updates[-1]:
                holders.append(update.holder)
    return holders


class JaxStep:
    """The function that Keras compiles in place of `train_step`."""

    def __init__(self, watcher: InstrumentedStep) -> None:
        if getattr(keras.config, "is_nnx_enabled", bool)():
            raise RuntimeError(
                "keras_gradcb cannot see the train step while NNX is enabled. Unset "
                "KERAS_NNX_ENABLED, or use `GradientMonitor` in a loop of your own."
            )
        self._watcher = watcher
        self._train_step = watcher.model.train_step

    def run(self, state: Any, data: tuple[Any, Tensor]) -> tuple[Any, Any]:
        watcher = self._watcher
        batch, settings = data
        step = watcher.begin(settings)
        updates: list[_Update] = []
        # The step may write into its lists.
        before = [list(group) for group in state]
        applies = {
            "stateless_apply": functools.partial(self._stateless_apply, step, updates),
            "apply": functools.partial(self._apply, step, updates),
        }
        with self._fresh_traces():
            (logs, state), extra = watcher.run(
                step,
                LossNotes(watcher.backend, can_nest=False),
                batch,
                lambda: self._train_step(state, batch),
                applies,
                {},
            )
        logs, returned = watcher.take_returned(logs)

        if watcher.plan.guard:
            written = self._written(updates, before, state)
            step.read_state = lambda: written
        bad = watcher.conclude(step, [logs], returned, late=True)
        if watcher.plan.guard:
            state = self._take_back(step, bad, updates, before, state)
        return watcher.pack(step, bad, logs, extra), state

    def _written(self, updates: list[_Update], before: Any, after: Any) -> list[tuple]:
        """The forward state, and the weights that the step wrote itself, with both their values."""
        state = ModelState(self._watcher.model)
        forward, weights = set(map(id, state.forward)), set(map(id, state.weights))
        untouched = _left_to_optimizers(before, updates)
        groups = state_variables(self._watcher.model)[:2], before[:2], after[:2]
        return [
            (variable, [old], [new])
            for variable, old, new in zip(*(itertools.chain(*g) for g in groups), strict=True)
            if id(variable) in forward or (id(variable) in weights and not untouched(old, new))
        ]

    def _fresh_traces(self) -> contextlib.AbstractContextManager:
        """Keeps a `jax.jit` inside a custom step from using, or keeping, another step's trace."""
        if not self._watcher.custom_step:
            return contextlib.nullcontext()
        return _trace_token(object()) if self._watcher.backend.is_tracing() else jax.disable_jit()

    def _take_back(
        self, step: Examination, bad: Any, updates: list[_Update], before: Any, after: Any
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
        if not self._watcher.plan.rewind_seeds:
            model = self._watcher.model
            seeds = set(map(id, ModelState(model).seeds))
            values = zip(model.non_trainable_variables, after[1], strict=True)
            moving_on = {id(value) for variable, value in values if id(variable) in seeds}
        step.revoke(bad, _standing(updates, {id(new) for old, new in pairs if untouched(old, new)}))

        def choose(old: Tensor, new: Tensor) -> Tensor:
            value = again.get(id(new), new)
            is_settled = untouched(old, new) or id(new) in moving_on
            return value if is_settled else jnp.where(bad, old, value)

        return structure.unflatten(itertools.starmap(choose, pairs))

    def _stateless_apply(
        self,
        step: Examination,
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
        if self._watcher.dry_run and not optimizer.built:
            variables = self._watcher.model.trainable_variables
        call = optimizers.read_apply(optimizer, (grads, variables), {})

        def apply(slots: Any, gradients: Any, weights: Any) -> Any:
            return original(optimizer, slots, gradients, weights, *args, **kwargs)

        if call.is_void() or len(optimizer_variables) != len(optimizer.variables):
            return apply(optimizer_variables, grads, trainable_variables)
        values = list(trainable_variables), list(optimizer_variables)
        return self._guarded(
            step, updates, apply, optimizer, call.gradients, call.variables, values
        )

    def _apply(
        self,
        step: Examination,
        updates: list[_Update],
        original: Callable,
        optimizer: Any,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        """An `apply` inside the step's own `StatelessScope`."""
        call = optimizers.read_apply(optimizer, args, kwargs)
        gradients, variables = call.gradients, call.variables
        if call.is_void():
            return call.make(original, optimizer, gradients)
        written = [*variables, *optimizer.variables]

        def pure(
            optimizer_values: list[Tensor], gradients: list[Tensor], weights: list[Tensor]
        ) -> Any:
            with keras.StatelessScope(list(zip(written, weights + optimizer_values, strict=True))):
                call.make(original, optimizer, gradients)
                return [v.value for v in variables], [v.value for v in optimizer.variables]

        values = [v.value for v in variables], [v.value for v in optimizer.variables]
        weights, slots = self._guarded(step, updates, pure, optimizer, gradients, variables, values)
        for variable, value in zip(written, [*weights, *slots], strict=True):
            variable.assign(value)
        return None

    def _guarded(
        self,
        step: Examination,
        updates: list[_Update],
        apply: Callable,
        optimizer: Any,
        gradients: list[Tensor],
        variables: list[Any],
        values: tuple[list[Tensor], list[Tensor]],
    ) -> Any:
        with keras.StatelessScope(list(zip(optimizer.variables, values[1], strict=True))):
            verdict = step.examine(optimizer, gradients, variables)
            gradients = step.clipped(verdict, gradients)
            slots = [variable.value for variable in optimizer.variables]
        if self._watcher.dry_run:
            return values
        if not step.plan.guard:
            return apply(slots, gradients, values[0])

        def update(proceed: Any, slots: Any, gradients: Any, values: Any) -> Any:
            return cond(proceed, lambda: tuple(apply(slots, gradients, values[0])), lambda: values)

        tracing = self._watcher.backend.is_tracing()
        if tracing:
            update = jax.jit(update, inline=True)  # Traced once, though issued twice.
        results = update(verdict.proceed, slots, gradients, values)

        def redo(bad: Any) -> Any:
            if tracing:
                return update(~bad, slots, gradients, values)
            return values if bad else results

        if self._watcher.backend.scope() == step.scope:
            updates.append(_Update(verdict.holder, values, results, redo))
        # New lists, which the step may write into.
        return list(results[0]), list(results[1])
