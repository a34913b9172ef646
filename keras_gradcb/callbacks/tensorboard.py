"""Gradient curves and histograms for TensorBoard."""

import os
from collections.abc import Iterator, Mapping
from typing import Any

from keras_gradcb._log.format import Value
from keras_gradcb._log.writer import EventLog
from keras_gradcb._stats.histograms import Values
from keras_gradcb._step import Tensor
from keras_gradcb._utils import arguments
from keras_gradcb._utils.names import Chosen, Selection
from keras_gradcb.callbacks.base import GradientCallback, GradientRequest, GradientResult, always

# "auto" counts steps, not seconds, so that several processes agree on it.
_AUTO_LONGEST_GAP = 1000
_AUTO_DENSE_HISTOGRAMS = 200
_AUTO_SPARSE_GAP = 0.05  # As a share of the steps so far.
_NOT_NOW = GradientRequest(gradients=False)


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

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_log": None}

    @always
    def on_train_begin(self, logs: dict | None = None) -> None:
        self._chosen = Chosen(self._selection)
        self._steps = self._histograms = 0
        self._last_histogram: int | None = None
        self.__last_epoch: int | None = None
        self._log: EventLog | None = None
        if self.gradient_run.is_first_process:
            self._log = EventLog(os.fspath(self.log_dir).rstrip("/") + "/gradients")
            self.gradient_run.add_log(self._log)

    def gradient_request(self, step: int) -> GradientRequest | None:
        if self._is_histogram_step(step):
            return GradientRequest(gradients=True, on_weights=self.__log_weights)
        return _NOT_NOW if self.histogram_freq else None

    def on_gradient_result(self, result: GradientResult) -> None:
        values: dict[str, Value] = {}
        # An overflow that the loss scaler answered is routine, and is not counted.
        unanswered = result.nonfinite if result.applied else ()
        if nonfinite := result.withheld.nonfinite if result.withheld else unanswered:
            values["gradients/nonfinite"] = len(nonfinite)
        if result.completes_step:
            values["gradients/global_norm"] = result.global_norm
            values["gradients/summed_norm"] = result.summed_norm
            if result.loss_scale is not None:
                values["gradients/loss_scale"] = result.loss_scale
            chosen = self._chosen.among(result.variables)
            with_histograms = bool(result.gradients) and self._is_histogram_step(result.step)
            self._steps, self.__last_epoch = self._steps + 1, result.epoch
            if with_histograms or result.step % self.update_freq == 0:
                names = [name for name in chosen if name in result.norms]
                values.update({f"gradient_norm/{name}": result.norms[name] for name in names})
            if with_histograms:
                self._histograms, self._last_histogram = self._histograms + 1, result.step
                for name in names:
                    values.update(_describe_gradient(name, Values(result.gradients[name])))
        if self._log and values:
            self._log.write(result.step, values)

    def _is_histogram_step(self, step: int) -> bool:
        if self.histogram_steps:
            return step % self.histogram_steps == 0
        epoch = self.gradient_run.epoch
        first_in_epoch = epoch != self.__last_epoch
        if isinstance(self.histogram_freq, int):
            return first_in_epoch and self.histogram_freq > 0 and epoch % self.histogram_freq == 0
        if self._last_histogram is None:
            return first_in_epoch
        gap = step - self._last_histogram
        dense = self._histograms < _AUTO_DENSE_HISTOGRAMS
        due = first_in_epoch and (dense or gap >= self._steps * _AUTO_SPARSE_GAP)
        return due or gap >= _AUTO_LONGEST_GAP

    def __log_weights(self, before: dict[str, Tensor], after: Mapping[str, Tensor]) -> None:
        if self.gradient_run.step != self._last_histogram:
            return
        values: dict[str, Value] = {}
        for name in self._chosen.among(after):
            weight = Values(after[name])
            if self.write_weights and (histogram := weight.histogram()):
                values[f"weight_histogram/{name}"] = histogram.buckets()
            ratio = weight.relative_change(Values(before[name])) if name in before else None
            if ratio is not None:
                values[f"update_ratio/{name}"] = ratio
        if self._log and values:
            self._log.write(self.gradient_run.step, values)


def _describe_gradient(name: str, gradient: Values) -> Iterator[tuple[str, Value]]:
    magnitudes, zeros = gradient.log10_histogram()
    yield f"gradient_zeros/{name}", zeros / max(gradient.size, 1)
    if histogram := gradient.histogram():
        yield f"gradient_histogram/{name}", histogram.buckets()
    if magnitudes:
        yield f"gradient_log10/{name}", magnitudes.buckets()
