"""`survey_gradients`: the pass over the data."""

import array
import contextlib
import itertools
import math
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np

from keras_gradcb._analysis.data import check_model, is_endless, read_batches
from keras_gradcb._analysis.dry_run import DryRun
from keras_gradcb._analysis.generators import preserving_generators
from keras_gradcb._analysis.rows import Table
from keras_gradcb._analysis.survey.result import GradientSurvey
from keras_gradcb._stats.noise import noise_scale
from keras_gradcb._stats.totals import Totals
from keras_gradcb._step import StepOutputs
from keras_gradcb._utils import arguments


def survey_gradients(
    model: keras.Model,
    x: Any,
    y: Any = None,
    *,
    sample_weight: Any = None,
    batch_size: int = 32,
    steps: int | None = None,
    shuffle: bool = True,
    training: bool = True,
    verbose: int | str = "auto",
) -> GradientSurvey:
    """Measures the gradient of every batch at the current weights, and changes nothing.

    It is one compiled pass over the data, which takes about as long as an epoch. Weights, moving
    statistics, random seeds, metrics and the optimizer stay as they were, even after an error.

    Args:
        model: A compiled model. If it has its own `train_step`, that step's objective is used.
        x: Inputs, in any form that `fit` takes: arrays, pandas, `tf.data`, a `PyDataset`, a
            generator or a PyTorch loader. The data keeps its own state, so a generator is used up.
        y: Targets, as in `fit`.
        sample_weight: Weights of the rows, as in `fit`.
        batch_size: Rows in a batch of arrays. Norms depend on it, so give the one you train with.
            A dataset, generator or loader makes its own batches.
        steps: The most batches to read, or `None` for all. Endless data needs it.
        shuffle: Whether the rows of arrays are drawn in a random order, as `fit` draws them. The
            order is the same at every call. Other data, and ragged or sparse TensorFlow tensors,
            keep their own order.
        training: Whether dropout and batch normalization act as in training or as in inference.
        verbose: 0 for silence, 1 or `"auto"` for a progress bar, 2 for one line at the end.

    Returns:
        A `GradientSurvey`.

    Raises:
        ValueError: If the model is not compiled or the data is empty, or if `steps` is missing
            for an endless `tf.data` or `PyDataset`. An endless generator cannot be recognized.
        TypeError: If the model has complex weights.

    Example:

    ```python
    survey = gradcb.survey_gradients(model, x, y, batch_size=32)
    print(survey)
    optimizer = keras.optimizers.SGD(0.1, global_clipnorm=survey.suggest_global_clipnorm())
    ```
    """
    check_model(model)
    batch_size = arguments.integer("batch_size", batch_size, 1)
    shuffle = arguments.flag("shuffle", shuffle)
    training = arguments.flag("training", training)
    verbose = arguments.choice("verbose", verbose, ("auto", 0, 1, 2))
    if steps is not None:
        steps = arguments.integer("steps", steps, 1)
    elif is_endless(x):
        raise ValueError(arguments.rejection("steps", "given when the data is endless", steps))

    reading: contextlib.AbstractContextManager = read_batches(x, y, sample_weight, batch_size)
    if shuffle and (table := Table.of(x, y, sample_weight)):
        shuffled = table.shuffled(batch_size, steps), math.ceil(table.length / batch_size)
        reading = contextlib.nullcontext(shuffled)
    dry_run = DryRun(model, training, compiled=True)
    with preserving_generators(), reading as (batches, available), dry_run:
        target = min(filter(None, [steps, available]), default=None)
        bar = keras.utils.Progbar(target, verbose=1 if verbose == "auto" else verbose)
        return _survey(map(dry_run.run, itertools.islice(batches, steps)), bar)


def _survey(steps: Iterator[StepOutputs], bar: keras.utils.Progbar) -> GradientSurvey:
    """Takes the steps one by one, and keeps only their norms and running totals."""
    variables: dict[str, keras.Variable] = {}
    norms: dict[str, array.array] = {}  # Lists would take four times the memory.
    rows: list[int] = []
    totals, global_norms, nonfinite = Totals(), [], []
    for outputs in steps:
        result, index = outputs.result, len(rows)
        for name, variable in result.variables.items():
            if name not in variables:
                _refuse_complex(name, variable)
                variables[name], norms[name] = variable, array.array("d", [0.0]) * index
        for name in variables:
            norms[name].append(result.norms.get(name, 0.0))
        global_norms.append(result.global_norm)
        rows.append(result.rows)
        is_finite = math.isfinite(result.global_norm) and outputs.loss_is_finite
        if not is_finite:
            nonfinite.append(index)
        elif result.gradients:
            totals.add(result.gradients, result.rows)
        shown = [("gradient_norm", result.global_norm)] if is_finite else []
        bar.update(index + 1, shown, finalize=False)
        del outputs, result  # Frees this batch's gradients before the next are made.
    bar.target = len(rows)
    bar.update(len(rows), finalize=True)

    totals.flush()
    finite_norms, finite_rows = np.delete(global_norms, nonfinite), np.delete(rows, nonfinite)
    zeros = {name: np.zeros(tuple(variable.shape)) for name, variable in variables.items()}
    absolutes, count = zeros | totals.absolutes, len(finite_rows) or math.nan
    return GradientSurvey(
        global_norms=np.array(global_norms, float),
        norms={name: np.array(by_batch) for name, by_batch in norms.items()},
        sums=zeros | totals.sums,
        mean_abs={name: np.asarray(total / count) for name, total in absolutes.items()},
        nonfinite_batches=nonfinite,
        noise_scale=noise_scale(finite_norms, finite_rows, totals.norm_of_weighted_sum()),
        _magnitudes=totals.magnitudes,
        _variables=variables,
        _samples=sum(rows),
    )


def _refuse_complex(name: str, variable: keras.Variable) -> None:
    if "complex" in str(variable.dtype):
        raise TypeError(
            "A survey ranks gradients by value for clipping, so it needs real weights. For the "
            f"norms, pass `GradientHistory` to `fit`. Received: '{name}' of type {variable.dtype}"
        )
