"""Diagnoses a model once, or again and again during a fit."""

import copy
from collections.abc import Sequence
from typing import Any

import keras

from keras_gradcb._diagnosis.checklist import Checklist
from keras_gradcb._diagnosis.evidence import Evidence, FitHistory, Sample, evidence_of
from keras_gradcb._diagnosis.ranking import Ranking
from keras_gradcb._diagnosis.records import Check
from keras_gradcb._diagnosis.report.result import Diagnosis
from keras_gradcb._step import Batch
from keras_gradcb._utils.names import count


def diagnose(
    model: keras.Model,
    x: Any,
    y: Any = None,
    *,
    sample_weight: Any = None,
    batch_size: int = 128,
    trial_steps: int = 0,
    checks: Sequence[Check] = (),
    ignore: Sequence[str] = (),
) -> Diagnosis:
    """Says what keeps a model from training, before or after a failed fit, and changes nothing.

    Args:
        model: A compiled model. If it has its own `train_step`, that step is examined.
        x: Inputs, in any form that `fit` takes. In pandas data, `pd.NA` and `None` count as NaN.
            An array that holds text is not searched for it.
        y: Targets, as in `fit`.
        sample_weight: Weights of the rows, as in `fit`.
        batch_size: The most rows of arrays to put in a batch. A large model gets fewer, down to
            16. Datasets, generators and loaders keep their own batches.
        trial_steps: Also makes trial runs of up to this many steps at a few learning rates, and
            then puts everything back. That finds a wrong rate, and labels that do not belong to
            their inputs. 200 suits most models. Each run shows a progress bar, and the same
            model and data give the same trial.
        checks: Checks of your own, to run after the built-in ones. Each is a function that takes
            an `Evidence` and yields `Finding`s.
        ignore: Kinds of finding to leave out, such as `["dead"]`. What such a finding would have
            hidden may then be reported. An unknown kind is an error, unless you give `checks`.

    Returns:
        A `Diagnosis`. Shapes that Keras refuses raise Keras' own error instead.

    Example:

    >>> hidden = [keras.layers.Dense(32, "sigmoid") for _ in range(12)]
    >>> model = keras.Sequential([keras.Input([4]), *hidden, keras.layers.Dense(1)])
    >>> model.compile("sgd", "mse")
    >>> diagnosis = diagnose(model, np.random.rand(64, 4), np.random.rand(64, 1))
    >>> diagnosis.healthy, diagnosis.findings[0].kind
    (False, 'vanishing')
    """
    checklist = Checklist(checks, ignore)
    evidence = Evidence(
        model, x, y, sample_weight=sample_weight, batch_size=batch_size, trial_steps=trial_steps
    )
    findings = checklist.findings(evidence)
    has_wrong_loss = any(f.kind == "loss_mismatch" and f.severity == "problem" for f in findings)
    trial = evidence.shortest_trial if has_wrong_loss else evidence.trial
    scope = f"Looked at one training step on {evidence.sample.scope}."
    return Diagnosis(
        model.name,
        evidence.loss,
        tuple(findings),
        evidence.layers,
        tuple(trial.runs) if trial else (),
        " ".join([scope, *evidence.gaps, *([trial.summary()] if trial else []), *checklist.gaps]),
        _wanted_a_trial=trial_steps > 0,
    )


class FitDiagnoser:
    """Diagnoses a model during one fit, with that fit's `history` as further evidence."""

    def __init__(self) -> None:
        self.history = FitHistory()
        # How the fit began, if that was with untrained weights. Fresh ones stand in otherwise.
        self._initial: Evidence | None = None
        self._initial_ranking: Ranking | None = None

    def diagnose(self, model: keras.Model, batch: Batch, checklist: Checklist) -> Diagnosis:
        known = {"initial": self._initial} if self._initial else {}
        history = copy.deepcopy(self.history)  # So that no check can change it.
        evidence = evidence_of(model, Sample(batch), history=history, compiles=False, **known)
        if self.history.kernels is None:
            self.history.begin(model, evidence.learning_rate, evidence.is_trained)
        if self.history.began_untrained and not self._initial:
            self._initial, self._initial_ranking = evidence, checklist.rank_step(evidence)
            # These are compared later, so they are read before training changes the weights.
            _ = evidence.kernel_sizes, evidence.terms
        findings = checklist.findings(evidence, self._initial_ranking)
        scope = (
            f"Looked at one training step on the fit's first batch, of "
            f"{count(evidence.sample.size, 'row')}, and at the loss of "
            f"{count(self.history.steps, 'step')}."
        )
        scope = " ".join([scope, *evidence.gaps, *checklist.gaps])
        return Diagnosis(model.name, evidence.loss, tuple(findings), evidence.layers, scope=scope)
