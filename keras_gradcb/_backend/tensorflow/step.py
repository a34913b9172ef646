"""TensorFlow's train step, on one replica or several."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from keras_gradcb._backend.tensorflow.state import TensorFlowRollback
from keras_gradcb._keras import ApplyCall, internals, optimizers
from keras_gradcb._step import InstrumentedStep, StepRun, Tensor, UpdateDecision

_Replica = tuple[ApplyCall, list[Tensor]]  # A replica's call, and the gradients summed over all.
_THREADED = (
    tf.distribute.MirroredStrategy,
    tf.distribute.experimental.CentralStorageStrategy,
    tf.distribute.MultiWorkerMirroredStrategy,
)


def _replicas() -> int:
    return tf.distribute.get_strategy().num_replicas_in_sync


def _merges() -> bool:
    """Whether optimizers use `merge_call`, which cannot run inside a replica's own `cond`.

    Under these strategies they do so even on a single device.
    """
    return _replicas() > 1 or isinstance(tf.distribute.get_strategy(), _THREADED)


@dataclasses.dataclass(eq=False)
class _Opaque:
    """Keeps `merge_call` from taking a value apart."""

    value: Any


def _across_replicas(function: Callable[[list[Any]], Any], value: Any = None) -> Any:
    """Calls `function` once, with each replica's value, and gives all of them its result."""
    if not _merges():
        return function([value])

    def merged(strategy: Any, values: Any) -> _Opaque:
        local = strategy.experimental_local_results(values)
        return _Opaque(function([opaque.value for opaque in local]))

    return tf.distribute.get_replica_context().merge_call(merged, args=(_Opaque(value),)).value


def _sum_over_replicas(gradients: list[Tensor]) -> list[Tensor]:
    if _replicas() == 1:
        return gradients
    present = [gradient for gradient in gradients if gradient is not None]
    sums = iter(tf.distribute.get_replica_context().all_reduce("SUM", present))
    return [None if gradient is None else next(sums) for gradient in gradients]


class TensorFlowStep:
    """The function that Keras compiles in place of `train_step`."""

    def __init__(self, step: InstrumentedStep) -> None:
        self._step = step
        self._train_step = step.model.train_step
        # First values of the variables that an eager step creates, by `id`. A traced step
        # needs none: TensorFlow traces it again once they exist.
        self.created: dict[int, Tensor] = {}

    def flip_signs(self, contents: dict[str, Any]) -> None:
        """Negates the gradients as they leave the step, and again on the host.

        XLA rounds the update differently once a gradient is itself an output. Returning its
        negative keeps training bit-identical. In a step that can be skipped, the `cond` changes
        the rounding anyway.
        """
        plan = self._step.plan
        if self._step.model.jit_compile and not (plan.rollback_rules or plan.is_dry):
            contents["gradients"] = [self._step.ops.times(g, -1) for g in contents["gradients"]]

    @tf.autograph.experimental.do_not_convert
    def run(self, data: tuple[Any, Tensor]) -> Any:
        step = self._step
        batch, settings = data

        def begin(_: list[Any]) -> tuple[StepRun, TensorFlowRollback]:
            self.created.clear()
            run, rollback = step.begin(settings), TensorFlowRollback(step)
            run.read_state = rollback.read
            return run, rollback

        run, rollback = _across_replicas(begin)
        apply = functools.partial(self._apply, run)
        handlers = rollback.handlers() if step.plan.rollback_rules else {}
        with self._noting_new_variables(rollback):
            logs = step.call_train_step(run, batch, self._train_step, apply, handlers)
        logs, returned = step.split_logs(logs)
        if returned is not None:
            returned = _sum_over_replicas(returned)

        def conclude(replicas: list[tuple[Any, Any]]) -> dict[str, Any]:
            is_skipped = step.conclude(run, [logs for logs, _ in replicas], replicas[0][1])
            if tf.is_symbolic_tensor(is_skipped) and step.ops.cond_blocks():
                rollback.restore(where=is_skipped)
            else:
                _run_if(is_skipped, rollback.restore)
            return step.pack(run, None)

        ((key, outputs),) = _across_replicas(conclude, (logs, returned)).items()
        self.flip_signs(outputs)
        return {key: {**outputs, "logs": logs}}

    @contextlib.contextmanager
    def _noting_new_variables(self, rollback: TensorFlowRollback) -> Iterator[None]:
        def create(make: Callable[..., Any], **kwargs: Any) -> Any:
            variable = make(**kwargs)
            self.created[id(variable)] = variable.read_value()
            rollback.note_new_variable()
            return variable

        watching = tf.executing_eagerly() and _replicas() == 1
        with tf.variable_creator_scope(create) if watching else contextlib.nullcontext():
            yield

    def _apply(self, run: StepRun, call: ApplyCall) -> Any:
        if not self._step.plan.is_dry:
            optimizers.build(call.optimizer, call.variables)  # This is not possible in a `cond`.
        merges = _merges()

        def examine(replicas: list[_Replica]) -> Any:
            decision = run.examine(call.optimizer, replicas[0][1], call.variables)

            def apply() -> Any:
                with decision.scaled_rate():
                    if merges:
                        return _apply_on_replicas(decision, replicas)
                    return call.make(decision.scale_gradients(call.gradients))

            return _run_if(decision.proceed, apply)

        return _across_replicas(examine, (call, _sum_over_replicas(call.gradients)))


def _apply_on_replicas(decision: UpdateDecision, replicas: list[_Replica]) -> None:
    """Updates from the sums that were measured, so that the optimizer need not sum again."""
    needs_own = len(replicas) == 1 or _needs_replica_gradients(decision.optimizer)

    def update(opaque: _Opaque) -> None:
        call, summed = opaque.value
        own = call.gradients
        if needs_own and len(replicas) > 1 and tf.is_tensor(decision.overflow):
            # The scaler checks the first replica only, which must learn of any overflow.
            nan_on_overflow = tf.where(decision.overflow, np.nan, 1.0)
            own = [g if g is None else decision.ops.times(g, nan_on_overflow) for g in own]
        call.make(decision.scale_gradients(own if needs_own else summed))

    strategy = tf.distribute.get_strategy()
    opaque = _Opaque(replicas[0])
    if len(replicas) > 1:
        opaque = strategy.experimental_distribute_values_from_function(
            lambda context: _Opaque(replicas[context.replica_id_in_sync_group])
        )
    with contextlib.ExitStack() as stack:
        for inner in [] if needs_own else optimizers.innermost(decision.optimizer):
            stack.enter_context(internals.shadowed(inner, _all_reduce_sum_gradients=list))
        strategy.extended.call_for_each_replica(update, (opaque,))


def _needs_replica_gradients(optimizer: Any) -> bool:
    """Whether it needs each replica's own gradients: Keras clips and unscales before it sums."""
    if optimizers.clips(optimizer) or not optimizers.is_from_keras(optimizer):
        return True
    scale = 1.0 if optimizers.is_dynamic_scaler(optimizer) else optimizers.loss_scale(optimizer)
    # Dividing by a power of two is exact, so there the order does not matter.
    return math.frexp(scale or 1.0)[0] != 0.5


def _run_if(condition: Any, action: Callable[[], Any]) -> Any:
    """Runs the action if the condition holds. In a graph, its result is dropped."""

    def act() -> None:
        action()

    if tf.is_symbolic_tensor(condition):
        return tf.cond(condition, act, lambda: None)
    return action() if condition else None
