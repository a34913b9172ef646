"""TensorFlow's train step, on one replica or several."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from keras_gradcb._backend import internals, optimizers, seams
from keras_gradcb._backend.losses import LossNotes
from keras_gradcb._backend.protocol import Tensor
from keras_gradcb._backend.step import Step, Verdict
from keras_gradcb._backend.watcher import Watcher, apply_arguments

_Function = type(tf.function(lambda: None))


def _replicas() -> int:
    return tf.distribute.get_strategy().num_replicas_in_sync


@dataclasses.dataclass(eq=False)
class _Sealed:
    """Keeps `merge_call` from taking a value apart."""

    value: Any


def _across_replicas(function: Callable[[list[Any]], Any], value: Any = None) -> Any:
    """Calls `function` once, with each replica's value, and gives all of them its result."""
    if _replicas() == 1:
        return function([value])

    def merged(strategy: Any, values: Any) -> _Sealed:
        return _Sealed(function([sealed.value for sealed in values.values]))

    return tf.distribute.get_replica_context().merge_call(merged, args=(_Sealed(value),)).value


def _sum_over_replicas(gradients: list[Tensor]) -> list[Tensor]:
    if _replicas() == 1:
        return gradients
    present = [gradient for gradient in gradients if gradient is not None]
    sums = iter(tf.distribute.get_replica_context().all_reduce("SUM", present))
    return [None if gradient is None else next(sums) for gradient in gradients]


def _copies(variable: Any) -> Sequence[Any]:
    """A Keras variable's `tf.Variable` on each replica."""
    value = variable.value
    return value.values if isinstance(value, tf.distribute.DistributedValues) else [value]


class _Snapshot:
    """The state that a bad batch must leave as it was."""

    def __init__(self, watcher: Watcher, created: dict[int, Tensor]) -> None:
        self._watcher = watcher
        self._created = created
        self._checked, self._others = watcher.restorable()
        self._before = {
            id(copy): copy.read_value()
            for variable in [*self._checked, *self._others]
            for copy in _copies(variable)
        }

    def _values_before(self, variable: Any) -> list[Tensor]:
        return [self._before.get(id(c), self._created.get(id(c))) for c in _copies(variable)]

    def read(self) -> list[tuple[Any, list[Tensor], list[Tensor]]]:
        if self._created:
            self._checked, self._others = self._watcher.restorable()
        return [
            (variable, self._values_before(variable), [c.read_value() for c in _copies(variable)])
            for variable in self._checked
        ]

    def restore(self) -> None:
        self.read()
        for variable in [*self._checked, *self._others]:
            for copy, value in zip(_copies(variable), self._values_before(variable), strict=True):
                if value is not None:
                    # `assign` on a replica's copy is only allowed through the strategy.
                    tf.raw_ops.AssignVariableOp(resource=copy.handle, value=value)


