"""Repairs a program once."""

import dataclasses
import math
import re
from typing import Any

import keras

from keras_gradcb._analysis.data import check_model
from keras_gradcb._analysis.progress import Progress
from keras_gradcb._diagnosis.evidence import Evidence
from keras_gradcb._diagnosis.evidence.fit import from_lists
from keras_gradcb._diagnosis.fixes import Code, as_code
from keras_gradcb._diagnosis.records import Change, Finding, shown
from keras_gradcb._diagnosis.repair.batches import without_generators
from keras_gradcb._diagnosis.repair.data import batches_for
from keras_gradcb._diagnosis.repair.program import Lead, Program, seeded, sparing, why_not_copied
from keras_gradcb._diagnosis.repair.scores import Comparison
from keras_gradcb._diagnosis.repair.search import Search, Step, any_rows
from keras_gradcb._diagnosis.repair.trial import STEERING, Run, unused
from keras_gradcb._diagnosis.report.repair import Curves, Repair
from keras_gradcb._keras.copying import copy_model
from keras_gradcb._utils import arguments
from keras_gradcb._utils.names import count, described

_TYPICAL_RUNS = 6  # The progress bar expects so many.


def repair(
    model: keras.Model,
    x: Any,
    y: Any = None,
    trial_steps: int = 200,
    verbose: int | str = "auto",
    **fit_arguments: Any,
) -> Repair:
    """Fixes what `diagnose` finds on a copy, and keeps each fix that raises the held-out score.

    Write `repair(model, ...)` in place of `model.fit(...)`, with the same arguments. Your model,
    its optimizer, your arrays and the random generators stay as they are.

    Args:
        model: A compiled model, before its fit or after it.
        x: Inputs, in any form that `fit` takes.
        y: Targets, as in `fit`.
        trial_steps: The length of each trial run. A typical repair makes about five. Raise it
            for a model that takes longer to beat a constant.
        verbose: Whether to show a progress bar, as in `fit`. 0 prints nothing.
        **fit_arguments: Any others of `fit`. Give `epochs`, as some faults depend on the length
            of the fit. Of the `callbacks`, copies of Keras' `EarlyStopping`, `ReduceLROnPlateau`
            and `LearningRateScheduler` take part in the trial runs, and no others are run.

    Returns:
        A `Repair`.

    Example:

    >>> x = np.random.default_rng(0).normal(size=(512, 4))
    >>> model = keras.Sequential([keras.Input([4]), keras.layers.Dense(1, "softmax")])
    >>> model.compile(keras.optimizers.Adam(0.1), "binary_crossentropy")
    >>> result = repair(model, x, 1.0 * (x[:, 0] > 0), epochs=5, verbose=0)
    >>> print(result.changes[0].code)
    model.layers[0].activation = keras.activations.sigmoid
    >>> history = result.model.fit(**result.fit_arguments, verbose=0)
    """
    arguments.integer("trial_steps", trial_steps, 1)
    arguments.choice("verbose", verbose, ("auto", 0, 1, 2))
    check_model(model)
    if reason := why_not_copied(model):
        raise ValueError(f"`repair` needs a copy of the model, and {reason}. Use `diagnose`.")
    given = {"x": x, "y": y, **fit_arguments}
    given |= {
        name: from_lists(given[name]) for name in ("x", "y", "sample_weight") if name in given
    }
    with sparing(model):
        readable, handed_back = without_generators(given, batches_for(trial_steps) + 1)
        with seeded():
            evidence = Program(model, readable).evidence_of(model)
        progress = Progress(trial_steps, verbose, _TYPICAL_RUNS)
        search = Search(evidence, readable, trial_steps, progress.add)
        steps = search.improve()
        last = steps[-1].state if steps else search.first
        findings = list(map(_as_left, last.leads_left()))
        run, before = last.run if steps else last.longer_run or last.run, search.first.run
        if last.times > search.first.times:  # Both sides get as many steps.
            before = search.first.longer() or before
        progress.finish()
        if last.run.error and not (findings or search.why_not):
            message = f"A trial run of the program raised {described(last.run.error)}."
            raise RuntimeError(f"{message} Check that `fit` runs.") from last.run.error
        with seeded():
            repaired = copy_model(last.program.model)
    changes = _with_build_line(evidence, steps)
    final = last.program.arguments | handed_back
    if changes and evidence.is_trained and final.get("callbacks"):
        callbacks = last.program.fit.callbacks
        # These remember the best value of the last fit, which a new loss may never reach.
        kinds = *STEERING, keras.callbacks.ModelCheckpoint
        final["callbacks"] = [unused(each) if type(each) in kinds else each for each in callbacks]
    comparison = Comparison(before.scores, run.scores)
    runs = {"before": before, "after": run} if changes else {"as it is": run}
    curves = {name: _curves(each, comparison) for name, each in runs.items()}
    scope = _scope(search, run, evidence.is_trained)
    return Repair(
        repaired, final, changes, search.rejected, findings, scope, comparison.name, curves
    )


