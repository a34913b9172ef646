"""Tells what a loss expects: for Keras' losses by name, and for others by calling them."""

import contextlib
import functools
import math
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import keras
import numpy as np

from keras_gradcb._analysis.generators import preserving_generators
from keras_gradcb._analysis.losses import keras_function, options_of
from keras_gradcb._backend import backend
from keras_gradcb._keras import patches

_FAMILIES = {
    "binary": "binary_crossentropy binary_focal_crossentropy",
    "categorical": "categorical_crossentropy categorical_focal_crossentropy kl_divergence",
    "sparse": "sparse_categorical_crossentropy sparse_categorical_focal_crossentropy "
    "categorical_generalized_cross_entropy",
    "distance": "mean_squared_error mean_absolute_error mean_absolute_percentage_error "
    "mean_squared_logarithmic_error huber log_cosh poisson",
    "overlap": "dice tversky",
    "margin": "hinge squared_hinge",
    "direction": "cosine_similarity",
}
CROSS_ENTROPIES = ("binary", "categorical", "sparse")
# These take the logarithm of the outputs, or divide by the targets.
LOGARITHMIC = ("mean_squared_logarithmic_error", "poisson")
RELATIVE = "mean_absolute_percentage_error"
# From a probability of 1e-3 to one of 1e-6, a logarithm doubles. A bounded score stays below this.
_STILL_RISING = 1.2


class LossForm(NamedTuple):
    """What a loss expects, and whether it falls as the outputs get worse."""

    family: str | None  # A key above, or `None` if it is unknown.
    from_logits: bool = False
    rewards_errors: bool = False


def form_by_name(loss: keras.Loss) -> LossForm:
    name, config = keras_function(loss), options_of(loss)
    family = next((family for family, names in _FAMILIES.items() if name in names.split()), None)
    is_by_row = family == "overlap" or config.get("axis", -1) == -1
    return LossForm(family if is_by_row else None, config.get("from_logits", False))


def without_effects(function: Callable[..., Any]) -> Callable[..., np.ndarray]:
    """Runs a user's code on arrays of our own making, and lets it change nothing."""

    def stateless(*arrays: Any) -> Any:
        with keras.StatelessScope():
            return function(*map(keras.ops.convert_to_tensor, arrays))

    run = backend().compile_briefly(stateless)

    def on_host(*arrays: np.ndarray) -> np.ndarray:
        # What Keras says of these arrays would only confuse the user.
        with (
            warnings.catch_warnings(),
            preserving_generators(),
            patches.intercept(backend().lenient_losses(True)),
        ):
            warnings.simplefilter("ignore")
            return backend().to_numpy(run(*(array.astype("float32") for array in arrays)))

    return on_host


