"""Gradient curves and histograms for TensorBoard."""

import os
from typing import Any

import numpy as np

from keras_gradcb._backend import backend
from keras_gradcb._fit.run import LOGS
from keras_gradcb._log.writer import EventLog
from keras_gradcb._stats.histograms import Values
from keras_gradcb._step.records import Measurement, Plan, Wants
from keras_gradcb._utils import arguments
from keras_gradcb._utils.names import Chosen, Selection
from keras_gradcb.callbacks.base import GradientCallback

# "auto" counts steps, not seconds, so that several processes agree on it.
_AUTO_LONGEST_GAP = 1000
_AUTO_DENSE_HISTOGRAMS = 200
_AUTO_SPARSE_GAP = 0.05  # As a share of the steps so far.


class GradientTensorBoard(GradientCallback):
    """Logs gradient norms and histograms to the TensorBoard run `<log_dir>/gradients`.

    Args:
        log_dir: A folder or remote URL, which `keras.callbacks.TensorBoard` may share.
        update_freq: Each variable's norm is logged on steps divisible by this, and on histogram
            steps. The global and summed norms are logged on every step.
        histogram_freq: Histograms are logged on the first step of every so many epochs; 0 means
            never. `"auto"` is every epoch, and every 1000 steps inside a long one; after 200
            histograms, short epochs are thinned out.
        histogram_steps: Instead of `histogram_freq`: log histograms on steps divisible by this.
        write_weights: Whether to log histograms of the weights too.
        variables: Keras variables or regular expressions that narrow the per-variable tags.

    Example:

    ```python
    model.fit(x, y, callbacks=[gradcb.GradientTensorBoard("logs")])
    ```
    """

    _turn = LOGS
    _log: EventLog | None = None
    _transient = (*GradientCallback._transient, "_log", "_chosen")

    def __init__(
        self,
        log_dir: str | os.PathLike = "logs",
        *,
        update_freq: int = 100,
        histogram_freq: int | str = "auto",
        histogram_steps: int | None = None,
        write_weights: bool = True,
        variables: Any = None,
    ) -> None:
        super().__init__()
        if not isinstance(log_dir, str | os.PathLike):
            raise TypeError(arguments.rejection("log_dir", "a string or a path", log_dir))
        if not os.fspath(log_dir):
            raise ValueError(arguments.rejection("log_dir", "a path that is not empty", log_dir))
        self.log_dir = os.fsdecode(log_dir)
        self.update_freq = arguments.integer("update_freq", update_freq, 1)
        self.histogram_freq = arguments.integer_or("histogram_freq", histogram_freq, "auto", 0)
        self.histogram_steps = histogram_steps
        if histogram_steps is not None:
            self.histogram_steps = arguments.integer("histogram_steps", histogram_steps, 1)
            if histogram_freq != "auto":
                raise ValueError(
                    "Give `histogram_freq` or `histogram_steps`, not both. Received: "
                    f"histogram_freq={histogram_freq!r}, histogram_steps={histogram_steps!r}"
                )
        self.write_weights = arguments.flag("write_weights", write_weights)
        self._selection = Selection(variables)

    def _plan(self) -> Plan:
        return super()._plan() | Plan(gradients=self.histogram_freq != 0)

    def _start(self) -> None:
        self._close()
        self._chosen = Chosen(self._selection)
        self._steps = self._histograms = 0
        self._last_histogram: int | None = None
        if backend().is_first_process():
            self._log = EventLog(os.fspath(self.log_dir).rstrip("/") + "/gradients")

    def _close(self) -> None:
        log, self._log = self._log, None
        if log is not None:
            log.close()

    def _is_histogram_step(self, step: int, first_in_epoch: bool) -> bool:
        if self.histogram_steps:
            return step % self.histogram_steps == 0
        if isinstance(self.histogram_freq, int):
            every = self.histogram_freq
            return first_in_epoch and every > 0 and self._run.epoch % every == 0
        if self._last_histogram is None:
            return first_in_epoch
        gap = step - self._last_histogram
        dense = self._histograms < _AUTO_DENSE_HISTOGRAMS
        due = first_in_epoch and (dense or gap >= self._steps * _AUTO_SPARSE_GAP)
        return due or gap >= _AUTO_LONGEST_GAP

    def _wants(self, step: int, first_in_epoch: bool) -> Wants:
        wants = super()._wants(step, first_in_epoch)
        if self._is_histogram_step(step, first_in_epoch):
            wants |= Wants.GRADIENTS | Wants.WEIGHTS
        return wants

    def _observe(self, measurement: Measurement) -> None:
        m = measurement
        scalars = dict(m.scalars)
        # An overflow that the loss scaler answered is no finding.
        if nonfinite := m.fault.nonfinite if m.fault else m.applied and m.nonfinite:
            scalars["gradients/nonfinite"] = len(nonfinite)
        histograms: dict[str, np.ndarray] = {}
        if m.completes_step:
            chosen = self._chosen.among(m.variables)
            scalars["gradients/global_norm"] = m.global_norm
            scalars["gradients/summed_norm"] = m.summed_norm
            if m.loss_scale is not None:
                scalars["gradients/loss_scale"] = m.loss_scale
            with_histograms = bool(m.gradients) and self._is_histogram_step(
                m.step, m.first_in_epoch
            )
            self._steps += 1
            if with_histograms or m.step % self.update_freq == 0:
                names = [name for name in chosen if name in m.norms]
                scalars.update({f"gradient_norm/{name}": m.norms[name] for name in names})
            if with_histograms:
                self._histograms += 1
                self._last_histogram = m.step
                for name in names:
                    _describe_gradient(name, m.gradients[name], scalars, histograms)
        self._write(m.step, scalars, histograms)

    def _observe_update(self, measurement: Measurement, before: dict[str, Any]) -> None:
        if measurement.step != self._last_histogram:
            return
        scalars, histograms = {}, {}
        for name in self._chosen.among(measurement.variables):
            weight = Values(backend().as_gradient(measurement.variables[name]))
            if self.write_weights and (histogram := weight.histogram()):
                histograms[f"weight_histogram/{name}"] = histogram.buckets()
            if before[name] is not None:
                ratio = weight.relative_change(Values(backend().as_gradient(before[name])))
                if ratio is not None:
                    scalars[f"update_ratio/{name}"] = ratio
        self._write(measurement.step, scalars, histograms)

    def _observe_scalar(self, tag: str, value: float, step: int) -> None:
        self._write(step, {tag: value}, {})

    def _write(
        self, step: int, scalars: dict[str, float], histograms: dict[str, np.ndarray]
    ) -> None:
        if self._log is not None and (scalars or histograms):
            self._log.add(step, scalars, histograms)


def _describe_gradient(
    name: str, gradient: Any, scalars: dict[str, float], histograms: dict[str, np.ndarray]
) -> None:
    values = Values(gradient)
    magnitudes, zeros = values.log10_histogram()
    scalars[f"gradient_zeros/{name}"] = zeros / max(values.size, 1)
    for tag, histogram in (
        ("gradient_histogram", values.histogram()),
        ("gradient_log10", magnitudes),
    ):
        if histogram is not None:
            histograms[f"{tag}/{name}"] = histogram.buckets()
