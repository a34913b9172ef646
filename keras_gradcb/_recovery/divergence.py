"""The rules by which a run has diverged. Each returns the reason to rewind it, or `None`.

Failing to rescue a run is a limit, but harming a healthy one is a bug. So a run is rewound only if
it cannot go on, or if it has overshot and then does not recover, or does so again and again. A rule
whose dry run fails has found nothing. Rises are counted in margins: see `RunTracker.margin`.
"""

import contextlib
import math
import statistics

from keras_gradcb._recovery import overshoots
from keras_gradcb._recovery.measure import DryRunFailed, measure
from keras_gradcb._recovery.tracker import RunTracker
from keras_gradcb._stats.loss_curve import WINDOW, trend
from keras_gradcb._step import Batch

# A loss that stays so many margins too high for so many steps has exploded, and gets no more time:
# after an overshoot, or else however slowly it has risen.
_EXPLOSION_MARGINS, _SLOW_EXPLOSION_MARGINS, _EXPLOSION_STEPS = 1000, 1e6, 3
_NORM_EXPLOSION = 1000  # Where no loss can be trusted, a jump of the norm by this factor counts.
_MOST_OVERSHOOTS = 3  # With so many recent ones, the learning rate is too high.
_LEAST_GAIN = 1e-3  # Of the loss. A model that does no better than guessing ignores its inputs.
_FLAT_LOSS = 0.01  # A loss without a gradient may be this share higher than the good weights'.
# A lasting rise counts if it is this many margins, or leaves only this share of what was learned.
_HOPELESS_MARGINS, _FORGOTTEN_SHARE = 100, 0.5
# A run is stuck if its rise has not shrunk to this share, at so many checks in a row.
_RECOVERING_SHARE, _MOST_STALLS = 0.75, 2


def check_applied_step(run: RunTracker) -> str | None:
    overshoots.detect_in_applied_steps(run)
    for rule in _loss_exploded, _keeps_overshooting, _ignores_inputs, _has_no_gradient, _is_stuck:
        try:
            if reason := rule(run):
                return reason
        except DryRunFailed:
            continue
    return None


def check_held_step(run: RunTracker, batch: Batch, norm: float) -> str | None:
    """For a step that was held back: whether the run cannot go on from these weights."""
    try:
        return _norm_exploded(run, batch, norm) if math.isfinite(norm) else _gives_nan(run, batch)
    except DryRunFailed:
        return None


def check_end(run: RunTracker) -> str | None:
    """For the end of a fit, when no step is left in which the run could recover."""
    progress = run.progress
    if progress.losses and not run.is_recovering:
        # A last batch is often small and its loss noisy, so only half of its rise counts.
        loss = progress.losses[-1]
        if run.is_high((loss + progress.best_loss) / 2):
            overshoots.detect_in_batch(run, run.batches[-1], loss, progress.norms[-1])
    with contextlib.suppress(DryRunFailed):
        if run.is_recovering and (rise := _lasting_rise(run)):
            return f"the fit would have ended with a loss that had risen by {rise:.3g}"
    return None


def _norm_exploded(run: RunTracker, batch: Batch, norm: float) -> str | None:
    """For a run without a loss. The batch before must have a far higher norm than it had, too."""
    before = max(run.progress.typical_norm, run.suspicion.valid_norm)
    if run.progress.losses or not norm > _NORM_EXPLOSION * before > 0:
        return None
    batches = [*run.batches[-1:], batch]
    now, good = measure(run.model, batches), measure(run.model, batches, run.snapshots[0])
    if all(a.norm > math.sqrt(_NORM_EXPLOSION) * b.norm for a, b in zip(now, good, strict=True)):
        return f"its norm shot from {before:.3g} to {norm:.3g}"
    return None


