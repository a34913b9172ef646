"""Writes TensorBoard's event files in the background, without TensorFlow."""

import threading
import time
import warnings

import numpy as np

from keras_gradcb._log.files import LocalFile, RemoteFiles

_FLUSH_SECONDS = 2.0


class EventLog:
    """One run's events. What is added gets written even if nothing follows.

    TensorBoard's `EventFileWriter` would import TensorFlow wherever it is installed, and keeps a
    thread alive until it is closed, which a `fit` that raises cannot be relied on to do.
    """

    def __init__(self, directory: str) -> None:
        self._files = RemoteFiles(directory) if "://" in directory else LocalFile(directory)
        # Steps are encoded only as they are written, which keeps that work out of the step.
        self._pending: list[tuple] = []
        self._queueing, self._writing = threading.Lock(), threading.Lock()
        self._timer: threading.Timer | None = None
        self._closed = False

    def add(self, step: int, scalars: dict[str, float], histograms: dict[str, np.ndarray]) -> None:
        """Takes over the two dicts."""
        with self._queueing:
            self._pending.append((time.time(), step, scalars, histograms))
            self._schedule()
        self._warn()

    def close(self) -> None:
        with self._queueing:
            self._closed, timer = True, self._timer
        if timer is not None:
            timer.cancel()
            timer.join()
        self._flush()
        self._files.close()
        self._warn()

    def _schedule(self) -> None:
        if self._timer is None and not self._closed:
            # Not a daemon, so that an exit waits for the last events.
            self._timer = threading.Timer(_FLUSH_SECONDS, self._flush)
            self._timer.daemon = False
            self._timer.start()

    def _flush(self) -> None:
        with self._writing:
            with self._queueing:
                pending, self._pending, self._timer = self._pending, [], None
            exiting = not threading.main_thread().is_alive()
            if self._files.write(pending, hurry=self._closed or exiting):
                with self._queueing:
                    self._schedule()
            elif exiting:
                self._warn()

    def _warn(self) -> None:
        while self._files.problems:
            warnings.warn(self._files.problems.pop(0), stacklevel=3)
