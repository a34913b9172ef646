"""What the step needs to know about a Keras optimizer, whatever it wraps."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import keras

from keras_gradcb._backend.internals import private

_MULTI_OPTIMIZER = getattr(keras.optimizers, "MultiOptimizer", None)


def is_dynamic_scaler(optimizer: Any) -> bool:
    return isinstance(optimizer, keras.optimizers.LossScaleOptimizer)


def loss_scale(optimizer: Any) -> Any:
    """The factor that the optimizer will divide its gradients by, or `None`."""
    if is_dynamic_scaler(optimizer):
        return optimizer.dynamic_scale.value if optimizer.built else float(optimizer.initial_scale)
    factor = getattr(optimizer, "loss_scale_factor", None)
    return None if factor is None else float(factor)


def innermost(optimizer: Any) -> list[Any]:
    """The optimizers that do the updating."""
    if is_dynamic_scaler(optimizer):
        return innermost(optimizer.inner_optimizer)
    if _MULTI_OPTIMIZER in type(optimizer).__mro__:
        return list(optimizer.optimizers)
    return [optimizer]


def count_updates(optimizer: Any) -> int:
    counts = [keras.ops.convert_to_numpy(inner.iterations) for inner in innermost(optimizer)]
    return int(max(counts, default=0))


def shapes_gradients(optimizer: Any) -> bool:
    """Whether the gradient as applied depends on the optimizer's variables."""
    return optimizer is not None and (
        is_dynamic_scaler(optimizer)
        or any(o.gradient_accumulation_steps for o in innermost(optimizer))
    )


def clips(optimizer: Any) -> bool:
    return any(o.clipnorm or o.clipvalue or o.global_clipnorm for o in innermost(optimizer))


def optimizers_of(model: Any) -> list[Any]:
    """The optimizers among a model's attributes, also inside lists and dicts."""
    found = {}
    for value in vars(model).values():
        if isinstance(value, dict):
            value = list(value.values())
        for item in value if isinstance(value, list | tuple) else [value]:
            if isinstance(item, keras.optimizers.Optimizer):
                found[id(item)] = item
    return list(found.values())


def own_variables(optimizer: Any) -> list[Any]:
    """The variables that a built optimizer updates when it is given gradients alone."""
    return private(optimizer, "_trainable_variables")


def build(optimizer: Any, variables: Sequence[Any]) -> None:
    if not optimizer.built:
        with private("backend", "name_scope")(optimizer.name, caller=optimizer):
            optimizer.build(list(variables))
        optimizer.built = True


@dataclasses.dataclass(frozen=True)
class Accumulation:
    """One optimizer's `gradient_accumulation_steps`, for some of a call's variables."""

    steps: int
    due: Any  # Whether this batch ends in an update.
    accumulators: dict[int, Any]  # By position in the call; `None` before the optimizer is built.


def accumulations(optimizer: Any, variables: Sequence[Any]) -> list[Accumulation]:
    inner_optimizers = innermost(optimizer)
    found = []
    for inner in inner_optimizers:
        steps = inner.gradient_accumulation_steps
        if not steps:
            continue
        indices = private(inner, "_trainable_variables_indices")
        accumulators = {}
        for position, variable in enumerate(variables):
            index = indices.get(private(inner, "_var_key")(variable)) if inner.built else None
            if index is not None:
                accumulators[position] = private(inner, "_accumulated_gradients")[index]
            elif len(inner_optimizers) == 1:
                accumulators[position] = None
        due = keras.ops.equal((private(inner, "_iterations").value + 1) % steps, 0)
        found.append(Accumulation(steps, due, accumulators))
    return found
