"""What the report concludes, and in which order it says so."""

import html
import re

import keras
import numpy as np
import pytest
from custom_steps import TwoPlayers
from helpers import data, dense_model, fit, on_one_backend
from recovery_helpers import Preempt, Preempted, ScaleWeights

import keras_gradcb as gradcb
from keras_gradcb.__main__ import main
from keras_gradcb._log.writer import EventLog
from keras_gradcb._stats.loss_curve import find_parting

pytestmark = on_one_backend


def written(folder, losses, **others):
    """A log with these losses, in epochs of ten steps."""
    log = EventLog(f"{folder}/gradients")
    for step, loss in enumerate(losses, 1):
        log.write(step, {"_overview/loss": loss, "gradients/global_norm": 1.0})
        if step % 10 == 0:
            own = {f"epoch/{key}": values[step // 10 - 1] for key, values in others.items()}
            log.write(step, {"gradients/epoch": step // 10 - 1, "epoch/loss": loss, **own})
    log.flush()
    return str(folder)


def printed(capsys, *arguments):
    main(arguments)
    return " ".join(capsys.readouterr().out.split())


def test_the_answer_comes_first_and_its_code_stops_the_overfitting(tmp_path):
    def make():
        keras.utils.set_random_seed(0)
        hidden = keras.layers.Dense(256, "relu", name="<i>&$x$")
        model = keras.Sequential([keras.Input([20]), hidden, keras.layers.Dense(1, "sigmoid")])
        model.compile(keras.optimizers.Adam(0.02), "binary_crossentropy")
        return model

    x = np.random.default_rng(0).normal(size=(400, 21)).astype("float32")
    x, y = x[:, 1:], np.float32(x[:, 0] + x[:, 1] > 0)
    arguments = {"epochs": 20, "validation_split": 0.7, "verbose": 0}
    callbacks = [gradcb.GradientTensorBoard(tmp_path / "<s>"), gradcb.GradientDiagnosis(verbose=0)]
    losses = make().fit(x, y, callbacks=callbacks, **arguments).history["val_loss"]
    log = gradcb.read_log(tmp_path / "<s>")
    page, best = log._repr_html_(), f"lowest in epoch {np.argmin(losses) + 1} "
    parts = [
        "held-out rows, where a constant gets",
        "callbacks = [*callbacks, keras",
        best,
        "Of 2 layers",
        "Global",
    ]
    for text in " ".join(str(log).split()), html.unescape(page):
        places = [text.index(part) for part in parts]
        assert places == sorted(places) and "<i>&$x$" in text
    assert not re.search('<i>|<s>|<script|(src|srcset)="(?!data:)', page)
    assert str(log).count("\n") < 24

    names = {"keras": keras, "callbacks": []}
    exec(html.unescape(re.search("<pre>(.*?)</pre>", page, re.DOTALL)[1]), names)
    model = make()
    model.fit(x, y, callbacks=names["callbacks"], **arguments)
    assert model.evaluate(x[120:], y[120:], verbose=0) < 0.6 * losses[-1]


def test_skips_and_rewinds_are_marked_and_no_rewind_is_buried(tmp_path):
    x, y = data(40)
    y[[9, 77]] = -9999
    recovery = gradcb.GradientRecovery(verbose=0)
    callbacks = gradcb.GradientTensorBoard(tmp_path), recovery, ScaleWeights(130)
    fit(dense_model(), x, y, *callbacks, epochs=6, shuffle=True, validation_data=data(seed=1))
    log, steps = gradcb.read_log(tmp_path), {}
    for incident in recovery.incidents:
        steps.setdefault(incident.action, []).append(incident.step)
    events = str(log).partition("Events:\n")[2].splitlines()
    assert "rewound" in events[0] and len(events) <= 5 and "rows 9 and 77" in str(log)
    assert any(text.endswith("The cause is row 77 of the data.") for _, text in log.events)

    lines = log.plot().axes[0].lines
    marks = {
        label: [x for line in lines if line.get_label() == f" {label}" for x in line.get_xdata()]
        for label in ("skip", "rewind")
    }
    assert marks["skip"] == sorted(steps["skipped"] + steps.get("filtered", []))
    assert marks["rewind"][::2] == steps["rewound"]


@pytest.mark.parametrize("layers", [2, 30])
def test_the_layers_panel_has_every_steps_norms(layers, tmp_path):
    history = gradcb.GradientHistory()
    model = dense_model(middle=[keras.layers.Dense(2, "sigmoid") for _ in range(layers - 2)])
    fit(model, *data(10), gradcb.GradientTensorBoard(tmp_path), history)
    expected = np.hypot(history.norms["a/kernel"], history.norms["a/bias"])
    axes = gradcb.read_log(tmp_path).plot().axes[1]
    if layers == 2:
        assert axes.lines[0].get_ydata() == pytest.approx(expected, rel=0.01)
    else:  # The vanished first layer must have colours of its own.
        (mesh,) = axes.collections
        assert 10 ** mesh.get_array()[0].data == pytest.approx(expected, rel=0.3, abs=0)
        assert axes.get_yticklabels()[0].get_text() == "a"


def test_a_comparison_says_which_did_better_and_where_they_parted(tmp_path, capsys):
    falling, validation = 1 / np.linspace(1, 5, 200), 1 / np.linspace(1, 4, 20)
    good = written(tmp_path / "good", falling, val_loss=validation)
    twin = written(tmp_path / "twin", 1.01 * falling, val_loss=1.01 * validation)
    overfitted = written(tmp_path / "over", falling, val_loss=np.r_[validation[:12], [0.9] * 8])
    text = printed(capsys, overfitted, good)
    assert text.startswith("'good' did better: validation loss 0.25, against 0.9 for 'over'.")
    assert "validation losses of 'good' and 'over' parted at step 130, in epoch 13" in text
    text = printed(capsys, good, twin)
    assert "about equally well" in text and "did not part" in text


def test_runs_of_different_tasks_are_not_ranked(tmp_path, capsys):
    x, y = data(16)
    for targets, activation, loss in (y, None, "mse"), (y > 1, "sigmoid", "binary_crossentropy"):
        model = keras.Sequential([keras.Input([3]), keras.layers.Dense(1, activation)])
        model.compile("sgd", loss)
        board, diagnosis = gradcb.GradientTensorBoard(tmp_path), gradcb.GradientDiagnosis(verbose=0)
        fit(model, x, np.float32(targets), board, diagnosis)
    assert printed(capsys, str(tmp_path)).startswith("The runs have no measure in common")


def test_a_run_without_a_loss_is_not_ranked(tmp_path, capsys):
    x, y = data()
    fit(dense_model(), x, y, gradcb.GradientTensorBoard(tmp_path / "plain"))
    players = dense_model(cls=TwoPlayers)
    fit(players, x, np.hstack([y, y]), gradcb.GradientTensorBoard(tmp_path / "players"))
    text = printed(capsys, str(tmp_path / "plain"), str(tmp_path / "players"))
    assert text.startswith("The runs have no measure in common") and "did better" not in text


def test_a_log_that_ends_in_mid_fit_says_so(tmp_path, capsys):
    fit(dense_model(), *data(), gradcb.GradientTensorBoard(tmp_path / "whole"), epochs=3)
    with pytest.raises(Preempted):
        board = gradcb.GradientTensorBoard(tmp_path / "cut")
        fit(dense_model(), *data(), board, Preempt(10), epochs=3)
    assert "The log ends in mid-fit" in printed(capsys, str(tmp_path / "cut"))
    assert "mid-fit" not in printed(capsys, str(tmp_path / "whole"))


@pytest.mark.parametrize("seed", range(20))
def test_two_noisy_losses_part_where_one_jumps_and_nowhere_else(seed):
    random = np.random.default_rng(seed)
    steps = int(random.integers(200, 5000))
    first, second = np.linspace(2, 1, steps) * random.lognormal(0, 0.03, (2, steps))
    assert find_parting(first, second) is None
    start = int(random.integers(steps * 0.8))
    second[start:] *= random.choice([3, np.nan])
    assert find_parting(first, second) == find_parting(second, first) == start
