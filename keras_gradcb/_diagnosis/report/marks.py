"""Which layers the plots, the graph and the table mark, and in what colour."""

from collections.abc import Sequence

from keras_gradcb._diagnosis.records import Finding, LayerRecord

COLORS = {"problem": "#c62828", "warning": "#b26a00", "note": "#546e7a"}
Marks = dict[int, Finding]  # By the index of a layer.


def mark_layers(layers: Sequence[LayerRecord], findings: Sequence[Finding]) -> Marks:
    """The most severe finding of each layer that has a problem or a warning."""
    marked: Marks = {}
    for finding in findings:
        if finding.layer is None or finding.severity == "note":
            continue
        # A container has no record of its own, so its layers stand in for it.
        own = [i for i, record in enumerate(layers) if record.name == finding.layer]
        inner = [i for i, r in enumerate(layers) if r.name.startswith(f"{finding.layer}/")]
        for index in own or inner:
            marked.setdefault(index, finding)
    return marked
