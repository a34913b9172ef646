"""Decides what to do about each step: apply it, clip it, filter or skip its batch, or rewind.

A step whose norm is over `max_norm`, or is not finite, is held back before it changes anything.
`inspect` then looks at it on the host, and mostly has it run again without the limit.
"""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import keras

from keras_gradcb._recovery import divergence, overshoots
from keras_gradcb._recovery.edits import EditWatch
from keras_gradcb._recovery.incidents import Action, Incident
from keras_gradcb._recovery.records import BatchRecords
from keras_gradcb._recovery.screening import Screening
from keras_gradcb._recovery.tracker import RunTracker
from keras_gradcb._step import Batch, GradientResult
from keras_gradcb._step.row import global_norm, largest

# Without a loss, a spike is only searched for corrupt records, and theirs are far higher.
_WIDER_WITHOUT_LOSS = 3


@dataclasses.dataclass
class StepAction:
    """What to do about the step that is under way."""

    batch: Batch = None  # What is trained on.
    max_norm: float | None = None  # In place of the limit for spikes.
    clip_norm: float | None = None
    incident: Incident | None = None
    rewind_reason: str | None = None


class StepInspector:
    """The state of a recovery that lasts for one fit, and may hold the model and its batches."""

    def __init__(self, model: keras.Model) -> None:
        self.tracker, self.screening = RunTracker(model), Screening(model)
        self.edits, self.decision = EditWatch(model), StepAction()
        self.applied_steps = self.skips_in_a_row = 0
        self.latest_batch: Batch = None
        self._latest_norms: Mapping[str, float] = {}

    def max_norm(self, spike_ratio: float) -> float:
        """The norm above which the step is held back."""
        if self.decision.max_norm is not None:
            return self.decision.max_norm
        ratio = spike_ratio * (1 if self.tracker.progress.losses else _WIDER_WITHOUT_LOSS)
        limit = ratio * self.tracker.progress.typical_norm
        return max(limit, self.tracker.suspicion.valid_norm) if limit else math.inf

    def before_step(self, batch: Batch, last_step: int) -> None:
        self.decision.batch = self.latest_batch = batch
        if self.edits.has_seen_edit():
            self.tracker.note_edit()
        if self.tracker.is_snapshot_due():
            self.tracker.take_snapshot(last_step)
            self.screening.known.add(batch)
        # A first step has no typical norm to stand out from.
        if not self.tracker.progress.steps and self.screening.has_suspects(batch):
            self.decision.max_norm = 0.0

    def inspect(self, result: GradientResult, is_finite: bool, reason: str) -> Batch:
        """Decides about a step that was held back. Returns the batch to run instead, or `None`."""
        held, tracker, decision = result.withheld, self.tracker, self.decision
        assert held is not None
        self._latest_norms, decision.max_norm = held.norms, math.inf
        records, norm = BatchRecords(held.data), global_norm(held.norms) if is_finite else math.nan
        for batch in *tracker.batches, records.data:
            self.screening.known.add(batch)

        bad_rows = None
        decision.rewind_reason = divergence.check_held_step(tracker, held.data, norm)
        if not decision.rewind_reason:
            bad_rows = self.screening.find_bad_rows(records, result.rows, is_finite)
            if is_finite and bad_rows is None:
                self._clip_if_overshot(result, held.data, norm, reason)
                return held.data if held.can_replay else None

        decision.batch = None
        if bad_rows is not None and held.can_replay:
            decision.batch = self.screening.remainder(records, bad_rows, result.rows)
        action: Action = "skipped" if decision.batch is None else "filtered"
        decision.incident = self.incident(result.step, action, reason, bad_rows or (), records.data)
        return decision.batch

    def after_step(self, result: GradientResult) -> StepAction:
        """Takes note of the step's outcome, and returns what was decided about it."""
        decision, self.decision = self.decision, StepAction()
        self.screening.steps += 1
        if result.withheld and decision.incident:  # Perhaps its second run was held back too.
            decision.incident = dataclasses.replace(decision.incident, action="skipped")
            self.skips_in_a_row += 1
        elif result.applied and not result.withheld:
            self.skips_in_a_row, self._latest_norms = 0, result.norms
            self.applied_steps += result.completes_step
            self.tracker.note_applied(result, decision.batch, decision.clip_norm or math.inf)
            decision.rewind_reason = None  # Another callback may have had the batch run again.
            if result.completes_step:
                decision.rewind_reason = divergence.check_applied_step(self.tracker)
        return decision

    def incident(
        self, step: int, action: Action, reason: str, rows: Sequence[int] = (), data: Any = None
    ) -> Incident:
        norms = self._latest_norms
        return Incident(step, action, reason, global_norm(norms), largest(norms), tuple(rows), data)

    def get_state(self) -> dict[str, Any]:
        counts = [self.screening.steps, self.applied_steps, self.skips_in_a_row]
        own = {"counts": counts, "norms": self._latest_norms}
        return own | self.tracker.get_state() | self.screening.get_state()

    def set_state(self, state: dict[str, Any]) -> None:
        self.screening.steps, self.applied_steps, self.skips_in_a_row = state["counts"]
        self._latest_norms = state["norms"]
        self.tracker.set_state(state)
        self.screening.set_state(state)
        self.edits.remember_weights()

    def _clip_if_overshot(
        self, result: GradientResult, batch: Batch, norm: float, reason: str
    ) -> None:
        """For a spike without a corrupt record. Unless the weights have overshot, it is valid."""
        tracker = self.tracker
        loss = result.loss if tracker.progress.losses else None
        if loss is None or not overshoots.detect_in_batch(tracker, batch, loss, norm):
            tracker.note_valid_spike(batch, loss, norm)
        elif result.given_norms:  # Only a gradient that goes to a Keras optimizer can be clipped.
            self.decision.clip_norm = tracker.progress.typical_norm
            self.decision.incident = self.incident(result.step, "clipped", reason)
