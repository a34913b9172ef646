"""Where a run's events go: one growing file on a disk, or many complete ones in a bucket."""

import contextlib
import itertools
import os
import socket
import tempfile
import time
import weakref
from collections.abc import Sequence
from typing import Any

from keras_gradcb._log.format import Encoder
from keras_gradcb._utils import storage

_UPLOAD_SECONDS = 30.0
_RETRY_PAUSES = (1.0, 2.0)  # In seconds, where no later upload would make up for a failed one.
_LARGEST_BACKLOG = 64 << 20  # In bytes. More than this is moved from memory to a local folder.
_runs = itertools.count()


def event_files(folder: str) -> list[str]:
    """The paths of a run's event files, in the order in which they were begun."""
    paths = [f"{folder}/{name}" for name in storage.names_in(folder) if "tfevents" in name]
    is_folder = storage.files_at(folder).isdir
    # Asking a bucket about each of our own many files would be slow.
    return [p for p in paths if "/events.out.tfevents." in p[len(folder) :] or not is_folder(p)]


def _new_name() -> str:
    # TensorBoard reads a run's files in the order of their names.
    writer = f"{socket.gethostname()}.{os.getpid()}.{next(_runs)}"
    return f"events.out.tfevents.{time.time():017.6f}.{writer}"


class LocalFile:
    """Appends to one file. An error ends it, since a partial record hides all later ones."""

    def __init__(self, directory: str) -> None:
        self.problems: list[str] = []
        self.name = _new_name()
        self._path = os.path.abspath(f"{directory}/{self.name}")
        self._encoder = Encoder()
        self._failed = False
        os.makedirs(directory, exist_ok=True)
        self._open()
        self._file.write(self._encoder.begin_file())
        self._file.flush()

    def write(self, steps: Sequence[tuple], is_last: bool) -> bool:
        """Writes the steps, and closes the file if no call may follow.

        Returns:
            Whether anything is left for a later call to write, which is never so on a disk.
        """
        try:
            if steps and not self._failed:
                if self._file.closed:
                    self._open()
                self._file.write(b"".join(self._encoder.encode(*step) for step in steps))
                self._file.flush()
        except OSError as error:
            self._failed = True
            self.problems.append(
                f"Could not write to {self._path}: {error}. Training goes on, but no more "
                "gradients are logged in this run."
            )
        if is_last or self._failed:
            self._close()
        return False

    def _open(self) -> None:
        self._file = open(self._path, "ab")  # noqa: SIM115
        # Also closes the file of a fit that an exception ended without a flush.
        self._close = weakref.finalize(self, _close_quietly, self._file)


def _close_quietly(file: Any) -> None:
    # Everything has been flushed, or has failed and been reported.
    with contextlib.suppress(OSError):
        file.close()


class RemoteFiles:
    """Uploads a complete new file every so often.

    Buckets cannot append: asked to, their file layers overwrite the file or send all of it again.
    """

    def __init__(self, directory: str) -> None:
        self.problems: list[str] = []
        self._directory = directory
        self.name = run = _new_name()
        self._names = (f"{run}.{part:06d}" for part in itertools.count())
        self._encoder = Encoder()
        self._name = next(self._names)
        self._backlog = bytearray(self._encoder.begin_file())
        self._spare_folder = ""
        if error := self._upload(_RETRY_PAUSES):
            raise error

    def write(self, steps: Sequence[tuple], is_last: bool) -> bool:
        """Uploads the steps when that is due, or at once if no call may follow.

        Returns:
            Whether anything is left for a later call to write.
        """
        if steps and not self._backlog:
            self._backlog += self._encoder.begin_file()
        for step in steps:
            self._backlog += self._encoder.encode(*step)
        if self._backlog and (is_last or time.monotonic() >= self._due):
            error = self._upload(_RETRY_PAUSES if is_last else ())
            if error and (is_last or len(self._backlog) > _LARGEST_BACKLOG):
                self._keep_locally(error)
        return bool(self._backlog)

    def _upload(self, pauses: Sequence[float]) -> Exception | None:
        """Uploads the backlog, and tries again after each pause. Returns the error if all failed.

        A failed file keeps its name, so the next attempt replaces whatever part of it arrived.
        """
        self._due = time.monotonic() + _UPLOAD_SECONDS
        try:
            storage.files_at(self._directory).makedirs(self._directory)
            with storage.open_file(f"{self._directory}/{self._name}", "wb") as file:
                file.write(bytes(self._backlog))
        except Exception as error:  # Each file system has errors of its own.
            if not pauses:
                return error
            time.sleep(pauses[0])
            return self._upload(pauses[1:])
        self._next_file()
        return None

    def _keep_locally(self, error: Exception) -> None:
        try:
            self._spare_folder = self._spare_folder or tempfile.mkdtemp(prefix="gradients-")
            with open(f"{self._spare_folder}/{self._name}", "wb") as file:
                file.write(self._backlog)
            outcome = f"is kept in {self._spare_folder}. Copy that folder's files there"
        except OSError as local_error:
            outcome = f"is lost, as it could not be kept on this machine either: {local_error}"
        self.problems.append(
            f"Could not write to {self._directory}: {error}. This part of the log {outcome}."
        )
        self._next_file()

    def _next_file(self) -> None:
        self._name, self._backlog = next(self._names), bytearray()
