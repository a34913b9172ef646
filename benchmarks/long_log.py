"""The size of a long run's log, and the cost of reading it: `python benchmarks/long_log.py`.

The callback is fed made-up results, of 20 variables and with a spike in every 1,000 steps.
"""

import dataclasses
import tempfile
import time
import tracemalloc
from pathlib import Path

import keras
import numpy as np

import keras_gradcb as gradcb
from keras_gradcb._log import reader, tags


class KeepResult(gradcb.GradientCallback):
    def on_gradient_result(self, result):
        self.result = result


def write(folder, steps, layers=10):
    model = keras.Sequential([keras.Input([1]), *(keras.layers.Dense(1) for _ in range(layers))])
    model.compile("adam")
    board, first = gradcb.GradientTensorBoard(folder, histogram_freq=0), KeepResult()
    random = np.random.default_rng(0)
    with gradcb.GradientMonitor(model, [board, first]) as monitor:
        # One real step opens the log, and its result is the template for the others.
        monitor.update([(keras.ops.ones(w.shape), w) for w in model.trainable_weights], loss=1.0)
        names = list(first.result.norms)
        for step in range(2, steps + 1):
            values = random.uniform(1, 2, len(names)) * (100 if step % 1000 == 500 else 1)
            result = dataclasses.replace(
                first.result,
                step=step,
                norms=dict(zip(names, values.tolist(), strict=True)),
                global_norm=np.linalg.norm(values),
                summed_norm=values.sum(),
            )
            board.gradient_run.step = step
            board.on_gradient_result(result)


def measure(steps):
    with tempfile.TemporaryDirectory() as folder:
        write(folder, steps)
        (path,) = map(str, Path(folder).rglob("*tfevents*"))
        tracemalloc.start()
        log = gradcb.read_log(folder)
        kept, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        start = time.perf_counter()
        assert len(gradcb.read_log(folder).steps) == len(log.steps) == steps
        seconds, others = time.perf_counter() - start, reader.read([path], lambda _: None).others
        extra = sum(
            len(value) for tag in (tags.LAYERS, tags.EVENTS) for value in others[tag].values
        )
        size = Path(path).stat().st_size
    print(
        f"{steps:,} steps: {size / 1e6:.0f} MB, with pictures and events at {extra / size:.1%}; "
        f"{len(log.scalars[tags.PEAK][0])} points of the peak norm; read in {seconds:.1f} s, at a "
        f"peak of {peak / kept:.1f} times the result's {kept / 1e6:.0f} MB"
    )
    return seconds


if __name__ == "__main__":
    measure(1000)  # Loads the libraries.
    short, long = measure(100_000), measure(1_000_000)
    print(f"Ten times the steps take {long / short:.1f} times as long.")
