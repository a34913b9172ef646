"""Lets a step finish before Ctrl-C takes effect."""

import signal
import threading
from types import FrameType
from typing import Any

from keras_gradcb._keras import imported


class DeferredInterrupt:
    """Holds the first Ctrl-C back until the block ends. A second one acts at once.

    An interrupt in mid-step would leave a half-applied update, a finished step that no log
    shows, or on JAX a model whose buffers were donated and never replaced.
    """

    def __init__(self) -> None:
        is_main = threading.current_thread() is threading.main_thread()
        self._is_possible = is_main and callable(signal.getsignal(signal.SIGINT))
        # The public `signal.signal` adds only enum conversions, which take 3% of a small step.
        self._set_handler = imported("_signal").signal

    def __enter__(self) -> None:
        self._held = False
        if self._is_possible:
            self._handler: Any = self._set_handler(signal.SIGINT, self)

    def __exit__(self, *error: Any) -> None:
        if self._is_possible:
            self._set_handler(signal.SIGINT, self._handler)
            if self._held:
                signal.raise_signal(signal.SIGINT)

    def __call__(self, number: int, frame: FrameType | None) -> None:
        """The signal handler while the block runs."""
        self._held = not self._held
        if not self._held:
            self.__exit__()
            signal.raise_signal(number)
