"""The largest class or sample weight in a classifier's `fit`, which raises its typical norm."""

from typing import Any

import keras
import numpy as np

from keras_gradcb._backend import backend
from keras_gradcb._keras import internals

# A weight above this multiple of the median comes from a corrupt record, not from a rare class.
ABSURD_WEIGHT = 1e5


def heaviest_in_fit(model: keras.Model) -> float:
    """The largest weight of a class or a row, or 0 if the model is no classifier."""
    given = internals.fit_variable(model, "class_weight")
    class_weights = [] if given is None else [weight for _, weight in given.items()]
    if not (class_weights or _has_cross_entropy(model)):
        return 0.0
    return float(max([_heaviest(internals.fit_variable(model, "sample_weight")), *class_weights]))


def _has_cross_entropy(model: keras.Model) -> bool:
    losses = keras.tree.flatten(getattr(model, "loss", None))
    names = [f"{type(x).__name__} {getattr(x, '__name__', x)}".lower() for x in losses if x]
    return bool(names) and all("crossentropy" in n or n.endswith(" bce") for n in names)


def _heaviest(sample_weight: Any) -> float:
    """The largest plausible weight in `fit`'s argument, and at least 1."""
    found = [1.0]
    for given in keras.tree.flatten(sample_weight):
        if given is not None:
            weights = np.asarray(backend().to_numpy(given) if keras.ops.is_tensor(given) else given)
            if weights.dtype.kind in "fiu" and (weights := weights[weights > 0]).size:
                found.append(weights[weights <= ABSURD_WEIGHT * np.median(weights)].max())
    return float(max(found))
