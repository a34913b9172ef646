"""Temporary, per-thread interception of methods.

A `train_step` may keep its optimizer anywhere, even in a global, so methods are replaced on
the class. The replacement exists only while a step runs or traces, and other threads pass
straight through it.
"""

import contextlib
import functools
import pkgutil
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import keras

from keras_gradcb._keras.table import moved, owner_of

Patch = tuple[Any, str]  # A class or module, and a name in it.
Handlers = Mapping[Patch, Callable[..., Any]]

# These keep a compiler that reads Python source, AutoGraph or Dynamo, out of a function.
_HIDERS = {
    "tensorflow": "tensorflow:autograph.experimental.do_not_convert",
    "torch": "torch:compiler.disable",
}


class _Local(threading.local):
    active: tuple[Handlers, ...] = ()


_local = _Local()
_lock = threading.Lock()
_users: dict[Patch, int] = {}
_originals: dict[Patch, Any] = {}


@contextlib.contextmanager
def intercept(handlers: Handlers) -> Iterator[None]:
    """Sends this thread's calls of each method to `handler(original, self, *args, **kwargs)`."""
    patches = [(_owner(cls, name), name) for cls, name in handlers]
    previous = _local.active
    installed = []
    try:
        with _lock:
            for patch in patches:
                _install(patch)
                installed.append(patch)
        _local.active = (*previous, dict(zip(patches, handlers.values(), strict=True)))
        yield
    finally:
        _local.active = previous
        with _lock:
            for patch in installed:
                _remove(patch)


def overriders(base: type, name: str) -> list[Patch]:
    """The patches of a method in `base` and in each subclass that overrides it."""
    classes = [base]
    for cls in classes:
        classes.extend(cls.__subclasses__())
    owners = [cls for cls in classes if name in vars(cls)]
    if hasattr(base, name) or not owners:
        owners.append(_owner(base, name))
    return [(owner, name) for owner in dict.fromkeys(owners)]


def _owner(cls: Any, name: str) -> Any:
    owner_of(name)
    for owner in getattr(cls, "__mro__", [cls]):
        if name in vars(owner):
            return owner
    raise moved(name)


def _install(patch: Patch) -> None:
    if patch not in _users:
        cls, name = patch
        _originals[patch] = vars(cls)[name]
        setattr(cls, name, _dispatcher(patch, getattr(cls, name)))
    _users[patch] = _users.get(patch, 0) + 1


def _remove(patch: Patch) -> None:
    _users[patch] -= 1
    if not _users[patch]:
        del _users[patch]
        setattr(*patch, _originals.pop(patch))


# Cached because `torch.compile` compiles again whenever it meets a new function.
@functools.lru_cache(maxsize=64)
def _dispatcher(patch: Patch, original: Callable[..., Any]) -> Callable[..., Any]:
    def dispatch(*args: Any, **kwargs: Any) -> Any:
        call = original
        for handlers in _local.active:
            if patch in handlers:
                call = functools.partial(handlers[patch], call)
        return call(*args, **kwargs)

    hider = _HIDERS.get(keras.backend.backend())
    return pkgutil.resolve_name(hider)(dispatch) if hider else dispatch
