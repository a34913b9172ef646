"""The result of `diagnose`, and the ways to look at it."""

import functools
import os
from dataclasses import dataclass
from html import escape
from pathlib import Path
from typing import Any

from keras_gradcb._diagnosis.records import Finding, LayerRecord, Score, TrialRecord, count_faults
from keras_gradcb._diagnosis.report import graph, marks, page, plot
from keras_gradcb._utils import pages
from keras_gradcb._utils.names import count
from keras_gradcb._utils.terminal import wrap

UNTRAINED = "Before training"
_MOST_SCORES = 4
_WITHOUT_A_TRIAL = (
    "That does not show a wrong learning rate, or labels that do not belong to their inputs: to "
    "test for those, call `diagnose` with `trial_steps=200`."
)
_AFTER_A_TRIAL = (
    "If a run still fails, watch it with GradientDiagnosis and GradientNaNCheck. "
    "Some faults show only late."
)


@dataclass(frozen=True, repr=False)
class Diagnosis:
    """What `diagnose` found. Print it, or leave it as the last line of a notebook cell.

    Attributes:
        model_name: The model's name.
        loss: The loss on the batch, or `None` if the step shows none.
        findings: The `Finding`s: the most severe first, and causes before their effects.
        layers: One record for each call of a layer, from input to output, which `pandas.DataFrame`
            takes. It has the layer's `name`, `type`, `activation`, `inputs`, `output_shape` and
            `output_rms`, the `gradient_norm` at its outputs, and its `weight_gradient_norm`. `dead`
            is the share of its ReLU units that are always zero, `saturated` the share of its
            outputs where the activation is flat, and `memory` a recurrent layer's gradient at its
            weakest time step over its strongest. A field that does not apply is `None`.
        trials: One record for each trial run, with its `learning_rate`, its `losses`, and whether
            it had `fresh` weights or repeated `one_batch`.
        scope: In words, what was looked at. A result without findings clears nothing else.
        scores: One record for each output that can be scored. It has the `output`, the score's
            `name`, the model's `value` and a `constant`'s on so many `rows`, and whether they are
            validation rows (`is_held_out`). The model runs in inference mode. An untrained model's
            are from the end of its trial run, if there was one.

    Example:

    ```python
    diagnosis = gradcb.diagnose(model, x, y)
    for finding in diagnosis.findings:
        print(finding.kind, finding.advice)
    diagnosis.save("diagnosis.html")
    ```
    """

    model_name: str
    loss: float | None
    findings: tuple[Finding, ...]
    layers: tuple[LayerRecord, ...]
    trials: tuple[TrialRecord, ...] = ()
    scope: str = "Looked at one training step."
    _wanted_a_trial: bool = False
    scores: tuple[Score, ...] = ()
    _scored_when: str = ""  # The start of the verdict, unless the model has trained.

    @property
    def healthy(self) -> bool:
        """Whether no finding has the severity `"problem"`."""
        return all(finding.severity != "problem" for finding in self.findings)

    @property
    def verdict(self) -> str:
        """The `scores` in words, one line for each."""
        subject = f"{self._scored_when}, the model" if self._scored_when else "The model"
        names = [f" ('{score.output}')" * (len(self.scores) > 1) for score in self.scores]
        pairs = zip(self.scores[:_MOST_SCORES], names, strict=False)
        return "\n".join(f"{subject} gets {score.beside_constant}{name}." for score, name in pairs)

    @property
    def _marks(self) -> marks.Marks:
        return marks.mark_layers(self.layers, self.findings)

    def plot(self) -> Any:
        """Returns a Matplotlib figure of the gradient and the outputs by depth, on log scales."""
        return plot.flow_figure(self.layers, self._marks)

    def plot_graph(self) -> Any:
        """Returns the layer graph as a `pydot.Dot`, with the faulty layers in red."""
        return graph.layer_graph(self.layers, self._marks)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the verdict, the pictures and the table as one self-contained HTML page.

        The page says so if it must leave out the graph, which needs Graphviz and pydot.

        Args:
            path: The file to write.
        """
        text = pages.document(f"Diagnosis of {self.model_name}", self._repr_html_())
        Path(path).write_text(text, encoding="utf-8")

    def _repr_html_(self) -> str:
        trials = functools.partial(plot.trials_figure, self.trials)
        parts = [
            *(f"<h2>{escape(line)}</h2>" for line in self.verdict.splitlines()),
            f"<h2>{escape(_headline(self))}</h2>",
            *map(page.finding_box, self.findings),
            page.paragraph(self._closing()),
            pages.plot(trials, "The loss in each trial run") if self.trials else "",
            pages.plot(self.plot, "Gradient flow by depth"),
            f"<h3>Layer graph</h3>{page.graph(self.layers, self._marks)}",
            f"<h3>Measurements</h3>{page.table(self.layers, self._marks)}",
        ]
        return pages.fragment(parts)

    def _closing(self) -> str:
        if any(finding.severity != "note" for finding in self.findings):
            return self.scope
        return f"{self.scope} {_AFTER_A_TRIAL if self._wanted_a_trial else _WITHOUT_A_TRIAL}"

    def __str__(self) -> str:
        return "\n".join([findings_as_text(self), *wrap(self._closing())])

    __repr__ = __str__


def _headline(diagnosis: Diagnosis) -> str:
    name = f"'{diagnosis.model_name}'"
    summary = f"No fault found in model {name}"
    if faults := count_faults(diagnosis.findings):
        summary = f"Model {name} has {faults}"
    elif vars(diagnosis)["_scored_when"] == UNTRAINED:
        summary = f"So far nothing speaks against training model {name}"
    elif not diagnosis.scores:
        summary = f"Model {name} shows no fault in its step, and its result was not scored"
    elif not all(score.beats_constant for score in diagnosis.scores):
        summary = f"Model {name} is not clearly better than a constant, for no known cause"
    loss = "" if diagnosis.loss is None else f", loss {diagnosis.loss:.4g}"
    return f"{summary} ({count(len(diagnosis.layers), 'layer')}{loss})."


def findings_as_text(diagnosis: Diagnosis) -> str:
    opening = [*diagnosis.verdict.splitlines(), _headline(diagnosis)]
    return "\n".join([*opening, *map(describe, diagnosis.findings)])


def describe(finding: Finding) -> str:
    """A finding as a short paragraph for the terminal."""
    lines = [*wrap(finding.message), *wrap(finding.advice)]
    return "\n  ".join([f"{finding.severity.capitalize()}: {finding.title}", *lines])
