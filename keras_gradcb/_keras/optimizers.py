"""What the step needs to know about a Keras optimizer, whatever it wraps."""

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal

import keras

from keras_gradcb._backend import backend
from keras_gradcb._keras.internals import attributes
from keras_gradcb._keras.table import private

_MULTI_OPTIMIZER = getattr(keras.optimizers, "MultiOptimizer", None)
_NEVER_SQUARE = keras.optimizers.SGD, keras.optimizers.Lion, keras.optimizers.Adamax


def is_from_keras(optimizer: Any) -> bool:
    """Whether it is Keras' own, with all that it wraps. Those leave their gradients unchanged."""
    return _is_keras_class(type(optimizer)) and all(map(is_from_keras, _wrapped(optimizer)))


def _is_keras_class(cls: type) -> bool:
    return cls.__module__.startswith("keras.src.")


def _overrides(optimizer: Any, name: str) -> bool:
    users = itertools.takewhile(lambda cls: not _is_keras_class(cls), type(optimizer).__mro__)
    return any(name in vars(cls) for cls in users)


def _wrapped(optimizer: Any) -> list[Any]:
    """The optimizers that this one hands its gradients to."""
    if isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
        return [optimizer.inner_optimizer]
    if _is_multi(optimizer):
        return list(optimizer.optimizers)
    # Without an `apply` of its own, a wrapper can only borrow another's update rule.
    return optimizers_of(optimizer) if _overrides(optimizer, "apply") else []


def _is_multi(optimizer: Any) -> bool:
    return _MULTI_OPTIMIZER in type(optimizer).__mro__


def _splits_variables(optimizer: Any) -> bool:
    inner = _wrapped(optimizer)
    return len(inner) > 1 or any(map(_splits_variables, inner))


def is_dynamic_scaler(optimizer: Any) -> bool:
    """Whether it must see an overflow, so that it can lower its loss scale."""
    return isinstance(optimizer, keras.optimizers.LossScaleOptimizer) or any(
        map(is_dynamic_scaler, _wrapped(optimizer))
    )


def loss_scale(optimizer: Any) -> Any:
    """The factor that the optimizer will divide its gradients by, or `None`."""
    if _overrides(optimizer, "scale_loss"):
        one = keras.ops.ones((), "float32")
        scale = optimizer.scale_loss(one)
        return None if scale is one else scale
    if isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
        return optimizer.dynamic_scale.value if optimizer.built else float(optimizer.initial_scale)
    if optimizer.loss_scale_factor is not None:
        return float(optimizer.loss_scale_factor)
    scales = [loss_scale(inner) for inner in _wrapped(optimizer)]
    if any(scale is not scales[0] and scale != scales[0] for scale in scales):
        raise RuntimeError(
            f"The optimizers inside '{optimizer.name}' have different loss scales, so its "
            "gradients have no single size. Give them the same `loss_scale_factor`."
        )
    return scales[0] if scales else None


def innermost(optimizer: Any) -> list[Any]:
    """The optimizers that do the updating. A user's wrapper may do some of it too."""
    found = [leaf for inner in _wrapped(optimizer) for leaf in innermost(inner)]
    only_wraps = _is_multi(optimizer) or isinstance(optimizer, keras.optimizers.LossScaleOptimizer)
    return found if only_wraps else [optimizer, *found]


def squares_in(optimizer: Any) -> Literal["norm", "elements"] | None:
    """What of a gradient gets squared in the weight's own type, if anything."""
    inner_optimizers = innermost(optimizer)
    if any(inner.global_clipnorm for inner in inner_optimizers):
        return "norm"
    safe = [o.clipnorm or o.clipvalue or isinstance(o, _NEVER_SQUARE) for o in inner_optimizers]
    return None if all(safe) else "elements"


def count_updates(optimizer: Any) -> int:
    counts = [keras.ops.convert_to_tensor(inner.iterations) for inner in innermost(optimizer)]
    return max((int(backend().to_numpy(count)) for count in counts), default=0)


