"""Writes TensorBoard's event files in the background, without TensorFlow."""

import threading
import time
import warnings

from keras_gradcb._log import tags
from keras_gradcb._log.files import LocalFile, RemoteFiles
from keras_gradcb._log.format import FINISHED, Value
from keras_gradcb._utils import storage

_FLUSH_SECONDS = 2.0


class EventLog:
    """One fit's events. Values are written within seconds, even if nothing follows them.

    TensorBoard's `EventFileWriter` would import TensorFlow wherever it is installed, and keeps a
    thread alive until it is closed, which a `fit` that raises cannot be relied on to do.
    """

    def __init__(self, directory: str) -> None:
        self._files = (RemoteFiles if storage.is_remote(directory) else LocalFile)(directory)
        self.name = self._files.name  # The name of each of its files begins with this.
        # Steps are encoded only as they are written, which keeps that work out of the step.
        self._pending: list[tuple] = []
        self._queueing, self._writing = threading.Lock(), threading.RLock()
        self._timer: threading.Timer | None = None
        self.is_finished = False  # If set, a flush marks the fit as one that ended normally.
        self._last_step, self._ends_finished = 0, False
        self._last_event = 0, ""  # The last step with an event, and its text.

    def write(self, step: int, values: dict[str, Value]) -> None:
        """Queues the values. The caller must not use the dict again."""
        if isinstance(text := values.get(tags.EVENTS), str):
            # TensorBoard keeps one text for a step: the last.
            earlier = f"{self._last_event[1]}\n" if self._last_event[0] == step else ""
            self._last_event = step, earlier + " ".join(text.split())
            values[tags.EVENTS] = self._last_event[1]
        with self._queueing:
            self._last_step, self._ends_finished = max(step, self._last_step), FINISHED in values
            # A step's values share one record. Two are searched, as a peak norm may come late.
            if same := [own for _, at, own in self._pending[-2:] if at == step]:
                same[0].update(values)
            else:
                self._pending.append((time.time(), step, values))
            self._schedule()
        self._warn()

    def flush(self) -> None:
        """Writes all that is pending, and leaves no file or thread open."""
        if self.is_finished and not self._ends_finished:
            self.write(self._last_step, {FINISHED: 0})
        with self._writing:  # Lets a running timer finish first, as it may start another.
            timer = self._timer
            self._write(is_last=True)
        if timer is not None:
            timer.cancel()
            timer.join()
        self._warn()

    def _schedule(self) -> None:
        if self._timer is None:
            # Not a daemon, so that an exit waits for the last events.
            self._timer = threading.Timer(_FLUSH_SECONDS, self._write)
            self._timer.daemon = False
            self._timer.start()

    def _write(self, is_last: bool = False) -> None:
        with self._writing:
            with self._queueing:
                pending, self._pending, self._timer = self._pending, [], None
            exiting = not threading.main_thread().is_alive()
            if self._files.write(pending, is_last or exiting):
                with self._queueing:
                    self._schedule()
            elif exiting:
                self._warn()

    def _warn(self) -> None:
        """Problems wait for the caller's thread, where a warning filter may turn them to errors."""
        while self._files.problems:
            warnings.warn(self._files.problems.pop(0), stacklevel=3)
