"""Measuring and judging one step, written once for all backends.

This runs while the step is traced, or on every step where there is no tracing.
"""

import dataclasses
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np

from keras_gradcb._backend.protocol import Backend, Holder, Tensor
from keras_gradcb._keras import optimizers
from keras_gradcb._step import row as layout
from keras_gradcb._step.losses import LossNotes
from keras_gradcb._step.norms import global_norm, norms_from_squares
from keras_gradcb._step.records import Plan
from keras_gradcb._step.row import OptimizerNames, Site

MOST_CLIPPED_OPTIMIZERS = 32

# Each watched variable, with its values before the step and now: one of each for every replica.
StateReader = Callable[[], list[tuple[Any, list[Tensor], list[Tensor]]]]


@dataclasses.dataclass
class Verdict:
    """What to do about one call of `apply`."""

    proceed: Any  # False if the guard withholds the call.
    overflow: Any  # True if the loss scaler must lower its scale.
    factors: list[Any] | None  # Clipping factors, one for each gradient of the call.
    accumulators: list[tuple[Any, Any]]  # Accumulators to clip too, with their factors.
    holder: Holder


@dataclasses.dataclass
class _Forward:
    """What the forward pass has shown."""

    loss: Any
    rows: Any
    bad_loss: Any
    state: list[Any]
    bad_state: Tensor
    bad: Any


