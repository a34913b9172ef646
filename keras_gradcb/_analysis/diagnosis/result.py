"""The result of `diagnose`, and the ways to look at it."""

import os
import textwrap
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from keras_gradcb._analysis.diagnosis import graph, page, plot
from keras_gradcb._analysis.diagnosis.records import Finding, LayerRecord
from keras_gradcb._analysis.diagnosis.verdict import count


@dataclass(frozen=True, repr=False)
class Diagnosis:
    """What `diagnose` found. Print it, or leave it as the last line of a notebook cell.

    Attributes:
        model_name: The model's name.
        loss: The loss on the batch, or `None` if the step shows none.
        findings: Most severe first. Each has `kind`, `severity`, `layer`, `message` and `advice`.
        layers: The measurements, one record a layer, from input to output.
            `pandas.DataFrame(diagnosis.layers)` makes a table of them.
    """

    model_name: str
    loss: float | None
    findings: tuple[Finding, ...]
    layers: tuple[LayerRecord, ...]

    @property
    def healthy(self) -> bool:
        """Whether no finding has the severity `"problem"`."""
        return all(finding.severity != "problem" for finding in self.findings)

    def plot(self) -> Any:
        """Returns a Matplotlib figure of the gradient and the outputs by depth, on log scales."""
        return plot.flow_figure(self.layers, self.findings)

    def plot_graph(self) -> Any:
        """Returns the layer graph as a `pydot.Dot`, with the faulty layers in red."""
        return graph.layer_graph(self.layers, self.findings)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the verdict, the pictures and the table as one self-contained HTML page."""
        text = page.document(f"Diagnosis of {self.model_name}", self._repr_html_())
        Path(path).write_text(text, encoding="utf-8")

    def _repr_html_(self) -> str:
        return page.fragment(self._headline(), self.layers, self.findings)

    def _headline(self) -> str:
        problems = sum(finding.severity == "problem" for finding in self.findings)
        verdict = f"has {count(problems, 'problem')}" if problems else "looks healthy"
        loss = "" if self.loss is None else f", loss {self.loss:.4g}"
        return f"Model '{self.model_name}' {verdict} ({count(len(self.layers), 'layer')}{loss})."

    def __str__(self) -> str:
        return "\n".join([self._headline(), *map(describe, self.findings)])

    def __repr__(self) -> str:
        return str(self)


def describe(finding: Finding) -> str:
    """A finding as a short paragraph for the terminal."""
    wrapper = textwrap.TextWrapper(86, break_long_words=False, break_on_hyphens=False)
    lines = [*wrapper.wrap(finding.message), *wrapper.wrap(finding.advice)]
    return "\n  ".join([f"{finding.severity.capitalize()}: {finding.title}", *lines])
