"""Time and memory at ten times the size: `python benchmarks/growth.py [job ...]`.

Each measurement has a fresh process, which first does the same job at a tiny size. Memory is the
peak above what the process holds once the model and the data exist. Linear growth gives 10.
"""

import contextlib
import io
import multiprocessing
import re
import sys
import tempfile
import time
from pathlib import Path

import keras
import long_log
import numpy as np

import keras_gradcb as gradcb
from keras_gradcb._summary.report import Report

USUAL = {"rows": 50_000, "layers": 10, "steps": 100}
TINY = {"rows": 500, "layers": 2, "steps": 30}
_LOGGED_STEPS = 200  # For each of the `steps`.


def program(rows, layers):
    """Raw inputs into a residual network, so that there is one fault at any depth."""
    keras.utils.set_random_seed(0)
    x = np.random.default_rng(0).standard_normal((rows, 64), "float32")
    inputs = keras.Input([64])
    hidden = keras.layers.Dense(32, "tanh")(inputs)
    for _ in range(layers - 1):
        hidden += keras.layers.Dense(32, "tanh")(hidden) / layers
    model = keras.Model(inputs, keras.layers.Dense(4, "softmax")(hidden))
    model.compile("adam", "sparse_categorical_crossentropy")
    return model, 1000 * x + 5000, x[:, :4].argmax(axis=1)


def diagnose(folder, rows, layers, steps):
    arguments = program(rows, layers)
    return lambda: gradcb.diagnose(*arguments, trial_steps=steps, verbose=0)


def repair(folder, rows, layers, steps):
    arguments = program(rows, layers)
    return lambda: gradcb.repair(*arguments, epochs=10, trial_steps=steps, verbose=0)


def report(folder, rows, layers, steps):
    long_log.write(folder, _LOGGED_STEPS * steps, layers)
    return lambda: Report.of_folders([folder]).document()


def megabytes(field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def measure(job, sizes):
    for each in TINY, sizes:
        with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
            run = job(folder, **each)
            Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
            start, held = time.perf_counter(), megabytes("VmRSS")
            run()
    return time.perf_counter() - start, megabytes("VmHWM") - held


def in_fresh_process(*arguments):
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(measure, arguments)


if __name__ == "__main__":
    print(f"{keras.backend.backend()}, Keras {keras.version()}")
    jobs = {job.__name__: job for job in (diagnose, repair, report)}
    for name in sys.argv[1:] or jobs:
        seconds, memory = in_fresh_process(jobs[name], USUAL)
        print(f"{name}: {seconds:.1f} s and {memory:.0f} MB", flush=True)
        for size in ["layers", "steps"] if name == "report" else USUAL:
            longer, more = in_fresh_process(jobs[name], USUAL | {size: 10 * USUAL[size]})
            print(f"  {size:8} time {longer / seconds:4.1f}, {more:.0f} MB", flush=True)
