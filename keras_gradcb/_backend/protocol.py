"""What a backend provides. The logic that uses it is written once, in `step` and above."""

import abc
import contextlib
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import ModuleType
from typing import TYPE_CHECKING, Any

import keras
import numpy as np

from keras_gradcb._step.row import STEP_BAD, RowFormat

if TYPE_CHECKING:
    from keras_gradcb._step.instrumented import InstrumentedStep
    from keras_gradcb._step.state import Foreign

Tensor = Any


@dataclasses.dataclass(slots=True)
class StepOutputs:
    """What one batch left behind."""

    logs: Any
    layout: RowFormat
    row: np.ndarray
    gradients: Iterable[Tensor] = ()  # May be computed only as they are read.
    extra: Any = None
    batch: Any = None  # Certain to be set only if the batch was bad.
    unrestored: tuple[str, ...] = ()  # Weights that a bad batch wrote, unseen until too late.

    @property
    def bad(self) -> bool:
        return bool(self.row[STEP_BAD])


class Holder:
    """Holds a tensor for later in the step. Subclasses carry it out of a `cond` or a loop."""

    value: Tensor = None

    def read(self) -> Tensor:
        return self.value

    def write(self, value: Tensor) -> None:
        self.value = value

    def take(self) -> Tensor:
        """The last read of a step, which leaves the holder ready for the next."""
        return self.read()


class Runner:
    """A backend's compiled functions for one model and plan."""

    watcher: "InstrumentedStep"
    calls_train_function = False  # The model's own. Otherwise one is made from `train_step`.


class Execution(abc.ABC):
    """The batches that one call of `train_function` is to run."""

    runner: Any  # May be exchanged between two batches.
    can_fuse = False
    is_eager = True

    @abc.abstractmethod
    def next_batch(self) -> Any:
        """Raises `StopIteration` if there is none."""

    @abc.abstractmethod
    def run(self, batch: Any, settings: np.ndarray | None, keeps_gradients: bool) -> StepOutputs:
        """Without `keeps_gradients`, the outcome's gradients are not going to be read."""

    def run_fused(self, limit: int) -> list[StepOutputs]:
        """Runs what is left of `limit` batches without the host, and none after a bad one."""
        raise NotImplementedError

    def whole(self, batch: Any) -> Any:
        """A batch with its replicas' shares put together."""
        return batch

    def prepare(self, batch: Any, settings: np.ndarray | None) -> None:  # noqa: B027
        """Has an unbuilt model create its variables, if that is possible ahead of the step."""

    def first_value(self, variable: Any) -> Tensor | None:
        """The value before the update, for a variable that the last step created."""
        return None

    def value_of(self, variable: Any) -> Tensor:
        """A variable's current value, without the cost of a `sync`."""
        return variable.value

    def result(self, logs: Any) -> Any:
        """What `train_function` returns."""
        return logs


