import keras
import numpy as np
import pytest
from custom_steps import Applies, Custom, TwoPlayers, WritesWeights, apply, gradients_of
from helpers import (
    BACKEND,
    BATCH,
    Recorder,
    Weights,
    assert_reports,
    assert_same,
    batch_of,
    data,
    dense_model,
    fit,
    global_norm,
    in_each_mode,
    numpy_gradients,
    only_on,
    poisoned,
    record,
    sgd_gradients,
    values,
)

import keras_gradcb as gradcb

if BACKEND == "tensorflow":
    import tensorflow as tf
elif BACKEND == "jax":
    import jax

pytestmark = pytest.mark.filterwarnings("ignore:Step .* is skipped")


class AppliesStatefully(Custom):
    def step(self, x, y):
        loss, gradients = gradients_of(lambda: self.error(x, y), self.trainable_weights)
        self.optimizer.apply_gradients(zip(gradients, self.trainable_weights, strict=True))
        return {"loss": loss}


class CallsSuper(keras.Model):
    def train_step(self, *args):
        return super().train_step(*args)


class Tracked(Custom):
    """Logs a running mean under another name, as the VAE in Keras' examples does."""

    def __init__(self, *args):
        super().__init__(*args)
        self.tracker = keras.metrics.Mean(name="total_loss")

    def step(self, x, y):
        loss, gradients = gradients_of(lambda: self.error(x, y), self.trainable_weights)
        apply(self.optimizer, gradients, self.trainable_weights)
        self.tracker.update_state(loss)
        return {"loss": self.tracker.result()}


def check(build):
    x, y = data()
    weights, twin = Weights(), dense_model()
    fit(twin, x, y, weights)
    losses = [numpy_gradients(weights.seen[i], *batch_of(i, x, y))[0] for i in range(4)]
    for checks in [[], [gradcb.GradientNaNCheck("skip")]]:
        model = build()
        inputs = [np.insert(a, [4] * BATCH * len(checks), np.nan, axis=0) for a in (x, y)]
        recorder = Recorder(gradient_freq=2)
        history = fit(model, *inputs, recorder, *checks)
        applied = [report for report in recorder.reports if report.applied]
        assert len(recorder.reports) == 4 + len(checks)
        assert_reports(applied, weights.changes(0.1))
        np.testing.assert_allclose([report.loss for report in applied], losses, rtol=1e-4)
        assert_same(values(model.weights), values(twin.weights), 1e-6)
        assert set(history.history) == {"loss", "gradient_norm"}
        assert np.isfinite(history.history["loss"])


@in_each_mode
@pytest.mark.parametrize("cls", [Applies, AppliesStatefully, CallsSuper, Tracked])
def test_a_step_that_calls_an_optimizer_needs_no_change(cls, mode):
    check(lambda: dense_model(cls=cls, **mode))


def test_custom_step_with_steps_per_execution():
    check(lambda: dense_model(cls=Tracked, steps_per_execution=3))


@in_each_mode
def test_returned_gradients(mode):
    check(lambda: dense_model(cls=WritesWeights, **mode))


def test_returned_gradients_win_over_applied_ones():
    class ClipsByHand(Custom):
        def step(self, x, y):
            loss, gradients = gradients_of(lambda: self.error(x, y), self.trainable_weights)
            apply(self.optimizer, [g / 2 for g in gradients], self.trainable_weights)
            return {"loss": loss, "gradients": gradients}

    check(lambda: dense_model(keras.optimizers.SGD(0.2), cls=ClipsByHand))


@pytest.mark.parametrize("shown", [lambda g: g[1:], lambda g: g[::-1], lambda g: g[0]])
def test_returned_gradients_must_match_the_weights(shown):
    model = dense_model(cls=WritesWeights)
    model.shown = shown
    with pytest.raises((TypeError, ValueError), match="`trainable_weights`"):
        record(model, *data())


@in_each_mode
def test_a_step_that_does_neither_is_an_error(mode):
    class Silent(WritesWeights):
        def step(self, x, y):
            return {"loss": super().step(x, y)["loss"]}

    recorder = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda *_, **__: pytest.fail("too late")
    )
    with pytest.raises(RuntimeError, match='(?s)optimizer.apply.*"gradients": gradients'):
        record(dense_model(cls=Silent, **mode), *data(), recorder)


@in_each_mode
def test_infinite_loss_with_finite_gradients(mode):
    class Infinite(Applies):
        def error(self, x, y):
            return super().error(x, y) + np.inf

    model = dense_model(cls=Infinite, **mode)
    before = values(model.weights)
    with pytest.raises(gradcb.NonFiniteGradientError, match="the loss is not finite"):
        fit(model, *data(), gradcb.GradientNaNCheck())
    assert_same(values(model.weights), before)