class Examination:
    """One step, shared by its replicas."""

    def __init__(
        self,
        backend: Backend,
        plan: Plan,
        optimizer_names: OptimizerNames,
        known_sites: dict[tuple, Site],
        settings: Tensor = None,
        read_state: StateReader = list,
        dry_run: bool = False,
    ) -> None:
        self.plan = plan
        self.sites: list[Site] = []
        self.rows: list[Any] = []  # Of the batch, for each replica.
        self.notes: list[LossNotes] = []
        self.scope = backend.scope()
        self.read_state = read_state
        self.backend = backend
        self._optimizer_names = optimizer_names
        self._known_sites = known_sites
        self._settings = settings
        self._dry_run = dry_run
        self._holders: list[Holder] = []
        self._gradients: list[Callable[[], list[Tensor]]] = []
        self._forward: _Forward | None = None

    def loss_scale(self, optimizer: Any) -> Any:
        scale = optimizers.loss_scale(optimizer)
        if self._dry_run and optimizers.is_dynamic_scaler(optimizer):
            # A dry run may not move the scaler, so it has a way of its own to lower the scale.
            return scale * self._settings[0]
        return scale

    def examine(
        self,
        optimizer: Any,
        gradients: Sequence[Tensor],
        variables: Sequence[Any],
        losses: Sequence[Any] | None = None,
        returned: bool = False,
    ) -> Verdict:
        """Measures the gradients that are about to be applied, and decides on them."""
        backend, xp = self.backend, self.backend.xp
        # The "gradients" of float8 scales are new values for them.
        real = [i for i, v in enumerate(variables) if not getattr(v, "overwrite_with_gradient", 0)]
        present = [i for i in real if gradients[i] is not None]
        measured = [variables[i] for i in present]
        scale = None if optimizer is None else self.loss_scale(optimizer)
        accumulations = []
        if optimizer is not None and not self._dry_run:
            accumulations = optimizers.accumulations(optimizer, measured)
        values = self._as_applied([gradients[i] for i in present], scale, accumulations)

        site = Site(
            optimizer,
            measured,
            [variables[i] for i in real if gradients[i] is None],
            [list(accumulation.accumulators) for accumulation in accumulations],
            returned,
        )
        # An eager step comes here every time, and need not work out the same things again.
        site = self._known_sites.setdefault(site.identity, site)

        forward, (squares, scale_and_due, sizes) = self._gather(
            losses,
            backend.sums_of_squares(values),
            [0.0 if scale is None else scale, *(a.due for a in accumulations)],
            [_largest_element(backend.dense(values[i])) for i in site.narrow],
        )
        norms = norms_from_squares(backend, values, squares)
        if site.narrow and optimizers.squares_in(optimizer) == "norm":
            sizes = self._summed_sizes(site, norms)
        holder = self._new_holder(
            lambda: backend.join([*[0.0] * layout.SITE_HEADER, scale_and_due[1:], norms, sizes])
        )
        self.sites.append(site)
        if optimizer is not None:
            self._optimizer_names.index(optimizer)
        self._holders.append(holder)

        overflow: Any = np.False_
        answerable: Any = np.False_
        if optimizers.is_dynamic_scaler(optimizer):
            overflow = ~xp.all(xp.isfinite(norms))
            answerable = overflow & (scale_and_due[0] > 1)
        bad: Any = np.False_
        if self.plan.guard:
            limits = backend.times(xp.ones_like(norms), site.largest_norms)
            in_range = xp.all(norms <= limits)
            if site.narrow:
                in_range &= xp.all(sizes <= layout.LARGEST_FLOAT16_SIZE)
            bad = self._any_bad(_neither(in_range, answerable), forward.bad)
        applied = _neither(bad, overflow)
        if returned and set(map(id, measured)).isdisjoint(map(id, forward.state)):
            applied = True  # No write to these weights was seen, so none can be taken back.
        earlier = holder.read()  # In a loop, the last pass's row.
        calls = 1 if earlier is None else earlier[layout.CALLS] + 1
        row = backend.join([calls, applied, bad, forward.bad_loss, scale_and_due, norms, sizes])
        if earlier is not None:
            # A later pass must not hide a bad one.
            row = xp.where(earlier[layout.BAD] > 0, earlier, row)
        holder.write(row)
        if self.plan.gradients:
            self._keep(values)

        verdict = Verdict(~bad, overflow, None, [], holder)
        if self.plan.clip and optimizer is not None:
            factors = self._clip_factors(optimizer, norms, accumulations, scale_and_due[1:])
            by_position = dict(zip(present, factors, strict=True))
            verdict.factors = [by_position.get(i) for i in range(len(variables))]
            verdict.accumulators = [
                (accumulator, factors[position])
                for accumulation in accumulations
                for position, accumulator in accumulation.accumulators.items()
                if accumulator is not None
            ]
        return verdict

    def clipped(self, verdict: Verdict, gradients: Sequence[Tensor]) -> list[Tensor]:
        """Clips a call's gradients, and with them what its optimizer has accumulated."""
        if verdict.factors is None:
            return list(gradients)
        for accumulator, factor in verdict.accumulators:
            accumulator.assign(self.backend.times(accumulator.value, factor))
        return [
            gradient if factor is None else self.backend.times(gradient, factor)
            for gradient, factor in zip(gradients, verdict.factors, strict=True)
        ]

    def conclude(self, losses: Sequence[Any] | None) -> Any:
        """Whether the step was bad. Without `losses`, nothing happened after the last `apply`."""
        if losses is not None or self._forward is None:
            self._gather(losses)
        assert self._forward is not None
        return self._any_bad(self._forward.bad) if self.plan.guard else np.False_

    def revoke(self, bad: Any, standing: Sequence[Holder]) -> None:
        """Records that a bad step was taken back after the fact, but for `standing` updates."""
        for holder in self._holders:
            if holder not in standing:
                row = holder.read()
                calls, applied = row[layout.CALLS], (row[layout.APPLIED] > 0) & ~bad
                calls = self.backend.xp.where(bad, calls > 0, calls)
                holder.write(self.backend.join([calls, applied, row[layout.BAD :]]))

    def outputs(self, bad: Any) -> tuple[list[Any], bool, Tensor, list[Tensor]]:
        """The watched state, whether there is a loss, the row, and the kept gradients."""
        forward = self._forward
        assert forward is not None
        loss = 0.0 if forward.loss is None else forward.loss
        header = [bad, forward.bad_loss, loss, forward.rows, forward.bad_state]
        row = self.backend.join([*header, *(holder.take() for holder in self._holders)])
        gradients = [gradient for read in self._gradients for gradient in read()]
        return forward.state, forward.loss is not None, row, gradients

    def _as_applied(
        self, gradients: list[Tensor], scale: Any, accumulations: list[optimizers.Accumulation]
    ) -> list[Tensor]:
        backend = self.backend
        values = [backend.as_gradient(gradient) for gradient in gradients]
        if scale is not None:
            inverse = 1.0 / scale
            values = [backend.times(value, inverse) for value in values]
        for accumulation in accumulations:
            for position, accumulator in accumulation.accumulators.items():
                total = backend.dense(values[position])
                if accumulator is not None:
                    total = total + backend.as_gradient(accumulator)
                values[position] = total / accumulation.steps
        return values

    def _summed_sizes(self, site: Site, norms: Tensor) -> Tensor:
        """Keras sums the squares of all variables in the widest of their types."""
        if len(site.narrow) == len(site.variables):
            return self.backend.join([global_norm(self.backend, norms)] * len(site.narrow))
        return self.backend.join([norms[i] for i in site.narrow])

    def _gather(
        self, losses: Sequence[Any] | None, *groups: Sequence[Any]
    ) -> tuple[_Forward, list[Tensor]]:
        """Fetches the forward pass's evidence together with `groups`, in one transfer."""
        backend, xp = self.backend, self.backend.xp
        if losses is None:
            losses = [notes.own_loss() for notes in self.notes]
        losses = [loss for loss in losses if loss is not None]
        objectives, state = [], []
        if self.plan.guard or self._dry_run:
            objectives = [*losses, *(o for notes in self.notes for o in notes.objectives())]
        if self.plan.guard:
            state = [entry for entry in self.read_state() if _can_be_nan(entry[0].dtype)]
        *vectors, sizes, objective_taints, before, after = backend.gather(
            *groups,
            [_total(self.rows or [1]), _total(losses) / len(losses) if losses else 0.0],
            backend.taints(objectives),
            self._state_taints([before for _, before, _ in state]),
            self._state_taints([after for _, _, after in state]),
        )
        bad_loss = ~xp.all(xp.isfinite(objective_taints)) if objectives else np.False_
        # What was not finite before, such as a constant mask, is not this batch's fault.
        bad_state = xp.isfinite(before) & ~xp.isfinite(after)
        self._forward = _Forward(
            loss=sizes[1] if losses else None,
            rows=sizes[0],
            bad_loss=bad_loss,
            state=[variable for variable, _, _ in state],
            bad_state=bad_state,
            bad=_any([xp.any(bad_state), bad_loss]) if state else bad_loss,
        )
        return self._forward, vectors

    def _state_taints(self, variables: list[list[Tensor]]) -> list[Tensor]:
        taints = iter(self.backend.taints([value for values in variables for value in values]))
        return [_total([next(taints) for _ in values]) for values in variables]

    def _any_bad(self, *flags: Any) -> Any:
        rows = [holder.read() for holder in self._holders]
        return _any([*flags, *(row[layout.BAD] > 0 for row in rows if row is not None)])

    def _clip_factors(
        self,
        optimizer: Any,
        norms: Tensor,
        accumulations: list[optimizers.Accumulation],
        due: Tensor,
    ) -> list[Any]:
        backend, xp = self.backend, self.backend.xp
        slot = self._optimizer_names.index(optimizer)
        if slot >= MOST_CLIPPED_OPTIMIZERS:
            raise RuntimeError(
                f"GradientAutoClip handles at most {MOST_CLIPPED_OPTIMIZERS} optimizers in a "
                "step. Give these optimizers a `global_clipnorm` instead."
            )
        waiting = {p: i for i, a in enumerate(accumulations) for p in a.accumulators}
        positions = range(norms.shape[0])
        if waiting:
            updating = backend.join([due[waiting[p]] if p in waiting else 1.0 for p in positions])
            norms = xp.where(updating > 0, norms, xp.zeros_like(norms))
        pair = backend.join([global_norm(backend, norms), self._settings[slot]])
        norm, limit = pair[0], pair[1]
        one = xp.ones_like(norm)
        factor = xp.where(xp.isfinite(norm) & (norm > limit), limit / norm, one)
        by_accumulation = [xp.where(due[i] > 0, factor, one) for i in range(len(accumulations))]
        return [by_accumulation[waiting[p]] if p in waiting else factor for p in positions]

    def _new_holder(self, like: Callable[[], Tensor]) -> Holder:
        if self.backend.scope() == self.scope:
            return Holder()
        return self.backend.nested_holder(self.scope, like())

    def _keep(self, gradients: list[Tensor]) -> None:
        if self.backend.scope() == self.scope:
            self._gradients.append(lambda: gradients)
            return
        holders = []
        for value in map(self.backend.dense, gradients):
            holders.append(self.backend.nested_holder(self.scope, value))
            holders[-1].write(value)
        self._gradients.append(lambda: [holder.read() for holder in holders])


def _largest_element(gradient: Tensor) -> Tensor:
    return keras.ops.max(keras.ops.abs(gradient), initial=0.0)


def _can_be_nan(dtype: str) -> bool:
    return "float" in dtype or "complex" in dtype


def _total(values: Sequence[Any]) -> Any:
    return functools.reduce(operator.add, values)


def _any(flags: Sequence[Any]) -> Any:
    """A logical or that leaves constant `False`s out of the trace."""
    tensors = [flag for flag in flags if flag is not np.False_]
    return functools.reduce(operator.or_, tensors) if tensors else np.False_


def _neither(first: Any, second: Any) -> Any:
    return ~_any([first, second])
