"""Feeds PyTorch's train step, one batch at a time as Keras does."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch

from keras_gradcb._backend.protocol import Execution, Runner, Settings
from keras_gradcb._backend.torch.step import TorchStep
from keras_gradcb._keras.table import imported
from keras_gradcb._step.instrumented import InstrumentedStep
from keras_gradcb._step.records import Batch, StepOutputs


@functools.cache
def _separate_inductor(custom_step: bool) -> Callable:
    """Dynamo does not notice a replaced method, but keeps each compiler's code apart."""
    return lambda graph, inputs: imported("lookup_backend")("inductor")(graph, inputs)


class TorchRunner(Runner):
    def __init__(self, step: InstrumentedStep) -> None:
        self.step = step
        model, keras_function = step.model, step.model.train_function
        self.calls_train_function = not step.is_compiled
        if step.is_compiled:
            compiler = _separate_inductor(step.is_custom)
            self.torch_step = TorchStep(step, torch.compile(model.train_step, backend=compiler))
        else:
            self.torch_step = TorchStep(step, lambda batch: keras_function([batch]))

    def open(self, *args: Any) -> Execution:
        return TorchExecution(self, *args)


class TorchExecution(Execution):
    def __init__(self, runner: TorchRunner, batches: Iterable[Any]) -> None:
        self.runner = runner
        self._batches = iter(batches)

    def next_batch(self) -> Batch:
        return next(self._batches)

    def run(self, batch: Batch, settings: Settings, keeps_gradients: bool) -> StepOutputs:
        return self.runner.torch_step.run(batch, settings, keeps_gradients)


make_runner = TorchRunner
