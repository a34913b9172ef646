import keras
import numpy as np
import pytest
from clipping_oracle import GRADIENTS, SETTINGS, reference
from custom_steps import TwoPlayers, WritesWeights
from helpers import (
    Weights,
    data,
    dense_model,
    fit,
    in_each_mode,
    read_log,
    record,
    scripted,
    values,
)

import keras_gradcb as gradcb

pytestmark = pytest.mark.filterwarnings("ignore:Step .* is skipped")


def check(optimizer, gradients, expected, *callbacks, **arguments):
    model, x, y = scripted(gradients, optimizer, **arguments)
    clip = gradcb.GradientAutoClip(**SETTINGS)
    recorder = record(model, x, y, clip, *callbacks, batch_size=1)
    np.testing.assert_allclose(values(model.weights)[0], -reference(expected)[0].sum(0), atol=1e-4)
    norms = [report.global_norm for report in recorder.reports if report.applied]
    np.testing.assert_allclose(norms, np.linalg.norm(expected, axis=1), rtol=1e-5)
    return clip


@in_each_mode
@pytest.mark.parametrize("group", [1, 5])
def test_clips_to_the_percentile_of_the_window(group, mode, tmp_path):
    logger = gradcb.GradientTensorBoard(tmp_path)
    clip = check(None, GRADIENTS, GRADIENTS, logger, steps_per_execution=group, **mode)
    limits = reference(GRADIENTS)[1]
    assert read_log(tmp_path)["gradients/clip_threshold"] == pytest.approx(limits, rel=1e-5)
    above = [step for step, limit in limits.items() if np.linalg.norm(GRADIENTS[step - 1]) > limit]
    assert clip.clipped_steps == above != []


def test_beside_the_nan_check_and_a_loss_scale():
    gradients = np.insert(GRADIENTS, [5, 9], [[np.nan], [1e35]], axis=0)
    optimizer = keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(1.0))
    check(optimizer, gradients, GRADIENTS, gradcb.GradientNaNCheck("skip"))


def test_clips_the_accumulated_mean():
    optimizer = keras.optimizers.SGD(1.0, gradient_accumulation_steps=2, loss_scale_factor=8.0)
    gradients = np.insert(GRADIENTS, 11, np.nan, axis=0)
    check(optimizer, gradients, GRADIENTS.reshape(8, 2, 3).mean(1), gradcb.GradientNaNCheck("skip"))


def test_a_norm_whose_square_overflows_is_clipped():
    gradients = GRADIENTS.copy()
    gradients[-1] *= 1e25
    check(None, gradients, gradients)


def test_each_optimizer_has_its_own_threshold():
    x, y = data(10)
    weights = Weights()
    clip = gradcb.GradientAutoClip(**SETTINGS)
    recorder = record(dense_model(cls=TwoPlayers), x, np.hstack([y, -9 * y]), clip, weights)
    for share in slice(0, 2), slice(2, 4):

        def flat(gradients, share=share):
            return np.concatenate([g.ravel() for g in list(gradients)[share]])

        unclipped = np.array([flat(report.gradients.values()) for report in recorder.reports])
        applied = [flat(change) for change in weights.changes(0.1)]
        np.testing.assert_allclose(applied, reference(unclipped)[0], atol=1e-4)
    assert clip.clipped_steps


def test_a_step_without_an_optimizer_is_refused():
    with pytest.raises(RuntimeError, match="uses none"):
        fit(dense_model(cls=WritesWeights), *data(), gradcb.GradientAutoClip())
