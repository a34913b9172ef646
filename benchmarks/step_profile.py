"""Where a watched step's time goes: `python benchmarks/step_profile.py [workload] [options]`.

It samples the main thread, and gives each sample to the innermost part that is on the stack. The
shares are multiples of a plain step, so they add up to the ratio of `speed.py`.
"""

import argparse
import collections
import functools
import signal
import time

import keras
from speed import seconds
from workloads import WORKLOADS, three_callbacks

_INTERVAL, _ROUNDS = 0.002, 3
KERAS, OTHER = "Keras: the step and the data", "Joining `fit`, and patches"
# By the name of one of our functions, or by a part of a file's path. On JAX, `call` starts the
# compiled step, which also measures and decides, and `unpack` waits for it.
PARTS = {
    KERAS: ["keras/src/", "torch/_dynamo/", "call", "unpack"],
    "Measuring and deciding": ["examine", "conclude"],
    "Saving state for a rollback": ["_backend/torch/state.py"],
    "Histograms, with copying the weights": ["_stats/summaries.py", "copy_weights"],
    "Reading the row, and the callbacks": ["_step/row.py", "deliver"],
}


@functools.cache
def part_of(code):
    is_ours = "keras_gradcb" in code.co_filename
    for part, places in PARTS.items():
        paths = [place for place in places if "/" in place]
        if (is_ours and code.co_name in places) or any(p in code.co_filename for p in paths):
            return part
    return None


def profile(fit):
    """Seconds by part. A signal waits for a long call, so each sample counts the time up to it."""
    spent, last = collections.Counter(), [time.perf_counter()]

    def sample(_, frame):
        part, is_ours = None, False
        while frame and not part:
            part = part_of(frame.f_code)
            in_package = "keras_gradcb" in frame.f_code.co_filename
            # Our code that Keras has called is ours, unless it belongs to a part by its name.
            is_ours = is_ours and not in_package if part else is_ours or in_package
            frame = frame.f_back
        part = OTHER if is_ours and part in (KERAS, None) else part or KERAS
        spent[part] += time.perf_counter() - last[0]
        last[0] = time.perf_counter()

    signal.signal(signal.SIGALRM, sample)
    signal.setitimer(signal.ITIMER_REAL, _INTERVAL, _INTERVAL)
    fit()
    signal.setitimer(signal.ITIMER_REAL, 0)
    return spent


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", nargs="?", default="tiny", choices=WORKLOADS)
    parser.add_argument("--steps", type=int, default=1500)
    parser.add_argument("--histograms", action="store_true", help="on every step")
    parser.add_argument("--jit-compile", action="store_true", help="XLA, or `torch.compile`")
    options = parser.parse_args()
    ours = functools.partial(three_callbacks, histogram_steps=1 if options.histograms else None)
    fits = []
    for callbacks in None, ours:
        workload = WORKLOADS[options.workload]()
        workload.model.jit_compile |= options.jit_compile
        fit = functools.partial(seconds, workload.model, batch_size=workload.batch_size)
        fit(workload.data(3), callbacks=callbacks)  # Compiles.
        fits.append(functools.partial(fit, workload.data(options.steps), callbacks=callbacks))
    plain, watched = collections.Counter(), collections.Counter()
    for _ in range(_ROUNDS):
        plain += profile(fits[0])
        watched += profile(fits[1])
    step = plain.total() / (_ROUNDS * options.steps)
    print(f"{keras.backend.backend()}, {options.workload}: a plain step takes {step * 1e3:.2f} ms")
    for part, spent in [*watched.most_common(), ("All", watched.total())]:
        print(f"  {part:40}{spent / plain.total():5.2f}")
