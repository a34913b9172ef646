"""Measures the gradients of one run of the step, and has the rules decide about them.

This runs while the step is traced, or on every step if the backend does not trace. Any value here
may therefore be a symbolic tensor, and the code must not branch on one.
"""

import contextlib
import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

import keras
import numpy as np

from keras_gradcb._keras import optimizers
from keras_gradcb._step.losses import LossTracker
from keras_gradcb._step.norms import l2_norm, norms_from_squares
from keras_gradcb._step.ops import Flag, Holder, Ops
from keras_gradcb._step.records import Tensor
from keras_gradcb._step.row import APPLIED, CALLS, PART_HEADER, SKIPPED
from keras_gradcb._step.rules import Decision, Dry, NumberRule, Plan, Update
from keras_gradcb._step.sources import GradientSource, OptimizerNames

# Each watched variable, with its values before the step and now: one of each for every replica.
WrittenState = list[tuple[keras.Variable, list[Tensor], list[Tensor]]]


@dataclasses.dataclass
class UpdateDecision:
    """The combined decision of all rules about one call of `apply`. The backend carries it out."""

    ops: Ops
    optimizer: keras.Optimizer
    proceed: Flag  # Whether to make the call.
    overflow: Flag  # Whether the loss scaler must lower its scale.
    row_part: Holder
    rate_factors: list[Tensor]
    gradient_factors: dict[int, Tensor] = dataclasses.field(default_factory=dict)  # By position.
    accumulators: Sequence[tuple[keras.Variable, Tensor]] = ()  # Each with the factor for it.

    def scale_gradients(self, gradients: Sequence[Tensor]) -> list[Tensor]:
        """Scales the call's gradients, and also those that its optimizer has accumulated."""
        times, factors = self.ops.times, self.gradient_factors
        for accumulator, factor in self.accumulators:
            accumulator.assign(times(accumulator.value, factor))
        return [times(g, factors[i]) if i in factors else g for i, g in enumerate(gradients)]

    def scaled_rate(self) -> contextlib.AbstractContextManager:
        """A context for the call, in which the learning rate is scaled."""
        if not self.rate_factors:
            return contextlib.nullcontext()
        return optimizers.scaled_rate(self.optimizer, math.prod(self.rate_factors))


class _ForwardPass(NamedTuple):
    """What is known about the forward pass. "Bad" means not finite."""

    loss: Tensor | None
    rows: Tensor
    bad_loss: Flag
    state: list[keras.Variable]
    bad_state: Tensor  # A flag for each variable in `state`.
    is_bad: Flag


