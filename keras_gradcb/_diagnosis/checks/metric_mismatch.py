"""A metric does not fit the outputs or the targets, so its value misleads.

A metric whose name says that 1 is best, such as an accuracy, an F1 score or an IoU, is given
made-up outputs. It is a warning if right answers get under {RIGHT:.0%}, or wrong ones over
{WRONG:.0%}. So is such a metric on a regression. Training does not depend on it, unless a callback
monitors it.
A binary accuracy also misleads if over {FRACTIONS:.0%} of the targets are fractions.

Fix: the metric that fits. It is the one change that needs no gain, as it leaves training alone.
"""

import contextlib
import math
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import keras
import numpy as np

from keras_gradcb._diagnosis.checks._head_fixes import accuracy, is_monitored
from keras_gradcb._diagnosis.evidence import Evidence, ModelOutput, task_of
from keras_gradcb._diagnosis.evidence.loss_form import without_effects
from keras_gradcb._diagnosis.fixes import Code, Fix, as_code, is_from_keras
from keras_gradcb._diagnosis.ranking import only_if
from keras_gradcb._diagnosis.records import Finding
from keras_gradcb._keras import internals

RIGHT, WRONG, FRACTIONS = 0.9, 0.55, 0.2
_SCORES = re.compile(r"acc|f1|fbeta|iou|auc|precision|recall|dice", re.IGNORECASE)
_OVERLAPS = re.compile(r"dice|iou", re.IGNORECASE)
_NOT_SCORES = re.compile(r"loss|error", re.IGNORECASE)
# These suit any targets of 0 and 1, which saves compiling them.
_BY_THRESHOLD = keras.metrics.Precision, keras.metrics.Recall, keras.metrics.AUC
_MOST_UNITS, _ROWS = 1000, 64


class Mismatch(NamedTuple):
    message: str
    advice: str
    fitting: str | None = None  # The name or the code of the metric to put in its place.


# Which metric fits is not known before the loss and the last layer do.
@only_if(lambda ranking: not ranking.has_cause("loss_mismatch"))
def check(evidence: Evidence) -> Iterator[Finding]:
    if evidence.history and not evidence.history.logs and not evidence.training_rows:
        return  # The first epoch has yet to show what the targets are.
    if __name__ not in evidence.constants:
        evidence.constants[__name__] = [
            Finding("metric_mismatch", "warning", None, found.message, found.advice)
            for _, _, found in _mismatches(evidence)
        ]
    yield from evidence.constants[__name__]


def fixes(evidence: Evidence, finding: Finding) -> Iterator[Fix]:
    for metric, output, found in _mismatches(evidence):
        if found.message != finding.message or not (new := found.fitting):
            continue
        if new == "mae" and is_monitored(evidence, metric.name):
            continue  # The callback would wait for an error to rise.
        new = new if isinstance(new, Code) else accuracy(evidence, new, metric.name)
        fix = Fix(evidence, f"Replace the metric {metric.name!r}", affects_training=False)
        given = keras.tree.flatten(fix.of_output(output, "metrics"))
        names = [getattr(each, "name", getattr(each, "__name__", each)) for each in given]
        if metric.name in names:
            given[names.index(metric.name)] = new
            yield fix.compile_output(output, metrics=list(dict.fromkeys(given)))


def _mismatches(evidence: Evidence) -> Iterator[tuple[keras.Metric, ModelOutput, Mismatch]]:
    is_single = len(evidence.outputs) == 1
    for name, metric in internals.compiled_metrics(evidence.model):
        label = f"{metric.name} {type(metric).__name__}"
        if not _SCORES.search(label) or _NOT_SCORES.search(label):
            continue
        for output in evidence.outputs_with_data:
            is_its = is_single if name is None else name == output.node.path.partition("/")[0]
            if is_its and (found := _mismatch(metric, output)):
                yield metric, output, found


def _in_its_place(message: str, fitting: str) -> Mismatch:
    return Mismatch(message, f'Compile with `metrics=["{fitting}"]`.', fitting)


