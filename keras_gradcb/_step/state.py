"""Everything in a model that a train step can change. A skipped step and a dry run restore it."""

import functools
from collections.abc import Iterable

import keras

from keras_gradcb._keras import internals, optimizers, private
from keras_gradcb._step.ops import NativeState, Ops


class ModelState:
    """A model's variables, grouped by how a step changes them."""

    def __init__(self, ops: Ops, model: keras.Model) -> None:
        self._ops, self._model = ops, model
        self.layers = internals.layers(model)

    @functools.cached_property
    def forward(self) -> list[keras.Variable]:
        """What an ordinary forward pass writes, such as batch-norm statistics."""
        found = []
        for layer in self.layers:
            # A wrapped module's frozen weights, and quantized ones, can be huge and stay the same.
            if not isinstance(layer, keras.layers.TorchModuleWrapper):
                declared = private(layer, "_non_trainable_variables")
                found += [v for v in declared if v.dtype not in ("int8", "uint8")]
            if isinstance(layer, keras.layers.RNN) and layer.stateful and layer.built:
                found += keras.tree.flatten(layer.states)
            if isinstance(layer, keras.layers.SpectralNormalization) and layer.built:
                found.append(layer.kernel)
        return _distinct([*found, *self._native_in("forward")])

    @functools.cached_property
    def metrics(self) -> list[keras.Variable]:
        """The variables of all metrics."""
        # A model's `metrics` leaves out those of inner models, and an override may list only some.
        metrics = [*self._model.metrics]
        for layer in self.layers:
            metrics += private(layer, "_metrics")
            if layer is not self._model and isinstance(layer, keras.Model) and layer.compiled:
                metrics += layer.metrics
        return _distinct(v for metric in metrics for v in metric.variables)

    @functools.cached_property
    def seeds(self) -> list[keras.Variable]:
        """The states of the random generators."""
        generators = [g for layer in self.layers for g in private(layer, "_seed_generators")]
        generators.append(internals.global_seed_generator())
        states = [generator.state for generator in generators if generator is not None]
        return _distinct([*states, *self._native_in("seeds")])

    @functools.cached_property
    def weights(self) -> list[keras.Variable]:
        """All other weights, trainable or frozen. Few steps write these except through an
        optimizer, so they are copied only when a step does."""
        found = self._native_in("weights")
        for layer in self.layers:
            found += internals.declared_variables(layer)
        forward = set(map(id, self.forward))
        return _distinct(v for v in found if id(v) not in forward)

    @functools.cached_property
    def optimizer_variables(self) -> list[keras.Variable]:
        """These are copied only when a step writes one itself, such as a learning rate."""
        return _distinct(v for o in optimizers.optimizers_of(self._model) for v in o.variables)

    @property
    def everything(self) -> list[keras.Variable]:
        return [*self.forward, *self.metrics, *self.seeds, *self.weights, *self.optimizer_variables]

    @functools.cached_property
    def _native(self) -> list[NativeState]:
        return [item for layer in self.layers for item in self._ops.native_state(layer)]

    def _native_in(self, role: str) -> list[keras.Variable]:
        return [item for item in self._native if item.role == role]


def start_averages(ops: Ops, model: keras.Model) -> None:
    """Sets `use_ema`'s averages to the weights, if no update has done so yet.

    They start at zero, and `fit` ends by copying them into the weights. The first update
    overwrites them, so training does not change.
    """
    for inner in [] if model.optimizer is None else optimizers.innermost(model.optimizer):
        if inner.use_ema and inner.built:
            ops.sync(model)
            if not ops.to_numpy(optimizers.call_counter(inner).value):
                averages = private(inner, "_model_variables_moving_average")
                for average, weight in zip(averages, optimizers.own_variables(inner), strict=True):
                    if average is not None:
                        average.assign(ops.copy(weight))


def _distinct(variables: Iterable[keras.Variable]) -> list[keras.Variable]:
    return list({id(v): v for v in variables}.values())
