"""The gradients of one batch."""

import functools
import warnings
from typing import Any

import keras
import numpy as np

from keras_gradcb._analysis.data import first_batch
from keras_gradcb._analysis.dry_run import DryRun
from keras_gradcb._analysis.recording import Port, Probe, anchor_among, depend_on, record_step
from keras_gradcb._backend import backend
from keras_gradcb._utils import arguments


def compute_gradients(
    model: keras.Model,
    x: Any,
    y: Any = None,
    *,
    sample_weight: Any = None,
    wrt: str = "weights",
    training: bool = True,
) -> dict[str, np.ndarray]:
    """Returns the gradients that `fit` would compute for one batch, and changes nothing.

    Args:
        model: A compiled model. If it has its own `train_step`, that step's objective is used.
        x: Inputs, in any form that `fit` takes. Arrays are one batch, whatever their length; of
            a dataset, generator or loader the first batch is used.
        y: Targets, as in `fit`.
        sample_weight: Weights of the rows, as in `fit`.
        wrt: `"weights"` for the gradient of each trainable weight, by name. `"outputs"` for the
            gradient at each layer's output, by layer path, from input to output. A layer's
            further calls and outputs get the suffixes `:1`, `:2` and so on.
        training: Whether layers such as dropout act as in training or as in inference.

    Returns:
        A dict from name to NumPy array. What the loss does not depend on gets zeros.

    Example:

    >>> model = keras.Sequential([keras.Input([3]), keras.layers.Dense(2, name="a")], name="m")
    >>> model.compile("sgd", "mse")
    >>> x, y = np.ones((5, 3)), np.zeros((5, 2))
    >>> list(compute_gradients(model, x, y))
    ['m/a/kernel', 'm/a/bias']
    >>> compute_gradients(model, x, y, wrt="outputs")["a"].shape
    (5, 2)
    """
    arguments.choice("wrt", wrt, ("weights", "outputs"))
    arguments.flag("training", training)
    batch = first_batch(model, x, y, sample_weight, None)
    if wrt == "outputs":
        return _output_gradients(model, batch, training)
    with DryRun(model, training) as dry_run:
        result = dry_run.run(batch).result
    found = {name: np.array(backend().to_numpy(g)) for name, g in result.gradients.items()}
    variables = result.variables.items()
    return {n: found[n] if n in found else np.zeros(v.shape, v.dtype) for n, v in variables}


class _OutputProbe(Probe):
    def __init__(self, model: keras.Model, keeps_logits: bool) -> None:
        self._model, self.keeps_logits = model, keeps_logits

    def prepare(self, port: Port, tensor: Any) -> Any:
        # Training takes no gradient through frozen first layers, but their outputs have one.
        return depend_on(tensor, self._anchor)

    @functools.cached_property
    def _anchor(self) -> keras.Variable | None:
        # Found only once the step runs, since the model may be unbuilt until then.
        return anchor_among(self._model.trainable_weights)

    def read_value(self, port: Port, value: np.ndarray) -> np.ndarray:
        return np.broadcast_to(np.zeros((), value.dtype), value.shape)

    def read_gradient(self, port: Port, gradient: np.ndarray) -> np.ndarray:
        return gradient.copy()


def _tap_outputs(model: keras.Model, batch: Any, training: bool, keeps_logits: bool) -> list[Port]:
    """The layers' outputs, with their gradients unscaled."""
    heard = record_step(model, batch, _OutputProbe(model, keeps_logits), training)
    # A layer in the branch of a compiled `cond` that was not taken reports no value.
    ports = [p for p in heard.ports if p.is_output and p.call.is_layer and p.value is not None]
    for port in ports:
        port.bypassed &= port.gradient is None
        gradient = port.value if port.gradient is None else port.gradient
        port.gradient = np.asarray(gradient / heard.loss_scale)
    return ports


def _output_gradients(model: keras.Model, batch: Any, training: bool) -> dict[str, np.ndarray]:
    ports = _tap_outputs(model, batch, training, keeps_logits=True)
    if looped := [port.name for port in ports if port.looped]:
        message = f"Layers inside a compiled loop have no single output and are left out: {looped}"
        warnings.warn(message, stacklevel=3)
    gradients = {port.name: port.gradient for port in ports if not port.looped}
    # TensorFlow's cross-entropy goes around a final softmax or sigmoid, to its logits.
    if bypassed := {port.name for port in ports if port.bypassed}:
        ports = _tap_outputs(model, batch, training, keeps_logits=False)
        gradients.update({port.name: port.gradient for port in ports if port.name in bypassed})
    return gradients
