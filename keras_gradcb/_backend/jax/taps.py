"""Taps on JAX. Inside a user's own `jit`, `scan` or `vmap` they report through host callbacks.

The tap is a primitive of its own because `jax.custom_vjp` would forbid the forward-mode
derivatives that physics-informed networks take.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from keras_gradcb._backend.taps import OpListener, TapListener


class _Tap:
    """A step may differentiate a tap several times. We report the last, which is the training's."""

    def __init__(self, listener: TapListener) -> None:
        self.listener = listener
        self.derivatives = 0
        self._reported = False

    def report(self, derivative: int, gradient: np.ndarray) -> None:
        if derivative != self.derivatives:
            return
        if self._reported:
            self.listener.on_loop()
        self._reported = True
        self.listener.on_gradient(gradient)


def _send(receiver: Callable[[np.ndarray], None], tensor: Any) -> None:
    """Hands `tensor` to the host, whole even under `vmap`."""

    @jax.custom_batching.custom_vmap
    def send(x: Any) -> tuple[()]:
        jax.debug.callback(lambda array: receiver(np.asarray(array)), x)
        return ()

    tensor = jax.lax.stop_gradient(tensor)
    if isinstance(tensor, jax.core.Tracer):
        send.def_vmap(lambda size, batched, x: (send(x), ()))
        send(tensor)
    else:
        receiver(np.asarray(tensor))


def _jvp(primals: Any, tangents: Any, *, site: _Tap, derivative: int) -> tuple[Any, Any]:
    if derivative:  # This is already the tap on a tangent.
        return _tap.bind(primals[0], site=site, derivative=derivative), tangents[0]
    site.derivatives += 1
    # The tangent comes first: binding the primal runs this rule for the enclosing derivative.
    tangent = _tap.bind(tangents[0], site=site, derivative=site.derivatives)
    return _tap.bind(primals[0], site=site, derivative=0), tangent


def _transpose(cotangent: Any, _: Any, *, site: _Tap, derivative: int) -> list[Any]:
    if derivative and not isinstance(cotangent, ad.Zero):
        _send(lambda gradient: site.report(derivative, gradient), cotangent)
    return [cotangent]


_tap = Primitive("keras_gradcb_tap")
_tap.def_impl(lambda x, **_: x)
_tap.def_abstract_eval(lambda x, **_: x)
mlir.register_lowering(_tap, lambda context, x, **_: [x])
batching.defvectorized(_tap)
ad.primitive_jvps[_tap] = _jvp
ad.primitive_transposes[_tap] = _transpose


@contextlib.contextmanager
def session() -> Iterator[None]:
    if jax.process_count() > 1:
        raise RuntimeError(
            "Layers can be examined only in a single JAX process, because each process sees a "
            "part of their outputs. Load the model in one process and examine it there."
        )
    yield
    jax.effects_barrier()


def can_tap(tensor: Any) -> bool:
    return isinstance(tensor, jax.Array)


def tap(tensor: Any, listener: TapListener) -> Any:
    _send(listener.on_value, tensor)
    return _tap.bind(tensor, site=_Tap(listener), derivative=0)


def watch_ops(listener: OpListener) -> contextlib.AbstractContextManager[None]:
    """JAX has no hook that sees each op."""
    return contextlib.nullcontext()
