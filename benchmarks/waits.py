"""What a user waits for, around the steps: `python -m benchmarks.waits [case ...]`.

Each figure is a ratio to plain Keras in the same run.
"""

import statistics
import sys
import tempfile
import time
import warnings
from unittest.mock import patch

import keras
import numpy as np

import keras_gradcb as gradcb
from keras_gradcb._analysis.progress import Progress
from keras_gradcb._analysis.trial import TrialRun
from keras_gradcb._diagnosis.in_fit import FitDiagnoser

from .diagnosis.pairs import PAIRS
from .diagnosis.whole_runs import programs
from .repair.parts import steps_in

TRIAL_STEPS = 100


def seconds(function, *arguments, **keywords):
    start = time.perf_counter()
    function(*arguments, **keywords)
    return time.perf_counter() - start


def short_fits():
    """Whole fits of the programs after Keras' examples, with compiling, after a warm-up epoch."""

    def fit(run, callbacks, **changes):
        model, arguments = run.make()
        callbacks = [*arguments.get("callbacks", []), *callbacks]
        return seconds(model.fit, **arguments | {"callbacks": callbacks, "verbose": 0, **changes})

    def timed(*arguments):
        start = time.perf_counter()
        result = diagnose(*arguments)
        diagnosing[-1] += time.perf_counter() - start
        return result

    ratios, diagnosing, diagnose = [], [], FitDiagnoser.diagnose
    for name, run in programs("examples", ()):
        fit(run, [], epochs=1)
        diagnosing.append(0.0)
        with tempfile.TemporaryDirectory() as folder, patch.object(FitDiagnoser, "diagnose", timed):
            quiet = gradcb.GradientRecovery(verbose=0), gradcb.GradientDiagnosis(verbose=0)
            plain, ours = fit(run, []), fit(run, [gradcb.GradientTensorBoard(folder), *quiet])
        ratios.append(ours / plain)
        diagnosing[-1] /= plain
        print(f"  {name:30}{plain:6.1f} s{ratios[-1]:6.2f}", flush=True)
    print(f"Short fits: median {statistics.median(ratios):.2f}, most {max(ratios):.2f}")
    print(f"The diagnoses in them: median {statistics.median(diagnosing):.2f} of a plain fit")


def trial_steps(model, *data, steps=TRIAL_STEPS, **arguments):
    """All steps over `trial_steps`, with those that only measure a loss or try a fix."""
    with (
        patch.object(TrialRun, "step", autospec=True, side_effect=TrialRun.step) as step,
        patch.object(Progress, "add", autospec=True) as add,
    ):
        diagnosis = gradcb.diagnose(model, *data, trial_steps=steps, verbose=0, **arguments)
    searched = sum(len(run.losses) for run in diagnosis.trials)  # These are in both counts.
    return (step.call_count + steps_in(add) - searched) / steps


def trials():
    for index, kind in enumerate(["faulty", "fixed"]):
        ratios = [trial_steps(*pair[index].make()) for pair in PAIRS.values()]
        median, most = statistics.median(ratios), max(ratios)
        print(
            f"Steps of a trial, {kind} programs: median {median:.1f}, most {most:.1f}", flush=True
        )


def resnet_18():
    import keras_hub

    backbone = keras_hub.models.ResNetBackbone(
        [64], [7], [64, 128, 256, 512], [2] * 4, [1, 2, 2, 2], "basic_block"
    )
    model = keras_hub.models.ImageClassifier(backbone, num_classes=10)
    return model, np.random.default_rng(0).random((32, 128, 128, 3), "float32")


def distilbert(rows=32):
    import keras_hub

    backbone = keras_hub.models.DistilBertBackbone(30522, 6, 12, 768, 3072)
    model = keras_hub.models.DistilBertTextClassifier(backbone, num_classes=10)
    # Each of the ten classes has five words of its own.
    tokens = (
        np.random.default_rng(0).integers(5, size=(rows, 32)) * 10 + np.arange(rows)[:, None] % 10
    )
    return model, {"token_ids": tokens, "padding_mask": np.ones_like(tokens)}


def large_models():
    """`diagnose` beside a plain fit of three steps, with its compilation. Weights are random."""
    y = np.arange(32) % 10
    for make in resnet_18, distilbert:
        model, x = make()
        ours = seconds(gradcb.diagnose, model, x, y, batch_size=32, verbose=0)
        plain = seconds(model.fit, x, y, batch_size=32, epochs=3, verbose=0)
        print(f"diagnose, {make.__name__}: {ours / plain:.2f} ({ours:.1f} s over {plain:.1f})")


def large_trial():
    """A trial of 20 steps on DistilBERT, beside a plain fit of as many, with its compilation."""
    (model, x), y = distilbert(rows=320), np.arange(320) % 10
    start = time.perf_counter()
    steps = trial_steps(model, x, y, steps=20, batch_size=16)
    ours = time.perf_counter() - start
    plain = seconds(model.fit, x, y, batch_size=16, verbose=0)
    print(f"Trial, distilbert: {steps:.1f} times the steps, {ours / plain:.1f} times {plain:.0f} s")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    print(f"{keras.backend.backend()}, Keras {keras.version()}")
    cases = {case.__name__: case for case in (short_fits, trials, large_models, large_trial)}
    for name in sys.argv[1:] or cases:
        cases[name]()
