"""`diagnose` with each loss that Keras ships, against what that loss really computes."""

import re

import keras
import numpy as np
import pytest
from diagnosis_helpers import BINARY, IDS, ONE_HOT, VALUES, X, accused, build, kinds, mlp, train
from helpers import on_one_backend
from keras import layers, losses

import keras_gradcb as gradcb

AMOUNTS = np.exp(VALUES / 3)
LETTERS = 1 + np.stack([IDS % 3, IDS // 2], axis=1)
# The units, the activation and the targets that suit each loss.
SUITED = {
    "MeanSquaredError MeanAbsoluteError Huber LogCosh": (1, None, VALUES),
    "MeanAbsolutePercentageError MeanSquaredLogarithmicError Poisson": (1, "softplus", AMOUNTS),
    "BinaryCrossentropy BinaryFocalCrossentropy Dice Tversky": (1, "sigmoid", BINARY),
    "Hinge SquaredHinge": (1, None, BINARY),
    "CategoricalCrossentropy CategoricalFocalCrossentropy KLDivergence": (4, "softmax", ONE_HOT),
    "CategoricalHinge CosineSimilarity": (4, None, ONE_HOT),
    "SparseCategoricalCrossentropy SparseCategoricalFocalCrossentropy": (4, "softmax", IDS),
    "CategoricalGeneralizedCrossEntropy": (4, "softmax", IDS),
    "Circle": (4, "tanh", IDS),
    "CTC": (None, None, LETTERS),
}
CASES = {name: case for names, case in SUITED.items() for name in names.split()}
PRESENT = [name for name in CASES if hasattr(losses, name)]
ON_LABELS = [name for name in PRESENT if re.match("Sparse|CategoricalGeneralized|CTC", name)]


def suited(name):
    units, activation, y = CASES[name]
    if name == "CTC":
        return build(layers.Dense(24), layers.Reshape((6, 4)), loss=losses.CTC()), y
    return mlp(units, activation, loss=getattr(losses, name)()), y


@on_one_backend
@pytest.mark.parametrize("name", PRESENT)
def test_a_suitable_model_gets_no_warning(name):
    model, y = suited(name)
    assert accused(model, X, y, trial_steps=3) == []


@pytest.mark.parametrize("name", ON_LABELS)
def test_one_impossible_label_is_found_among_all_rows(name):
    model, y = suited(name)
    y = y.copy()
    y[77] = 4
    (finding,) = accused(model, X, y, batch_size=16)
    assert finding.severity == "problem" and re.search("label 4.*row 77", finding.message)


@on_one_backend
@pytest.mark.parametrize("loss", ["msle", "mape", "poisson", "mse"])
def test_the_advice_for_large_positive_targets_trains(loss):
    model = mlp(1, "softplus", loss=loss, optimizer=keras.optimizers.Adam(0.01))
    (finding,) = accused(model, X, 3e4 * AMOUNTS)
    y = eval(re.search("`(.*?)`", finding.advice)[1], {"y": 3e4 * AMOUNTS, "np": np})
    train(model, X, y, 8)
    assert np.mean((model.predict(X, verbose=0) - y) ** 2) < 0.3 * y.var()


@on_one_backend
@pytest.mark.parametrize(
    ("loss", "activation", "y", "advice"),
    [
        ("poisson", None, AMOUNTS, "softplus"),
        ("msle", "sigmoid", 9 * AMOUNTS, "softplus"),
        ("msle", None, VALUES, "mse"),
        ("mape", None, AMOUNTS * BINARY, "mse"),
    ],
)
def test_what_a_loss_for_positive_numbers_cannot_take(loss, activation, y, advice):
    finding = accused(mlp(1, activation, loss=loss), X, y)[0]
    assert finding.kind == "loss_mismatch" and advice in finding.advice


@pytest.mark.parametrize(
    "name", ["CategoricalCrossentropy", "SparseCategoricalCrossentropy", "KLDivergence"]
)
def test_positive_outputs_are_a_fault_only_where_they_change_the_loss(name):
    y, loss = CASES[name][2], getattr(losses, name)()
    model, reference = (mlp(4, activation, loss=loss) for activation in ("exponential", "softmax"))
    reference.set_weights(model.get_weights())
    is_same = np.isclose(*(loss(y, m.predict(X, verbose=0)) for m in (model, reference)), 1e-4)
    assert kinds(accused(model, X, y)) == ([] if is_same else ["loss_mismatch"])


@on_one_backend
def test_relu_is_no_way_to_make_outputs_positive_for_a_cross_entropy():
    diagnosis = gradcb.diagnose(mlp(4, "relu", loss="categorical_crossentropy"), X, ONE_HOT)
    assert (diagnosis.findings[0].kind, diagnosis.healthy) == ("loss_mismatch", False)
