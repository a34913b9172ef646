"""What a callback asks of a step, and the requests of all callbacks combined."""

import dataclasses
import functools
import inspect
import math
import numbers
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, TypeAlias

import keras
import numpy as np

from keras_gradcb._step import Batch, GradientResult, OptimizerNames, Plan, Tensor
from keras_gradcb._step.rules import NUMBER_RULES, FiniteCheck, NumberRule
from keras_gradcb._step.sources import SETTINGS_COLUMNS
from keras_gradcb._utils.arguments import flag, rejection

Setting: TypeAlias = float | Mapping[str, float] | Callable[..., Tensor]
OnWeights: TypeAlias = Callable[[dict[str, Tensor], Mapping[str, keras.Variable]], None]
Retry: TypeAlias = Callable[[GradientResult], Batch]
WeightFilter: TypeAlias = Callable[[Mapping[str, keras.Variable]], Iterable[str]]
_plan = functools.lru_cache(Plan)  # Equal plans are one object, which is quicker to compare.


@dataclasses.dataclass(frozen=True, kw_only=True)
class GradientRequest:
    """What `GradientCallback.gradient_request` asks of one step.

    The step is compiled once for each combination of fields that are not `None`, while their values
    may change freely. So between uses, give `gradients=False`, `max_norm=math.inf` or a factor of 1
    instead of `None`. A step that asks for more than `check_finite` runs outside the compiled loop
    of `steps_per_execution`.

    `max_norm`, `clip_norm` and `learning_rate_factor` act inside the compiled step, on each
    optimizer's share of the unclipped gradient. If several callbacks ask, the lowest limit holds
    and the factors are multiplied. Each of the three takes one of these forms:

    - A number of at least 0.
    - A dict from optimizer name, as in `GradientReport.optimizer_norms`, to such a number.
    - A function that makes the number from the norm. It is traced once, so write it with
      `keras.ops`, define it once, and bind the numbers that change to its keywords with
      `functools.partial`. A method or a closure is refused. A negative result counts as 0.

    Args:
        gradients: Whether `GradientResult.gradients` holds the backend's tensors. For NumPy arrays
            in the report, set the callback's `gradient_freq` instead.
        on_batch: Called with the batch that `train_step` gets, just before the step. The callbacks
            are then asked for their requests again. It needs `fit`.
        retry: Called with the `GradientResult` of a skipped step, before any callback sees it. If
            it returns a batch, the callbacks are asked again, and that batch runs instead, once.
            To run the same batch, return `result.withheld.data`, and ask for `rewind_seeds` so
            that it draws the same random numbers. It needs `fit`.
        on_weights: Called after the update as `on_weights(before, after)`. Both map names to
            trainable weights: copies from before the update, and the variables themselves.
        weights_before: Called with the trainable weights by name. It returns the names that
            `before` must hold, which saves copying the others.
        check_finite: Whether to skip the step if it is not finite, as `GradientNaNCheck` does.
        rewind_seeds: Whether a skipped step also restores the random generators, so that the next
            step draws the same numbers.
        max_norm: The step is skipped unless its global norm is at most this. So NaN and Inf are
            skipped too, except for an overflow that the loss scaler handles.
        clip_norm: Gradients with a larger global norm are scaled down to this norm. Reports keep
            the norm from before. It needs a Keras optimizer in `fit`.
        learning_rate_factor: Multiplies the learning rate for this step only, on top of any
            schedule. `optimizer.learning_rate` is not written. It needs a Keras optimizer in `fit`.

    Raises:
        TypeError: If a field has none of the forms above.
        ValueError: If a number is negative or NaN, or a factor is infinite.

    Example:

    ```python
    class WarmUpAndClip(gradcb.GradientCallback):
        def gradient_request(self, step):
            return gradcb.GradientRequest(clip_norm=1.0, learning_rate_factor=min(1, step / 100))

    model.fit(x, y, verbose=0, callbacks=[WarmUpAndClip()])
    ```
    """

    gradients: bool | None = None
    on_batch: Callable[[Batch], None] | None = None
    retry: Retry | None = None
    on_weights: OnWeights | None = None
    weights_before: WeightFilter | None = None
    check_finite: bool = False
    rewind_seeds: bool = False
    max_norm: Setting | None = None
    clip_norm: Setting | None = None
    learning_rate_factor: Setting | None = None

    def __post_init__(self) -> None:
        flag("check_finite", self.check_finite)
        flag("rewind_seeds", self.rewind_seeds)
        for name in "on_batch", "retry", "on_weights", "weights_before":
            if (value := getattr(self, name)) is not None and not callable(value):
                raise TypeError(rejection(name, "a function", value))
        _number_rules(self)  # Checks their values.


