"""`diagnose` with each optimizer that Keras ships, against what that optimizer really does."""

import re

import keras
import numpy as np
import pytest
from diagnosis_helpers import IDS, VALUES, X, accusations, build, classifier, kinds, mlp, train
from helpers import BACKEND, on_one_backend, values
from keras import layers, optimizers

import keras_gradcb as gradcb

WRAPPERS = ("Optimizer", "LossScaleOptimizer", "MultiOptimizer")
NAMES = [
    name
    for name, cls in vars(optimizers).items()
    if isinstance(cls, type) and issubclass(cls, optimizers.Optimizer) and name not in WRAPPERS
]
with_multi = pytest.mark.skipif(not hasattr(optimizers, "MultiOptimizer"), reason="too new")


def each_optimizer(*on_every_backend):
    marks = {name: () if name in on_every_backend else on_one_backend for name in NAMES}
    return pytest.mark.parametrize("name", [pytest.param(n, marks=m) for n, m in marks.items()])


@each_optimizer("Ftrl", "ScheduleFreeAdamW")
def test_a_trial_has_the_losses_of_a_fit(name):
    model = mlp(optimizer=getattr(optimizers, name)(0.01))
    x, y = X[:32], VALUES[:32]
    diagnosis = gradcb.diagnose(model, x, y, trial_steps=3)
    assert "diverged" not in diagnosis.scope and not model.optimizer.built
    model.optimizer.build(model.trainable_weights)
    losses = train(model, x, y, 4)
    assert diagnosis.trials[0].losses == pytest.approx(losses[:3], rel=1e-3)
    before, after = map(float, re.search(r"from (\S+) to (\S+) at", diagnosis.scope).groups())
    assert (before, after) == pytest.approx((losses[0], losses[3]), rel=2e-3)


@each_optimizer("ScheduleFreeAdamW")
def test_a_fresh_trial_has_the_losses_of_a_new_model(name):
    def new():
        fixed = {"kernel_initializer": keras.initializers.GlorotUniform(seed=1)}
        body = layers.Dense(8, "tanh", **fixed), layers.Dense(1, **fixed)
        model = build(*body, optimizer=getattr(optimizers, name)(0.01))
        model.optimizer.build(model.trainable_weights)
        return model

    model, x, y = new(), X[:32], VALUES[:32]
    train(model, x, y, 2)
    trials = gradcb.diagnose(model, x, y, trial_steps=3).trials
    fresh = next(trial for trial in trials if trial.fresh)
    assert fresh.losses == pytest.approx(train(new(), x, y), rel=1e-3)


@each_optimizer("Lamb")
@pytest.mark.parametrize("rate", [1e-6, 0.03, 0.9])
def test_the_rate_is_judged_by_the_update_that_is_made(name, rate):
    wide = [layers.Dense(512, "tanh", use_bias=False), layers.Dense(1, use_bias=False)]
    model = build(*wide, optimizer=getattr(optimizers, name)(rate))
    said = " ".join(f.message for f in gradcb.diagnose(model, X[:64], VALUES[:64]).findings)
    # The oracle gives the real optimizer the real gradient twice, and looks at the second update.
    gradients = gradcb.compute_gradients(model, X[:64], VALUES[:64]).values()
    seen = [values(model.weights)]
    for _ in range(2):
        model.optimizer.apply(list(map(keras.ops.convert_to_tensor, gradients)), model.weights)
        seen.append(values(model.weights))
    norm = np.linalg.norm
    share = np.median([norm(c - b) / norm(a) for a, b, c in zip(*seen, strict=True)])
    if claimed := re.search(r"by about (\S+) of their size", said):
        assert share / 3 < float(claimed[1]) < 3 * share
    else:
        assert 1e-5 < share < 1.5 or "SGD overshoots" in said


@on_one_backend
@pytest.mark.parametrize("name", NAMES)
def test_a_default_optimizer_gets_no_warning(name):
    assert accusations(gradcb.diagnose(classifier(getattr(optimizers, name)()), X, IDS)) == []


@on_one_backend
@pytest.mark.skipif("ScheduleFreeAdamW" not in NAMES, reason="too new")
def test_an_optimizers_own_warm_up_is_not_a_low_rate():
    model = mlp(optimizer=optimizers.ScheduleFreeAdamW(1e-3, warmup_steps=5000))
    assert gradcb.diagnose(model, X, VALUES).findings == ()
    train(model, X, VALUES, 1)
    assert gradcb.diagnose(model, X, VALUES, trial_steps=4).findings == ()


def multi(rate, bias_rate, by_function=False):
    kernels, biases = optimizers.Adam(rate), optimizers.SGD(bias_rate)
    by_name = optimizers.OptimizerMap(kernels, {".*bias": biases})
    choose = (lambda variable: by_name[variable.path]) if by_function else by_name
    return optimizers.MultiOptimizer(choose), kernels


@with_multi
@pytest.mark.parametrize("by_function", [False, True])
def test_a_multi_optimizer_before_and_in_a_fit(by_function):
    if by_function and BACKEND != "torch":
        pytest.skip("the same on every backend")
    optimizer, inner = multi(0.01, 0.01, by_function)
    model, x, y = mlp(optimizer=optimizer), X[:32], VALUES[:32]
    diagnosis = gradcb.diagnose(model, x, y, trial_steps=3)
    assert diagnosis.findings == () and not inner.built
    losses = train(model, x, y, 3, callback := gradcb.GradientDiagnosis())
    assert diagnosis.trials[0].losses == pytest.approx(losses, rel=1e-3)
    assert callback.diagnosis.findings == ()


@with_multi
@on_one_backend
def test_the_rates_of_a_multi_optimizer():
    assert gradcb.diagnose(classifier(multi(0.0, 0.1)[0]), X, IDS).healthy
    assert kinds(gradcb.diagnose(classifier(multi(0.0, 0.0)[0]), X, IDS).findings) == [
        "learning_rate"
    ]
    slow = gradcb.diagnose(classifier(multi(1e-6, 1e-6)[0]), X, IDS, trial_steps=30)
    factor = float(re.search(r"MultiOptimizer by (\S+)\.$", slow.findings[0].advice)[1])
    fixed = classifier(multi(1e-6 * factor, 1e-6 * factor)[0])
    assert train(fixed, X, IDS, 8)[-1] < 0.5 * np.log(4)
