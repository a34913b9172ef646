"""The one object through which every check sees a model and its data."""

import contextlib
import copy
import functools
import math
from collections.abc import Callable, Iterator, Sequence, Set
from dataclasses import replace
from typing import Any, TypeVar

import keras
import numpy as np

from keras_gradcb._analysis.data import as_numpy, check_model
from keras_gradcb._analysis.fresh import CannotClone, fresh_values, holding
from keras_gradcb._analysis.origin import Origin, locate_in_batch
from keras_gradcb._analysis.progress import Progress
from keras_gradcb._analysis.saved_state import Values
from keras_gradcb._analysis.trial import NoLoss, trial_run
from keras_gradcb._diagnosis.evidence.excerpt import Excerpt, read_excerpt
from keras_gradcb._diagnosis.evidence.fit import FitArguments, Source
from keras_gradcb._diagnosis.evidence.graph import LayerGraph, Node
from keras_gradcb._diagnosis.evidence.history import FitHistory
from keras_gradcb._diagnosis.evidence.layers import RecordedStep
from keras_gradcb._diagnosis.evidence.outputs import LEARNED, ModelOutput, find_outputs
from keras_gradcb._diagnosis.evidence.pretrained import pretrained_layers
from keras_gradcb._diagnosis.evidence.results import (
    Labels,
    Result,
    Scorer,
    find_labels,
    scores_of,
    with_more_targets,
)
from keras_gradcb._diagnosis.evidence.sample import Sample, draw_sample
from keras_gradcb._diagnosis.evidence.tensors import rms, values
from keras_gradcb._diagnosis.evidence.terms import LossTerms, measure_terms
from keras_gradcb._diagnosis.evidence.trial import TYPICAL_RUNS, Trial, WhyOneRate
from keras_gradcb._diagnosis.evidence.updates import (
    Updates,
    count_steps,
    is_distributed,
    rate_variable,
)
from keras_gradcb._diagnosis.records import LayerRecord, Score
from keras_gradcb._keras.internals import has_custom_step
from keras_gradcb._step import array_norm
from keras_gradcb._utils import arguments
from keras_gradcb._utils.names import described

T = TypeVar("T")


def _measured(measure: Callable[["Evidence"], T]) -> functools.cached_property[T]:
    """A field that is measured when it is first read, with the evidence's own weights."""

    @functools.wraps(measure)
    def with_its_weights(evidence: "Evidence") -> T:
        with weights_in_place(evidence):
            return measure(evidence)

    return functools.cached_property(with_its_weights)


