"""The callbacks beside KerasTuner, KerasHub and Keras 2."""

import keras
import numpy as np
import pytest
from release_support import PRELUDE, page_blocks, read_log

import keras_gradcb as gradcb


def test_the_tuner_recipe_gives_each_trial_a_run_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (recipe,) = (block for block in page_blocks("docs/recipes.md") if "keras_tuner" in block)
    namespace = {}
    exec(PRELUDE + recipe, namespace)

    trials = namespace["tuner"].oracle.trials
    assert [trial.status for trial in trials.values()] == ["COMPLETED"] * 3
    runs = read_log("logs")
    assert runs.keys() == {f"trial_{trial_id}/gradients" for trial_id in trials}
    for tags in runs.values():
        assert tags["gradients/global_norm"] == [1, 2, 3, 4, 5, 6]


def test_fine_tuning_a_keras_hub_model(tmp_path):
    import keras_hub

    backbone = keras_hub.models.BertBackbone(
        vocabulary_size=30,
        num_layers=1,
        num_heads=2,
        hidden_dim=8,
        intermediate_dim=16,
        max_sequence_length=6,
    )
    backbone.enable_lora(rank=2)
    model = keras_hub.models.BertTextClassifier(backbone, num_classes=2, preprocessor=None)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(optimizer=keras.optimizers.SGD(1.0), loss=loss, jit_compile=False)
    tokens = np.random.default_rng(0).integers(30, size=(8, 6), dtype="int32")
    x = {"token_ids": tokens, "segment_ids": tokens * 0, "padding_mask": np.ones_like(tokens)}
    y = tokens[:, 0] % 2

    before = [weight.numpy() for weight in model.trainable_weights]
    survey = gradcb.survey_gradients(model, x, y, batch_size=8, verbose=0)
    history = gradcb.GradientHistory()
    callbacks = [
        history,
        gradcb.GradientTensorBoard(tmp_path),
        gradcb.GradientNaNCheck(),
        gradcb.GradientNormStopping(1e-9),
    ]
    model.fit(x, y, batch_size=8, shuffle=False, verbose=0, callbacks=callbacks)

    # At a learning rate of 1, a weight's change is its gradient.
    pairs = zip(before, model.trainable_weights, strict=True)
    changes = [np.linalg.norm(old - weight.numpy()) for old, weight in pairs]
    for norms in (history.norms, survey.norms):
        np.testing.assert_allclose(np.ravel(list(norms.values())), changes, rtol=1e-3, atol=1e-6)
    adapters = [name for name in history.norms if "lora_kernel_b" in name]
    assert adapters and all(history.norms[name][0] > 0 for name in adapters)
    assert f"gradient_histogram/{adapters[0]}" in read_log(tmp_path)["gradients"]


@pytest.mark.parametrize(
    "use",
    [
        lambda model, x: model.fit(x, x, verbose=0, callbacks=[gradcb.GradientNaNCheck()]),
        lambda model, x: gradcb.GradientMonitor(model, [gradcb.GradientHistory()]),
        lambda model, x: gradcb.survey_gradients(model, x, x),
        lambda model, x: gradcb.diagnose(model, x, x),
    ],
    ids=["fit", "monitor", "survey", "diagnose"],
)
def test_a_keras_2_model_is_refused_by_name(use):
    import tf_keras

    model = tf_keras.Sequential([tf_keras.layers.Dense(1, input_shape=(1,))])
    model.compile("sgd", "mse")
    with pytest.raises(TypeError, match="Keras 2 .`tf_keras`"):
        use(model, np.ones((2, 1), "float32"))