def _number_rules(request: GradientRequest) -> list[tuple[NumberRule, Any]]:
    """Each `NumberRule` that the request asks for, with its numbers."""
    settings = ((kind, getattr(request, kind.name)) for kind in NUMBER_RULES)
    return [_read(kind, value) for kind, value in settings if value is not None]


def _read(kind: type[NumberRule], value: Any) -> tuple[NumberRule, Any]:
    """Splits a setting into the rule, which is compiled, and its numbers, which are not."""
    if callable(value):
        bound = value if isinstance(value, functools.partial) else functools.partial(value)
        numeric = all(isinstance(x, numbers.Real) for x in bound.keywords.values())
        # A trace would keep whatever else the function can reach as it was at the first step.
        is_pure = inspect.isfunction(bound.func) and not (bound.args or bound.func.__closure__)
        if not (numeric and is_pure and len(bound.keywords) <= SETTINGS_COLUMNS):
            rule = "a function that is no method or closure, with only numbers bound to keywords"
            raise TypeError(rejection(kind.name, rule, value))
        return kind(bound.func, tuple(bound.keywords)), list(bound.keywords.values())
    for number in value.values() if isinstance(value, Mapping) else [value]:
        if isinstance(number, bool) or not isinstance(number, numbers.Real):
            raise TypeError(rejection(kind.name, "a number, a dict of them, or a function", value))
        if not (0 <= float(number) < math.inf or number == kind.neutral):
            raise ValueError(rejection(kind.name, "finite and at least 0, or None", value))
    return kind(), value


class CombinedRequest(NamedTuple):
    """The requests of all callbacks for one step."""

    plan: Plan
    gradients: bool
    on_batch: list[Callable[[Batch], None]]
    retries: list[Retry]
    on_weights: list[OnWeights]
    weights_before: list[WeightFilter]  # One for each of `on_weights`.
    numbers: list[Any]  # For each `NumberRule`: a number, a dict, or a list for its function.

    @property
    def needs_host(self) -> bool:
        """Whether the step must run on its own, outside the loop of `steps_per_execution`."""
        return any((self.gradients, self.on_batch, self.retries, self.on_weights, self.numbers))

    def settings(self, names: OptimizerNames) -> np.ndarray | None:
        """The step's input: a row for each `NumberRule`, and a column for each optimizer."""
        if not self.numbers:
            return None
        table = np.zeros((len(self.numbers), SETTINGS_COLUMNS), np.float32)
        # The number rules come first, and the finite check after them has no row.
        for row, rule, value in zip(table, self.plan.rules, self.numbers, strict=False):
            if isinstance(value, list):
                row[: len(value)] = value
            elif isinstance(value, Mapping) and isinstance(rule, NumberRule):
                row[:] = rule.neutral
                row[list(map(names.column, value))] = list(value.values())
            else:
                row[:] = value
        return table


def combine(requests: list[GradientRequest]) -> CombinedRequest:
    with_numbers = [pair for request in requests for pair in _number_rules(request)]
    checks = [FiniteCheck()] if any(r.check_finite for r in requests) else []
    plan = _plan(
        rules=(*(rule for rule, _ in with_numbers), *checks),
        keeps_gradients=any(r.gradients is not None for r in requests),
        rewinds_seeds=any(r.rewind_seeds for r in requests),
    )
    return CombinedRequest(
        plan,
        gradients=any(r.gradients for r in requests),
        on_batch=[r.on_batch for r in requests if r.on_batch],
        retries=[r.retry for r in requests if r.retry],
        on_weights=[r.on_weights for r in requests if r.on_weights],
        weights_before=[r.weights_before or list for r in requests if r.on_weights],
        numbers=[value for _, value in with_numbers],
    )
