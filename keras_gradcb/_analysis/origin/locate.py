"""Asks where a NaN or Inf began: for a user's batch, or for a step that a callback skipped."""

from typing import Any

import keras

from keras_gradcb._analysis.data import first_batch
from keras_gradcb._analysis.origin.search import Origin, locate_in_batch
from keras_gradcb._backend import backend
from keras_gradcb._step import GradientResult, SkippedBatch


def locate_nonfinite(
    model: keras.Model, x: Any, y: Any = None, *, sample_weight: Any = None
) -> Origin | None:
    """Finds where the NaN or Inf of one batch begins, and leaves the model as it was.

    A value is blamed only if it leads, unbroken, to the loss or to a weight's gradient. So a
    `-inf` attention mask is not reported, nor is a missing value that a layer fills in.

    Args:
        model: A compiled model. If it has its own `train_step`, that step is examined.
        x: Inputs, in any form that `fit` takes. Arrays are one batch, whatever their length, so
            the rows in the result are those of your arrays. Of a dataset, generator or loader
            the first batch is used.
        y: Targets, as in `fit`.
        sample_weight: Weights of the rows, as in `fit`.

    Returns:
        An `Origin`, or `None` if the loss and the gradients are finite. A label outside the
        classes of a sparse, generalized or CTC loss is always reported, with the phase
        `"targets"`. In `fit` it would give NaN, an exception or a silent zero, depending on the
        backend and the device.

    Raises:
        ValueError: If the model is not compiled or has no trainable weights, or the data is empty.

    Example:

    >>> model = keras.Sequential([keras.Input([2]), keras.layers.Dense(1)])
    >>> model.compile("sgd", "mse")
    >>> x = np.ones((8, 2))
    >>> x[3, 0] = np.nan
    >>> print(locate_nonfinite(model, x, np.ones((8, 1))))
    the inputs held NaN for row 3
    """
    return locate_in_batch(model, first_batch(model, x, y, sample_weight))


def replay(model: keras.Model, skipped: SkippedBatch) -> Origin | str:
    """Runs a skipped step again. Returns its `Origin`, or the reason why that is not known."""
    has_several_processes = backend().processes()[1] > 1
    if skipped.data is None:
        return "the batch is not at hand, so pass it to `locate_nonfinite` yourself"
    if not (skipped.nonfinite or skipped.bad_loss):
        return "the loss and gradients are finite, so look for huge inputs or targets"
    if not skipped.can_replay:
        return "the step has overwritten the weights that a replay needs"
    if has_several_processes and backend().is_stateless:
        return "one process cannot replay a batch that is spread over several"
    try:
        origin = locate_in_batch(model, skipped.data)
    except Exception as error:  # Whatever goes wrong in a replay must not hide the NaN itself.
        return f"the replay failed with {type(error).__name__}: {error}"
    elsewhere = "this process's batch is finite, so look at the others"
    return origin or (elsewhere if has_several_processes else "a replay of the batch was finite")


def framework_error(result: GradientResult) -> Exception | None:
    """The error that the framework's own check of numerics gives for a step, if it has one."""
    label = f"gradient norms of step {result.step}"
    return backend().check_numerics(list(result.norms.values()), label)
