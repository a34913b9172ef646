"""The gradients of one batch, by weight or by layer."""

import functools
import warnings
from typing import Any

import keras
import numpy as np

from keras_gradcb._analysis.data import first_batch
from keras_gradcb._analysis.dry_run import DryRun
from keras_gradcb._analysis.recording import Port, Probe, Recorder, anchor_among, depend_on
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

    They are taken without the loss scale, and before any clipping.

    Args:
        model: A compiled model. If it has its own `train_step`, that step's objective is used.
        x: Inputs, in any form that `fit` takes. Arrays are one batch, whatever their length. Of
            a dataset, generator or loader the first batch is used.
        y: Targets, as in `fit`.
        sample_weight: Weights of the rows, as in `fit`.
        wrt: What to differentiate with respect to. `"weights"` gives the gradient of each
            trainable weight, by name. `"outputs"` gives the gradient at each layer's output, by
            the layer's path, from input to output. Frozen layers and nested models are included,
            and a layer's further calls and outputs get the suffixes `:1`, `:2` and so on. On JAX,
            layers inside a compiled loop are left out, with a warning.
        training: Whether layers such as dropout act as in training or as in inference.

    Returns:
        A dict from name to NumPy array. What the loss does not depend on gets zeros.

    Raises:
        ValueError: If the model is not compiled or has no trainable weights, or the data is empty.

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
    batch = first_batch(model, x, y, sample_weight)
    if wrt == "outputs":
        return _output_gradients(model, batch, training)
    with DryRun(model, training) as dry_run:
        result = dry_run.run(batch).result
    found = {name: np.array(backend().to_numpy(g)) for name, g in result.gradients.items()}
    variables = result.variables.items()
    return {n: found[n] if n in found else np.zeros(v.shape, v.dtype) for n, v in variables}


class _OutputProbe(Probe):
    """Keeps the whole gradient at each output, and zeros for an output that gets none."""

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
    """The layers' outputs, with the loss scale taken out of their gradients."""
    recording = Recorder(model, _OutputProbe(model, keeps_logits), training).record(batch)
    # A layer in the branch of a compiled `cond` that was not taken reports no value.
    ports = [p for p in recording.ports if p.is_output and p.value is not None]
    ports = [p for p in ports if p.call.path and isinstance(p.call.operation, keras.Layer)]
    for port in ports:
        port.bypassed &= port.gradient is None
        gradient = port.value if port.gradient is None else port.gradient
        port.gradient = np.asarray(gradient / recording.loss_scale)
    return ports


def _output_gradients(model: keras.Model, batch: Any, training: bool) -> dict[str, np.ndarray]:
    ports = _tap_outputs(model, batch, training, keeps_logits=True)
    if looped := [port.name for port in ports if port.looped]:
        message = f"Layers inside a compiled loop have no single output and are left out: {looped}"
        warnings.warn(message, stacklevel=3)
    gradients = {port.name: port.gradient for port in ports if not port.looped}
    # TensorFlow's cross-entropy goes around a final softmax or sigmoid, to its logits. A second
    # step, in which the loss cannot find the logits, gives the gradients of those outputs.
    if bypassed := {port.name for port in ports if port.bypassed}:
        ports = _tap_outputs(model, batch, training, keeps_logits=False)
        gradients.update({port.name: port.gradient for port in ports if port.name in bypassed})
    return gradients
