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


def running_fit(model: Any) -> tuple[Any, Any]:
    """The `CallbackList` and the epoch iterator of the model's `fit` that has called us.

    Keras tells a callback neither. Both are `None` outside Keras' own `fit`.
    """
    code = inspect.unwrap(keras.Model.fit).__code__
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code is code and frame.f_locals["self"] is model:
            return frame.f_locals.get("callbacks"), frame.f_locals.get("epoch_iterator")
        frame = frame.f_back
    return None, None


def refuse_keras_2(model: Any) -> None:
    if any(cls.__module__.startswith("tf_keras.") for cls in type(model).__mro__):
        raise TypeError(
            "keras_gradcb needs a Keras 3 model, and this one is from Keras 2 (`tf_keras`). "
            "Build it with `import keras`, and unset TF_USE_LEGACY_KERAS. "
            f"Received: model={model!r}"
        )


def layers(model: Any) -> list[Any]:
    return private(model, "_flatten_layers")()


def attributes(owner: Any, kinds: Any) -> Iterator[tuple[str, Any]]:
    """The names and values of the attributes of these types, also inside lists and dicts."""
    for name, value in vars(owner).items():
        if isinstance(value, kinds):
            yield name, value
        elif isinstance(value, list | tuple | dict) and value:
            items = value.items() if isinstance(value, dict) else enumerate(value)
            yield from ((f"{name}/{key}", item) for key, item in items if isinstance(item, kinds))


def global_seed_generator() -> Any:
    return private("backend.common.global_state", "get_global_attribute")("global_seed_generator")


def drop_global_seed_generator() -> None:
    private("backend.common.global_state", "set_global_attribute")("global_seed_generator", None)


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
