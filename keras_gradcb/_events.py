"""Writes TensorBoard's event files, without TensorFlow."""

import contextlib
import itertools
import os
import socket
import threading
import time
import warnings
import weakref
from typing import Any

import numpy as np

from keras_gradcb._backend import backend
from keras_gradcb._event_format import Encoder, file_header

_FLUSH_SECONDS = 2.0
_files_made = itertools.count()


class EventLog:
    """One event file. What is added is on disk within two seconds, even if nothing follows.

    TensorBoard's `EventFileWriter` would import TensorFlow wherever it is installed, and keeps a
    thread alive until it is closed, which a `fit` that raises cannot be relied on to do.
    """

    def __init__(self, directory: str) -> None:
        now = time.time()
        # TensorBoard reads a run's files in the order of their names.
        name = f"events.out.tfevents.{now:017.6f}.{socket.gethostname()}.{os.getpid()}"
        self._path = f"{directory}/{name}.{next(_files_made)}"
        if "://" in directory:
            self._file = backend().open_remote(directory, self._path)
        else:
            os.makedirs(directory, exist_ok=True)
            self._file = open(self._path, "wb")  # noqa: SIM115
        self._close_file = weakref.finalize(self, _close_quietly, self._file)
        self._encoder = Encoder()
        # Steps are encoded only as they are written, which keeps that work out of the step.
        self._pending: list[tuple] = []
        self._queueing, self._writing = threading.Lock(), threading.Lock()
        self._timer: threading.Timer | None = None
        self._error: Exception | None = None
        self._stopped = False
        self._file.write(file_header(now))
        self._file.flush()

    def add(self, step: int, scalars: dict[str, float], histograms: dict[str, np.ndarray]) -> None:
        """Takes over the two dicts."""
        if self._stopped or self._error:
            self._give_up()
            return
        with self._queueing:
            self._pending.append((time.time(), step, scalars, histograms))
            if self._timer is None:
                # Not a daemon, so that an exit waits for the last events.
                self._timer = threading.Timer(_FLUSH_SECONDS, self._flush)
                self._timer.daemon = False
                self._timer.start()

    def close(self) -> None:
        if (timer := self._timer) is not None:
            timer.cancel()
            timer.join()
        self._flush()
        self._give_up()

    def _flush(self) -> None:
        with self._writing:
            with self._queueing:
                pending, self._pending, self._timer = self._pending, [], None
            if self._error or not pending:
                return
            try:
                self._file.write(b"".join(self._encoder.encode(*step) for step in pending))
                self._file.flush()
            except Exception as error:  # Each file system has errors of its own.
                self._error = error

    def _give_up(self) -> None:
        """Closes the file. After a torn record, nothing more in it could be read."""
        if not self._stopped:
            self._stopped = True
            self._close_file()
            if self._error:
                warnings.warn(
                    f"Could not write to {self._path}: {self._error}. Training goes on, but "
                    "no more gradients are logged in this run.",
                    stacklevel=2,
                )


def _close_quietly(file: Any) -> None:
    # Everything has been flushed, or has failed and been reported.
    with contextlib.suppress(Exception):
        file.close()
