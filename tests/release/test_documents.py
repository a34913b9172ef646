"""All the code in the README, the docs and the docstrings runs."""

import doctest
import inspect

import keras
import pytest
from release_support import PRELUDE, ROOT, page_blocks, python_blocks

import keras_gradcb as gradcb

PAGES = ["README.md", *sorted(f"docs/{path.name}" for path in (ROOT / "docs").glob("*.md"))]

# What the sketch of a loop of one's own leaves to the reader.
OWN_LOOP = """
import tensorflow as tf

callbacks, optimizer, data = [gradcb.GradientNaNCheck()], model.optimizer, [(x, y)] * 2


def step(x, y):
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean((model(x) - y) ** 2)
    return loss, tape.gradient(loss, model.trainable_weights)
"""


def public_docstrings():
    for name in gradcb.__all__:
        value = getattr(gradcb, name)
        yield name, value.__doc__ or ""
        for member_name, member in vars(value).items():
            if not member_name.startswith("_") and inspect.isfunction(member):
                yield f"{name}.{member_name}", member.__doc__ or ""


DOCSTRINGS = dict(public_docstrings())


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    keras.config.set_dtype_policy("float32")


def run_blocks(blocks, source):
    namespace = {"__name__": "__main__"}
    exec(PRELUDE + OWN_LOOP, namespace)
    for block in blocks:
        exec(compile(block, source, "exec"), namespace)
    return namespace


def test_the_documents_were_found():
    assert "docs/clipping.md" in PAGES
    assert page_blocks("README.md") and python_blocks(DOCSTRINGS["survey_gradients"])


@pytest.mark.parametrize("page", [page for page in PAGES if page_blocks(page)])
def test_page_runs(page):
    run_blocks(page_blocks(page), str(ROOT / page))


@pytest.mark.parametrize("name", [name for name, text in DOCSTRINGS.items() if python_blocks(text)])
def test_docstring_runs(name):
    run_blocks(python_blocks(DOCSTRINGS[name]), f"<docstring of {name}>")


@pytest.mark.parametrize("name", [name for name, text in DOCSTRINGS.items() if ">>> " in text])
def test_docstring_shows_true_output(name):
    namespace = run_blocks([], name) | {key: getattr(gradcb, key) for key in gradcb.__all__}
    session = doctest.DocTestParser().get_doctest(DOCSTRINGS[name], namespace, name, None, None)
    failed, attempted = doctest.DocTestRunner(verbose=False).run(session)
    assert attempted and not failed
