"""Stops training once the gradient has become small."""

import dataclasses
import math
from collections.abc import Callable, Collection, Iterator
from typing import Any

import numpy as np

from keras_gradcb._log.tags import EVENTS
from keras_gradcb._stats.totals import MeanGradient
from keras_gradcb._stats.trend import Trend
from keras_gradcb._utils import arguments
from keras_gradcb.callbacks.base import GradientCallback, GradientRequest, GradientResult, always

_TAG = "gradients/stopping_norm"
# Each choice of `norm`, with its name in messages and its function of the variables' norms.
_NORMS: dict[str, tuple[str, Callable[[Collection[float]], float]]] = {
    "sum": ("summed norm", sum),
    "global": ("global norm", lambda norms: math.hypot(*norms)),
    "max": ("max norm", lambda norms: float(np.max(list(norms)))),
    "l2_loss": ("l2_loss norm", lambda norms: sum(norm * norm for norm in norms) / 2),
}


class GradientNormStopping(GradientCallback):
    """Stops training when the gradient's norm has fallen below a threshold.

    A gradient's size depends on the model, the loss and the batch size. So give the threshold as
    `relative`, or run once and read the first, lowest and recent norm in the closing message.
    `GradientTensorBoard` logs each checked norm as `gradients/stopping_norm`. With validation
    data, `keras.callbacks.EarlyStopping` is usually the better choice.

    Args:
        threshold: The norm must be below this number, which is above 0.
        norm: How the variables' L2 norms are combined.

            - `"sum"`: their sum, which is never below the next two.
            - `"global"`: the root of the sum of their squares, as in `global_clipnorm`.
            - `"max"`: the largest.
            - `"l2_loss"`: half the sum of their squares, as in `tf.nn.l2_loss`.
        patience: The number of checks in a row that must be below the threshold. With 1, a single
            mini-batch whose norm is far below those before it does not count.
        check: `"batch"` checks every applied step except a short last batch, which suits full
            batches. `"epoch"` checks the epoch's mean gradient, weighted by the batches' sizes,
            in which the noise of mini-batches cancels. That takes one more copy of the weights.
        start_from_epoch: The first epoch in which to check, counted from 0.
        relative: Whether `threshold` is a fraction of the first norm that was checked.
        verbose: 1 ends the fit with a message on how the norm developed. 0 is silent.

    Attributes:
        stopped_step: The step at which the last fit was stopped, else `None`.

    Example:

    ```python
    stopping = gradcb.GradientNormStopping(0.05, check="epoch")
    model.fit(x, y, epochs=20, callbacks=[stopping])
    ```
    """

    def __init__(
        self,
        threshold: float,
        *,
        norm: str = "sum",
        patience: int = 1,
        check: str = "batch",
        start_from_epoch: int = 0,
        relative: bool = False,
        verbose: int = 1,
    ) -> None:
        super().__init__()
        self.threshold = arguments.number("threshold", threshold)
        self.norm = arguments.choice("norm", norm, tuple(_NORMS))
        self.patience = arguments.integer("patience", patience, 1)
        self.check = arguments.choice("check", check, ("batch", "epoch"))
        self.start_from_epoch = arguments.integer("start_from_epoch", start_from_epoch, 0)
        self.relative = arguments.flag("relative", relative)
        self.verbose = arguments.choice("verbose", verbose, (0, 1))
        self.__reset()

    def __reset(self) -> None:
        self.stopped_step: int | None = None
        self._norms, self._losses, self._mean = Trend(), Trend(), MeanGradient()
        self._streak = self.__last_rows = self.__most_rows = self.__pending_rows = 0
        self.__last_epoch, self._mini_batches = -1, False

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_mean": MeanGradient()}

    @always
    def on_train_begin(self, logs: dict | None = None) -> None:
        self.__reset()

    def gradient_request(self, step: int) -> GradientRequest | None:
        return GradientRequest(gradients=self._is_active()) if self.check == "epoch" else None

    def on_gradient_result(self, result: GradientResult) -> None:
        # A short last batch has a noisier gradient. The end of the data is not always known, but
        # it shows as a drop from the full batch size.
        is_short = not self.__pending_rows and result.rows < self.__last_rows == self.__most_rows
        self.__last_rows, self.__most_rows = result.rows, max(result.rows, self.__most_rows)
        self.__pending_rows += result.rows * result.applied
        if not result.completes_step:
            return
        rows, self.__pending_rows = self.__pending_rows, 0
        self._mini_batches |= result.applied and result.epoch == self.__last_epoch
        self.__last_epoch = result.epoch
        if result.applied and result.loss is not None:
            self._losses.add(result.loss)
        if result.applied and self._is_active():
            if self.check == "epoch":
                self._mean.add(result.gradients, rows)
            elif not is_short:
                self._check_norms(result.norms.values())

    @always
    def on_epoch_end(self, epoch: int, logs: dict | None = None) -> None:
        norms, self._mean = self._mean.norms(), MeanGradient()
        if norms:
            self._check_norms(norms)

    @always
    def on_train_end(self, logs: dict | None = None) -> None:
        if self.verbose:
            self.gradient_run.print("\n".join([self._outcome(), *self._remarks()]))

    def get_backup_state(self) -> dict[str, Any]:
        # An epoch that was under way is started again, so its mean gradient is left out.
        return {
            "norms": dataclasses.asdict(self._norms),
            "losses": dataclasses.asdict(self._losses),
            "streak": self._streak,
            "rows": [self.__last_rows, self.__most_rows, self.__pending_rows],
            "mini_batches": self._mini_batches,
        }

    def set_backup_state(self, state: dict[str, Any]) -> None:
        self._norms, self._losses = Trend(**state["norms"]), Trend(**state["losses"])
        self._streak, self._mini_batches = state["streak"], state["mini_batches"]
        self.__last_rows, self.__most_rows, self.__pending_rows = state["rows"]

    def _is_active(self) -> bool:
        return self.stopped_step is None and self.gradient_run.epoch >= self.start_from_epoch

    def _limit(self) -> float:
        return self.threshold * self._norms.first if self.relative else self.threshold

    def _check_norms(self, norms: Collection[float]) -> None:
        value = _NORMS[self.norm][1](norms)
        self._norms.add(value)
        self.gradient_run.log(_TAG, value)
        is_below = (value < self._limit() or value == 0) and not self._is_lucky()
        self._streak = self._streak + 1 if is_below else 0
        if self._streak >= self.patience:
            self.stopped_step = self.gradient_run.step
            self.gradient_run.stop()
            self.gradient_run.log(EVENTS, self._outcome())

    def _is_lucky(self) -> bool:
        """Whether one mini-batch would end a run whose norm is still well above the threshold."""
        is_one_batch = self._mini_batches and self.check == "batch" and self.patience == 1
        return is_one_batch and self._norms.level_before_dip() > self._limit()

    def _outcome(self) -> str:
        """Whether and why training was stopped, for the log and the closing message."""
        name, norms = _NORMS[self.norm][0], self._norms
        if self.check == "epoch":
            name += " of the epoch's mean gradient"
        if not norms.count:
            return (
                f"GradientNormStopping did not stop: no finite {name} was checked "
                f"(start_from_epoch={self.start_from_epoch})."
            )
        goal = f"below {self._limit():.3g}"
        if self.relative:
            goal += f" ({self.threshold:g} of the first)"
        if self.patience > 1:
            goal += f" for {self.patience} checks in a row"
        if self.stopped_step is None:
            has_dipped = self.patience == 1 and norms.lowest < self._limit()
            was = f"{goal} only on lucky mini-batches" if has_dipped else f"never {goal}"
            outcome = f"did not stop: the {name} was {was}"
        else:
            outcome = f"stopped at step {self.stopped_step}: the {name} was {goal}"
        first, lowest, recent = norms.first, norms.lowest, norms.recent[-1]
        values = f"First {first:.3g}, lowest {lowest:.3g}, recent {recent:.3g}"
        return f"GradientNormStopping {outcome}. {values}."

    def _remarks(self) -> Iterator[str]:
        """Advice for the closing message."""
        has_stopped, floor = self.stopped_step is not None, self._norms.plateau()
        if not has_stopped and floor is not None and floor > self._limit():
            is_noisy = self._mini_batches and self.check == "batch"
            advice = 'use check="epoch"' if is_noisy else "lower the learning rate"
            yield (
                f"It has settled on a noise floor of about {floor:.3g}, above the threshold. "
                f"Raise the threshold, or {advice}."
            )
        if has_stopped and self._losses.count and not self._losses.has_fallen():
            yield (
                "The loss never improved. Unless the model was trained before, its gradient has "
                "vanished, not converged: `diagnose` can tell why."
            )
        elif not has_stopped and self._losses.is_long and not self._losses.has_fallen():
            yield "The loss never improved either: `diagnose` can tell why."
