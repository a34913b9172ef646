"""Draws the gradient flow by depth, and the runs of a trial."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from keras_gradcb._diagnosis.records import LayerRecord, TrialRecord
from keras_gradcb._diagnosis.report.marks import COLORS, Marks
from keras_gradcb._utils.figures import new_figure, plain, shortened

_MAX_LABELS = 36
_MAX_LABEL_LENGTH = 28


def flow_figure(layers: Sequence[LayerRecord], marked: Marks) -> Any:
    figure = new_figure(9, 6)
    gradients, outputs = figure.subplots(2, sharex=True, height_ratios=[2, 1])
    _draw(gradients, [r.gradient_norm for r in layers], "at the layer's output", "#1f6fb2", "o-")
    _draw(gradients, [r.weight_gradient_norm for r in layers], "of its weights", "#7a7a7a", "s")
    _draw(outputs, [r.output_rms for r in layers], None, "#2a8a5b", "o-")
    gradients.set(title="Gradient flow", ylabel="gradient norm")
    outputs.set(ylabel="output RMS", xlabel="layer, from input to output")

    labelled = set()
    for index, finding in marked.items():
        label = f"{finding.severity}: {plain(finding.kind)}"
        for axes in (gradients, outputs):
            show = axes is gradients and label not in labelled
            color = COLORS[finding.severity]
            axes.axvline(index, color=color, lw=5, alpha=0.3, label=label if show else None)
        labelled.add(label)
    for axes in (gradients, outputs):
        _log_scale(axes)
    if gradients.get_legend_handles_labels()[0]:
        gradients.legend(fontsize="small")

    ticks = _ticks(len(layers), list(marked))
    names = [plain(shortened(layers[index].name, _MAX_LABEL_LENGTH)) for index in ticks]
    outputs.set_xticks(ticks, names, rotation=60, ha="right", rotation_mode="anchor", fontsize=8)
    for index, text in zip(ticks, outputs.get_xticklabels(), strict=True):
        if index in marked:
            text.set_color(COLORS[marked[index].severity])
    outputs.set_xlim(-0.5, max(len(layers), 1) - 0.5)
    return figure


def trials_figure(trials: Sequence[TrialRecord]) -> Any:
    """One panel for the runs from the model's weights, and one for those from fresh ones."""
    starts = sorted({trial.fresh for trial in trials})
    rates = sorted({trial.learning_rate for trial in trials})
    figure = new_figure(9, 3.6)
    for fresh, axes in zip(starts, figure.subplots(1, len(starts), squeeze=False)[0], strict=True):
        shown = sorted((t for t in trials if t.fresh == fresh), key=lambda t: t.learning_rate)
        for trial in shown:
            is_own = trial.learning_rate == trials[0].learning_rate
            label = f"{trial.learning_rate:.4g}{' (own)' * is_own}{', one batch' * trial.one_batch}"
            style = {"lw": 2.4 if is_own else 1.2, "ls": ":" if trial.one_batch else "-"}
            color = f"C{rates.index(trial.learning_rate)}"
            axes.plot(
                range(1, len(trial.losses) + 1), trial.losses, color=color, label=label, **style
            )
        losses = np.concatenate([trial.losses for trial in shown])
        if (losses := losses[np.isfinite(losses)]).size and losses.min() > 0:
            # A run that diverges leaves the picture, so that the others can be told apart.
            axes.set_ylim(losses.min() / 1.2, 1.2 * min(losses.max(), 30 * losses[0]))
            axes.set_yscale("log")
        title = "Trial from fresh weights" if fresh else "Trial from the model's weights"
        axes.set(title=title, xlabel="step", ylabel="loss")
        axes.legend(
            title="learning rate", fontsize="small", loc="upper left", bbox_to_anchor=(1, 1)
        )
        axes.grid(alpha=0.25)
    return figure


def _draw(
    axes: Any, series: Sequence[float | None], label: str | None, color: str, style: str
) -> None:
    """Draws a series. What a log scale cannot show is marked on the edges of the plot."""
    values = {index: value for index, value in enumerate(series) if value is not None}
    shown = {index: value for index, value in values.items() if 0 < value < math.inf}
    if shown:
        line = [shown.get(index, np.nan) for index in values]
        size = 4 if len(series) < 80 else 2
        axes.plot(list(values), line, style, color=color, label=label, ms=size, lw=1.2)
    zeros = [index for index, value in values.items() if value == 0]
    broken = [index for index, value in values.items() if not math.isfinite(value)]
    known = axes.get_legend_handles_labels()[1]
    at_edge = {"color": "black", "s": 20, "transform": axes.get_xaxis_transform()}
    for indices, y, marker, name in (zeros, 0.03, "v", "zero"), (broken, 0.97, "x", "NaN or Inf"):
        if indices:
            label = None if name in known else name
            axes.scatter(indices, [y] * len(indices), marker=marker, label=label, **at_edge)


def _log_scale(axes: Any) -> None:
    """At least two decades, so that a level flow looks level."""
    series = [line.get_ydata() for line in axes.lines if line.get_marker() != "None"]
    logs = np.log10(np.concatenate(series)) if series else np.zeros(1)
    low, high = np.nanmin(logs), np.nanmax(logs)
    margin = max(0.08 * (high - low), 1 - (high - low) / 2)
    axes.set_ylim(10 ** (low - margin), 10 ** min(high + margin, 300))
    axes.set_yscale("log")
    axes.grid(alpha=0.25)


def _ticks(total: int, marked: Sequence[int]) -> list[int]:
    """As many names as fit, those of faulty layers first."""
    stride = max(math.ceil(total / _MAX_LABELS), 1)
    ticks: list[int] = []
    for index in [*marked, *range(0, total, stride)]:
        if all(abs(index - other) >= stride for other in ticks):
            ticks.append(index)
    return sorted(ticks)