def _as_left(lead: Lead) -> Finding:
    # A repair has made the trial that some advice points to.
    sentences = re.split(r"(?<=\.) (?=[A-Z`])", lead.finding.advice)
    advice = " ".join(each for each in sentences if not each.startswith("`diagnose("))
    if code := next((fix.by_hand for fix in lead.fixes if fix.by_hand), None):
        listed = ", ".join(f"`{line}`" for line in dict.fromkeys(code))
        advice += f" Not tried, as it belongs in a class of your own: {listed}."
    return dataclasses.replace(lead.finding, advice=advice)


def _with_build_line(evidence: Evidence, steps: list[Step]) -> list[Change]:
    """The trial runs had a built model, and the user's script may have none yet."""
    changes = [step.change for step in steps]
    first = next((index for index, step in enumerate(steps) if step.fix.changes_layers), None)
    if first is not None and not evidence.model.built:
        if isinstance(evidence.model, keras.Sequential):
            line = f"model.build({as_code(keras.tree.map_structure(any_rows, evidence.x))})"
        else:
            line = f"model({as_code(keras.tree.map_structure(_zeros, evidence.x))})"
        changes[first] = dataclasses.replace(changes[first], code=f"{line}\n{changes[first].code}")
    return changes


def _zeros(array: Any) -> Code:
    return Code(f"np.zeros({(1, *array.shape[1:])}, {as_code(str(array.dtype))})")


def _curves(run: Run, comparison: Comparison) -> Curves:
    scores = {step: comparison.value_of(each) for step, each in run.curve.items()}
    return Curves(tuple(run.losses), scores, comparison.value_of(run.scores), run.beats_constant)


def _scope(search: Search, run: Run, is_trained: bool) -> str:
    if search.why_not:
        return f"No fix could be judged, as {search.why_not}."
    if run.error:
        return f"A trial run raised {described(run.error)}."
    if not (scores := [each.score for each in run.scores if each]):
        return "No output could be scored beside a constant."
    rows = (
        "validation rows" if search.data.is_validation else "rows held out from the training data"
    )
    if is_trained and not search.data.is_validation:
        rows = "training rows that no trial run had, though your own fit did"
    length = "the whole fit" if run.is_whole else "the start of the fit"
    length = f"of {length}" if math.isfinite(run.losses[-1]) else "that ended in NaN or Inf"
    text = f"Scores are on {scores[0].rows:,} {rows}, after a trial run {length} "
    names = [f" for {score.output!r}" * (len(scores) > 1) for score in scores]
    constants = (
        f"{s.name} {shown(s.name, s.constant)}{n}" for s, n in zip(scores, names, strict=True)
    )
    text += f"({count(len(run.losses), 'step')}). A constant gets {', '.join(constants)}."
    skipped = [type(c).__name__ for c in run.program.fit.callbacks if type(c) not in STEERING]
    return text + f" Not run: {', '.join(dict.fromkeys(skipped))}." * bool(skipped)
