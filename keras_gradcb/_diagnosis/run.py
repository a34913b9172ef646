"""Diagnoses a model once, before or after its fit."""

from collections.abc import Sequence
from typing import Any

import keras

from keras_gradcb._diagnosis.checklist import Checklist
from keras_gradcb._diagnosis.evidence import Evidence, at_scheduled_rate
from keras_gradcb._diagnosis.records import Check
from keras_gradcb._diagnosis.repair.advice import can_try_fixes, with_tried_fix
from keras_gradcb._diagnosis.report.result import UNTRAINED, Diagnosis
from keras_gradcb._utils.names import count


def diagnose(
    model: keras.Model,
    x: Any,
    y: Any = None,
    batch_size: int | None = 128,
    trial_steps: int = 0,
    checks: Sequence[Check] = (),
    ignore: Sequence[str] = (),
    verbose: int | str = "auto",
    **fit_arguments: Any,
) -> Diagnosis:
    """Says why a model does not train, or has a bad result, and changes nothing.

    Write `diagnose(model, ...)` in place of `model.fit(...)`, with the same arguments. Before the
    fit, that checks the data, the loss, the layers and the optimizer. After it, the result too.

    Args:
        model: A compiled model. If it has its own `train_step`, that step is examined.
        x: Inputs, in any form that `fit` takes. In pandas data, `pd.NA` and `None` count as NaN.
            An array that holds text is not searched for it. A generator loses the batches that
            are read, with a warning.
        y: Targets, as in `fit`.
        batch_size: That of your fit. A large model is examined on fewer rows of arrays, down to
            16. Datasets, generators and loaders keep their own batches.
        trial_steps: Also makes trial runs of up to this many steps at a few learning rates, and
            then puts everything back. That finds a wrong rate, and labels that do not belong to
            their inputs. The first finding's fixes are tried too, as in `repair`. 200 suits most
            models. The same model and data give the same trial.
        checks: Checks of your own, to run after the built-in ones. Each is a function that takes
            an `Evidence` and yields `Finding`s.
        ignore: Kinds of finding to leave out, such as `["dead"]`. What such a finding would have
            hidden may then be reported. An unknown kind is an error, unless you give `checks`.
        verbose: Whether a trial shows a progress bar with the time left, as in `fit`. 0 prints
            nothing.
        **fit_arguments: Any others of `fit`, such as `validation_data`, `class_weight` and
            `epochs`. `callbacks` are read, for a schedule of the rate say, and never run.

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
    fit_arguments.update(batch_size=batch_size, verbose=verbose)
    evidence = Evidence(model, x, y, trial_steps=trial_steps, **fit_arguments)
    vars(evidence)["tries_fixes"] = can_try_fixes(evidence, trial_steps)
    with at_scheduled_rate(evidence):
        findings, trial = checklist.findings(evidence), evidence.trial
    if evidence.tries_fixes and findings and findings[0].severity != "note":
        given = {"x": x, "y": y, **{k: v for k, v in fit_arguments.items() if k != "verbose"}}
        findings[0] = with_tried_fix(evidence, findings[0], given, trial_steps, verbose)
    scores, when = evidence.scores, "" if evidence.is_trained or evidence.has_learned else UNTRAINED
    if when and trial and trial.scores:
        scores, when = trial.scores, f"After a trial of {count(trial.steps, 'step')}"
    scope = [f"Looked at one training step on {evidence.sample.scope}.", *evidence.gaps]
    scope += [*([trial.summary()] if trial else []), *not_checked(evidence), *checklist.gaps]
    return Diagnosis(
        model.name,
        evidence.loss,
        tuple(findings),
        evidence.layers,
        tuple(trial.runs) if trial else (),
        " ".join(scope),
        trial_steps > 0,
        scores,
        when,
    )


def not_checked(evidence: Evidence) -> list[str]:
    """A sentence on each part of a whole run that could not be looked at."""
    if not evidence.is_settled:
        return ["The result is not checked before the fit has run for a while."]
    gaps = []
    if not evidence.is_trained and evidence.pretrained and not evidence.history:
        gaps.append("The optimizer has made no step, so an earlier fit's result was not checked.")
    if not evidence.scores:
        gaps.append("The result was not checked, as no output could be scored beside a constant.")
    elif evidence.scorer.gap:
        gaps.append(
            f"The score is that of one batch in training mode. Other rows and the inference mode "
            f"were not checked, as {evidence.scorer.gap}."
        )
    if not evidence.held_out_rows:
        reason = (
            "could not be read" if evidence.fit and evidence.fit.validation else "was not given"
        )
        gaps.append(f"Validation data {reason}, so neither it nor a held-out score was checked.")
    elif not evidence.held_out_rows.is_representative:
        gaps.append(
            "Only a part of the validation data was read, such as its start. If it is in order, "
            "`evaluate` may give another score."
        )
    if evidence.held_out_rows and evidence.is_trained and "val_loss" not in evidence.logs:
        gaps.append("The validation loss by epoch was not checked, as no fit's log has it.")
    return gaps
