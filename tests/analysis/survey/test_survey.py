"""A survey's numbers, against plain SGD and NumPy, and the data and arguments that it takes."""

import math
from random import getstate

import keras
import numpy as np
import pandas as pd
import pytest

import keras_gradcb as gradcb
from keras_gradcb._stats import totals

BACKEND = keras.backend.backend()


def survey(model, x, y=None, **options):
    return gradcb.survey_gradients(model, x, y, **{"verbose": 0, "shuffle": False, **options})


def linear(features=3, optimizer="sgd", **options):
    dense = keras.layers.Dense(1, use_bias=False, kernel_initializer="ones", name="a")
    model = keras.Sequential([keras.Input([features]), dense], name="m")
    model.compile(optimizer, "mse", **options)
    return model


def regression(rows, features=3, seed=0):
    random = np.random.default_rng(seed)
    return tuple(random.normal(size=(rows, n)).astype("float32") for n in (features, 1))


def linear_gradients(x, y, batch_size):
    """Of `linear`, in float64."""
    x, y = x.astype(float), y.astype(float)
    by_row = 2 * x * (x.sum(axis=1, keepdims=True) - y)
    return np.array([by_row[i : i + batch_size].mean(axis=0) for i in range(0, len(x), batch_size)])


def sgd_gradients(model, batches):
    """Each variable's gradient in each batch: its change under SGD at a rate of 1."""
    start, changes = model.get_weights(), []
    for batch in batches:
        before = [v.numpy() for v in model.trainable_weights]
        model.train_on_batch(*batch)
        changes.append(
            [w - v.numpy() for w, v in zip(before, model.trainable_weights, strict=True)]
        )
        model.set_weights(start)
    by_variable = zip(model.trainable_weights, zip(*changes, strict=True), strict=True)
    return {v.path: np.array(gradients, float) for v, gradients in by_variable}


def assert_matches(result, gradients):
    norms = {n: np.linalg.norm(g.reshape(len(g), -1), axis=1) for n, g in gradients.items()}
    close = {"rtol": 1e-4, "atol": 1e-5}
    assert list(result.norms) == list(result.sums) == list(result.mean_abs) == list(gradients)
    for name, by_batch in gradients.items():
        np.testing.assert_allclose(result.norms[name], norms[name], **close)
        np.testing.assert_allclose(result.sums[name], by_batch.sum(axis=0), **close)
        assert result.sums[name].shape == by_batch.shape[1:]
        np.testing.assert_allclose(result.mean_abs[name], abs(by_batch).mean(axis=0), **close)
    global_norms = np.linalg.norm(list(norms.values()), axis=0)
    np.testing.assert_allclose(result.global_norms, global_norms, **close)
    assert result.suggest_global_clipnorm() == pytest.approx(1.5 * global_norms.mean(), 1e-4)
    assert result.suggest_clipnorm(2) == pytest.approx(2 * max(map(np.mean, norms.values())), 1e-4)
    elements = abs(np.concatenate([g.ravel() for g in gradients.values()]))
    for percent in (90, 99.9, 100):
        expected = np.percentile(elements, percent)
        assert result.suggest_clipvalue(percent) == pytest.approx(expected, 0.02)


def test_equals_sgd_with_embedding_batch_norm_regularizer_weights_and_a_short_batch():
    keras.utils.set_random_seed(0)
    model = keras.Sequential(
        [
            keras.Input([4], dtype="int32"),
            keras.layers.Embedding(12, 3),
            keras.layers.Flatten(),
            keras.layers.BatchNormalization(),
            keras.layers.Dense(1, kernel_regularizer="l2"),
        ]
    )
    model.compile(keras.optimizers.SGD(1.0), "mse")
    random = np.random.default_rng(0)
    x, y = random.integers(9, size=(21, 4), dtype="int32"), regression(21)[1]
    weights = random.uniform(size=21).astype("float32")
    result = survey(model, x, y, sample_weight=weights, batch_size=8)
    batches = [(x[i : i + 8], y[i : i + 8], weights[i : i + 8]) for i in (0, 8, 16)]
    assert_matches(result, sgd_gradients(model, batches))
    suggestions = result.suggest_global_clipnorm, result.suggest_clipnorm, result.suggest_clipvalue
    assert [type(suggest()) for suggest in suggestions] == [float] * 3


