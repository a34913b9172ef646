"""Trains a model with its real step, and puts everything back."""

import contextlib
from collections.abc import Iterator

import keras
import numpy as np

from keras_gradcb._analysis.generators import preserving_generators
from keras_gradcb._analysis.saved_state import (
    Values,
    assign,
    on_device,
    preserving,
    restoring,
)
from keras_gradcb._analysis.updates import first_state
from keras_gradcb._backend import backend, backend_module
from keras_gradcb._keras import internals, optimizers, patches
from keras_gradcb._step import Batch, InstrumentedStep, ModelState, Plan
from keras_gradcb._step.rules import RateFactor
from keras_gradcb._step.sources import SETTINGS_COLUMNS


class TrialRun:
    """Trains at any multiple of the learning rate, which is an input of one compiled step."""

    def __init__(self, model: keras.Model, batch: Batch, stack: contextlib.ExitStack) -> None:
        ops = backend()
        ops.sync(model)
        # A `MultiOptimizer` that is given a function lists its optimizers only once it is built.
        updaters = [optimizers.updater_of(model.optimizer, w) for w in model.trainable_weights]
        self._optimizers = list(dict.fromkeys([*optimizers.all_of(model), *updaters]))
        stack.enter_context(internals.preserving_names())
        stack.enter_context(preserving(model, self._variables(model)))
        stack.enter_context(patches.intercept(ops.lenient_losses(any_range=True)))
        for optimizer in self._optimizers:
            stack.enter_context(optimizers.left_unbuilt(optimizer))

        step = InstrumentedStep(ops, model, Plan((RateFactor(),)), needs_loss=True)
        self._function = backend_module("dry_run").make_dry_run(step, batch, True, True)
        if ops.is_stateless or not step.is_custom:
            optimizers.build(model.optimizer, model.trainable_variables)
        self._start = on_device(self._variables(model))
        self._seeds = on_device(ModelState(ops, model).seeds)
        self._weights = ModelState(ops, model).weights

    def _variables(self, model: keras.Model) -> list[keras.Variable]:
        in_optimizers = [v for each in self._optimizers for v in optimizers.own_state(each)]
        everything = [*ModelState(backend(), model).everything, *in_optimizers]
        return list({id(variable): variable for variable in everything}.values())

    def restart(self, fresh: Values | None) -> None:
        """Goes back to the model as it was, or to `fresh` weights and an unused optimizer."""
        assign([*self._start, *(fresh or [])])
        # A custom step may have built its optimizer since, and those variables start anew too.
        kept = set() if fresh else {id(variable) for variable, _ in self._start}
        for optimizer in self._optimizers:
            if not kept.issuperset(map(id, optimizers.own_state(optimizer))):
                assign((v, first) for v, first in first_state(optimizer) if id(v) not in kept)

    def step(self, batch: Batch, factor: float) -> float:
        """The batch's loss before its update."""
        settings = np.full((1, SETTINGS_COLUMNS), factor, np.float32)
        outputs = self._function(batch, settings)
        if outputs.result.loss is None:
            raise NoLoss
        return outputs.result.loss

    def losses(self, batches: list[Batch]) -> np.ndarray:
        """The losses at the present weights, under the same dropout masks at every call.

        This disturbs the optimizer's state, so `restart` before training again.
        """
        assign(self._seeds)
        weights, losses = on_device(self._weights), []
        with preserving_generators():
            for batch in batches:
                losses.append(self.step(batch, 0.0))
                # Even a rate of 0 can change the weights. Ftrl divides by it, for example.
                assign(weights)
        return np.array(losses)


class NoLoss(Exception):
    """The train step shows no loss, so trial runs cannot be compared."""


@contextlib.contextmanager
def trial_run(model: keras.Model, batch: Batch) -> Iterator[TrialRun]:
    """Afterwards the model, its optimizers and the random generators are as they were."""
    with restoring() as stack:
        yield TrialRun(model, batch, stack)
