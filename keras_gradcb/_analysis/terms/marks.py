"""The mark that users put on a term of their own loss."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from keras_gradcb._utils.arguments import rejection

Value = TypeVar("Value")
# The handler of each thread. A context variable would break `torch.compile`'s graph.
_handlers: dict[int, Callable[[str, Any], Any]] = {}


def loss_term(name: str, value: Value) -> Value:
    """Names a term of your own loss for `loss_gradients` and `diagnose`, and returns it unchanged.

    Use it in a loss function, in `compute_loss` or in `train_step`. It adds nothing to the step
    that `fit` runs.

    Args:
        name: What to call the term. Values under the same name count as one term.
        value: A tensor that goes into the loss. Keep its weight outside the call. A value that
            never reaches the gradient is reported with a norm of 0.

    Returns:
        `value`.

    Raises:
        TypeError: If `name` is not a string.

    Example:

    ```python
    def loss(y_true, y_pred):
        fit = gradcb.loss_term("fit", keras.ops.square(y_pred - y_true))
        return fit + 0.1 * gradcb.loss_term("size", keras.ops.abs(y_pred))


    model.compile("adam", loss)
    print(gradcb.loss_gradients(model, x, y))
    ```
    """
    if not isinstance(name, str):
        raise TypeError(rejection("name", "a string, as in `loss_term('kl', value)`", name))
    if _handlers and threading.get_ident() in _handlers:
        return _handlers[threading.get_ident()](name, value)
    return value


@contextlib.contextmanager
def intercept_marks(handler: Callable[[str, Any], Any]) -> Iterator[None]:
    """Makes this thread's `loss_term(name, value)` return `handler(name, value)` for a while."""
    _handlers[threading.get_ident()] = handler
    try:
        yield
    finally:
        _handlers.pop(threading.get_ident(), None)
