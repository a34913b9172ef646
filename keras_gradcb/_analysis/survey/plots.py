"""A survey's two figures."""

import math
import os
from typing import Any

import numpy as np

from keras_gradcb._utils import figures

# The grid of `plot_sums`, in inches. Matplotlib's own layout takes minutes for hundreds of panels.
# A cell holds one panel with its labels.
_CELL_WIDTH, _CELL_HEIGHT = 2.2, 1.75
_PANEL_WIDTH, _PANEL_HEIGHT = 1.8, 1.0
_PANEL_LEFT, _PANEL_BOTTOM = 0.3, 0.25
_HEADER_HEIGHT = 0.6
_TITLE_CHARACTERS = 30
# A heat map gets no more rows and columns than its panel has pixels.
_MOST_ROWS, _MOST_COLUMNS = 96, 176
_MANY_POINTS = 100  # From here on, full-size markers would run together.
_LOG_SCALE_RATIO = 20  # Norms that span more than this would be squashed on a linear axis.
_BINS = 30


def plot_norms(
    global_norms: np.ndarray, norms: dict[str, np.ndarray], finite: np.ndarray, limit: float | None
) -> Any:
    """Draws the batches whose indices are in `finite`, marks the others, and shows the `limit`."""
    nonfinite, shown = np.delete(np.arange(len(global_norms)), finite), global_norms[finite]
    height = figures.rows_height(len(norms))
    figure = figures.new_figure(9, height + 3)
    top, bottom = figure.subfigures(2, height_ratios=[3, height])
    curve, spread = top.subplots(1, 2, sharey=True, width_ratios=[4, 1])

    curve.plot(finite, shown, linewidth=1, marker="." if len(finite) < _MANY_POINTS else "")
    curve.set(xlabel="batch", ylabel="global norm")
    curve.locator_params(axis="x", integer=True)
    bins: Any = _BINS
    if 0 < _LOG_SCALE_RATIO * shown.min() < shown.max():
        curve.set_yscale("log")
        bins = np.geomspace(shown.min(), shown.max(), _BINS + 1)
    spread.hist(shown, bins, orientation="horizontal")
    spread.set_xlabel("batches")
    spread.locator_params(axis="x", integer=True, nbins=4)
    if len(nonfinite):
        at_top = {"transform": curve.get_xaxis_transform(), "clip_on": False, "color": "tab:red"}
        curve.plot(nonfinite, np.ones(len(nonfinite)), "x", label="NaN or Inf", **at_top)
    if limit is not None:
        style = {"color": "tab:orange", "linestyle": "--"}
        curve.axhline(limit, label=f"suggested global_clipnorm = {limit:.3g}", **style)
        spread.axhline(limit, **style)
        curve.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=2, frameon=False)
    _draw_variables(bottom.subplots(), list(norms), np.array(list(norms.values()))[:, finite])
    return figure


def _draw_variables(axes: Any, names: list[str], table: np.ndarray) -> None:
    """Draws the mean and range of each row of `table`, which has a column for each batch."""
    means, rows = table.mean(axis=1), np.arange(len(names))
    axes.hlines(rows, table.min(axis=1), table.max(axis=1), linewidth=1, alpha=0.6)
    size = 5 if len(rows) < _MANY_POINTS else 2
    axes.plot(np.where(means > 0, means, np.nan), rows, ".", markersize=size)
    if means.any():
        axes.set_xscale("log")
    if not means.all():
        at_left = {"transform": axes.get_yaxis_transform(), "clip_on": False}
        axes.plot(means[means == 0], rows[means == 0], "x", color="grey", **at_left)
    zeros = "" if means.all() else "; ×: always 0"
    axes.set_xlabel(f"norm (dot: mean; line: smallest to largest batch{zeros})")
    axes.set_ylim(len(rows) - 0.5, -0.5)
    axes.grid(alpha=0.3)
    figures.label_rows(axes, names)


