"""Weights that are meant to train do not change, or frozen ones do.

| Evidence | Severity |
| --- | --- |
| A layer became trainable after the optimizer was built, and `compile` was not called again |
  Problem |
| On TensorFlow, a layer was frozen after a fit, and `compile` was not called again | Warning |
| A layer is trainable, but the model does not track it | Problem |
| A frozen batch normalization has never seen data, so its network is frozen with random weights |
  Warning, unless the model has learned |
| In a fit, a kernel gets a gradient and stays exactly the same for {FEWEST_STEPS} steps or more |
  Problem |

The last is left to `learning_rate` if the rate is so low that float32 rounds the update away.

Fixes: a new `compile`, and unfreezing layers that have random weights.
"""

import math
from collections.abc import Iterable, Iterator

import keras

from keras_gradcb._backend import backend_module
from keras_gradcb._diagnosis.evidence import Evidence, Node
from keras_gradcb._diagnosis.evidence.pretrained import has_statistics
from keras_gradcb._diagnosis.fixes import Fix
from keras_gradcb._diagnosis.ranking import Ranking, is_from, placed_by, serious
from keras_gradcb._diagnosis.records import Finding
from keras_gradcb._keras import internals
from keras_gradcb._utils.names import count

FEWEST_STEPS = 10
_RESOLUTION = 1e-6  # An update must be this share of a float32 weight to be sure to change it.
_COMPILE = (
    "Call `model.compile(...)` again, with a new optimizer, after each change of `trainable`."
)


def _finding(nodes: list[Node], severity: str, message: str, fix: str) -> Iterator[Finding]:
    if nodes:
        others = f" The same holds for {count(len(nodes) - 1, 'other layer')}." * (len(nodes) > 1)
        yield Finding("not_updated", severity, nodes[0].path, message + others, fix)


def stale_compile(evidence: Evidence) -> Iterator[Finding]:
    model, nodes = evidence.model, evidence.graph.nodes
    unknown = set(map(id, evidence.unknown_weights))
    message = (
        "It is trainable, but the optimizer was built while it was frozen. So `fit` leaves it as "
        "it is, or raises an error."
    )
    unfrozen = [node for node in nodes if unknown & node.weights.keys()]
    yield from _finding(unfrozen, "problem", message, _COMPILE)
    flags, trained = backend_module("dry_run").compiled_flags(model), set()
    for layer, (_, *own) in zip(internals.layers(model), flags, strict=False):
        pairs = zip(own, internals.declared_variables(layer), strict=False)
        if any(was_trainable and not variable.trainable for was_trainable, variable in pairs):
            trained.add(id(layer))
    message = "It is frozen, but the step was compiled while it was not, so `fit` still trains it."
    frozen = [node for node in nodes if id(node.operation) in trained]
    yield from _finding(frozen, "warning", message, _COMPILE)


def _as_the_cause(ranking: Ranking, evidence: Evidence, found: Iterable[Finding]) -> None:
    """Such weights also look as if no gradient reached them."""
    ranking.causes += (causes := list(found))
    ranking.symptoms = [f for f in ranking.symptoms if not (causes and f.kind == "disconnected")]


@placed_by(_as_the_cause)
def left_out(evidence: Evidence) -> Iterator[Finding]:
    if internals.has_custom_step(evidence.model):  # It may train what it likes.
        return
    listed = set(map(id, evidence.model.trainable_weights))
    used = {node for output in evidence.outputs for node in (output.node, *output.node.ancestors())}
    lost = [n for n in evidence.graph.nodes if n in used and n.weights.keys() - listed]
    message = "It is trainable, but its weights are not among the model's `trainable_weights`."
    fix = "Make it in `__init__` or `build`, and keep it in an attribute, a list or a dict."
    yield from _finding(lost, "problem", message, fix)


def frozen_at_random(evidence: Evidence) -> Iterator[Finding]:
    norms = evidence.graph.batch_norms()
    unused = [n for n in norms if not n.operation.trainable and not has_statistics(n.operation)]
    unused = [n for n in unused if any(not s.weights and s.has_kernel for s in n.sources)]
    message = "It is frozen with its first statistics, so it and the layer before it never trained."
    fix = 'Load pretrained weights, such as with `weights="imagenet"`, or leave them trainable.'
    yield from _finding([] if evidence.has_learned else unused, "warning", message, fix)


def _unless_explained(ranking: Ranking, evidence: Evidence, found: Iterable[Finding]) -> None:
    is_explained = any(f.kind in ("not_updated", "precision", "nonfinite") for f in ranking.causes)
    if not is_explained and not serious([*ranking.symptoms, *ranking.damage]):
        ranking.causes[:0] = found


@placed_by(_unless_explained)
def in_fit(evidence: Evidence) -> Iterator[Finding]:
    """Embeddings are left out, since a sample of one may hold only unused rows."""
    history, updates = evidence.history, evidence.updates
    if not history or history.steps < FEWEST_STEPS or updates.optimizer is None:
        return
    changes, norms = history.changes(evidence.model), evidence.step.norms

    def is_stuck(key: int, weight: keras.Variable) -> bool:
        if changes.get(key) != 0 or not 0 < norms.get(key, 0) < math.inf:
            return False
        size, slope = evidence.kernel_sizes[key], norms[key] / math.sqrt(math.prod(weight.shape))
        is_trained_here = any(weight is other for other in updates.weights[updates.optimizer])
        return is_trained_here and updates.size(size, slope) > _RESOLUTION * size

    nodes = [n for n in evidence.graph.nodes if not isinstance(n.operation, keras.layers.Embedding)]
    stuck = [n for n in nodes if any(is_stuck(*item) for item in n.weights.items())]
    message = (
        f"Its kernel gets a gradient, and at a rate of {evidence.learning_rate:.2g} it has not "
        f"changed at all in {history.steps:,} steps."
    )
    fix = f"Look for a callback or a constraint that sets it back. {_COMPILE}"
    if internals.has_custom_step(evidence.model):
        fix = "Check that `train_step` applies its gradient, and on JAX returns the new weights."
    yield from _finding(stuck, "problem", message, fix)


def fixes(evidence: Evidence, finding: Finding) -> Iterator[Fix]:
    if finding.advice == _COMPILE:
        yield Fix(evidence, "Compile again, with a new optimizer").optimizer()
    elif is_from(frozen_at_random, evidence, finding):
        layers = internals.layers(evidence.model)
        frozen = [x for x in layers if not x.trainable and id(x) not in evidence.pretrained_layers]
        inner = {id(part) for x in frozen for part in internals.layers(x, include_self=False)}
        fix = Fix(evidence, "Train the layers that were frozen with random weights")
        yield fix.set([x for x in frozen if x.weights and id(x) not in inner], trainable=True)
