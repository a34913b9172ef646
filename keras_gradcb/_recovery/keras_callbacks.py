"""The state of Keras' own callbacks, for a backup and after a rewind."""

import math
import os
from typing import Any

import keras
import numpy as np
from keras import callbacks

from keras_gradcb._fit import neighbours
from keras_gradcb._keras import private
from keras_gradcb._utils import storage
from keras_gradcb._utils.names import unique

# What a backup holds of each.
# `History.epoch` stays the list of this call's epochs, as when Keras reuses a `History`.
_ATTRIBUTES = {
    callbacks.EarlyStopping: ("best", "best_epoch", "best_weights", "wait"),
    callbacks.ModelCheckpoint: ("best", "_batches_seen_since_last_saving"),
    callbacks.ReduceLROnPlateau: ("best", "wait", "cooldown_counter"),
    callbacks.History: ("history",),
    callbacks.SwapEMAWeights: ("_ema_weights_in_model",),
    callbacks.TensorBoard: ("_global_train_batch",),
    callbacks.CSVLogger: (),
}
_WITH_PATIENCE = callbacks.EarlyStopping, callbacks.ReduceLROnPlateau


def get_states(model: keras.Model) -> dict[str, Any]:
    found = by_class_name(of_type(model, *_ATTRIBUTES))
    return {name: _get_state(callback) for name, callback in found.items()}


def set_states(model: keras.Model, states: dict[str, Any], writes_files: bool) -> None:
    for name, callback in by_class_name(of_type(model, *_ATTRIBUTES)).items():
        state = dict(states.get(name, {}))
        content = state.pop("file", None)
        vars(callback).update(state)
        if content is not None and writes_files:
            _continue_file(callback, content.tobytes())


def has_stopped_early(model: keras.Model) -> bool:
    return any(stopper.stopped_epoch for stopper in of_type(model, callbacks.EarlyStopping))


def best_scores(model: keras.Model) -> list[Any]:
    """Those of the checkpoints that are on disk."""
    return [checkpoint.best for checkpoint in of_type(model, callbacks.ModelCheckpoint)]


def spare_this_epoch(model: keras.Model) -> None:
    """Keeps a run that has just overshot from being stopped before it recovers or is rewound."""
    for stopper in of_type(model, callbacks.EarlyStopping):
        stopper.wait = min(stopper.wait, stopper.patience - 2)


def renew_patience(model: keras.Model) -> None:
    """The epoch in which a run diverged is no reason to stop it, or to lower its rate again."""
    for callback in of_type(model, *_WITH_PATIENCE):
        callback.wait = -1


def forget_nan(model: keras.Model) -> None:
    """Keras takes any first epoch as the best. If that logged NaN, none would ever be better."""
    for callback in of_type(model, callbacks.ModelCheckpoint, *_WITH_PATIENCE):
        if callback.best is not None and math.isnan(callback.best):
            is_better = callback.monitor_op  # Not yet set in a resumed fit.
            callback.best = is_better and (math.inf if is_better(0.0, 1e30) else -math.inf)


def of_type(model: keras.Model, *types: type) -> list[Any]:
    """Those callbacks of the model's running fit that are of one of these types."""
    return [callback for callback in neighbours.of(model) if isinstance(callback, types)]


def by_class_name(found: list[Any]) -> dict[str, Any]:
    """The names under which a backup holds these callbacks."""
    return dict(zip(unique([type(callback).__name__ for callback in found]), found, strict=True))


def _get_state(callback: callbacks.Callback) -> dict[str, Any]:
    kinds = (kind for kind in _ATTRIBUTES if isinstance(callback, kind))
    names = (name for kind in kinds for name in _ATTRIBUTES[kind])
    values = {name: (private if name[0] == "_" else getattr)(callback, name) for name in names}
    if isinstance(callback, callbacks.CSVLogger):
        with storage.open_file(os.fspath(callback.filename), "rb") as file:
            values["file"] = np.frombuffer(file.read(), "uint8")
    return _storable(values)


def _continue_file(logger: callbacks.CSVLogger, content: bytes) -> None:
    """The logger has emptied its file, or would repeat the epochs that came after the backup."""
    logger.on_train_end()
    with storage.open_file(os.fspath(logger.filename), "wb") as file:
        file.write(content)
    appends, logger.append = logger.append, True
    logger.on_train_begin()
    logger.append = appends


def _storable(value: Any) -> Any:
    """Any callback may put anything into the logs, and that must not end the fit."""
    if isinstance(value, dict):
        return {str(key): _storable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_storable, value))
    if value is None or isinstance(value, str | int | float):
        return value
    array = keras.ops.convert_to_numpy(value) if keras.ops.is_tensor(value) else np.asarray(value)
    is_plain = not array.dtype.hasobject and array.dtype.kind not in "mM"
    return array if is_plain else str(value)
