"""What a survey found, and the clipping thresholds that follow from it."""

import dataclasses
import math
import warnings
from typing import Any

import numpy as np

from keras_gradcb._analysis.survey import plots
from keras_gradcb._stats.magnitudes import Magnitudes
from keras_gradcb._utils import arguments, figures
from keras_gradcb._utils.names import Selection

_PROMISED_ERROR = 0.1
_MOST_LISTED = 5


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class GradientSurvey:
    """The gradients of a dataset, as `survey_gradients` returns them.

    A variable that the loss does not depend on has zeros throughout.

    Attributes:
        global_norms: The global norm of each batch.
        norms: Name to the variable's norm in each batch.
        sums: Name to the sum of the batches' gradients, shaped like the variable.
        mean_abs: Name to the mean of their absolute values, shaped like the variable.
        nonfinite_batches: Indices of the batches whose loss or gradient is NaN or Inf. They keep
            their place in `global_norms` and `norms`, and count in nothing else.
        noise_scale: The gradient noise scale in samples, which is about the largest useful batch
            size (McCandlish et al., 2018). It is infinite if the mean gradient cannot be told
            from zero, as near a minimum, and NaN for a single batch.

    Example:

    ```python
    survey = gradcb.survey_gradients(model, x, y)
    optimizer = keras.optimizers.Adam(clipvalue=survey.suggest_clipvalue(99))
    survey.plot_sums("kernel").savefig("sums.png")
    ```
    """

    global_norms: np.ndarray
    norms: dict[str, np.ndarray]
    sums: dict[str, np.ndarray]
    mean_abs: dict[str, np.ndarray]
    nonfinite_batches: list[int]
    noise_scale: float
    _magnitudes: Magnitudes
    _variables: dict[str, Any]
    _samples: int

    def suggest_global_clipnorm(self, factor: float = 1.5) -> float:
        """Returns `factor` times the mean global norm, for an optimizer's `global_clipnorm`."""
        factor = arguments.number("factor", factor)
        return _threshold(factor * float(self._finite(self.global_norms).mean()))

    def suggest_clipnorm(self, factor: float = 1.5) -> float:
        """Returns `factor` times the largest mean norm of a variable, for `clipnorm`."""
        factor = arguments.number("factor", factor)
        return _threshold(factor * max(self._mean_norms().values()))

    def suggest_clipvalue(self, percentile: float = 99.9) -> float:
        """Returns that percentile of all elements' magnitudes, within 10%, for `clipvalue`."""
        percentile = arguments.number("percentile", percentile, maximum=100)
        self._require_finite_batch()
        value, low, high = self._magnitudes.percentile(percentile)
        if max(value - low, high - value) > _PROMISED_ERROR * value:
            warnings.warn(
                f"The survey sampled too few elements to fix percentile {percentile} within 10%: "
                f"it lies between {low:.3g} and {high:.3g}. Ask for a less extreme percentile, "
                "or survey more batches.",
                stacklevel=2,
            )
        return _threshold(value)

    def plot(self) -> Any:
        """Returns a Matplotlib figure: norms by batch, their distribution, and each variable's."""
        global_norms = self._finite(self.global_norms)
        return plots.plot_norms(
            self._finite(np.arange(len(self.global_norms))),
            global_norms,
            {name: self._finite(norms) for name, norms in self.norms.items()},
            self.nonfinite_batches,
            self.suggest_global_clipnorm() if global_norms.any() else None,
        )

    def plot_sums(self, variables: Any = None) -> Any:
        """Returns a Matplotlib figure with a heat map of each variable's summed gradient.

        Args:
            variables: `None` for all, or one or several Keras variables or regular expressions.
        """
        names = Selection(variables).pick(self._variables)
        self._require_finite_batch()
        return plots.plot_sums({name: self.sums[name] for name in names})

    def __repr__(self) -> str:
        return f"<GradientSurvey of {len(self.global_norms)} batches, {len(self.norms)} variables>"

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(str(self))

    def __str__(self) -> str:
        batches, bad = len(self.global_norms), self.nonfinite_batches
        sizes = f"batches: {batches}, samples: {self._samples}, variables: {len(self.norms)}"
        lines = [f"Gradient survey ({sizes})"]
        if bad:
            listed = ", ".join(map(str, bad[:_MOST_LISTED])) + ", …" * (len(bad) > _MOST_LISTED)
            lines.append(
                f"Left out: {len(bad)} with NaN or Inf (batch {listed}). "
                "`locate_nonfinite` finds the cause."
            )
        if len(bad) < batches:
            lines += self._describe_norms()
        return "\n".join(lines)

    def _describe_norms(self) -> list[str]:
        norms, means = self._finite(self.global_norms), self._mean_norms()
        if not norms.any():
            return ["Every gradient is zero. `diagnose` finds the cause."]
        largest = sorted(means, key=means.__getitem__, reverse=True)[:_MOST_LISTED]
        worst = self._finite(np.arange(len(self.global_norms)))[norms.argmax()]
        global_clipnorm = self.suggest_global_clipnorm()
        clipped = int((norms > global_clipnorm).sum())
        clipvalue, _, _ = self._magnitudes.percentile(99.9)
        return [
            f"Global norm: mean {norms.mean():.3g}, median {np.median(norms):.3g}, "
            f"largest {norms.max():.3g} (batch {worst})",
            f"Noise scale: {self._describe_noise()}",
            "Largest mean norms:",
            *(f"  {means[name]:<9.3g} {figures.shortened(name, 66)}" for name in largest),
            "Suggested clipping (use one):",
            f"  global_clipnorm={global_clipnorm:.3g}, which clips {clipped} of these batches",
            f"  clipnorm={self.suggest_clipnorm():.3g}",
            f"  clipvalue={clipvalue:.3g}" if clipvalue else "  no clipvalue: 99.9% are zeros",
        ]

    def _describe_noise(self) -> str:
        if math.isnan(self.noise_scale):
            return "unknown, as it needs two batches"
        if math.isinf(self.noise_scale):
            return "infinite, as the mean gradient is lost in noise (a minimum, or little data)"
        return f"{self.noise_scale:.3g} samples, about the largest useful batch size"

    def _mean_norms(self) -> dict[str, float]:
        return {name: float(self._finite(norms).mean()) for name, norms in self.norms.items()}

    def _finite(self, by_batch: np.ndarray) -> np.ndarray:
        self._require_finite_batch()
        return np.delete(by_batch, self.nonfinite_batches)

    def _require_finite_batch(self) -> None:
        if len(self.nonfinite_batches) == len(self.global_norms):
            raise ValueError(
                "Every batch of this survey had a NaN or Inf in its loss or gradient, so there "
                "are no statistics. Find the cause with `locate_nonfinite(model, x, y)`."
            )


def _threshold(value: float) -> float:
    if not value:
        warnings.warn(
            "The suggestion is 0, which Keras takes as no clipping: all the gradients that it "
            "rests on are zero. Ask for a higher percentile, or find the cause with `diagnose`.",
            stacklevel=3,
        )
    return value
