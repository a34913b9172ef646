"""PyTorch's train step, eager or under `torch.compile`."""

import contextlib
import functools
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch

from keras_gradcb._backend.protocol import Execution, Runner, StepOutputs
from keras_gradcb._backend.torch.alone import alone
from keras_gradcb._backend.torch.state import Snapshot
from keras_gradcb._keras import internals, optimizers, patches
from keras_gradcb._keras.table import imported
from keras_gradcb._step.examine import Examination
from keras_gradcb._step.instrumented import InstrumentedStep
from keras_gradcb._step.losses import LossNotes
from keras_gradcb._step.state import Foreign, ModelState


class _Step:
    """Runs a `train_step` under a watcher."""

    def __init__(self, watcher: InstrumentedStep, train_step: Callable[[Any], Any]) -> None:
        self._watcher = watcher
        self._train_step = train_step
        self._written_in_place: set[int] = set()
        self._is_first = True

    def run(self, batch: Any, settings: np.ndarray | None, keeps_gradients: bool) -> StepOutputs:
        watcher = self._watcher
        if not (watcher.plan.guard or watcher.dry_run):
            return self._run(batch, settings, keeps_gradients, None)
        snapshot = Snapshot(watcher, self._written_in_place, self._is_first)
        outcome = None
        try:
            with snapshot.watching():
                outcome = self._run(batch, settings, keeps_gradients, snapshot)
        finally:
            missed = snapshot.find_missed()
            if watcher.dry_run or (outcome and outcome.bad):
                snapshot.restore()
        self._is_first = False
        if outcome.bad:
            outcome.unrestored = tuple(variable.path for variable in missed)
            # Not every step clears all of these before its next backward pass.
            for variable in watcher.model.trainable_weights:
                variable.value.grad = None
        return outcome

    def _run(
        self, batch: Any, settings: Any, keeps_gradients: bool, snapshot: Snapshot | None
    ) -> StepOutputs:
        watcher = self._watcher
        step = watcher.begin(settings, snapshot.read if snapshot else list)
        notes = LossNotes(watcher.backend, can_nest=False)

        def backward(original: Callable, loss: Any, *args: Any, **kwargs: Any) -> Any:
            notes.note_objective(loss)
            return original(loss, *args, **kwargs)

        def apply(*args: Any, **kwargs: Any) -> Any:
            with snapshot.unnoted() if snapshot else contextlib.nullcontext():
                return _apply(watcher, step, keeps_gradients, *args, **kwargs)

        handlers: dict[patches.Patch, Callable] = {}
        if watcher.custom_step:
            handlers[torch.Tensor, "backward"] = backward
        if snapshot:
            handlers[torch.nn.functional, "binary_cross_entropy"] = _binary_cross_entropy
            handlers.update(snapshot.handlers())
        train_step = functools.partial(self._train_step, batch)
        logs, extra = watcher.run(step, notes, batch, train_step, {"apply": apply}, handlers)
        logs, returned = watcher.take_returned(logs)
        with torch.no_grad(), np.errstate(all="ignore"):
            bad = watcher.conclude(step, [logs], returned, late=watcher.custom_step)
        return watcher.unpack(watcher.pack(step, bad, logs, extra), batch)


def _binary_cross_entropy(
    original: Callable, input: Any, target: Any, *args: Any, **kwargs: Any
) -> Any:
    """PyTorch raises on a NaN here, in mid-step. Pass it on instead, so that it can be judged."""
    carried = (input + target) * 0
    loss = original(*(t.nan_to_num(0.5, 0.5, 0.5) for t in (input, target)), *args, **kwargs)
    return loss + (carried if loss.shape == carried.shape else carried.sum())


def _apply(
    watcher: InstrumentedStep,
    step: Examination,
    keeps_gradients: bool,
    original: Callable,
    optimizer: Any,
    *args: Any,
    **kwargs: Any,
) -> Any:
    call = optimizers.read_apply(optimizer, args, kwargs)
    gradients, variables = call.gradients, call.variables
    if call.is_void():
        return call.make(original, optimizer, gradients)
    if not watcher.dry_run:
        optimizers.build(optimizer, variables)
    with torch.no_grad(), np.errstate(all="ignore"):
        measured = gradients
        is_kept = keeps_gradients and step.plan.gradients
        # The user's own code may go on to clear or scale them in place.
        if is_kept and (watcher.custom_step or not optimizers.is_from_keras(optimizer)):
            measured = watcher.backend.detached(gradients)
        verdict = step.examine(optimizer, measured, variables)
        if watcher.dry_run or not verdict.proceed:
            return None
        gradients = step.clipped(verdict, gradients)
    return call.make(original, optimizer, gradients)


@functools.cache
def _separate_inductor(custom_step: bool) -> Callable:
    """Dynamo does not notice a replaced method, but keeps each compiler's code apart."""
    return lambda graph, inputs: imported("lookup_backend")("inductor")(graph, inputs)


class TorchRunner(Runner):
    def __init__(self, watcher: InstrumentedStep) -> None:
        self.watcher = watcher
        model, keras_function = watcher.model, watcher.model.train_function
        self.calls_train_function = not watcher.is_compiled
        if watcher.is_compiled:
            compiler = _separate_inductor(watcher.custom_step)
            self.step = _Step(watcher, torch.compile(model.train_step, backend=compiler))
        else:
            self.step = _Step(watcher, lambda batch: keras_function([batch]))


class TorchExecution(Execution):
    def __init__(self, runner: TorchRunner, batches: Iterable[Any]) -> None:
        self.runner = runner
        self._batches = iter(batches)

    def next_batch(self) -> Any:
        return next(self._batches)

    def run(self, batch: Any, settings: np.ndarray | None, keeps_gradients: bool) -> StepOutputs:
        return self.runner.step.run(batch, settings, keeps_gradients)


def make_dry_run(watcher: InstrumentedStep, batch: Any) -> Callable[[Any, np.ndarray], StepOutputs]:
    model = watcher.model
    spare = internals.spare_loss(model)
    with alone(), internals.shadowed(model, **spare):
        _build(watcher, batch)
    step = _Step(watcher, model.train_step)

    def run(batch: Any, settings: np.ndarray) -> StepOutputs:
        parameters = [variable.value for variable in model.trainable_weights]
        gradients = [parameter.grad for parameter in parameters]
        modes = {module: module.training for module in model.modules()}
        try:
            for parameter in parameters:
                parameter.grad = None
            model.train(watcher.training)
            with alone(), internals.shadowed(model, **spare), torch.enable_grad():
                return step.run(batch, settings, keeps_gradients=True)
        finally:
            for parameter, gradient in zip(parameters, gradients, strict=True):
                parameter.grad = gradient
            for module, mode in modes.items():
                vars(module)["training"] = mode

    return run


def _build(watcher: InstrumentedStep, batch: Any) -> None:
    """To find shapes Keras may run a wrapped module for real, and `fit` is going to do so again."""
    state = ModelState(watcher.model)
    snapshot = Snapshot(watcher, set(), is_first=True)
    with contextlib.ExitStack() as stack:
        if all(layer.built for layer in state.layers):
            stack.enter_context(watcher.backend.preserving_generators())
        buffers = [item for item in state.forward if isinstance(item, Foreign)]
        stack.enter_context(watcher.backend.preserving(buffers))
        stack.callback(snapshot.restore)
        with snapshot.watching():
            internals.build_symbolically(watcher.model, batch)