class Backend(abc.ABC):
    # The NumPy-like namespace for the small vectors that `gather` returns.
    xp: ModuleType = keras.ops
    # Whether state is passed around as values, which may be spread over several processes.
    is_stateless = False
    # Whether the host is free during a step. If so, a `Execution` may get a `Lookahead` to fill.
    is_asynchronous = False
    # Whether keeping a variable's value takes a copy. If so, the backend's dry run puts back the
    # weights that it writes, and the others are left alone.
    writes_in_place = False

    # Inside the step

    def scope(self) -> Any:
        """A token for the trace that is running. It differs inside a `cond`, loop or `jit`."""
        return None

    def nested_holder(self, outer_scope: Any, like: Tensor) -> Holder:
        """A holder of zeros that is written in the current scope and read in `outer_scope`."""
        raise NotImplementedError

    def cond(self, condition: Tensor, then: Callable[[], Any], otherwise: Callable[[], Any]) -> Any:
        return keras.ops.cond(condition, then, otherwise)

    @abc.abstractmethod
    def as_gradient(self, value: Any) -> Tensor:
        """A plain or sparse tensor of at least 32 bits, outside any autograd graph."""

    def detached(self, gradients: Sequence[Tensor]) -> list[Tensor]:
        """Gradients that stay as they are, even if their owner clears them in place."""
        return list(gradients)

    @abc.abstractmethod
    def times(self, gradient: Tensor, factor: Any) -> Tensor:
        """A product that keeps the gradient's type and sparsity."""

    def dense(self, gradient: Tensor) -> Tensor:
        return gradient

    @abc.abstractmethod
    def sums_of_squares(self, gradients: Sequence[Tensor]) -> list[Tensor]:
        """One scalar a gradient, with repeated sparse rows summed first."""

    def rescaled_squares(
        self, gradients: Sequence[Tensor], squares: Tensor, factors: Tensor
    ) -> Tensor:
        """What the vector `squares` would be with each gradient multiplied by its factor."""
        shifted = list(map(self.times, gradients, self.unstack(factors)))
        return self.gather(self.sums_of_squares(shifted))[0]

    @abc.abstractmethod
    def taints(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """One scalar a tensor, which is finite just if the whole tensor is."""

    def gather(self, *groups: Sequence[Any]) -> list[Tensor]:
        """Each group of scalars as an `xp` vector that is the same in every process."""
        return [self.join(group) for group in groups]

    @abc.abstractmethod
    def join(self, parts: Sequence[Any]) -> Tensor:
        """Scalars, flags and `xp` vectors as one vector of their widest float type."""

    def unstack(self, vector: Tensor) -> list[Tensor]:
        return list(vector)

    def count_rows(self, tensor: Tensor) -> Any:
        return tensor.shape[0]

    # Around the step

    @abc.abstractmethod
    def make_runner(self, watcher: "InstrumentedStep") -> Runner: ...

    @abc.abstractmethod
    def open_execution(self, runner: Any, *args: Any) -> Execution:
        """Opens the batches in the arguments of `train_function`."""

    @abc.abstractmethod
    def make_dry_run(
        self, watcher: "InstrumentedStep", batch: Any, compiled: bool
    ) -> Callable[[Any, np.ndarray], StepOutputs]:
        """Builds the model for `batch`. The result runs a step without its update."""

    @abc.abstractmethod
    def batches(self, adapter: Any) -> Iterable[Any]:
        """The batches of a Keras data adapter, as `train_step` gets them."""

    def compile(
        self, function: Callable[..., Any], reads: Sequence[Any] = (), consumes: int = 0
    ) -> Callable[..., Any]:
        """Compiles a function of tensors that may also read the variables in `reads`.

        The caller gives up its first `consumes` arguments, so results may take their memory.
        """
        return function

    @abc.abstractmethod
    def is_tracing(self) -> bool: ...

    def sync(self, model: Any) -> None:  # noqa: B027
        """Makes the model's variables hold their current values."""

    @abc.abstractmethod
    def copy(self, variable: Any) -> Tensor:
        """A variable's value that later updates leave alone."""

    def foreign_state(self, layer: Any) -> Iterable["Foreign"]:
        """State on a layer that Keras does not know of."""
        return ()

    @contextlib.contextmanager
    def preserving(self, variables: Sequence[Any]) -> Iterator[None]:
        """Puts the variables back after a dry run."""
        # A dry run donates no buffers.
        values = [v.value if self.is_stateless else self.copy(v.value) for v in variables]
        try:
            yield
        finally:
            for variable, value in zip(variables, values, strict=True):
                variable.assign(value)

    def preserving_generators(self) -> contextlib.AbstractContextManager:
        """Leaves the framework's own random state as it was."""
        return contextlib.nullcontext()

    @abc.abstractmethod
    def to_numpy(self, tensor: Tensor) -> np.ndarray:
        """A dense array, which may share memory with the tensor. Every transfer goes here."""

    @abc.abstractmethod
    def on_host(self, tensor: Tensor) -> bool:
        """Whether `to_numpy` is free for this tensor."""

    @abc.abstractmethod
    def bincount(self, indices: Tensor, bins: int) -> Tensor:
        """Counts on the device."""

    def count_processes(self) -> int:
        return 1

    def is_first_process(self) -> bool:
        return True

    def check_numerics(self, norms: Sequence[float], message: str) -> Exception | None:
        """The framework's own error for non-finite numbers, if it has one."""
        return None

    def write_remote(self, directory: str, name: str, content: bytes) -> None:
        """Writes a whole file through TensorBoard's file layer, without importing TensorFlow."""
        from tensorboard.compat.tensorflow_stub.io import gfile

        gfile.makedirs(directory)
        with gfile.GFile(f"{directory}/{name}", "wb") as file:
            file.write(content)
