"""Taps: identity operations that report a tensor and the gradient that comes back through it.

A tapped step runs once or a few times, so compiling it is seldom worth the time. Each backend's
`taps` module has:

- `COMPILING_PAYS`: whether it is worth it there, because each eager op would be compiled alone.
- `session()`, a context around a tapped step. All reports have arrived when it ends.
- `can_tap(tensor)`: whether this is a dense tensor whose value can be read.
- `tap(tensor, listener)`, which reports the value, and the gradient on its way to the weights.
- `fresh_traces()`, a context inside a step, in which a user's compiled function neither uses nor
  keeps a trace.
- `repeating_draws()`, which returns a function that makes contexts. In each of those, the
  framework's own random ops repeat what they drew in the first. This is for frameworks whose
  random state cannot simply be restored.
- `watch_ops(listener)`, which reports each op whose result is not finite, where that is possible.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

# Called with an op's name, whether it gave NaN (or else Inf), and whether its inputs were finite.
# To a softmax, -inf is a mask, so it counts as finite.
OpListener = Callable[[str, bool, bool], None]


class TapListener(NamedTuple):
    """Receives the reports of one tap. The arrays may share memory with the tensors."""

    on_value: Callable[[np.ndarray], None]
    on_gradient: Callable[[np.ndarray], None] = lambda gradient: None
    on_loop: Callable[[], None] = lambda: None  # In a compiled loop, passes cannot be told apart.
