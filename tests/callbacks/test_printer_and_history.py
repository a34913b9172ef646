import io

import keras
import numpy as np
import pandas
import pytest
from helpers import data, dense_model, fit, global_norm, scripted, sgd_gradients

import keras_gradcb as gradcb


def test_table_of_each_epochs_last_step(capsys):
    model, x, y = scripted([[1, 1], [3, 4]])
    fit(model, x, y, gradcb.GradientPrinter(values=True), batch_size=1)
    assert capsys.readouterr().out.splitlines() == [
        "Gradients at step 2 (epoch 1): global norm 5, summed norm 5",
        "  name             shape       norm  flags",
        "  m/linear/weight  (2,)   5.000e+00",
        "m/linear/weight =",
        "[3. 4.]",
    ]


def test_flags_and_update_freq(capsys):
    model, x, y = scripted([1, 0, 1, np.inf, 1, np.nan])
    fit(model, x, y, gradcb.GradientPrinter(2), batch_size=1)
    rows = [line for line in capsys.readouterr().out.splitlines() if "weight" in line]
    assert [row.split()[-1] for row in rows] == ["zero", "Inf", "NaN"]


@pytest.mark.parametrize("update_freq", ["epoch", 3])
def test_table_never_shares_a_line_with_the_progress_bar(update_freq, capsys):
    keras.utils.enable_interactive_logging()
    fit(dense_model(), *data(), gradcb.GradientPrinter(update_freq), epochs=2, verbose=1)
    lines = capsys.readouterr().out.split("\n")
    titles = [line for line in lines if "Gradients at" in line]
    assert len(titles) == 2 and all(line.startswith("Gradients at") for line in titles)
    assert not any("━" in line for line in lines if "kernel" in line or "bias" in line)
    assert any("gradient_norm" in line for line in lines if "━" in line)


def test_many_variables_stay_readable(capsys):
    layer = keras.layers.Layer()
    weights = [layer.add_weight((1,), "zeros", name=f"${i}$") for i in range(500)]
    gradients = np.arange(1, 501, dtype="float32")[:, None]
    gradients[250] = np.nan
    history = gradcb.GradientHistory()
    with gradcb.GradientMonitor(layer, [gradcb.GradientPrinter(), history]) as monitor:
        monitor.update(zip(gradients, weights, strict=True))
    printed = capsys.readouterr().out
    assert len(printed.splitlines()) < 45
    assert all(name in printed for name in ("$0$", "$250$", "$499$", "Of 500 variables"))

    figure = history.plot()
    figure.savefig(io.BytesIO())
    boxes = [label.get_window_extent() for label in figure.axes[1].get_yticklabels()]
    assert len(boxes) > 30 and not any(
        a.overlaps(b) for a, b in zip(boxes, boxes[1:], strict=False)
    )


def test_history_is_ready_for_pandas_and_plots_what_it_holds():
    x, y = data(6)
    history = gradcb.GradientHistory(2, variables="kernel")
    with pytest.raises(ValueError, match="nothing to plot"):
        history.plot()
    fit(dense_model(), x, y, history)
    expected = sgd_gradients(dense_model(), x, y)[1::2]
    table = pandas.DataFrame(history.norms, index=history.steps)
    assert (list(table.index), list(table.columns)) == ([2, 4, 6], ["a/kernel", "b/kernel"])
    np.testing.assert_allclose(
        table, [[np.linalg.norm(g) for g in step[::2]] for step in expected], rtol=1e-4
    )
    np.testing.assert_allclose(history.global_norms, list(map(global_norm, expected)), rtol=1e-4)
    curve, heat_map = history.plot().axes[:2]
    np.testing.assert_array_equal(curve.lines[0].get_ydata(), history.global_norms)
    np.testing.assert_allclose(heat_map.images[0].get_array(), np.log10(table.T))
    assert history.plot()._repr_png_().startswith(b"\x89PNG")


def test_a_long_history_plots_every_spike_also_between_steps_without_a_gradient():
    norms, history = np.tile([1.0, np.nan], 1500), gradcb.GradientHistory()
    norms[1500], norms[-3:] = 100, np.nan
    state = {"steps": range(1, 3001), "global_norms": norms, "losses": norms, "norms": {"w": norms}}
    history.set_backup_state(state)
    (cells,) = history.plot().axes[1].images[0].get_array()
    assert cells.tolist() == [0] * 500 + [2] + [0] * 498 + [None]
