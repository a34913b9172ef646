"""TensorFlow's train step without its update."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_gradcb._backend.protocol import StepOutputs, Tensor
from keras_gradcb._backend.tensorflow.calls import TracedFunction
from keras_gradcb._backend.tensorflow.step import TensorFlowStep
from keras_gradcb._keras import internals, patches
from keras_gradcb._keras.table import imported
from keras_gradcb._step.instrumented import InstrumentedStep


def make_dry_run(
    watcher: InstrumentedStep, batch: Any, compiled: bool
) -> Callable[[Any, np.ndarray], StepOutputs]:
    model = watcher.model
    _build(watcher, batch)
    run: Callable[..., Any] = TensorFlowStep(watcher).run
    if compiled and not model.run_eagerly:
        run = TracedFunction(run, model.jit_compile)
    handlers = _xla_noise() if model.jit_compile and not compiled else {}

    def rehearse(batch: Any, settings: np.ndarray) -> StepOutputs:
        try:
            with _outside_strategy(), patches.intercept(handlers):
                return watcher.unpack(run((batch, tf.constant(settings))))
        except ValueError as error:
            if not compiled and any(v.overwrite_with_gradient for v in model.trainable_weights):
                raise RuntimeError(
                    "This look at the model runs eagerly, and on TensorFlow Keras cannot take a "
                    "float8 layer's gradient so. Use `survey_gradients`, or JAX or PyTorch."
                ) from error
            raise

    return rehearse


def _build(watcher: InstrumentedStep, batch: Any) -> None:
    """Creates the variables, which must exist before they can be saved for later."""
    model = watcher.model

    def symbolically() -> None:
        # Whatever is wrong, the step will say it as a plain `fit` would.
        with contextlib.suppress(Exception):
            internals.build_symbolically(model, batch)

    # A custom step may never call the model itself. Keras warns if we do, and that fails.
    is_callable = model.built or not watcher.custom_step
    if is_callable:
        symbolically()
    has_call = type(model).call is not keras.Model.call
    if not all(layer.built for layer in internals.layers(model)[0 if has_call else 1 :]):
        plain = TensorFlowStep(InstrumentedStep(watcher.backend, model, watcher.plan, dry_run=True))
        try:
            tf.function(plain.run).get_concrete_function((batch, tf.ones([1])))
        except Exception:  # The step may need `run_eagerly`.
            if has_call and not is_callable:
                symbolically()


@contextlib.contextmanager
def _outside_strategy() -> Iterator[None]:
    """A dry run runs the whole batch on one device, even inside a strategy's scope."""
    imported("_push_per_thread_mode")(imported("_get_default_replica_mode")())
    try:
        yield
    finally:
        imported("_pop_per_thread_mode")()


def _xla_noise() -> patches.Handlers:
    """From the same seed XLA draws other numbers, so an eager replay has it draw the masks."""

    def call(original: Callable, layer: Any, inputs: Tensor, training: bool = False) -> Tensor:
        if not (training and tf.executing_eagerly()):
            return original(layer, inputs, training=training)
        draw = tf.function(
            lambda x: original(layer, x, training=True), jit_compile=True, autograph=False
        )
        return draw.get_concrete_function(inputs)(inputs)

    layers = keras.layers
    noisy = layers.Dropout, layers.AlphaDropout, layers.GaussianDropout, layers.GaussianNoise
    return {(cls, "call"): call for cls in noisy}
