"""Scales inputs and targets with layers, so that the model keeps the user's units."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import keras
import numpy as np

from keras_gradcb._diagnosis.checks._advice import LARGE_RMS, scale_inputs
from keras_gradcb._diagnosis.evidence import Evidence, ModelOutput, Node
from keras_gradcb._diagnosis.evidence.loss_form import LOGARITHMIC, RELATIVE, CustomLoss
from keras_gradcb._diagnosis.evidence.tensors import rms
from keras_gradcb._diagnosis.fixes import Code, Fix, as_arguments
from keras_gradcb._utils.rounding import significant

SMALL_SPREAD, ALIKE = 0.1, 10  # Features are alike if their spreads are within this ratio.
_OTHER_UNITS = 10  # The ratio of two sets' RMS.
_MOST_COLUMNS = 8  # For which a scale each is written out.
# Scales and offsets between the usual ranges of pixels: 0 to 255, 0 to 1, -1 to 1, standardized.
_PIXELS = {
    "1 / 255": 0.0,
    "1 / 127.5": -1.0,
    "1 / 58": -2.0,
    "255": 0.0,
    "4.4": -2.0,
    "127.5": 127.5,
}
_LARGEST_LOSS = 1e14  # The square of its gradient is still far within float32.
_NEAR = 3  # The ratio by which such a scale may miss the one that was measured.
_TAKE_IDS = keras.layers.Embedding, keras.layers.CategoryEncoding, keras.layers.IntegerLookup


def _layer(kind: str, **arguments: Any) -> str:
    # In float16, the user's units may overflow.
    dtype = {} if keras.config.dtype_policy().name == "float32" else {"dtype": "float32"}
    return f"keras.layers.{kind}({as_arguments(arguments | dtype)})"


def _rounded(values: Any, spreads: Any) -> Any:
    """To a hundredth of their spreads, as a number or a list."""
    pairs = zip(*map(np.ravel, np.broadcast_arrays(values, spreads)), strict=True)
    rounded = [round(float(v), 2 - math.floor(math.log10(s))) + 0.0 for v, s in pairs]
    return rounded if len(rounded) > 1 else rounded[0]


def _inputs(evidence: Evidence) -> dict[int, np.ndarray]:
    """The inputs that hold amounts, by their places in `model.inputs`."""
    if not evidence.training_rows:
        return {}
    x = keras.utils.unpack_x_y_sample_weight(evidence.training_rows.blocks[0])[0]
    tensors = getattr(evidence.model, "inputs", None) or []
    if isinstance(x, Mapping) and tensors and all(tensor.name in x for tensor in tensors):
        x = [x[tensor.name] for tensor in tensors]
    of_ids = [n for n in evidence.graph.nodes if isinstance(n.operation, _TAKE_IDS)]
    ids = [getattr(node.operation, "input", None) for node in of_ids]
    return {
        index: array
        for index, array in enumerate(keras.tree.flatten(x))
        if array.dtype.kind in "iuf" and not (tensors and any(tensors[index] is t for t in ids))
    }


def _is_validated_in_other_units(evidence: Evidence) -> bool:
    """Then no one scale suits both sets, and only the user knows which of them is right."""
    own, other = evidence.training_rows, evidence.held_out_rows
    if not (own and other) or (evidence.fit and evidence.fit.is_split):
        return False
    sizes = (sorted(map(rms, pair)) for pair in zip(own.features, other.features, strict=False))
    return any(0 < _OTHER_UNITS * low < high for low, high in sizes)


def for_inputs(evidence: Evidence, scaler: Node | None) -> Iterator[Fix]:
    """`scaler` is a layer of the model's that scales them wrongly."""
    if _is_validated_in_other_units(evidence):
        return
    if scaler and scaler.input and isinstance(scaler.operation, keras.layers.Rescaling):
        width, fix = float(scaler.input.ranges.max()), Fix(evidence, "Scale the inputs once")
        scale = 1.0 if SMALL_SPREAD < width < LARGE_RMS else significant(1 / width, 2)
        yield fix.set([scaler.operation], scale=scale, offset=0.0)
        return
    inputs, fix = _inputs(evidence), Fix(evidence, "Scale the inputs inside the model")
    masks = [n.operation for n in evidence.graph.nodes if type(n.operation) is keras.layers.Masking]
    if any(mask.mask_value != 0 for mask in masks):
        return
    write = _keeping_zeros if masks else _standardizer
    layers = {index: write(array) for index, array in inputs.items()}
    before, after = (scaler.input, scaler.output) if scaler else (None, None)
    if before and after and after.rms < SMALL_SPREAD * before.rms:
        undone = significant(before.rms / after.rms, 3)
        layers = {0: _layer("Rescaling", scale=undone)}
    if not (layers := {index: layer for index, layer in layers.items() if layer}):
        return
    # Many constants are hard to read. But `adapt` needs an array, and a spread in each feature.
    is_array = evidence.fit and evidence.fit.training.table and not keras.tree.is_nested(evidence.x)
    if is_array and "Normalization" in layers[0] and inputs[0].shape[-1] > _MOST_COLUMNS:
        spreads = inputs[0].reshape(-1, inputs[0].shape[-1]).std(axis=0)
        if (spreads > 0).all():
            adapt = 'first_layer.adapt(np.asarray(x, "float32"))'
            yield fix.before_inputs({0: _layer("Normalization")}, adapt)
            return
    yield fix.before_inputs(layers)


