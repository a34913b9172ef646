"""Times `diagnose` against the first training step on ResNet50 at 32x32, tracing included.

    python benchmarks/diagnosis_time.py

Each measurement has a fresh process, so that neither warms a cache for the other.
"""

from __future__ import annotations

import subprocess
import sys
import time

BATCH_SIZE = 128


def measure(task: str) -> tuple[float, float]:
    """Seconds on the clock, and of CPU time, which a busy machine disturbs less."""
    import keras
    from diagnosis_parts import application, digit_photos

    import keras_gradcb as gradcb

    x, y = (array[:BATCH_SIZE] for array in digit_photos())
    model = application(keras.applications.ResNet50)
    clock, cpu = time.perf_counter(), time.process_time()
    if task == "diagnose":
        gradcb.diagnose(model, x, y, batch_size=BATCH_SIZE)
    else:
        model.fit(x, y, batch_size=BATCH_SIZE, verbose=0)
    return time.perf_counter() - clock, time.process_time() - cpu


def in_fresh_process(task: str) -> list[float]:
    output = subprocess.check_output([sys.executable, __file__, task], text=True)
    return [float(word) for word in output.split()[-2:]]


def main() -> None:
    times = zip(in_fresh_process("step"), in_fresh_process("diagnose"), strict=True)
    for kind, (step, diagnose) in zip(("clock", "CPU"), times, strict=True):
        print(f"{kind}: step {step:.1f} s, diagnose {diagnose:.1f} s, ratio {diagnose / step:.2f}")


if __name__ == "__main__":
    if len(sys.argv) > 1:
        print(*measure(sys.argv[1]))
    else:
        main()
