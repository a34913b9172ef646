"""What all plots share. Figures are made without pyplot, so none is shown or kept alive."""

import functools
import importlib
import io
import math
from collections.abc import Sequence
from types import ModuleType
from typing import Any

_MOST_ROW_LABELS = 40


def require(module_name: str) -> ModuleType:
    """Imports a module of the `plot` extra, or says how to install it."""
    try:
        return importlib.import_module(module_name)
    except ImportError as error:
        package = module_name.partition(".")[0]
        raise ImportError(
            f"Drawing needs {package}, which is part of keras_gradcb's `plot` extra. "
            f'Run `pip install {package}`, or `pip install ".[plot]"` in a clone of keras-gradcb.'
        ) from error


def new_figure(width: float, height: float) -> Any:
    """A Matplotlib figure of this size in inches."""
    figure = require("matplotlib.figure").Figure(figsize=(width, height), layout="constrained")
    # Notebooks only learn to draw figures once pyplot has been used.
    figure._repr_png_ = functools.partial(as_png, figure)
    return figure


def as_png(figure: Any, dpi: int | None = None) -> bytes:
    figure.savefig(buffer := io.BytesIO(), format="png", dpi=dpi)
    return buffer.getvalue()


def plain(text: str) -> str:
    """Keeps Matplotlib from reading a name as math."""
    return text.replace("$", r"\$")


def shortened(name: str, width: int) -> str:
    """Cuts the start of a long name, as its end tells variables apart."""
    return name if len(name) <= width else "…" + name[1 - width :]


def label_rows(axes: Any, names: Sequence[str]) -> None:
    """Names the rows of a plot: all of them, or as many as fit."""
    rows = range(0, len(names), math.ceil(len(names) / _MOST_ROW_LABELS))
    axes.set_yticks(rows, [plain(shortened(names[row], 44)) for row in rows], fontsize=7)
    axes.set_ylabel("variable" if len(rows) == len(names) else f"variable (of {len(names)})")


def rows_height(count: int) -> float:
    """The height in inches at which the labels of `label_rows` do not overlap."""
    return max(2.0, 0.14 * min(count, _MOST_ROW_LABELS) + 0.8)
