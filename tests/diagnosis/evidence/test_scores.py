"""The verdict's scores, against scikit-learn's on the model's own predictions."""

import keras
import numpy as np
import pytest
from custom_steps import Applies, Custom, TwoPlayers, apply, gradients_of
from diagnosis_helpers import BINARY, IDS, ONE_HOT, SPARSE, TAGS, VALUES, X, build, mlp, quick
from helpers import data, dense_model, fit, on_one_backend
from keras import layers
from sklearn import metrics

import keras_gradcb as gradcb
from keras_gradcb._diagnosis.evidence.answers import Answers

RARE = np.float32(X[:, :1] > 1)
LOGITS = keras.losses.BinaryCrossentropy(from_logits=True)


def by_column(truth, outputs):
    pairs = zip(truth.T, outputs.T > 0.5, strict=True)
    return np.mean([metrics.balanced_accuracy_score(*pair) for pair in pairs])


@on_one_backend
@pytest.mark.parametrize(
    ("head", "loss", "y", "oracle"),
    [
        ((4, "softmax"), SPARSE, IDS, lambda y, p: np.mean(y == p.argmax(1))),
        ((4, "softmax"), "kld", ONE_HOT, lambda y, p: np.mean(y.argmax(1) == p.argmax(1))),
        ((1, None), LOGITS, BINARY, lambda y, p: np.mean(y == (p > 0))),
        ((1, "sigmoid"), "bce", RARE, by_column),
        ((4, "sigmoid"), "bce", TAGS, by_column),
        ((1, None), "mse", VALUES[:, 0], metrics.r2_score),
    ],
)
def test_the_score_is_that_of_the_held_out_predictions(head, loss, y, oracle):
    model = mlp(*head, loss=loss, optimizer=quick(), first=[layers.Dropout(0.2)])
    model.fit(X, y, validation_split=0.25, epochs=4, verbose=0)
    diagnosis = gradcb.diagnose(model, X, y, validation_split=0.25)
    (score,) = diagnosis.scores
    assert score.value == pytest.approx(oracle(y[192:], model.predict(X[192:], verbose=0)), 1e-5)
    assert str(diagnosis).startswith(f"The model gets {score} on 64 held-out rows, where a const")


def test_each_output_is_scored_without_its_masked_steps():
    tokens = np.random.default_rng(0).integers(0, 5, (40, 6))
    steps = layers.Embedding(5, 8, mask_zero=True)(inputs := keras.Input([6], dtype="int32"))
    tags = layers.Dense(5, "softmax", name="tags")(steps)
    total = layers.Dense(1, name="total")(layers.GlobalAveragePooling1D()(steps))
    model = keras.Model(inputs, [tags, total])
    model.compile("adam", [SPARSE, "mse"])
    y = [tokens, np.float32(tokens.mean(axis=1, keepdims=True))]
    scores = gradcb.diagnose(model, tokens, y, validation_data=(tokens, y)).scores
    guesses, totals = model.predict(tokens, batch_size=40, verbose=0)
    assert [score.output for score in scores] == ["tags", "total"]
    assert scores[0].value == pytest.approx(np.mean((guesses.argmax(-1) == tokens)[tokens > 0]))
    assert scores[0].constant == np.bincount(tokens.flat)[1:].max() / np.sum(tokens > 0)
    assert scores[1].value == pytest.approx(metrics.r2_score(y[1], totals), 1e-4)


@on_one_backend
def test_padding_that_a_custom_loss_leaves_out_is_not_scored():
    def unpadded(y_true, y_pred):
        losses = keras.losses.sparse_categorical_crossentropy(y_true, y_pred)
        return losses * keras.ops.cast(y_true > 0, "float32")

    tokens = np.random.default_rng(0).integers(0, 5, (40, 6))
    body = layers.Embedding(5, 8), layers.Dense(5, "softmax")
    model = build(*body, loss=unpadded, dtype="int32")
    is_right = model.predict(tokens, verbose=0).argmax(-1) == tokens
    (score,) = gradcb.diagnose(model, tokens, tokens).scores
    assert score.value == pytest.approx(is_right[tokens > 0].mean())


@on_one_backend
@pytest.mark.parametrize("shares", [(0.5, 0.5), (0.95, 0.05), (0.4, 0.3, 0.2, 0.1)])
def test_guessing_seldom_beats_the_constant_and_knowing_does(shares):
    rng = np.random.default_rng(0)

    def beats(known):
        truth, guess = rng.choice(len(shares), (2, 300, 1), p=shares).astype(float)
        guess = np.where(rng.random((300, 1)) < known, truth, guess)
        return Answers("head", "classes", truth, guess, 300).score.beats_constant

    assert sum(beats(0.0) for _ in range(200)) <= 10
    assert all(beats(0.8) for _ in range(50))


@on_one_backend
def test_it_says_what_was_not_checked():
    model = mlp(loss=lambda y_true, y_pred: keras.ops.abs(y_pred - 1))
    model.fit(X, VALUES, verbose=0)
    text = " ".join(str(gradcb.diagnose(model, X, VALUES)).split())
    assert "The result was not checked" in text and "Validation data was not given" in text
    assert "No fault found" not in text


@on_one_backend
@pytest.mark.parametrize(("step", "is_scored"), [(Applies, True), (TwoPlayers, False)])
def test_a_step_with_several_optimizers_gets_no_scores(step, is_scored):
    class WithKerasLoss(step):
        def error(self, x, y):
            return keras.losses.MeanSquaredError()(y, self(x))

        def step(self, x, y):
            return super().step(x, keras.ops.tile(y, (1, 2)) if step is TwoPlayers else y)

    model, (x, y) = dense_model(cls=WithKerasLoss), data(8)
    fit(model, x, y)
    diagnosis = gradcb.diagnose(model, x, y)
    assert bool(diagnosis.scores) == is_scored
    assert ("no output could be scored" in diagnosis.scope) != is_scored


def test_a_step_that_gives_its_loss_a_part_of_the_targets_is_scored_on_its_batch():
    class FirstColumn(Custom):
        def step(self, x, y):
            error, weights = keras.losses.MeanSquaredError(), self.trainable_weights
            loss, gradients = gradients_of(lambda: error(y[:, :1], self(x)), weights)
            apply(self.optimizer, gradients, weights)
            return {"loss": loss}

    inputs, y = keras.Input([6]), np.hstack([VALUES, -VALUES])
    model = FirstColumn(inputs, layers.Dense(1)(inputs))
    model.compile("sgd", "mse")
    model.fit(X[:64], y[:64], verbose=0)
    diagnosis = gradcb.diagnose(model, X[:64], y[:64])
    expected = metrics.r2_score(VALUES[:64], model.predict(X[:64], verbose=0))
    assert diagnosis.scores[0].value == pytest.approx(expected, abs=1e-4)
    assert "other targets than `train_step`" in diagnosis.scope
