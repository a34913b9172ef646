"""A user's own checks, `ignore`, and the page that is made from the built-in checks."""

import copy
import runpy
from pathlib import Path

import keras
import numpy as np
import pytest
from diagnosis_helpers import IDS, VALUES, X, accused, build, classifier, kinds, mlp
from helpers import assert_same, on_one_backend, state
from keras import layers

import keras_gradcb as gradcb
from keras_gradcb._diagnosis.checklist import KINDS


def loss_is_negative(evidence):
    if evidence.loss < 0:
        yield gradcb.Finding("negative_loss", "warning", None, "It is negative.", "Check `y`.")


def negative():
    return mlp(loss=lambda y, p: keras.ops.mean((y - p) ** 2, axis=-1) - 100)


def dead_layer():
    bias = keras.initializers.Constant(-50)
    return build(layers.Dense(8, "relu", bias_initializer=bias, name="off"), layers.Dense(1))


@on_one_backend
def test_a_users_check_adds_its_finding_only_where_it_holds():
    diagnosis = gradcb.diagnose(negative(), X, VALUES, checks=[loss_is_negative])
    assert kinds(diagnosis.findings) == ["negative_loss"] and diagnosis.healthy
    assert "Warning: negative_loss" in str(diagnosis)
    assert not gradcb.diagnose(mlp(), X, VALUES, checks=[loss_is_negative]).findings


@on_one_backend
def test_a_users_findings_are_sorted_in_and_keep_their_severity():
    given = [gradcb.Finding("mine", s, "off", s, "") for s in ("note", "warning", "problem")]
    found = gradcb.diagnose(dead_layer(), X, VALUES, checks=[lambda evidence: given]).findings
    assert kinds(found) == ["mine", "dead", "mine", "mine"]
    assert [finding for finding in found if finding.kind == "mine"] == given[::-1]


@on_one_backend
def test_ignore_drops_built_in_kinds_and_a_users_own():
    assert kinds(accused(dead_layer(), X, VALUES)) == ["dead"]
    diagnosis = gradcb.diagnose(dead_layer(), X, VALUES, ignore=["dead"])
    assert not diagnosis.findings and "Ignored: dead." in diagnosis.scope
    options = {"checks": loss_is_negative, "ignore": "negative_loss"}
    assert not gradcb.diagnose(negative(), X, VALUES, **options).findings


@on_one_backend
def test_an_ignored_finding_does_not_hide_another_fault():
    """A wrong loss would keep the trial from trying other rates."""
    model = mlp(1, "sigmoid", optimizer=keras.optimizers.Adam(1e-8))
    y = np.clip(3 * VALUES, -1, 1)
    assert kinds(accused(model, X, y, trial_steps=60)) == ["loss_mismatch"]
    assert kinds(accused(model, X, y, trial_steps=60, ignore=["loss_mismatch"])) == [
        "learning_rate"
    ]


@on_one_backend
def test_impossible_labels_are_reported_if_their_cause_is_ignored():
    model = mlp(1, "softmax", loss="sparse_categorical_crossentropy")
    assert kinds(accused(model, X, IDS)) == ["loss_mismatch"]
    assert "nonfinite" in kinds(accused(model, X, IDS, ignore=["loss_mismatch"]))


@on_one_backend
@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"ignore": ["ded"]}, ValueError, "'dead'.*Received: ignore=.'ded'"),
        ({"ignore": [loss_is_negative]}, TypeError, "`ignore` must be a list of kinds"),
        ({"checks": ["dead"]}, TypeError, "`checks` must be a list of functions"),
        ({"checks": [lambda evidence: ["bad"]]}, TypeError, "must yield `Finding`s"),
    ],
)
def test_bad_checks_and_kinds_get_a_clear_error(options, error, words):
    with pytest.raises(error, match=words):
        gradcb.diagnose(mlp(), X, VALUES, **options)


def test_a_finding_needs_a_known_severity_and_text():
    with pytest.raises(ValueError, match="`severity` must be one of 'problem'"):
        gradcb.Finding("mine", "error", None, "", "")
    with pytest.raises(TypeError, match="`layer` must be a string"):
        gradcb.Finding("mine", "note", layers.Dense(1), "", "")


def test_a_check_that_calls_the_model_does_not_change_a_fit():
    seen = []

    class WarmsUp(layers.Layer):
        def __init__(self):
            super().__init__()
            self.calls = 0

        def call(self, x):
            self.calls += 1
            return x * (self.calls / 100)

    def meddles(evidence):
        evidence.model(evidence.x, training=True)
        evidence.model.predict(evidence.x, verbose=0)
        evidence.model.evaluate(evidence.x, evidence.y, verbose=0)
        seen.append((evidence.history.steps, np.random.random()))
        yield gradcb.Finding("mine", "note", None, "Seen.", "")

    def trained(*callbacks):
        keras.utils.set_random_seed(0)
        model = classifier(first=[layers.BatchNormalization(), layers.Dropout(0.5), WarmsUp()])
        history = model.fit(X, IDS, 64, epochs=2, callbacks=list(callbacks), verbose=0).history
        return history["loss"], state(model)

    callback = copy.deepcopy(gradcb.GradientDiagnosis(verbose=0, checks=[meddles]))
    (loss, ours), (plain_loss, plain) = trained(callback), trained()
    assert loss == plain_loss
    assert_same(ours, plain)
    assert [steps for steps, _ in seen] == [0, 4, 8]
    assert kinds(callback.diagnosis.findings) == ["mine"]


@on_one_backend
def test_the_callback_ignores_kinds():
    callback = gradcb.GradientDiagnosis(verbose=0, ignore=["dead"])
    dead_layer().fit(X, VALUES, callbacks=[callback], verbose=0)
    assert not callback.diagnosis.findings


@on_one_backend
def test_the_callback_prints_a_further_finding_of_a_kind_once(capsys):
    def columns(evidence):
        lengths.append(len(evidence.history.losses))
        evidence.history.losses.clear()  # The fit's own record must not suffer.
        for name in "ab"[: 1 + bool(evidence.history.steps)]:
            yield gradcb.Finding("mine", "note", None, f"Column {name}, {evidence.loss}.", "")

    lengths, callback = [], gradcb.GradientDiagnosis(checks=[columns])
    mlp().fit(X, VALUES, 64, epochs=2, callbacks=[callback], verbose=0)
    printed = capsys.readouterr().out
    assert printed.count("Column a") == printed.count("Column b") == 1
    assert lengths == [0, 4, 8]


@on_one_backend
def test_a_check_that_fails_ends_a_fit_only_before_it_has_trained():
    def fails_from(step):
        return gradcb.GradientDiagnosis(checks=[lambda e: [] if e.history.steps < step else 1 / 0])

    with pytest.raises(ZeroDivisionError):
        mlp().fit(X, VALUES, callbacks=[fails_from(0)], verbose=0)
    with pytest.warns(UserWarning, match="training goes on: ZeroDivisionError"):
        assert mlp().fit(X, VALUES, epochs=2, callbacks=[fails_from(1)], verbose=0).epoch == [0, 1]


def test_the_page_of_findings_is_up_to_date():
    script = runpy.run_path(str(Path(__file__).parents[2] / "docs" / "make_findings.py"))
    assert script["PAGE"].read_text("utf-8") == script["page"](), "Run docs/make_findings.py."


def test_each_file_of_checks_is_registered():
    folder = Path(KINDS["dead"].__file__).parent
    assert {path.stem for path in folder.glob("[!_]*")} == set(KINDS)
