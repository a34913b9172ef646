"""What a trial's runs at other rates show."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from keras_gradcb._diagnosis.checks._optimizer_advice import scale_rate
from keras_gradcb._diagnosis.checks.learning_rate.fine_tuning import pretrained_step
from keras_gradcb._diagnosis.checks.learning_rate.steps import (
    EXTREMELY_HIGH,
    EXTREMELY_LOW,
    PLAIN_RMS,
    plain_step,
    rate_finding,
    weigh,
)
from keras_gradcb._diagnosis.evidence import Evidence, Trial, safest
from keras_gradcb._diagnosis.evidence.evidence import shortened_trial
from keras_gradcb._diagnosis.evidence.trial import WIDE_GAP
from keras_gradcb._diagnosis.ranking import Ranking, placed_by, serious
from keras_gradcb._diagnosis.records import Finding, TrialRecord

SLOWISH, SLOW, STALLED = 1_000, 5_000, 20_000  # Steps that the model's own rate would need.
MASTERED = 0.8  # A trial run with this score shows that the scale of the data does no harm.
FAR_LOWER = 6  # A ratio of two last losses.
WORTHWHILE, MUCH_LOWER, ABSURD_RATE = 0.1, 4, 0.2


def run_trial(ranking: Ranking, evidence: Evidence) -> Trial | None:
    """Runs the trial once. It skips other rates if another fault would be blamed anyway."""
    if not evidence.is_trial_pending:
        return evidence.trial
    if ranking.has_problem("loss_mismatch"):
        return shortened_trial(evidence, lambda _: "the loss must be fixed first")
    # A warning needs other rates to confirm it, unless its fix is going to be tried.
    is_warned = any(cause.kind == "unscaled" for cause in serious(ranking.causes))
    is_unscaled = ranking.has_problem("unscaled") or (is_warned and evidence.tries_fixes)
    why = ""
    if ranking.has_problem_besides("learning_rate", "unscaled"):
        why = "another problem must be fixed first"
    elif (
        is_unscaled
        and evidence.updates.optimizer
        and EXTREMELY_LOW <= plain_step(evidence) <= EXTREMELY_HIGH
    ):
        why = "the data must be scaled first"
    step, safe = pretrained_step(evidence)
    return shortened_trial(evidence, lambda own: "" if own.has_learned else why, step > safe)


def _weigh_trial(ranking: Ranking, evidence: Evidence, found: Iterable[Finding]) -> None:
    """A model that learns as it is outranks a guess about its rate or its data, but not damage."""
    trial = run_trial(ranking, evidence)
    if not (trial and trial.search):
        return
    runs = _runs_to_judge(evidence, trial)
    if runs[0].has_learned and not serious(ranking.damage):
        ranking.causes = [cause for cause in ranking.causes if cause.kind != "learning_rate"]
        if runs[0].score > MASTERED and not runs[0].fresh and not serious(ranking.symptoms):
            ranking.causes = [
                replace(cause, severity="note") if cause.kind == "unscaled" else cause
                for cause in ranking.causes
            ]
    weigh(ranking, evidence, found, too_high=min(runs, key=lambda r: r.loss_after).factor < 1)


@placed_by(_weigh_trial)
def in_trial(evidence: Evidence) -> Iterator[Finding]:
    if (trial := evidence.trial) and trial.search and not trial.only_memorizes:
        yield from _better_rate(evidence, trial, _runs_to_judge(evidence, trial))


def _runs_to_judge(evidence: Evidence, trial: Trial) -> Sequence[TrialRecord]:
    """Trained weights can hide a wrong rate that fresh ones show."""
    shows_when_fresh = len(trial.fresh) > 1 and any(_better_rate(evidence, trial, trial.fresh))
    return trial.fresh if shows_when_fresh else trial.search


def advised_factor(evidence: Evidence) -> float | None:
    """By how much the trial would multiply the rate."""
    trial = evidence.trial
    found = trial and trial.search and _best_run(evidence, trial, _runs_to_judge(evidence, trial))
    return found[0].factor if found else None


def _best_run(
    evidence: Evidence, trial: Trial, runs: Sequence[TrialRecord]
) -> tuple[TrialRecord, str, str] | None:
    """A run at a better rate, a verdict on the model's own, and how severe that is."""
    own, working = runs[0], [run for run in runs if run.has_learned and run.fall > 0]
    if not working:
        return None
    best = safest(working)
    if own.loss_after - best.loss_after < WORTHWHILE * abs(own.loss_after) and not own.has_risen:
        return None
    # A model that has learned has little left to fall.
    may_be_done = evidence.has_learned or evidence.is_trained and evidence.error is None
    lags = own.score < best.score / 2 or own.fall < best.fall / 2 and not may_be_done
    if best.factor < 1 and own.loss_after > best.loss_after and lags:
        verdict, severity = "far too high", "warning" if own in working else "problem"
    elif best.factor > 1 and (low := _how_low(evidence, trial, own, working, may_be_done)):
        verdict, severity = "low" if low == "note" else "far too low", low
        # The fastest rate is next to one that diverges, which smaller batches bring nearer.
        higher = [run for run in working if run.factor > 1]
        best = safest([run for run in higher if not _is_absurd(evidence, run)] or higher, near=0.6)
    else:
        return None
    return best, verdict, severity


