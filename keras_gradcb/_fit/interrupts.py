"""Lets a step finish before Ctrl-C takes effect."""

import signal
import threading
from types import FrameType
from typing import Any


class DeferredInterrupt:
    """Holds the first Ctrl-C back until the block ends. A second one acts at once.

    An interrupt in mid-step would leave a half-applied update, a finished step that no log
    shows, or on JAX a model whose buffers were donated and never replaced.
    """

    def __enter__(self) -> None:
        self._held = False
        self._handler: Any = None
        if threading.current_thread() is threading.main_thread():
            handler = signal.getsignal(signal.SIGINT)
            if callable(handler):
                self._handler = handler
                signal.signal(signal.SIGINT, self._hold)

    def __exit__(self, *error: Any) -> None:
        if self._handler is not None:
            signal.signal(signal.SIGINT, self._handler)
            if self._held:
                self._handler(signal.SIGINT, None)

    def _hold(self, number: int, frame: FrameType | None) -> None:
        self._held = not self._held
        if not self._held:
            self._handler(number, frame)