@in_each_mode
def test_two_optimizers_make_one_step(mode):
    x, y = data()
    y = np.hstack([y, -y])
    expected = sgd_gradients(dense_model(cls=TwoPlayers, **mode), x, y)
    for checks in [], [gradcb.GradientNaNCheck()]:
        reports = record(dense_model(cls=TwoPlayers, **mode), x, y, *checks).reports
        assert_reports(reports, expected)
        shares = {
            "player": global_norm(expected[-1][:2]),
            "player_1": global_norm(expected[-1][2:]),
        }
        assert reports[-1].optimizer_norms == pytest.approx(shares, rel=1e-4)
        assert reports[-1].loss is None


@in_each_mode
@pytest.mark.parametrize("bad_player", [0, 1])
def test_an_earlier_finite_update_stays_applied(bad_player, mode):
    x, y = data(1)
    y = np.hstack([y, -y])
    y[0, bad_player] = np.nan
    model = dense_model(cls=TwoPlayers, **mode)
    before = values(model.trainable_weights)
    with pytest.raises(gradcb.NonFiniteGradientError) as caught:
        fit(model, x, y, gradcb.GradientNaNCheck())
    moved = [(a != b).any() for a, b in zip(before, values(model.trainable_weights), strict=True)]
    assert moved == [bad_player == 1] * 2 + [False] * 2
    is_admitted = "'player' made earlier in the step was applied" in str(caught.value)
    assert is_admitted == (bad_player == 1)


class Conditional(Custom):
    """Updates only on batches whose first target is not 0."""

    def step(self, x, y):
        weights = self.trainable_weights
        loss, gradients = gradients_of(lambda: self.error(x, y), weights)
        if BACKEND != "jax":
            keras.ops.cond(
                y[0, 0] != 0, lambda: apply(self.optimizer, gradients, weights), lambda: None
            )
            return {"loss": loss}
        old = [v.value for v in weights], [v.value for v in self.optimizer.variables]
        new = jax.lax.cond(
            y[0, 0] != 0,
            lambda: self.optimizer.stateless_apply(old[1], gradients, old[0]),
            lambda: old,
        )
        for variable, value in zip(
            weights + self.optimizer.variables, new[0] + new[1], strict=True
        ):
            variable.assign(value)
        return {"loss": loss}


@in_each_mode
def test_apply_inside_a_cond(mode):
    check(lambda: dense_model(cls=Conditional, **mode))
    x, y = data()
    y[[0, 8]] = 0
    recorder = record(dense_model(cls=Conditional, **mode), x, y)
    assert (recorder.column("step"), recorder.column("batch")) == ([1, 2], [1, 3])
    assert_reports(recorder.reports, sgd_gradients(dense_model(cls=Conditional), x, y)[1::2])


@only_on("tensorflow", "jax", lacks="traced functions")
@in_each_mode
def test_apply_under_the_users_own_traced_function(mode):
    def build():
        model = dense_model(cls=Applies, **mode)
        first = values(model.weights)
        if BACKEND == "tensorflow":
            model.step = tf.function(model.step)
        else:
            update = jax.jit(lambda *args: model.optimizer.stateless_apply(*args))
            vars(model)["optimizer"].build(model.trainable_weights)

            def step(x, y):
                weights, slots = model.trainable_weights, model.optimizer.variables
                loss, gradients = gradients_of(lambda: model.error(x, y), weights)
                new = update([v.value for v in slots], gradients, [v.value for v in weights])
                for variable, value in zip(weights + slots, new[0] + new[1], strict=True):
                    variable.assign(value)
                return {"loss": loss}

            model.step = step
        fit(model, *data(1))
        model.set_weights(first)
        models.append(model)
        return model

    models = []
    check(build)
    # The NaN check must not stay behind in the user's function.
    models[-1].make_train_function(force=True)
    fit(models[-1], poisoned(data(1)[0], 0), data(1)[1])
    assert np.isnan(values(models[-1].weights)[0]).any()


@only_on("tensorflow", lacks="tf.function")
def test_a_decorated_train_step():
    class Decorated(keras.Model):
        @tf.function
        def train_step(self, data):
            return super().train_step(data)

    check(lambda: dense_model(cls=Decorated))