class StepRun:
    """One run of the step, shared by its replicas. It builds the row that `row.py` describes."""

    def __init__(
        self, ops: Ops, plan: Plan, names: OptimizerNames, known_sources: dict, settings: Tensor
    ) -> None:
        self.ops, self.scope, self.settings = ops, ops.scope(), settings
        self.sources: list[GradientSource] = []
        self.rows: list[Tensor] = []  # The batch size, for each replica.
        self.loss_trackers: list[LossTracker] = []  # One for each replica.
        self.read_state: Callable[[], WrittenState] = list  # The backend sets this.
        self._plan, self._names, self._known_sources = plan, names, known_sources
        self._row_parts: list[Holder] = []  # One for each source.
        self._gradients: list[Holder] = []
        self._forward: _ForwardPass

    def loss_scale(self, optimizer: keras.Optimizer) -> Tensor | None:
        """The optimizer's loss scale. A dry run may lower it without changing the optimizer."""
        scale = optimizers.loss_scale(optimizer)
        if self._plan.is_dry and optimizers.is_dynamic_scaler(optimizer):
            return scale * self.settings[self._plan.rules.index(Dry()), 0]
        return scale

    def examine(
        self,
        optimizer: keras.Optimizer | None,
        gradients: Sequence[Tensor],
        variables: Sequence[keras.Variable],
        losses: Sequence[Tensor] | None = None,
        is_returned: bool = False,
    ) -> UpdateDecision:
        """Measures the gradients that are about to be applied, and decides about them.

        Args:
            optimizer: The optimizer that will get the gradients, if there is one.
            gradients: A tensor or `None` for each variable.
            variables: The variables that the gradients belong to.
            losses: The batch's loss on each replica. By default, the loss trackers are asked.
            is_returned: Whether the step returned these gradients in its logs.
        """
        ops, xp = self.ops, self.ops.xp
        # 1. Find the gradients as the optimizer will apply them.
        # The "gradients" of float8 scales are new values for them, and are left out.
        real = [i for i, v in enumerate(variables) if not getattr(v, "overwrite_with_gradient", 0)]
        present = [i for i in real if gradients[i] is not None]
        measured = [variables[i] for i in present]
        scale = None if optimizer is None else self.loss_scale(optimizer)
        will_update = optimizer is not None and not self._plan.is_dry
        accumulations = optimizers.accumulations(optimizer, measured) if will_update else []
        values = self._as_applied([gradients[i] for i in present], scale, accumulations)

        missing = [variables[i] for i in real if gradients[i] is None]
        accumulated = [list(accumulation.accumulators) for accumulation in accumulations]
        source = GradientSource(optimizer, measured, missing, accumulated, is_returned)
        # An eager step gets here every time. Reusing the source reuses what it has cached.
        source = self._known_sources.setdefault(source.identity, source)
        float16 = source.squared_in_float16

        # 2. Measure them.
        squares, rate, scale_and_due, sizes = self._gather(
            losses,
            ops.sums_of_squares(values),
            [optimizers.current_rate(optimizer) if will_update else math.nan],
            [0.0 if scale is None else scale, *(a.due for a in accumulations)],
            [keras.ops.max(abs(ops.dense(values[i])), initial=0.0) for i in float16],
        )
        norms = norms_from_squares(ops, values, squares)
        if float16 and optimizers.squares_in(optimizer) == "norm":
            # Keras sums the squares of all variables in the widest of their types.
            whole = l2_norm(norms, xp) if len(float16) == len(measured) else None
            sizes = ops.join([norms[i] if whole is None else whole for i in float16])

        # 3. Ask the rules.
        overflow = scaler_handles_it = np.False_
        if optimizers.is_dynamic_scaler(optimizer):
            overflow = ~xp.all(xp.isfinite(norms))
            scaler_handles_it = overflow & (scale_and_due[0] > 1)
        due = [scale_and_due[1 + i] > 0 for i in range(len(accumulations))]
        due_norms = norms
        if due and self.settings is not None:
            is_due = ops.join(source.per_variable(due, 1.0)) > 0
            due_norms = xp.where(is_due, norms, xp.zeros_like(norms))
        is_safe = functools.partial(source.has_safe_squares, ops, norms, sizes)
        decisions = self._decide(source, Update(ops, norms, due_norms, is_safe, scaler_handles_it))

        # 4. Record the numbers, and combine the decisions.
        rates = [d.rate_factor for d in decisions if d.rate_factor is not None]
        rate = functools.reduce(ops.times, rates, rate)
        is_skipped = self._record(source, decisions, overflow, [rate, scale_and_due, norms, sizes])
        if self._plan.keeps_gradients:
            self._gradients += [ops.hold(self.scope, value) for value in values]
        proceed = ~_any([is_skipped, *(decision.skip for decision in decisions)])
        result = UpdateDecision(ops, optimizer, proceed, overflow, self._row_parts[-1], rates)
        if asked := [d.gradient_factor for d in decisions if d.gradient_factor is not None]:
            factor = functools.reduce(xp.minimum, asked)
            when_due = [xp.where(flag, factor, xp.ones_like(factor)) for flag in due]
            factors = source.per_variable(when_due, factor)
            result.gradient_factors = dict(zip(present, factors, strict=True))
            totals = (item for a in accumulations for item in a.accumulators.items())
            result.accumulators = [(total, factors[i]) for i, total in totals if total is not None]
        return result

    def conclude(self, losses: Sequence[Tensor] | None) -> Flag:
        """Whether to roll the step back. Given `losses`, checks them and the state once more."""
        if losses is not None or not self.sources:
            self._gather(losses)
        self._skips = self._skips_so_far([np.False_] * len(self._plan.rollback_rules))
        return _any(self._skips)

    def mark_not_applied(self, is_skipped: Flag, kept: Sequence[Holder]) -> None:
        """If the step is skipped after all, marks its updates as not applied, except `kept`."""
        for part in self._row_parts:
            if part not in kept:
                values = part.read()
                calls, applied = values[CALLS], (values[APPLIED] > 0) & ~is_skipped
                calls = self.ops.xp.where(is_skipped, calls > 0, calls)
                part.write(self.ops.join([calls, applied, values[SKIPPED:]]))

    def outputs(self) -> tuple[list[keras.Variable], bool, Tensor, list[Tensor]]:
        """The watched state, whether there is a loss, the row, and the kept gradients."""
        forward = self._forward
        loss = 0.0 if forward.loss is None else forward.loss
        header = [self._as_bits(self._skips), forward.bad_loss, loss, forward.rows]
        parts = [part.read_and_reset() for part in self._row_parts]
        row = self.ops.join([*header, forward.bad_state, *parts])
        gradients = [holder.read() for holder in self._gradients]
        return forward.state, forward.loss is not None, row, gradients

    def _decide(self, source: GradientSource, update: Update) -> list[Decision]:
        """Each rule's decision."""
        name = None if source.optimizer is None else self._names.name(source.optimizer)
        decisions = []
        for index, rule in enumerate(self._plan.rules):
            if not isinstance(rule, NumberRule):
                decisions.append(rule.decide(update, None))
            elif source.is_returned and self.sources:
                decisions.append(Decision())  # The rule has acted on the optimizers' gradients.
            else:
                column = slice(None) if rule.function else self._names.column(name)
                decisions.append(rule.decide(update, self.settings[index, column]))
        return decisions

    def _record(
        self, source: GradientSource, decisions: list[Decision], overflow: Flag, numbers: list
    ) -> Flag:
        """Writes the source's part of the row. Returns whether the step is skipped by now."""
        ops, forward, part = self.ops, self._forward, Holder()
        if ops.scope() != self.scope:
            part = ops.nested_holder(self.scope, ops.join([*[0.0] * PART_HEADER, *numbers]))
        self._row_parts.append(part)
        self.sources.append(source)
        pairs = zip(self._plan.rules, decisions, strict=True)
        skips = self._skips_so_far([decision.skip for rule, decision in pairs if rule.rolls_back])
        is_skipped = _any(skips)
        applied = ~_any([is_skipped, overflow])
        if source.is_returned and set(map(id, source.variables)).isdisjoint(map(id, forward.state)):
            applied = np.True_  # No write to these weights was seen, so none can be undone.
        rest = [applied, self._as_bits(skips), forward.bad_loss, *numbers]
        if (earlier := part.read()) is None:
            part.write(ops.join([1, *rest]))
        else:  # This may be a loop, in which a later pass must not hide a skipped one.
            values = ops.join([earlier[CALLS] + 1, *rest])
            part.write(ops.xp.where(earlier[SKIPPED] > 0, earlier, values))
        return is_skipped

    def _skips_so_far(self, skips_now: list[Flag]) -> list[Flag]:
        """Whether each rollback rule skips the step: now, for the forward pass, or earlier."""
        parts = [values for part in self._row_parts if (values := part.read()) is not None]
        skips = []
        for bit, rule in enumerate(self._plan.rollback_rules):
            forward = self._forward.is_bad if rule.checks_forward_pass else np.False_
            earlier = [values[SKIPPED] % 2.0 ** (bit + 1) >= 2.0**bit for values in parts]
            skips.append(_any([skips_now[bit], forward, *earlier]))
        return skips

    def _as_bits(self, flags: list[Flag]) -> Tensor:
        """The flags as one number, which keeps the row as short for several rules as for one."""
        if len(flags) < 2:
            return _any(flags)
        return self.ops.xp.sum(self.ops.times(self.ops.join(flags), 2.0 ** np.arange(len(flags))))

    def _as_applied(
        self, gradients: list[Tensor], scale: Tensor, accumulations: list[optimizers.Accumulation]
    ) -> list[Tensor]:
        """Divides by the loss scale, and averages with the accumulated gradients."""
        ops = self.ops
        values = [ops.as_gradient(gradient) for gradient in gradients]
        if scale is not None:
            inverse = 1.0 / scale
            values = [ops.times(value, inverse) for value in values]
        for accumulation in accumulations:
            for position, accumulator in accumulation.accumulators.items():
                total = ops.dense(values[position])
                if accumulator is not None:
                    total = total + ops.as_gradient(accumulator)
                values[position] = total / accumulation.steps
        return values

    def _gather(self, losses: Sequence[Tensor] | None, *groups: Sequence[Tensor]) -> list[Tensor]:
        """Returns each group of scalars as a vector, and updates `_forward`.

        The two go together because PyTorch moves them to the host, and one transfer is enough.
        """
        ops, xp = self.ops, self.ops.xp
        if losses is None:
            losses = [tracker.batch_loss() for tracker in self.loss_trackers]
        losses = [loss for loss in losses if loss is not None]
        objectives, state = [], []
        if self._plan.rollback_rules or self._plan.is_dry:
            objectives = [*losses, *(o for t in self.loss_trackers for o in t.objectives())]
        if self._plan.rollback_rules:
            state = [entry for entry in self.read_state() if _can_be_nan(entry[0].dtype)]
        *vectors, rows_and_loss, objective_markers, before, after = ops.gather(
            *groups,
            [_total(self.rows or [1]), _total(losses) / len(losses) if losses else 0.0],
            ops.finite_markers(objectives),
            self._state_markers([before for _, before, _ in state]),
            self._state_markers([after for _, _, after in state]),
        )
        bad_loss = ~xp.all(xp.isfinite(objective_markers)) if objectives else np.False_
        # What was not finite before the step, such as a constant mask, is not this batch's fault.
        bad_state = xp.isfinite(before) & ~xp.isfinite(after) if state else before
        is_bad = _any([xp.any(bad_state), bad_loss]) if state else bad_loss
        loss, variables = rows_and_loss[1] if losses else None, [entry[0] for entry in state]
        self._forward = _ForwardPass(loss, rows_and_loss[0], bad_loss, variables, bad_state, is_bad)
        return vectors

    def _state_markers(self, variables: list[list[Tensor]]) -> list[Tensor]:
        """For each variable, a scalar that is finite only if its values on all replicas are."""
        markers = iter(self.ops.finite_markers([value for values in variables for value in values]))
        return [_total([next(markers) for _ in values]) for values in variables]


def _can_be_nan(dtype: str) -> bool:
    return "float" in dtype or "complex" in dtype


def _total(values: Sequence[Tensor]) -> Tensor:
    """Unlike `sum`, this adds no op to the trace for a single value."""
    return functools.reduce(operator.add, values)


def _any(flags: Sequence[Flag]) -> Flag:
    """A logical or that leaves constants out of the trace."""
    tensors = [flag for flag in flags if flag is not np.False_]
    if any(flag is np.True_ for flag in tensors):
        return np.True_
    return functools.reduce(operator.or_, tensors) if tensors else np.False_
