"""The same rows score much worse in inference mode than in training mode.

| Evidence | Severity |
| --- | --- |
| On training rows, the gain over a constant is {GAP:.0%} lower in inference mode | Warning; a
  problem if it is under half of that in training mode |
| The squared error is higher there by {ERROR_GAP:.0%} of a constant's, and new statistics fix
  that | Warning, unless the model is being fine-tuned |
| Pretrained batch normalization is about to train on batches of {SMALL_BATCH} rows or fewer |
  Warning |

To confirm that batch normalization's moving statistics are the cause, they are estimated again from
one large batch ([Wu and Johnson, 2021](https://arxiv.org/abs/2105.07576)). Dropout makes the
training mode the worse one, which is normal.

Fixes: a lower `momentum`, batches of {USUAL_BATCH} rows, and freezing the pretrained layers.
"""

from collections.abc import Iterable, Iterator

from keras_gradcb._diagnosis.checks._results import of_output
from keras_gradcb._diagnosis.evidence import Answers, Evidence, ModelOutput, Node, task_of
from keras_gradcb._diagnosis.evidence.answers import answers_of
from keras_gradcb._diagnosis.evidence.outputs import LEARNED
from keras_gradcb._diagnosis.fixes import Fix
from keras_gradcb._diagnosis.ranking import Ranking, only_if, placed_by
from keras_gradcb._diagnosis.records import Finding

GAP, ERROR_GAP, SMALL_BATCH, USUAL_BATCH = 0.2, 0.3, 8, 32
_RELIABLE_BATCH = 32  # The examined batch must be so large to show that there is no gap.
_FORGETTING_STEPS = 20  # Times 1 / (1 - momentum), after which the first statistics are gone.
_FREEZE = "set `trainable = False` on each `BatchNormalization`, and compile again"


def _training_norms(evidence: Evidence) -> list[Node]:
    """The batch normalizations that use the statistics of the batch."""
    norms = evidence.graph.batch_norms()
    return [node for node in norms if node.is_training and node.operation.trainable]


def _batch_size(evidence: Evidence) -> int:
    return evidence.training_rows.batch_size if evidence.training_rows else evidence.sample.size


@only_if(lambda ranking: not ranking.has_problem("loss_mismatch"))
def small_batches(evidence: Evidence) -> Iterator[Finding]:
    norms = [] if evidence.is_trained or evidence.has_learned else _training_norms(evidence)
    norms = [node for node in norms if id(node.operation) in evidence.pretrained_layers]
    if norms and (size := _batch_size(evidence)) <= SMALL_BATCH:
        message = (
            f"Pretrained batch normalization trains on batches of {size}. The statistics of so few "
            "rows are noisy, and differ from those used in inference."
        )
        fix = f"Use batches of 32 rows or more. Or freeze those layers: {_FREEZE}."
        yield Finding("inference_gap", "warning", norms[0].path, message, fix)


def _in_place_of_the_guess(ranking: Ranking, evidence: Evidence, found: Iterable[Finding]) -> None:
    if not ranking.has_problem("unscaled") and (measured := list(found)):
        ranking.causes = [cause for cause in ranking.causes if cause.kind != "inference_gap"]
        ranking.causes += measured


@placed_by(_in_place_of_the_guess)
def check(evidence: Evidence) -> Iterator[Finding]:
    if not any(_may_have_gap(evidence, r.output, r.training) for r in evidence.results):
        return
    for index, (training, inference) in enumerate(evidence.scorer.in_both_modes()):
        if not (training.score and training.score.beats_constant):
            continue
        is_worse = training.gain - inference.gain > max(GAP, training.score.noise)
        is_unsure = training.rows >= _RELIABLE_BATCH and _is_less_sure(training, inference)
        if not (is_worse or is_unsure and _is_sure_with_new_statistics(evidence, index, training)):
            continue
        message = (
            f"On the same {training.rows} training rows the model gets {training.score}"
            f"{of_output(evidence, training)} in training mode, as `fit` shows it, and "
            f"{inference.score} in inference mode, as `evaluate` and `predict` run it."
        )
        if not is_worse:
            message += (
                f" Its squared error rises from {training.error:.0%} of a constant's to "
                f"{inference.error:.0%}, and its loss with it."
            )
        layer, cause, fix = _cause(evidence, index, training, inference)
        severity = "problem" if inference.gain < training.gain / 2 else "warning"
        yield Finding("inference_gap", severity, layer, message + cause, fix)
        return


