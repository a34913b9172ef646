"""The validation data differs from the training data, so its score says little of the model.

| Evidence | Severity |
| --- | --- |
| The inputs, or real-valued targets, are {FAR} times as widely or narrowly spread, or their mean is
  {FAR} spreads away. Or only validation rows hold NaN or Inf | Problem |
| The same from {WIDER} times or {SHIFTED} spread, and the validation score is poor | Warning |
| {ABSENT:.0%} of the validation rows have a class that no training row has, or {LEFT_OUT:.0%} of
  the training rows one that no validation row has | Problem |
| The validation rows of one class look like the training rows of another | Problem |
| A linear model predicts other training rows' targets, and not the validation rows' | Problem |

A validation score is *poor* if its gain over a constant is under {POOR:.0%} of the training rows'.
If it is good, a wide or narrow spread is only a warning, and a shift or a linear model counts for
nothing. So augmentation on the training side, and a series that drifts, are left alone.

Fix: shuffling the rows before `validation_split`, unless they may be a series.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from keras_gradcb._diagnosis.evidence import Answers, Evidence, Excerpt, Labels
from keras_gradcb._diagnosis.fixes import Fix
from keras_gradcb._diagnosis.records import Finding
from keras_gradcb._utils.names import first_few

FAR, WIDER, SHIFTED, POOR = 4, 1.6, 1, 0.75
ABSENT, LEFT_OUT = 0.05, 0.3
FEWEST_ROWS, EXTREMES = 16, 0.01
# A class is recognized from the first recall, and is not under the second. It needs so many rows.
RECOGNIZED, UNRECOGNIZED, FEWEST_OF_A_CLASS = 0.65, 0.15, 6
CLEAR_GAIN = 0.4  # From this on, a linear model has found how the targets follow from the inputs.


def check(evidence: Evidence) -> Iterator[Finding]:
    """The first difference that is found, since it upsets the tests for the others."""
    training, held_out = evidence.training_rows, evidence.held_out_rows
    if not (training and held_out and min(training.size, held_out.size) >= FEWEST_ROWS):
        return
    found = [_classes(evidence, labels) for labels in evidence.labels]
    # A model may fill in or mask what is missing, and then its validation loss is finite.
    if not np.isfinite(evidence.logs.get("val_loss", [np.nan])[-1]):
        found += [_not_finite("inputs", training.inputs, held_out.inputs)]
        found += [_not_finite("targets", training.targets, held_out.targets)]
    is_poor, pairs = _is_poor(evidence), zip(training.features, held_out.features, strict=False)
    found += [_scale(evidence, "inputs", *pair, is_poor) for pair in pairs]
    if is_poor is not False:
        found += [_targets(evidence, labels, is_poor) for labels in evidence.labels]
        found += [_renamed(r.training, r.held_out, "the model") for r in evidence.results]
    yield from sorted(filter(None, found), key=lambda finding: finding.severity != "problem")[:1]


def _finding(message: str, fix: str, severity: str = "problem") -> Finding:
    return Finding("split_mismatch", severity, None, message, fix)


def _is_poor(evidence: Evidence) -> bool | None:
    """`None` until the model has learned something."""
    pairs = [(r.training, r.held_out) for r in evidence.results if r.training and r.held_out]
    gains = [(own.gain, other.gain) for own, other in pairs if own.gain > CLEAR_GAIN]
    return any(not other > POOR * own for own, other in gains) if gains else None


def _classes(evidence: Evidence, labels: Labels) -> Finding | None:
    own, other = evidence.training_rows, evidence.held_out_rows
    if not (own and other and own.is_representative and other.is_representative):
        return None
    if labels.task == "values" or labels.training.shape[1] > 1 or labels.held_out is None:
        return None
    sets = {"validation": labels.held_out, "training": labels.training}
    sides = ("validation", "training", own, ABSENT), ("training", "validation", other, LEFT_OUT)
    for name, lacking, rows, limit in sides:
        absent = sets[name][~np.isin(sets[name], sets[lacking])]
        share = len(absent) / len(sets[name])
        if share > limit + 3 * _absent_by_chance(sets[lacking], rows):
            classes = first_few([f"{label:g}" for label in np.unique(absent)], 5)
            message = (
                f"{share:.0%} of the {name} rows have a class ({classes}) that none of "
                f"{len(sets[lacking]):,} {lacking} rows has."
            )
            if evidence.fit and evidence.fit.is_split:
                message += " `validation_split` takes the last rows, before any shuffling."
                return _finding(message, _shuffle_first(evidence))
            fix = "Shuffle before you split, as `train_test_split(x, y, stratify=y)` does, and"
            return _finding(message, f"{fix} number the classes alike in both sets.")
    return None


def _not_finite(what: str, own: list[np.ndarray], other: list[np.ndarray]) -> Finding | None:
    for given, held_out in zip(own, other, strict=False):
        share = np.mean(~np.isfinite(held_out.reshape(len(held_out), -1)).all(axis=1))
        if share and np.isfinite(given).all():
            message = f"{share:.1%} of the validation rows hold NaN or Inf in their {what}."
            return _finding(f"{message} The training rows do not.", "Fill in both sets alike.")
    return None


def _absent_by_chance(classes: np.ndarray, rows: Excerpt) -> float:
    """The share of the classes that were drawn only once, after Good and Turing. If batches were
    left out, each counts as one draw of its classes, since the rows may be sorted."""
    draws = np.arange(len(classes)) // (rows.batch_size if rows.has_gaps else 1)
    seen = np.unique(np.column_stack([draws, classes]), axis=0)[:, 1]
    return float((np.sum(np.unique(seen, return_counts=True)[1] == 1) + 1) / len(seen))


def _shuffle_first(evidence: Evidence) -> str:
    data = evidence.fit and evidence.fit.training
    if data and data.sample_weight is None and type(data.x) is type(data.y) is np.ndarray:
        line = "order = np.random.permutation(len(x)); x, y = x[order], y[order]"
        return f"Shuffle before `fit`: `{line}`."
    return "Before `fit`, shuffle all your arrays alike, as `sklearn.utils.shuffle` does."


@np.errstate(all="ignore")
def _scale(
    evidence: Evidence, what: str, own: np.ndarray, other: np.ndarray, is_poor: bool | None
) -> Finding | None:
    if np.allclose([own.min(), own.max()], [other.min(), other.max()]) and len(np.unique(own)) == 2:
        return None  # A flag, which is only set more or less often.
    (mean, spread), (other_mean, other_spread) = map(_mean_and_spread, (own, other))
    ratio = max(spread / other_spread, other_spread / spread)
    shift = abs(mean - other_mean) / max(spread, other_spread)
    # An input such as the month may well be the same throughout a short stretch.
    is_far = (ratio > FAR or shift > FAR and is_poor is not False) and other_spread > 0
    if is_far or is_poor and (ratio > WIDER or shift > SHIFTED):
        message = (
            f"The validation {what} run from {other.min():.3g} to {other.max():.3g}, with a mean "
            f"of {other.mean():.3g}. The training {what} run from {own.min():.3g} to "
            f"{own.max():.3g}, with a mean of {own.mean():.3g}."
        )
        fix = "Give the validation data the training data's preprocessing, with the same constants."
        if evidence.fit and evidence.fit.is_split:
            fix = f"`validation_split` takes the last rows. {_shuffle_first(evidence)}"
        fix += " If they are a later part of a series with a trend, model its differences."
        return _finding(message, fix, "problem" if is_far and is_poor is not False else "warning")
    return None


def _mean_and_spread(values: np.ndarray) -> tuple[Any, Any]:
    """Without the extremes, since a few records of -9999 on one side would decide both."""
    low, high = np.quantile(values, [EXTREMES, 1 - EXTREMES])
    kept = values.clip(low, high) if low < high else values
    return kept.mean(), np.abs(kept - kept.mean()).mean()


def _targets(evidence: Evidence, labels: Labels, is_poor: bool | None) -> Finding | None:
    if labels.held_out is None:
        return None
    is_real = labels.task == "values"
    if is_real and (
        found := _scale(evidence, "targets", labels.training, labels.held_out, is_poor)
    ):
        return found
    own, other = labels.linear
    if found := _renamed(own, other, "a linear model"):
        return found
    if not (own and other and own.score and other.score and own.gain > CLEAR_GAIN):
        return None
    # A correlation forgives a series that has drifted.
    kept = other.correlation if is_real else other.gain
    if not kept + 2 * other.score.noise < 2 * own.gain / 3 or kept > own.gain / 4:
        return None
    message = (
        f"A linear model of some training rows gets {own.score} on other training rows, and "
        f"{other.score} on the validation rows. Their targets do not follow from their inputs in "
        "the same way."
    )
    fix = (
        "Check that the validation inputs and targets are in the same order, and that their "
        "columns, channels and classes are those of the training data."
    )
    return _finding(message, fix)


def _renamed(own: Answers | None, other: Answers | None, judge: str) -> Finding | None:
    """A class that is recognized in training rows, and taken for one other in validation rows."""
    if not (own and other) or own.task == "values" or own.truth.shape[1] > 1:
        return None

    def share(answers: Answers, label: float, taken_for: float) -> float:
        guesses = answers.guess[answers.truth == label]
        return float(np.mean(guesses == taken_for)) if len(guesses) >= FEWEST_OF_A_CLASS else np.nan

    classes, counts = np.unique(other.truth, return_counts=True)
    for label in classes[np.argsort(-counts)][:100]:
        guesses, times = np.unique(other.guess[other.truth == label], return_counts=True)
        taken_for = guesses[times.argmax()]
        shares = share(own, label, label), share(own, taken_for, taken_for)
        is_known = all(each > RECOGNIZED for each in (*shares, share(other, label, taken_for)))
        # A model that gives one answer to all validation rows gets that class right.
        if is_known and share(other, taken_for, taken_for) < UNRECOGNIZED:
            message = (
                f"To {judge}, {share(other, label, taken_for):.0%} of the validation rows of class "
                f"{label:g} look like the training rows of class {taken_for:g}. Among training "
                f"rows it recognizes {shares[0]:.0%} of class {label:g}."
            )
            fix = (
                "Number the classes alike in both sets: fit one label encoder, or give both "
                "loaders the same `class_names`."
            )
            return _finding(message, fix)
    return None


def fixes(evidence: Evidence, finding: Finding) -> Iterator[Fix]:
    fit, rows = evidence.fit, evidence.training_rows
    if not (fit and fit.is_split and rows):
        return
    # Shuffled windows of a series would score well, by leaking the future into training.
    may_be_series = not fit.shuffles or any(array.ndim == 3 for array in rows.inputs)
    if not may_be_series or any(_classes(evidence, labels) for labels in evidence.labels):
        yield Fix(evidence, "Shuffle the rows before they are split").shuffle_rows()
