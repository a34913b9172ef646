"""A run with every kind of state: `preempted_run.py FOLDER [CALL]`.

With CALL it kills itself at that call of a function that a step or a backup goes through.
"""

import itertools
import os
import pickle
import signal
import sys

import keras
import numpy as np
from helpers import BATCH, data, dense_model, fit, poisoned, read_log, state
from recovery_helpers import ScaleWeights

import keras_gradcb as gradcb

# A resumed run adds a point to some of the sparse tags, to write over what it replaces.
DENSE = [f"gradients/{name}" for name in ("global_norm", "clip_threshold", "stopping_norm")]
DENSE += ["_overview/loss", "_overview/learning_rate"]


def make_model():
    keras.utils.set_random_seed(0)
    middle = [keras.layers.Dropout(0.2), keras.layers.BatchNormalization(name="norm")]
    return dense_model(keras.optimizers.Adam(0.01), middle)


def run(folder, *others, order=1, shuffle=False):
    """Returns all that the run has left behind."""
    x, y = data(11)
    x, y[2 * BATCH] = poisoned(x, 6), -9999
    recovery, check = gradcb.GradientRecovery(verbose=0), gradcb.GradientNaNCheck("skip")
    clip, history = gradcb.GradientAutoClip(50, window=8, warmup=5), gradcb.GradientHistory()
    stopping = gradcb.GradientNormStopping(1e9, relative=True, patience=75, verbose=0)
    board = gradcb.GradientTensorBoard(f"{folder}/logs", histogram_freq=0)
    backup = gradcb.GradientBackupAndRestore(f"{folder}/backup")
    callbacks = [recovery, check, clip, history, stopping, board, backup, ScaleWeights(68)][::order]
    fit(model := make_model(), x, y, *callbacks, *others, epochs=9, shuffle=shuffle)
    log = read_log(f"{folder}/logs")
    last = max(log["_overview/layers"])
    return {
        "state": state(model),
        "incidents": [list(vars(incident).values()) for incident in recovery.incidents],
        "factor": recovery.learning_rate_factor,
        "steps": [check.skipped_steps, clip.clipped_steps, stopping.stopped_step],
        "history": [history.steps, history.global_norms, history.norms],
        "curves": {tag: log[tag] for tag in DENSE} | {"picture": log["_overview/layers"][last]},
    }


def kill_at(call):
    calls = itertools.count(1)

    def counting(function):
        def counted(*args, **kwargs):
            if next(calls) == call:
                os.kill(os.getpid(), signal.SIGKILL)
            return function(*args, **kwargs)

        return counted

    np.lib.format.write_array = counting(np.lib.format.write_array)
    os.replace = counting(os.replace)
    ScaleWeights.on_gradients = counting(ScaleWeights.on_gradients)


if __name__ == "__main__":
    for call in sys.argv[2:]:
        kill_at(int(call))
    with open(f"{sys.argv[1]}/result.pickle", "wb") as file:
        pickle.dump(run(sys.argv[1]), file)
