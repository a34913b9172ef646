"""The records that travel from a train step to the callbacks."""

import dataclasses
import enum
from typing import Any

import numpy as np


@dataclasses.dataclass(frozen=True)
class GradientReport:
    """The gradients of one step, as `GradientCallback.on_gradients` gets them.

    Gradients are what the step handed to its optimizer: loss scale taken out, summed over
    replicas, averaged over accumulated batches, and not yet clipped.

    Attributes:
        step: The attempted weight update, counted from 1 and continued across fits.
        epoch: The epoch, counted from 0.
        batch: The batch within the epoch, counted from 0.
        norms: Name to L2 norm, in the order of `trainable_weights`, for each variable that
            had a gradient.
        global_norm: The square root of the sum of the squared norms.
        summed_norm: The sum of the norms.
        gradients: Name to dense array every `gradient_freq` steps, else `None`.
        loss: This step's own loss, or `None` if the step does not show one.
        loss_scale: The loss scale that was taken out, or `None`.
        nonfinite: Names whose gradient holds NaN or Inf.
        missing: Names whose gradient is `None`.
        applied: False if the NaN check or the loss scaler withheld the update.
        optimizer_norms: Optimizer's name to the global norm of its share.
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


@dataclasses.dataclass(frozen=True)
class Plan:
    """What the step is compiled to do besides measuring norms."""

    guard: bool = False
    rewind_seeds: bool = False
    clip: bool = False
    gradients: bool = False

    def __or__(self, other: "Plan") -> "Plan":
        return Plan(
            *(a or b for a, b in zip(vars(self).values(), vars(other).values(), strict=True))
        )


class Wants(enum.IntFlag):
    """What a callback needs from one particular step. Any of these runs that step on its own."""

    NOTHING = 0
    GRADIENTS = enum.auto()
    WEIGHTS = enum.auto()
    BATCH = enum.auto()
    THRESHOLDS = enum.auto()


@dataclasses.dataclass(frozen=True)
class Fault:
    """Why the guard found a batch bad, and what it could not take back."""

    nonfinite: tuple[str, ...]
    too_large: tuple[str, ...]
    state: tuple[str, ...]
    loss: bool
    standing_optimizers: tuple[str, ...]
    weights_written: bool  # By an update of the step's own that went unseen.
    overlaps: bool  # The step itself also wrote weights of a standing update.
    unrestored: tuple[str, ...] = ()


@dataclasses.dataclass(slots=True)
class Measurement:
    """One batch. Under gradient accumulation only some batches complete a step."""

    completes_step: bool
    applied: bool
    norms: dict[str, float]
    global_norm: float
    summed_norm: float
    optimizer_norms: dict[str, float]
    applied_norms: dict[str, float]  # Differ from those if the step returns other gradients.
    repeated_updates: dict[Any, int]  # For each optimizer that made more than one.
    nonfinite: tuple[str, ...]
    missing: tuple[str, ...]
    loss: float | None
    loss_scale: float | None
    rows: float
    fault: Fault | None
    variables: dict[str, Any]
    gradients: dict[str, Any]  # The backend's tensors, still on the device.
    step: int = 0
    epoch: int = 0
    batch: int = 0
    first_in_epoch: bool = False
    short: bool = False
    data: Any = None  # The batch itself, if it was bad.
    scalars: dict[str, float] = dataclasses.field(default_factory=dict)  # Extra curves to log.
