"""Taps: identity operations that report a tensor and the gradient that comes back through it.

A tapped step runs eagerly: it runs once or a few times, so compiling it would not pay.
This module holds what is the same on every backend, and the private Keras names that it takes.
"""

from __future__ import annotations

import importlib
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, Protocol, cast

import keras
import numpy as np

from keras_gradcb._keras.internals import private

# Called with an op's name, whether it gave NaN (else Inf), and whether its inputs were finite.
OpListener = Callable[[str, bool, bool], None]


class TapListener:
    """Hears from one tap. The arrays may share memory with the tensors."""

    def on_value(self, value: np.ndarray) -> None:
        """The forward pass has come by."""

    def on_gradient(self, gradient: np.ndarray) -> None:
        """The backward pass has come by."""

    def on_loop(self) -> None:
        """The tap stands in a compiled loop, whose rounds cannot be told apart."""


class Taps(Protocol):
    """What `taps_<backend>.py` provides."""

    def session(self) -> AbstractContextManager[None]:
        """Encloses a tapped step. All reports are in when it ends."""

    def can_tap(self, tensor: Any) -> bool:
        """Whether this is a dense tensor whose value can be had."""

    def tap(self, tensor: Any, listener: TapListener) -> Any:
        """Reports the value, and the gradient of a backward pass that leads to weights."""

    def watch_ops(self, listener: OpListener) -> AbstractContextManager[None]:
        """Reports each op whose result is not finite, where the backend can tell."""


def taps() -> Taps:
    return cast(Taps, importlib.import_module(f"{__package__}.{keras.backend.backend()}.taps"))


def carry_attributes(source: Any, copy: Any, logits: bool = True) -> None:
    """Keeps the mask, and the logits that TensorFlow's cross-entropy would use."""
    mask = private("backend.common.masking", "get_keras_mask")(source)
    if mask is not None:
        private("backend.common.masking", "set_keras_mask")(copy, mask)
    if logits and has_logits(source):
        copy._keras_logits = source._keras_logits


def has_logits(tensor: Any) -> bool:
    """Whether a cross-entropy would go around this softmax or sigmoid output."""
    return keras.backend.backend() == "tensorflow" and hasattr(tensor, "_keras_logits")


def is_shape_inference(arguments: Any) -> bool:
    return bool(private("backend.common.symbolic_scope", "in_symbolic_scope")()) or any(
        isinstance(argument, keras.KerasTensor) for argument in keras.tree.flatten(arguments)
    )


def child_layers(layer: Any) -> list[keras.Layer]:
    return list(private(layer, "_flatten_layers")(include_self=False, recursive=False))
