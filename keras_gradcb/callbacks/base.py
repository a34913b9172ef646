"""The base class of all gradient callbacks."""

from typing import Any

import keras

from keras_gradcb._fit import neighbours  # noqa: F401 (for the built-ins)
from keras_gradcb._fit.connect import always, connect  # noqa: F401 (the built-ins use `always`)
from keras_gradcb._fit.request import GradientRequest
from keras_gradcb._fit.run import GradientRun
from keras_gradcb._keras import internals
from keras_gradcb._step import GradientResult
from keras_gradcb._step.records import GradientReport
from keras_gradcb._utils import arguments


class GradientCallback(keras.callbacks.Callback):
    """Base class for callbacks that see the gradients of `fit`, and act on them.

    Override `on_gradients` to watch, `gradient_request` to act inside the step, and
    `on_gradient_result` to see tensors and skipped batches. It is an ordinary Keras callback
    otherwise. Keras' hooks need no `super()` call, also in a subclass of a built-in callback, but
    must be overridden in the class and not on an instance. A subclass may be a dataclass, or have
    a second base such as `keras.callbacks.ModelCheckpoint`. Only `on_epoch_end` and `on_train_end`
    of `GradientDiagnosis` and `GradientBackupAndRestore` do need `super()`.

    Any gradient callback adds `logs["gradient_norm"]` for the callbacks after it: the latest
    global norm in a batch's logs, and the mean over the applied steps in an epoch's.

    Args:
        gradient_freq: On steps that are divisible by this, `report.gradients` holds the gradients
            as NumPy arrays. 0 means never.
        **kwargs: The arguments of a second base class.

    Attributes:
        gradient_run: The `GradientRun`, from `on_train_begin` on. Use it to log, print and stop.

    Example:

    ```python
    class SkipSpikes(gradcb.GradientCallback):
        def gradient_request(self, step):
            return gradcb.GradientRequest(max_norm=100)

        def on_gradients(self, report):
            if not report.applied:
                self.gradient_run.print(f"Skipped step {report.step}")

    model.fit(x, y, callbacks=[SkipSpikes()])
    ```
    """

    gradient_run: GradientRun
    # Defaults for a subclass that never calls `super().__init__()`, and for copies.
    gradient_freq = 0
    params: Any = None
    _model = None
    _gradcb_hook: Any = None  # The fit's `Hook`, or what a `GradientMonitor` sets in its place.

    def __init__(self, gradient_freq: int = 0, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.gradient_freq = arguments.integer("gradient_freq", gradient_freq, 0)

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        connect(cls)

    def __getstate__(self) -> dict[str, Any]:
        """A copy or a pickle holds neither the model nor the run."""
        left_out = "_model", "gradient_run", "_gradcb_hook"
        return {key: value for key, value in vars(self).items() if key not in left_out}

    def gradient_request(self, step: int) -> GradientRequest | None:
        """Says what to do in a step that has yet to run, such as to clip or to skip it.

        It must change nothing, as it may be called several times for a step, and for later steps.

        Args:
            step: The step, counted from 1.

        Returns:
            A `GradientRequest`, or `None` to ask for nothing.

        Example:

        ```python
        class WarmUp(gradcb.GradientCallback):
            def gradient_request(self, step):
                return gradcb.GradientRequest(learning_rate_factor=min(step / 100, 1))

        model.fit(x, y, callbacks=[WarmUp()])
        ```
        """
        return None

    def on_gradient_result(self, result: GradientResult) -> None:
        """Called after every batch, also after one that only accumulates gradients.

        It runs for all callbacks before any `on_gradients`. If it raises, the other callbacks
        still see that step.

        Args:
            result: The batch's `GradientResult`. All callbacks share it, so do not change it.

        Example:

        ```python
        class PrintSkips(gradcb.GradientCallback):
            def on_gradient_result(self, result):
                if result.withheld:
                    self.gradient_run.print(f"Skipped by {result.withheld.by}")

        model.fit(x, y, callbacks=[PrintSkips(), gradcb.GradientNaNCheck("skip")])
        ```
        """

    def on_gradients(self, report: GradientReport) -> None:
        """Called once for each step, in order, right after it.

        Args:
            report: The step's `GradientReport`. It holds plain values, and may be kept.

        Example:

        ```python
        class SpikeAlarm(gradcb.GradientCallback):
            def on_gradients(self, report):
                if report.global_norm > 100:
                    print(f"Step {report.step}: look at {max(report.norms, key=report.norms.get)}")

        model.fit(x, y, callbacks=[SpikeAlarm()])
        ```
        """

    vars(on_gradients)["default"] = on_gradients  # No report is made unless it is overridden.

    def get_backup_state(self) -> dict[str, Any]:
        """Returns the state that `GradientBackupAndRestore` is to save for this callback.

        At the end of an epoch, it is called after the callback's `on_epoch_end`.

        Returns:
            A dict of JSON values and NumPy arrays. Anything else in it is a `TypeError`.

        Example:

        ```python
        class Highest(gradcb.GradientCallback):
            norm = 0.0

            def on_gradients(self, report):
                self.norm = max(self.norm, report.global_norm)

            def get_backup_state(self):
                return {"norm": self.norm}

            def set_backup_state(self, state):
                self.norm = state["norm"]

        model.fit(x, y, callbacks=[Highest(), gradcb.GradientBackupAndRestore("backup")])
        ```
        """
        return {}

    def set_backup_state(self, state: dict[str, Any]) -> None:
        """Restores the callback when a run is resumed. It is called after `on_train_begin`.

        Args:
            state: What `get_backup_state` returned. That method has an example.
        """

    def set_model(self, model: keras.Model) -> None:
        """Called by Keras with the model. It refuses a model of Keras 2."""
        internals.refuse_keras_2(model)
        super().set_model(model)


connect(GradientCallback, is_base=True)
