"""Labels each model of the collection by training it, and writes diagnosis_labels.json.

    python benchmarks/diagnosis_labels.py [name ...]

A model trains if its loss ends below 60% of the loss of the best constant prediction.
The file holds that share for each backend, or null where the loss was not finite.
"""

from __future__ import annotations

import json
import math
import sys
from itertools import chain
from pathlib import Path

import keras
import numpy as np
from diagnosis_held_out import HELD_OUT
from diagnosis_models import DEVELOPMENT
from diagnosis_parts import Case

LABELS = Path(__file__).with_suffix(".json")
COLLECTIONS = {"Development": DEVELOPMENT, "Held out": HELD_OUT}
TRAINS_BELOW = 0.6
BATCH_SIZE = 32


def constant_loss(model: keras.Model, y: np.ndarray) -> float:
    """The loss of a model that ignores its inputs."""
    if model.loss == "mse":
        return float(y.var(axis=0).mean())
    shares = np.bincount(y.astype(int).ravel()) / y.size
    return float(-(shares * np.log(shares)).sum())


def relative_loss(case: Case) -> float:
    """The mean loss over the last tenth of training, over the constant prediction's."""
    model, x, y = case.make()
    rows = np.random.default_rng(0).integers(len(x), size=(case.steps, BATCH_SIZE))
    try:
        losses = [model.train_on_batch(x[batch], y[batch]) for batch in rows]
    except RuntimeError as error:  # PyTorch's binary cross-entropy refuses NaN.
        if "between 0 and 1" not in str(error):
            raise
        return math.nan
    return float(np.mean(losses[-case.steps // 10 :])) / constant_loss(model, y)


def trains(name: str) -> bool:
    """The label from the backend in use or, if it has none, from TensorFlow."""
    by_backend = json.loads(LABELS.read_text())
    loss = {**by_backend["tensorflow"], **by_backend.get(keras.backend.backend(), {})}[name]
    return loss is not None and loss < TRAINS_BELOW


def main(names: list[str]) -> None:
    by_backend = json.loads(LABELS.read_text())
    labels = by_backend.setdefault(keras.backend.backend(), {})
    for case in chain(*COLLECTIONS.values()):
        if names and case.name not in names:
            continue
        loss = relative_loss(case)
        labels[case.name] = float(f"{loss:.3g}") if math.isfinite(loss) else None
        print(f"{case.name:28} planted: {case.planted!s:13} {labels[case.name]}", flush=True)
        LABELS.write_text(json.dumps(by_backend, indent=1) + "\n")
        keras.backend.clear_session()


if __name__ == "__main__":
    main(sys.argv[1:])