def plot_sums(sums: dict[str, np.ndarray]) -> Any:
    """Draws a grid of heat maps under one colour bar. The names' common prefix is in the title."""
    columns = min(len(sums), max(4, round(math.sqrt(len(sums) / 2))))
    width = max(columns * _CELL_WIDTH, 4.4)
    height = math.ceil(len(sums) / columns) * _CELL_HEIGHT + _HEADER_HEIGHT
    figure = figures.new_figure(width, height)
    figure.set_layout_engine("none")

    def add_axes(left: float, bottom: float, across: float, up: float) -> Any:
        return figure.add_axes([left / width, bottom / height, across / width, up / height])

    margin = (width - columns * _CELL_WIDTH) / 2
    shared = os.path.commonprefix(list(sums)).rpartition("/")[0] if len(sums) > 1 else ""
    for index, (name, values) in enumerate(sums.items()):
        row, column = divmod(index, columns)
        left = margin + column * _CELL_WIDTH + _PANEL_LEFT
        bottom = height - _HEADER_HEIGHT - (row + 1) * _CELL_HEIGHT + _PANEL_BOTTOM
        axes = add_axes(left, bottom, _PANEL_WIDTH, _PANEL_HEIGHT)
        image = _draw_sum(axes, name.removeprefix(f"{shared}/"), values)

    bar_axes = add_axes(width / 2 - 1.8, height - 0.45, 3.6, 0.1)
    bar = figure.colorbar(image, cax=bar_axes, orientation="horizontal")
    bar.set_ticks([-1, 0, 1], labels=["−peak", "0", "+peak"], fontsize=8)
    where = f" in {figures.plain(figures.shortened(shared, 24))}" if shared else ""
    bar.ax.set_title(f"Gradient summed over batches{where}", fontsize=10)
    return figure


def _draw_sum(axes: Any, name: str, values: np.ndarray) -> Any:
    """Draws a tensor of any rank with its last axis across, and all the others down."""
    *leading, last = values.shape or (1,)
    matrix = values.reshape(math.prod(leading), last) if values.size else np.zeros((1, 1))
    peak = float(np.abs(matrix).max())
    shown = _shrink(_shrink(matrix, _MOST_ROWS).T, _MOST_COLUMNS).T / (peak or 1.0)
    image = axes.imshow(shown, "RdBu_r", vmin=-1, vmax=1, aspect="auto", interpolation="nearest")
    axes.set(xticks=[], yticks=[])
    axes.set_title(figures.plain(_wrapped(name)), fontsize=7, pad=3, y=1)
    across = f"axis {len(leading)} ({last})" if values.ndim else "scalar"
    axes.set_xlabel(f"{across}, peak {peak:.2g}", fontsize=7, labelpad=2)
    if leading:
        sizes = figures.shortened("×".join(map(str, leading)), 18)
        down = f"axis 0 ({sizes})" if len(leading) == 1 else f"axes 0–{len(leading) - 1}\n({sizes})"
        axes.set_ylabel(down, fontsize=7, labelpad=2)
    return image


def _shrink(matrix: np.ndarray, most_rows: int) -> np.ndarray:
    """Merges rows into their extreme, so that a rare embedding row does not fall between pixels."""
    starts = np.arange(0, len(matrix), math.ceil(len(matrix) / most_rows))
    high, low = np.maximum.reduceat(matrix, starts), np.minimum.reduceat(matrix, starts)
    return np.where(high >= -low, high, low)


def _wrapped(name: str) -> str:
    """At most two lines, broken after a slash where that fits."""
    name = figures.shortened(name, 2 * _TITLE_CHARACTERS)
    if len(name) <= _TITLE_CHARACTERS:
        return name
    slash = name.rfind("/", len(name) - _TITLE_CHARACTERS - 1, _TITLE_CHARACTERS)
    cut = slash + 1 if slash >= 0 else _TITLE_CHARACTERS
    return f"{name[:cut]}\n{name[cut:]}"
