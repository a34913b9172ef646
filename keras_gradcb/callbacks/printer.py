"""Prints gradient norms as a table."""

import math
from typing import Any

import numpy as np

from keras_gradcb._backend import backend
from keras_gradcb._step.records import Measurement, Plan, Wants
from keras_gradcb._utils import arguments
from keras_gradcb._utils.figures import shortened
from keras_gradcb._utils.names import Chosen, Selection
from keras_gradcb.callbacks.base import GradientCallback

_MOST_ROWS = 40


class GradientPrinter(GradientCallback):
    """Prints a table of each variable's name, shape, gradient norm and flags.

    Of more than 40 variables it shows the flagged ones, the largest and the smallest, unless
    `variables` chose them.

    Args:
        update_freq: `"epoch"` prints each epoch's last step; a number, each step divisible by it.
        variables: Keras variables or regular expressions that choose the rows.
        values: Whether to print the arrays too, under NumPy's print options.

    Example:

    ```python
    model.fit(x, y, callbacks=[gradcb.GradientPrinter(variables="kernel")])
    ```
    """

    _latest: Measurement | None = None
    _transient = (*GradientCallback._transient, "_latest", "_chosen")

    def __init__(
        self, update_freq: int | str = "epoch", *, variables: Any = None, values: bool = False
    ) -> None:
        super().__init__()
        self.update_freq = arguments.integer_or("update_freq", update_freq, "epoch", 1)
        self.values = arguments.flag("values", values)
        self._selection = Selection(variables)
        self._shows_all = variables is not None

    def _plan(self) -> Plan:
        return super()._plan() | Plan(gradients=self.values)

    def _start(self) -> None:
        self._chosen = Chosen(self._selection)
        self._latest = None

    def _wants(self, step: int, first_in_epoch: bool) -> Wants:
        wants = super()._wants(step, first_in_epoch)
        # Any step may turn out to be an epoch's last.
        printable = isinstance(self.update_freq, str) or step % self.update_freq == 0
        return wants | Wants.GRADIENTS if self.values and printable else wants

    def _observe(self, measurement: Measurement) -> None:
        if not measurement.completes_step:
            return
        self._chosen.among(measurement.variables)  # A wrong choice fails at the first step.
        if isinstance(self.update_freq, str):
            self._latest = measurement
        elif measurement.step % self.update_freq == 0:
            self._print(measurement)

    def _end_epoch(self) -> None:
        if self._latest is not None:
            self._print(self._latest)
        self._latest = None

    def _print(self, m: Measurement) -> None:
        names = [n for n in self._chosen.among(m.variables) if n in m.norms or n in m.missing]
        shown = names if self._shows_all else _most_telling(names, m)
        rows = [("name", "shape", "norm", "flags")]
        for name in shown:
            norm = f"{m.norms[name]:.3e}" if name in m.norms else "-"
            shape = str(tuple(m.variables[name].shape))
            rows.append((shortened(name, 64), shape, norm, _flag(name, m)))
        widths = [max(len(row[column]) for row in rows) for column in range(3)]
        lines = [
            f"Gradients at step {m.step} (epoch {m.epoch + 1}): global norm {m.global_norm:.4g}, "
            f"summed norm {m.summed_norm:.4g}" + ("" if m.applied else ", not applied")
        ]
        lines += [
            f"  {name:<{widths[0]}}  {shape:<{widths[1]}}  {norm:>{widths[2]}}  {flag}".rstrip()
            for name, shape, norm, flag in rows
        ]
        if len(shown) < len(names):
            lines.append(
                f"  Of {len(names)} variables, these are the flagged, the largest and the "
                "smallest. Choose others with `variables=`."
            )
        for name in shown if self.values else ():
            if name in m.gradients:
                lines += [f"{name} =", np.array2string(backend().to_numpy(m.gradients[name]))]
        self._say("\n".join(lines))


def _flag(name: str, m: Measurement) -> str:
    norm = m.norms.get(name)
    if norm is None:
        return "missing"
    if not math.isfinite(norm):
        return "NaN" if math.isnan(norm) else "Inf"
    return "" if norm else "zero"


def _most_telling(names: list[str], m: Measurement) -> list[str]:
    if len(names) <= _MOST_ROWS:
        return names
    flagged = sorted((n for n in names if _flag(n, m)), key=lambda n: n not in m.nonfinite)
    ranked = sorted((n for n in names if not _flag(n, m)), key=m.norms.__getitem__)
    kept = {*flagged[: _MOST_ROWS // 2], *ranked[: _MOST_ROWS // 4], *ranked[-_MOST_ROWS // 4 :]}
    return [name for name in names if name in kept]
