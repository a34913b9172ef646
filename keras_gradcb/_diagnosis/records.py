"""What a diagnosis is made of. Plain values only, so it outlives the model and can be pickled."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from keras_gradcb._stats.loss_curve import trend
from keras_gradcb._utils import arguments
from keras_gradcb._utils.names import count

SEVERITIES = ("problem", "warning", "note")
# A trial run has learned from the first score if its loss fell, and from the second in any case.
SOME_SCORE, CLEAR_SCORE = 0.1, 0.4
# The shares by which a trial run's loss must change to count as having fallen, and as risen.
FALLEN, RISEN = 0.03, 0.05
LEAST_GAIN = 0.02  # Over a constant, however many rows there are.


@dataclass(frozen=True)
class Finding:
    """One cause of bad training, as a check reports it and a `Diagnosis` lists it.

    Args:
        kind: A short name, which `ignore=` takes. docs/findings.md has the built-in ones.
        severity: `"problem"` if the model, or a part of it, will not train; `"warning"` if it may
            train badly; `"note"` if nothing need be done.
        layer: The path of the layer where it starts, or `None` if the cause is in the data, the
            loss or the optimizer.
        message: What was measured.
        advice: What to try next. Text between backticks is shown as code.

    Example:

    >>> print(Finding("negative_loss", "warning", None, "The loss is negative.", "Check `y`."))
    Warning: negative_loss. The loss is negative. Check `y`.
    """

    kind: str
    severity: str
    layer: str | None
    message: str
    advice: str

    def __post_init__(self) -> None:
        arguments.choice("severity", self.severity, SEVERITIES)
        for name, value in vars(self).items():
            if not (isinstance(value, str) or name == "layer" and value is None):
                raise TypeError(arguments.rejection(name, "a string", value))

    @property
    def title(self) -> str:
        return f"{self.kind} at '{self.layer}'" if self.layer else self.kind

    def __str__(self) -> str:
        return f"{self.severity.capitalize()}: {self.title}. {self.message} {self.advice}"


def count_faults(findings: Iterable[Finding]) -> str:
    """Such as "1 problem and 2 warnings". Empty if there are only notes."""
    severities = [finding.severity for finding in findings]
    return " and ".join(count(n, s) for s in ("problem", "warning") if (n := severities.count(s)))


@dataclass(frozen=True)
class Score:
    """How well one output does, beside the best constant answer to the same rows.

    Attributes:
        output: The path of the output's layer.
        name: `"accuracy"`, `"balanced accuracy"`, `"R²"` or `"D² (absolute error)"`.
        value: The model's score, which is 1 at best.
        constant: The constant's.
        noise: The standard error of the `gain` of a model that only guesses.
        rows: The number of rows.
        is_held_out: Whether they are validation rows, and not training rows.
    """

    output: str
    name: str
    value: float
    constant: float
    noise: float
    rows: int
    is_held_out: bool = False

    @property
    def gain(self) -> float:
        """The share of the way from the constant to a perfect score."""
        return (self.value - self.constant) / (1 - self.constant)

    @property
    def beats_constant(self) -> bool:
        return self.gain > max(2 * self.noise, LEAST_GAIN)

    @property
    def beside_constant(self) -> str:
        """The end of a sentence that begins with "The model gets"."""
        rows = f"{self.rows:,} {'held-out' if self.is_held_out else 'training'} rows"
        return f"{self} on {rows}, where a constant gets {shown(self.name, self.constant)}"

    def __str__(self) -> str:
        return f"{self.name} {shown(self.name, self.value)}"


def shown(name: str, score: float) -> str:
    if not math.isfinite(score):
        return "none"
    return format(score, ".1%" if "accuracy" in name else ".2f" if score > -99 else ".1e")


@dataclass(frozen=True)
class Change:
    """A fix that was tried.

    Attributes:
        finding: What it is for.
        summary: What it does, in a few words.
        code: The lines that make it, for between `compile` and `fit`.
        before: The held-out score without it. A program that gives no answers has an accuracy of
            0, or an R² of minus infinity.
        after: The score with it, or NaN if it raised an error.
        score_name: As in `Score`, or `"mean score"` for several outputs of several kinds.
        note: A sentence on what the scores do not show, such as that error.
        needs_next: Whether it was kept because the next change helps after it.
    """

    finding: Finding
    summary: str
    code: str
    before: float
    after: float
    score_name: str
    note: str = ""
    needs_next: bool = False

    @property
    def outcome(self) -> str:
        before, after = (shown(self.score_name, score) for score in (self.before, self.after))
        scores = f"Held-out {self.score_name}: {before} without it, {after} with it."
        later = "It helps together with the next change." * self.needs_next
        return " ".join(filter(None, [scores * (not math.isnan(self.after)), self.note, later]))


Check = Callable[[Any], Iterable[Finding]]  # It is given an `Evidence`.


@dataclass(frozen=True)
class LayerRecord:
    """The measurements of one call of a layer. `None` stands for what does not apply.

    Attributes:
        name: The layer's path; further calls get `:1`, `:2` and so on.
        type: Its class name.
        activation: The name of its activation.
        inputs: The names of the records that feed it.
        output_shape: The shape of its first output, with the batch.
        output_rms: The root mean square of its outputs.
        gradient_norm: The L2 norm of the gradient at its outputs, if one came back.
        weight_gradient_norm: The L2 norm of the gradient of its trainable weights.
        dead: The share of its ReLU units that are zero for the whole batch.
        saturated: The share of its outputs where the activation's slope is under 2% of its peak.
        memory: In a recurrent layer, the gradient at the weakest time step over the strongest.
    """

    name: str
    type: str
    activation: str | None = None
    inputs: tuple[str, ...] = ()
    output_shape: tuple[int, ...] = ()
    output_rms: float | None = None
    gradient_norm: float | None = None
    weight_gradient_norm: float | None = None
    dead: float | None = None
    saturated: float | None = None
    memory: float | None = None


@dataclass(frozen=True)
class TrialRecord:
    """One trial run, at one learning rate.

    Attributes:
        learning_rate: Its rate. Under a schedule, the highest that it came to.
        losses: Each step's loss. A run that diverges ends early. At a higher rate than the model's,
            a loss that stays twice as high as the first counts as diverged.
        fresh: Whether it started from freshly initialized weights, not from the model's.
        one_batch: Whether it repeated one batch, to see if the model can memorize.
        factor: Its rate over the model's own.
        loss_before: The loss on a few training batches before the run.
        loss_after: The loss on the same batches and dropout masks after it. Inf if it diverged.
        score: The share by which that loss is lower than with the targets shuffled, or, without
            targets, than before. A model cannot raise this by predicting the mean.
    """

    learning_rate: float
    losses: tuple[float, ...]
    fresh: bool
    one_batch: bool
    factor: float
    loss_before: float
    loss_after: float
    score: float

    @property
    def fall(self) -> float:
        return self.loss_before - self.loss_after

    @property
    def has_risen(self) -> bool:
        return trend(self.loss_before, self.loss_after, RISEN) == "rising"

    @property
    def has_learned(self) -> bool:
        """Random weights can score a little by chance, so a low score must come with a fall."""
        has_fallen = trend(self.loss_before, self.loss_after, FALLEN) == "falling"
        return self.score > (SOME_SCORE if has_fallen else CLEAR_SCORE)

    @property
    def outcome(self) -> str:
        """What the loss did, as the end of a sentence."""
        if self.loss_after == float("inf"):
            return f"diverged in step {len(self.losses)}"
        return f"went from {self.loss_before:.4g} to {self.loss_after:.4g}"
