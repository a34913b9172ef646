"""Logs in a bucket, which is played by a local fsspec file system."""

import os
import re
import shutil
import subprocess
import sys
import textwrap
import time

import fsspec
import pytest
from fsspec.implementations.local import LocalFileSystem
from helpers import data, dense_model, fit, read_log, values

import keras_gradcb as gradcb
from keras_gradcb._log import files, writer


class Bucket(LocalFileSystem):
    """Overwrites where it is asked to append, as gcsfs does. A failed upload leaves a stump."""

    protocol = "bucket"
    uploads = []
    failing = ()  # The numbers of the uploads that fail.

    @classmethod
    def _strip_protocol(cls, path):
        return path.removeprefix("bucket://")

    def _open(self, path, mode="rb", **kwargs):
        file = open(path, mode.replace("a", "w"))  # noqa: SIM115
        fails = len(Bucket.uploads) in Bucket.failing
        if fails:
            with file:
                file.write(b"stump")
        Bucket.uploads.append(os.path.basename(path))
        if fails:
            raise ConnectionError("503 Service Unavailable")
        return file


fsspec.register_implementation("bucket", Bucket)


@pytest.fixture(autouse=True)
def quick_bucket(monkeypatch, tmp_path):
    monkeypatch.setattr(Bucket, "uploads", [])
    monkeypatch.setattr(writer, "_FLUSH_SECONDS", 0.01)
    monkeypatch.setattr(files, "_RETRY_PAUSES", (0, 0))
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))


class AwaitsUploads(gradcb.GradientCallback):
    """Makes every step last until its upload has been tried."""

    def on_gradients(self, report):
        deadline = time.monotonic() + 30
        while len(Bucket.uploads) <= report.step:
            assert time.monotonic() < deadline
            time.sleep(0.01)


def train(folder, *callbacks):
    model = dense_model()
    fit(model, *data(6), gradcb.GradientTensorBoard(f"bucket://{folder}"), *callbacks)
    return model


def logged_steps(folder):
    return list(read_log(folder)["gradients/global_norm"])


@pytest.mark.parametrize("failing", [(), (0,), (2, 3)])
def test_every_step_arrives_and_no_file_is_sent_twice(failing, monkeypatch, tmp_path):
    monkeypatch.setattr(files, "_UPLOAD_SECONDS", 0)
    monkeypatch.setattr(Bucket, "failing", failing)
    train(tmp_path, AwaitsUploads())
    assert logged_steps(tmp_path) == [1, 2, 3, 4, 5, 6]
    assert len(set(Bucket.uploads)) == len(Bucket.uploads) - len(failing) > 3


def test_a_short_fit_is_uploaded_once(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "_UPLOAD_SECONDS", 3600)
    train(tmp_path)
    assert logged_steps(tmp_path) == [1, 2, 3, 4, 5, 6]
    assert len(Bucket.uploads) == 2, "an empty file tests the bucket before the first step"


def test_a_bucket_that_never_answers_fails_before_the_first_step(monkeypatch, tmp_path):
    monkeypatch.setattr(Bucket, "failing", range(99))
    with pytest.raises(ConnectionError):
        train(tmp_path, AwaitsUploads())


@pytest.mark.parametrize("backlog", [1, 1 << 30])
def test_what_cannot_be_uploaded_is_kept_locally(backlog, monkeypatch, tmp_path):
    monkeypatch.setattr(files, "_UPLOAD_SECONDS", 0)
    monkeypatch.setattr(files, "_LARGEST_BACKLOG", backlog)
    monkeypatch.setattr(Bucket, "failing", range(1, 1 << 30))
    with pytest.warns(UserWarning, match="503 Service Unavailable") as caught:
        model = train(tmp_path, AwaitsUploads())
    assert values([model.optimizer.iterations]) == [6]
    (folder,) = set(re.findall(r"is kept in (\S+)\.", " ".join(str(w.message) for w in caught)))
    shutil.copytree(folder, tmp_path / "gradients", dirs_exist_ok=True)
    assert logged_steps(tmp_path) == [1, 2, 3, 4, 5, 6]


def test_a_program_that_dies_in_another_callback_uploads_as_it_exits(tmp_path):
    script = f"""
        from test_remote_log import *

        from keras_gradcb._log import files

        class Dies(gradcb.GradientCallback):
            def on_epoch_end(self, epoch, logs=None):
                raise SystemExit(7)

        files._UPLOAD_SECONDS = 3600
        train({str(tmp_path)!r}, Dies())
    """
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-c", textwrap.dedent(script)]
    assert subprocess.run(command, env=environment, timeout=180).returncode == 7
    assert logged_steps(tmp_path) == [1, 2, 3, 4, 5, 6]
