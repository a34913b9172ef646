"""A survey's figures show its numbers, and their text stays apart and on the page."""

import dataclasses
import itertools

import keras
import numpy as np
import pytest
from matplotlib.backends.backend_agg import FigureCanvasAgg

import keras_gradcb as gradcb


@pytest.fixture(scope="module")
def model():
    layers = [keras.layers.Conv2D(4, 3, name="conv"), keras.layers.Flatten()]
    model = keras.Sequential([keras.Input([5, 5, 2]), *layers, keras.layers.Dense(1)], name="m")
    model.compile("sgd", "mse")
    return model


@pytest.fixture(scope="module")
def survey(model):
    x = np.random.default_rng(0).normal(size=(16, 5, 5, 2)).astype("float32")
    x[5] = np.nan
    return gradcb.survey_gradients(model, x, x[:, 0, 0, :1], batch_size=4, verbose=0)


def with_variables(survey, sums):
    norms = {name: survey.global_norms * values.any() for name, values in sums.items()}
    return dataclasses.replace(survey, sums=sums, norms=norms, _variables=dict.fromkeys(sums))


def assert_readable(figure):
    FigureCanvasAgg(figure).draw()
    texts = []
    for axes in figure.axes:
        assert axes.get_xlabel() or axes.get_title()
        names = [label for label in axes.get_yticklabels() if "/" in label.get_text()]
        texts += [axes.title, axes.xaxis.label, axes.yaxis.label, *names]
    boxes = [text.get_window_extent() for text in texts if text.get_text()]
    assert all(figure.bbox.contains(*box.min) and figure.bbox.contains(*box.max) for box in boxes)
    assert not any(first.overlaps(second) for first, second in itertools.combinations(boxes, 2))


def test_plot_shows_the_norms_and_the_threshold(survey):
    figure = survey.plot()
    curve, crosses, threshold = figure.axes[0].lines
    np.testing.assert_equal(curve.get_ydata(), survey.global_norms[[0, 2, 3]])
    assert list(crosses.get_xdata()) == [1]
    assert threshold.get_ydata()[0] == survey.suggest_global_clipnorm()
    assert sum(bar.get_width() for bar in figure.axes[1].patches) == 3
    assert_readable(figure)


def test_plot_sums_shows_the_chosen_variables(model, survey):
    figure = survey.plot_sums([model.weights[0], "dense.*bias"])
    kernel, bias, _ = figure.axes
    sums = survey.sums["m/conv/kernel"]
    np.testing.assert_allclose(kernel.images[0].get_array(), sums.reshape(18, 4) / abs(sums).max())
    assert (kernel.get_title(), kernel.get_ylabel()) == ("conv/kernel", "axes 0–2\n(3×3×2)")
    assert bias.get_title().endswith("/bias")
    assert_readable(figure)
    with pytest.raises(ValueError, match="Received: variables='lstm'"):
        survey.plot_sums("lstm")


def test_a_rare_row_of_a_large_table_stays_visible(survey):
    table = np.zeros((50_000, 8))
    table[12_345, 3] = -2
    image = with_variables(survey, {"table": table}).plot_sums().axes[0].images[0].get_array()
    assert len(image) <= 100 and image.min() == -1


def test_long_names_and_every_rank_stay_readable(survey):
    shapes = itertools.cycle([(), (7,), (1, 1), (9, 2, 4), (3, 3, 3, 16, 8), (0, 2)])
    sums = {
        f"{i}/transformer_encoder_{i}/$^$multi_head_attention/attention_output/kernel": np.ones(
            shape
        )
        for i, shape in zip(range(67), shapes, strict=False)
    }
    many = with_variables(survey, sums)
    assert_readable(many.plot())
    assert_readable(many.plot_sums())
