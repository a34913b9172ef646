"""Temporary, per-thread interception of methods.

A `train_step` may keep its optimizer anywhere, even in a global, so methods are replaced on
the class. The replacement exists only while a step runs or traces, and other threads pass
straight through it.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from keras_gradcb._backend import backend

Seam = tuple[Any, str]  # A class or module, and a name in it.
Handlers = Mapping[Seam, Callable[..., Any]]


class _Local(threading.local):
    active: tuple[Handlers, ...] = ()


_local = _Local()
_lock = threading.Lock()
_users: dict[Seam, int] = {}
_originals: dict[Seam, Any] = {}


@contextlib.contextmanager
def intercept(handlers: Handlers) -> Iterator[None]:
    """Sends this thread's calls of each method to `handler(original, self, *args, **kwargs)`."""
    seams = [(_owner(cls, name), name) for cls, name in handlers]
    previous = _local.active
    installed = []
    try:
        with _lock:
            for seam in seams:
                _install(seam)
                installed.append(seam)
        _local.active = (*previous, dict(zip(seams, handlers.values(), strict=True)))
        yield
    finally:
        _local.active = previous
        with _lock:
            for seam in installed:
                _remove(seam)


def overriders(base: type, name: str) -> list[Seam]:
    """The seams of a method in `base` and in each subclass that overrides it."""
    seams = {(_owner(base, name), name): None}
    pending = [base]
    while pending:
        cls = pending.pop()
        pending.extend(cls.__subclasses__())
        if name in vars(cls):
            seams[cls, name] = None
    return list(seams)


def _owner(cls: Any, name: str) -> Any:
    return next(owner for owner in getattr(cls, "__mro__", [cls]) if name in vars(owner))


def _install(seam: Seam) -> None:
    if seam not in _users:
        cls, name = seam
        _originals[seam] = vars(cls)[name]
        setattr(cls, name, _dispatcher(seam, getattr(cls, name)))
    _users[seam] = _users.get(seam, 0) + 1


def _remove(seam: Seam) -> None:
    _users[seam] -= 1
    if not _users[seam]:
        del _users[seam]
        setattr(*seam, _originals.pop(seam))


# Cached because `torch.compile` compiles again whenever it meets a new function.
@functools.lru_cache(maxsize=64)
def _dispatcher(seam: Seam, original: Callable[..., Any]) -> Callable[..., Any]:
    def dispatch(*args: Any, **kwargs: Any) -> Any:
        call = original
        for handlers in _local.active:
            if seam in handlers:
                call = functools.partial(handlers[seam], call)
        return call(*args, **kwargs)

    return backend().opaque(dispatch)
