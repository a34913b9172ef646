"""Keeps a bad batch away from the model, and says where it went bad."""

import warnings
from collections.abc import Sequence
from typing import Any

from keras_gradcb._analysis.origin import Origin, locate_in_batch
from keras_gradcb._backend import backend
from keras_gradcb._fit.run import MAY_RAISE
from keras_gradcb._step.records import Fault, Measurement, Plan
from keras_gradcb._utils import arguments
from keras_gradcb._utils.names import listed
from keras_gradcb.callbacks.base import GradientCallback

_MOST_SKIPS_IN_A_ROW = 100


class NonFiniteGradientError(FloatingPointError):
    """A step's gradients, loss or forward state were not finite.

    Attributes:
        step: The bad step.
        variables: Names of the variables whose gradient or state was bad.
        origin: Where the NaN or Inf began, or `None` with the reason in the message.
    """

    def __init__(
        self,
        message: str,
        step: int = 0,
        variables: Sequence[str] = (),
        origin: Origin | None = None,
    ) -> None:
        super().__init__(message)
        self.step = step
        self.variables = list(variables)
        self.origin = origin


class GradientNaNCheck(GradientCallback):
    """Withholds any step that is not finite, before it reaches the model.

    A step is bad when a gradient or the loss is not finite, a gradient's square overflows, or
    the step wrote NaN or Inf to the model. It then changes no weight, optimizer slot, moving
    statistic or metric. An overflow that a dynamic loss scaler can still answer is not bad.

    An epoch whose batches were all bad logs NaN for its training loss and metrics. Keras'
    `ModelCheckpoint` and `EarlyStopping` take any first epoch as the best, even such a one.

    Args:
        action: `"raise"` a `NonFiniteGradientError`, `"stop"` the fit with the same message, or
            `"skip"` the batch and go on. 100 skips in a row raise, and so does a fit in which
            every step was skipped.

    Attributes:
        stopped_step: The step at which `"stop"` ended the last fit, else `None`.
        skipped_steps: The steps at which `"skip"` dropped a batch in the last fit.

    Example:

    ```python
    model.fit(x, y, callbacks=[gradcb.GradientNaNCheck("skip")])
    ```
    """

    _turn = MAY_RAISE
    _last_skip: Measurement | None = None
    _transient = (*GradientCallback._transient, "_last_skip")

    def __init__(self, action: str = "raise") -> None:
        super().__init__()
        self.action = arguments.choice("action", action, ("raise", "stop", "skip"))
        self._start()

    def _plan(self) -> Plan:
        # After a skip the seeds move on, or the same dropout mask could fail for ever.
        return super()._plan() | Plan(guard=True, rewind_seeds=self.action != "skip")

    def _start(self) -> None:
        self.stopped_step: int | None = None
        self.skipped_steps: list[int] = []
        self._skips_in_a_row = 0
        self._any_applied = False

    def _observe(self, measurement: Measurement) -> None:
        if measurement.fault is None:
            if measurement.applied:
                self._skips_in_a_row, self._last_skip = 0, None
                self._any_applied |= measurement.completes_step
        elif self.action == "raise":
            self._raise(measurement)
        elif self.action == "stop":
            self.stopped_step = measurement.step
            self._run.stop()
            self._say(f"GradientNaNCheck stopped training. {self._error(measurement)}")
            if measurement.batch == 0 and not self._any_applied:
                self._say(
                    "This epoch trained nothing, and logs NaN. Keras' `ModelCheckpoint` takes any "
                    "first epoch as the best, even this one."
                )
        else:
            self._skip(measurement, measurement.fault)

    def _skip(self, measurement: Measurement, fault: Fault) -> None:
        self.skipped_steps.append(measurement.step)
        self._skips_in_a_row += 1
        self._last_skip = measurement
        if self._skips_in_a_row >= _MOST_SKIPS_IN_A_ROW:
            self._raise(
                measurement,
                f"{self._skips_in_a_row} batches in a row were bad: this run is not training. ",
            )
        if len(self.skipped_steps) == 1 and backend().is_first_process():
            warnings.warn(
                f"Step {measurement.step} is skipped: {_symptoms(fault)}. "
                f"{self._consequence(fault)} Further skips are counted in `skipped_steps`.",
                RuntimeWarning,
                stacklevel=2,
            )

    def _finish(self) -> None:
        if self._last_skip is not None and not self._any_applied:
            self._raise(self._last_skip, "No step was applied, so this run did not train. ")
        if count := len(self.skipped_steps):
            steps = ", ".join(map(str, self.skipped_steps[:10])) + (", …" if count > 10 else "")
            what = "1 bad batch, at step" if count == 1 else f"{count} bad batches, at steps"
            self._say(f"GradientNaNCheck skipped {what} {steps}.")

    def _close(self) -> None:
        self._last_skip = None

    def _raise(self, measurement: Measurement, preface: str = "") -> None:
        label = f"gradient norms of step {measurement.step}"
        cause = backend().check_numerics(list(measurement.norms.values()), label)
        raise self._error(measurement, preface) from cause

    def _error(self, measurement: Measurement, preface: str = "") -> NonFiniteGradientError:
        fault = measurement.fault
        assert fault is not None
        origin, reason = self._locate(measurement.data, fault)
        symptoms = _symptoms(fault)
        if origin is None:
            text = f"{symptoms}. {self._consequence(fault)}\nThe origin is unknown: {reason}."
        else:
            text = f"{origin}. {self._consequence(fault)}\nAs a result, {symptoms}."
        variables = list(dict.fromkeys([*fault.nonfinite, *fault.too_large, *fault.state]))
        message = f"{preface}Step {measurement.step}: {text}"
        return NonFiniteGradientError(message, measurement.step, variables, origin)

    def _consequence(self, fault: Fault) -> str:
        if self._in_monitor:
            return "What the forward pass wrote, such as batch-norm statistics, is not taken back."
        if fault.weights_written:
            return (
                "This `train_step` writes the weights in a way that cannot be seen, so its update "
                "could not be withheld. Use `assign` or a Keras optimizer to keep the model whole."
            )
        changes = []
        if fault.standing_optimizers:
            names = listed(fault.standing_optimizers)
            doubt = (
                ", though perhaps not in weights that the step also writes itself" * fault.overlaps
            )
            changes.append(f"The update that {names} made earlier in the step stands{doubt}.")
        if fault.unrestored:
            changes.append(
                f"The step wrote {listed(fault.unrestored)} in place for the first time, which "
                "could not be taken back."
            )
        return " ".join([*changes, f"No {'other ' if changes else ''}weight was changed."])

    def _locate(self, batch: Any, fault: Fault) -> tuple[Origin | None, str]:
        if batch is None:
            return None, "the batch is not at hand, so pass it to `locate_nonfinite` yourself"
        if not (fault.nonfinite or fault.loss):
            return None, "the loss and gradients are finite, so look for huge inputs or targets"
        if fault.weights_written or fault.unrestored:
            return None, "the step has overwritten the weights that a replay needs"
        if backend().count_processes() > 1 and backend().is_stateless:
            return None, "one process cannot replay a batch that is spread over several"
        try:
            origin = locate_in_batch(self.model, batch)
        except Exception as error:  # Whatever a replay runs into must not hide the finding.
            return None, f"the replay failed with {type(error).__name__}: {error}"
        elsewhere = "this process's batch is finite, so look at the others"
        return (
            origin,
            elsewhere if backend().count_processes() > 1 else "a replay of the batch was finite",
        )


def _symptoms(fault: Fault) -> str:
    found = ["the loss is not finite"] if fault.loss else []
    if fault.nonfinite:
        found.append(f"the gradient holds NaN or Inf for {listed(fault.nonfinite)}")
    if fault.too_large:
        found.append(f"the gradient's square overflows for {listed(fault.too_large)}")
    if fault.state:
        found.append(f"the step wrote NaN or Inf to {listed(fault.state)}")
    return "; ".join(found)
