"""The rows reach the model sorted by class, so it learns one part and forgets the others.

It is reported if two rows of one batch differ in class less than {SORTED:.0%} as often as two
random rows do, or if the first {ALL_ALIKE} rows or more of a long dataset all have one class. It is
a warning, a problem if the trained model gains under {HARMED:.0%} over a constant, and a note if it
has mastered its task anyway. Real-valued targets are left alone, as those of a time series are in
order by design. So is a stateful model. Windows of a series whose classes recur over {RECURRING}
times get a note.

Fix: shuffling, for arrays and `tf.data`.
"""

from collections.abc import Iterator

import keras
import numpy as np

from keras_gradcb._diagnosis.checks._results import has_mastered
from keras_gradcb._diagnosis.evidence import Evidence
from keras_gradcb._diagnosis.evidence.excerpt import count_elements, count_rows
from keras_gradcb._diagnosis.fixes import Fix
from keras_gradcb._diagnosis.records import Finding

SORTED, ALL_ALIKE, HARMED, RECURRING = 0.6, 200, 0.5, 2
_FEWEST_UNCOMMON = 16  # Rows outside the most common class, without which any order looks sorted.
_BUFFER = 10_000  # Rows, for a dataset of unknown length.
_MOST_BUFFERED = 1 << 28  # Elements, which are a gigabyte in float32.
_SMALLEST_BATCH = 8  # Smaller ones are taken together.


def check(evidence: Evidence) -> Iterator[Finding]:
    rows = evidence.training_rows
    if not rows or any(getattr(node.operation, "stateful", False) for node in evidence.graph.nodes):
        return
    size = max(rows.batch_size, _SMALLEST_BATCH)
    for labels in evidence.labels:
        is_class = labels.task != "values" and labels.training.shape[1] == 1
        classes = labels.training[:, 0]
        if is_class and (message := _order(classes, size, rows.is_representative)):
            is_harmed = evidence.is_trained and any(s.gain < HARMED for s in evidence.scores)
            recurs = np.count_nonzero(np.diff(classes)) > RECURRING * len(np.unique(classes))
            is_series = recurs and any(array.ndim == 3 for array in rows.inputs)
            severity = "note" if is_series or has_mastered(evidence) else "warning"
            severity = "problem" if is_harmed else severity
            yield Finding("row_order", severity, None, message, _fix(evidence))
            return


def _order(classes: np.ndarray, batch_size: int, is_representative: bool) -> str | None:
    values, counts = np.unique(classes, return_counts=True)
    if len(values) == 1 and len(classes) >= ALL_ALIKE and not is_representative:
        return f"The first {len(classes):,} rows of the training data all have class {values[0]:g}."
    if counts.sum() - counts.max() < _FEWEST_UNCOMMON:
        return None
    batches = [classes[start : start + batch_size] for start in range(0, len(classes), batch_size)]
    within = np.average([_mixed(b) for b in batches], weights=[len(b) - 1 for b in batches])
    if within > SORTED * _mixed(classes):
        return None
    return (
        f"The training rows come sorted by class: two rows of one batch differ in their class "
        f"{within:.0%} of the time, and shuffled ones would {_mixed(classes):.0%} of the time."
    )


def _mixed(classes: np.ndarray) -> float:
    """The chance that two of these rows differ."""
    counts = np.unique(classes, return_counts=True)[1]
    return float(1 - np.sum(counts * (counts - 1)) / max(len(classes) * (len(classes) - 1), 1))


def _fix(evidence: Evidence) -> str:
    x = evidence.fit and evidence.fit.training.x
    if hasattr(evidence.model, "preprocess_samples"):
        return "Shuffle the rows before `fit`: a KerasHub task does not, whatever `shuffle` says."
    if evidence.fit and evidence.fit.training.table:
        return "Give `fit` `shuffle=True`, which is its default."
    if hasattr(x, "element_spec"):
        return "Put `.shuffle(rows)` before `.batch(...)`, with a buffer as large as the data."
    if isinstance(x, keras.utils.PyDataset):
        return "`fit` shuffles only its batches. Shuffle the rows in `__init__` and `on_epoch_end`."
    return "Shuffle the rows before they are batched, as `DataLoader(..., shuffle=True)` does."


def fixes(evidence: Evidence, finding: Finding) -> Iterator[Fix]:
    fit, rows, fix = evidence.fit, evidence.training_rows, Fix(evidence, "Shuffle the rows")
    if not (fit and rows):
        return
    if fit.training.table:
        is_task = hasattr(evidence.model, "preprocess_samples")
        yield fix.shuffle_rows() if is_task else fix.fit("shuffle", True)
    elif hasattr(x := fit.training.x, "unbatch"):
        buffer = max(int(x.cardinality()) * rows.batch_size, 0) or _BUFFER
        block = rows.blocks[0]
        buffer = min(buffer, _MOST_BUFFERED * count_rows(block) // count_elements(block))
        yield fix.run(f"x = x.unbatch().shuffle({buffer}, seed=0).batch({rows.batch_size})")
