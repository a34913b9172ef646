"""Diagnoses a model again and again during one fit."""

import copy
import functools
from collections.abc import Callable
from typing import Any

import keras

from keras_gradcb._analysis.generators import drawn_in_threads, generator_states, shared_with_data
from keras_gradcb._analysis.rows import NOT_FINITE
from keras_gradcb._diagnosis.checklist import Checklist
from keras_gradcb._diagnosis.evidence import Evidence, FitHistory, Sample, evidence_of
from keras_gradcb._diagnosis.evidence.excerpt import Collector
from keras_gradcb._diagnosis.evidence.fit import FitArguments
from keras_gradcb._diagnosis.evidence.outputs import RANGES
from keras_gradcb._diagnosis.evidence.sample import ArraySample
from keras_gradcb._diagnosis.evidence.updates import rate_variable
from keras_gradcb._diagnosis.ranking import Ranking, serious
from keras_gradcb._diagnosis.records import Finding
from keras_gradcb._diagnosis.repair.program import lead_of, seeded
from keras_gradcb._diagnosis.report import stored
from keras_gradcb._diagnosis.report.result import UNTRAINED, Diagnosis
from keras_gradcb._diagnosis.run import not_checked
from keras_gradcb._step import Batch
from keras_gradcb._utils.names import count

# Before a fit's end, its result is judged only after so many steps. By then batch normalization's
# statistics have caught up at their default momentum, and scoring is cheap beside the training.
SETTLED_STEPS = 1000
_MOST_FIXES = 3


class FitDiagnoser:
    """Diagnoses a model during one fit, with that fit's arguments and `history` as evidence.

    Reading a dataset may move its shuffling on, which would change training. So only arrays are
    read. Of other data, some batches are kept as the fit first trains or validates on them.
    """

    def __init__(self, fit: FitArguments | None = None) -> None:
        self.history, self._fit = FitHistory(), fit
        self.record = ""  # The latest diagnosis, as the log stores it.
        # How the fit began, if that was with untrained weights. Fresh ones stand in otherwise.
        self._initial: Evidence | None = None
        self._initial_ranking: Ranking | None = None
        self._of_data: dict[str, Any] = {}  # Fields of the evidence that training does not change.
        self._bad_rows: list[Evidence] | None = None
        self._constants: dict[str, Any] = {}
        self._collectors: dict[str, Collector] = {}  # By the field that each is to fill.
        self._generator_states = generator_states()
        if not (fit and fit.training.table):
            self._collectors["training_rows"] = Collector()
        if fit and fit.validation and not fit.validation.table:
            self._collectors["held_out_rows"] = Collector()

    def wants(self, field: str, position: int) -> bool:
        """Whether a batch of the `"training_rows"` or the `"held_out_rows"` is to be kept."""
        return field in self._collectors and self._collectors[field].wants(position)

    def keep(self, field: str, position: int, batch: Batch) -> None:
        if self.wants(field, position):
            self._collectors[field].add(position, batch)

    def end_epoch(self, model: keras.Model, logs: dict[str, Any]) -> None:
        if "learning_rate" not in logs and (rate := rate_variable(model)) is not None:
            logs = {**logs, "learning_rate": float(rate.numpy())}
        self.history.add_epoch(logs)
        for field in [field for field, collector in self._collectors.items() if collector.offered]:
            self._of_data[field] = self._collectors.pop(field).excerpt(is_representative=True)

    def diagnose(self, model: keras.Model, batch: Batch, checklist: Checklist) -> Diagnosis:
        with shared_with_data(self._shared_generators):
            return self._diagnose(model, batch, checklist)

    @functools.cached_property
    def _shared_generators(self) -> list[Callable]:
        data = self._fit and self._fit.training
        return drawn_in_threads(data.x, self._generator_states) if data and not data.table else []

    def _diagnose(self, model: keras.Model, batch: Batch, checklist: Checklist) -> Diagnosis:
        evidence = self._evidence(model, Sample(batch))
        if is_first := self._bad_rows is None:
            self._bad_rows = self._search_arrays(evidence)
        if self._bad_rows and (is_first or evidence.origin):  # Or else they are being skipped.
            vars(evidence)["suspects"] = self._bad_rows
        if self.history.kernels is None:
            self.history.begin(model, evidence.learning_rate, evidence.is_trained)
        if self.history.began_untrained and not self._initial:
            self._initial, self._initial_ranking = evidence, checklist.rank_step(evidence)
            # These are compared later, so they are read before training changes the weights.
            _ = evidence.kernel_sizes, evidence.terms, evidence.pretrained_layers
        findings = checklist.findings(evidence, self._initial_ranking)
        if not self._collectors:
            fields = "training_rows", "held_out_rows", "labels"
            self._of_data = {field: getattr(evidence, field) for field in fields}
        steps = count(self.history.steps, "step")
        first = f"the fit's first batch, of {count(evidence.sample.size, 'row')}"
        scope = f"Looked at one training step on {first}, and at the loss of {steps}."
        scope = " ".join([scope, *evidence.gaps, *not_checked(evidence), *checklist.gaps])
        when = "" if evidence.is_trained or evidence.has_learned else UNTRAINED
        found = model.name, evidence.loss, tuple(findings), evidence.layers
        diagnosis = Diagnosis(*found, scope=scope, scores=evidence.scores, _scored_when=when)
        self.record = stored.as_text(diagnosis, self._first_fixes(evidence, findings))
        return diagnosis

    def _search_arrays(self, first: Evidence) -> list[Evidence]:
        """The evidence of a batch with the arrays' NaN or Inf, if that reaches the loss.

        It has the user's numbers for those rows. Once they have spoilt the weights, it is too late.
        """
        if not (self._fit and (table := self._fit.training.table)):
            return []
        if not (first.origin or any(table.find(array, NOT_FINITE) for array in table.arrays)):
            return []
        sample = ArraySample(first.model, self._fit.training, table, first.sample.size)
        evidence = evidence_of(first.model, sample)
        return [each for each in [*evidence.suspects, evidence] if each.has_bad_batch][:1]

    def _first_fixes(self, evidence: Evidence, findings: list[Finding]) -> list[tuple[str, str]]:
        """The summary and the code of a fix for each finding, once training cannot be disturbed."""
        if not (self.history.is_over and self._fit and (worst := serious(findings)[:_MOST_FIXES])):
            return []
        # The code may speak only of the callbacks that the user's program has.
        added = keras.callbacks.History, keras.callbacks.ProgbarLogger
        own = (each for each in self._fit.callbacks if not isinstance(each, added))
        self._fit.callbacks = [each for each in own if not hasattr(each, "is_added")]
        with seeded():
            each = [[f for f in lead_of(evidence, x).fixes if not f.by_hand] for x in worst]
        return [(fixes[0].summary, fixes[0].code) if fixes else ("", "") for fixes in each]

    def _evidence(self, model: keras.Model, sample: Sample) -> Evidence:
        fit, history = self._fit, copy.deepcopy(self.history)  # So that no check can change it.
        known: dict[str, Any] = {"fit": fit, "history": history}
        known["constants"] = self._constants
        if history.is_over:
            self._constants.pop(RANGES, None)
        known["is_settled"] = history.is_over or history.steps >= SETTLED_STEPS
        if self._initial:
            known.update(initial=self._initial, pretrained_layers=self._initial.pretrained_layers)
        known |= dict.fromkeys(self._collectors)
        return evidence_of(model, sample, **known | self._of_data)
