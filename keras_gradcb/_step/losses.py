"""Finds a step's own loss, which its logs often show only as a running mean."""

from collections.abc import Callable
from typing import Any

import keras

from keras_gradcb._keras.patches import Patch
from keras_gradcb._step.ops import Holder, Ops
from keras_gradcb._step.records import Tensor


class LossNotes:
    """The losses that one replica has shown so far in a step."""

    def __init__(self, ops: Ops) -> None:
        self._ops = ops
        self._scope = ops.scope()
        self._can_nest = ops.nests_losses()
        self._objectives: list[tuple[Any, Tensor]] = []
        self._scaled = False
        self._updates: dict[keras.Metric, Holder] = {}
        self._results: list[tuple[keras.Metric, Tensor]] = []

    def handlers(self, custom_step: bool) -> dict[Patch, Callable]:
        handlers: dict[Patch, Callable] = {(keras.metrics.Mean, "update_state"): self._on_update}
        if custom_step:
            handlers[keras.metrics.Mean, "result"] = self._on_result
            handlers.update(self._ops.custom_step_handlers(self.note_objective))
        return handlers

    def note_objective(self, value: Any, about_to_scale: bool = False) -> None:
        """Notes a value that is being differentiated."""
        # A scaled loss is not noted: it may overflow, and the loss scaler answers that.
        if about_to_scale or not self._scaled:
            scope = self._ops.scope()
            self._objectives += [(scope, tensor) for tensor in keras.tree.flatten(value)]
        self._scaled |= about_to_scale

    def objectives(self) -> list[Tensor]:
        """The noted values that can be read from here."""
        here = self._ops.scope()
        return [
            self._ops.as_gradient(value)
            for scope, value in self._objectives
            if keras.ops.is_tensor(value) and scope in (self._scope, here)
        ]

    def own_loss(self, logs: Any = None, key: str = "loss") -> Tensor | None:
        """The batch's loss, or `None` if it cannot be told from a running mean."""
        logged = logs.get(key) if isinstance(logs, dict) else None
        trackers = [t for t, result in self._results if result is logged]
        if not trackers and logged is not None and self._shows_all_means_elsewhere(logs):
            return self._mean(logged)
        for tracker in trackers or [t for t in self._updates if t.name == key]:
            if tracker in self._updates:
                return self._updates[tracker].read()
        return None

    def note_logged_losses(self, logs: Any) -> None:
        """If no objective was seen, as on JAX, takes logged values named like `d_loss` for them."""
        if isinstance(logs, dict) and "loss" not in logs and not self.objectives():
            keys = [k for k in logs if "loss" in str(k).lower() and keras.ops.is_tensor(logs[k])]
            self._objectives += [(self._scope, self.own_loss(logs, key)) for key in keys]

    def _shows_all_means_elsewhere(self, logs: dict) -> bool:
        """Whether every running mean is logged as itself, so no other logged value is one."""
        shown = {id(value) for value in logs.values()}
        elsewhere = {tracker for tracker, result in self._results if id(result) in shown}
        return all(t in elsewhere for t in [*self._updates, *(t for t, _ in self._results)])

    def _on_update(self, original: Callable, metric: keras.Metric, *args: Any, **kw: Any) -> Any:
        scope = self._ops.scope()
        if type(metric) is keras.metrics.Mean and (scope == self._scope or self._can_nest):
            value = self._mean(args[0] if args else kw["values"])
            is_nested = scope != self._scope
            holder = self._ops.nested_holder(self._scope, value) if is_nested else Holder()
            holder.write(value)
            self._updates[metric] = holder
        return original(metric, *args, **kw)

    def _on_result(self, original: Callable, metric: keras.Metric) -> Any:
        result = original(metric)
        if type(metric) is keras.metrics.Mean:
            self._results.append((metric, result))
        return result

    def _mean(self, values: Any) -> Tensor:
        values = self._ops.as_gradient(values)
        return values if len(values.shape) == 0 else keras.ops.mean(values)
