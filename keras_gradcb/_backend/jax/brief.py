"""Compiles functions that run only a few times, where XLA's optimizations cost more than they save.

A diagnosis traces the same program again and again: in each fit, and for each copy of a model.
So executables are shared by the text of their program, and their host callbacks are redirected.
"""

import collections
import contextlib
import contextvars
import functools
import hashlib
import re
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

_MOST_EXECUTABLES = 16  # That each thread keeps.
# Together these compile a model's step about seven times as fast on a CPU.
_QUICK_OPTIONS = {"xla_backend_optimization_level": 0, "xla_cpu_use_fusion_emitters": False}
# A program that moves more data for each of its lines loses more in running than they save.
_MOST_BYTES_A_LINE = 100_000
_CALLBACK = re.compile(r"custom_call @\w*callback")
_kept = contextvars.ContextVar[list[Any]]("kept")
_thread = threading.local()


@contextlib.contextmanager
def keeping() -> Iterator[list[Any]]:
    """Gives the list that keeps alive the `Link`s that are made meanwhile, and their targets."""
    token = _kept.set(kept := list[Any]())
    try:
        yield kept
    finally:
        _kept.reset(token)


class Link:
    """A weak reference for a trace to hold. JAX caches traces, and would keep the model too."""

    def __init__(self, target: Any) -> None:
        self.target = weakref.ref(target)
        _kept.get([]).extend([self, target])


class Receiver(Link):
    """A host callback, which can be pointed at another function."""

    uses = 0  # In the text of a program.

    def __call__(self, array: Any) -> None:
        if function := self.target():
            function(np.asarray(array))


def jit(function: Callable[..., Any]) -> Callable[..., Any]:
    """As `jax.jit`. The `Receiver`s of a call must have been called before the next one."""
    known: dict[Any, tuple] = {}

    def call(*args: Any) -> Any:
        if jax.config.jax_disable_jit:
            return function(*args)
        leaves, structure = jax.tree.flatten(args)
        types = structure, *((jax.typeof(x), getattr(x, "sharding", None)) for x in leaves)
        if types not in known:
            with keeping() as kept:
                lowered = jax.jit(function).lower(*args)
            own = [each for each in kept if isinstance(each, Receiver)]
            known[types] = *_shared(lowered, own, types), [each.target for each in own], kept
        executable, receivers, targets, _ = known[types]
        for receiver, target in zip(receivers, targets, strict=True):
            receiver.target = target
        return executable(*args)

    return call


def _shared(lowered: Any, receivers: list[Receiver], types: Any) -> tuple[Any, list[Receiver]]:
    """An executable of this program, with the receivers that it calls in place of these."""
    recent = vars(_thread).setdefault("executables", collections.OrderedDict())
    text = lowered.as_text()
    # The text does not say which function a callback runs, and the user's cannot be redirected.
    if len(_CALLBACK.findall(text)) != sum(receiver.uses for receiver in receivers):
        return _compile(lowered, text), receivers
    key = hashlib.sha256(text.encode()).digest(), types, lowered.out_tree, len(receivers)
    if key not in recent:
        recent[key] = _compile(lowered, text), receivers
    recent.move_to_end(key)
    if len(recent) > _MOST_EXECUTABLES:
        recent.popitem(last=False)
    return recent[key]


def _compile(lowered: Any, text: str) -> Any:
    traffic = (lowered.cost_analysis() or {}).get("bytes accessed", 0) if _options() else 0
    return lowered.compile(_options() if traffic < _MOST_BYTES_A_LINE * text.count("\n") else {})


@functools.cache
def _options() -> dict[str, Any]:
    """XLA's options come and go, and it refuses those that it does not know."""
    known = {}
    for name, value in _QUICK_OPTIONS.items() if jax.default_backend() == "cpu" else ():
        with contextlib.suppress(jax.errors.JaxRuntimeError):
            jax.jit(lambda: 0).lower().compile({name: value})
            known[name] = value
    return known
