"""Settles how well a program trains, by training it. The results are kept in labels.json."""

import json
import math
from pathlib import Path

import keras
import numpy as np

LABELS = Path(__file__).with_name("labels.json")
BATCH_SIZE = 32
# A model trains if its loss ends below this share of the best constant prediction's.
TRAINS_BELOW = 0.6


def score(program, relabel=False):
    """R², or the share of a majority guess's errors that the trained model removes; at least 0."""
    return _label("score", _measure_score, program, relabel)


def trains(program, relabel=False):
    """Whether the loss ends well below that of a model that ignores its inputs.

    These programs take long to train, so a backend without a label of its own uses TensorFlow's.
    """
    loss = _label("relative_loss", _measure_relative_loss, program, relabel, "tensorflow")
    return loss is not None and loss < TRAINS_BELOW


def fit(model, x, y, steps):
    """Returns False if the framework raises, as some do on labels out of range."""
    try:
        model.fit(x, y, BATCH_SIZE, math.ceil(steps * BATCH_SIZE / len(y)), verbose=0)
    except Exception:
        return False
    return True


def _label(kind, measure, program, relabel, fallback_backend=None):
    """Returns the stored label, after measuring it if there is none or `relabel` is true."""
    backend = keras.backend.backend()
    by_backend = json.loads(LABELS.read_text())[kind]
    known = by_backend.get(fallback_backend, {}) | by_backend.get(backend, {})
    if program.name in known and not relabel:
        return known[program.name]
    label = measure(program)
    labels = json.loads(LABELS.read_text())  # A run on another backend may have added to it.
    labels[kind].setdefault(backend, {})[program.name] = label
    LABELS.write_text(json.dumps(labels, indent=1) + "\n")
    return label


def _measure_score(program):
    model, x, y = program.make()
    if not fit(model, x, y, program.steps):
        return 0.0
    return round(max(float(_score_predictions(model, x, y, program.task)), 0.0), 2)


def _score_predictions(model, x, y, task):
    outputs = model.predict(x, batch_size=512, verbose=0).astype("float64")
    outputs, y = outputs.reshape(len(y), -1), y.reshape(len(y), -1).astype("float64")
    if not np.isfinite(outputs).all():
        return 0.0
    if task == "values":
        return 1 - ((outputs - y) ** 2).sum() / ((y - y.mean(0)) ** 2).sum()
    if outputs.shape[1] > 1 and (y.shape[1] == 1 or (y.sum(1) == 1).all()):
        outputs, y = outputs.argmax(1), y[:, 0] if y.shape[1] == 1 else y.argmax(1)
    elif len(np.unique(y)) == 2:
        takes_logits = getattr(model.loss, "from_logits", False) and outputs.min() < 0
        outputs, y = outputs > (0 if takes_logits else 0.5), y == y.max()
    else:
        outputs = outputs.round()
    majority = np.unique(y, return_counts=True)[1].max() / y.size
    return ((outputs == y).mean() - majority) / (1 - majority)


def _measure_relative_loss(program):
    """The mean loss of the last tenth of training over a constant's, or `None` if not finite."""
    model, x, y = program.make()
    rows = np.random.default_rng(0).integers(len(x), size=(program.steps, BATCH_SIZE))
    try:
        losses = [model.train_on_batch(x[batch], y[batch]) for batch in rows]
    except RuntimeError as error:  # PyTorch's binary cross-entropy refuses NaN.
        if "between 0 and 1" not in str(error):
            raise
        return None
    loss = float(np.mean(losses[-program.steps // 10 :])) / _constant_loss(model, y)
    return float(f"{loss:.3g}") if math.isfinite(loss) else None


def _constant_loss(model, y):
    """The loss of the best model that ignores its inputs."""
    if model.loss == "mse":
        return float(y.var(axis=0).mean())
    shares = np.bincount(y.astype(int).ravel()) / y.size
    return float(-(shares * np.log(shares)).sum())
