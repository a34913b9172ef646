"""A recurrent layer's weakest time step gets under {FORGOTTEN:g} of the strongest one's gradient.

It is only a note, as many tasks need no long memory.
"""

from collections.abc import Iterator

import keras

from keras_gradcb._diagnosis.evidence import Evidence
from keras_gradcb._diagnosis.records import Finding

FORGOTTEN = 1e-6


def check(evidence: Evidence) -> Iterator[Finding]:
    for node in reversed(evidence.graph.nodes):
        if node.record.memory is not None and node.record.memory < FORGOTTEN:
            message = (
                f"The gradient at its weakest time step is {node.record.memory:.1e} of that at "
                "its strongest, so it learns nothing from distant steps."
            )
            gated = not isinstance(node.operation.cell, keras.layers.SimpleRNNCell)
            remedy = "attention or pooling over all steps" if gated else "an LSTM or a GRU"
            fix = f"If the task needs them, use {remedy}, or shorter sequences."
            yield Finding("short_memory", "note", node.path, message, fix)
