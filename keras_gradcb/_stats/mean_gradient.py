"""The mean of many steps' gradients, summed on the device."""

import functools
from collections import Counter
from collections.abc import Callable, Mapping

import numpy as np

from keras_gradcb._backend import backend
from keras_gradcb._step import Tensor, array_norm


class MeanGradient:
    def __init__(self) -> None:
        self._totals: dict[str, Tensor] = {}
        self._rows: Counter[str] = Counter()

    def add(self, gradients: Mapping[str, Tensor], rows: int) -> None:
        totals = list(map(self._totals.get, gradients))
        totals = _adder()(totals, list(gradients.values()), np.array(rows, np.float32))
        self._totals.update(zip(gradients, totals, strict=True))
        self._rows.update(dict.fromkeys(gradients, rows))

    def norms(self) -> list[float]:
        return [array_norm(backend().to_numpy(t)) / self._rows[n] for n, t in self._totals.items()]


@functools.cache
def _adder() -> Callable[..., list[Tensor]]:
    def add(totals: list[Tensor], gradients: list[Tensor], weight: Tensor) -> list[Tensor]:
        parts = [backend().times(backend().dense(gradient), weight) for gradient in gradients]
        return [p if total is None else total + p for total, p in zip(totals, parts, strict=True)]

    return backend().compile(add)
