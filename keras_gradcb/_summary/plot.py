"""The figure of one run or several. All its panels have the same axis of steps."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from keras_gradcb._log import tags
from keras_gradcb._summary import layer_plot
from keras_gradcb._summary.comparison import Comparison
from keras_gradcb._summary.logged_run import REWIND, SKIPS, Curve, LoggedRun
from keras_gradcb._utils import figures

_WIDE, _NARROW = 9, 4.2  # In inches.
_MOST_POINTS, _MOST_MARKERS = 1500, 40
_WIDEST_RISE = 1e4  # Over a run's first values. An explosion must not flatten all else.
_TRAINING, _VALIDATION = "#1f6fb2", "#e07b00"
_SKIP, _REWIND, _BEST, _FAILURE = "#c62828", "#7b3fb2", "#2a7d4f", "#1c2529"


def figure(
    runs: Sequence[LoggedRun], comparison: Comparison | None = None, is_narrow: bool = False
) -> Any:
    if not (runs := [run for run in runs if len(run.steps)]):
        raise ValueError("There is nothing to plot yet, as the log has no step.")
    first, metric = runs[0], runs[0].metric
    panels: dict[str, tuple[float, Callable[[Any], None]]] = {}  # The height, and what draws it.
    if any(tags.LOSS in run.scalars or len(run.by_epoch("loss")[0]) for run in runs):
        panels["loss"] = 2.4, lambda axes: _by_epoch(axes, runs, "loss", comparison)
    if metric and any(len(run.by_epoch(metric)[0]) > 1 for run in runs):
        panels[f"{metric} "] = 1.8, lambda axes: _by_epoch(axes, runs, metric, comparison)
    if first.layers and not comparison:
        panels[""] = layer_plot.height(first), lambda axes: layer_plot.draw(axes, first, is_narrow)
    panels["global norm"] = 1.4, lambda axes: _by_step(axes, runs, tags.GLOBAL_NORM, 10)
    if any(tags.RATE in run.scalars for run in runs):
        widest_linear = 10 if comparison else 1000
        panels["learning rate"] = 1.0, lambda axes: _by_step(axes, runs, tags.RATE, widest_linear)

    heights = [height for height, _ in panels.values()]
    result = figures.new_figure(
        _NARROW if is_narrow else _WIDE, 1.2 + sum(heights) + 0.3 * len(heights)
    )
    column = result.subplots(len(panels), sharex=True, squeeze=False, height_ratios=heights)[:, 0]
    for axes, (label, (_, draw)) in zip(column, panels.items(), strict=True):
        axes.tick_params(labelbottom=True, labelsize=9)
        if label:
            axes.set_ylabel(figures.plain(figures.shortened(label.strip(), 24)))
            axes.grid(alpha=0.25)
        draw(axes)
        _mark(axes, runs, comparison, is_first=axes is column[0])
    start, end = min(run.steps[0] for run in runs), max(run.steps[-1] for run in runs)
    column[-1].set(
        xlabel="step", xlim=(start - 1 - (end - start) / 100, end + (end - start + 1) / 60)
    )
    column[-1].locator_params("x", nbins=4 if is_narrow else 9, integer=True)
    column[-1].xaxis.set_major_formatter("{x:,.0f}")
    _number_epochs(column[0], runs, 5 if is_narrow else 10)
    # Matplotlib leaves out labels that begin with an underscore, so each begins with a space.
    handles, labels = column[0].get_legend_handles_labels()
    if entries := dict(zip(labels, handles, strict=True)):
        place = {"loc": "outside upper center", "ncols": 2 if is_narrow else 4}
        result.legend(entries.values(), entries, frameon=False, fontsize=9, **place)
    return result


def _by_epoch(
    axes: Any, runs: Sequence[LoggedRun], key: str, comparison: Comparison | None
) -> None:
    """One run's two curves differ in colour. In a comparison, the runs do."""
    levels = []
    for index, run in enumerate(runs):
        training, validation = run.by_epoch(key), run.by_epoch(f"val_{key}")
        if key == "loss" and not comparison:
            _line(axes, run.curve(tags.LOSS), _TRAINING, alpha=0.22, lw=0.7, label=" each step")
            levels.append(np.r_[run.curve(tags.LOSS)[1][:1], run.medians(tags.LOSS)[1]])
        if key == "loss" and len(training[0]) < 2:  # One epoch makes no curve.
            training = run.medians(tags.LOSS) if tags.LOSS in run.scalars else training
        styles = (
            {"color": _TRAINING, "label": " training"},
            {"color": _VALIDATION, "label": " validation"},
        )
        if comparison:
            name = " " + figures.plain(figures.shortened(comparison.names[id(run)], 22))
            styles = ({"color": f"C{index}"}, {"color": f"C{index}", "label": name})
            dashed = {"ls": "--", "lw": 1, "marker": ""} if len(validation[0]) else {"label": name}
            styles[0].update(dashed)  # type: ignore[arg-type]
        for curve, style in zip((training, validation), styles, strict=True):
            _line(axes, curve, **style)
            levels.append(curve[1])
    if comparison and any(len(run.by_epoch(f"val_{key}")[0]) for run in runs):
        axes.plot([], color="grey", label=" validation")
        axes.plot([], color="grey", ls="--", lw=1, label=" training")
    _scale(axes, levels, math.inf if "acc" in key else 20)


