"""The gradient noise scale of McCandlish et al., 2018 (arXiv:1812.06162)."""

import math

import numpy as np


def noise_scale(norms: np.ndarray, rows: np.ndarray, norm_of_weighted_sum: float) -> float:
    """tr(Σ)/‖G‖², from each batch's gradient norm and size, and from ‖Σ rows × gradient‖.

    A batch of b rows has E‖g‖² = ‖G‖² + tr(Σ)/b, and so has the whole dataset taken as one batch.
    Weighting each batch by its rows keeps a short, noisy one from counting as much as the others.
    It is NaN for fewer than two batches, and infinite if noise explains the whole mean gradient.
    """
    if len(norms) < 2:
        return math.nan
    total = float(rows.sum())
    mean_squared = (norm_of_weighted_sum / total) ** 2
    trace = max(0.0, float(rows @ norms**2) - total * mean_squared) / (len(norms) - 1)
    signal = mean_squared - trace / total
    return trace / signal if signal > 0 else math.inf
