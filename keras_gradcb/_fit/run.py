"""What a callback can do in the run of training that it is part of."""

from collections.abc import Callable
from typing import Any, Protocol, runtime_checkable

import keras

from keras_gradcb._backend import backend
from keras_gradcb._fit.console import Console
from keras_gradcb._utils.arguments import rejection


@runtime_checkable
class Log(Protocol):
    def write(self, step: int, values: dict[str, Any]) -> None: ...

    def flush(self) -> None: ...


class GradientRun:
    """A `fit` or an open `GradientMonitor`, through which a callback logs, prints and stops.

    A callback has it as `self.gradient_run` from `on_train_begin` on. Do not make one yourself.

    Attributes:
        step: The step that is being reported, or else the last one. It is 0 until the first
            `gradient_request`.
        epoch: The epoch, counted from 0.
        is_first_process: Whether this process is the one that prints and logs.
        callbacks: The run's gradient callbacks. All are there from the first epoch on.
        is_stopped: Whether one of them has called `stop`.

    Example:

    ```python
    class StopOnSmallLoss(gradcb.GradientCallback):
        def on_gradients(self, report):
            self.gradient_run.log("loss/batch", report.loss)
            if report.loss < 0.01:
                self.gradient_run.print(f"Stopping at step {report.step}.")
                self.gradient_run.stop()

    model.fit(x, y, verbose=0, callbacks=[StopOnSmallLoss(), gradcb.GradientTensorBoard("logs")])
    ```
    """

    def __init__(
        self, model: keras.Layer, console: Console, logs: "Logs", reread: Callable[[], None]
    ) -> None:
        self.step = self.epoch = 0
        self.callbacks: tuple[Any, ...] = ()
        self.is_stopped, self._reread = False, reread
        self.is_first_process = backend().processes()[0] == 0
        self._model, self._console, self._logs = model, console, logs

    def log(self, tag: str, value: float | str) -> None:
        """Adds a number or a text at the current step, in the log of each `GradientTensorBoard`.

        Without such a callback it goes nowhere. What is logged before the first step is written at
        that step.

        Args:
            tag: The name of the curve or text. Log a tag at most once a step, except for
                `"_overview/events"`, whose texts are joined and appear in the run's summary.
            value: One number, or a string.

        Raises:
            TypeError: If `tag` is not a string or is empty, or `value` is not one number or string.
        """
        if not isinstance(tag, str) or not tag:
            raise TypeError(rejection("tag", "a string that is not empty", tag))
        try:
            value = value if isinstance(value, str) else float(value)
        except (TypeError, ValueError, RuntimeError):
            raise TypeError(rejection("value", "one number or a string", value)) from None
        self._logs.write(self.step, {tag: value})

    def add_log(self, log: Log) -> None:
        """Sends what the callbacks `log` to a log of your own too.

        Args:
            log: An object with `write(step, {tag: value})` and `flush()`. `flush` is called when
                the run ends, perhaps more than once. That includes an end by an exception in the
                step or in a gradient callback's training hooks.

        Raises:
            TypeError: If `log` lacks one of these methods.
        """
        if not isinstance(log, Log):
            raise TypeError(rejection("log", "an object with `write` and `flush`", log))
        self._logs.all.append(log)

    def print(self, text: str) -> None:
        """Prints on a line of its own, clear of the progress bar, in the first process only.

        Args:
            text: What to print.
        """
        if self.is_first_process:
            self._console.print(str(text))

    def stop(self) -> None:
        """Ends training after this step, or after its group under `steps_per_execution`."""
        self._model.stop_training = self.is_stopped = True

    def reread_metrics(self) -> None:
        """Recomputes the logs of `fit`. Call it after restoring the model's metrics yourself."""
        self._reread()


class Logs:
    """The run's logs. Values wait for the first step: a log may be added later, and TensorBoard
    would take an earlier step for a restart, and hide the curves of earlier fits."""

    def __init__(self) -> None:
        self.all: list[Log] = []
        self._early: list[dict[str, Any]] | None = []

    def write(self, step: int, values: dict[str, Any]) -> None:
        if self._early is not None:
            self._early.append(values)
            return
        for log in self.all:
            log.write(step, dict(values))

    def begin(self, step: int) -> None:
        early, self._early = self._early, None
        for values in early or ():
            self.write(step, values)