@only_on("tensorflow", "torch", lacks="stateful optimizers")
def test_an_optimizer_outside_the_model_and_one_that_cannot_be_seen():
    outside = keras.optimizers.SGD(0.1)

    class UsesGlobal(Custom):
        def step(self, x, y):
            loss, gradients = gradients_of(lambda: self.error(x, y), self.trainable_weights)
            outside.apply(gradients, self.trainable_weights)
            self.also(gradients, self.trainable_weights)
            return {"loss": loss}

    model = dense_model(cls=UsesGlobal)
    model.also = lambda *_: None
    assert_reports(record(model, *data()).reports, sgd_gradients(dense_model(), *data()))
    model.compile("sgd")
    model.also = model.optimizer.apply
    with pytest.raises(RuntimeError, match="could not be seen"):
        record(model, *data())


@only_on("torch", lacks="gradients that are cleared in place")
def test_gradients_cleared_in_place():
    class Clears(Applies):
        def step(self, x, y):
            logs = super().step(x, y)
            self.zero_grad(set_to_none=False)
            return logs

    check(lambda: dense_model(cls=Clears))


def test_a_weight_that_the_step_leaves_out_has_zero_gradient():
    class LastLayerOnly(Custom):
        def step(self, x, y):
            weights = self.trainable_weights[2:]
            loss, gradients = gradients_of(lambda: self.error(x, y), weights)
            apply(self.optimizer, gradients, weights)
            return {"loss": loss}

    model = dense_model(cls=LastLayerOnly)
    model.optimizer.build(model.trainable_weights[2:])
    _, expected = numpy_gradients(values(model.weights), *data())
    gradients = list(gradcb.compute_gradients(model, *data()).values())
    assert_same(gradients, [0 * expected[0], 0 * expected[1], *expected[2:]], 1e-5)


class Critic(Custom):
    """Makes three updates a batch, each for one column of the targets."""

    def step(self, x, y):
        weights = self.trainable_weights
        for i in range(3):
            loss, gradients = gradients_of(lambda i=i: self.error(x, y[:, i : i + 1]), weights)
            apply(self.optimizer, gradients, weights)
        return {"critic_loss": loss}


class LoopingCritic(Custom):
    def step(self, x, y):
        def update(i, _):
            weights = self.trainable_weights
            loss, gradients = gradients_of(lambda: self.error(x, y[:, i : i + 1]), weights)
            apply(self.optimizer, gradients, weights)
            return loss

        return {"critic_loss": keras.ops.fori_loop(0, 3, update, 0.0)}


CRITICS = [Critic, *[LoopingCritic] * (BACKEND == "tensorflow")]


@pytest.mark.parametrize("cls", CRITICS)
def test_steps_count_batches_when_each_makes_several_updates(cls):
    x, y = data(2)
    y = np.hstack([y] * 3)
    model, restored = dense_model(cls=cls), dense_model(cls=cls)
    assert [record(model, x, y).column("step") for _ in range(2)] == [[1, 2], [3, 4]]
    # As in a new process, after `BackupAndRestore`.
    restored.optimizer.iterations.assign(model.optimizer.iterations)
    recorder = Recorder(gradient_freq=5)
    fit(restored, x, y, recorder)
    assert recorder.column("step") == [5, 6]
    assert [report.gradients is not None for report in recorder.reports] == [True, False]


@pytest.mark.parametrize("cls", CRITICS)
@pytest.mark.parametrize("bad_update", [0, 2])
def test_the_message_is_true_when_one_of_several_updates_is_bad(cls, bad_update):
    x, y = data(1)
    y = np.hstack([y] * 3)
    y[1, bad_update] = np.nan
    model = dense_model(cls=cls)
    before = values(model.weights)
    with pytest.raises(gradcb.NonFiniteGradientError) as caught:
        fit(model, x, y, gradcb.GradientNaNCheck())
    assert values([model.optimizer.iterations]) == [bad_update]
    assert (values(model.weights)[0] == before[0]).all() == (bad_update == 0)
    assert ("No weight was changed" in str(caught.value)) == (bad_update == 0)
    assert (caught.value.origin.phase, caught.value.origin.rows) == ("targets", (1,))


@only_on("tensorflow", lacks="model that is built by its step alone")
@pytest.mark.filterwarnings("error::UserWarning")
def test_a_dry_run_does_not_call_a_model_that_its_step_never_calls():
    class Holder(keras.Model):
        def __init__(self):
            super().__init__()
            self.inner = keras.layers.Dense(1, kernel_initializer="zeros")

        def train_step(self, batch):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean((self.inner(batch[0]) - batch[1]) ** 2)
            self.optimizer.apply(tape.gradient(loss, self.inner.weights), self.inner.weights)
            return {"loss": loss}

    model, (x, y) = Holder(), data()
    model.compile("sgd")
    _, bias = gradcb.compute_gradients(model, x, y).values()
    assert bias == pytest.approx(-2 * y.mean())
