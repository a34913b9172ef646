"""The model fits its training rows at the cost of others.

| Evidence | Severity |
| --- | --- |
| The validation loss has stayed {RISEN:.0%} above its lowest for the last {LAST_EPOCHS} epochs
  while the training loss fell, and the rise is {NOTICEABLE:.0%} of the first validation loss |
  Warning, unless `EarlyStopping` restores the best weights |
| The gain over a constant is above {FITTED:.0%} on training rows, and {NOTICEABLE:.0%} lower on
  validation rows | Note; a warning if the second gain is under half of the first |
| A dataset repeats one batch of up to {WHOLE_DATA} rows, and the model has memorized it | Warning |

Fix: `EarlyStopping`, which restores the best weights.
"""

import itertools
from collections.abc import Iterator

import keras
import numpy as np

from keras_gradcb._diagnosis.checks import _results
from keras_gradcb._diagnosis.evidence import Evidence
from keras_gradcb._diagnosis.fixes import Fix
from keras_gradcb._diagnosis.ranking import only_if
from keras_gradcb._diagnosis.records import Finding
from keras_gradcb._stats.loss_curve import trend

RISEN, NOTICEABLE, LAST_EPOCHS, FITTED = 0.2, 0.15, 3, 0.6
WHOLE_DATA = 128  # A larger batch that repeats may be all the data that there is.
_FALLEN, _FEWEST_REPEATS = 0.05, 4
# These also make the validation loss rise, and are the better explanation.
_LOOK_ALIKE = ("split_mismatch", "inference_gap", "no_signal", "row_order")
_STOPPER = "keras.callbacks.EarlyStopping(patience=3, restore_best_weights=True)"
_REGULARIZE = "More rows, augmentation, `Dropout`, `weight_decay` or a smaller model"


@only_if(lambda ranking: not ranking.has_cause(*_LOOK_ALIKE))
def check(evidence: Evidence) -> Iterator[Finding]:
    if found := _one_batch(evidence) or _rising_loss(evidence):
        yield Finding("overfitting", "warning", None, *found)
    else:
        yield from itertools.islice(_gaps(evidence), 1)


def _one_batch(evidence: Evidence) -> tuple[str, str] | None:
    rows, is_dataset = evidence.training_rows, not (evidence.fit and evidence.fit.training.table)
    is_memorized = any(
        r.training and r.training.gain > _results.MASTERED for r in _results.final_results(evidence)
    )
    if not (rows and is_dataset and is_memorized and rows.features):
        return None
    features = np.hstack(rows.features)
    batches, size = len(features) // rows.batch_size, rows.batch_size
    is_small_part = batches >= _FEWEST_REPEATS and size <= WHOLE_DATA
    if not is_small_part or (features[size:] != features[:-size]).any():
        return None
    message = f"All {batches} batches that were read hold the same {size} rows, which it memorized."
    return message, "Look for a position that is reset, or rows that are drawn, outside the loop."


def _rising_loss(evidence: Evidence) -> tuple[str, str] | None:
    own, other = (np.array(evidence.logs.get(key, [])) for key in ("loss", "val_loss"))
    stopper = evidence.fit and evidence.fit.callback(keras.callbacks.EarlyStopping)
    is_finite = np.isfinite([*own, *other]).all()
    if not LAST_EPOCHS < len(other) <= len(own) or not is_finite:
        return None
    best = int(other.argmin())
    epoch = (best + 1) * (len(own) // len(other))  # `validation_freq` leaves epochs out.
    rise = other[-LAST_EPOCHS:].min() - other[best]
    has_risen = rise > max(RISEN * abs(other[best]), NOTICEABLE * abs(other[0]))
    is_restored = stopper and stopper.restore_best_weights
    if is_restored or not has_risen or trend(own[epoch - 1], own[-1], _FALLEN) != "falling":
        return None
    message = (
        f"The validation loss was lowest after epoch {epoch} of {len(own)}, at {other[best]:.3g}, "
        f"and has risen to {other[-1]:.3g}. Meanwhile the training loss fell from "
        f"{own[epoch - 1]:.3g} to {own[-1]:.3g}."
    )
    fix = f"Add `{_STOPPER}`"
    fix = "Give `EarlyStopping` `restore_best_weights=True`" if stopper else f"{fix} to `callbacks`"
    return message, f"{fix}. {_REGULARIZE} can lower the lowest loss."


def _gaps(evidence: Evidence) -> Iterator[Finding]:
    for result in _results.final_results(evidence):
        own, other = result.training, result.held_out
        if not (own and other and other.score and own.gain > FITTED):
            continue
        if own.gain - other.gain > max(NOTICEABLE, 2 * other.score.noise):
            message = (
                f"The model gets {own.score}{_results.of_output(evidence, own)} on training rows, "
                f"and {other.score} on {other.rows:,} validation rows."
            )
            fix = (
                "Check that the validation rows are encoded as the training rows are, with the "
                f"same vocabulary say. {_REGULARIZE} can narrow the gap."
            )
            severity = "warning" if other.gain < own.gain / 2 else "note"
            yield Finding("overfitting", severity, None, message, fix)


def fixes(evidence: Evidence, finding: Finding) -> Iterator[Fix]:
    if _rising_loss(evidence):
        fix = Fix(evidence, "Stop early, and go back to the best weights")
        yield fix.callbacks(keras.callbacks.EarlyStopping, _STOPPER)
