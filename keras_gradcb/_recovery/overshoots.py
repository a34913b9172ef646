"""Detects overshoots: updates that were too long, and have made the weights worse.

A high norm or loss only raises a suspicion. Healthy runs have both: on hard data, when the
objective changes, or in a VQ-VAE, whose loss rises while it learns. An overshoot is a sudden rise
of the loss, on two batches in a row, that the good weights do not have on the same batches. Each
one is noted in the tracker's `Suspicion`, where the rules of `divergence.py` find it.
"""

import itertools

from keras_gradcb._recovery.measure import DryRunFailed, measure
from keras_gradcb._recovery.tracker import RunTracker
from keras_gradcb._step import Batch

# A rise is sudden if one of the latest steps brought this share of it, and one multiplied the norm.
_LATEST_STEPS, _SUDDEN_SHARE, _NORM_JUMP = 5, 0.35, 2
_CLEAR_FALL = 3  # A model whose loss has fallen this many times can be worse on any batch.
_GAIN_SHARE = 1 / 3  # Of `RunTracker.gains`, which a confident classifier overstates.
_ASSUMED_GAIN = 10  # Times the loss, where nothing tells what the model had learned.
# Overshoots that are nearer than so many steps are one. Those that are farther are forgotten.
_LEAST_APART, _MOST_APART = 10, 500


def detect_in_applied_steps(run: RunTracker) -> None:
    """Finds one in the losses of the last two steps, whose norms were not high enough to hold."""
    losses = run.progress.losses[-2:]
    if losses and not run.is_recovering and run.is_high(min(losses)):
        rise, norm = min(losses) - run.progress.best_loss, run.progress.norms[-1]
        if rise > run.suspicion.valid_rise and not _detect(run, run.batches[-2:], norm, losses):
            run.suspicion.valid_rise = rise


def detect_in_batch(run: RunTracker, batch: Batch, loss: float, norm: float) -> bool:
    """Whether one batch's high loss comes from an overshoot.

    The batch before it was just trained on. If its loss is now high too, no rare row is the cause.
    """
    batches = [*(other for other in run.batches if other is not batch), batch][-2:]
    return run.is_high(loss) and _detect(run, batches, norm)


def _detect(
    run: RunTracker, batches: list[Batch], norm: float, losses: list[float] | None = None
) -> bool:
    """Without `losses`, those at the present weights are measured."""
    try:
        losses = losses or [now.loss for now in measure(run.model, batches)]
        may_be_one = run.is_recovering or _is_sudden(run, losses[-1], norm)
        rise = _rise_due_to_weights(run, batches, losses) if may_be_one else 0.0
    except DryRunFailed:
        return False
    if rise and not run.is_recovering:
        step = run.progress.steps
        recent = [earlier for earlier in run.suspicion.overshoots if earlier > step - _MOST_APART]
        is_separate = not recent or step >= recent[-1] + _LEAST_APART
        run.suspicion.overshoots = [*recent, step] if is_separate else recent
        run.suspicion.stalls = 0
        run.schedule_check(rise)
    return bool(rise)


def _is_sudden(run: RunTracker, loss: float, norm: float) -> bool:
    losses = itertools.pairwise([*run.progress.losses[-_LATEST_STEPS:], loss])
    norms = itertools.pairwise([*run.progress.norms[-_LATEST_STEPS:], norm])
    least_jump = max(_SUDDEN_SHARE * (loss - run.progress.best_loss), run.margin)
    has_jumped = any(after - before >= least_jump for before, after in losses)
    return has_jumped and any(after >= _NORM_JUMP * before for before, after in norms)


def _rise_due_to_weights(run: RunTracker, batches: list[Batch], losses: list[float]) -> float:
    """The largest rise of these losses over the good weights', or 0 if the data explains them."""
    rises, best = run.rises(batches, losses), run.progress.best_loss
    if not (min(rises) > run.margin / 2 and rises[-1] >= (losses[-1] - best) / 2):
        return 0.0
    # Two batches with rare rows may follow each other. The one before them tells, unless the model
    # has learned too little to be worse on it.
    earlier = [other for other in run.batches if not any(other is own for own in batches)]
    were_applied = batches[-1] is run.batches[-1]
    can_tell = earlier and were_applied and run.progress.early_loss > _CLEAR_FALL * abs(best)
    if can_tell and not run.rises(earlier)[0] > run.margin / 2:
        return 0.0
    # A fit that starts from a trained model has no high first loss to tell what it has learned.
    # This may widen the margin.
    try:
        learned = _GAIN_SHARE * run.gains(batches[-1:], run.snapshots[0])[0]
    except DryRunFailed:
        learned = _ASSUMED_GAIN * abs(best)
    run.learned = max(run.learned, learned)
    matters = max(rises) > run.margin and not run.hard_rows_gain_more(min(rises))
    return max(rises) if matters else 0.0
