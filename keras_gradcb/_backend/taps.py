"""Taps: identity operations that report a tensor and the gradient that comes back through it.

A tapped step runs eagerly: it runs once or a few times, so compiling it would not pay. Each
backend's `taps` module has:

- `session()`, which encloses a tapped step. All reports are in when it ends.
- `can_tap(tensor)`: whether this is a dense tensor whose value can be had.
- `tap(tensor, listener)`, which reports the value, and the gradient on its way to the weights.
- `watch_ops(listener)`, which reports each op whose result is not finite, where that can be told.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

# Called with an op's name, whether it gave NaN (else Inf), and whether its inputs were finite.
OpListener = Callable[[str, bool, bool], None]


class TapListener(NamedTuple):
    """Hears from one tap. The arrays may share memory with the tensors."""

    on_value: Callable[[np.ndarray], None]
    on_gradient: Callable[[np.ndarray], None] = lambda gradient: None
    on_loop: Callable[[], None] = lambda: None  # In a compiled loop, rounds cannot be told apart.
