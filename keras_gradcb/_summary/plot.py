"""The curves of one run or several."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from keras_gradcb._log import tags
from keras_gradcb._summary.logged_run import LoggedRun
from keras_gradcb._utils import figures

_PANELS = {tags.LOSS: "loss", tags.GLOBAL_NORM: "global norm", tags.RATE: "learning rate"}
_MOST_POINTS = 1500
_WIDEST_RISE = 1e4  # Over a run's first values. An explosion must not flatten all else.


def curves(runs: Sequence[LoggedRun]) -> Any:
    shown = [tag for tag in _PANELS if any(tag in run.scalars for run in runs)]
    if not shown:
        raise ValueError("There is nothing to plot yet, as the log has no step.")
    figure = figures.new_figure(9, 0.6 + 1.9 * len(shown))
    panels = figure.subplots(len(shown), sharex=True, squeeze=False)[:, 0]
    for axes, tag in zip(panels, shown, strict=True):
        lines = [_draw(axes, run, tag, f"C{index}") for index, run in enumerate(runs)]
        _scale(axes, [run.curve(tag)[1] for run in runs], 1000 if tag == tags.RATE else 10)
        axes.set_ylabel(_PANELS[tag])
        axes.grid(alpha=0.25)
    panels[-1].set_xlabel("step")
    if len(runs) > 1:
        names = [figures.plain(figures.shortened(run.name, 40)) for run in runs]
        figure.legend(lines, names, loc="outside upper center", ncols=3, frameon=False)
    if any(run.failure_step for run in runs):
        panels[0].set_title("dashed: where it went wrong", loc="right", fontsize=9)
    return figure


def _draw(axes: Any, run: LoggedRun, tag: str, colour: str) -> Any:
    """A long curve keeps the lowest and the highest value of each group of steps."""
    steps, values = run.curve(tag)
    values = np.where(np.isfinite(values), values, np.nan)
    if len(steps) > _MOST_POINTS:
        starts = np.arange(0, len(steps), math.ceil(2 * len(steps) / _MOST_POINTS))
        ranges = np.fmin.reduceat(values, starts), np.fmax.reduceat(values, starts)
        steps, values = steps[starts].repeat(2), np.transpose(ranges).ravel()
    if run.failure_step:
        axes.axvline(run.failure_step, color=colour, linestyle="--", linewidth=1)
    axes.update_datalim([(step, 0) for step in run.steps[-1:]], updatey=False)
    marker = "." if len(steps) < 50 else ""
    return axes.plot(steps, values, color=colour, linewidth=0.9, alpha=0.85, marker=marker)[0]


def _scale(axes: Any, each: list[np.ndarray], widest_linear: float) -> None:
    each = [finite for values in each if len(finite := values[np.isfinite(values)])]
    values = np.concatenate([np.zeros(0), *each])
    if not values.any():
        return
    low = np.quantile(np.abs(values[values != 0]), 0.05)  # A schedule may start or end near 0.
    top = _WIDEST_RISE * max(np.median(np.abs(run[:3])) for run in each)
    if values.min() >= 0 and values.max() > widest_linear * low:
        axes.set_yscale("log")
        if values.max() > 100 * top > 100 * low:
            axes.set_ylim(values[values > 0].min() / 2, top)
    elif values.min() < 0 and values.max() > top / 100 > 0:
        axes.set_yscale("symlog", linthresh=top / _WIDEST_RISE)
