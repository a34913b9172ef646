"""How a backend runs the instrumented step inside `fit`."""

import abc
from typing import Any

import keras
import numpy as np

from keras_gradcb._step.instrumented import InstrumentedStep
from keras_gradcb._step.records import Batch, StepOutputs, Tensor

Settings = np.ndarray | None  # A row of numbers for each of the plan's rules, if any takes some.


class Runner(abc.ABC):
    """The compiled functions for one model and plan."""

    step: InstrumentedStep
    calls_train_function = False  # The model's own. Otherwise one is made from `train_step`.

    @abc.abstractmethod
    def open(self, *args: Any) -> "Execution":
        """Takes the arguments of `train_function`."""


class Execution(abc.ABC):
    """The batches that one call of `train_function` is to run: `steps_per_execution` at most."""

    runner: Any  # Exchanged between two batches when the plan changes.
    can_fuse = False
    is_eager = True

    @abc.abstractmethod
    def next_batch(self) -> Batch:
        """Raises `StopIteration` if there is none."""

    @abc.abstractmethod
    def run(self, batch: Batch, settings: Settings, keeps_gradients: bool) -> StepOutputs: ...

    def run_fused(self, limit: int) -> tuple[list[StepOutputs], Batch]:
        """Runs up to `limit` batches without the host. One that is withheld is the last, and is
        returned too."""
        raise NotImplementedError

    def whole(self, batch: Batch) -> Batch:
        """A batch with its replicas' shares put together."""
        return batch

    def prepare(self, batch: Batch, settings: Settings) -> None:  # noqa: B027
        """Has an unbuilt model create its variables, if that is possible ahead of the step."""

    def first_value(self, variable: keras.Variable) -> Tensor | None:
        """The value before the update, for a variable that the last step created."""
        return None

    def value_of(self, variable: keras.Variable) -> Tensor:
        """A variable's current value, without the cost of a `sync`."""
        return variable.value

    def result(self, logs: Any) -> Any:
        """What `train_function` returns."""
        return logs
