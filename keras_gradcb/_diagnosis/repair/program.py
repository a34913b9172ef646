"""A compiled model with the arguments of its `fit`, what is wrong with it, and its fixed copies."""

import contextlib
import functools
import inspect
import random
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import keras
import numpy as np

from keras_gradcb._analysis.fresh import CannotClone, fresh_values
from keras_gradcb._analysis.generators import preserving_generators, seed_numpy
from keras_gradcb._analysis.saved_state import assign, preserving, restoring
from keras_gradcb._backend import backend
from keras_gradcb._diagnosis.checklist import KINDS, Checklist
from keras_gradcb._diagnosis.checks import loss_mismatch
from keras_gradcb._diagnosis.evidence import Evidence, at_scheduled_rate
from keras_gradcb._diagnosis.evidence.fit import FitArguments
from keras_gradcb._diagnosis.evidence.updates import is_distributed, rate_variable
from keras_gradcb._diagnosis.fixes import Fix, NotWritable
from keras_gradcb._diagnosis.ranking import serious
from keras_gradcb._diagnosis.records import Finding
from keras_gradcb._keras import internals, patches
from keras_gradcb._keras.copying import copy_model
from keras_gradcb._step import ModelState
from keras_gradcb._utils.names import described

_FIT_ARGUMENTS = [name for name in inspect.signature(keras.Model.fit).parameters if name != "self"]


class Lead(NamedTuple):
    """A finding, with the fixes that its check offers."""

    finding: Finding
    fixes: list[Fix]


@contextlib.contextmanager
def seeded() -> Iterator[None]:
    """Has all that runs inside draw the same numbers each time, and leaves no trace."""
    with (
        preserving_generators(reseeds=True),
        internals.preserving_names(),
        internals.own_seed_generator(),
    ):
        random.seed(0)
        seed_numpy(0)
        backend().seed_generators(0)
        yield


@contextlib.contextmanager
def sparing(model: keras.Model) -> Iterator[None]:
    """A lambda or a loss may reach the user's own layers, even from a copy."""
    with restoring() as stack:
        stack.enter_context(preserving(model, ModelState(backend(), model).everything))
        yield


def lead_of(evidence: Evidence, finding: Finding) -> Lead:
    fixes: dict[str, Fix] = {}
    offer = getattr(KINDS.get(finding.kind), "fixes", lambda *_: ())
    try:
        for fix in offer(evidence, finding):
            fixes.setdefault(fix.code or "".join(fix.by_hand), fix)
    except NotWritable:
        pass
    except Exception as error:  # The finding holds, and other fixes may.
        message = f"Writing a fix for `{finding.kind}` failed with {described(error)}."
        warnings.warn(message, stacklevel=2)
    return Lead(finding, [fix for code, fix in fixes.items() if code])


def leads_of(evidence: Evidence) -> list[Lead]:
    """Those of the problems and warnings, in their order."""
    with seeded(), at_scheduled_rate(evidence):
        return [lead_of(evidence, each) for each in serious(Checklist((), ()).findings(evidence))]


class Program:
    """Its model is never trained, so that each trial run starts from the same weights.

    Attributes:
        order: The user's number for each row of the arrays, if a fix has moved them.
        stale: The places in `model.weights` of those that the user's optimizer does not know.
    """

    def __init__(
        self, model: keras.Model, arguments: dict[str, Any], order: Any = None, stale: Any = ()
    ) -> None:
        self.model, self.arguments, self.order, self.stale = model, arguments, order, stale

    @functools.cached_property
    def fit(self) -> FitArguments:
        return FitArguments(self.model, self.arguments)

    def evidence_of(
        self, model: keras.Model, trial_steps: int = 0, on_step: Any = None
    ) -> Evidence:
        arguments = {"batch_size": None, **self.arguments}
        evidence = Evidence(model, trial_steps=trial_steps, verbose=0, **arguments)
        vars(evidence)["on_trial_step"] = on_step
        return evidence

    @property
    def evidence(self) -> Evidence:
        return self._examined[0]

    @functools.cached_property
    def leads(self) -> list[Lead]:
        """What shows before training."""
        return self._examined[1] or leads_of(self.evidence)

    @functools.cached_property
    def _examined(self) -> tuple[Evidence, list[Lead]]:
        """The evidence, and the leads if Keras refuses the shapes of the targets."""
        with seeded():
            try:
                evidence = self.evidence_of(self.model)
                _ = evidence.outputs
                return evidence, []
            except Exception:
                with contextlib.suppress(Exception), _without_losses(self.model):
                    evidence = self.evidence_of(self.model)
                    if found := list(loss_mismatch.refused_shapes(evidence)):
                        return evidence, [lead_of(evidence, finding) for finding in found]
                raise

    def with_fix(self, fix: Fix) -> "Program":
        """Runs the fix's lines, as the user's script would, on a copy."""
        with seeded():
            names = {**fix.names, **self.arguments, "callbacks": self.fit.callbacks}
            names |= {"model": copy_model(self.model), "keras": keras, "np": np}
            exec(fix.code, names)
        if names["callbacks"] is self.fit.callbacks:
            names = {**names, "callbacks": self.arguments.get("callbacks")}
        kept = (
            name for name in _FIT_ARGUMENTS if name in self.arguments or names.get(name) is not None
        )
        order = names.get("row_order", self.order)
        if "row_order" in names and self.order is not None:
            order = self.order[order]
        stale = () if fix.compiles else self.stale
        return Program(names["model"], {name: names[name] for name in kept}, order, stale)

    def restarted(self, evidence: Evidence) -> "Program | None":
        """The program before the fit that `evidence` is of. Pretrained layers stay as they are."""
        with seeded():
            model = copy_model(self.model)
            twins = zip(internals.layers(evidence.model), internals.layers(model), strict=True)
            kept = [twin for own, twin in twins if id(own) in evidence.pretrained_layers]
            try:
                values = fresh_values(model)
            except CannotClone:
                return None
        pretrained = {id(v) for layer in kept for v in internals.declared_variables(layer)}
        assign(pair for pair in values if id(pair[0]) not in pretrained)
        if (rate := rate_variable(model)) is not None and "learning_rate" in evidence.logs:
            rate.assign(evidence.logs["learning_rate"][0])
        return Program(model, self.arguments, stale=self.stale)


@contextlib.contextmanager
def _without_losses(model: keras.Model) -> Iterator[None]:
    """Losses and metrics take any shapes, so that a step can show what they are given."""

    def call(original: Callable, loss: keras.Loss, y_true: Any, y_pred: Any) -> Any:
        return keras.ops.mean(keras.ops.square(y_pred))

    handlers = {(keras.losses.MeanSquaredError, "call"): call}  # Keras' own losses share it.
    with patches.intercept(handlers), internals.shadowed(model, _compile_metrics=None):
        yield


def why_not_copied(model: keras.Model) -> str:
    if getattr(model, "optimizer", None) is None:
        return "it was compiled without an optimizer"
    if is_distributed(model):
        return "cannot make one under `tf.distribute`: build the model outside the scope for it"
    for layer in internals.layers(model):
        is_wrapper = isinstance(layer, keras.layers.TorchModuleWrapper)
        if not is_wrapper and any(True for _ in backend().native_state(layer)):
            return (
                f"'{layer.name}' holds state that is no Keras variable: make it with `add_weight`"
            )
    return ""