class Evidence:
    """What a check can know of a model and its data.

    `diagnose` and `GradientDiagnosis` give one to each check, built-in or your own. It is
    read-only, and measures a field when a check first reads it. Most fields come from one training
    step that changes nothing. To try a check out, make one yourself, and read it before you train
    further.

    Args:
        model: A compiled model.
        x: Inputs, in any form that `fit` takes.
        y: Targets, as in `fit`.
        batch_size: The most rows of arrays to put in the batch.
        trial_steps: The length of each run in `trial`, or 0 for no trial.
        verbose: Whether a trial shows a progress bar, as in `fit`.
        **fit_arguments: The other arguments of `fit`.

    Attributes:
        model: The Keras model.
        x: The inputs of the batch that was examined, as NumPy arrays in the structure of yours.
        y: Its targets, or `None`.
        loss: Its loss. `None` if a custom `train_step` shows none.
        layers: One record for each call of a layer, as in `Diagnosis.layers`.
        outputs: One record for each output that a Keras loss takes. It has the `layer` that makes
            it, the `loss_name`, the loss's `y_true` and `y_pred` as NumPy arrays, and an `error`.
        error: The best output's squared error over that of the best constant, or `None`.
        has_learned: Whether `error` is under 0.7.
        gradient_norm: The global norm of the gradient.
        learning_rate: The present rate, or 0 without an optimizer.
        is_trained: Whether the optimizer has made an update.
        origin: The `Origin` of a NaN, an Inf or an impossible label in the step, or `None`. Its
            `rows` are those of your arrays, or else count within the batch.
        initial: The `Evidence` from before training, or `None` if there has been none. That is
            from the start of the fit, if it began untrained, or else from freshly initialized
            weights. Its `model` and `learning_rate` are the present ones.
        trial: The trial, whose `runs` are as in `Diagnosis.trials`, or `None`.
        history: In a fit, its `steps` so far, its `first_losses` and its latest `losses`, up to 20
            of each. Otherwise `None`.
        logs: The epochs' logs, as in `History.history`: those of the running fit, or else of the
            model's last one.
        scores: As in `Diagnosis.scores`.

    The built-in checks also read finer fields, such as the `graph` of layers and the optimizer's
    `updates`. Yours can too, but those may change between releases.

    Example:

    >>> def tiny_batch(evidence):
    ...     if len(evidence.x) < 8:
    ...         yield Finding("tiny_batch", "note", None, "The batch is tiny.", "Use more rows.")
    >>> model = keras.Sequential([keras.Input([4]), keras.layers.Dense(1)])
    >>> model.compile("sgd", "mse")
    >>> evidence = Evidence(model, np.ones((4, 4)), np.ones((4, 1)))
    >>> [finding.kind for finding in tiny_batch(evidence)]
    ['tiny_batch']
    """

    model: keras.Model
    sample: Sample
    gaps: list[str]  # A sentence on each thing that was asked for and could not be measured.
    constants: dict[str, Any]  # What is kept for the whole fit, as training cannot change it.
    history: FitHistory | None = None
    # The `id`s of weights that got no gradient only by chance. Only `repeated` knows any.
    dropped_weights: Set[int] = frozenset()
    fit: FitArguments | None = None
    is_settled = True  # False early in a fit, when a bad result may yet pass.
    planned_rates: Sequence[float] = ()  # Those that a callback is going to set, by epoch.
    on_trial_step: Callable[[], None] | None = None  # For a progress bar of the caller's.
    tries_fixes = False  # Whether the first finding's fixes will be tried on a copy.
    _trial_steps, _verbose, _begins_lower = 0, 0, False
    _why_one_rate: WhyOneRate = staticmethod(lambda _: "")

    def __init__(
        self,
        model: keras.Model,
        x: Any,
        y: Any = None,
        *,
        batch_size: int | None = 128,
        trial_steps: int = 0,
        verbose: int | str = "auto",
        **fit_arguments: Any,
    ) -> None:
        size = 32 if batch_size is None else arguments.integer("batch_size", batch_size, 1)
        arguments.integer("trial_steps", trial_steps, 0)
        arguments.choice("verbose", verbose, ("auto", 0, 1, 2))
        check_model(model)
        fit = FitArguments(model, {"x": x, "y": y, "batch_size": size, **fit_arguments})
        sample = draw_sample(model, fit.training, size, trial_steps)
        gaps = [] if trial_steps else ["No trial was run."]
        vars(self).update(model=model, sample=sample, gaps=gaps, fit=fit, constants={})
        vars(self).update(_trial_steps=trial_steps, _verbose=verbose)

    def __setattr__(self, name: str, value: Any) -> None:
        raise AttributeError(f"Evidence is read-only, as all checks share it. Received: {name}")

    # One training step

    @_measured
    def step(self) -> RecordedStep:
        return RecordedStep(self.model, self.sample.batch, self.constants)

    @property
    def x(self) -> Any:
        return self._as_arrays()[0]

    @property
    def y(self) -> Any:
        return self._as_arrays()[1]

    def _as_arrays(self) -> Any:
        return as_numpy(self.sample.batch)

    @property
    def loss(self) -> float | None:
        return self.step.recording.loss

    @property
    def gradient_norm(self) -> float:
        return math.hypot(*self.step.norms.values())

    @_measured
    def graph(self) -> LayerGraph:
        return self.step.graph()

    @property
    def layers(self) -> tuple[LayerRecord, ...]:
        return tuple(node.record for node in self.graph.nodes)

    @_measured
    def outputs(self) -> tuple[ModelOutput, ...]:
        return find_outputs(self.step)

    @property
    def error(self) -> float | None:
        return min((out.error for out in self.outputs if out.error is not None), default=None)

    @property
    def has_learned(self) -> bool:
        return self.error is not None and self.error < LEARNED

    @_measured
    def target_rms(self) -> float:
        """That of the largest targets, or 0 if they are class labels."""
        return max([self.step.target_rms(), *(output.target_rms for output in self.outputs)])

    @_measured
    def repeated(self) -> "Evidence":
        """The same evidence, with the `dropped_weights` that repeats of the step have found."""
        twin = copy.copy(self)
        vars(twin)["dropped_weights"] = self.step.dropped_weights()
        return twin

    @_measured
    def terms(self) -> LossTerms | None:
        return measure_terms(self.step, self.outputs, self.is_trained)

    # Values that are not valid

    @_measured
    def origin(self) -> Origin | None:
        is_valid = self.step.recording.finite and not self.step.has_invalid_labels
        origin = None if is_valid else locate_in_batch(self.model, self.sample.batch)
        if origin is None or self.sample.rows is None:
            return origin
        return replace(origin, rows=tuple(self.sample.rows[list(origin.rows)].tolist()))

    @property
    def has_bad_batch(self) -> bool:
        """Whether a NaN, an Inf or an impossible label in this batch reaches the loss."""
        return self.origin is not None and self.origin.phase in ("inputs", "targets")

    @_measured
    def suspects(self) -> list["Evidence"]:
        """The evidence of batches with the data's other odd rows, up to the first that is bad.

        Odd rows count only if they do harm, as a model may fill in or mask what is missing.
        """
        found = []
        for sample in self.sample.suspects(self.outputs):
            found.append(evidence_of(self.model, sample, suspects=[]))
            if found[-1].has_bad_batch:
                break
        return found

    @property
    def has_bad_data(self) -> bool:
        has_empty_batch = self.sample.empty_batch is not None
        return any(each.has_bad_batch for each in [*self.suspects, self]) or has_empty_batch

    # The weights and the optimizer

    @functools.cached_property
    def steps(self) -> int:
        """The steps that the optimizer has made."""
        return count_steps(self.model)

    @property
    def is_trained(self) -> bool:
        return self.steps > 0

    @functools.cached_property
    def updates(self) -> Updates:
        needs_step = has_custom_step(self.model) or not self.model.built  # A step builds it.
        used = self.step.recording.optimizers if needs_step else ()
        return Updates(self.model, used, self.planned_rates)

    @_measured
    def pretrained_layers(self) -> set[int]:
        """The `id`s of the layers whose weights were trained before this optimizer began."""
        return pretrained_layers(self.step.model, self.updates, self.steps)

    @property
    def pretrained(self) -> list[Node]:
        return [node for node in self.graph.nodes if id(node.operation) in self.pretrained_layers]

    @property
    def is_fine_tuning(self) -> bool:
        return any(node.weights for node in self.pretrained)

    @functools.cached_property
    def unknown_weights(self) -> list[keras.Variable]:
        """The trainable weights that the optimizer was built without."""
        return [] if has_custom_step(self.model) else self.updates.unknown_weights()

    @property
    def learning_rate(self) -> float:
        return self.updates.learning_rate

    @_measured
    def kernel_sizes(self) -> dict[int, float]:
        """The RMS of each trainable kernel or embedding, by `id`."""
        return {id(w): rms(values(w)) for w in self.model.trainable_weights if len(w.shape) > 1}

    @_measured
    def weights_norm(self) -> float:
        return math.hypot(*(array_norm(values(w)) for w in self.model.trainable_weights))

    # The data as a whole, and the result

    @functools.cached_property
    def training_rows(self) -> Excerpt | None:
        if self.fit is None or self.fit.training.is_one_shot:
            return self.sample.excerpt
        return self._read(self.fit.training, self.fit.shuffles, may_raise=False)

    @functools.cached_property
    def held_out_rows(self) -> Excerpt | None:
        if self.fit is None or self.fit.validation is None:
            return None
        return self._read(self.fit.validation, shuffles=True, may_raise=not self.history)

    def _read(self, source: Source, shuffles: bool, may_raise: bool) -> Excerpt | None:
        try:
            return read_excerpt(source, self.fit.batch_size if self.fit else 32, shuffles)
        except Exception as error:  # A user's dataset may fail in any way.
            if may_raise:
                raise
            self.gaps.append(f"Reading more of `{source.name}` raised {described(error)}.")
            return None

    @_measured
    def outputs_with_data(self) -> list[ModelOutput]:
        """The `outputs`, which tell their kind of targets by all of the `training_rows`."""
        rows = self.training_rows
        return [with_more_targets(self.step, o, rows) if rows else o for o in self.outputs]

    @_measured
    def labels(self) -> list[Labels]:
        rows = self.training_rows
        return (
            find_labels(self.step, self.outputs_with_data, rows, self.held_out_rows) if rows else []
        )

    @_measured
    def scorer(self) -> Scorer:
        return Scorer(
            self.step,
            self.outputs_with_data,
            self.training_rows,
            self.held_out_rows,
            not self.history,
        )

    @_measured
    def results(self) -> list[Result]:
        """Empty while it is too early to judge, or if the outputs cannot be scored."""
        if not self.is_settled or self.has_bad_batch:
            return []
        return self.scorer.results(held_out_only=not (self.is_trained or self.has_learned))

    @property
    def scores(self) -> tuple[Score, ...]:
        # The losses of a GAN's networks compare nothing that the user would call a result.
        return () if len(self.step.recording.optimizers) > 1 else scores_of(self.results)

    @property
    def logs(self) -> dict[str, list[float]]:
        if self.history:
            return self.history.logs
        last_fit = getattr(self.model, "history", None) if self.is_trained else None
        return copy.deepcopy(getattr(last_fit, "history", {}))

    # Other weights, and training

    @functools.cached_property
    def _fresh_weights(self) -> Values | None:
        if self.is_fine_tuning:  # Fresh weights in place of pretrained ones make another model.
            return None
        try:
            return fresh_values(self.model)
        except CannotClone as error:
            self.gaps.append(f"{error} So nothing was compared with fresh weights.")
            return None

    @functools.cached_property
    def initial(self) -> "Evidence | None":
        if not self.is_trained or self._fresh_weights is None:
            return None
        same = {"history": self.history, "labels": self.labels}
        other = {
            "_weights": self._fresh_weights,
            "steps": 0,
            "suspects": [],
            "pretrained_layers": self.pretrained_layers,
        }
        return evidence_of(self.model, self.sample, **same, **other)

    @property
    def is_trial_pending(self) -> bool:
        return bool(self._trial_steps) and "trial" not in vars(self)

    @functools.cached_property
    def trial(self) -> Trial | None:
        if not self._trial_steps:
            return None
        if self.has_bad_data or self.step.has_invalid_labels:
            reason = "the data must be fixed first"
        elif self.updates.optimizer is None:
            reason = "the model was compiled without an optimizer"
        elif self.unknown_weights:
            reason = "the model must be compiled again first"
        elif is_distributed(self.model):
            reason = "that needs a model that is built outside its `tf.distribute` scope"
        else:
            batches, is_trained = self.sample.trial_batches(self._trial_steps), self.is_trained
            has_rivals = self.loss is None and len(self.step.recording.optimizers) > 1
            rivals = "the step has several losses, which may work against each other" * has_rivals
            scorer, _ = self.scorer, self.pretrained_layers  # These are about the present weights.
            with contextlib.suppress(NoLoss), trial_run(self.model, batches[0]) as runner:
                progress = Progress(self._trial_steps, self._verbose, TYPICAL_RUNS)
                on_step = self.on_trial_step or progress.add
                trial = Trial(runner, self.updates.optimizer, batches, self._trial_steps, on_step)
                trial.begins_lower = self._begins_lower
                trial.run_own_rate(
                    scorer.scores_anew, lambda own: rivals or self._why_one_rate(own)
                )
                if not trial.why_one_rate:
                    trial.run_other_rates(is_trained, lambda: self._fresh_weights)
                progress.finish()
                return trial
            reason = "the step shows no loss to judge it by"
        self.gaps.append(f"No trial was run, as {reason}.")
        return None


