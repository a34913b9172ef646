"""Healthy runs must have no incident: `python benchmarks/recovery_healthy.py [name ...]`.

Each model is trained twice, with and without `GradientRecovery`, and the weights are compared.
The GAN is that of the examples, and runs on TensorFlow only.
"""

import argparse
import contextlib
import math
import runpy
import sys
import tempfile
from functools import partial
from pathlib import Path

import keras
import numpy as np
from diagnosis.data import digits
from diagnosis.models import COLLECTIONS
from diagnosis.models.development import mlp
from diagnosis.models.parts import program, trained
from keras.optimizers import SGD, Adam
from keras.optimizers.schedules import CosineDecayRestarts

import keras_gradcb as gradcb

BATCH = 32
# Three times the steps in which a model was seen to train. The large ones get as many as then.
LONGER, LARGE = 3, ("MobileNetV2", "EfficientNetB0", "ResNet50")


def restarted(optimizer, rate, **options):
    return mlp(2, "relu", optimizer(CosineDecayRestarts(rate, 150, t_mul=1.5), **options))


RUNS = [
    *(run for runs in COLLECTIONS.values() for run in runs if not run.fault),
    program("restarts_sgd", None, digits, partial(restarted, SGD, 0.1, momentum=0.9)),
    program("restarts_adam", None, digits, partial(restarted, Adam, 0.01)),
    program("second_fit", None, digits, lambda: trained(mlp(2, "relu"), digits(), 100)),
]


def gan():
    example = Path(__file__).parents[1] / "examples" / "custom_train_step.py"
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        return runpy.run_path(str(example))["gan"]


if keras.backend.backend() == "tensorflow":
    RUNS.append(program("gan", None, lambda: (digits()[0], None), gan, steps=3000))


def weights_after(run, *callbacks):
    model, x, y = run.make()
    steps = run.steps * (1 if run.name in LARGE else LONGER)
    epochs = math.ceil(steps / math.ceil(len(x) / BATCH))
    model.fit(x, y, BATCH, epochs, verbose=0, callbacks=list(callbacks))
    return model.get_weights()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*")
    names, disturbed = parser.parse_args().names, 0
    for run in RUNS:
        if run.name in names or not names:
            recovery = gradcb.GradientRecovery(verbose=0)
            pairs = zip(weights_after(run, recovery), weights_after(run), strict=True)
            gap = max(np.abs(a - b).max() for a, b in pairs)
            disturbed += bool(recovery.incidents)
            print(f"{run.name:24} incidents: {len(recovery.incidents)}, weights differ by {gap:g}")
            for incident in recovery.incidents[:3]:
                print(f"    step {incident.step} {incident.action}: {incident.reason}")
            sys.stdout.flush()
    print(f"{keras.backend.backend()}: {disturbed} had an incident.")


if __name__ == "__main__":
    main()