def _is_less_sure(training: Answers, inference: Answers, share: float = 1.0) -> bool:
    return inference.error - training.error > share * ERROR_GAP and training.error < LEARNED


def _is_sure_with_new_statistics(evidence: Evidence, index: int, training: Answers) -> bool:
    """Unsure outputs alone are weak evidence, and are usual early in fine-tuning."""
    is_own = _training_norms(evidence) and not evidence.is_fine_tuning
    renewed = evidence.scorer.with_new_statistics if is_own else []
    return bool(renewed) and not _is_less_sure(training, renewed[index], share=0.5)


def _may_have_gap(evidence: Evidence, output: ModelOutput, inference: Answers | None) -> bool:
    """The recorded step was in training mode, which spares most models another pass."""
    if not inference or evidence.scorer.gap or not (evidence.is_trained or evidence.has_learned):
        return False
    in_step = answers_of(output, task_of(output) or "")
    is_reliable = _RELIABLE_BATCH <= evidence.sample.size <= 4 * _batch_size(evidence)
    return (
        in_step.gain > max(inference.gain, 0) + GAP / 2
        and inference.gain < 1 - GAP
        or _is_less_sure(in_step, inference, share=0.5)
        or not is_reliable
        and inference.gain < 1 - GAP
        and bool(_training_norms(evidence))
    )


def _cause(
    evidence: Evidence, index: int, training: Answers, inference: Answers
) -> tuple[str | None, str, str]:
    """The layer to name, a further sentence of the message, and the advice."""
    if not (norms := _training_norms(evidence)):
        fix = (
            "Look at the layers that depend on `training`: augmentation that changes the inputs' "
            "range, heavy dropout ahead of a nonlinear layer, or a branch in a `call` of your own."
        )
        return None, "", fix
    slowest = max(norms, key=lambda node: node.operation.momentum)
    if not (all_renewed := evidence.scorer.with_new_statistics):
        return slowest.path, "", "Try a lower `momentum` in batch normalization, or larger batches."
    momentum, renewed = slowest.operation.momentum, all_renewed[index]
    halfway = (training.gain + max(inference.gain, 0)) / 2
    halfway_error = (training.error + min(inference.error, 1)) / 2
    if renewed.gain < halfway and not renewed.error < halfway_error:
        cause = f" New statistics for batch normalization give {renewed.score}, so it relies on"
        fix = (
            "Use shuffled batches of 32 rows or more, and put no dropout ahead of it. Or use "
            "`GroupNormalization` or `LayerNormalization` in its place."
        )
        is_pretrained = slowest in evidence.pretrained
        fix = f"Use larger batches. Or freeze those layers: {_FREEZE}." if is_pretrained else fix
        return slowest.path, f"{cause} the other rows of its batch, or on their noise.", fix
    cause = (
        f" With batch normalization's statistics estimated again it gets {renewed.score}, so the "
        f"moving ones lag behind: their momentum is {momentum:g}, and there were "
        f"{evidence.steps:,} steps."
    )
    if (wanted := _quick_momentum(evidence)) >= momentum:
        return slowest.path, cause, "End the fit at a lower learning rate, so that they catch up."
    fix = f"Use `BatchNormalization(momentum={wanted:g})` throughout, or train for longer."
    if slowest in evidence.pretrained:
        fix = f"Set each one's `momentum` to {wanted:g}. Or freeze them: {_FREEZE}."
    return slowest.path, cause, fix


def _quick_momentum(evidence: Evidence) -> float:
    return min(max(round(1 - _FORGETTING_STEPS / max(evidence.steps, 1), 1), 0.5), 0.9)


def fixes(evidence: Evidence, finding: Finding) -> Iterator[Fix]:
    norms = [node.operation for node in _training_norms(evidence)]
    wanted = _quick_momentum(evidence)
    if evidence.is_trained:
        fix = Fix(evidence, "Let the statistics of batch normalization catch up sooner")
        yield fix.set([layer for layer in norms if layer.momentum > wanted], momentum=wanted)
    fix = Fix(evidence, "Freeze the pretrained batch normalization")
    yield fix.set([x for x in norms if id(x) in evidence.pretrained_layers], trainable=False)
    yield from larger_batches(evidence) if norms else ()


def larger_batches(evidence: Evidence) -> Iterator[Fix]:
    if evidence.fit and evidence.fit.training.table and evidence.fit.batch_size <= SMALL_BATCH:
        yield Fix(evidence, "Train on larger batches").fit("batch_size", USUAL_BATCH)