class VAE(keras.Model):
    """Its step adds a KL term to the error. The compiled loss is a decoy."""

    def __init__(self):
        super().__init__()
        self.encoder, self.decoder = keras.layers.Dense(4), keras.layers.Dense(3)
        self.seed = keras.random.SeedGenerator(1)

    def call(self, x):
        mean, log_variance = keras.ops.split(self.encoder(x), 2, axis=1)
        noise = keras.random.normal(keras.ops.shape(mean), seed=self.seed)
        rebuilt = self.decoder(mean + noise * keras.ops.exp(log_variance / 2))
        divergence = mean**2 + keras.ops.exp(log_variance) - log_variance - 1
        return keras.ops.sum((rebuilt - x) ** 2, axis=1) + keras.ops.sum(divergence, axis=1) / 2

    def train_step(self, *arguments):
        return getattr(self, f"step_on_{BACKEND}")(*arguments)

    def step_on_tensorflow(self, data):
        import tensorflow as tf

        with tf.GradientTape() as tape:
            loss = keras.ops.mean(self(data[0]))
        self.optimizer.apply(tape.gradient(loss, self.trainable_weights), self.trainable_weights)
        return {"loss": loss}

    def step_on_torch(self, data):
        self.zero_grad()
        loss = keras.ops.mean(self(data[0]))
        loss.backward()
        self.optimizer.apply([v.value.grad for v in self.trainable_weights], self.trainable_weights)
        return {"loss": loss}

    def step_on_jax(self, state, data):
        import jax

        def objective(weights):
            losses, others = self.stateless_call(weights, state[1], data[0])
            return losses.mean(), others

        (loss, others), gradients = jax.value_and_grad(objective, has_aux=True)(state[0])
        weights, slots = self.optimizer.stateless_apply(state[2], gradients, state[0])
        return {"loss": loss}, (weights, others, slots, state[3])


def test_a_vae_is_surveyed_on_its_own_objective():
    keras.utils.set_random_seed(0)
    model, (x, y) = VAE(), regression(16)
    model.compile(keras.optimizers.SGD(1.0), "mae")
    result = survey(model, x, y, batch_size=8)
    assert_matches(result, sgd_gradients(model, [(x[:8], y[:8]), (x[8:], y[8:])]))


class Batches(keras.utils.PyDataset):
    def __init__(self, x, y, count, **options):
        super().__init__(**options)
        self.x, self.y, self.count = x, y, count

    @property
    def num_batches(self):
        return self.count

    def __getitem__(self, index):
        start = index % math.ceil(len(self.x) / 8) * 8
        return self.x[start : start + 8], self.y[start : start + 8]


def tf_dataset(x, y):
    tf = pytest.importorskip("tensorflow")
    return tf.data.Dataset.from_tensor_slices((x, y)).batch(8)


def torch_loader(x, y):
    if BACKEND != "torch":
        pytest.skip("This backend has no data loader of its own.")
    import torch

    return torch.utils.data.DataLoader(list(zip(x, y, strict=True)), batch_size=8)


def generator(x, y):
    return ((x[i : i + 8], y[i : i + 8]) for i in range(0, len(x), 8))


