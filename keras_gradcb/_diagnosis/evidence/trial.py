"""Makes trial runs at several learning rates, and measures what each has learned."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np

from keras_gradcb._analysis.generators import preserving_generators
from keras_gradcb._analysis.saved_state import Values
from keras_gradcb._analysis.trial import TrialRun
from keras_gradcb._backend import backend
from keras_gradcb._diagnosis.evidence.excerpt import count_rows
from keras_gradcb._diagnosis.records import Score, TrialRecord
from keras_gradcb._keras import optimizers
from keras_gradcb._stats.loss_curve import trend
from keras_gradcb._step import Batch
from keras_gradcb._utils.names import count
from keras_gradcb._utils.rounding import significant

MEMORIZED = 0.25  # The score from which a run has fitted its own rows.
CLEAR_SIGNAL = 3  # Standard deviations by which held-out targets must fit better than shuffled.
# That test needs so many held-out rows, and so many of them outside the most common class.
FEWEST_HELD_OUT, FEWEST_UNCOMMON = 64, 24
# It takes so many batches with shuffled targets, or fewer if they show no signal or a sure one.
_SHUFFLES, _FEWEST_SHUFFLES, _NO_SIGNAL, _SURE_SIGNAL = 24, 8, 1, 15
TYPICAL_RUNS = 3  # The progress bar expects so many.
# A search of rates ends so many powers of ten from the model's own, or at this rate.
_MOST_DECADES, _HIGHEST_RATE = 6, 10
# As shares of the loss: a rate is better, a loss has not moved, and a loss has clearly fallen.
_GAIN, _FLAT, _CLEAR_FALL = 0.05, 0.005, 0.1
WIDE_GAP = 0.15  # Between two runs' last losses, as a share of their first.
_NEAR_PERFECT = 0.9  # The score from which a search of rates has its answer.
_HALFWAY = 0.5  # No lower rate can learn twice as much as a run that is past this.
_NO_SCORE = 0.005  # Up to this, a run's rows fit shuffled targets as well as their own.
_DIVERGED = 1e6  # A run ends once its loss is so many times the first.
# At a higher rate than the model's, it also ends once so many losses in a row are twice both the
# first and those at the model's rate.
_LASTING_RISE = 20

# Given the run at the model's own rate, says why to try no other, or gives "".
WhyOneRate = Callable[[TrialRecord], str]


class Trial:
    """All trial runs of one diagnosis.

    Up to four batches are held out and never trained on, so what helps there is no memorizing.

    Attributes:
        runs: Every run, in order.
        present: The search of rates from the model's weights. Its first run has the model's rate.
        fresh: The same from fresh weights, if it was needed and possible.
        memorized: A run that fitted its own rows, or `None`.
        scores: The model's after the run at its own rate.
        signal: By how many standard deviations the held-out rows' own targets fit better than
            shuffled ones, in the best run.
        begins_lower: Whether lower rates are tried first, as the model's is likely too high.
        why_one_rate: The end of a sentence on why no other rate is tried, if so.
    """

    def __init__(
        self, run: TrialRun, optimizer: Any, batches: Sequence[Batch], steps: int, on_step: Callable
    ) -> None:
        self._run, self.steps, self._on_step = run, steps, on_step
        self.scores: tuple[Score, ...] = ()
        self.why_one_rate, self.begins_lower = "", False
        self.runs: list[TrialRecord] = []
        self.present: list[TrialRecord] = []
        self.fresh: list[TrialRecord] = []
        self.memorized: TrialRecord | None = None
        self.signal = -math.inf
        self._first_losses: dict[tuple[bool, bool], float] = {}
        self._held_out = list(batches[::4][:4]) if len(batches) > 1 else []
        self._trained = [b for b in batches if not any(b is held for held in self._held_out)]
        self._rate = max(optimizers.rate_at(optimizer, s) for s in (0, steps // 2, steps - 1))
        self._has_targets = with_shuffled_targets(batches[0], 0) is not None
        self.held_out_rows = sum(map(count_rows, self._held_out)) if self._has_targets else 0
        # A rare class leaves few rows that a shuffle changes, and then the test has no power.
        kinds = Counter(row for b in self._held_out if self._has_targets for row in _targets(b))
        uncommon = kinds.total() - max(kinds.values(), default=0)
        self._has_power = self.held_out_rows >= FEWEST_HELD_OUT and uncommon >= FEWEST_UNCOMMON

    @property
    def is_stuck(self) -> bool:
        """Whether no rate got the model to learn from its present weights."""
        return not any(run.has_learned for run in self.present)

    @property
    def search(self) -> list[TrialRecord]:
        """The runs that tell most of the rate. Weights that are stuck tell nothing."""
        return self.fresh if self.is_stuck and self.fresh else self.present

    @property
    def lacks_signal(self) -> bool:
        return self._has_power and self.signal < CLEAR_SIGNAL

    @property
    def only_memorizes(self) -> bool:
        return self.memorized is not None and self.lacks_signal

    def can_judge(self, factor: float) -> bool:
        """Whether it is long enough to hold so much higher a rate against one that learns too. In
        a few steps, any usual rate falls far behind."""
        return factor <= 2 * self.steps

    def run_own_rate(self, score: Callable[[], tuple[Score, ...]], why_only: WhyOneRate) -> None:
        own = self._train_once(1.0, None, then=lambda: setattr(self, "scores", score()))
        self.why_one_rate = why_only(own)
        if not self.why_one_rate:
            self._test_signal(own)

    def run_other_rates(self, is_trained: bool, fresh: Callable[[], Values | None]) -> None:
        self.present = self._search_rates(self.runs[0], None)
        self.memorized = self._memorize(self.present, None)
        # A trained model has seen the held-out rows too, so only fresh weights tell of a signal.
        if (is_trained or self.is_stuck and not self.memorized) and (weights := fresh()):
            self.signal = -math.inf if is_trained else self.signal
            own = self._run_once(1.0, weights)
            if is_trained or own.has_learned:  # Otherwise they are just like the present ones.
                is_done = self.present[0].has_learned
                self.fresh = [own] if is_done else self._search_rates(own, weights)
                self.memorized = self._memorize(self.fresh, weights)

    def summary(self) -> str:
        text = f"In a trial of {count(self.steps, 'step')} the loss {self.runs[0].outcome} at the "
        text += "model's own rate."
        if not self.present:
            return f"{text} No other rate was tried, as {self.why_one_rate}."
        if len(self.runs) == 1:
            return f"{text} It learned so quickly that no other rate was tried."
        rates = sorted(run.learning_rate for run in self.runs)
        text += f" It made {len(rates)} runs, at rates from {rates[0]:.2g} to {rates[-1]:.2g}."
        if self.only_memorizes:
            return text
        if self.is_stuck and self.search[0].has_learned:
            text += " No rate helped from the model's weights, and fresh ones learned: start again."
        elif not any(r.has_learned or _trend(r, _CLEAR_FALL) == "falling" for r in self.search):
            text += f" No rate got the model to learn in {self.steps} steps."
        return text

    def _search_rates(self, own: TrialRecord, fresh: Values | None) -> list[TrialRecord]:
        """The model's own rate, and then tenfold steps up and down for as long as they gain."""
        runs, left = [own], own.loss_after / own.loss_before if own.loss_before > 0 else math.inf
        # No other rate could do so much better than these runs that it would be a finding.
        is_quick = own.has_learned and 0 <= left < WIDE_GAP
        is_stable = own.score > _HALFWAY and 0 <= left < _HALFWAY
        directions = [1] * (not (own.has_risen or is_quick)) + [-1] * (not is_stable)
        has_spiked = max(own.losses) > own.loss_before + abs(own.loss_before)
        for direction in directions[::-1] if has_spiked or self.begins_lower else directions:
            self._search_direction(runs, direction, fresh)
            if any(run.has_learned and _gains(run, [own]) for run in runs):
                break
        return runs

    def _search_direction(self, runs: list[TrialRecord], sign: int, fresh: Values | None) -> None:
        own = last = runs[0]
        for decades in range(1, _MOST_DECADES + 1):
            previous, last = last, self._run_once(10.0 ** (sign * decades), fresh)
            gains, is_solved = _gains(last, runs), any(run.has_learned for run in runs)
            runs.append(last)
            is_flat = _trend(last, _FLAT) == "flat" or not math.isfinite(last.loss_before)
            # If a lower rate only slows the fall, still lower ones are unlikely to learn.
            is_slower = 0 < last.fall < previous.fall / 2
            is_bottom = is_flat or (is_slower and last.score < max(previous.score, _NO_SCORE))
            is_top = last.has_risen or last.learning_rate >= _HIGHEST_RATE
            is_done = not gains and (is_solved or (is_bottom if sign < 0 else is_top))
            is_near = own.fall > last.fall / 2 or not self.can_judge(10 * last.factor)
            if is_done or last.score > _NEAR_PERFECT or sign > 0 and own.has_learned and is_near:
                return

    def _memorize(self, runs: Sequence[TrialRecord], fresh: Values | None) -> TrialRecord | None:
        """A run that fitted its own rows. If none did and there is no signal, repeats one batch."""
        if (best := max(runs, key=lambda run: run.score)).score > MEMORIZED:
            return best
        if self.lacks_signal:
            # The lowest loss may be that of a model that a high rate has collapsed to a constant.
            lowest = safest(runs).factor if any(run.fall > 0 for run in runs) else 1.0
            for factor in lowest, 10 * lowest:
                if (run := self._run_once(factor, fresh, one_batch=True)).score > MEMORIZED:
                    return run
        return None

    def _run_once(
        self, factor: float, fresh: Values | None, one_batch: bool = False
    ) -> TrialRecord:
        self._test_signal(run := self._train_once(factor, fresh, one_batch))
        return run

    def _train_once(
        self,
        factor: float,
        fresh: Values | None,
        one_batch: bool = False,
        then: Callable[[], None] = lambda: None,
    ) -> TrialRecord:
        batches = self._trained[:1] if one_batch else self._trained
        scored = batches[:2]
        if (start := (fresh is None, one_batch)) not in self._first_losses:
            self._run.restart(fresh)
            self._first_losses[start] = float(self._run.losses(scored).mean())
        before = self._first_losses[start]
        self._run.restart(fresh)
        with preserving_generators():  # Each run draws the same noise.
            losses = tuple(self._train(batches, factor, before))
        then()
        after, score = math.inf, 0.0
        if len(losses) == self.steps and math.isfinite(now := self._run.losses(scored).mean()):
            after, reference = float(now), before
            if self._has_targets:
                reference = float(
                    self._run.losses([with_shuffled_targets(b, 0) for b in scored]).mean()
                )
            score = (reference - after) / max(abs(reference), abs(after), 1e-30)
        rate, is_fresh = significant(self._rate * factor, 6), fresh is not None
        run = TrialRecord(rate, losses, is_fresh, one_batch, factor, before, after, score)
        self.runs.append(run)
        return run

    def _train(self, batches: Sequence[Batch], factor: float, before: float) -> list[float]:
        losses: list[float] = []
        for step in range(self.steps):
            losses.append(loss := self._run.step(batches[step % len(batches)], factor))
            self._on_step()
            if not abs(loss) < _DIVERGED * max(abs(before), 1.0):
                break
            if factor > 1 and step >= _LASTING_RISE:
                latest = slice(step + 1 - _LASTING_RISE, step + 1)
                if min(losses[latest]) > 2 * max([before, *self.runs[0].losses[latest]]) > 0:
                    break
        return losses

    def _test_signal(self, run: TrialRecord) -> None:
        """A permutation test of the weights that the run has just left. Overfitting raises the
        held-out loss, but both sides of this."""
        # A model that tells no training rows apart tells no others apart either.
        if not (self.held_out_rows and self.signal < CLEAR_SIGNAL and run.score > _NO_SCORE):
            return
        own, signal, chance = self._run.losses(self._held_out), 0.0, []
        for seed in range(_SHUFFLES // len(own)):
            chance.append(
                self._run.losses([with_shuffled_targets(b, seed) for b in self._held_out])
            )
            if np.size(chance) >= _FEWEST_SHUFFLES:
                noise = math.sqrt(np.var(chance, axis=0, ddof=1).sum()) + 1e-5 * abs(own.sum())
                signal = (np.mean(chance, axis=0) - own).sum() / noise if noise > 0 else 0.0
                if not _NO_SIGNAL < signal < _SURE_SIGNAL:
                    break
        self.signal = max(self.signal, float(signal) if math.isfinite(signal) else 0.0)


def safest(runs: Sequence[TrialRecord], near: float = 0.9) -> TrialRecord:
    """The run at the lowest rate whose loss fell by over `near` times the most that any did."""
    fallen = [run for run in runs if run.fall > 0]
    most = max(run.fall for run in fallen)
    return min((run for run in fallen if run.fall > near * most), key=lambda run: run.factor)


def _gains(run: TrialRecord, others: Sequence[TrialRecord]) -> bool:
    best = min(other.loss_after for other in others)
    return run.loss_after < best - _GAIN * abs(min(best, run.loss_before))


def _trend(run: TrialRecord, tolerance: float) -> str:
    return trend(run.loss_before, run.loss_after, tolerance)


def _targets(batch: Batch) -> list[tuple[bytes, ...]]:
    arrays = [backend().to_numpy(t) for t in keras.tree.flatten(batch[1]) if t is not None]
    return [tuple(np.asarray(part).tobytes() for part in row) for row in zip(*arrays, strict=True)]


def with_shuffled_targets(batch: Batch, seed: int) -> Batch | None:
    """The batch with its targets and their weights in another order, if it has any by row."""
    _, *others = batch if isinstance(batch, tuple | list) else (batch,)
    rows, leaves = count_rows(batch), [t for t in keras.tree.flatten(others) if t is not None]
    by_row = all(keras.ops.is_tensor(t) and tuple(t.shape[:1]) == (rows,) for t in leaves)
    if not leaves or others[0] is None or not by_row or rows < 2:
        return None
    order = np.random.default_rng(seed + 1).permutation(rows)

    def reordered(tensor: Any) -> Any:
        if tensor is None:
            return None
        return keras.ops.convert_to_tensor(backend().to_numpy(tensor)[order], tensor.dtype)

    return type(batch)([batch[0], *keras.tree.map_structure(reordered, others)])
