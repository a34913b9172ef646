import numpy as np
import pytest
from diagnosis_helpers import (
    VALUES,
    X,
    accused,
    mlp,
)
from helpers import on_one_backend
from keras import layers

PIXELS = (255 / (1 + np.exp(-X))).astype("float32")


@on_one_backend
def test_padding_without_a_mask():
    def findings(x, *between, wrap=lambda layer: layer, mask_zero=False):
        embed = layers.Embedding(9, 4, mask_zero=mask_zero, name="embed")
        model = mlp(first=[embed, *between, wrap(layers.LSTM(4))], shape=(60,), dtype="int32")
        return accused(model, x[:32], VALUES[:32])

    words = np.int32(PIXELS // 32 + 1)
    padded = np.pad(words, [(0, 0), (0, 54)])
    (finding,) = findings(padded)
    assert "90% of the steps are padding" in finding.message and "mask_zero=True" in finding.advice
    with pytest.warns(UserWarning, match="mask"):
        (finding,) = findings(padded, layers.Conv1D(4, 1), mask_zero=True)
    assert "drops it" in finding.advice and "mask_zero" not in finding.advice
    assert findings(padded, mask_zero=True) == findings(padded, wrap=layers.Bidirectional) == []
    assert findings(padded[:, ::-1].copy()) == []


@on_one_backend
def test_normalization_over_one_feature():
    first = [layers.LayerNormalization(name="norm"), layers.Flatten()]
    (finding,) = accused(mlp(first=first, shape=(6, 1)), X[..., None], VALUES)
    assert (finding.layer, "one feature" in finding.message) == ("norm", True)