def call_counter(optimizer: Any) -> Any:
    """The variable that counts calls of `apply`, also those that only accumulate."""
    return private(optimizer, "_iterations")


def start_averages(model: Any) -> None:
    """Sets `use_ema`'s averages to the weights, if no update has done so yet.

    They start at zero, and `fit` ends by copying them into the weights. The first update
    overwrites them, so training does not change.
    """
    for inner in [] if model.optimizer is None else innermost(model.optimizer):
        if inner.use_ema and inner.built:
            backend().sync(model)
            if not backend().to_numpy(call_counter(inner).value):
                averages = private(inner, "_model_variables_moving_average")
                for average, weight in zip(averages, own_variables(inner), strict=True):
                    if average is not None:
                        average.assign(backend().copy(weight))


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
    return list(dict.fromkeys(o for _, o in attributes(model, keras.optimizers.Optimizer)))


def own_variables(optimizer: Any) -> list[Any]:
    """The variables that a built optimizer updates when it is given gradients alone."""
    return private(optimizer, "_trainable_variables")


def build(optimizer: Any, variables: Sequence[Any]) -> None:
    if not optimizer.built:
        with keras.name_scope(optimizer.name, caller=optimizer):
            optimizer.build(list(variables))
        optimizer.built = True


@dataclasses.dataclass(frozen=True)
class Accumulation:
    """One optimizer's `gradient_accumulation_steps`, for some of a call's variables."""

    steps: int
    due: Any  # Whether this batch ends in an update.
    accumulators: dict[int, Any]  # By position in the call; `None` before the optimizer is built.


def accumulations(optimizer: Any, variables: Sequence[Any]) -> list[Accumulation]:
    found = []
    for inner in innermost(optimizer):
        steps = inner.gradient_accumulation_steps
        if not steps:
            continue
        indices = private(inner, "_trainable_variables_indices")
        accumulators = {}
        for position, variable in enumerate(variables):
            index = indices.get(private(inner, "_var_key")(variable)) if inner.built else None
            if index is not None:
                accumulators[position] = private(inner, "_accumulated_gradients")[index]
            elif not inner.built and not _splits_variables(optimizer):
                accumulators[position] = None
        due = keras.ops.equal((call_counter(inner).value + 1) % steps, 0)
        found.append(Accumulation(steps, due, accumulators))
    return found


@dataclasses.dataclass(frozen=True)
class ApplyCall:
    """A call of an optimizer's `apply`."""

    gradients: list[Any]
    variables: list[Any]
    _args: tuple  # The arguments after the gradients.
    _kwargs: dict[str, Any]

    def is_void(self) -> bool:
        """Whether Keras will ignore or refuse it by itself."""
        return len(self.gradients) != len(self.variables) or all(g is None for g in self.gradients)

    def make(self, apply: Callable[..., Any], optimizer: Any, gradients: list[Any]) -> Any:
        """Makes the call, with these gradients."""
        return apply(optimizer, gradients, *self._args, **self._kwargs)


def read_apply(optimizer: Any, args: tuple, kwargs: dict[str, Any]) -> ApplyCall:
    """Finds the gradients and variables. An optimizer of the user's may take more arguments."""
    kwargs = dict(kwargs)
    gradients = args[0] if args else kwargs.pop("grads", None)
    variables = args[1] if len(args) > 1 else kwargs.get("trainable_variables")
    if not isinstance(gradients, Iterable) or not isinstance(variables, Iterable | None):
        raise TypeError(
            f"keras_gradcb cannot tell the gradients and variables that {type(optimizer).__name__}"
            ".apply was given. They must be its first two arguments, passed by position or as "
            "`grads` and `trainable_variables`."
        )
    if variables is None:
        return ApplyCall(list(gradients), list(own_variables(optimizer)), args[1:], kwargs)
    variables = list(variables)
    if len(args) > 1:
        return ApplyCall(list(gradients), variables, (variables, *args[2:]), kwargs)
    return ApplyCall(list(gradients), variables, (), {**kwargs, "trainable_variables": variables})
