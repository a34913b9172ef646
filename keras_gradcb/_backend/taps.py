"""Taps: identity operations that report a tensor and the gradient that comes back through it.

A tapped step runs eagerly: it runs once or a few times, so compiling it would not pay.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, Protocol

import numpy as np

from keras_gradcb._backend import backend_module

# Called with an op's name, whether it gave NaN (else Inf), and whether its inputs were finite.
OpListener = Callable[[str, bool, bool], None]


class TapListener:
    """Hears from one tap. The arrays may share memory with the tensors."""

    def on_value(self, value: np.ndarray) -> None:
        """The forward pass has come by."""

    def on_gradient(self, gradient: np.ndarray) -> None:
        """The backward pass has come by."""

    def on_loop(self) -> None:
        """The tap stands in a compiled loop, whose rounds cannot be told apart."""


class Taps(Protocol):
    """What each backend's `taps.py` provides."""

    def session(self) -> AbstractContextManager[None]:
        """Encloses a tapped step. All reports are in when it ends."""

    def can_tap(self, tensor: Any) -> bool:
        """Whether this is a dense tensor whose value can be had."""

    def tap(self, tensor: Any, listener: TapListener) -> Any:
        """Reports the value, and the gradient of a backward pass that leads to weights."""

    def watch_ops(self, listener: OpListener) -> AbstractContextManager[None]:
        """Reports each op whose result is not finite, where the backend can tell."""


def taps() -> Taps:
    return backend_module("taps")
