"""Step time over a plain step: `python benchmarks/speed.py [workload ...]`.

A machine's speed drifts within a second, so the contenders take short turns inside one `fit`.
"plain again" shows what noise is left.
"""

import argparse
import dataclasses
import os
import random
import statistics
import tempfile
import time
from collections.abc import Callable
from unittest import mock

import keras
from alternatives import alternatives
from workloads import WORKLOADS, three_callbacks

NEVER = 10**9
TURN_SECONDS = 0.15
FEWEST_TIMED_STEPS = 2


@dataclasses.dataclass
class Contender:
    train_function: Callable
    callbacks: list = dataclasses.field(default_factory=list)
    step_times: list = dataclasses.field(default_factory=list)

    def steps_to_time(self):
        fitting = round(TURN_SECONDS / min(self.step_times)) if self.step_times else 0
        return max(FEWEST_TIMED_STEPS, fitting)


class Turns(keras.callbacks.CallbackList):
    """Hands a running `fit` to one contender after another. Each sees a short fit of its own.

    A turn's clock runs from the end of its first step until its callbacks have closed their files.
    """

    def __init__(self, model, schedule):
        super().__init__(add_history=True, model=model)
        self._trained = model
        self._schedule = list(schedule)
        self._turn = None

    def on_train_batch_begin(self, batch, logs=None):
        if self._turn is None:
            self._contender = contender = self._schedule.pop(0)
            self._steps, self._timed = -1, contender.steps_to_time()
            self._trained.train_function = contender.train_function
            self._turn = keras.callbacks.CallbackList(
                contender.callbacks, model=self._trained, verbose=0
            )
            self._turn.on_train_begin()
            self._turn.on_epoch_begin(0)
        self._turn.on_train_batch_begin(batch, logs)

    def on_train_batch_end(self, batch, logs=None):
        self._turn.on_train_batch_end(batch, logs)
        self._steps += 1
        if self._steps == 0:
            float(logs["loss"])  # Waits for the step, which on JAX may still run.
            self._start = time.perf_counter()
        elif self._steps == self._timed:
            self._turn.on_epoch_end(0)
            self._turn.on_train_end()
            self._contender.step_times.append((time.perf_counter() - self._start) / self._timed)
            # On JAX, reading a callback's model also settles its state, as an epoch's end would.
            self._turn.model.stop_training = not self._schedule
            self._turn = None


def train_function_of(model, workload):
    model.fit(*workload.data(1), workload.batch_size, verbose=0)
    return model.train_function


def compare(name, log_dir, options):
    workload = WORKLOADS[name]()
    plain = train_function_of(workload.model, workload)
    contenders = {
        "plain": Contender(plain),
        "plain again": Contender(plain),
        # The step is compiled as it is by default, ready for a histogram.
        "ours": Contender(plain, three_callbacks(log_dir, histogram_steps=NEVER)),
    }
    if name == "mlp":
        every_step = three_callbacks(log_dir, histogram_steps=1)
        contenders["ours, histograms every step"] = Contender(plain, every_step)
    if keras.backend.backend() == "jax":
        # Any batch hook makes `fit` wait for each step, as a report must.
        idle = keras.callbacks.LambdaCallback(on_train_batch_end=lambda batch, logs: None)
        contenders["an empty batch callback"] = Contender(plain, [idle])
    if not options.only_ours:
        for label, model in alternatives(name, log_dir).items():
            contenders[label] = Contender(train_function_of(model, workload))

    order, everyone = random.Random(0), list(contenders.values())
    # The first round only warms up.
    rounds = [order.sample(everyone, len(everyone)) for _ in range(1 + options.rounds)]
    turns = Turns(workload.model, (contender for round_ in rounds for contender in round_))
    # `Turns` has batch hooks, which would keep us from reading ahead as in an ordinary fit.
    with mock.patch("keras_gradcb._fit.hook.may_change_data", return_value=False):
        workload.model.fit(*workload.data(500), workload.batch_size, epochs=NEVER, callbacks=turns)

    base = contenders.pop("plain").step_times[1:]
    print(f"{name}: a plain step takes {statistics.median(base) * 1000:.2f} ms")
    for label, contender in contenders.items():
        ratios = [a / b for a, b in zip(contender.step_times[1:], base, strict=True)]
        low, middle, high = statistics.quantiles(ratios, n=4, method="inclusive")
        print(f"  {label:<36} {middle:5.2f}  (quartiles {low:.2f} to {high:.2f})", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=100)
    parser.add_argument("--only-ours", action="store_true", help="leave out the alternatives")
    arguments = parser.parse_args()
    print(f"{keras.backend.backend()}, Keras {keras.version()}, {os.cpu_count()} cores")
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        for name in arguments.workloads:
            compare(name, folder, arguments)