class CustomLoss:
    """A loss of the user's own, as a function of arrays. It gives NaN where the loss raises."""

    def __init__(self, loss: keras.Loss, output_shape: tuple[int, ...]) -> None:
        self._run, self._shape = without_effects(loss), output_shape

    def __call__(self, targets: np.ndarray, outputs: np.ndarray) -> float:
        with contextlib.suppress(Exception), np.errstate(all="ignore"):
            return float(np.mean(self._run(targets, outputs.reshape(self._shape))))
        return math.nan

    def form(self, targets: np.ndarray, outputs: np.ndarray) -> LossForm:
        form = self._form(targets, outputs)
        if form.family == "categorical" and outputs.shape[-1] == 1:
            # A ranking loss looks alike, but does not care for the level of all outputs.
            low, high = (self(targets, np.full_like(outputs, level)) for level in (0.1, 0.9))
            return form if high < 0.9 * low else LossForm(None)
        return form

    def _form(self, targets: np.ndarray, outputs: np.ndarray) -> LossForm:
        """Calls the loss on outputs that are right, unsure, wrong and far out.

        A distance is 0 for right outputs, and goes on growing far out. A cross-entropy of logits
        levels off as they get surer. One of probabilities goes on rising as the right answer's
        nears 0. An overlap is bounded. The factors below only allow for rounding and smoothing.
        """
        if not np.nanmax(targets) > np.nanmin(targets):  # Placeholders, as a triplet loss gets.
            return LossForm(None)
        units = outputs.shape[-1]
        labels = np.arange(outputs.size // units).reshape(outputs.shape[:-1]) % max(units, 2)
        right = labels[..., None] if units == 1 else labels[..., None] == np.arange(units)
        right, is_sparse = right.astype("float32"), targets.size != outputs.size
        if is_sparse and (targets.size != labels.size or (targets != targets.round()).any()):
            return LossForm(None)
        clean = (labels if is_sparse else right).reshape(targets.shape)
        loss = functools.partial(self, clean)
        wrong = 1 - right if units == 1 else np.roll(right, 1, axis=-1)

        exact, unsure = loss(right.clip(1e-6, 1 - 1e-6)), loss(np.full_like(right, 0.5))
        far = [(loss(right + 3 * sign), loss(right + 30 * sign)) for sign in (1, -1)]
        for sign in 1, -1:
            grows = all(0 < 1.5 * sign * near < sign * further for near, further in far)
            if grows and abs(exact) < 0.02 * sign * unsure:
                return LossForm("distance", rewards_errors=sign < 0)

        def blank(value: float) -> float:
            return self(np.zeros_like(clean), np.full_like(right, value))

        sure, surer = (loss((2 * right - 1) * size) for size in (10, 30))
        if exact - sure > 0.3 * (unsure - sure) > 0 and abs(sure - surer) < 0.01 * (unsure - sure):
            is_binary = not is_sparse and blank(10) > blank(0) + 1e-3
            return LossForm(
                "sparse" if is_sparse else "binary" if is_binary else "categorical", True
            )
        # The mark of a logarithm: it goes on rising as the right answer's probability nears 0.
        bad, worse = (loss(wrong.clip(least, 1 - least)) - exact for least in (1e-3, 1e-6))
        if bad != 0 and worse / bad > _STILL_RISING:
            if is_sparse:
                return LossForm("sparse", rewards_errors=bad < 0)
            if abs(blank(1 - 1e-6)) > _STILL_RISING * abs(blank(1 - 1e-3)) > 0:
                return LossForm("binary", rewards_errors=bad < 0)
            return LossForm("categorical" if blank(0.5) == 0 else None, rewards_errors=bad < 0)
        # A score such as Dice's: bounded, and steady from right over unsure to wrong.
        is_bounded = abs(loss(right + 30) - exact) < 3 * abs(bad)
        is_steady = not is_sparse and bad != 0 and 0 < (unsure - exact) / bad < 1
        return LossForm("overlap" if is_bounded and is_steady else None, rewards_errors=bad < 0)

    def ignored_class(self, targets: np.ndarray, outputs: np.ndarray) -> int | None:
        """The lowest or highest label, if the outputs for it do not count, as for padding."""
        labels, loss = targets.reshape(*outputs.shape[:-1], 1), self(targets, outputs)
        for label in labels.min(), labels.max():
            changed = np.where(labels == label, np.roll(outputs, 1, axis=-1), outputs)
            if not np.array_equal(changed, outputs) and self(targets, changed) == loss:
                return int(label)
        return None

    def normalizes(self, targets: np.ndarray) -> bool:
        """Whether it divides each row of outputs by its sum. That depends on the backend."""
        outputs = np.random.default_rng(0).uniform(0.1, 0.9, self._shape)
        plain, scaled = (self(np.ones_like(targets), outputs * factor) for factor in (1, 100))
        return abs(plain - scaled) < 1e-3 * plain

    def mixes_rows(self, targets: np.ndarray, outputs: np.ndarray) -> bool:
        """Whether each output meets every row's target: then their order makes no difference."""
        if targets.size != outputs.size or not np.ptp(targets) > 0:
            return False
        right = 0.1 + 0.8 * (targets - targets.min()) / np.ptp(targets)
        right = right.reshape(outputs.shape)
        order = np.argsort(right.reshape(len(right), -1)[:, 0])
        opposite = np.empty_like(right)
        opposite[order] = right[order[::-1]]
        paired, reordered = self(targets, right), self(targets, opposite)
        moved = abs(self(targets, right / 2) - paired)
        if np.array_equal(right, opposite) or not abs(reordered - paired) < 1e-4 * moved:
            return False
        # A loss between two distributions mixes rows on purpose, and does not favour a constant.
        mean = np.broadcast_to(targets.mean(axis=0), targets.shape)
        return not self(targets, targets) < self(targets, mean) - 1e-3 * moved
