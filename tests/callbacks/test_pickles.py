"""Results and callbacks can be pickled and copied after a fit, and the copies work."""

import copy
import pickle

import keras
import numpy as np
import pytest
from helpers import Recorder

import keras_gradcb as gradcb


def fit_one_weight(x, callbacks, epochs=1):
    """Trains the weight w = 1 on the loss (w x)², with SGD at a rate of 1/8."""
    model = keras.Sequential([keras.layers.Dense(1, use_bias=False, kernel_initializer="ones")])
    model.compile(keras.optimizers.SGD(1 / 8), "mse")
    model.fit(np.full((1, 1), x), np.zeros((1, 1)), epochs=epochs, verbose=0, callbacks=callbacks)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_copies_keep_their_results_and_serve_another_fit(duplicate, tmp_path):
    callbacks = [
        gradcb.GradientHistory(variables="kernel"),
        Recorder(),
        gradcb.GradientAutoClip(),
        gradcb.GradientNaNCheck("skip"),
        gradcb.GradientNormStopping(1e-9, check="epoch"),
        gradcb.GradientPrinter(values=True),
        gradcb.GradientTensorBoard(tmp_path),
    ]
    fit_one_weight(1.0, callbacks, epochs=2)
    history, recorder, *_ = copies = duplicate(callbacks)
    assert recorder.column("global_norm") == [2, 1.5]
    assert [list(norms) for norms in history.norms.values()] == [[2, 1.5]]

    fit_one_weight(3.0, copies)
    assert history.global_norms == pytest.approx([18])
    assert gradcb.read_log(tmp_path).global_norms == pytest.approx([18])
    assert list(callbacks[0].global_norms) == [2, 1.5]
