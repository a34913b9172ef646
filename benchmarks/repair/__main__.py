"""Repairs faulty programs, trains the results in full, and compares them with a person's fixes.

Each line has the test scores of the faulty program, the repaired one and the person's, as the share
of the way from a constant to a perfect model. A repair counts if it gains 70% of what the person
did. The fixed program is also given to `repair`, which should leave it unchanged.
"""

import argparse
import importlib
import statistics
import warnings
from collections import Counter
from unittest.mock import patch

import keras

import keras_gradcb as gradcb
from keras_gradcb._analysis.progress import Progress

from ..diagnosis import whole_runs
from . import adapted
from .parts import PAIRS, steps_in
from .scoring import tasks_of, trained_score

COLLECTIONS = "pairs", "reports", "later", "last", "several_faults", "unseen", "examples"
TRIAL_STEPS, ENOUGH = 200, 0.7
WORSE, CLEAR_GAIN = 0.03, 0.05  # A smaller difference between two scores is taken for noise.


def programs(collection):
    if collection == "pairs":
        return adapted.diagnosis_pairs()
    if collection in whole_runs.COLLECTIONS:
        return adapted.failed_runs(collection)
    importlib.import_module(f"{__package__}.{collection}")
    return PAIRS[collection].items()


def repaired(model, arguments, verbose):
    """The repair, and its training steps over `trial_steps`."""
    with patch.object(Progress, "add", autospec=True) as add:
        result = gradcb.repair(model, **arguments | {"verbose": 0}, trial_steps=TRIAL_STEPS)
    if verbose:
        print(result, end="\n\n")
    return result, steps_in(add) / TRIAL_STEPS


def score_pairs(chosen, verbose, skips_fixed):
    tally, costs = Counter(), []
    for name, pair in chosen:
        model, arguments, test = pair.make(fixed=True)
        tasks = pair.tasks or tasks_of(test[1])
        changed = [] if skips_fixed else repaired(model, arguments, verbose)[0].changes
        person = trained_score(*pair.make(fixed=True), tasks)
        faulty = trained_score(*pair.make(fixed=False), tasks)
        model, arguments, test = pair.make(fixed=False)
        result, cost = repaired(model, arguments, verbose)
        ours = faulty
        if result.changes:
            ours = trained_score(result.model, result.fit_arguments, test, tasks)
        verdict = "repaired" if ours - faulty >= ENOUGH * (person - faulty) else "missed"
        verdict = verdict if person - faulty > CLEAR_GAIN else "no gain"
        verdict = "WORSE" if ours < faulty - WORSE else verdict
        tally.update([verdict, *["fix changed"] * bool(changed)])
        costs.append(cost)
        kinds = ", ".join(change.finding.kind for change in result.changes) or "-"
        kinds += "".join(f" | FIX CHANGED: {change.finding.kind}" for change in changed)
        scores = f"{faulty:6.2f}{ours:6.2f}{person:6.2f}"
        print(f"{name:41}{verdict:9}{scores}{cost:5.1f}x  {kinds}", flush=True)
    print(dict(tally), f"steps: median {statistics.median(costs):.1f}x, most {max(costs):.1f}x")


def score_healthy(names, verbose):
    changed = []
    for name, run in whole_runs.programs("examples", names):
        result, cost = repaired(*run.make(), verbose)
        changed.append(bool(result.changes))
        print(f"{name:40}{cost:5.1f}x", *(c.finding.kind for c in result.changes), flush=True)
    print(f"{sum(changed)} of {len(changed)} healthy programs were changed")


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.repair", description=__doc__)
    parser.add_argument("collection", choices=COLLECTIONS)
    parser.add_argument("names", nargs="*", help="the ones to score; by default all")
    parser.add_argument("--verbose", action="store_true", help="print each repair")
    parser.add_argument("--faulty-only", action="store_true", help="do not repair the fixed ones")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    print(keras.backend.backend())
    if options.collection == "examples":
        return score_healthy(options.names, options.verbose)
    chosen = (
        each
        for each in programs(options.collection)
        if each[0] in options.names or not options.names
    )
    return score_pairs(chosen, options.verbose, options.faulty_only)


if __name__ == "__main__":
    main()
