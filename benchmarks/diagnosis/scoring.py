"""Compares what `diagnose` says of each program with its label. Each function is a command."""

import contextlib
import io
from collections import Counter

import keras

import keras_gradcb as gradcb

from . import grid, labels
from .models import COLLECTIONS
from .pairs import PAIRS

# A pair counts only if its fix trains, and clearly better than its fault.
MIN_FIXED_SCORE, MIN_GAIN = 0.5, 0.3
# Shares of the best score that any cell of the grid reaches on the same data.
FAILS_BELOW, WELL_FROM = 0.5, 0.9
FAILED_FIT_STEPS = 100


def score_pairs(names, trial_steps, after_fit, verbose, relabel):
    """Scores `diagnose` on faulty programs and their fixes.

    A fault is found if the first problem or warning is of its kind. A fix is accused by any problem
    or warning. Each line shows those of the fault, of the fault after a fit, and of the fix.
    """

    def alarms(model_and_data):
        return _without_notes(_findings(model_and_data, verbose, trial_steps))

    tally = Counter()
    for name in _chosen(names, PAIRS):
        faulty, fixed = PAIRS[name]
        faulty_score, fixed_score = labels.score(faulty, relabel), labels.score(fixed, relabel)
        if fixed_score <= MIN_FIXED_SCORE or fixed_score - faulty_score <= MIN_GAIN:
            print(f"{name:36}left out: score {faulty_score} and, fixed, {fixed_score}")
            continue
        model_and_data = faulty.make()
        before = after = alarms(model_and_data)
        if after_fit and labels.fit(*model_and_data, FAILED_FIT_STEPS):
            after = alarms(model_and_data)
        of_fix = alarms(fixed.make())
        found, found_after = _starts_with(before, faulty.fault), _starts_with(after, faulty.fault)
        tally.update(pairs=1, found=int(found), accused=int(bool(of_fix)))
        if after_fit:
            tally["found after a fit"] += found_after
        verdict = "ok" if found and found_after and not of_fix else "WRONG"
        columns = " | ".join(map(_listed, (before, after, of_fix)))
        print(f"{name:36}{verdict:6}{faulty.fault}: {columns}", flush=True)
    print(keras.backend.backend(), dict(sorted(tally.items())))


def score_grid(verbose, relabel):
    """Scores `diagnose` on every pairing of last activation, loss and kind of target.

    A pairing that does not train well should get `loss_mismatch` first, and one that does should
    get no problem. The last line counts the severities, by how well the pairing trains.
    """
    scores = {cell: labels.score(cell.program(), relabel) for cell in grid.cells()}
    tally = Counter()
    for cell, score in scores.items():
        best = max(scores[other] for other in scores if other.task_name == cell.task_name)
        if score < FAILS_BELOW * best:
            truth = "fails"
        elif score < WELL_FROM * best:
            truth = "weak"
        else:
            truth = "well"
        program = cell.program()
        alarms = _without_notes(_findings(program.make(), verbose))
        said = alarms[0].severity if _starts_with(alarms, "loss_mismatch") else _listed(alarms)
        tally[f"{truth}: {said}"] += 1
        print(f"{program.name:44}{score:<6}{truth:6}{_listed(alarms)}", flush=True)
    print(keras.backend.backend(), dict(sorted(tally.items())))


def score_models(names, seed, verbose, relabel):
    """Scores `diagnose` on healthy and broken architectures, up to ResNet50.

    A model that trains must have no problem. One that does not must have one, of the planted kind
    if a fault was planted, and after it at most that fault's effect.
    """
    names = _chosen(names, [program.name for each in COLLECTIONS.values() for program in each])
    for title, programs in COLLECTIONS.items():
        tally = Counter()
        for program in programs:
            if program.name not in names:
                continue
            trains = labels.trains(program, relabel)
            findings = _findings(program.make(seed), verbose)
            problems = [finding for finding in findings if finding.severity == "problem"]
            if trains:
                is_right = not problems
                tally.update(healthy=1, accused=int(not is_right))
            else:
                is_right = _names_the_fault(problems, program.fault)
                tally.update(broken=1, named=int(is_right))
            verdict = "ok" if is_right else "WRONG"
            truth = "trains" if trains else f"fails: {program.fault}"
            print(f"{verdict:6}{program.name:28}{truth:22}{_listed(findings)}", flush=True)
        print(
            f"{title} on {keras.backend.backend()}: {tally['named']} of {tally['broken']} broken "
            f"models named, {tally['accused']} of {tally['healthy']} healthy models accused\n"
        )


def _chosen(names, known):
    if unknown := [name for name in names if name not in known]:
        raise SystemExit(f"Unknown: {', '.join(unknown)}. Choose from {', '.join(known)}.")
    return [name for name in known if name in names or not names]


def _findings(model_and_data, verbose, trial_steps=0):
    with contextlib.redirect_stdout(io.StringIO()):  # Trial runs draw progress bars.
        diagnosis = gradcb.diagnose(*model_and_data, trial_steps=trial_steps)
    if verbose:
        print(diagnosis, end="\n\n")
    return diagnosis.findings


def _without_notes(findings):
    return [finding for finding in findings if finding.severity != "note"]


def _starts_with(findings, kind):
    return bool(findings) and findings[0].kind == kind


def _names_the_fault(problems, fault):
    if fault is None:
        return bool(problems)
    return _starts_with(problems, fault) and len(problems) <= 2


def _listed(findings):
    return ", ".join(f"{finding.kind} ({finding.severity})" for finding in findings) or "-"
