"""Runs the built-in checks and the user's own."""

import importlib
import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from keras_gradcb._analysis.saved_state import assign, preserving
from keras_gradcb._backend import backend
from keras_gradcb._diagnosis import checks as built_in
from keras_gradcb._diagnosis.checks.learning_rate.trials import run_trial
from keras_gradcb._diagnosis.evidence import Evidence, weights_in_place
from keras_gradcb._diagnosis.ranking import Ranking, one_per_path, serious
from keras_gradcb._diagnosis.records import Check, Finding
from keras_gradcb._step import ModelState
from keras_gradcb._utils import arguments
from keras_gradcb._utils.names import described

_NAMES = [*built_in.CAUSES_IN_A_STEP, *built_in.CAUSES_IN_A_RUN, *built_in.SYMPTOMS]
KINDS = {
    kind: importlib.import_module(f"{built_in.__name__}.{kind}")
    for kind, _ in (name.split(".") for name in [*_NAMES, *built_in.SYMPTOMS_OF_NAN])
}
_MAY_BE_CHANCE = [kind for kind, file in KINDS.items() if getattr(file, "MAY_BE_CHANCE", False)]


class Checklist:
    """The checks of one diagnosis. It takes the `checks` and `ignore` of `diagnose`."""

    def __init__(self, checks: Any, ignore: Any) -> None:
        self._own, self._ignored = _as_tuple(checks), _as_tuple(ignore)
        if not all(map(callable, self._own)):
            raise TypeError(arguments.rejection("checks", "a list of functions", checks))
        if not all(isinstance(kind, str) for kind in self._ignored):
            raise TypeError(arguments.rejection("ignore", "a list of kinds, as strings", ignore))
        # The kinds that a user's checks report are not known until they have run.
        if not self._own and not KINDS.keys() >= set(self._ignored):
            raise ValueError(arguments.rejection("ignore", f"a list from {list(KINDS)}", ignore))
        self.gaps = [f"Ignored: {', '.join(self._ignored)}."] if self._ignored else []

    def rank_step(self, evidence: Evidence) -> Ranking:
        """What one step shows, with the weights that the evidence is about."""
        with weights_in_place(evidence):
            ranking = Ranking([], self._symptoms(evidence))
            # Repeating the step is slow, so it is done only for a finding that would be shown.
            if any(f.kind in _MAY_BE_CHANCE for f in serious(ranking.symptoms)):
                ranking.symptoms = self._symptoms(evidence.repeated)
            for check in self._built_in(built_in.CAUSES_IN_A_STEP):
                _add(ranking, check, evidence)
        return ranking

    def findings(self, evidence: Evidence, initial: Ranking | None = None) -> list[Finding]:
        """`initial` is the `rank_step` of `evidence.initial`, if that was made earlier."""
        ranking = self.rank_step(evidence)
        has_learned = evidence.has_learned
        if initial and evidence.is_trained:  # What the fit began with may show in inference alone.
            has_learned &= all(score.beats_constant for score in evidence.scores)
        is_stuck = evidence.error is not None and not has_learned
        has_failed = (is_stuck or serious(ranking.symptoms)) and not evidence.has_bad_data
        if has_failed and evidence.initial:
            initial = initial or self.rank_step(evidence.initial)
            ranking = ranking.compared_with(initial, has_learned)
        for check in self._built_in(built_in.CAUSES_IN_A_RUN):
            _add(ranking, check, evidence)
        run_trial(ranking, evidence)  # In case the check that does so is ignored.
        own = [f for check in self._own for f in _run_users_check(check, evidence)]
        return ranking.in_order(KINDS, [f for f in own if f.kind not in self._ignored])

    def _symptoms(self, evidence: Evidence) -> list[Finding]:
        names = built_in.SYMPTOMS_OF_NAN if evidence.origin else built_in.SYMPTOMS
        found = [finding for check in self._built_in(names) for finding in check(evidence)]
        return found[:1] if evidence.origin else one_per_path(evidence.graph, found)

    def _built_in(self, names: Sequence[str]) -> Iterator[Check]:
        for kind, function in (name.split(".") for name in names):
            if kind not in self._ignored:
                yield getattr(KINDS[kind], function)


def _add(ranking: Ranking, check: Check, evidence: Evidence) -> None:
    try:
        ranking.add(check, evidence)
    except Exception as error:
        if not evidence.history:
            raise
        # A fit is worth more than its diagnosis.
        kind = check.__module__.removeprefix(f"{built_in.__name__}.").partition(".")[0]
        evidence.gaps.append(gap := f"A check for `{kind}` failed with {described(error)}.")
        warnings.warn(f"{gap} Training goes on.", stacklevel=2)


def _run_users_check(check: Check, evidence: Evidence) -> tuple[Finding, ...]:
    name = getattr(check, "__name__", check)
    variables = ModelState(backend(), evidence.model).everything
    try:
        # It may call the model, which moves seeds and batch statistics.
        with preserving(evidence.model, variables):
            if backend().is_stateless:  # JAX's `predict` deletes the arrays that it is given.
                assign((variable, backend().copy(variable)) for variable in variables)
            findings = _as_tuple(check(evidence))
        if not all(isinstance(finding, Finding) for finding in findings):
            raise TypeError(f"The check `{name}` must yield `Finding`s. Received: {findings!r}")
    except Exception as error:
        if not (evidence.history and evidence.history.steps):
            raise
        # Raising now would lose what the fit has trained so far.
        warnings.warn(f"The check `{name}` failed, and training goes on: {error!r}", stacklevel=2)
        return ()
    return findings


def _as_tuple(value: Any) -> tuple[Any, ...]:
    """Takes one item for a list of it, and `None` for an empty one."""
    if isinstance(value, Iterable) and not isinstance(value, str):
        return tuple(value)
    return () if value is None else (value,)
