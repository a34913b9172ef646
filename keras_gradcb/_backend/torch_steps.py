"""PyTorch's train step, eager or under `torch.compile`."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch

from keras_gradcb._backend import internals, optimizers, seams
from keras_gradcb._backend.losses import LossNotes
from keras_gradcb._backend.protocol import Group, Outcome
from keras_gradcb._backend.step import Step
from keras_gradcb._backend.watcher import Watcher, apply_arguments


def mark_random_state() -> Callable[[], None]:
    """Returns a function that rewinds PyTorch's generators, which unseeded dropout draws from."""
    modules = [torch, torch.cuda] if torch.cuda.is_initialized() else [torch]
    states = [module.get_rng_state() for module in modules]

    def rewind() -> None:
        for module, state in zip(modules, states, strict=True):
            module.set_rng_state(state)

    return rewind


def _run(watcher: Watcher, train_step: Callable[[], Any], batch: Any, controls: Any) -> Outcome:
    checked, others = watcher.restorable()
    values = [variable.value for variable in [*checked, *others]]
    with torch.no_grad():
        before = [value.clone() for value in values]
    rewind = mark_random_state() if watcher.plan.rewind_seeds else None
    step = watcher.begin(
        controls,
        lambda: [(v, [old], [new]) for v, old, new in zip(checked, before, values, strict=False)],
    )
    notes = LossNotes(watcher.backend, can_nest=False)

    def backward(original: Callable, loss: Any, *args: Any, **kwargs: Any) -> Any:
        notes.note_objective(loss)
        return original(loss, *args, **kwargs)

    handlers: dict[seams.Seam, Callable] = {}
    if watcher.custom_step:
        handlers[torch.Tensor, "backward"] = backward
    if watcher.plan.guard or watcher.rehearsal:
        handlers[torch.nn.functional, "binary_cross_entropy"] = _binary_cross_entropy
    logs, extra = watcher.run(
        step,
        notes,
        batch,
        train_step,
        {"apply": functools.partial(_apply, watcher, step)},
        handlers,
    )
    logs, returned = watcher.take_returned(logs)
    with torch.no_grad(), np.errstate(all="ignore"):
        bad = watcher.conclude(step, [logs], returned, late=watcher.custom_step)
        if bad:
            for value, old in zip(values, before, strict=True):
                value.copy_(old)
            # Not every step clears all of these before its next backward pass.
            for variable in watcher.model.trainable_weights:
                variable.value.grad = None
            if rewind:
                rewind()
    return watcher.unpack(watcher.pack(step, bad, logs, extra), batch)


def _binary_cross_entropy(
    original: Callable, input: Any, target: Any, *args: Any, **kwargs: Any
) -> Any:
    """PyTorch raises on a NaN here, in mid-step. Pass it on instead, so that it can be judged."""
    carried = (input + target) * 0
    loss = original(*(t.nan_to_num(0.5, 0.5, 0.5) for t in (input, target)), *args, **kwargs)
    return loss + (carried if loss.shape == carried.shape else carried.sum())


def _apply(
    watcher: Watcher, step: Step, original: Callable, optimizer: Any, *args: Any, **kwargs: Any
) -> Any:
    arguments = apply_arguments(optimizer, *args, **kwargs)
    if arguments is None:
        return original(optimizer, *args, **kwargs)
    gradients, variables = arguments
    if not watcher.rehearsal:
        optimizers.build(optimizer, variables)
    with torch.no_grad(), np.errstate(all="ignore"):
        measured = gradients
        if watcher.custom_step and step.plan.gradients:
            measured = watcher.backend.detached(gradients)
        verdict = step.examine(optimizer, measured, variables)
        if watcher.rehearsal or not verdict.proceed:
            return None
        gradients = step.clipped(verdict, gradients)
    return original(optimizer, gradients, variables)


@functools.cache
def _separate_inductor(custom_step: bool) -> Callable:
    """Dynamo does not notice a replaced method, but keeps each compiler's code apart."""
    return lambda graph, inputs: torch._dynamo.lookup_backend("inductor")(graph, inputs)


def make_step(watcher: Watcher) -> Callable[[Any], Any]:
    model, keras_function = watcher.model, watcher.model.train_function
    if model.jit_compile and not model.run_eagerly:
        return torch.compile(model.train_step, backend=_separate_inductor(watcher.custom_step))
    return lambda batch: keras_function([batch])


class TorchGroup(Group):
    def __init__(self, watcher: Watcher, train_step: Callable, batches: Iterable[Any]) -> None:
        self._watcher = watcher
        self._train_step = train_step
        self._batches = iter(batches)

    def next_batch(self) -> Any:
        return next(self._batches)

    def run(self, batch: Any, controls: np.ndarray | None) -> Outcome:
        return _run(self._watcher, lambda: self._train_step(batch), batch, controls)


def make_rehearsal(watcher: Watcher, batch: Any) -> Callable[[Any, np.ndarray], Outcome]:
    model = watcher.model
    spare = internals.spare_loss(model)
    with internals.shadowed(model, **spare):
        internals.build_symbolically(model, batch)

    def run(batch: Any, controls: np.ndarray) -> Outcome:
        parameters = [variable.value for variable in model.trainable_weights]
        gradients = [parameter.grad for parameter in parameters]
        modes = {module: module.training for module in model.modules()}
        try:
            for parameter in parameters:
                parameter.grad = None
            model.train(watcher.training)
            # Without the DDP wrapper, which would wait for the other processes.
            with internals.shadowed(model, ddp_model=None, **spare), torch.enable_grad():
                return _run(watcher, lambda: model.train_step(batch), batch, controls)
        finally:
            for parameter, gradient in zip(parameters, gradients, strict=True):
                parameter.grad = gradient
            for module, mode in modes.items():
                vars(module)["training"] = mode

    return run
