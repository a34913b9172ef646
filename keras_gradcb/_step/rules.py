"""What can be done about an update inside the step, one small rule each.

A rule is a pure function from an `Update` to a `Decision`. Rules are compiled into the step. The
numbers that they go by are an input of it, so those can change without a new trace.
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
    """What is known of one call of an optimizer, before it is made."""

    ops: Ops
    norms: Tensor  # One for each variable. Under accumulation, of the sum so far ÷ all steps.
    due_norms: Tensor  # The same, but 0 for a variable that this call does not yet change.
    has_safe_squares: Callable[[], Flag]  # Whether the optimizer's squares will not overflow.
    scaler_answers: Flag  # Whether this is an overflow for which the loss scale will be lowered.


class Decision(NamedTuple):
    withhold: Flag = np.False_
    gradient_factor: Tensor = None  # At most 1. Of several rules' the smallest counts.
    rate_factor: Tensor = None  # Several rules' are multiplied.


@dataclasses.dataclass(frozen=True)
class Rule:
    name: ClassVar[str]  # The field of `GradientRequest` that asks for it.
    takes_back: ClassVar[bool] = False  # Whether a withheld step's other writes are undone too.
    needs_optimizer: ClassVar[bool] = False  # Whether it changes the call, which we must then see.

    def decide(self, update: Update, setting: Tensor) -> Decision:
        """Runs at each `apply`. `setting` holds the numbers that came in for this step."""
        raise NotImplementedError

    def rejects(self, forward_is_bad: Flag) -> Flag:
        """Runs at the step's end too: whether NaN or Inf in the loss or state withholds it."""
        return np.False_


class Guard(Rule):
    name, takes_back = "check_finite", True

    def decide(self, update: Update, setting: Tensor) -> Decision:
        return Decision(withhold=~(update.has_safe_squares() | update.scaler_answers))

    def rejects(self, forward_is_bad: Flag) -> Flag:
        return forward_is_bad


class Dry(Rule):
    """Withholds every update. Its setting is a factor on a dynamic loss scale."""

    name = "dry_run"

    def decide(self, update: Update, setting: Tensor) -> Decision:
        return Decision(withhold=np.True_)


@dataclasses.dataclass(frozen=True)
class NumberRule(Rule):
    """Goes by one number: its setting, or what the user's function makes of the norm."""

    neutral: ClassVar[float] = math.inf  # The number with which it does nothing.
    function: Callable[..., Tensor] | None = None
    keywords: tuple[str, ...] = ()  # The function's arguments, whose values are the setting.

    def judge(self, update: Update, norm: Tensor, number: Tensor) -> Decision:
        raise NotImplementedError

    def decide(self, update: Update, setting: Tensor) -> Decision:
        ops, tensor = update.ops, keras.ops.convert_to_tensor
        # A withheld batch is judged at once: a spike in the accumulators would fail all later ones.
        norm = l2_norm(update.norms if self.takes_back else update.due_norms, ops.xp)
        if self.function is not None:
            values = ops.join([norm, setting])
            arguments = {key: tensor(values[1 + i]) for i, key in enumerate(self.keywords)}
            norm = tensor(norm)  # From here on, compare with the rounded norm that it sees.
            if (setting := self.function(norm, **arguments)) is None:
                raise TypeError(f"The function for `{self.name}` must return a number.")
            setting = keras.ops.maximum(setting, 0.0)
        pair = ops.join([norm, setting])  # Gives both the same type.
        return self.judge(update, pair[0], pair[1])


class NormLimit(NumberRule):
    name, takes_back = "max_norm", True

    def judge(self, update: Update, norm: Tensor, number: Tensor) -> Decision:
        # Not `~(norm <= number)`: TensorFlow rewrites that to `>`, which lets NaN through.
        over = ((norm > number) | ~update.ops.xp.isfinite(norm)) & ~update.scaler_answers
        # An infinite number means no limit. A function's may only come from an infinite norm.
        return Decision(withhold=over if self.function else over & (number < math.inf))


class Clip(NumberRule):
    name, needs_optimizer = "clip_norm", True

    def judge(self, update: Update, norm: Tensor, number: Tensor) -> Decision:
        xp = update.ops.xp
        exceeds = xp.isfinite(norm) & (norm > number)
        return Decision(gradient_factor=xp.where(exceeds, number / norm, xp.ones_like(norm)))


class RateFactor(NumberRule):
    name, needs_optimizer, neutral = "learning_rate_factor", True, 1.0

    def judge(self, update: Update, norm: Tensor, number: Tensor) -> Decision:
        return Decision(rate_factor=number)


NUMBER_RULES = NormLimit, Clip, RateFactor


@dataclasses.dataclass(frozen=True)
class Plan:
    """What a step is compiled to do besides measuring norms."""

    rules: tuple[Rule, ...] = ()
    keeps_gradients: bool = False
    rewinds_seeds: bool = False

    @functools.cached_property
    def takes_back(self) -> tuple[Rule, ...]:
        """The rules for which the step must be able to undo what it wrote."""
        return tuple(rule for rule in self.rules if rule.takes_back)

    @functools.cached_property
    def is_dry(self) -> bool:
        return Dry() in self.rules
