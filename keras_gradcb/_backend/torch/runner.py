"""Runs PyTorch's train step, eagerly or under `torch.compile`, one batch at a time."""

import contextlib
import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from keras_gradcb._backend.protocol import Runner, Settings
from keras_gradcb._backend.torch.state import TorchRollback
from keras_gradcb._keras import ApplyCall, imported, optimizers, patches
from keras_gradcb._step import Batch, Flag, InstrumentedStep, Packed, StepOutputs, StepRun


def make_runner(step: InstrumentedStep) -> Runner:
    if step.is_compiled:
        compile = torch.compile(backend=_separate_inductor(step.is_custom))
        # Deciding on the host breaks the graph at `apply`, so the update is compiled on its own.
        update = compile(lambda make, gradients: make(gradients))
        return TorchRunner(step, compile(step.model.train_step), update)
    train_function = step.model.train_function
    return TorchRunner(step, lambda batch: train_function([batch]))


@functools.cache
def _separate_inductor(custom_step: bool) -> Callable:
    """Inductor under a new identity, so that Dynamo reuses no code compiled without our patches."""
    return lambda graph, inputs: imported("lookup_backend")("inductor")(graph, inputs)


class TorchRunner(Runner):
    """`update(make, gradients)` makes an optimizer's call, and may be compiled."""

    def __init__(
        self, step: InstrumentedStep, train_step: Callable, update: Callable = operator.call
    ) -> None:
        self.step, self.calls_train_function = step, not step.is_compiled
        self._train_step, self._update = train_step, update
        self._written_in_place: set[int] = set()
        self._is_first = True

    def run(self, execution: Any, batch: Batch, settings: Settings, keeps: bool) -> StepOutputs:
        step, plan = self.step, self.step.plan
        if not (plan.rollback_rules or plan.is_dry):
            return step.unpack(self._run(batch, settings, keeps, None)[0], keeps)
        rollback, is_skipped = TorchRollback(step, self._written_in_place, self._is_first), False
        handlers = step.ops.lenient_losses(plan.is_dry) | rollback.handlers()
        try:
            with rollback.watching(), patches.intercept(handlers):
                packed, is_skipped = self._run(batch, settings, keeps, rollback)
        finally:
            missed = rollback.find_missed()
            if plan.is_dry or is_skipped:
                rollback.restore()
        self._is_first = False
        # A custom step may not clear every `.grad`, and the next would add to a NaN in it.
        for variable in step.model.trainable_weights if is_skipped else ():
            variable.value.grad = None
        return step.unpack(packed, keeps, [variable.path for variable in missed])

    def _run(
        self, batch: Batch, settings: Settings, keeps: bool, rollback: TorchRollback | None
    ) -> tuple[Packed, Flag]:
        step, run = self.step, self.step.begin(settings)
        if rollback:
            run.read_state = rollback.read

        def apply(call: ApplyCall) -> Any:
            with rollback.ignoring_writes() if rollback else contextlib.nullcontext():
                return self._apply(run, call, keeps)

        logs = step.call_train_step(run, batch, self._train_step, apply, {})
        logs, returned = step.split_logs(logs)
        with torch.no_grad(), np.errstate(all="ignore"):
            is_skipped = step.conclude(run, [logs], returned)
        return step.pack(run, logs), is_skipped

    def _apply(self, run: StepRun, call: ApplyCall, keeps: bool) -> Any:
        if not self.step.plan.is_dry:
            optimizers.build(call.optimizer, call.variables)
        with torch.no_grad(), np.errstate(all="ignore"):
            measured = call.gradients
            # A user's step or optimizer may go on to change the gradients in place.
            if keeps and (self.step.is_custom or not optimizers.is_from_keras(call.optimizer)):
                measured = run.ops.detached(measured)
            decision = run.examine(call.optimizer, measured, call.variables)
            if not decision.proceed:
                return None
            gradients = decision.scale_gradients(call.gradients)
        if not decision.rate_factors:
            return self._update(call.make, gradients)
        with decision.scaled_rate():  # Not compiled, as that would start over for each new factor.
            return call.make(gradients)
