"""Temporary, per-thread interception of methods.

A `train_step` may keep its optimizer anywhere, even in a global, so methods are replaced on
the class. The replacement exists only while a step runs or traces, and other threads pass
straight through it.
"""

import contextlib
import functools
import pkgutil
import threading
from collections.abc import Callable, Iterator
from typing import Any

import keras

from keras_gradcb._keras.table import moved, owner_of

Patch = tuple[Any, str]  # A class or module, and a name in it.
Handlers = dict[Patch, Callable[..., Any]]

# These decorators keep a compiler that reads Python source, AutoGraph or Dynamo, out of a function.
_DO_NOT_COMPILE = {
    "tensorflow": "tensorflow:autograph.experimental.do_not_convert",
    "torch": "torch:compiler.disable",
}


class _ThreadState(threading.local):
    active: tuple[Handlers, ...] = ()  # One entry for each open `intercept`, the innermost last.


_thread = _ThreadState()
_lock = threading.Lock()
_users: dict[Patch, int] = {}  # How many `intercept`s, in all threads, need each patch.
_originals: dict[Patch, Any] = {}


@contextlib.contextmanager
def intercept(handlers: Handlers) -> Iterator[None]:
    """Sends this thread's calls of each method to `handler(original, self, *args, **kwargs)`."""
    handlers = {(_owner(cls, name), name): handler for (cls, name), handler in handlers.items()}
    previous = _thread.active
    installed = []
    try:
        with _lock:
            for patch in handlers:
                _install(patch)
                installed.append(patch)
        _thread.active = (*previous, handlers)
        yield
    finally:
        _thread.active = previous
        with _lock:
            for patch in installed:
                _remove(patch)


def outermost_only(handlers: Handlers) -> Handlers:
    """The same handlers, except that none of them is called while one of them is running."""
    is_running = False

    def handle(handler: Callable, original: Callable, /, *args: Any, **kwargs: Any) -> Any:
        nonlocal is_running
        if is_running:
            return original(*args, **kwargs)
        is_running = True
        try:
            return handler(original, *args, **kwargs)
        finally:
            is_running = False

    return {patch: functools.partial(handle, handler) for patch, handler in handlers.items()}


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
    """The class that defines the method, which may be a base of `cls`."""
    owner_of(name)  # Raises if the name is not in the table.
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
    """The replacement for a method. It calls the current thread's handlers, innermost first."""

    def dispatch(*args: Any, **kwargs: Any) -> Any:
        call = original
        for handlers in _thread.active:
            if patch in handlers:
                call = functools.partial(handlers[patch], call)
        return call(*args, **kwargs)

    decorator = _DO_NOT_COMPILE.get(keras.backend.backend())
    return pkgutil.resolve_name(decorator)(dispatch) if decorator else dispatch