FORMS = {
    "arrays": lambda x, y: (x, y),
    "pandas": lambda x, y: (pd.DataFrame(x), pd.Series(y[:, 0])),
    "tf.data": lambda x, y: (tf_dataset(x, y),),
    "PyDataset": lambda x, y: (Batches(x, y, 3),),
    "PyDataset with workers": lambda x, y: (Batches(x, y, 3, workers=2),),
    "generator": lambda x, y: (generator(x, y),),
    "torch loader": lambda x, y: (torch_loader(x, y),),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_data_gives_the_same_survey(form):
    x, y = regression(21)
    result = survey(linear(), *FORMS[form](x, y), batch_size=8)
    assert_matches(result, {"m/a/kernel": linear_gradients(x, y, 8)[..., None]})


@pytest.mark.parametrize(
    "endless", [lambda x, y: tf_dataset(x, y).repeat(), lambda x, y: Batches(x, y, None)]
)
def test_endless_data_needs_steps(endless):
    model, (x, y) = linear(), regression(16)
    with pytest.raises(ValueError, match="endless. Received: steps=None"):
        survey(model, endless(x, y))
    gradients = linear_gradients(x, y, 8)[[0, 1, 0]]
    assert_matches(survey(model, endless(x, y), steps=3), {"m/a/kernel": gradients[..., None]})


def test_noise_scale_is_near_the_closed_form():
    # With x ~ N(0, I), a weight error d and label noise s:
    # ‖G‖² = 4‖d‖² and tr(Σ) = 4((n + 1)‖d‖² + n s²). Here d is all ones.
    n, s = 10, 3.0
    x, y = regression(64 * 300 + 1, n)
    result = survey(linear(n), x, s * y, batch_size=64)
    assert result.noise_scale == pytest.approx(n + 1 + s**2, rel=0.15)
    # This many batches also cross a move of the totals into float64.
    expected = linear_gradients(x, s * y, 64).sum(axis=0)
    np.testing.assert_allclose(result.sums["m/a/kernel"][:, 0], expected, rtol=1e-5)


def test_noise_scale_weighs_a_short_batch_by_its_rows():
    x, y = regression(17)
    gradients, rows = linear_gradients(x, y, 8), np.array([8, 8, 1])
    mean = rows @ gradients / 17
    trace = rows @ ((gradients - mean) ** 2).sum(axis=1) / 2
    expected = trace / (mean @ mean - trace / 17)
    assert survey(linear(), x, y, batch_size=8).noise_scale == pytest.approx(expected, rel=1e-4)


def test_noise_scale_says_why_it_has_no_value():
    model, x, y = linear(1), np.ones((2, 1), "float32"), np.array([[0], [2]], "float32")
    at_minimum = survey(model, x, y, batch_size=1)
    assert at_minimum.noise_scale == math.inf and "lost in noise" in str(at_minimum)
    single = survey(model, x, y, batch_size=1, steps=1)
    assert math.isnan(single.noise_scale) and "needs two batches" in str(single)


def test_sampled_percentiles_are_within_ten_percent(monkeypatch):
    monkeypatch.setattr(totals, "_COUNTED_IN_FULL", 0)
    x, y = regression(24, 100_000)
    # Only every 16th column is large, which a stride could miss or hit alone.
    x[:, ::16] *= 100
    x[5] *= 3
    result = survey(linear(100_000), x, y, batch_size=2)
    elements = abs(linear_gradients(x, y, 2))
    for percent in (50, 99, 99.9):
        assert result.suggest_clipvalue(percent) == pytest.approx(
            np.percentile(elements, percent), rel=0.1
        )
    assert result.suggest_clipvalue(100) == pytest.approx(elements.max(), rel=1e-3)
    with pytest.warns(UserWarning, match="too few elements"):
        result.suggest_clipvalue(99.9999)


def test_nonfinite_batches_are_left_out():
    model, (x, y) = linear(), regression(32)
    x[9, 0], y[30] = np.nan, np.inf
    result = survey(model, x, y, batch_size=8)
    clean = survey(model, x[np.r_[:8, 16:24]], y[np.r_[:8, 16:24]], batch_size=8)
    assert result.nonfinite_batches == [1, 3]
    assert np.isfinite(result.global_norms).tolist() == [True, False, True, False]
    np.testing.assert_equal([result.sums, result.mean_abs], [clean.sums, clean.mean_abs])
    assert result.noise_scale == clean.noise_scale
    for suggestion in ("suggest_global_clipnorm", "suggest_clipnorm", "suggest_clipvalue"):
        assert getattr(result, suggestion)() == getattr(clean, suggestion)()
    assert "2 with NaN or Inf (batch 1, 3)" in str(result)

    nothing = survey(model, x[8:16], y[8:16])
    assert "locate_nonfinite" in str(nothing)
    for method in (nothing.suggest_clipnorm, nothing.suggest_clipvalue, nothing.plot_sums):
        with pytest.raises(ValueError, match="Every batch"):
            method()


def test_zero_gradients_warn_that_keras_would_not_clip():
    result = survey(linear(), np.zeros((4, 3), "float32"), np.zeros((4, 1), "float32"))
    assert "Every gradient is zero" in str(result)
    for suggest in (result.suggest_global_clipnorm, result.suggest_clipvalue):
        with pytest.warns(UserWarning, match="no clipping"):
            assert suggest() == 0


def test_an_unused_weight_has_zeros_and_a_scalar_keeps_its_shape():
    class Scale(keras.Layer):
        def build(self):
            self.used = self.add_weight((), "ones", name="used")
            self.unused = self.add_weight((2,), "ones", name="unused")

        def call(self, x):
            return x * self.used

    model = keras.Sequential([keras.Input([1]), Scale(name="s")], name="m")
    model.compile("sgd", "mse")
    result = survey(model, np.ones((4, 1), "float32"), np.zeros((4, 1), "float32"), batch_size=2)
    assert_matches(result, {"m/s/used": np.full(2, 2.0), "m/s/unused": np.zeros((2, 2))})


def test_the_optimizer_does_not_change_what_is_measured():
    inner = keras.optimizers.Adam(clipnorm=0.01, gradient_accumulation_steps=2)
    model = linear(optimizer=keras.optimizers.LossScaleOptimizer(inner), steps_per_execution=2)
    x, y = regression(24)
    result = survey(model, x, y, batch_size=8)
    assert_matches(result, {"m/a/kernel": linear_gradients(x, y, 8)[..., None]})


def test_training_false_turns_dropout_off():
    model = keras.Sequential([keras.Input([3]), keras.layers.Dropout(0.5), linear()])
    model.compile("sgd", "mse")
    x, y = (np.tile(part, (2, 1)) for part in regression(8))
    expected = np.linalg.norm(linear_gradients(x, y, 8), axis=1)
    inference = survey(model, x, y, batch_size=8, training=False)
    np.testing.assert_allclose(inference.global_norms, expected, rtol=1e-5)
    first, second = survey(model, x, y, batch_size=8).global_norms
    assert first != second, "each batch draws its own mask"


def test_shows_a_progress_bar_and_a_summary(capsys):
    model, (x, y) = linear(), regression(24)
    result = gradcb.survey_gradients(model, generator(x, y), steps=10)
    last_line = capsys.readouterr().out.rpartition("\r")[2]
    assert "3/3" in last_line and "gradient_norm" in last_line
    assert f"global_clipnorm={result.suggest_global_clipnorm():.3g}" in str(result)
    assert "batches: 3, samples: 24" in str(result) and "m/a/kernel" in str(result)
    survey(model, x, y)
    assert not capsys.readouterr().out


@pytest.mark.parametrize(
    "options",
    [{"batch_size": 0}, {"steps": 0}, {"steps": 1.5}, {"training": "no"}, {"verbose": 3}],
    ids=str,
)
def test_bad_arguments(options):
    ((name, value),) = options.items()
    with pytest.raises((TypeError, ValueError), match=f"Received: {name}={value!r}"):
        survey(linear(), *regression(8), **options)


def test_bad_arguments_of_suggestions():
    result = survey(linear(), *regression(8))
    with pytest.raises(ValueError, match="Received: factor=0"):
        result.suggest_clipnorm(0)
    with pytest.raises(TypeError, match="Received: factor='2'"):
        result.suggest_global_clipnorm("2")
    with pytest.raises(ValueError, match="Received: percentile=101"):
        result.suggest_clipvalue(101)


def test_refuses_an_uncompiled_model():
    with pytest.raises(ValueError, match="must be compiled"):
        survey(keras.Sequential([keras.layers.Dense(1)]), *regression(8))


@pytest.mark.parametrize("form", ["arrays", "pandas", "tf.data", "generator", "PyDataset"])
def test_refuses_empty_data(form):
    x, y = regression(0)
    data = (Batches(x, y, 0),) if form == "PyDataset" else FORMS[form](x, y)
    with pytest.raises(ValueError, match="at least one (sample|batch)"):
        survey(linear(), *data)


@pytest.mark.parametrize("form", [np.asarray, pd.DataFrame])
def test_sorted_rows_are_shuffled_repeatably_and_each_is_used_once(form, monkeypatch):
    monkeypatch.setattr("keras_gradcb._analysis.rows._MOST_BATCHES", 3)
    x = np.ones((200, 3), "float32")
    y = np.repeat(np.float32([[-7], [13]]), 100, axis=0)  # The halves' gradients are opposite.
    model, generators = linear(), (getstate(), np.random.get_state())
    first, again = (
        gradcb.survey_gradients(model, form(x), form(y), batch_size=20, verbose=0) for _ in "12"
    )
    np.testing.assert_equal((getstate(), np.random.get_state()), generators)
    np.testing.assert_array_equal(first.global_norms, again.global_norms)
    in_order = np.linalg.norm(linear_gradients(x, y, 20), axis=1)
    assert len(first.global_norms) == 10 and first.global_norms.mean() < in_order.mean() / 2
    np.testing.assert_allclose(*first.sums.values(), 0, atol=1e-4)
    start = survey(model, x, y, batch_size=20, steps=4, shuffle=True)
    np.testing.assert_array_equal(start.global_norms, first.global_norms[:4])