def _better_rate(
    evidence: Evidence, trial: Trial, runs: Sequence[TrialRecord]
) -> Iterator[Finding]:
    if not (found := _best_run(evidence, trial, runs)):
        return
    own, (best, verdict, severity) = runs[0], found
    outcomes = (
        f"In a trial of {trial.steps} steps{' from fresh weights' if own.fresh else ''}, the loss "
        f"{own.outcome} at its own {own.learning_rate:.2g}, and {best.outcome} at "
        f"{best.learning_rate:.2g}."
    )
    step, safe = pretrained_step(evidence)
    if best.factor > 1 and best.factor * step > safe:
        return
    if best.factor > 1 and _is_absurd(evidence, best):
        message = f"Only an absurd rate learns, so the weights have to grow very large. {outcomes}"
        fix = "Keep the rate. Look for inputs that were divided twice, or for large targets."
        yield Finding("unscaled", "note" if severity == "note" else "warning", None, message, fix)
        return
    message = f"The learning rate is {verdict}. {outcomes}"
    if best.factor < 1 and trial.is_stuck and evidence.is_trained:
        message += " The model has already diverged: from the present weights no rate helped."
    fix = scale_rate(evidence, best.factor, best.learning_rate)
    if own.fresh:
        fix += " Build the model again first, for fresh weights."
    yield rate_finding(severity, message, fix)


def _is_absurd(evidence: Evidence, run: TrialRecord) -> bool:
    step = run.factor * evidence.updates.size(PLAIN_RMS, PLAIN_RMS)
    return step > ABSURD_RATE and not evidence.updates.is_sgd


def _how_low(
    evidence: Evidence,
    trial: Trial,
    own: TrialRecord,
    working: list[TrialRecord],
    may_be_done: bool,
) -> str | None:
    """The severity of a rate that higher ones beat, if it is worth a finding."""
    best, accumulated = safest(working), evidence.updates.optimizer.gradient_accumulation_steps
    if evidence.updates.warms_up:
        return None
    # A tenth of the rate takes about ten times the steps, and a slow fall goes on as slowly.
    pace = best.fall / own.fall if own.fall > 0 else best.factor
    slower = max(min(run.factor for run in working), min(pace, best.factor))
    needed = slower * trial.steps / (accumulated or 1)
    if needed > SLOW and not own.has_learned:
        return "warning" if needed < STALLED else "problem"
    lowest = min((r.loss_after for r in working if trial.can_judge(r.factor)), default=math.inf)
    if not own.loss_after > MUCH_LOWER * lowest > 0 or may_be_done and not own.fresh:
        return None
    if own.fall > best.fall / 3:  # It is on its way, and only a gap that is still wide is news.
        is_wide = own.loss_after - lowest > WIDE_GAP * own.loss_before
        return "note" if is_wide and own.loss_after > FAR_LOWER * lowest else None
    planned = evidence.fit.steps if evidence.fit else 0
    is_slow = needed > SLOWISH or own.loss_after > FAR_LOWER * lowest
    return "warning" if is_slow and needed > planned else "note"
