"""The arguments of a `fit`: its data, its length and its callbacks."""

import contextlib
import copy
import functools
import inspect
import io
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np

from keras_gradcb._analysis.data import read_batches
from keras_gradcb._analysis.generators import preserving_generators
from keras_gradcb._analysis.rows import Table
from keras_gradcb._keras import imported, internals
from keras_gradcb._step import Batch
from keras_gradcb._utils import arguments

_PARAMETERS = inspect.signature(keras.Model.fit).parameters
_NAMES = [name for name in _PARAMETERS if name not in ("self", "verbose")]
_MOST_EPOCHS = 1000  # For which a schedule is read.


@dataclass
class Source:
    """The training or the validation data, as the user gave it.

    Attributes:
        name: The argument of `fit` that holds it.
        preprocess: What a KerasHub task does to the data before its model gets it.
        most_batches: How many batches `fit` reads of it, if not all.
    """

    name: str
    x: Any
    y: Any
    sample_weight: Any
    class_weight: Any = None
    preprocess: Callable[..., Any] | None = None
    most_batches: int | None = None

    @functools.cached_property
    def table(self) -> Table | None:
        return Table.of(self.x, self.y, self.sample_weight)

    @property
    def is_one_shot(self) -> bool:
        return inspect.isgenerator(self.x)

    def take(self, rows: np.ndarray, size: int | None = None, on_host: bool = False) -> list[Batch]:
        """These rows of its `table`, in batches of `size` or else as one."""
        assert self.table
        x, y, weights = self.table.take(rows)
        if self.preprocess:
            plain = keras.tree.map_structure(_without_pandas, (x, y, weights))
            with preserving_generators():
                x, y, weights = keras.utils.unpack_x_y_sample_weight(self.preprocess(*plain))
        size = size or len(rows)
        with read_batches(x, y, weights, size, self.class_weight, on_host) as (batches, _):
            return list(batches)

    @contextlib.contextmanager
    def batches(self, size: int, on_host: bool = False) -> Iterator[Iterator[Batch]]:
        """The batches of data that is no `table`, from the first on."""
        x = self.x.map(self.preprocess) if self.preprocess and hasattr(self.x, "map") else self.x
        data = x, self.y, self.sample_weight
        with read_batches(*data, size, self.class_weight, on_host) as (batches, _):
            yield batches


class FitArguments:
    """What `fit` makes of its arguments.

    Attributes:
        training: The training data, less what `validation_split` holds out.
        validation: The validation data, or `None`.
        batch_size: That of `fit`.
        shuffles: Whether `fit` shuffles the rows of arrays, and the batches of a `PyDataset`.
        is_split: Whether `validation_split` held out the last rows.
        epochs: The numbers of the epochs to run. Empty if `epochs` was not given.
        callbacks: The callbacks, which are only ever read.
    """

    def __init__(self, model: keras.Model, given: dict[str, Any], is_running: bool = False) -> None:
        if unknown := [name for name in given if name not in _NAMES]:
            raise TypeError(f"`fit` has no argument `{unknown[0]}`. It takes {', '.join(_NAMES)}.")
        data = tuple(from_lists(given.get(name)) for name in ("x", "y", "sample_weight"))
        held_out, share = given.get("validation_data"), given.get("validation_split")
        self.is_split = bool(share) and (held_out is None or is_running)
        if share and held_out is None:
            arguments.number("validation_split", share, maximum=1)
            data, held_out = imported("train_validation_split")(data, share)
        # In a running fit, a task has already preprocessed its data.
        preprocess = None if is_running else _preprocessing(model, data[0])
        self.training = Source(
            "x", data[0], data[1], data[2], given.get("class_weight"), preprocess
        )
        self.validation = None
        if held_out is not None:
            x, y, weights = map(from_lists, keras.utils.unpack_x_y_sample_weight(held_out))
            preprocess, steps = _preprocessing(model, x), given.get("validation_steps")
            self.validation = Source("validation_data", x, y, weights, None, preprocess, steps)
        self.batch_size = given.get("batch_size") or 32
        # A task turns arrays into a dataset, and `fit` shuffles no dataset.
        self.shuffles = given.get("shuffle", True) not in (False, None, "batch")
        self.shuffles &= not hasattr(model, "preprocess_samples")
        self.epochs = range(given.get("initial_epoch", 0), given.get("epochs", 0))
        self.callbacks = flattened(given.get("callbacks"))
        self._steps_per_epoch = given.get("steps_per_epoch")

    @classmethod
    def of_running_fit(cls, model: keras.Model) -> "FitArguments | None":
        """`None` outside Keras' own `fit`."""
        given = {name: internals.fit_variable(model, name) for name in _NAMES}
        return None if given["x"] is None else cls(model, given, is_running=True)

    @property
    def steps(self) -> int:
        """The steps of the whole fit, or 0 if that is not known."""
        x, table = self.training.x, self.training.table
        if self._steps_per_epoch:
            return self._steps_per_epoch * len(self.epochs)
        with contextlib.suppress(TypeError, NotImplementedError):  # Data may have no length.
            return len(self.epochs) * (
                math.ceil(table.length / self.batch_size) if table else len(x)
            )
        return 0

    def callback(self, kind: type) -> Any:
        """The last callback of a class, or `None`."""
        return next((each for each in reversed(self.callbacks) if isinstance(each, kind)), None)

    def scheduled_rates(self, model: keras.Model, rate: float) -> list[float]:
        """The rate that a `LearningRateScheduler` would set for each epoch, from this one on.

        Empty if its function fails, as one does that looks at the losses of a running fit.
        """
        scheduler, rates = self.callback(keras.callbacks.LearningRateScheduler), []
        quiet = contextlib.redirect_stdout(io.StringIO())
        with contextlib.suppress(Exception), preserving_generators(), quiet:
            # A copy, as an object may count its calls.
            schedule = scheduler and copy.deepcopy(scheduler.schedule, {id(model): model})
            for epoch in (self.epochs or range(1))[:_MOST_EPOCHS] if schedule else ():
                try:
                    rate = schedule(epoch, rate)
                except TypeError:  # Keras also takes a function of the epoch alone.
                    rate = schedule(epoch)
                rates.append(rate := float(rate))
            return rates
        return []


def from_lists(data: Any) -> Any:
    """Turns lists of numbers or strings into arrays. A list of arrays is several inputs."""
    if isinstance(data, dict):
        return {key: from_lists(value) for key, value in data.items()}
    leaves = keras.tree.flatten(data[:1]) if isinstance(data, list | tuple) else []
    return np.asarray(data) if leaves and all(map(np.isscalar, leaves)) else data


def _without_pandas(array: Any) -> Any:
    return array.to_numpy() if hasattr(array, "iloc") else array


def _preprocessing(model: keras.Model, x: Any) -> Callable[..., Any] | None:
    """That of a KerasHub task, unless the data already has the keys that its model takes."""
    if getattr(model, "preprocessor", None) is None or not hasattr(model, "preprocess_samples"):
        return None
    inputs = keras.utils.unpack_x_y_sample_weight(getattr(x, "element_spec", (x,)))[0]
    wanted = getattr(model, "input", None)
    is_done = isinstance(inputs, dict) and isinstance(wanted, dict) and set(inputs) == set(wanted)
    return None if is_done else model.preprocess_samples


def flattened(callbacks: Any) -> list[Any]:
    if isinstance(callbacks, keras.callbacks.CallbackList):
        return flattened(callbacks.callbacks)
    if isinstance(callbacks, list | tuple):
        return [callback for each in callbacks for callback in flattened(each)]
    return [] if callbacks is None else [callbacks]