def _keeping_zeros(array: np.ndarray) -> str:
    """Without an offset, so that padding stays what a mask looks for."""
    columns = array.reshape(-1, array.shape[-1]).astype("float64")
    sizes = np.sqrt(np.mean(columns[columns.any(axis=1)] ** 2, axis=0))
    scales = [significant(1 / (size or 1), 2) for size in sizes]
    return _standardizer(array) and _layer(
        "Rescaling", scale=scales if sizes.size > 1 else scales[0]
    )


def _standardizer(array: np.ndarray) -> str:
    """Empty for inputs that are well scaled."""
    columns = array.reshape(-1, array.shape[-1] if array.ndim > 1 else 1).astype("float64")
    means, spreads = np.nanmean(columns, axis=0), np.nanstd(columns, axis=0)
    if not (varying := spreads[spreads > 0]).size:
        return ""
    is_large = np.hypot(means, spreads).max() > LARGE_RMS
    is_small = np.median(varying) < SMALL_SPREAD
    if not (is_large or is_small):
        return ""
    low, high = np.nanmin(columns), np.nanmax(columns)
    are_bytes = low >= 0 and 128 < high <= 255
    if are_bytes and (array.ndim > 3 or (columns.max(axis=0) == high).mean() > 0.2):
        return _layer("Rescaling", scale=Code("1 / 255"))
    mean, spread = np.nanmean(columns), np.nanstd(columns)
    if array.ndim > 3 or spread < ALIKE * np.quantile(varying, 0.25):
        scale = significant(1 / spread, 3)
        return _layer("Rescaling", scale=scale, offset=_rounded(-mean * scale, 1))
    spreads = np.where(spreads > 0, spreads, 1.0)
    variance = [significant(each**2, 2) for each in spreads]
    return _layer("Normalization", mean=_rounded(means, spreads), variance=variance)


def for_pretrained_inputs(evidence: Evidence, spread: float | None) -> Iterator[Fix]:
    """`spread` is that of the base's inputs over the one that it knows, if it has recorded any."""
    if len(inputs := _inputs(evidence)) != 1:
        return
    ((index, pixels),), wanted = inputs.items(), 1 / spread if spread else 255.0
    misses = {code: abs(math.log(_value(code) / wanted)) for code in _PIXELS}
    near = sorted((c for c in misses if misses[c] < math.log(_NEAR)), key=misses.__getitem__)
    scale = _value(near[0]) if near else significant(wanted, 2)
    options: list[tuple[Any, float]] = [(Code(code), _PIXELS[code]) for code in near[:2]]
    options.append((Code(near[0]) if near else scale, significant(-scale * pixels.mean(), 2)))
    for factor, offset in options:
        fix = Fix(evidence, "Give the pretrained base inputs of the range that it knows")
        yield fix.before_inputs({index: _layer("Rescaling", scale=factor, offset=offset)})


def _value(scale: str) -> float:
    return 1 / float(scale[4:]) if scale.startswith("1 / ") else float(scale)


def for_targets(evidence: Evidence, output: ModelOutput, keeps_sign: bool) -> Fix:
    targets = output.known_targets
    targets = targets if targets.shape[-1] <= _MOST_COLUMNS else targets.reshape(-1, 1)
    spreads = np.abs(targets).mean(axis=0) if keeps_sign else targets.std(axis=0)
    spreads = np.where(spreads > 0, spreads, 1.0)
    offset = 0.0 if keeps_sign else _rounded(targets.mean(axis=0), spreads)
    fix = Fix(evidence, "Scale the outputs to the targets inside the model")
    return in_the_targets_units(evidence, fix, output, _rounded(spreads, spreads), offset)


def in_the_targets_units(
    evidence: Evidence, fix: Fix, output: ModelOutput, scale: Any, offset: Any
) -> Fix:
    """The loss stays in the user's units too, so its gradient is far from the usual size."""
    if output.function not in (*LOGARITHMIC, RELATIVE) and output.form.family != "overlap":
        is_distance = output.form.family == "distance"
        loss = output.call.loss if is_distance else keras.losses.MeanSquaredError()
        mean = np.broadcast_to(output.targets.mean(axis=0), output.y_pred.shape)
        of_constant = CustomLoss(loss, mean.shape)(output.y_true, mean)
        # Adam and its kin divide that size out, between their epsilon and an overflow.
        is_divided_out = 1 < of_constant < _LARGEST_LOSS and not evidence.updates.is_sgd
        is_scaled = hasattr(evidence.model.optimizer, "inner_optimizer")
        size_matters = not is_divided_out or is_scaled or evidence.step.has_several_losses
        if of_constant > 0 and size_matters:
            fix.run("# The weight changes the size of `loss` and `val_loss`, and of no metric.")
            fix.compile_output(output, loss_weights=significant(1 / of_constant, 1))
    return fix.after_output(output, _layer("Rescaling", scale=scale, offset=offset))


def for_large_inputs(evidence: Evidence) -> Iterator[Fix]:
    """For a symptom whose advice is to scale the inputs."""
    if any(scale_inputs(evidence.graph, node) for node in evidence.graph.entries()):
        yield from for_inputs(evidence, None)
