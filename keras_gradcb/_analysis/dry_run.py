"""Runs a model's real train step without training it."""

import contextlib
import dataclasses
import inspect
import itertools
import random
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np

from keras_gradcb._backend import backend
from keras_gradcb._keras import internals, optimizers
from keras_gradcb._step.instrumented import NO_GRADIENTS, InstrumentedStep
from keras_gradcb._step.records import Plan
from keras_gradcb._step.row import STEP_BAD_LOSS
from keras_gradcb._step.state import ModelState

_MOST_RETRIES = 32
_INFINITE = -1  # `tf.data.INFINITE_CARDINALITY`
_NO_DATA = "The data must hold at least one sample. Received: x with none"


@dataclasses.dataclass(frozen=True)
class DryRunResult:
    """The gradients of one batch. They are unscaled, and still on the device."""

    loss: float | None
    loss_is_finite: bool  # Of every loss of the step, whatever it is logged as.
    rows: int
    norms: dict[str, float]
    global_norm: float
    gradients: dict[str, Any]
    missing: tuple[str, ...]
    variables: dict[str, Any]
    loss_scale: float | None
    extra: Any


def check_model(model: Any) -> None:
    internals.refuse_keras_2(model)
    if not hasattr(model, "train_step"):
        raise TypeError(f"`model` must be a Keras model. Received: model={model!r}")
    if not model.compiled:
        raise ValueError(
            "`model` must be compiled, as its loss defines the gradients. Call "
            f"`model.compile(loss=...)` first. Received: model={model!r}"
        )


def is_endless(x: Any) -> bool:
    """Whether the data says that it never ends. A generator cannot tell."""
    if isinstance(x, keras.utils.PyDataset):
        return x.num_batches is None
    return hasattr(x, "element_spec") and hasattr(x, "cardinality") and x.cardinality() == _INFINITE


@contextlib.contextmanager
def _preserving_generators() -> Iterator[None]:
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with backend().preserving_generators():
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def _not_empty(batches: Iterator[Any]) -> Iterator[Any]:
    first = next(batches, None)
    if first is None:
        raise ValueError(_NO_DATA)
    yield first
    # Not `yield from`, which would close the user's generator along with this one.
    for batch in batches:  # noqa: UP028
        yield batch


@contextlib.contextmanager
def read_batches(
    x: Any, y: Any, sample_weight: Any, batch_size: int | None
) -> Iterator[tuple[Iterator[Any], int | None]]:
    """The batches of any data that `fit` takes, in order, and their number if it is known."""
    if x is None:
        raise ValueError("`x` must be data that `fit` takes. Received: x=None")
    if inspect.isgenerator(x):
        x = _not_empty(x)
    shapes = [getattr(leaf, "shape", None) for leaf in keras.tree.flatten(x)]
    sizes = [shape[0] for shape in shapes if shape is not None and len(shape)]
    if not shapes or 0 in sizes:
        raise ValueError(_NO_DATA)
    batch_size = batch_size or max(sizes, default=32)
    # Starting a PyTorch loader draws a random number, and so does a dataset that augments.
    with (
        _preserving_generators(),
        internals.data_adapter(x, y, sample_weight, batch_size) as adapter,
    ):
        if adapter.num_batches == 0:
            raise ValueError(_NO_DATA)
        batches = iter(backend().batches(adapter))
        first = next(batches, None)
        if first is None:
            raise ValueError(_NO_DATA)
        yield itertools.chain([first], batches), adapter.num_batches


def first_batch(
    model: Any, x: Any, y: Any = None, sample_weight: Any = None, batch_size: int | None = None
) -> Any:
    """One batch as `train_step` gets it. Without a `batch_size`, arrays are taken whole."""
    check_model(model)
    with read_batches(x, y, sample_weight, batch_size) as (batches, _):
        return next(batches)


class DryRun:
    """A context in which steps run with every update withheld, and which leaves no trace.

    `around`, if given, is called with a function that runs the step, inside the trace if there
    is one. The tensors that it returns become `DryRunResult.extra`.
    """

    def __init__(
        self,
        model: Any,
        training: bool = True,
        compiled: bool = False,
        around: Callable[[Callable[[], None]], Any] | None = None,
    ) -> None:
        check_model(model)
        self._model = model
        self._compiled = compiled
        self._watcher = InstrumentedStep(
            backend(), model, Plan(gradients=True), True, training, around
        )
        self._step: Callable[..., Any] | None = None
        self._scale_share = 1.0
        self._weights: list[Any] = []
        self._cleanup = contextlib.ExitStack()

    def __enter__(self) -> "DryRun":
        backend().sync(self._model)
        return self

    def __exit__(self, *error: Any) -> None:
        self._step = None
        self._cleanup.close()

    def run(self, batch: Any) -> DryRunResult:
        result = self._run(batch, self._scale_share)
        # Answer an overflow as the loss scaler would. If even a scale of 1 fails, it is real.
        share = self._scale_share
        for _ in range(_MOST_RETRIES):
            if not self._overflowed(result):
                break
            share /= min(16.0, result.loss_scale or 1.0)
            result = self._run(batch, share)
        if np.isfinite(result.global_norm):
            self._scale_share = share
        return result

    def _overflowed(self, result: DryRunResult) -> bool:
        return (
            any(map(optimizers.is_dynamic_scaler, self._watcher.optimizer_names.optimizers))
            and not np.isfinite(result.global_norm)
            and result.loss_is_finite
            and (result.loss_scale or 1.0) > 1
        )

    def _run(self, batch: Any, scale_share: float) -> DryRunResult:
        model = self._model
        if self._step is None:
            self._step = backend().make_dry_run(self._watcher, batch, self._compiled)
            self._preserve()
        if not model.trainable_weights:
            raise ValueError(f"`model` must have trainable weights. Received: model={model!r}")
        # A custom step may write weights itself, and the next batch must not see that.
        with backend().preserving(self._weights if self._watcher.custom_step else []):
            outcome = self._step(batch, np.array([scale_share], np.float32))
        if not outcome.layout.sites:
            raise RuntimeError(NO_GRADIENTS)
        m = self._watcher.measure(outcome)
        return DryRunResult(
            loss=m.loss,
            loss_is_finite=not outcome.row[STEP_BAD_LOSS],
            rows=int(m.rows),
            norms=m.norms,
            global_norm=m.global_norm,
            gradients=m.gradients,
            missing=m.missing,
            variables=m.variables,
            loss_scale=m.loss_scale,
            extra=outcome.extra,
        )

    def _preserve(self) -> None:
        state = ModelState(self._model)
        if not backend().writes_in_place:
            self._weights = [*state.weights, *state.optimizer_variables]
        variables = [*state.forward, *state.metrics, *state.seeds, *self._weights]
        self._cleanup.enter_context(backend().preserving(variables))
        self._cleanup.enter_context(_preserving_generators())
        if internals.global_seed_generator() is None:
            self._cleanup.callback(internals.drop_global_seed_generator)