def _by_step(axes: Any, runs: Sequence[LoggedRun], tag: str, widest_linear: float) -> None:
    for index, run in enumerate(runs):
        _line(axes, run.curve(tag), f"C{index}", lw=0.9, alpha=0.85 if len(runs) == 1 else 0.6)
    _scale(axes, [run.curve(tag)[1] for run in runs], widest_linear)


def _line(axes: Any, curve: Curve, color: str, **style: Any) -> None:
    """A long curve keeps the lowest and the highest value of each group of steps."""
    steps, values = curve[0], np.where(np.isfinite(curve[1]), curve[1], np.nan)
    if len(steps) > _MOST_POINTS:
        starts = np.arange(0, len(steps), math.ceil(2 * len(steps) / _MOST_POINTS))
        ranges = np.fmin.reduceat(values, starts), np.fmax.reduceat(values, starts)
        steps, values = steps[starts].repeat(2), np.transpose(ranges).ravel()
    if len(steps):
        marker = "." if np.isfinite(values).sum() <= _MOST_MARKERS else ""
        axes.plot(steps, values, color=color, **{"lw": 1.6, "marker": marker, **style})


def _mark(
    axes: Any, runs: Sequence[LoggedRun], comparison: Comparison | None, is_first: bool
) -> None:
    def upright(step: int | None, color: str, style: str, label: str) -> None:
        if step:
            axes.axvline(step, color=color, linestyle=style, linewidth=1.2, label=label)

    if comparison:
        upright(comparison.parting and comparison.parting[0], _FAILURE, ":", " where they parted")
        return
    (run,) = runs
    if run.best_step:
        upright(run.best_step, _BEST, ":", f" best epoch: {run.epoch_at(run.best_step)}")
    for step, _ in run.events_of(REWIND):
        upright(step, _REWIND, "-", " rewind")
    upright(run.failure_step, _FAILURE, "--", " where it went wrong")
    if is_first and (skips := [step for step, _ in run.events_of(SKIPS)]):
        place = {"transform": axes.get_xaxis_transform(), "scaley": False}
        axes.plot(skips, [0.97] * len(skips), "v", color=_SKIP, ms=4, label=" skip", **place)


def _number_epochs(axes: Any, runs: Sequence[LoggedRun], most: int) -> None:
    """Adds an axis above, if the epochs of all runs end at the same steps."""
    steps, numbers = max((run.epochs for run in runs), key=lambda epochs: len(epochs[0]))
    if len(steps) and all(np.isin(run.epochs[0], steps).all() for run in runs):
        is_shown = np.isin(numbers, figures.round_numbers(numbers[0], numbers[-1], most))
        above = axes.secondary_xaxis("top")
        above.set_xticks(steps[is_shown], numbers[is_shown], fontsize=9)
        above.set_xlabel("epoch")


def _scale(axes: Any, each: list[np.ndarray], widest_linear: float) -> None:
    """Fits the axis to these curves, whatever else it shows."""
    each = [finite for values in each if len(finite := values[np.isfinite(values)])]
    values = np.concatenate([np.zeros(0), *each])
    if not values.any():
        return
    low = np.quantile(np.abs(values[values != 0]), 0.05)  # A schedule may start or end near 0.
    top = _WIDEST_RISE * max(np.median(np.abs(curve[:3])) for curve in each)
    if values.min() >= 0 and values.max() > widest_linear * low:
        highest = top if values.max() > 100 * top > 100 * low else 1.5 * values.max()
        figures.use_log_scale(axes, values[values > 0].min() / 1.5, highest)
    elif values.min() < 0 and values.max() > top / 100 > 0:
        axes.set_yscale("symlog", linthresh=top / _WIDEST_RISE)
    else:
        margin = 0.08 * (np.ptp(values) or abs(values[0]))
        axes.set_ylim(values.min() - margin, values.max() + margin)
