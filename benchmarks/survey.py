"""A survey's time over a training epoch's, and its peak memory at ten times the batches.

Run `python benchmarks/survey.py`, with `KERAS_BACKEND` set to choose the backend.
"""

import argparse
import resource
import statistics
import subprocess
import sys
import time

import keras
from workloads import WORKLOADS

import keras_gradcb as gradcb

# Every survey compiles its step anew, and that time is counted. The epoch is compiled already.
# So that compiling weighs as it does in use, an epoch is as long as one of MNIST.
MNIST_STEPS = 469


def time_ratios(name, steps, rounds):
    workload = WORKLOADS[name]()
    x, y = workload.data(steps)
    options = {"batch_size": workload.batch_size, "verbose": 0}
    workload.model.fit(*workload.data(2), **options)
    # TensorFlow can take long to dispose of a fit's data iterator, which would flatter the survey.
    step_ends = []
    stopwatch = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda batch, logs: step_ends.append(time.perf_counter())
    )
    stopwatch.async_safe = True
    ratios = []
    for _ in range(rounds):
        start = time.perf_counter()
        workload.model.fit(x, y, callbacks=[stopwatch], **options)
        epoch, start = max(step_ends) - start, time.perf_counter()
        gradcb.survey_gradients(workload.model, x, y, **options)
        ratios.append((time.perf_counter() - start) / epoch)
    return ratios


def print_peak_memory(batches):
    workload = WORKLOADS["mlp"]()
    batch = workload.data(1)
    gradcb.survey_gradients(workload.model, (batch for _ in range(batches)), verbose=0)
    print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)


def peak_memory(batches):
    """In a process of its own, since a peak never falls."""
    command = [sys.executable, __file__, "--peak-of", str(batches)]
    return int(subprocess.run(command, capture_output=True, check=True).stdout.split()[-1])


def with_spread(ratios):
    return f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="*", default=["mlp", "cnn"], choices=WORKLOADS)
    parser.add_argument("--steps", type=int, default=MNIST_STEPS, help="batches in an epoch")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--memory-batches", type=int, default=100, help="0 skips the check")
    parser.add_argument("--peak-of", type=int, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.peak_of:
        print_peak_memory(arguments.peak_of)
        return

    print(f"Backend: {keras.backend.backend()}")
    # First, because a new process starts with its parent's peak.
    if few := arguments.memory_batches:
        ratio = peak_memory(10 * few) / peak_memory(few)
        print(f"mlp: peak memory at {10 * few} batches over {few}: {ratio:.2f}")
    for name in arguments.workloads:
        ratios = time_ratios(name, arguments.steps, arguments.rounds)
        print(f"{name}: survey over epoch: {with_spread(ratios)}", flush=True)


if __name__ == "__main__":
    main()
