"""The callbacks, for a training loop of the user's own."""

import contextlib
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import keras

from keras_gradcb._backend import backend
from keras_gradcb._fit.run import Run
from keras_gradcb._keras import internals, optimizers
from keras_gradcb._step.instrumented import InstrumentedStep, check_shapes
from keras_gradcb._step.records import Wants
from keras_gradcb._utils import arguments
from keras_gradcb.callbacks.base import GradientCallback


class GradientMonitor:
    """Drives gradient callbacks from your own training loop.

    Args:
        model: The model being trained. It gives the variables their names.
        callbacks: Gradient callbacks, other than those that need `fit`.
        optimizer: The optimizer that will apply the gradients, for its loss scale, accumulation
            and step count. It defaults to the model's, if there is one.

    Example:

    ```python
    with gradcb.GradientMonitor(model, callbacks, optimizer=optimizer) as monitor:
        for x, y in data:
            loss, gradients = step(x, y)
            if monitor.update(zip(gradients, model.trainable_weights), loss=loss):
                optimizer.apply(gradients, model.trainable_weights)
            if monitor.stop_training:
                break
        monitor.end_epoch()
    ```
    """

    def __init__(self, model: Any, callbacks: Any, *, optimizer: Any = None) -> None:
        internals.refuse_keras_2(model)
        if not isinstance(model, keras.Layer):
            raise TypeError(arguments.rejection("model", "a Keras model or layer", model))
        self._callbacks = list(callbacks) if isinstance(callbacks, Iterable) else [callbacks]
        for callback in self._callbacks:
            if not isinstance(callback, GradientCallback):
                raise TypeError(arguments.rejection("callbacks", "gradient callbacks", callback))
            if callback._needs_fit:
                raise ValueError(
                    f"{type(callback).__name__} works only inside `fit`, so `GradientMonitor` "
                    f"cannot run it. Received: callbacks={callbacks!r}"
                )
        if optimizer is None:
            optimizer = getattr(model, "optimizer", None)
        elif not isinstance(optimizer, keras.optimizers.Optimizer):
            raise TypeError(arguments.rejection("optimizer", "a Keras optimizer", optimizer))
        self._model = model
        self._optimizer = optimizer
        self._run: Run | None = None

    @property
    def stop_training(self) -> bool:
        """Whether a callback has asked for the loop to end."""
        return bool(getattr(self._model, "stop_training", False))

    def __enter__(self) -> "GradientMonitor":
        if self._run is not None:
            raise RuntimeError("This `GradientMonitor` is already open.")
        run = Run(self._model)
        self._model.stop_training = False
        with contextlib.ExitStack() as undo:
            undo.callback(self._release, run)
            for callback in self._callbacks:
                callback.set_model(self._model)
                callback._in_monitor = True
                run.join(callback)
            self._call("on_train_begin", {})
            undo.pop_all()
        self._run = run
        self._watcher = InstrumentedStep(backend(), self._model, run.plan())
        self._measures: dict[tuple, Callable[..., Any]] = {}
        self._optimizer_values: list[Any] = []
        self._epochs = 0
        self._in_epoch = False
        return self

    def __exit__(self, kind: type | None, *error: Any) -> None:
        run = self._open_run()
        try:
            run.finish_update()
            if kind is None:
                self.end_epoch()
                run.finish()
                self._call("on_train_end", {})
        finally:
            self._run = None
            self._release(run)

    def update(self, grads_and_vars: Iterable[tuple[Any, Any]], loss: Any = None) -> bool:
        """Measures one batch's gradients, as `optimizer.apply` is about to get them.

        Args:
            grads_and_vars: Pairs of gradient and variable, as a list or a `zip`.
            loss: The batch's unscaled loss.

        Returns:
            False if the update must be skipped.
        """
        run = self._open_run()
        if backend().is_tracing():
            raise RuntimeError(
                "`GradientMonitor.update` cannot run inside a traced function. Return the "
                "gradients from the compiled step, and call `update` in the Python loop."
            )
        gradients, variables = _split(grads_and_vars)
        run.finish_update()
        self._warn_if_optimizer_is_stale()
        if not self._in_epoch:
            if not self._epochs:
                run.resume_counting([] if self._optimizer is None else [self._optimizer])
            self._in_epoch = True
            run.begin_epoch(self._epochs)
            self._call("on_epoch_begin", self._epochs, {})
        wants = run.wants()
        if wants & Wants.GRADIENTS:
            gradients = backend().detached(gradients)
        if wants & Wants.WEIGHTS:
            run.copy_weights()
        if loss is not None:
            loss = backend().as_gradient(loss)
        outputs = self._measure(variables)(gradients, loss)
        outcome = self._watcher.unpack(outputs)
        run.record([self._watcher.measure(outcome)])
        if backend().is_stateless and optimizers.shapes_gradients(self._optimizer):
            self._optimizer_values = (
                [] if outcome.bad else [v.value for v in self._optimizer.variables]
            )
        return not outcome.bad

    def end_epoch(self) -> None:
        """Ends the epoch, for the callbacks that act on epochs."""
        run = self._open_run()
        run.finish_update()
        if self._in_epoch:
            self._in_epoch = False
            self._call("on_epoch_end", self._epochs, {"gradient_norm": run.end_epoch()})
            self._epochs += 1

    def _measure(self, variables: list[Any]) -> Callable[..., Any]:
        optimizer, watcher = self._optimizer, self._watcher

        def measure(gradients: list[Any], loss: Any) -> Any:
            step = watcher.begin(None)
            step.examine(
                optimizer, gradients, variables, [None if loss is None else keras.ops.mean(loss)]
            )
            return watcher.pack(step, step.conclude(None), None)

        key = (getattr(optimizer, "built", None), *map(id, variables))
        if key not in self._measures:
            self._measures[key] = backend().compile(measure, getattr(optimizer, "variables", ()))
        return self._measures[key]

    def _warn_if_optimizer_is_stale(self) -> None:
        if self._optimizer_values and all(
            variable.value is value
            for variable, value in zip(
                self._optimizer.variables, self._optimizer_values, strict=False
            )
        ):
            warnings.warn(
                "The optimizer's variables have not changed since the last `update`, so the loss "
                "scale or accumulators that the norms rest on may be out of date. After "
                "`stateless_apply`, assign its results to `optimizer.variables`.",
                stacklevel=3,
            )

    def _open_run(self) -> Run:
        if self._run is None:
            raise RuntimeError("Open the monitor first: `with GradientMonitor(...) as monitor:`.")
        return self._run

    def _call(self, hook: str, *args: Any) -> None:
        for callback in self._callbacks:
            getattr(callback, hook)(*args)

    def _release(self, run: Run) -> None:
        for callback in self._callbacks:
            callback._in_monitor = False
        run.close()


def _split(grads_and_vars: Iterable[tuple[Any, Any]]) -> tuple[list[Any], list[Any]]:
    rule = "`grads_and_vars` must hold pairs of a gradient and its variable."
    pairs = list(grads_and_vars)
    if not pairs:
        raise ValueError(
            f"{rule} A `zip` can be read only once. Received: an empty or exhausted "
            f"{type(grads_and_vars).__name__}"
        )
    if not all(isinstance(pair, tuple | list) and len(pair) == 2 for pair in pairs):
        raise TypeError(f"{rule} Received: grads_and_vars with a {type(pairs[0]).__name__}")
    gradients, variables = map(list, zip(*pairs, strict=True))
    for variable in variables:
        if not (hasattr(variable, "assign") or getattr(variable, "requires_grad", False)):
            raise TypeError(f"{rule} Received: a {type(variable).__name__} as a variable")
    if all(gradient is None for gradient in gradients):
        raise ValueError(f"{rule} Received: only `None` as gradients")
    check_shapes(gradients, variables, rule)
    return gradients, variables
