"""Has the trial of `diagnose` try the fixes that `repair` would, and adds the result to advice."""

import dataclasses
from typing import Any

from keras_gradcb._analysis.progress import Progress
from keras_gradcb._diagnosis.checks import learning_rate, no_signal
from keras_gradcb._diagnosis.evidence import Evidence, at_scheduled_rate
from keras_gradcb._diagnosis.ranking import is_from
from keras_gradcb._diagnosis.records import Finding
from keras_gradcb._diagnosis.repair.program import lead_of, sparing, why_not_copied
from keras_gradcb._diagnosis.repair.search import Search
from keras_gradcb._utils.names import described


def can_try_fixes(evidence: Evidence, steps: int) -> bool:
    fit = evidence.fit
    if steps < no_signal.FEWEST_STEPS or not fit:
        return False
    is_one_shot = any(each.is_one_shot for each in (fit.training, fit.validation) if each)
    return not (is_one_shot or why_not_copied(evidence.model))


def with_tried_fix(
    evidence: Evidence, finding: Finding, arguments: dict, steps: int, verbose: Any
) -> Finding:
    with at_scheduled_rate(evidence):
        lead = lead_of(evidence, finding)
        # A rate from the search has been tried, and is the one that `repair` takes.
        if is_from(learning_rate.in_trial, evidence, finding):
            return finding
    if not any(fix.affects_training and not fix.by_hand for fix in lead.fixes):
        return finding
    progress = Progress(steps, verbose, runs=2)
    try:
        with sparing(evidence.model):
            search = Search(evidence, arguments, steps, progress.add)
            lead = next(
                (each for each in search.first.known or () if each.finding == finding), lead
            )
            step, has_helped = search.best_step(search.first, lead, search.first)
    except Exception as error:  # The finding holds even if the model cannot be copied.
        evidence.gaps.append(f"No fix was tried, as that raised {described(error)}.")
        return finding
    finally:
        progress.finish()
    if not (change := step.change if step else next(reversed(search.rejected), None)):
        return finding
    verdict = "`repair` gives the code."
    if not has_helped:
        change = dataclasses.replace(change, note=change.note or "That alone is no clear gain.")
        verdict = "`repair` also tries one fix after another."
    elif evidence.trial and evidence.trial.why_one_rate and not evidence.trial.runs[0].has_learned:
        # The model learned nothing as it is, and this confirms the cause in place of other rates.
        finding = dataclasses.replace(finding, severity="problem")
    advice = f"{finding.advice} Tried on a copy: {change.summary}. {change.outcome} {verdict}"
    return dataclasses.replace(finding, advice=advice)
