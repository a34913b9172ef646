"""What dead and saturated layers share: most of their units pass no gradient."""

from keras_gradcb._diagnosis.evidence import LayerGraph, Node
from keras_gradcb._utils.names import count

BLOCKED, MOSTLY_BLOCKED = 0.95, 0.8  # The shares of units that are a problem, and a warning.
FEWEST_ROWS = 8  # A live ReLU is off for about half of all rows, so a few rows prove nothing.


def severity(graph: LayerGraph, node: Node) -> str:
    blocked = {n for n in graph.nodes if (n.record.dead or n.record.saturated or 0) > BLOCKED}
    is_proven = node in blocked and node.size >= FEWEST_ROWS * node.units
    return "problem" if is_proven and not graph.has_way_around(node, blocked) else "warning"


def also_later(node: Node, others: list[Node]) -> str:
    later = node.descendants().intersection(others)
    return f" The same holds in {count(len(later), 'later layer')}." if later else ""


def scaling_layer(node: Node) -> Node:
    """The layer whose weights set the scale of this activation's input."""
    while not node.weights and len(node.sources) == 1:
        node = node.sources[0]
    return node