class TensorFlowStep:
    """The function that Keras compiles in place of `train_step`."""

    def __init__(self, watcher: Watcher) -> None:
        self._watcher = watcher
        self._train_step = watcher.model.train_step
        # First values of the variables that an eager step creates, by `id`. A traced step
        # needs none: TensorFlow traces it again once they exist.
        self.created: dict[int, Tensor] = {}
        # XLA rounds the update differently once a gradient is itself an output. Handing out its
        # negative keeps training bit-identical, which the guard's `cond` does not allow anyway.
        self.negates = watcher.model.jit_compile and not (watcher.plan.guard or watcher.rehearsal)

    @tf.autograph.experimental.do_not_convert
    def run(self, data: tuple[Any, Tensor]) -> Any:
        watcher = self._watcher
        batch, controls = data

        def begin(_: list[Any]) -> tuple[Step, _Snapshot]:
            self.created.clear()
            snapshot = _Snapshot(watcher, self.created)
            return watcher.begin(controls, snapshot.read), snapshot

        step, snapshot = _across_replicas(begin)
        notes = LossNotes(watcher.backend, can_nest=_replicas() == 1)
        with self._noting_new_variables():
            logs, extra = watcher.run(
                step,
                notes,
                batch,
                lambda: self._train_step(batch),
                {"apply": functools.partial(self._apply, step)},
                _custom_step_handlers(notes) if watcher.custom_step else {},
            )
        logs, returned = watcher.take_returned(logs)
        if returned is not None:
            returned = _sum_over_replicas(returned)

        def conclude(replicas: list[tuple[Any, Any]]) -> dict[str, Any]:
            all_logs = [entry for entry, _ in replicas]
            bad = watcher.conclude(step, all_logs, replicas[0][1], late=watcher.custom_step)
            if watcher.plan.guard:
                _run_if(bad, snapshot.restore)
            return watcher.pack(step, bad, None, extra)

        ((key, outputs),) = _across_replicas(conclude, (logs, returned)).items()
        if self.negates:
            outputs["gradients"] = [watcher.backend.times(g, -1) for g in outputs["gradients"]]
        return {key: {**outputs, "logs": logs}}

    @contextlib.contextmanager
    def _noting_new_variables(self) -> Iterator[None]:
        def create(make: Callable[..., Any], **kwargs: Any) -> Any:
            variable = make(**kwargs)
            self.created[id(variable)] = variable.read_value()
            return variable

        watching = tf.executing_eagerly() and _replicas() == 1
        with tf.variable_creator_scope(create) if watching else contextlib.nullcontext():
            yield

    def _apply(
        self, step: Step, original: Callable, optimizer: Any, *args: Any, **kwargs: Any
    ) -> Any:
        arguments = apply_arguments(optimizer, *args, **kwargs)
        if arguments is None:
            return original(optimizer, *args, **kwargs)
        own, variables = arguments
        if not self._watcher.rehearsal:
            optimizers.build(optimizer, variables)
        summed = _sum_over_replicas(own)

        def examine(replicas: list[tuple[list[Tensor], list[Tensor]]]) -> None:
            verdict = step.examine(optimizer, replicas[0][1], variables)

            def apply(gradients: list[Tensor]) -> None:
                original(optimizer, step.clipped(verdict, gradients), variables)

            if self._watcher.rehearsal:
                return
            if len(replicas) == 1:
                _run_if(verdict.proceed, lambda: apply(own))
            else:
                _run_if(
                    verdict.proceed,
                    lambda: _apply_on_replicas(step, verdict, optimizer, apply, replicas),
                )

        return _across_replicas(examine, (own, summed))


def _apply_on_replicas(
    step: Step,
    verdict: Verdict,
    optimizer: Any,
    apply: Callable[[list[Tensor]], None],
    replicas: list[tuple[list[Tensor], list[Tensor]]],
) -> None:
    """Updates from the sums that were measured, so that the optimizer need not sum again."""
    scale = 1.0 if optimizers.is_dynamic_scaler(optimizer) else optimizers.loss_scale(optimizer)
    # Keras clips and unscales before it sums. Then a sum cannot stand in for the shares.
    needs_shares = optimizers.clips(optimizer) or math.frexp(scale or 1.0)[0] != 0.5

    def update(sealed: _Sealed) -> None:
        own, summed = sealed.value
        if needs_shares and tf.is_tensor(verdict.overflow):
            # The scaler checks the first replica only, which must learn of any overflow.
            poison = tf.where(verdict.overflow, np.nan, 1.0)
            own = [g if g is None else step.backend.times(g, poison) for g in own]
        apply(own if needs_shares else summed)

    strategy = tf.distribute.get_strategy()
    sealed = strategy.experimental_distribute_values_from_function(
        lambda context: _Sealed(replicas[context.replica_id_in_sync_group])
    )
    with contextlib.ExitStack() as stack:
        for inner in [] if needs_shares else optimizers.innermost(optimizer):
            internals.private(inner, "_all_reduce_sum_gradients")
            stack.enter_context(internals.shadowed(inner, _all_reduce_sum_gradients=list))
        strategy.extended.call_for_each_replica(update, (sealed,))


def _run_if(condition: Any, action: Callable[[], Any]) -> None:
    def act() -> None:
        action()

    if tf.is_tensor(condition):
        tf.cond(condition, act, lambda: None)
    elif condition:
        act()


def _custom_step_handlers(notes: LossNotes) -> seams.Handlers:
    def gradient(original: Callable, tape: Any, target: Any, *args: Any, **kwargs: Any) -> Any:
        notes.note_objective(target)
        return original(tape, target, *args, **kwargs)

    def call(original: Callable, function: Any, *args: Any, **kwargs: Any) -> Any:
        # An old trace of the user's `tf.function` would bypass the step, and a new one would
        # keep it after the fit. So a copy is traced instead.
        if type(function) is not _Function:
            return original(function, *args, **kwargs)
        if tf.executing_eagerly():
            return function.python_function(*args, **kwargs)
        return original(function._clone(function.python_function), *args, **kwargs)

    return {(tf.GradientTape, "gradient"): gradient, (_Function, "__call__"): call}
