"""A backup's file: one `.npz` of arrays and a JSON index, which is replaced atomically.

The zip format has checksums, and nothing in the file is a pickle.
"""

import json
import os
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np

from keras_gradcb._recovery import migration
from keras_gradcb._utils import storage

FORMAT = 2
NAME = "gradcb_backup.npz"
_NEXT, _PREVIOUS = f"{NAME}.part", f"{NAME}.bkp"
FILES = _PREVIOUS, _NEXT, NAME


class DamagedBackup(OSError):
    """A backup's file is incomplete or cannot be read."""


def save(folder: str, state: dict[str, Any], keeps_previous: bool) -> None:
    """The new file is complete before the old one is touched. So one of the two is valid at any
    time, also on a file system that renames by copying."""
    arrays: dict[str, Any] = {}
    index = json.dumps({"format": FORMAT, "state": _encode(state, arrays, "")})
    arrays["index"] = np.frombuffer(index.encode(), np.uint8)
    files = storage.files_at(folder)
    files.makedirs(folder)
    with storage.on_disk(f"{folder}/{_NEXT}", "wb") as path, open(path, "wb") as file:
        np.savez(file, **arrays)
        file.flush()
        os.fsync(file.fileno())
    if keeps_previous and storage.is_file(f"{folder}/{NAME}"):
        files.rename(f"{folder}/{NAME}", f"{folder}/{_PREVIOUS}", overwrite=True)
    files.rename(f"{folder}/{_NEXT}", f"{folder}/{NAME}", overwrite=True)


def load(folder: str) -> dict[str, Any] | None:
    """The latest backup that is valid, or `None` if the folder has none of ours."""
    damage = None
    for name in NAME, _NEXT, _PREVIOUS:
        if not storage.is_file(f"{folder}/{name}"):
            continue
        try:
            state = _read(f"{folder}/{name}")
        except DamagedBackup as error:
            if name != _NEXT:  # That one was being written, so it is no surprise.
                damage = damage or error
            continue
        if name == _PREVIOUS and damage:
            warnings.warn(f"{damage} The one before it is tried instead.", stacklevel=2)
        return {**state, "file": name}
    if damage:
        raise damage
    return None


def repair(folder: str, loaded: dict[str, Any]) -> None:
    """Gives the file that was loaded the main name, or the next save could overwrite it."""
    if (name := loaded["file"]) != NAME:
        storage.files_at(folder).rename(f"{folder}/{name}", f"{folder}/{NAME}", overwrite=True)


def _read(path: str) -> dict[str, Any]:
    with storage.on_disk(path, "rb") as local, open(local, "rb") as file:
        try:
            arrays = np.load(file, allow_pickle=False)
            index = json.loads(arrays["index"].tobytes())
            version = index["format"]
            state = _decode(index["state"], arrays) if version <= FORMAT else None
        except MemoryError:
            raise
        except Exception as error:  # Damage shows in many ways, depending on where it is.
            raise DamagedBackup(
                f"The backup {path} is incomplete or damaged ({type(error).__name__}), and nothing "
                "was restored from it. Delete it to train from the start."
            ) from error
    if state is None:
        raise ValueError(
            f"The backup {path} has format {version}, and this release of keras_gradcb reads up to "
            f"format {FORMAT}. Nothing was restored. Upgrade keras_gradcb, or choose another "
            "`backup_dir`."
        )
    return migration.from_format_1(state) if version == 1 else state


def _encode(value: Any, arrays: dict[str, Any], where: str) -> Any:
    """Gives JSON values, and moves NumPy arrays to `arrays`. `where` is a path for the message.

    Every dict in the result is a tag, so no key of the user's can be mistaken for one.
    """
    if isinstance(value, np.ndarray):
        # TensorFlow's strings come as objects.
        array = np.array(value.tolist()) if value.dtype.hasobject else value
        if not array.dtype.hasobject:
            name, is_exotic = str(len(arrays)), array.dtype.isbuiltin == 2  # Such as bfloat16.
            arrays[name] = array.view(f"u{array.itemsize}") if is_exotic else array
            return {"array": name, "dtype": array.dtype.name if is_exotic else None}
    elif isinstance(value, np.generic):
        return _encode(value.item(), arrays, where)
    elif isinstance(value, Mapping) and all(isinstance(key, str) for key in value):
        return {"dict": {k: _encode(v, arrays, f"{where}/{k}") for k, v in value.items()}}
    elif isinstance(value, Mapping) and all(isinstance(key, str | int) for key in value):
        return {"pairs": [[k, _encode(v, arrays, f"{where}/{k}")] for k, v in value.items()]}
    elif isinstance(value, list | tuple):
        items = [_encode(item, arrays, where) for item in value]
        return items if isinstance(value, list) else {"tuple": items}
    elif value is None or isinstance(value, str | int | float):
        return value
    raise TypeError(
        "`get_backup_state` must return JSON values and NumPy arrays, in dicts with strings or "
        f"integers as keys. The last backup is unchanged. Received: a {type(value).__name__} at "
        f"'{where[1:]}'"
    )


def _decode(value: Any, arrays: Mapping[str, np.ndarray]) -> Any:
    match value:
        case {"array": name, "dtype": dtype}:
            return arrays[name].view(dtype) if dtype else arrays[name]
        case {"dict": items}:
            return {key: _decode(item, arrays) for key, item in items.items()}
        case {"pairs": items}:
            return {key: _decode(item, arrays) for key, item in items}
        case {"tuple": items}:
            return tuple(_decode(items, arrays))
        case list():
            return [_decode(item, arrays) for item in value]
    return value
