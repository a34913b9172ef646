"""The private Keras names that all backends rely on."""

import contextlib
import importlib
import inspect
from collections.abc import Iterator
from typing import Any

import keras

_ABSENT = object()


def unknown_keras(detail: str) -> RuntimeError:
    return RuntimeError(
        f"keras_gradcb cannot measure gradients on Keras {keras.version()}: {detail}. "
        "Upgrade keras_gradcb, or install a Keras from 3.10 to 3.16."
    )


def private(owner: Any, name: str) -> Any:
    """An attribute of an object, or of a module below `keras.src`, that Keras may rename."""
    if isinstance(owner, str):
        with contextlib.suppress(ImportError):
            owner = importlib.import_module(f"keras.src.{owner}")
    value = getattr(owner, name, _ABSENT)
    if value is _ABSENT:
        raise unknown_keras(f"it has no `{name}` where one is expected")
    return value


@contextlib.contextmanager
def shadowed(instance: Any, **values: Any) -> Iterator[None]:
    """Sets attributes for a while, out of sight of Keras' tracking."""
    attributes = vars(instance)
    previous = {name: attributes[name] for name in values if name in attributes}
    attributes.update(values)
    try:
        yield
    finally:
        for name in values:
            del attributes[name]
        attributes.update(previous)


def make_train_function(model: Any, train_step: Any, **attributes: Any) -> Any:
    """Has Keras compile `train_step` as it would the model's own, and leaves the model as it is."""
    with shadowed(model, train_step=train_step, train_function=None, **attributes):
        model.make_train_function()
        return model.train_function


def has_custom_step(model: Any) -> bool:
    return getattr(model.train_step, "__func__", None) is not keras.Model.train_step


def calling_callback_list() -> Any:
    """The `CallbackList` whose hook is running, or `None`. A callback is not told its list."""
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code is keras.callbacks.CallbackList.on_train_begin.__code__:
            return frame.f_locals.get("self")
        frame = frame.f_back
    return None


def refuse_keras_2(model: Any) -> None:
    if any(cls.__module__.startswith("tf_keras.") for cls in type(model).__mro__):
        raise TypeError(
            "keras_gradcb needs a Keras 3 model, and this one is from Keras 2 (`tf_keras`). "
            "Build it with `import keras`, and unset TF_USE_LEGACY_KERAS. "
            f"Received: model={model!r}"
        )


def layers(model: Any) -> list[Any]:
    return private(model, "_flatten_layers")()


def forward_state(model: Any) -> list[Any]:
    """Variables that a forward pass may write, such as batch-norm statistics.

    These are the ones a layer declared as not trainable. Frozen and quantized weights are left
    out: they can be huge, and nothing writes them.
    """
    found = []
    for layer in layers(model):
        declared = private(layer, "_non_trainable_variables")
        found += [v for v in declared if v.dtype not in ("int8", "uint8")]
        if isinstance(layer, keras.layers.RNN) and layer.stateful and layer.built:
            found += keras.tree.flatten(layer.states)
        if isinstance(layer, keras.layers.SpectralNormalization) and layer.built:
            found.append(layer.kernel)
    return _distinct(found)


def metric_state(model: Any) -> list[Any]:
    # A model that overrides `metrics` may list only some of those it holds.
    metrics = [*model.metrics, *private(model, "_metrics")]
    return _distinct([v for metric in metrics for v in metric.variables])


def seed_state(model: Any) -> list[Any]:
    generators = [g for layer in layers(model) for g in private(layer, "_seed_generators")]
    shared = global_seed_generator()
    return _distinct([g.state for g in [*generators, shared] if g is not None])


def global_seed_generator() -> Any:
    return private("backend.common.global_state", "get_global_attribute")("global_seed_generator")


def drop_global_seed_generator() -> None:
    private("backend.common.global_state", "set_global_attribute")("global_seed_generator", None)


def _distinct(variables: list[Any]) -> list[Any]:
    return list({id(v): v for v in variables}.values())


def build_symbolically(model: Any, batch: Any) -> None:
    """Builds the model, its loss and its metrics, but not its optimizer."""
    with shadowed(model, optimizer=None):
        private(model, "_symbolic_build")(data_batch=batch)


def has_unbuilt_metrics(model: Any) -> bool:
    metrics = private(model, "_compile_metrics")
    return metrics is not None and not metrics.built


def spare_loss(model: Any) -> dict[str, Any]:
    """Attributes for `shadowed` under which the model's compiled loss stays unbuilt, if it is.

    `fit` reads an extra batch to build the loss, which draws random numbers. It still must.
    """
    loss = private(model, "_compile_loss")
    if loss is None or loss.built:
        return {}
    given = private(loss, "_user_loss"), private(loss, "_user_loss_weights")
    return {"_compile_loss": type(loss)(*given, output_names=loss.output_names)}


@contextlib.contextmanager
def data_adapter(x: Any, y: Any, sample_weight: Any, batch_size: int) -> Iterator[Any]:
    """Keras' own reader for any data that `fit` takes."""
    adapter = private("trainers.data_adapters", "get_data_adapter")(
        x, y, sample_weight=sample_weight, batch_size=batch_size, shuffle=False
    )
    # Not the adapter's epoch hooks: those would let a `PyDataset` reshuffle itself.
    workers = getattr(adapter, "enqueuer", None)
    if workers:
        # Newer versions take the epoch.
        workers.start(*[0] * len(inspect.signature(workers.start).parameters))
    try:
        yield adapter
    finally:
        if workers:
            workers.stop()


def print_message(text: str) -> None:
    """Prints as Keras does, so `keras.utils.disable_interactive_logging` applies."""
    private("utils.io_utils", "print_msg")(text)
