"""Looks into a step that the guard has withheld."""

import keras

from keras_gradcb._analysis.origin.record import Origin
from keras_gradcb._analysis.origin.search import locate_in_batch
from keras_gradcb._backend import backend
from keras_gradcb._step import GradientResult, Withheld


def replay(model: keras.Model, withheld: Withheld) -> Origin | str:
    """Where its NaN or Inf was born, or why that is not known."""
    is_shared = backend().processes()[1] > 1
    if withheld.data is None:
        return "the batch is not at hand, so pass it to `locate_nonfinite` yourself"
    if not (withheld.nonfinite or withheld.bad_loss):
        return "the loss and gradients are finite, so look for huge inputs or targets"
    if not withheld.can_replay:
        return "the step has overwritten the weights that a replay needs"
    if is_shared and backend().is_stateless:
        return "one process cannot replay a batch that is spread over several"
    try:
        origin = locate_in_batch(model, withheld.data)
    except Exception as error:  # Whatever a replay runs into must not hide the finding.
        return f"the replay failed with {type(error).__name__}: {error}"
    elsewhere = "this process's batch is finite, so look at the others"
    return origin or (elsewhere if is_shared else "a replay of the batch was finite")


def framework_error(result: GradientResult) -> Exception | None:
    label = f"gradient norms of step {result.step}"
    return backend().check_numerics(list(result.norms.values()), label)
