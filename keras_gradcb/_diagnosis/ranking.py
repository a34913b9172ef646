"""Puts findings in order: the most severe first, and causes before their effects.

This file names no kind of finding. What depends on a kind is declared in that kind's file:

- `LEADS_TO` lists the kinds of symptom that a cause can lead to. It is as severe as the worst.
- `CONFIRMED_BY` lists the kinds that make a note of it as severe as they are.
- `MAY_BE_CHANCE` has a symptom checked again, after repeats of the step with new random draws.
- `MAY_PASS` says that a finding after the start of a fit need not hold at its end.
- `fixes(evidence, finding)` yields the changes that may fix a finding, the likeliest first.
- `@only_if(condition)` skips a check for causes if the findings so far make it pointless.
- `@placed_by(function)` lets a check for causes weigh its findings against those so far. A
  check may have both.
"""

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from types import ModuleType

from keras_gradcb._diagnosis.evidence import Evidence, LayerGraph, Node
from keras_gradcb._diagnosis.records import SEVERITIES, Check, Finding

_EXPLAINED = "Fresh weights do not show this. Fix the cause above, and start from fresh ones."
_UNEXPLAINED = (
    "Fresh weights do not show this, so training brought it about. To see how, start again with "
    "GradientDiagnosis and GradientNaNCheck among the callbacks, or give `diagnose` `trial_steps`."
)


@dataclasses.dataclass
class Ranking:
    """The findings so far.

    Attributes:
        causes: Choices of the user's, such as the data, the loss and the learning rate.
        symptoms: What goes wrong inside the layers, even with the initial weights.
        damage: What goes wrong inside the layers only since training.
    """

    causes: list[Finding]
    symptoms: list[Finding]
    damage: list[Finding] = dataclasses.field(default_factory=list)

    def add(self, check: Check, evidence: Evidence) -> None:
        """Runs a check for causes. It is a generator, so it measures nothing until it is read."""
        if not getattr(check, "condition", lambda _: True)(self):
            return
        if place := getattr(check, "place", None):
            place(self, evidence, check(evidence))
        else:
            self.causes += check(evidence)

    def has_problem(self, kind: str) -> bool:
        return any(f.kind == kind and f.severity == "problem" for f in self.causes)

    def has_cause(self, *kinds: str) -> bool:
        """Whether a cause of one of these kinds is a problem or a warning."""
        return any(cause.kind in kinds for cause in serious(self.causes))

    def has_problem_besides(self, *kinds: str) -> bool:
        """Whether there is a problem that is not of these kinds, and may not be their effect."""
        found = self.causes if self.has_cause(*kinds) else [*self.causes, *self.symptoms]
        return any(f.severity == "problem" and f.kind not in kinds for f in found)

    def compared_with(self, initial: "Ranking", has_learned: bool) -> "Ranking":
        """After a failed fit, one step shows the damage and not its cause. What is wrong with the
        initial weights too is the cause, and the rest has followed from training."""
        present = {_identity(finding): finding for finding in self.symptoms}
        symptoms = []
        for finding in serious(initial.symptoms):
            if same := present.pop(_identity(finding), None):
                symptoms.append(replace(same, advice=finding.advice))
            elif not has_learned:
                message = f"With fresh weights: {finding.message[0].lower()}{finding.message[1:]}"
                symptoms.append(replace(finding, message=message))
        earlier = [] if has_learned else initial.causes
        return Ranking([*earlier, *not_among(earlier, self.causes)], symptoms, [*present.values()])

    def in_order(self, kinds: Mapping[str, ModuleType], own: Sequence[Finding]) -> list[Finding]:
        """`kinds` has each kind's file. The findings of the user's `own` checks stay unchanged."""
        causes = [self._with_its_effects(cause, kinds.get(cause.kind)) for cause in self.causes]
        tip = _EXPLAINED if serious([*causes, *self.symptoms]) else _UNEXPLAINED
        damage = [f if f.severity == "note" else replace(f, advice=tip) for f in self.damage]
        return sorted(dict.fromkeys([*causes, *own, *self.symptoms, *damage]), key=_rank)

    def _with_its_effects(self, cause: Finding, file: ModuleType | None) -> Finding:
        if cause.severity == "note":
            kinds, found = getattr(file, "CONFIRMED_BY", ()), [*self.symptoms, *self.damage]
            return as_severe_as(cause, [f for f in found if f.kind in kinds])
        effects = [f for f in self.symptoms if f.kind in getattr(file, "LEADS_TO", ())]
        return as_severe_as(cause, [*effects, *self.damage])


Placement = Callable[[Ranking, Evidence, Iterable[Finding]], None]


def placed_by(place: Placement) -> Callable[[Check], Check]:
    """Declares the function that puts a check's findings among the causes. By default they are
    appended."""

    def declare(check: Check) -> Check:
        vars(check)["place"] = place
        return check

    return declare


def only_if(condition: Callable[[Ranking], bool]) -> Callable[[Check], Check]:
    """Declares that a check for causes runs only if the findings so far meet a condition."""

    def declare(check: Check) -> Check:
        vars(check)["condition"] = condition
        return check

    return declare


def one_per_path(graph: LayerGraph, symptoms: Iterable[Finding]) -> list[Finding]:
    """Keeps the most severe, and among equals the first, of the symptoms on one path.

    A fault disturbs every measurement before and after it, so what else is seen there is its
    effect. Faults on separate branches each keep their finding.
    """
    kept: list[tuple[Finding, set[Node]]] = []
    for finding in sorted(symptoms, key=_rank):
        calls = {node for node in graph.nodes if node.path == finding.layer}
        hiders = (other for other, path in kept if calls & path)
        if not any(other.severity == "problem" or other.kind == finding.kind for other in hiders):
            kept.append((finding, calls.union(*(n.ancestors() | n.descendants() for n in calls))))
    return [finding for finding, _ in kept]


def serious(findings: Iterable[Finding]) -> list[Finding]:
    """The problems and warnings."""
    return [finding for finding in findings if finding.severity != "note"]


def as_severe_as(cause: Finding, effects: Sequence[Finding]) -> Finding:
    return replace(cause, severity=min([cause, *effects], key=_rank).severity)


def not_among(known: Iterable[Finding], findings: Iterable[Finding]) -> list[Finding]:
    """The findings that are new in their kind or their layer."""
    places = set(map(_identity, known))
    return [finding for finding in findings if _identity(finding) not in places]


def is_from(check: Check, evidence: Evidence, finding: Finding) -> bool:
    """Whether this check reports the finding. Ranking may have changed its severity and advice."""
    return any(other.message == finding.message for other in check(evidence))


def _identity(finding: Finding) -> tuple[str, str | None]:
    return finding.kind, finding.layer


def _rank(finding: Finding) -> int:
    return SEVERITIES.index(finding.severity)
