"""Finds the trainable layers that no gradient reaches, and tells what stops it.

Zero weights and underflow are reported as `vanishing`, and all else as `disconnected`.
"""

from collections.abc import Iterator
from typing import NamedTuple

from keras_gradcb._diagnosis.checks import dead, saturated
from keras_gradcb._diagnosis.evidence import Evidence, Node, closure
from keras_gradcb._utils.names import count

_FITTED = 1e-3  # Under this loss nothing is left to learn, and no gradient is expected.


class Cut(NamedTuple):
    starved: list[Node]  # The trainable layers without a gradient, from input to output.
    last: Node  # The last layer without one.
    blocker: Node | None  # The layer after it, which has one.
    is_total: bool  # Whether no gradient gets back to any first layer.
    reason: str | None  # "zero_weights", "underflow", or `None` if it is neither.

    @property
    def description(self) -> str:
        others = len(self.starved) - 1
        more = f" and {count(others, 'layer')} before it" if others else ""
        return f"No gradient reaches '{self.starved[-1].path}'{more}"


def find_cuts(evidence: Evidence) -> Iterator[Cut]:
    nodes = evidence.graph.nodes
    reached = {id(node.operation) for node in nodes if node.reached}
    starved = [node for node in nodes if node.weights and id(node.operation) not in reached]
    starved = [node for node in starved if evidence.dropped_weights.isdisjoint(node.weights)]
    if not starved or (not reached and abs(evidence.loss or 0) < _FITTED):
        return
    is_total = not any(entry.reached for entry in evidence.graph.entries())
    behind = closure(starved, lambda node: (c for c in node.consumers if not c.reached))
    for last in (node for node in nodes if node in behind):
        blocker = next((node for node in last.consumers if node.reached), None)
        if last.consumers and not blocker:
            continue
        group = closure([last], lambda node: (s for s in node.sources if not s.reached))
        victims = [node for node in starved if node in group]
        if victims and not _is_blocked(evidence, victims[-1], blocker or last):
            yield Cut(victims, last, blocker, is_total, _reason(nodes, last, blocker))


def _is_blocked(evidence: Evidence, first: Node, last: Node) -> bool:
    """Whether a layer between the two is wholly dead or saturated, which explains the cut."""
    checks = dead.check, saturated.hidden_layers, saturated.last_layers
    between = {first, *first.descendants()} - last.descendants()
    closed = {node.path for node in between if 1 in (node.record.dead, node.record.saturated)}
    return bool(closed) and any(f.layer in closed for check in checks for f in check(evidence))


def _reason(nodes: list[Node], last: Node, blocker: Node | None) -> str | None:
    if last.record.gradient_norm is None:  # None came back at all, not even zeros.
        return None
    if blocker and blocker.zero_factors():
        return "zero_weights"
    sizes = [node.rms for node in nodes if not node.reached] + [blocker.gradient if blocker else 0]
    return "underflow" if any(0 < size < dead.UNDERFLOWING for size in sizes) else None
