"""The records that travel from a train step to the callbacks."""

import dataclasses
from collections.abc import Mapping
from typing import Any, TypeAlias

import keras
import numpy as np

Tensor: TypeAlias = Any  # The backend's own tensor type.
Batch: TypeAlias = Any  # Tensors in the structure that `train_step` gets.


@dataclasses.dataclass(frozen=True)
class GradientReport:
    """The gradients of one step, as `GradientCallback.on_gradients` gets them.

    The gradients are those that the step gave to its optimizer: divided by the loss scale, summed
    over replicas, averaged over accumulated batches, and not yet clipped. Each callback gets a
    report of its own that holds plain values only, so it is safe to keep.

    Attributes:
        step: The attempted weight update, counted from 1 and continued across fits.
        epoch: The epoch, counted from 0.
        batch: The batch within the epoch, counted from 0.
        norms: Variable name to L2 norm, in the order of `trainable_weights`, for each variable
            that had a gradient.
        global_norm: The square root of the sum of the squared norms.
        summed_norm: The sum of the norms.
        gradients: Variable name to dense NumPy array on steps divisible by the callback's
            `gradient_freq`, and `None` on other steps.
        loss: This batch's own loss, not the running mean. `None` if the step does not show one.
        loss_scale: The loss scale that the gradients were divided by, or `None`.
        nonfinite: The names of the variables whose gradient holds NaN or Inf.
        missing: The names of the variables whose gradient is `None`.
        applied: False if a callback or the loss scaler skipped the update.
        optimizer_norms: Optimizer name, made unique, to the global norm of its variables.
        learning_rate: The first optimizer's rate in this step, including any callback's factor.
            `None` without an optimizer, or if the rate is a plain function and not a
            `LearningRateSchedule`.

    Example:

    ```python
    class LargestGradient(gradcb.GradientCallback):
        def on_gradients(self, report):
            name = max(report.norms, key=report.norms.get)
            print(f"Step {report.step}: {name} has a norm of {report.norms[name]:.3g}")

    model.fit(x, y, verbose=0, callbacks=[LargestGradient()])
    ```
    """

    step: int
    epoch: int
    batch: int
    norms: dict[str, float]
    global_norm: float
    summed_norm: float
    gradients: dict[str, np.ndarray] | None
    loss: float | None
    loss_scale: float | None
    nonfinite: tuple[str, ...]
    missing: tuple[str, ...]
    applied: bool
    optimizer_norms: dict[str, float]
    learning_rate: float | None = None


@dataclasses.dataclass
class SkippedBatch:
    """Why a batch was skipped. This is `GradientResult.withheld`, which describes the fields."""

    by: tuple[str, ...]
    nonfinite: tuple[str, ...]
    too_large: tuple[str, ...]
    state: tuple[str, ...]
    bad_loss: bool
    consequence: str
    can_replay: bool
    norms: Mapping[str, float]
    data: Batch = None


@dataclasses.dataclass(slots=True)
class GradientResult:
    """Everything known about one batch, as `GradientCallback.on_gradient_result` gets it.

    All callbacks share one result, so do not change it. It has every attribute of
    `GradientReport`, with the same meaning except for `gradients`.

    Attributes:
        completes_step: False for a batch that only adds to the accumulated gradients. Its `norms`
            are then empty, and its `global_norm` is 0.
        rows: The batch size.
        variables: Name to variable, for all trainable variables. To read their values on JAX,
            access the callback's `self.model` first, or use `GradientRequest(on_weights=...)`.
        gradients: Variable name to the backend's tensor, still on the device. On TensorFlow it
            may be `IndexedSlices`. The dict may be empty unless a callback asked for gradients.
        given_norms: Optimizer name to the norm of the gradients that it was given, or `None` if it
            had no update due. Unlike `optimizer_norms`, it ignores gradients that the step returns.
        learning_rates: Optimizer name to its learning rate in this step, or `None`.
        withheld: `None`, unless a request skipped the batch. Then it has these attributes:

            - `by`: The names of the `GradientRequest` fields that skipped it.
            - `data`: The batch, or `None` in a `GradientMonitor`.
            - `norms`: Variable name to the norm that was checked. Under gradient accumulation it
              is the norm of the sum so far.
            - `nonfinite`, `too_large`: The variables whose gradient, or its square, is not finite.
            - `state`: The variables that the step wrote NaN or Inf to.
            - `bad_loss`: Whether a loss was not finite.
            - `consequence`: A sentence that says what could not be undone.
            - `can_replay`: False if the step overwrote weights before they could be copied.

    Example:

    ```python
    class ExplainSkips(gradcb.GradientCallback):
        def gradient_request(self, step):
            return gradcb.GradientRequest(check_finite=True, max_norm=100)

        def on_gradient_result(self, result):
            if result.withheld:
                print(f"Batch {result.batch} was skipped by {result.withheld.by}")

    model.fit(x, y, verbose=0, callbacks=[ExplainSkips()])
    ```
    """

    completes_step: bool
    applied: bool
    rows: int
    norms: Mapping[str, float]
    global_norm: float
    summed_norm: float
    optimizer_norms: Mapping[str, float]
    given_norms: Mapping[str, float | None]
    nonfinite: tuple[str, ...]
    missing: tuple[str, ...]
    loss: float | None
    loss_scale: float | None
    withheld: SkippedBatch | None
    variables: Mapping[str, keras.Variable]
    gradients: Mapping[str, Tensor]
    step: int = 0
    epoch: int = 0
    batch: int = 0
    learning_rates: Mapping[str, float | None] = dataclasses.field(default_factory=dict)

    @property
    def learning_rate(self) -> float | None:
        """The first optimizer's learning rate in this step, or `None` if it is not known."""
        return next(iter(self.learning_rates.values()), None)


@dataclasses.dataclass(slots=True)
class StepOutputs:
    """The outputs of one batch: the result for the callbacks, and what only the package needs."""

    result: GradientResult
    has_gradients: bool
    loss_is_finite: bool  # Checked only if the step can be rolled back, or in a dry run.
    repeated_updates: dict[keras.Optimizer, int]  # For each optimizer that made more than one.
    logs: Any = None
