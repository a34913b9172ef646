"""What `loss_gradients` says, suggests and draws."""

import pickle
import re

import keras
import numpy as np
import pytest
from helpers import dense_model, global_norm, on_one_backend
from keras import ops
from term_helpers import OwnLoss, X, Y, compiled, dense, marked, step_of, two_heads

from keras_gradcb import loss_gradients, loss_term

pytestmark = on_one_backend


def words(terms):
    return " ".join(str(terms).split())


class Heads(keras.Model):
    """Its outputs have no names."""

    def __init__(self, pack):
        super().__init__()
        self.net, self.pack = two_heads(), pack

    def call(self, x):
        return self.pack(*self.net(x))


PACKS = {
    "list": lambda wide, narrow: [wide, narrow],
    "tuple": lambda wide, narrow: (wide, narrow),
    "dict": lambda wide, narrow: {"wide": wide, "narrow": narrow},
    "other keys": lambda wide, narrow: {"z": wide, "a": narrow},
    "nested": lambda wide, narrow: {"z": [wide], "a": {"b": narrow}},
}


@pytest.mark.parametrize("build", [two_heads, Heads])
@pytest.mark.parametrize("pack", PACKS.values(), ids=PACKS)
def test_the_printed_compile_line_makes_the_norms_equal(build, pack):
    losses = pack(keras.losses.Huber(1e6), "mae")
    model, y = compiled(build(pack), losses, loss_weights=pack(2.0, 3.0)), pack(1000 * Y, Y)
    before = loss_gradients(model, X, y)
    exec(re.search(r"model\.compile\(.*", str(before))[0], {"model": model})
    after = loss_gradients(model, X, y)
    assert after.losses == before.losses
    assert list(after.norms.values()) == pytest.approx([min(before.norms.values())] * 2, rel=0.01)


def test_the_suggested_weights_go_into_compile_and_only_lower():
    losses, y = {"wide": "mse", "narrow": "mse"}, [1000 * Y, Y]
    model = compiled(two_heads(), ["mse", "mse"], loss_weights=[2.0, 3.0])
    weights = loss_gradients(model, X, y).suggest_loss_weights()
    assert weights["narrow"] == 3 and weights["wide"] < 0.1
    norms = loss_gradients(compiled(model, losses, loss_weights=weights), X, y).norms
    assert norms["wide"] == pytest.approx(norms["narrow"], rel=1e-4)


def test_the_result_can_be_pickled_without_its_model():
    terms = loss_gradients(compiled(two_heads(), ["mse", "mse"]), X, [1000 * Y, Y])
    assert b"keras.src" not in pickle.dumps(terms)
    assert str(pickle.loads(pickle.dumps(terms))) == str(terms)


def test_a_marked_terms_suggestion_is_a_factor_on_its_weight():
    terms = loss_gradients(marked(500.0, 2.0), X, Y)
    factors = terms.suggest_loss_weights()
    assert factors["size"] == 1
    assert f"multiply the weight of 'fit' by {factors['fit']:.3g}." in words(terms)
    assert "'size' is swamped: 'fit' is" in words(terms)
    even = loss_gradients(marked(500 * factors["fit"], 2.0), X, Y)
    assert even.norms["fit"] == pytest.approx(even.norms["size"], rel=1e-4)
    assert "swamped:" not in words(even)


def test_opposed_terms_are_named():
    def loss(model, x, y, y_pred):
        return loss_term("up", ops.mean(y_pred)) + loss_term("down", -2 * ops.mean(y_pred))

    terms = loss_gradients(compiled(OwnLoss(loss)), X, Y)
    assert "'up' and 'down' are opposed, at a cosine of -1.00." in words(terms)


def test_one_term():
    terms = loss_gradients(dense_model(), X, Y)
    norm = global_norm(step_of(dense_model(keras.optimizers.SGD(1.0))))
    assert terms.norms == {"b": pytest.approx(norm, rel=1e-5)}
    assert terms.cosines == {} and terms.suggest_loss_weights() == {"b": 1}
    assert "nothing to compare" in words(terms)


def test_a_mark_that_never_reaches_the_gradient():
    def loss(model, x, y, y_pred):
        loss_term("forgotten", ops.mean(y_pred**2))
        stopped = loss_term("stopped", ops.stop_gradient(ops.mean(y_pred**2)))
        return loss_term("fit", ops.mean((y_pred - y) ** 2)) + stopped + loss_term("number", 2.0)

    terms = loss_gradients(compiled(OwnLoss(loss)), X, Y)
    assert terms.losses["forgotten"] == terms.losses["stopped"] > 0
    for name in "forgotten", "stopped", "number":
        assert terms.norms[name] == terms.cosines[name, "fit"] == 0
        assert f"'{name}' has no gradient" in words(terms)
    assert set(terms.suggest_loss_weights().values()) == {1}


def test_terms_that_share_no_variable_are_taken_on_their_own():
    inputs = keras.Input([3])
    model = compiled(keras.Model(inputs, [dense(1, n)(inputs) for n in "ab"]), ["mse", "mse"])
    terms = loss_gradients(model, X, [1000 * Y, Y])
    whole = step_of(model, X, [1000 * Y, Y])
    expected = {"a": global_norm(whole[:2]), "b": global_norm(whole[2:])}
    assert terms.norms == pytest.approx(expected, rel=1e-4)
    assert "none swamps" in words(terms) and "compile" not in words(terms)


def test_bad_input_is_explained():
    with pytest.raises(TypeError, match="`name` must be a string"):
        loss_term(ops.ones(()), "swapped")
    with pytest.raises(TypeError, match="'pair' must be a tensor"):
        loss_gradients(compiled(OwnLoss(lambda m, x, y, p: sum(loss_term("pair", [p, p])))), X, Y)
    with pytest.raises(ValueError, match="NaN or Inf.*'fit' is nan, 'size' is 0"):
        loss_gradients(marked(), X, Y * np.nan)
    with pytest.raises(ValueError, match="batch_size"):
        loss_gradients(marked(), X, Y, batch_size=0)
    with pytest.raises(ValueError, match="compile"):
        loss_gradients(two_heads(), X, [Y, Y])


def test_the_plot_has_the_norms_on_a_log_scale_and_names_as_text():
    def loss(model, x, y, y_pred):
        return loss_term("$^$", ops.mean(y_pred)) + loss_term("b", 1e4 * ops.mean(y_pred**2))

    terms = loss_gradients(compiled(OwnLoss(loss)), X, Y)
    figure = terms.plot()
    figure.draw_without_rendering()
    bars, grid = figure.axes[:2]
    assert bars.get_xscale() == "log"
    assert [bar.get_width() for bar in bars.patches] == list(terms.norms.values())
    assert grid.images[0].get_array()[0, 1] == terms.cosines["$^$", "b"]
