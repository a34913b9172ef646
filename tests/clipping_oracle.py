"""Scripted gradients, and what `GradientAutoClip` should make of them."""

import numpy as np

SETTINGS = {"percentile": 60, "window": 5, "warmup": 3}
GRADIENTS = np.random.default_rng(0).normal(size=(16, 3)) * np.resize([1, 3, 0.5, 9, 2], (16, 1))


def reference(gradients):
    """AutoClip in NumPy: the clipped gradients, and the threshold at each step that has one."""
    norms = np.linalg.norm(gradients, axis=1)
    limits = {i + 1: np.percentile(norms[:i][-5:], 60) for i in range(3, len(norms))}
    factors = [min(1, limits.get(i + 1, np.inf) / norm) for i, norm in enumerate(norms)]
    return gradients * np.array(factors)[:, None], limits