def _gives_nan(run: RunTracker, batch: Batch) -> str | None:
    """A bad batch fails alone, or fails at the good weights too, and is only skipped."""
    if not (run.progress.steps and run.batches):
        return None
    (other,) = measure(run.model, run.batches[-1:])
    is_unhealthy = not math.isfinite(other.norm) or run.is_high(other.loss) or run.is_recovering
    if is_unhealthy and math.isfinite(measure(run.model, [batch], run.snapshots[0])[0].norm):
        return "the step is NaN or Inf, and is finite at the earlier weights"
    return None


def _loss_exploded(run: RunTracker) -> str | None:
    """The loss is far too high to wait for. If the good weights have it too, it is accepted."""
    losses, best = run.progress.losses[-_EXPLOSION_STEPS:], run.progress.best_loss
    least = run.base_margin * (_EXPLOSION_MARGINS if run.is_recovering else _SLOW_EXPLOSION_MARGINS)
    if not (losses and min(losses) - best > least):
        return None
    with contextlib.suppress(DryRunFailed):
        (rise,) = run.rises(run.batches[-1:], losses[-1:])
        if rise > max(least, losses[-1] - best) / 2 and not run.hard_rows_gain_more(rise):
            return f"its loss exploded from {best:.3g} to {losses[-1]:.3g}"
    run.progress.accept_present_loss()
    return None


def _keeps_overshooting(run: RunTracker) -> str | None:
    steps = run.suspicion.overshoots
    if steps and run.was_rewound:  # There is no healthy run left to harm.
        return "its loss shot up again"
    if len(steps) < _MOST_OVERSHOOTS:
        return None
    return f"its loss shot up {len(steps)} times in {steps[-1] - steps[0] + 1} steps"


def _ignores_inputs(run: RunTracker) -> str | None:
    """Once an overshoot has killed the ReLUs, neither loss nor norm will rise again. So this is
    checked before the next snapshot replaces the good one."""
    is_suspect = run.was_rewound or (run.suspicion.overshoots and len(run.snapshots) == 2)
    if not (is_suspect and run.progress.losses and run.is_snapshot_due()):
        return None
    now, good = (max(map(abs, run.gains(run.batches, at))) for at in (None, run.snapshots[0]))
    least = _LEAST_GAIN * abs(run.progress.present_loss)
    return "it has come to ignore its inputs" if now < least < good else None


def _has_no_gradient(run: RunTracker) -> str | None:
    """The gradient is gone, and not because the problem is solved."""
    now, good = run.progress, run.snapshots[0].progress
    if now.flat_steps < WINDOW or good.flat_steps or not (now.typical_norm and now.losses):
        return None
    loss, before = statistics.mean(now.losses), statistics.mean(good.losses or [now.first_loss])
    if trend(before, loss, _FLAT_LOSS) != "rising":
        return None
    return f"{now.flat_steps} steps had no gradient, at a loss that rose to {loss:.3g}"


def _is_stuck(run: RunTracker) -> str | None:
    """Makes the check that an overshoot has scheduled, and schedules another if the rise lasts."""
    suspicion = run.suspicion
    if suspicion.next_check is None or run.progress.steps < suspicion.next_check:
        return None
    suspicion.next_check = None
    if rise := _lasting_rise(run):
        has_shrunk = rise < _RECOVERING_SHARE * suspicion.last_rise
        suspicion.stalls = 0 if has_shrunk else suspicion.stalls + 1
        if suspicion.stalls >= _MOST_STALLS:
            return f"its loss rose by {rise:.3g}, and does not come down"
        run.schedule_check(rise)
    return None


def _lasting_rise(run: RunTracker) -> float:
    """The rise of the loss at the present weights, or 0 unless the model is clearly worse."""
    rise = statistics.median_low(run.rises(run.batches))
    if not rise > run.margin or run.hard_rows_gain_more(rise):
        return 0.0
    if rise > _HOPELESS_MARGINS * run.margin:
        return rise
    # A term such as a codebook's can rise while the outputs get better.
    now, good = (statistics.median(run.gains(run.batches, at)) for at in (None, run.snapshots[0]))
    return rise if good > run.margin / 2 and now < _FORGOTTEN_SHARE * good else 0.0
