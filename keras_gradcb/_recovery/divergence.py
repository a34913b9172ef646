"""Decides whether the weights have diverged, and keeps good ones to go back to.

A high norm or loss only raises a suspicion. Healthy runs have both: on hard data, when the
objective changes, or in a VQ-VAE, whose loss rises while it learns. So a run is rewound only if it
cannot go on, or if it has *overshot*, and then does not recover or does so again and again. An
overshoot is a sudden rise of the loss, on two batches in a row, that earlier weights do not have.
"""

import contextlib
import copy
import dataclasses
import functools
import itertools
import math
import statistics

import keras

from keras_gradcb._keras import internals
from keras_gradcb._recovery.comparison import Comparison
from keras_gradcb._recovery.probe import ProbeFailed
from keras_gradcb._recovery.progress import Progress
from keras_gradcb._recovery.snapshot import Snapshot
from keras_gradcb._stats.loss_curve import WINDOW, trend
from keras_gradcb._step import Batch, GradientResult

_SHORTEST_GAP, _LONGEST_GAP = 25, 500  # Steps between snapshots.
_MOST_DROPPED = 8  # Snapshots in a row that may be dropped before the run is taken as it is.

# An overshoot raises the loss by this share of itself, or of what the model has learned.
_MARGIN = 0.35
_LEAST_MARGIN = 0.01  # Adam's steps alone raise a loss that is near 0 by about this much.
_NOISE = 3  # Times the median deviation of the losses. A lower rise is not looked into.
_GAIN_SHARE = 1 / 3  # Of `Probe.gain`, which a confident classifier overstates.
_BLIND_GAIN = 10  # Times the loss, where nothing tells what the model had learned.
# A rise is sudden if one of so many steps brings this share of it, and one multiplies the norm so.
_ONSET, _SUDDEN, _NORM_JUMP = 5, 0.35, 2
_AFTER_EDIT = 100  # Times the margin, while a callback's writes to the weights explain a rise.
# A loss that stays this many margins too high for so many steps has exploded, and gets no more
# time. Where no loss can be trusted, a norm that jumps this many times in one step has.
_EXPLOSION, _EXPLOSION_STEPS = 1000, 3
_ENDLESS = 1e6  # The same without an overshoot, however slowly the loss has risen.
_DEAD = 1e-3  # A model ignores its inputs if other rows' targets change its loss by less than this.
# A lasting rise counts if it is this many margins, or leaves only this share of what was learned.
_HOPELESS, _FORGOTTEN = 100, 0.5
# A run is stuck if its rise has not shrunk to this share, at so many checks in a row.
_RECOVERING, _MOST_STALLS = 0.75, 2
# The rate is too high after so many overshoots, at least and at most these steps apart.
_MOST_OVERSHOOTS, _LEAST_APART, _MOST_APART = 3, 10, 500


@dataclasses.dataclass
class Suspicion:
    """What has been seen since the last rewind. Steps are counted as in `Progress`."""

    valid_norm: float = 0.0  # The largest spike of late that was no overshoot.
    valid_rise: float = 0.0  # The same for a rise of the loss.
    overshoots: list[int] = dataclasses.field(default_factory=list)  # The first step of each.
    next_check: int | None = None  # The step by which the run should be getting over the last.
    last_rise: float = 0.0  # Of the loss, at that overshoot or at the last check.
    stalls: int = 0  # Checks in a row at which that rise had not shrunk.
    dropped_snapshots: int = 0
    edited_at: int | None = None  # The last edit by a callback, until a good snapshot has it.