@contextlib.contextmanager
def at_scheduled_rate(evidence: Evidence) -> Iterator[None]:
    """Gives an untrained model, for a while, the first rate that a scheduler callback would set."""
    rate, rates = rate_variable(evidence.model), []
    if evidence.fit and rate is not None and not evidence.is_trained:
        rates = vars(evidence)["planned_rates"] = evidence.fit.scheduled_rates(
            evidence.model, float(rate.numpy())
        )
    with holding([(rate, np.float32(rates[0]))] if rates else []):
        yield


def shortened_trial(
    evidence: Evidence, why_one_rate: WhyOneRate, begins_lower: bool = False
) -> Trial | None:
    """Runs the evidence's `trial`, which may end after the model's own rate."""
    vars(evidence).update(_why_one_rate=why_one_rate, _begins_lower=begins_lower)
    return evidence.trial


def evidence_of(model: keras.Model, sample: Sample, **known: Any) -> Evidence:
    """The evidence of a batch at hand. The fields in `known` are given, and not measured."""
    evidence = Evidence.__new__(Evidence)
    vars(evidence).update(model=model, sample=sample, gaps=[], **{"constants": {}, **known})
    return evidence


@contextlib.contextmanager
def weights_in_place(evidence: Evidence) -> Iterator[None]:
    """Gives the model, for a while, the fresh weights that an `initial` evidence is about."""
    weights = vars(evidence).pop("_weights", [])  # So that a nested use has nothing to swap.
    try:
        with holding(weights) if weights else contextlib.nullcontext():
            yield
    finally:
        vars(evidence)["_weights"] = weights
