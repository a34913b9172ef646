"""Lowers the learning rate for the rest of a fit, and for whatever is saved from it."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras.callbacks import LearningRateScheduler

from keras_gradcb._backend import backend
from keras_gradcb._fit import neighbours
from keras_gradcb._keras import optimizers
from keras_gradcb._recovery.keras_callbacks import of_type

# The arguments of Keras' schedules that are rates.
_RATES = "initial_learning_rate", "end_learning_rate", "warmup_target", "values"


@dataclasses.dataclass
class RateCut:
    """A rate that is a number is written to its optimizer. A schedule is scaled in the step.

    Attributes:
        factor: The product of the cuts so far.
        written: The optimizers' rates as they were last left, to tell when a callback sets them.
        in_step: Whether the step applies the factor, as the rates cannot be written.
    """

    factor: float = 1.0
    written: list[float] = dataclasses.field(default_factory=list)
    in_step: bool = False

    def cut(self, model: keras.Model, factor: float) -> None:
        self.follow(model)
        self.factor *= factor
        self._write(model, [rate * factor for rate in _read(model)])

    def follow(self, model: keras.Model) -> None:
        """Keeps the cut when a callback has set a rate.

        One that works from the present rate, as `ReduceLROnPlateau` does, has kept the cut. One
        that follows a plan of its own has not, and its rate is nearer to the one without the cut.
        """
        if self.factor == 1 or self.in_step or (rates := _read(model)) == self.written:
            return
        if len(rates) != len(self.written):  # The optimizers are new.
            self.written = [0.0] * len(rates)
        pairs, middle = zip(rates, self.written, strict=True), math.sqrt(self.factor)
        self._write(model, [new * self.factor if new * middle > old else new for new, old in pairs])

    def check_step(self, used: float | None) -> None:
        """A `train_step` that sets the rate itself overwrites the cut."""
        if used and self.written and not np.isclose(self.written, used, 1e-2, 0).any():
            self.written, self.in_step = [], True

    def hide_from_schedulers(self, model: keras.Model) -> list[Any]:
        """Lets each `LearningRateScheduler` work on the rate without the cut in its next turn, and
        cuts what it sets. That is right whether or not its function uses the rate that it gets."""

        def without_cut(hook: Callable[[], None]) -> None:
            self.follow(model)
            self._write(model, [rate / self.factor for rate in self.written])
            hook()
            self._write(model, [rate * self.factor for rate in _read(model)])

        schedulers = of_type(model, LearningRateScheduler) if self.written else []
        return [neighbours.around_hook(model, s, "on_epoch_begin", without_cut) for s in schedulers]

    def advice(self, model: keras.Model) -> str:
        """What to train with next time. The cuts need not have found the best rate."""
        self.follow(model)
        inner = _innermost(model)
        if len(inner) == 1 and self.written and not of_type(model, LearningRateScheduler):
            rate = f"{self.written[0]:.3g}"
            return f"The optimizer keeps its reduced learning rate of {rate}. Use at most that."
        source: Any = optimizers.rate_source(inner[0]) if len(inner) == 1 else None
        if type(source).__module__.startswith("keras.src.optimizers.schedules."):
            config = {k: v for k, v in source.get_config().items() if k != "name" and v is not None}
            for key in config.keys() & set(_RATES):
                config[key] = keras.tree.map_structure(self._scaled, config[key])
            arguments = ", ".join(f"{key}={value!r}" for key, value in config.items())
            schedule = f"keras.optimizers.schedules.{type(source).__name__}({arguments})"
            return f"A schedule does not keep the cut. Next time, use {schedule}."
        return f"Next time, multiply each learning rate or schedule by {self.factor:g} or less."

    def _scaled(self, rate: float) -> float:
        return float(f"{rate * self.factor:.6g}")

    def _write(self, model: keras.Model, rates: list[float]) -> None:
        self.in_step |= not rates
        if not self.in_step:
            for variable, rate in zip(_variables(model), rates, strict=True):
                variable.assign(rate)
        self.written = [] if self.in_step else _read(model)


def _innermost(model: keras.Model) -> list[keras.Optimizer]:
    held = optimizers.optimizers_of(model)
    return list(dict.fromkeys(inner for outer in held for inner in optimizers.innermost(outer)))


def _variables(model: keras.Model) -> list[keras.Variable]:
    """The variables that hold the rates. Empty unless every rate is a number."""
    backend().sync(model)
    sources = list(map(optimizers.rate_source, _innermost(model)))
    return sources if all(isinstance(source, keras.Variable) for source in sources) else []


def _read(model: keras.Model) -> list[float]:
    return [float(backend().to_numpy(variable.value)) for variable in _variables(model)]
