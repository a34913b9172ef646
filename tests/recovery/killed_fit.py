"""A fit that overfits, with Keras' common callbacks: `killed_fit.py FOLDER EPOCH`.

As a program, it kills itself in the middle of that epoch.
"""

import os
import pathlib
import signal
import sys

import keras
from helpers import data, dense_model, fit, values
from keras.callbacks import CSVLogger, EarlyStopping, ModelCheckpoint, ReduceLROnPlateau

import keras_gradcb as gradcb

EPOCHS = 30


def run(folder, *others, order=1):
    """Returns all that the fit has left behind."""
    folder = pathlib.Path(folder)
    folder.mkdir(exist_ok=True)
    callbacks = [
        ReduceLROnPlateau(factor=0.8, patience=2),
        EarlyStopping(patience=6, restore_best_weights=True),
        ModelCheckpoint(folder / "best.keras", save_best_only=True),
        CSVLogger(folder / "epochs.csv"),
    ]
    callbacks = [[gradcb.GradientBackupAndRestore(folder)], callbacks, list(others)][::order]
    (x, y), model = data(), dense_model(keras.optimizers.Adam(0.02))
    history = fit(
        model, x, y, *sum(callbacks, []), epochs=EPOCHS, validation_data=(x, y / 2)
    ).history
    history.pop("gradient_norm")  # Only callbacks that come after ours see it.
    rows = [line.split(",") for line in (folder / "epochs.csv").read_text().splitlines()]
    return {
        "weights": values(model.weights),
        "best": values(keras.models.load_model(folder / "best.keras").weights),
        "history": history,
        "csv": [(row[0], row[-1]) for row in rows],
    }


class Kill(gradcb.GradientCallback):
    def on_gradients(self, report):
        if (report.epoch, report.batch) == (int(sys.argv[2]), 1):
            os.kill(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    run(sys.argv[1], Kill())
