"""Reads batches from any data that `fit` takes, and converts them between tensors and arrays."""

import contextlib
import inspect
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import Any

import keras
import numpy as np

from keras_gradcb._analysis.generators import preserving_generators
from keras_gradcb._backend import backend, backend_module
from keras_gradcb._keras import internals
from keras_gradcb._step import Batch

_INFINITE = -1  # `tf.data.INFINITE_CARDINALITY`
_DEFAULT_BATCH_SIZE = 32  # As in `fit`.
_NO_DATA = "The data must hold at least one sample. Received: x with none"


def check_model(model: keras.Model) -> None:
    """Raises unless `model` is a compiled Keras 3 model that has its weights."""
    internals.refuse_keras_2(model)
    if not hasattr(model, "train_step"):
        raise TypeError(f"`model` must be a Keras model. Received: model={model!r}")
    if not model.compiled:
        raise ValueError(
            "`model` must be compiled, as its loss defines the gradients. Call "
            f"`model.compile(loss=...)` first. Received: model={model!r}"
        )
    backend().sync(model)
    if any(internals.native(weight) is None for weight in model.trainable_weights):
        raise ValueError(
            "`model` has lost its weights, as happens on JAX when a step of `fit` raises. Build it "
            f"again, and pass it before training it. Received: model={model!r}"
        )


def is_endless(x: Any) -> bool:
    """Whether the data says that it never ends. A generator cannot tell."""
    if isinstance(x, keras.utils.PyDataset):
        return x.num_batches is None
    return hasattr(x, "element_spec") and hasattr(x, "cardinality") and x.cardinality() == _INFINITE


@contextlib.contextmanager
def _preserving_loader(x: Any) -> Iterator[None]:
    """Puts back the `torch.Generator`s that a `DataLoader` and its sampler were given."""
    with contextlib.ExitStack() as stack:
        for owner in x, getattr(x, "sampler", None):
            if hasattr(generator := getattr(owner, "generator", None), "set_state"):
                stack.callback(generator.set_state, generator.get_state())  # type: ignore[union-attr]
        yield


def _not_empty(batches: Iterable[Batch]) -> Generator[Batch, None, None]:
    """Passes the batches on, and raises if there were none."""
    # Not `yield from`, which would close the user's generator along with this one.
    batch = None
    for batch in batches:  # noqa: UP028
        yield batch
    if batch is None:
        raise ValueError(_NO_DATA)


@contextlib.contextmanager
def read_batches(
    x: Any,
    y: Any,
    sample_weight: Any,
    batch_size: int | None,
    class_weight: Any = None,
    on_host: bool = False,
) -> Iterator[tuple[Iterator[Batch], int | None]]:
    """The batches of any data that `fit` takes, in order, and their number if it is known.

    Without a `batch_size`, arrays are one batch. The random generators are left as they were.
    Batches are as `train_step` gets them, or with `on_host` are NumPy's, which is quicker.
    """
    if x is None:
        raise ValueError("`x` must be data that `fit` takes. Received: x=None")
    if inspect.isgenerator(x):
        x = _not_empty(x)
    shapes = [getattr(leaf, "shape", None) for leaf in keras.tree.flatten(x)]
    sizes = [shape[0] for shape in shapes if shape is not None and len(shape)]
    if not shapes or 0 in sizes:
        raise ValueError(_NO_DATA)
    batch_size = batch_size or max(sizes, default=_DEFAULT_BATCH_SIZE)
    # Starting a PyTorch loader draws a random number, and so does a dataset that augments.
    reading = internals.data_adapter(x, y, sample_weight, batch_size, class_weight)
    with preserving_generators(), _preserving_loader(x), reading as adapter:
        if adapter.num_batches == 0:
            raise ValueError(_NO_DATA)
        read = type(adapter).get_numpy_iterator if on_host else backend_module("dry_run").batches
        # Closing ends a thread that reads ahead, and would go on drawing random numbers.
        # TensorFlow's ends only with its iterator, so no variable here may hold that.
        with contextlib.closing(_not_empty(read(adapter))) as batches:
            yield batches, adapter.num_batches


def first_batch(model: keras.Model, x: Any, y: Any, weights: Any, size: int | None = None) -> Batch:
    """Checks the model, and reads one batch for it. Without a `size`, arrays are taken whole."""
    check_model(model)
    with read_batches(x, y, weights, size) as (batches, _):
        return next(batches)


def float_arrays(structure: Any) -> list[np.ndarray]:
    """The float tensors in a nested structure, as `widened` arrays."""
    leaves = [leaf for leaf in keras.tree.flatten(structure) if hasattr(leaf, "dtype")]
    return [widened(backend().to_numpy(x)) for x in leaves if keras.backend.is_float_dtype(x.dtype)]


def widened(array: np.ndarray) -> np.ndarray:
    """Keeps float32 and float64, and casts any other type, such as bfloat16, to float32."""
    return array if array.dtype in (np.float32, np.float64) else array.astype(np.float32)


def as_numpy(batch: Batch) -> tuple[Any, Any, Any] | None:
    """A copy of a batch as `(x, y, sample_weight)`. One of another form is all `x`."""
    if batch is None:
        return None
    arrays = copy_to_host(batch)
    is_x_y_weights = isinstance(arrays, list | tuple) and len(arrays) <= 3
    return keras.utils.unpack_x_y_sample_weight(arrays) if is_x_y_weights else (arrays, None, None)


def copy_to_host(batch: Batch) -> Batch:
    """A batch of the same structure, with a NumPy copy of each tensor."""
    return map_tensors(lambda tensor: np.array(backend().to_numpy(tensor)), batch)


def as_tensors(batch: Batch) -> Batch:
    """Undoes `copy_to_host`."""

    def convert(leaf: Any) -> Any:
        if not isinstance(leaf, np.ndarray):
            return leaf
        return keras.ops.convert_to_tensor(leaf, "string" if leaf.dtype.kind in "OS" else None)

    return map_tensors(convert, batch)


def map_tensors(function: Callable[[Any], Any], batch: Batch) -> Batch:
    """Applies `function` to each tensor or array, and keeps other leaves, such as `None`."""
    return keras.tree.map_structure(lambda x: function(x) if hasattr(x, "shape") else x, batch)
