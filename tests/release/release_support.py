"""What the release checks share: the documents' code, and a reader for logs."""

import pathlib
import re
import textwrap

from tensorboard.backend.event_processing.plugin_event_multiplexer import EventMultiplexer

ROOT = pathlib.Path(__file__).parents[2]

# What a block of code in the documents may use without making it.
PRELUDE = """\
import keras
import numpy as np
import pandas

import keras_gradcb as gradcb

keras.utils.set_random_seed(0)
x = np.random.default_rng(0).normal(size=(96, 4)).astype("float32")
y = x.sum(axis=1, keepdims=True)
model = keras.Sequential(
    [keras.Input((4,)), keras.layers.Dense(8, activation="tanh"), keras.layers.Dense(1)]
)
model.compile("sgd", "mse")
"""

_BLOCK = re.compile(r"^[ \t]*```python\n(.*?)^[ \t]*```$", re.MULTILINE | re.DOTALL)


def python_blocks(text):
    """The code of each block, padded so that a traceback gives its line in the text."""
    return [
        "\n" * text.count("\n", 0, match.start(1)) + textwrap.dedent(match[1])
        for match in _BLOCK.finditer(text)
    ]


def page_blocks(page):
    return python_blocks((ROOT / page).read_text("utf-8"))


def read_log(log_dir):
    """Run to tag to steps, as TensorBoard's own reader finds them."""
    reader = EventMultiplexer(size_guidance={"tensors": 0})
    reader.AddRunsFromDirectory(str(log_dir)).Reload()
    return {
        run: {tag: [event.step for event in reader.Tensors(run, tag)] for tag in tags["tensors"]}
        for run, tags in reader.Runs().items()
    }
