"""Everything that we rely on upstream is there, is checked, and is put back."""

import fnmatch
import inspect
import pkgutil
import re

import keras
import pytest
from custom_steps import Applies
from helpers import BACKEND, Asks, data, dense_model, fit, poisoned
from packaging.version import Version

import keras_gradcb as gradcb
from keras_gradcb._keras import internals, patches, table

OTHERS = {"tensorflow", "jax", "torch"} - {BACKEND}
ROWS = [row for row in table.TABLE if OTHERS.isdisjoint(row[1].split("."))]
# The patches of Keras that only some backends need.
NEEDED_BY = {
    (keras.Optimizer, "stateless_apply"): "jax",
    (keras.Layer, "call"): "tensorflow",
    (keras.Layer, "_maybe_build"): "tensorflow torch",
    (keras.Variable, "assign"): "torch",
}
# Names with nothing in their place in an older Keras.
TOO_NEW = {"_epoch"} if Version(keras.version()) < Version("3.16") else set()


def rows(*uses):
    return [(pkgutil.resolve_name(o), names.split()) for use, o, names in ROWS if use in uses]


def family(owner):
    classes = [owner]
    for cls in classes if inspect.isclass(owner) else ():
        classes += type.__subclasses__(cls)
    return [*classes, *getattr(owner, "__mro__", ())]


def matching(owner, pattern):
    return [(cls, name) for cls in family(owner) for name in fnmatch.filter(vars(cls), pattern)]


def use_everything():
    """Reaches each place that patches or shadows, and ends one fit with an error."""
    x, y = data(2)
    middle = [keras.layers.Dropout(0.1), keras.layers.ActivityRegularization(l2=0.1)]
    model = dense_model(middle=middle, jit_compile=BACKEND != "torch")
    gradcb.compute_gradients(model, x, y, training=False)
    custom = dense_model(cls=Applies)
    custom.spare = keras.layers.Dense(1)  # Never built.
    with pytest.raises(gradcb.NonFiniteGradientError):
        fit(custom, poisoned(x, 1), y, gradcb.GradientNaNCheck(), Asks(learning_rate_factor=0.5))
    gradcb.diagnose(model, x, y)
    gradcb.loss_gradients(model, x, y)
    if BACKEND == "torch":
        from keras_gradcb._backend.torch import dry_run

        with patches.intercept(dry_run._simulations()):
            pass
    return model, custom, custom.optimizer


def test_each_listed_patch_is_made_and_undone_and_no_other(monkeypatch):
    listed = [(o, p) for o, patterns in rows(table.PATCH) for p in patterns]
    before = {patch: vars(patch[0])[patch[1]] for row in listed for patch in matching(*row)}
    made, install = set(), patches._install
    monkeypatch.setattr(patches, "_install", lambda patch: (made.add(patch), install(patch)))
    instances = use_everything()
    assert made <= before.keys()
    needed = [row for row in listed if BACKEND in NEEDED_BY.get(row, BACKEND)]
    assert [row for row in needed if made.isdisjoint(matching(*row))] == []
    assert [patch for patch in before if vars(patch[0])[patch[1]] is not before[patch]] == []
    for owner, names in rows(table.SHADOW):
        for instance in filter(lambda instance: isinstance(instance, owner), instances):
            methods = [name for name in names if inspect.isfunction(getattr(owner, name, None))]
            assert vars(instance).keys().isdisjoint(methods)


def test_each_listed_name_is_in_its_owners_code():
    for owner, names in rows(table.IMPORT):
        assert all(table.imported(name) is getattr(owner, name) for name in names)
    for use in table.READ, table.SHADOW, table.MAYBE:
        for owner, names in rows(use):
            found = [name for name in names if name in TOO_NEW or is_defined(owner, name)]
            assert found if use == table.MAYBE else found == names, (owner, names)


def is_defined(owner, name):
    """An instance's attribute shows only in the code that assigns it."""
    if name == "_keras_logits":
        return hasattr(keras.activations.softmax(keras.ops.ones((1, 2))), name)
    if any(hasattr(cls, name) for cls in family(owner)):
        return True
    modules = {inspect.getmodule(cls) for cls in getattr(owner, "__mro__", [inspect.unwrap(owner)])}
    sources = (inspect.getsource(m) for m in modules if getattr(m, "__file__", "").endswith(".py"))
    return any(re.search(rf"\b{name}\b\"?[ ,:(]", source) for source in sources)


def test_a_name_that_has_moved_gives_one_clear_error(monkeypatch):
    class Moved:
        pass

    for use, owner, names in ROWS:
        for name in (name for name in names.split() if "*" not in name and use != table.MAYBE):
            with monkeypatch.context() as context:
                if use == table.IMPORT:
                    context.delattr(pkgutil.resolve_name(owner), name)
                attempts = {
                    table.IMPORT: lambda name=name: table.imported(name),
                    table.READ: lambda name=name: table.private(Moved(), name),
                    table.SHADOW: lambda name=name: internals.shadowed(
                        Moved(), **{name: 1}
                    ).__enter__(),
                    table.PATCH: lambda name=name: patches.intercept(
                        {(Moved, name): print}
                    ).__enter__(),
                }
                with pytest.raises(RuntimeError, match=f"it has no `{name}`"):
                    attempts[use]()


def test_an_unlisted_name_cannot_be_used():
    with pytest.raises(LookupError, match="must be listed"):
        table.private(keras.layers.Dense(1), "_called")
    with (
        pytest.raises(LookupError, match="must be listed"),
        patches.intercept({(keras.Layer, "build"): print}),
    ):
        pass
