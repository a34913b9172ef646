"""Keeps gradient norms in memory."""

import array
import math
from typing import Any

import numpy as np

from keras_gradcb._stats.layers import colour_range
from keras_gradcb._utils import arguments, figures
from keras_gradcb._utils.names import Chosen, Selection
from keras_gradcb.callbacks.base import GradientCallback, GradientResult, always

_MOST_COLUMNS = 1000


class GradientHistory(GradientCallback):
    """Records the gradient norms of a fit as arrays.

    Args:
        update_freq: Steps divisible by this are kept.
        variables: Keras variables or regular expressions that narrow `norms`.

    Example:

    ```python
    history = gradcb.GradientHistory()
    model.fit(x, y, callbacks=[history])
    table = pandas.DataFrame(history.norms, index=history.steps)
    ```
    """

    def __init__(self, update_freq: int = 1, *, variables: Any = None) -> None:
        super().__init__()
        self.update_freq = arguments.integer("update_freq", update_freq, 1)
        self._selection = Selection(variables)
        self.__reset()

    @property
    def steps(self) -> np.ndarray:
        """The steps that were kept."""
        return np.array(self._steps)

    @property
    def global_norms(self) -> np.ndarray:
        """The global norm of each of `steps`."""
        return np.array(self._global_norms)

    @property
    def norms(self) -> dict[str, np.ndarray]:
        """Name to the variable's norm at each of `steps`: NaN where it had no gradient."""
        return {name: np.array(values) for name, values in self._norms.items()}

    @property
    def losses(self) -> np.ndarray:
        """The own loss of each of `steps`: NaN where the step shows none."""
        return np.array(self._losses)

    def plot(self) -> Any:
        """Returns a Matplotlib figure: the global norm above a variable-by-step heat map."""
        if not self._steps:
            raise ValueError("There is nothing to plot yet. Pass this callback to `fit` first.")
        height = figures.rows_height(len(self._norms))
        figure = figures.new_figure(9, height + 2.2)
        top, bottom = figure.subplots(2, sharex=True, height_ratios=[2, height])
        steps, global_norms = self.steps, self.global_norms
        top.plot(steps, global_norms, linewidth=1, marker="." if len(steps) < 50 else "")
        if (global_norms[np.isfinite(global_norms)] > 0).any():
            top.set_yscale("log")
        top.set_ylabel("global norm")

        # Each column shows the largest norm of its steps, so that no spike falls between pixels.
        starts = np.arange(0, len(steps), math.ceil(len(steps) / _MOST_COLUMNS))
        columns = np.array([np.fmax.reduceat(values, starts) for values in self._norms.values()])
        with np.errstate(divide="ignore"):
            image = np.ma.masked_invalid(np.log10(columns))
        half = self.update_freq / 2
        extent = (steps[0] - half, steps[-1] + half, len(columns) - 0.5, -0.5)
        drawn = bottom.imshow(image, aspect="auto", interpolation="nearest", extent=extent)
        drawn.set_clim(colour_range(list(self._norms), columns))
        bottom.set_facecolor("lightgrey")
        bottom.set_xlabel("step")
        figures.label_rows(bottom, list(self._norms))
        figure.colorbar(drawn, ax=bottom, label="log10 norm (grey: 0 or NaN)")
        return figure

    @always
    def on_train_begin(self, logs: dict | None = None) -> None:
        self.__reset()

    def __reset(self) -> None:
        self._steps = array.array("q")
        self._global_norms = array.array("d")
        self._losses = array.array("d")
        self._norms: dict[str, array.array] = {}
        self._chosen = Chosen(self._selection)

    def on_gradient_result(self, result: GradientResult) -> None:
        if not result.completes_step:
            return
        for name in self._chosen.among(result.variables):
            if name not in self._norms:
                self._norms[name] = array.array("d", [math.nan]) * len(self._steps)
        if result.step % self.update_freq == 0:
            self._steps.append(result.step)
            self._global_norms.append(result.global_norm)
            self._losses.append(math.nan if result.loss is None else result.loss)
            for name, values in self._norms.items():
                values.append(result.norms.get(name, math.nan))

    def get_backup_state(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("steps", "global_norms", "losses", "norms")}

    def set_backup_state(self, state: dict[str, Any]) -> None:
        self._steps = array.array("q", state["steps"])
        self._global_norms = array.array("d", state["global_norms"])
        self._losses = array.array("d", state["losses"])
        self._norms = {name: array.array("d", values) for name, values in state["norms"].items()}