class DivergenceDetector:
    """Methods that return a string give the reason to rewind."""

    def __init__(self, model: keras.Model) -> None:
        self.model = model
        self.progress, self.suspicion = Progress(), Suspicion()
        self.snapshots: list[Snapshot] = []  # A good one, then one that has yet to prove so.
        self.compare = Comparison(model, functools.partial(self.snapshots.__getitem__, 0))
        self.learned = 0.0  # How far the loss is below that of guessing, as far as is known.
        self.has_diverged = False
        self._function = None

    @property
    def margin(self) -> float:
        """The least rise of the loss that matters."""
        return self._least_rise() * (1 if self.suspicion.edited_at is None else _AFTER_EDIT)

    @property
    def is_on_alert(self) -> bool:
        """Whether the steps to come may lead to a rewind."""
        return self.has_diverged or bool(self.suspicion.overshoots)

    def is_outdated(self) -> bool:
        """Whether a callback has compiled the model again. Then nothing known so far holds."""
        self._function = self._function or internals.train_function(self.model)
        return self._function is not internals.train_function(self.model)

    def is_snapshot_due(self) -> bool:
        """By steps and not by the clock, so that processes and resumed runs decide alike."""
        if not self.snapshots:
            return True
        return self.progress.steps >= self.snapshots[-1].progress.steps + self._gap()

    def take_snapshot(self, last_step: int) -> None:
        suspicion = self.suspicion
        suspicion.valid_norm /= 2
        suspicion.valid_rise /= 2
        if len(self.snapshots) == 2:
            is_good = self._newer_snapshot_is_good()
            suspicion.dropped_snapshots = 0 if is_good else suspicion.dropped_snapshots + 1
            del self.snapshots[0 if is_good else 1]
            edit = suspicion.edited_at
            if is_past_edit := edit is not None and edit < self.snapshots[0].progress.steps:
                suspicion.edited_at = None
            if is_past_edit or suspicion.dropped_snapshots >= _MOST_DROPPED:
                self.progress.accept_present_loss()
        self.snapshots.append(Snapshot.of(self.model, last_step, copy.deepcopy(self.progress)))

    def note_edit(self) -> None:
        suspicion = self.suspicion
        suspicion.edited_at = self.progress.steps
        if suspicion.last_rise < self.margin:
            suspicion.overshoots, suspicion.next_check = [], None

    def note_applied(self, result: GradientResult, batch: Batch, clip: float) -> str | None:
        self.compare.keep(batch)
        if not result.completes_step:
            return None
        progress, suspicion = self.progress, self.suspicion
        norms = {name: norm for name, norm in result.given_norms.items() if norm is not None}
        # Several optimizers may be adversaries, whose losses rise for good reasons.
        loss = result.loss if len(result.given_norms) < 2 else None
        progress.add_step(norms or {"": result.global_norm}, loss, clip)
        if progress.steps == 1:
            self.snapshots[0].complete(self.model)
        latest = progress.losses[-2:]
        if latest and suspicion.next_check is None and self._is_high(min(latest)):
            rise = min(latest) - progress.best_loss
            is_new = rise > suspicion.valid_rise
            if is_new and not self._has_overshot(
                self.compare.batches[-2:], latest, progress.norms[-1]
            ):
                suspicion.valid_rise = rise
        return (
            self._check_explosion()
            or self._check_repeats()
            or self._check_dead()
            or self._check_flat()
            or self._check_recovery()
        )

    def inspect_spike(self, batch: Batch, result: GradientResult, norm: float) -> bool:
        """Whether a step that was held back shows an overshoot. If not, its spike is valid."""
        loss = result.loss if self.progress.losses else None
        if loss is not None and self._overshoots_now(batch, loss, norm):
            return True
        self.suspicion.valid_norm = max(self.suspicion.valid_norm, norm)
        if loss is not None:
            self.compare.keep_if_hard(batch, loss)
        return False

    def check_spike(self, batch: Batch, norm: float) -> str | None:
        """For a step that was held back: whether the run cannot go on from these weights."""
        return (
            self._check_norm(batch, norm) if math.isfinite(norm) else self._check_nonfinite(batch)
        )

    def check_end(self) -> str | None:
        """No further step will come in which the run could recover."""
        losses = self.progress.losses
        # A last batch is often small, and its loss noisy.
        is_high = bool(losses) and self._is_high((losses[-1] + self.progress.best_loss) / 2)
        if is_high and self.suspicion.next_check is None:
            self._overshoots_now(self.compare.batches[-1], losses[-1], self.progress.norms[-1])
        with contextlib.suppress(ProbeFailed):
            if self.suspicion.next_check is not None and (rise := self._lasting_rise()):
                return f"the fit would have ended with a loss that had risen by {rise:.3g}"
        return None

    def rewind(self) -> int:
        """Returns the step whose state the model has again."""
        del self.snapshots[1:]
        good = self.snapshots[0]
        good.restore(self.model)
        self.progress, self.suspicion = copy.deepcopy(good.progress), Suspicion()
        self.has_diverged = True
        return good.step

    def _least_rise(self) -> float:
        best = self.progress.best_loss
        scale = max(self.progress.early_loss - best, abs(best), self.learned)
        return max(_MARGIN * scale, _LEAST_MARGIN)

    def _gap(self) -> int:
        return min(max(self.progress.steps // 16, _SHORTEST_GAP), _LONGEST_GAP)

    def _next_check(self) -> int:
        return self.progress.steps + self._gap() // 2

    def _is_high(self, loss: float) -> bool:
        """Whether a loss is worth dry runs, of which the first has to be compiled."""
        rise = loss - self.progress.best_loss
        return rise > self.margin and rise > _NOISE * self.progress.noise

    def _newer_snapshot_is_good(self) -> bool:
        """Whether the run was well when it was taken, and still is."""
        now, (good, then) = self.progress, (snapshot.progress for snapshot in self.snapshots)
        if not now.losses:
            return now.latest_norm <= 3 * then.latest_norm
        bound = max(
            now.best_loss + self.margin, good.present_loss if good.losses else now.first_loss
        )
        return max(now.present_loss, then.present_loss) <= bound and not self.suspicion.next_check

    def _lasting_rise(self) -> float:
        """Of the loss at the present weights, or 0 unless the model is clearly the worse for it."""
        rise = statistics.median_low(self.compare.rises(self.compare.batches))
        if not rise > self.margin or self.compare.is_paid_for(rise):
            return 0.0
        return rise if rise > _HOPELESS * self.margin or self._has_forgotten() else 0.0

    def _has_forgotten(self) -> bool:
        """A term such as a codebook's can rise while the outputs get better."""
        now, then = map(statistics.median, self.compare.gains())
        return then > self.margin / 2 and now < _FORGOTTEN * then

    def _overshoots_now(self, batch: Batch, loss: float, norm: float) -> bool:
        """From one high loss. The batch before was just trained on, so if it fails too at the
        present weights, no rare row is the cause."""
        if not self._is_high(loss):
            return False
        batches = [*(other for other in self.compare.batches if other is not batch), batch][-2:]
        with contextlib.suppress(ProbeFailed):
            losses = [now.loss for now in self.compare.now(batches)]
            return self._has_overshot(batches, losses, norm)
        return False

    def _is_sudden(self, loss: float, norm: float) -> bool:
        progress = self.progress
        losses = itertools.pairwise([*progress.losses[-_ONSET:], loss])
        norms = itertools.pairwise([*progress.norms[-_ONSET:], norm])
        least = max(_SUDDEN * (loss - progress.best_loss), self.margin)
        has_jumped = any(after - before >= least for before, after in losses)
        return has_jumped and any(after >= _NORM_JUMP * before for before, after in norms)

    def _has_overshot(self, batches: list[Batch], losses: list[float], norm: float) -> bool:
        """If so, notes that."""
        progress, suspicion = self.progress, self.suspicion
        total, is_open = losses[-1] - progress.best_loss, suspicion.next_check is not None
        if not (is_open or self._is_sudden(losses[-1], norm)):
            return False
        try:
            rises = self.compare.rises(batches, losses)
            if not (min(rises) > self.margin / 2 and rises[-1] >= total / 2):
                return False
            # Two batches with rare rows may follow each other. The one before them tells,
            # unless the model has learned too little to be worse on it.
            others = [b for b in self.compare.batches if not any(b is own for own in batches)]
            is_past = batches[-1] is self.compare.batches[-1]
            can_tell = is_past and progress.early_loss > 3 * abs(progress.best_loss) and others
            if can_tell and not self.compare.rises(others)[0] > self.margin / 2:
                return False
            self.learned = max(self.learned, self._gain(batches[-1]))
            if not max(rises) > self.margin or self.compare.is_paid_for(min(rises)):
                return False
        except ProbeFailed:
            return False
        if not is_open:
            recent = [step for step in suspicion.overshoots if step > progress.steps - _MOST_APART]
            is_apart = not recent or progress.steps >= recent[-1] + _LEAST_APART
            suspicion.overshoots = [*recent, progress.steps] if is_apart else recent
            suspicion.next_check, suspicion.last_rise = self._next_check(), max(rises)
            suspicion.stalls = 0
        return True

    def _gain(self, batch: Batch) -> float:
        """A fit that starts from a trained model has no high first loss to tell that."""
        try:
            return _GAIN_SHARE * self.compare.gain_then(batch)
        except ProbeFailed:
            return _BLIND_GAIN * abs(self.progress.best_loss)

    def _check_norm(self, batch: Batch, norm: float) -> str | None:
        before = max(self.progress.typical_norm, self.suspicion.valid_norm)
        if self.progress.losses or not norm > _EXPLOSION * before > 0:
            return None
        with contextlib.suppress(ProbeFailed):
            batches = [*self.compare.batches[-1:], batch]
            now, then = self.compare.now(batches), self.compare.then(batches)
            if all(a.norm > math.sqrt(_EXPLOSION) * b.norm for a, b in zip(now, then, strict=True)):
                return f"its norm shot from {before:.3g} to {norm:.3g}"
        return None

    def _check_nonfinite(self, batch: Batch) -> str | None:
        """A bad batch fails at the good weights too, or fails alone, and is only skipped."""
        if not (self.progress.steps and self.compare.batches):
            return None
        with contextlib.suppress(ProbeFailed):
            (other,) = self.compare.now(self.compare.batches[-1:])
            is_high = not math.isfinite(other.norm) or self._is_high(other.loss)
            if is_high or self.suspicion.next_check is not None:
                (then,) = self.compare.then([batch])
                if math.isfinite(then.norm):
                    return "the step is NaN or Inf, and is finite at the earlier weights"
        return None

    def _check_explosion(self) -> str | None:
        """A loss far too high to wait for, unless the good weights have it too."""
        losses, best = self.progress.losses[-_EXPLOSION_STEPS:], self.progress.best_loss
        least = self._least_rise() * (_ENDLESS if self.suspicion.next_check is None else _EXPLOSION)
        if not (losses and min(losses) - best > least):
            return None
        with contextlib.suppress(ProbeFailed):
            (rise,) = self.compare.rises(self.compare.batches[-1:], losses[-1:])
            if rise > max(least, losses[-1] - best) / 2 and not self.compare.is_paid_for(rise):
                return f"its loss exploded from {best:.3g} to {losses[-1]:.3g}"
        self.progress.accept_present_loss()
        return None

    def _check_repeats(self) -> str | None:
        steps = self.suspicion.overshoots
        if steps and self.has_diverged:  # There is no healthy run left to harm.
            return "its loss shot up again"
        if len(steps) < _MOST_OVERSHOOTS:
            return None
        return f"its loss shot up {len(steps)} times in {steps[-1] - steps[0] + 1} steps"

    def _check_dead(self) -> str | None:
        """After an overshoot has killed the ReLUs, neither loss nor norm will rise again. This is
        checked before the good snapshot is given up."""
        is_suspect = self.has_diverged or (self.suspicion.overshoots and len(self.snapshots) == 2)
        if not (is_suspect and self.progress.losses and self.is_snapshot_due()):
            return None
        with contextlib.suppress(ProbeFailed):
            now, then = (max(map(abs, gains)) for gains in self.compare.gains())
            if now < _DEAD * abs(self.progress.present_loss) < then:
                return "it has come to ignore its inputs"
        return None

    def _check_flat(self) -> str | None:
        """The gradient is gone, and not because the problem is solved."""
        now, good = self.progress, self.snapshots[0].progress
        if now.flat_steps < WINDOW or good.flat_steps or not (now.typical_norm and now.losses):
            return None
        loss, before = statistics.mean(now.losses), statistics.mean(good.losses or [now.first_loss])
        if trend(before, loss, tolerance=0.01) != "rising":
            return None
        return f"{now.flat_steps} steps had no gradient, at a loss that rose to {loss:.3g}"

    def _check_recovery(self) -> str | None:
        progress, suspicion = self.progress, self.suspicion
        if suspicion.next_check is None or progress.steps < suspicion.next_check:
            return None
        suspicion.next_check = None
        with contextlib.suppress(ProbeFailed):
            if rise := self._lasting_rise():
                has_shrunk = rise < _RECOVERING * suspicion.last_rise
                suspicion.stalls = 0 if has_shrunk else suspicion.stalls + 1
                if suspicion.stalls >= _MOST_STALLS:
                    return f"its loss rose by {rise:.3g}, and does not come down"
                suspicion.next_check, suspicion.last_rise = self._next_check(), rise
        return None
