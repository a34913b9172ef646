"""Step time over a plain `fit`, in alternating runs: `python benchmarks/speed.py [workload ...]`.

Each run is one whole `fit` of one epoch, so ours pays for a histogram step, opening the log and
closing it in every run.
"""

import argparse
import os
import statistics
import tempfile
import time

import keras
from alternatives import alternatives
from workloads import WORKLOADS

import keras_gradcb as gradcb

STEPS = {"tiny": 500, "mlp": 80, "cnn": 30, "lstm": 60, "transformer": 25}


def three_callbacks(log_dir, **logging):
    return [
        gradcb.GradientTensorBoard(log_dir, **logging),
        gradcb.GradientNaNCheck(),
        gradcb.GradientNormStopping(1e-30, verbose=0),
    ]


def compare(name, rounds, log_dir, with_alternatives):
    workload = WORKLOADS[name]()
    x, y = workload.data(STEPS[name])
    first_weights = workload.model.get_weights()

    def contender(model, callbacks=(), share=1.0):
        """`share` shortens the runs of the slow ones."""
        timed_steps = int(STEPS[name] * share)

        def seconds_a_step(steps=timed_steps):
            rows = steps * workload.batch_size
            # Memorising the random labels would change the gradients from run to run.
            model.set_weights(first_weights)
            start = time.perf_counter()
            model.fit(x[:rows], y[:rows], workload.batch_size, verbose=0, callbacks=list(callbacks))
            return (time.perf_counter() - start) / steps

        return seconds_a_step

    runs = {
        "plain": contender(workload.model),
        "ours": contender(workload.model, three_callbacks(log_dir)),
    }
    if name == "mlp":
        every_step = three_callbacks(log_dir, histogram_steps=1)
        runs["ours, histograms every step"] = contender(workload.model, every_step, 0.25)
    if with_alternatives:
        for label, (model, share) in alternatives(name, log_dir).items():
            runs[label] = contender(model, share=share)

    for run in runs.values():
        run(steps=3)
    times = {label: [] for label in runs}
    for index in range(rounds):
        for label in list(runs)[:: -1 if index % 2 else 1]:
            times[label].append(runs[label]())
    plain = times.pop("plain")
    print(f"{name}: a plain step takes {statistics.median(plain) * 1000:.2f} ms")
    for label, seconds in times.items():
        ratios = [ours / base for ours, base in zip(seconds, plain, strict=True)]
        low, middle, high = statistics.quantiles(ratios, n=4, method="inclusive")
        print(f"  {label:<36} {middle:5.2f}  (quartiles {low:.2f} to {high:.2f})", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only-ours", action="store_true")
    arguments = parser.parse_args()
    print(f"{keras.backend.backend()}, Keras {keras.version()}, {os.cpu_count()} cores")
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        for name in arguments.workloads:
            compare(name, arguments.rounds, folder, not arguments.only_ours)
