"""The callbacks, for a training loop of the user's own."""

import warnings
from collections.abc import Callable, Iterable
from types import SimpleNamespace
from typing import Any

import keras

from keras_gradcb._backend import backend
from keras_gradcb._fit.dispatch import Dispatcher
from keras_gradcb._keras import internals, optimizers
from keras_gradcb._step import InstrumentedStep, OptimizerNames, Packed, Plan, StepOutputs, Tensor
from keras_gradcb._step.instrumented import check_gradients
from keras_gradcb._utils import arguments
from keras_gradcb.callbacks.auto_clip import GradientAutoClip
from keras_gradcb.callbacks.backup import GradientBackupAndRestore
from keras_gradcb.callbacks.base import GradientCallback
from keras_gradcb.callbacks.diagnosis import GradientDiagnosis
from keras_gradcb.callbacks.recovery import GradientRecovery

_NEED_FIT = GradientAutoClip, GradientBackupAndRestore, GradientDiagnosis, GradientRecovery
_CONSEQUENCE = "What the forward pass wrote, such as batch-norm statistics, is not taken back."


class GradientMonitor:
    """Runs gradient callbacks in a training loop of your own.

    Open it in a `with` block, which is to the callbacks what one `fit` is, and call `update` for
    each batch.

    Args:
        model: The Keras model or layer that is trained. It gives the variables their names.
        callbacks: A gradient callback or a list of them. `GradientAutoClip`, `GradientDiagnosis`,
            `GradientRecovery` and `GradientBackupAndRestore` work only inside `fit`. So does any
            other request to clip, to scale the learning rate, or to see or retry the batch.
        optimizer: The optimizer that will apply the gradients, for its loss scale, accumulation
            and step count. It defaults to the model's, if there is one.

    Attributes:
        stop_training: Whether a callback has asked for the loop to end.

    Raises:
        ValueError: If one of the callbacks works only inside `fit`.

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
            if isinstance(callback, _NEED_FIT):
                raise ValueError(
                    f"{type(callback).__name__} works only inside `fit`, so `GradientMonitor` "
                    f"cannot run it. Received: callbacks={callbacks!r}"
                )
        if optimizer is None:
            optimizer = getattr(model, "optimizer", None)
        elif not isinstance(optimizer, keras.optimizers.Optimizer):
            raise TypeError(arguments.rejection("optimizer", "a Keras optimizer", optimizer))
        self._model, self._optimizer = model, optimizer
        self._dispatcher: Dispatcher | None = None

    @property
    def stop_training(self) -> bool:
        """Whether a callback has asked for the loop to end."""
        return bool(getattr(self._model, "stop_training", False))

    def __enter__(self) -> "GradientMonitor":
        if self._dispatcher is not None:
            raise RuntimeError("This `GradientMonitor` is already open.")
        self._dispatcher = dispatcher = Dispatcher(self._model)
        self._model.stop_training = self._in_epoch = False
        self._names, self._epochs = OptimizerNames(), 0
        self._compiled: dict[tuple, Callable[..., StepOutputs]] = {}
        self._optimizer_values: list[Tensor] = []
        try:
            for callback in self._callbacks:
                callback.set_model(self._model)
                callback._gradcb_hook = SimpleNamespace(dispatcher=dispatcher, is_monitor=True)
                dispatcher.add(callback)
            self._call("on_train_begin", {})
        except BaseException:
            self._close()
            raise
        return self

    def __exit__(self, kind: type | None, *error: Any) -> None:
        try:
            self._opened().show_weights()
            if kind is None:
                self.end_epoch()
                self._opened().finish()
                self._call("on_train_end", {})
        finally:
            self._close()

    def update(self, grads_and_vars: Iterable[tuple[Any, Any]], loss: Any = None) -> bool:
        """Measures one batch's gradients, as `optimizer.apply` is about to get them.

        Call it before `optimizer.apply`, and outside any traced function.

        Args:
            grads_and_vars: The pairs of gradient and variable that the optimizer will get, as a
                list or a `zip`.
            loss: The batch's unscaled loss.

        Returns:
            `False` if the update must be skipped. It is `True` for an overflow that the loss
            scaler must see in order to lower its scale.

        Raises:
            RuntimeError: If the monitor is not open, or if the call is being traced.
            ValueError: If the gradients do not fit the variables, or if a callback asks for
                something that works only inside `fit`.

        Example:

        ```python
        weights = model.trainable_weights
        gradients = [keras.ops.ones(weight.shape) for weight in weights]
        with gradcb.GradientMonitor(model, [gradcb.GradientNaNCheck("skip")]) as monitor:
            if monitor.update(zip(gradients, weights)):
                model.optimizer.apply(gradients, weights)
        ```
        """
        dispatcher = self._opened()
        if backend().is_tracing():
            raise RuntimeError(
                "`GradientMonitor.update` cannot run inside a traced function. Return the "
                "gradients from the compiled step, and call `update` in the Python loop."
            )
        gradients, variables = _split(grads_and_vars)
        dispatcher.show_weights()
        self._warn_if_optimizer_is_stale()
        if not self._in_epoch:
            if not self._epochs:
                dispatcher.resume_counting([] if self._optimizer is None else [self._optimizer])
            self._in_epoch = True
            dispatcher.begin_epoch(self._epochs)
            self._call("on_epoch_begin", self._epochs, {})
        asked = dispatcher.ask()
        refused = [rule.name for rule in asked.plan.rules if rule.needs_optimizer]
        refused += ["on_batch"] * len(asked.on_batch) + ["retry"] * len(asked.retries)
        if refused:
            raise ValueError(f"A callback asks for `{refused[0]}`, which works only inside `fit`.")
        if asked.gradients:
            gradients = backend().detached(gradients)
        if asked.on_weights:
            dispatcher.copy_weights(asked)
        key = (asked.plan, getattr(self._optimizer, "built", None), *map(id, variables))
        if key not in self._compiled:
            self._compiled[key] = self._compile(asked.plan, variables)
        loss = None if loss is None else backend().as_gradient(loss)
        outputs = self._compiled[key](gradients, loss, asked.settings(self._names))
        if skipped := outputs.result.withheld:
            skipped.consequence = _CONSEQUENCE
        dispatcher.deliver(asked, [outputs])
        optimizer = self._optimizer
        if backend().is_stateless and optimizer and optimizers.shapes_gradients(optimizer):
            self._optimizer_values = [v.value for v in optimizer.variables if not skipped]
        return not skipped

    def end_epoch(self) -> None:
        """Ends the epoch, for the callbacks that act on epochs.

        The next `update` begins a new one. Leaving the `with` block ends the last epoch.

        Example:

        ```python
        pairs = [(keras.ops.ones(weight.shape), weight) for weight in model.trainable_weights]
        with gradcb.GradientMonitor(model, [gradcb.GradientPrinter()]) as monitor:
            for epoch in range(2):
                monitor.update(pairs)
                monitor.end_epoch()  # Prints a table.
        ```
        """
        self._opened().show_weights()
        if self._in_epoch:
            self._in_epoch = False
            self._call("on_epoch_end", self._epochs, {"gradient_norm": self._opened().end_epoch()})
            self._epochs += 1

    def _compile(self, plan: Plan, variables: list[keras.Variable]) -> Callable[..., StepOutputs]:
        """What an instrumented train step does at `optimizer.apply`, as a function of its own."""
        step = InstrumentedStep(backend(), self._model, plan, self._names)

        def measure(gradients: list[Tensor], loss: Tensor, settings: Tensor) -> Packed:
            run, losses = step.begin(settings), [] if loss is None else [keras.ops.mean(loss)]
            run.examine(self._optimizer, gradients, variables, losses)
            run.conclude(None)
            return step.pack(run, None)

        compiled = backend().compile(measure, getattr(self._optimizer, "variables", ()))
        return lambda *args: step.unpack(compiled(*args))

    def _warn_if_optimizer_is_stale(self) -> None:
        """A stateless JAX loop may keep the optimizer's state outside of its variables."""
        pairs = zip(self._optimizer_values, getattr(self._optimizer, "variables", ()), strict=False)
        if self._optimizer_values and all(old is variable.value for old, variable in pairs):
            warnings.warn(
                "The optimizer's variables have not changed since the last `update`, so the loss "
                "scale or accumulators that the norms are computed with may be out of date. "
                "After `stateless_apply`, assign its results to `optimizer.variables`.",
                stacklevel=3,
            )

    def _opened(self) -> Dispatcher:
        if self._dispatcher is None:
            raise RuntimeError("Open the monitor first: `with GradientMonitor(...) as monitor:`.")
        return self._dispatcher

    def _call(self, hook: str, *args: Any) -> None:
        for callback in self._callbacks:
            getattr(callback, hook)(*args)

    def _close(self) -> None:
        dispatcher, self._dispatcher = self._opened(), None
        for callback in self._callbacks:
            callback._gradcb_hook = None
        dispatcher.flush()


def _split(grads_and_vars: Iterable[tuple[Any, Any]]) -> tuple[list[Any], list[Any]]:
    """Checks the pairs, and returns the gradients and the variables."""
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
    check_gradients(gradients, variables, rule)
    return gradients, variables
