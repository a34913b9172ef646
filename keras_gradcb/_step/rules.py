"""What can be done about an update inside the step: skip it, clip it, or scale its rate.

A rule is a pure function from an `Update` to a `Decision`. Rules are compiled into the step. Their
numbers, the *settings*, are an input of the step, so those can change without a new trace.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import ClassVar, NamedTuple

import keras
import numpy as np

from keras_gradcb._step.norms import l2_norm
from keras_gradcb._step.ops import Flag, Ops
from keras_gradcb._step.records import Tensor


class Update(NamedTuple):
    """What is known about one call of an optimizer, before the call is made."""

    ops: Ops
    # One norm for each variable. Under accumulation it is of the sum so far, divided by the steps.
    norms: Tensor
    due_norms: Tensor  # The same, but 0 for a variable that this call does not change yet.
    has_safe_squares: Callable[[], Flag]  # Whether the optimizer's squares will not overflow.
    scaler_handles_it: Flag  # Whether this is an overflow for which the loss scale will be lowered.


class Decision(NamedTuple):
    """What one rule wants done about an update."""

    skip: Flag = np.False_
    gradient_factor: Tensor = None  # At most 1. If several rules give one, the smallest is used.
    rate_factor: Tensor = None  # If several rules give one, they are multiplied.


@dataclasses.dataclass(frozen=True)
class Rule:
    name: ClassVar[str]  # The field of `GradientRequest` that asks for it.
    rolls_back: ClassVar[bool] = False  # Whether a skipped step's other writes are undone too.
    checks_forward_pass: ClassVar[bool] = False  # Whether a non-finite loss or state skips too.
    needs_optimizer: ClassVar[bool] = False  # Whether it changes the call of a Keras optimizer.

    def decide(self, update: Update, setting: Tensor) -> Decision:
        """Runs at each `apply`. `setting` holds this rule's numbers for this step."""
        raise NotImplementedError


class FiniteCheck(Rule):
    """Skips a step with NaN or Inf in its gradients, their squares, its loss or its state."""

    name, rolls_back, checks_forward_pass = "check_finite", True, True

    def decide(self, update: Update, setting: Tensor) -> Decision:
        return Decision(skip=~(update.has_safe_squares() | update.scaler_handles_it))


class Dry(Rule):
    """Skips every update, for a dry run. Its setting is a factor on a dynamic loss scale."""

    name = "dry_run"

    def decide(self, update: Update, setting: Tensor) -> Decision:
        return Decision(skip=np.True_)


@dataclasses.dataclass(frozen=True)
class NumberRule(Rule):
    """A rule that takes one number: its setting, or what the user's function makes of the norm."""

    neutral: ClassVar[float] = math.inf  # The number with which it does nothing.
    function: Callable[..., Tensor] | None = None
    keywords: tuple[str, ...] = ()  # The function's arguments, whose values are the setting.

    def decide_from_norm(self, update: Update, norm: Tensor, number: Tensor) -> Decision:
        """`norm` is the optimizer's global norm, and `number` is at least 0."""
        raise NotImplementedError

    def decide(self, update: Update, setting: Tensor) -> Decision:
        ops, tensor = update.ops, keras.ops.convert_to_tensor
        # A rule that skips checks every batch. A spike in the accumulators would fail later ones.
        norm = l2_norm(update.norms if self.rolls_back else update.due_norms, ops.xp)
        if self.function is not None:
            values = ops.join([norm, setting])
            arguments = {key: tensor(values[1 + i]) for i, key in enumerate(self.keywords)}
            norm = tensor(norm)  # From here on, compare with the rounded norm that it sees.
            if (setting := self.function(norm, **arguments)) is None:
                raise TypeError(f"The function for `{self.name}` must return a number.")
            setting = keras.ops.maximum(setting, 0.0)
        pair = ops.join([norm, setting])  # Gives both the same type.
        return self.decide_from_norm(update, pair[0], pair[1])


class NormLimit(NumberRule):
    """Skips a step whose norm is over the limit, or is not finite."""

    name, rolls_back = "max_norm", True

    def decide_from_norm(self, update: Update, norm: Tensor, number: Tensor) -> Decision:
        # Not `~(norm <= number)`: TensorFlow rewrites that to `>`, which lets NaN through.
        over = ((norm > number) | ~update.ops.xp.isfinite(norm)) & ~update.scaler_handles_it
        # An infinite number means no limit, unless a function made it from an infinite norm.
        return Decision(skip=over if self.function else over & (number < math.inf))


class Clip(NumberRule):
    """Scales gradients down to the given global norm."""

    name, needs_optimizer = "clip_norm", True

    def decide_from_norm(self, update: Update, norm: Tensor, number: Tensor) -> Decision:
        xp = update.ops.xp
        exceeds = xp.isfinite(norm) & (norm > number)
        return Decision(gradient_factor=xp.where(exceeds, number / norm, xp.ones_like(norm)))


class RateFactor(NumberRule):
    """Multiplies the learning rate."""

    name, needs_optimizer, neutral = "learning_rate_factor", True, 1.0

    def decide_from_norm(self, update: Update, norm: Tensor, number: Tensor) -> Decision:
        return Decision(rate_factor=number)


NUMBER_RULES = NormLimit, Clip, RateFactor


@dataclasses.dataclass(frozen=True)
class Plan:
    """What a step is compiled to do besides measuring norms. Each plan is compiled once."""

    rules: tuple[Rule, ...] = ()
    keeps_gradients: bool = False
    rewinds_seeds: bool = False

    @functools.cached_property
    def rollback_rules(self) -> tuple[Rule, ...]:
        """The rules for which the step must be able to undo what it wrote."""
        return tuple(rule for rule in self.rules if rule.rolls_back)

    @functools.cached_property
    def is_dry(self) -> bool:
        return Dry() in self.rules
