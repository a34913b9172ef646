"""The table in docs/clipping.md holds what Keras' optimizers really do."""

import pathlib
import re
from fractions import Fraction

import keras
import numpy as np
import pytest

PAGE = pathlib.Path(__file__).parents[3] / "docs" / "clipping.md"
GRADIENT = np.array([2, 1, 2], "float32")


def clipped(option):
    """The step of SGD at a rate of 1, with the gradient split over two variables."""
    variables = [keras.Variable(np.zeros(n, "float32")) for n in (2, 1)]
    gradients = [keras.ops.convert_to_tensor(part) for part in np.split(GRADIENT, [2])]
    keras.optimizers.SGD(1.0, **{option: 1.0}).apply(gradients, variables)
    return -np.concatenate([variable.numpy() for variable in variables]).astype(float)


@pytest.mark.parametrize("option", ["clipvalue", "clipnorm", "global_clipnorm"])
def test_the_table_is_true(option):
    row = rf"^\| `{option}=1` \|.*\| \[(.*)\] \| ([\d.]+) \| (\d+)° \|$"
    vector, norm, degrees = re.search(row, PAGE.read_text("utf-8"), re.MULTILINE).groups()
    step = clipped(option)
    cosine = step @ GRADIENT / np.linalg.norm(step) / 3
    assert step == pytest.approx([float(Fraction(x)) for x in vector.split(", ")], abs=0.005)
    assert np.linalg.norm(step) == pytest.approx(float(norm), abs=0.005)
    assert round(np.degrees(np.arccos(min(cosine, 1)))) == int(degrees)
