"""The `time` command."""

import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import keras

import keras_gradcb as gradcb

from .data import digit_photos, digits
from .models.development import mlp
from .models.parts import application

BATCH_SIZE = 128


def time_diagnose():
    """Times `diagnose` against the first training step, tracing included.

    The models are a three-layer MLP and ResNet50 at 32x32, with 128 rows. Each measurement has a
    fresh process, so that neither warms a cache for the other.
    """
    for name in "mlp", "ResNet50":
        times = zip(_in_new_process(name, "step"), _in_new_process(name, "diagnose"), strict=True)
        for kind, (step, diagnose) in zip(("clock", "CPU"), times, strict=True):
            ratio = diagnose / step
            print(f"{name}, {kind}: step {step:.2f} s, ours {diagnose:.2f} s, ratio {ratio:.2f}")


def _in_new_process(name, task):
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(_measure, name, task).result()


def _measure(name, task):
    """Seconds on the clock, and of CPU time, which a busy machine disturbs less."""
    x, y = (array[:BATCH_SIZE] for array in (digits if name == "mlp" else digit_photos)())
    model = mlp(2, "relu") if name == "mlp" else application(keras.applications.ResNet50)
    clock, cpu = time.perf_counter(), time.process_time()
    if task == "diagnose":
        gradcb.diagnose(model, x, y, batch_size=BATCH_SIZE)
    else:
        model.fit(x, y, batch_size=BATCH_SIZE, verbose=0)
    return time.perf_counter() - clock, time.process_time() - cpu
