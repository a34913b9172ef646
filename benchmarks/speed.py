"""The time of a fit over that of a plain one: `python benchmarks/speed.py [workload ...]`.

Each contender has a twin of the model. They take turns with whole fits, in shuffled order, since a
machine's speed drifts. "plain again" shows what noise is left: trust a run only if it is within
0.07 of 1. A fit includes the first histograms, the picture and closing the log, but no compiling.
"""

import argparse
import functools
import os
import random
import statistics
import tempfile
import time

import keras
from alternatives import alternatives
from workloads import LARGE, WORKLOADS, three_callbacks


def seconds(model, data, batch_size, callbacks=None):
    """Up to the last callback, as TensorFlow at times takes seconds to dispose of its iterator."""
    ends = []
    last = keras.callbacks.LambdaCallback(on_train_end=lambda _: ends.append(time.perf_counter()))
    with tempfile.TemporaryDirectory() as log_dir:
        start, own = time.perf_counter(), callbacks(log_dir) if callbacks else []
        model.fit(*data, batch_size, verbose=0, callbacks=[*own, last])
    return ends[0] - start


def empty_callback(log_dir):
    """Any batch hook makes a fit on JAX wait for each step, as a report must."""
    return [keras.callbacks.LambdaCallback(on_train_batch_end=lambda batch, logs: None)]


def contenders(name, folder, options):
    """Label to a model, and a function that makes its callbacks."""
    callbacks = {"plain": None, "plain again": None, "ours": three_callbacks}
    if name == "mlp":
        every_step = functools.partial(three_callbacks, histogram_steps=1)
        callbacks["ours, histograms every step"] = every_step
    if keras.backend.backend() == "jax" and not options.only_ours:
        callbacks["an empty batch callback"] = empty_callback
    found = {label: (WORKLOADS[name]().model, make) for label, make in callbacks.items()}
    if not options.only_ours:
        found |= {label: (model, None) for label, model in alternatives(name, folder).items()}
    for model, _ in found.values() if options.jit_compile else ():
        model.jit_compile = True
    return found


def compare(name, folder, options):
    workload, everyone = WORKLOADS[name](), contenders(name, folder, options)
    plain, size = everyone["plain"][0], workload.batch_size
    for model, callbacks in everyone.values():
        seconds(model, workload.data(3), size, callbacks)  # Compiles.
    steps = 5
    for _ in range(3):  # A short fit's time is mostly its start, so this closes in.
        steps = max(5, round(steps * options.seconds / seconds(plain, workload.data(steps), size)))

    data, order, times = workload.data(steps), random.Random(0), {label: [] for label in everyone}
    for _ in range(options.rounds):
        for label in order.sample(list(everyone), len(everyone)):
            model, callbacks = everyone[label]
            times[label].append(seconds(model, data, size, callbacks))
    base = times.pop("plain")
    print(f"{name}: {steps} steps, a plain one in {statistics.median(base) / steps * 1000:.2f} ms")
    for label, own in times.items():
        ratios = [a / b for a, b in zip(own, base, strict=True)]
        low, middle, high = statistics.quantiles(ratios, n=4, method="inclusive")
        print(f"  {label:<36} {middle:5.2f}  (quartiles {low:.2f} to {high:.2f})", flush=True)


if __name__ == "__main__":
    device = keras.distribution.list_devices()[0]
    defaults = [name for name in WORKLOADS if name not in LARGE or not device.startswith("cpu")]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=defaults, help=", ".join(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--seconds", type=float, default=3.0, help="the length of a plain fit")
    parser.add_argument("--only-ours", action="store_true", help="leave out the alternatives")
    parser.add_argument("--jit-compile", action="store_true", help="XLA, or `torch.compile`")
    arguments = parser.parse_args()
    print(f"{keras.backend.backend()}, Keras {keras.version()}, {device}, {os.cpu_count()} cores")
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        for name in arguments.workloads:
            compare(name, folder, arguments)
