"""The trained model gives one answer to all inputs, or never predicts a class that it should.

It is reported after {_results.FEWEST_STEPS} steps or more, if no other finding explains it.

| Evidence | Severity |
| --- | --- |
| Real-valued outputs vary by under {FLAT:.0%} of the targets' standard deviation | Problem |
| Of up to {MOST_CLASSES} classes, one with {FEWEST_ROWS} training rows or more is predicted under
  {RARELY:.0%} as often as it occurs | Warning; a problem if only one class is left |

For a class with under {RARE:.0%} of an even share of the rows, the fix is a `class_weight`. For
masks and several outputs, the weights go into the loss.
"""

from collections.abc import Iterator

import numpy as np

from keras_gradcb._diagnosis.checks import _results
from keras_gradcb._diagnosis.evidence import Answers, Evidence, ModelOutput
from keras_gradcb._diagnosis.fixes import Code, Fix
from keras_gradcb._diagnosis.records import Finding
from keras_gradcb._utils.names import first_few
from keras_gradcb._utils.rounding import significant

MAY_PASS = True

FLAT, RARELY, RARE = 0.03, 0.1, 0.6
MOST_CLASSES, FEWEST_ROWS = 20, 6


@_results.if_unexplained
def check(evidence: Evidence) -> Iterator[Finding]:
    for result in _results.final_results(evidence):
        if (answers := result.training) and answers.score:
            find = _flat if answers.task == "values" else _missing_classes
            if found := find(evidence, result.output, answers):
                yield Finding("constant_output", found[0], answers.output, *found[1:])


def _flat(evidence: Evidence, output: ModelOutput, answers: Answers) -> tuple[str, str, str] | None:
    spread, wanted = answers.guess.std(axis=0).mean(), answers.truth.std(axis=0).mean()
    is_flat = min(spread, answers.spread) < FLAT * wanted
    if not (is_flat and _results.is_like_constant(answers)):
        return None
    message = (
        f"The model gives about the same answer to all of {answers.rows:,} training rows: its "
        f"outputs vary by {min(spread, answers.spread):.2g}, and the targets by {wanted:.2g}."
    )
    return "problem", message, _results.next_step(evidence, answers)


def _missing_classes(
    evidence: Evidence, output: ModelOutput, answers: Answers
) -> tuple[str, str, str] | None:
    # Several labels count as one yes or no, so that a rare tag among many is let be.
    classes, counts = np.unique(answers.truth, return_counts=True)
    predicted = np.array([np.sum(answers.guess == label) for label in classes])
    is_missing = (predicted < RARELY * counts) & (counts >= FEWEST_ROWS)
    if len(classes) > MOST_CLASSES or not is_missing.any():
        return None
    weights = counts.sum() / counts / len(classes)
    is_rare, is_one_answer = (weights[is_missing] > 1 / RARE).all(), np.sum(~is_missing) == 1
    if not (is_rare or is_one_answer) and _results.is_like_constant(answers):
        return None  # A model that only guesses leaves some classes out by chance.
    names = first_few([f"{label:g}" for label in classes[is_missing]], 6)
    shares = [each[is_missing].sum() / counts.sum() for each in (counts, predicted)]
    subject = f"Classes {names} make" if is_missing.sum() > 1 else f"Class {names} makes"
    message = (
        f"{subject} up {shares[0]:.1%} of the targets of {answers.rows:,} training rows, and "
        f"{shares[1]:.1%} of the model's answers to them."
    )
    fix = _results.next_step(evidence, answers)
    if is_rare and _lacks_weights(evidence, output, answers):
        table = _class_weights(answers)
        fix = f"Weigh the classes by their rarity: give `fit` `class_weight={table}`."
        if not _takes_class_weight(evidence, answers):
            fix = (
                f"Weigh the classes by their rarity, {table}, in a `sample_weight` or in the loss."
            )
        if not _results.beats_constant(_results.linear_model(evidence, answers)):
            fix += " First look at a few rows, to see that the targets belong to their inputs."
        fix += " If you only need probabilities, judge by AUC and choose your own threshold."
    return "problem" if is_one_answer else "warning", message, fix


def _class_weights(answers: Answers) -> dict[int, float]:
    classes, counts = np.unique(answers.truth, return_counts=True)
    weights = counts.sum() / counts / len(classes)
    # `fit` wants a weight for each class, also for one that these rows do not have.
    known = dict(zip(classes.astype(int).tolist(), weights, strict=True))
    return {c: significant(known.get(c, 1), 2) for c in range(max(known) + 1)}


def _lacks_weights(evidence: Evidence, output: ModelOutput, answers: Answers) -> bool:
    """Whether the rows are not weighed, or by a `class_weight` that is against the rarest class."""
    given = evidence.fit and evidence.fit.training.class_weight
    if not isinstance(given, dict):
        return output.call.weights is None or not np.ptp(output.call.weights) > 0
    ranked = sorted(wanted := _class_weights(answers), key=lambda label: wanted[label])
    return given.get(ranked[-1], 1) <= given.get(ranked[0], 1)


def _takes_class_weight(evidence: Evidence, answers: Answers) -> bool:
    return answers.truth.size <= answers.rows and len(evidence.outputs) == 1


def fixes(evidence: Evidence, finding: Finding) -> Iterator[Fix]:
    for result in evidence.results:
        output, answers = result.output, result.training
        if not answers or answers.task == "values" or not _lacks_weights(evidence, output, answers):
            continue
        weights = _class_weights(answers)
        fix = Fix(evidence, "Weigh the classes by their rarity", saves_time=True)
        if max(weights.values()) <= 1 / RARE:
            continue
        if _takes_class_weight(evidence, answers):
            yield fix.fit("class_weight", weights)
        elif output.function in ("binary_crossentropy", "categorical_crossentropy"):
            yield fix.compile_output(output, loss=_weighted_loss(output, [*weights.values()]))


def _weighted_loss(output: ModelOutput, weights: list[float]) -> Code:
    """For masks and several outputs. A focal loss without its focus is a weighted one."""
    options = f"gamma=0.0{', from_logits=True' * output.form.from_logits}"
    if output.form.family == "categorical":
        alpha = weights + [1.0] * (output.units - len(weights))
        return Code(f"keras.losses.CategoricalFocalCrossentropy(alpha={alpha}, {options})")
    alpha_of_ones = significant(weights[-1] / sum(weights), 3)
    options = f"apply_class_balancing=True, alpha={alpha_of_ones}, {options}"
    return Code(f"keras.losses.BinaryFocalCrossentropy({options})")