def _mismatch(metric: keras.Metric, output: ModelOutput) -> Mismatch | None:
    task, title = task_of(output), f"'{metric.name}'"
    title += f" ({type(metric).__name__})" * is_from_keras(metric)
    if task == "values":
        share = np.mean(~np.isin(output.known_targets, (0, 1)))
        is_exact = isinstance(metric, keras.metrics.BinaryAccuracy | keras.metrics.Accuracy)
        if output.form.family != "distance" and is_exact and share > FRACTIONS:
            message = f"{title} wants targets of 0 or 1, and {share:.0%} of these are fractions."
            return _in_its_place(f"{message} It counts them all as wrong.", "mae")
        # A cross-entropy's soft labels are still classes, and a custom accuracy may round.
        is_by_class = is_from_keras(metric) and "Wrapper" not in title
        if output.form.family != "distance" or not is_by_class:
            return None
        message = f"{title} is a measure for classes, and this output is a regression."
        return _in_its_place(f"{message} Its value says nothing.", "mae")
    fitting = "binary_accuracy" if task == "labels" else "categorical_accuracy"
    fitting = f"sparse_{fitting}" if output.form.family == "sparse" else fitting
    is_fitting = type(metric).__name__ == fitting.title().replace("_", "")
    is_fitting |= isinstance(metric, _BY_THRESHOLD) and output.form.family != "sparse"
    is_signed = output.targets.min() < 0
    if task is None or is_fitting and not is_signed or output.units > _MOST_UNITS:
        return None
    targets, *answers = _made_up(output, task)
    right, wrong = _values(metric, targets, answers)
    # An overlap of the user's may be smoothed, which lifts it for the few rows that are made up.
    is_lenient = wrong > WRONG and not _OVERLAPS.search(metric.name)
    if not (right < RIGHT or is_lenient) or wrong > right + WRONG:  # The last is a loss.
        return None
    message = f"{title} gives {right:.2f} if every answer is right, and {wrong:.2f} if none is."
    if task == "labels" and output.units > 1 and "Categorical" in title:
        message += " It looks only at the largest output, and a row may have several labels."
    if is_signed:
        advice = "Use labels of 0 and 1, which hinge losses take too: `y = (y + 1) / 2`."
        return Mismatch(message, advice)
    if isinstance(metric, keras.metrics.IoU):
        line = "`sparse_y_pred=False`" if task == "classes" else "`keras.metrics.BinaryIoU()`"
        line += " and `sparse_y_true=False`" * (output.form.family == "categorical")
        new = Code(f"keras.metrics.BinaryIoU(name={as_code(metric.name)})")
        if task == "classes":
            is_sparse = output.form.family != "categorical"
            new = as_code(metric, sparse_y_true=is_sparse, sparse_y_pred=False)
        advice = f"It takes class numbers, and gets the model's outputs. Use {line}."
        return Mismatch(message, advice, new)
    return _in_its_place(message, fitting)


def _made_up(output: ModelOutput, task: str) -> list[np.ndarray]:
    """Targets with every class, outputs that are sure and right, and such that are wrong."""
    rng, units = np.random.default_rng(0), output.units
    rows = max(_ROWS, 2 * units)
    classes = np.arange(rows)[:, None] % max(units, 2)
    if task == "classes":
        right, wrong = (
            np.float32((classes + shift) % units == np.arange(units)) for shift in (0, 1)
        )
    else:
        right = np.float32(classes if units == 1 else rng.random((rows, units)) < 0.5)
        wrong = 1 - right
    targets: Any = np.float32(classes) if output.form.family == "sparse" else right
    doubt = rng.uniform(1e-4, 1e-3, right.shape) / units
    # Of the other classes, the true one is the least likely.
    answers = [np.abs(right - doubt), np.abs(wrong - doubt * np.where(right > wrong, 0.01, 1))]
    if output.targets.min() < 0:
        targets = 2 * targets - 1
    if output.form.from_logits or output.form.family == "margin":
        answers = [np.log(each / (1 - each)) for each in answers]
    middle = [1] * (output.y_pred.ndim - 2)
    has_last_axis = output.y_true.ndim >= output.y_pred.ndim
    targets = targets.reshape(rows, *middle, *[-1] * has_last_axis)
    return [targets, *(each.reshape(rows, *middle, units) for each in answers)]


def _values(metric: keras.Metric, targets: np.ndarray, answers: list[np.ndarray]) -> list[float]:
    """NaN if the metric refuses these arrays."""

    def once(y_true: np.ndarray, y_pred: np.ndarray) -> object:
        twin.reset_state()
        twin.update_state(y_true, y_pred)
        return twin.result()

    with contextlib.suppress(Exception), internals.preserving_names():
        # A user's class may keep state outside its variables, which would not be put back.
        twin = metric if is_from_keras(metric) else type(metric).from_config(metric.get_config())
        run = without_effects(once)
        return [float(np.mean(run(targets, outputs))) for outputs in answers]
    return [math.nan] * len(answers)
