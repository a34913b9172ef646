"""Taps on PyTorch."""

import contextlib
import re
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import torch

from keras_gradcb._backend.taps import OpListener, TapListener
from keras_gradcb._backend.torch.ops import OPS
from keras_gradcb._keras import imported

COMPILING_PAYS = False
session = fresh_traces = contextlib.nullcontext


def repeating_draws() -> Callable[[], contextlib.AbstractContextManager]:
    return contextlib.nullcontext


def can_tap(tensor: Any) -> bool:
    return (
        isinstance(tensor, torch.Tensor)
        and tensor.layout == torch.strided
        and not tensor.is_meta
        and not imported("is_functorch_wrapped_tensor")(tensor)
    )


def _to_numpy(tensor: torch.Tensor) -> np.ndarray:
    whole = tensor.detach().full_tensor() if hasattr(tensor, "full_tensor") else tensor.detach()
    return OPS.to_numpy(whole.to_dense())


def tap(tensor: Any, listener: TapListener) -> Any:
    def backward(gradient: torch.Tensor | None) -> None:
        # Only an inner derivative, such as a physics-informed network's, builds a graph.
        if gradient is not None and not torch.is_grad_enabled():
            listener.on_gradient(_to_numpy(gradient))

    listener.on_value(_to_numpy(tensor))
    view = tensor.view_as(tensor)
    if view.requires_grad:
        view.register_hook(backward)
    return view


def _floats(tree: Any) -> list[torch.Tensor]:
    tensors = filter(can_tap, keras.tree.flatten(tree))
    # Float8 has no `isfinite`.
    return [t.float() if t.element_size() == 1 else t for t in tensors if t.is_floating_point()]


def _op_name(function: Any) -> str:
    """The name of the op, or during the backward pass that of the op being differentiated."""
    node = imported("_current_autograd_node")()
    if node is not None:
        return re.sub(r"Backward\d*$", "", node.name())
    return str(function.overloadpacket.__name__).title().replace("_", "")


class _OpWatcher(imported("TorchDispatchMode")):  # type: ignore[misc]
    def __init__(self, listener: OpListener) -> None:
        super().__init__()
        self._listener = listener

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        outputs = func(*args, **(kwargs or {}))
        # Uninitialized memory may look like NaN, and a view computes nothing.
        if "empty" in func.__name__ or func.is_view:
            return outputs
        bad = [tensor for tensor in _floats(outputs) if not tensor.isfinite().all()]
        if bad:
            name = _op_name(func)
            is_valid = (lambda tensor: tensor < np.inf) if name == "Softmax" else torch.isfinite
            self._listener(
                name,
                any(tensor.isnan().any() for tensor in bad),
                all(is_valid(tensor).all() for tensor in _floats((args, kwargs))),
            )
        return outputs


watch_ops = _OpWatcher
