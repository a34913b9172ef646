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
from tensorboard.compat.proto import event_pb2, summary_pb2, types_pb2
from tensorboard.summary.writer.record_writer import RecordWriter

from keras_gradcb._backend import backend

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
        self._records = RecordWriter(self._file)
        self._lock = threading.Lock()
        self._pending: list[bytes] = []
        self._timer: threading.Timer | None = None
        self._error: Exception | None = None
        self._stopped = False
        self._started = False
        self._described: set[str] = set()
        self._records.write(
            event_pb2.Event(wall_time=now, file_version="brain.Event:2").SerializeToString()
        )
        self._records.flush()

    def add(
        self, step: int, scalars: dict[str, float], histograms: dict[str, np.ndarray] | None = None
    ) -> None:
        if self._stopped or self._error:
            self._give_up()
            return
        events = []
        if not self._started:
            # Makes TensorBoard drop what earlier files hold from this step on.
            start = event_pb2.SessionLog(status=event_pb2.SessionLog.START)
            events.append(event_pb2.Event(wall_time=time.time(), step=step, session_log=start))
            self._started = True
        events.append(event_pb2.Event(wall_time=time.time(), step=step))
        values = events[-1].summary.value
        for tag, scalar in scalars.items():
            tensor = self._add_value(values, tag, "scalars", summary_pb2.DATA_CLASS_SCALAR)
            tensor.dtype = types_pb2.DT_FLOAT
            tensor.float_val.append(scalar)
        for tag, buckets in (histograms or {}).items():
            tensor = self._add_value(values, tag, "histograms", summary_pb2.DATA_CLASS_TENSOR)
            tensor.dtype = types_pb2.DT_DOUBLE
            tensor.tensor_content = buckets.astype("<f8").tobytes()
            for size in buckets.shape:
                tensor.tensor_shape.dim.add(size=size)
        with self._lock:
            self._pending += [event.SerializeToString() for event in events]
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

    def _add_value(self, values: Any, tag: str, plugin: str, data_class: Any) -> Any:
        value = values.add(tag=tag)
        if tag not in self._described:
            self._described.add(tag)
            value.metadata.plugin_data.plugin_name = plugin
            value.metadata.data_class = data_class
        return value.tensor

    def _flush(self) -> None:
        with self._lock:
            pending, self._pending, self._timer = self._pending, [], None
            if self._error or not pending:
                return
            try:
                for event in pending:
                    self._records.write(event)
                self._records.flush()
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
