"""`gradcb` runs real scripts. The oracle is `python` on the same script."""

import os
import pathlib
import signal
import subprocess
import sys

import pytest
from helpers import BACKEND, on_one_backend

from keras_gradcb.__main__ import main

ROOT = pathlib.Path(__file__).parents[2]
PROGRAM = f"""
import os, sys
assert not {{"keras", "numpy"}} & set(sys.modules)
os.environ["KERAS_BACKEND"] = "{BACKEND}"
import keras, numpy as np
keras.utils.set_random_seed(0)
x = np.random.normal(size=(256, 4)).astype("float32")
y = np.float32(x[:, :1] > 0)
body = [keras.layers.Dense(8, "relu"), keras.layers.Dropout(0.1)]
model = keras.Sequential([keras.Input([4]), *body, keras.layers.Dense(1, sys.argv[1])])
model.compile(keras.optimizers.Adam(0.03), "binary_crossentropy")
"""


def run(folder, script, *arguments, options=None):
    """Under `gradcb` if it is given `options`."""
    (folder / "code").mkdir(exist_ok=True)
    (folder / "code" / "train.py").write_text(script)
    start = [] if options is None else ["-m", "keras_gradcb", *options]
    environment = {**os.environ, "KERAS_BACKEND": "none", "PYTHONPATH": str(ROOT)}
    command = [sys.executable, *start, "code/train.py", *arguments]
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)


def test_a_script_ends_with_the_same_weights_and_gets_a_report(tmp_path):
    script = PROGRAM + (
        "history = model.fit(x, y, epochs=3, validation_split=0.25, verbose=0).history\n"
        "print(keras.backend.backend(), history, np.random.rand(), model.get_weights())\n"
        "print(f'{np.mean(model.predict(x[192:], verbose=0).round() == y[192:]):.1%}')\n"
        "os.chdir('code')\n"
        "sys.exit(3)"
    )
    plain, own = (run(tmp_path, script, "sigmoid", options=each) for each in (None, []))
    assert (plain.returncode, own.returncode) == (3, 3) and own.stdout.startswith(plain.stdout)
    text = own.stdout.removeprefix(plain.stdout)
    accuracy = plain.stdout.split()[-1]
    assert f"accuracy {accuracy} on 64 held-out rows" in text and text.count("\n") < 24
    (report,) = tmp_path.glob("gradcb_logs/train_*/report.html")
    assert text.endswith(f"Report: {report}\n")


@on_one_backend
@pytest.mark.parametrize(
    "script",
    [
        "import sys, near, pickle, __main__\n"
        "class Own: pass\n"
        "print(sys.argv, sys.path[0], __name__, __file__, __spec__, near.VALUE, __main__.Own)\n"
        "import atexit; atexit.register(lambda: print(pickle.dumps(Own())))",
        "def fail(): raise KeyError('a')\ntry: fail()\nexcept KeyError: 1 / 0",
        "def broken(:",
        "import sys; sys.exit('a message')",
        "import signal; signal.raise_signal(signal.SIGINT)",
    ],
)
def test_a_script_behaves_as_under_python(script, tmp_path):
    (tmp_path / "code").mkdir()
    (tmp_path / "code" / "near.py").write_text("VALUE = 7")
    arguments = "--check", "--", "-h", "--log-dir"
    plain, own = (run(tmp_path, script, *arguments, options=each) for each in (None, []))
    notice = "gradcb: The script called no `fit` of Keras 3 in its own process.\n"
    assert notice in own.stderr and own.stderr.replace(notice, "") == plain.stderr
    assert (own.stdout, own.returncode) == (plain.stdout, plain.returncode)
    assert not (tmp_path / "gradcb_logs").exists()


@on_one_backend
def test_a_wholly_frozen_model_is_left_alone_with_one_notice(tmp_path):
    script = PROGRAM + (
        "model.name, model.trainable = 'frozen', False\n"
        "model.compile('sgd', 'binary_crossentropy')\n"
        "print([list(model.fit(x, y, verbose=0).history) for _ in range(2)])"
    )
    result = run(tmp_path, script, "sigmoid", options=[])
    assert (result.returncode, result.stdout) == (0, "[['loss'], ['loss']]\n")
    notice = "gradcb does not watch 'frozen', as it has no trainable weights."
    assert result.stderr.count(notice) == 1 and "called no `fit`" not in result.stderr


@on_one_backend
def test_ctrl_c_in_a_fit_leaves_a_report(tmp_path):
    script = PROGRAM + (
        "import signal\n"
        "signal.signal(signal.SIGINT, signal.default_int_handler)\n"  # A background job ignores it.
        "stop = lambda epoch, logs: epoch == 2 and signal.raise_signal(signal.SIGINT)\n"
        "callback = keras.callbacks.LambdaCallback(on_epoch_begin=stop)\n"
        "model.fit(x, y, epochs=9, verbose=0, callbacks=[callback])"
    )
    result = run(tmp_path, script, "sigmoid", options=["--log-dir", "out", "--recover"])
    assert result.returncode == -signal.SIGINT and result.stderr.endswith("KeyboardInterrupt\n")
    assert "keras_gradcb" not in result.stderr
    assert "interrupted after step 16" in " ".join(result.stdout.split())
    assert "where a constant gets" in (tmp_path / "out" / "report.html").read_text()


@on_one_backend
@pytest.mark.parametrize(
    "option, activation, code, text",
    [
        ("--check", "sigmoid", 0, "nothing speaks against"),
        ("--check", "softmax", 1, "Problem: loss_mismatch"),
        ("--repair", "softmax", 1, "model.layers[2].activation = keras.activations.sigmoid"),
    ],
)
def test_a_check_trains_nothing_and_saves_nothing(option, activation, code, text, tmp_path):
    script = PROGRAM + "try: model.fit(x, y, epochs=4)\nfinally: model.save('model.keras')"
    result = run(tmp_path, script, activation, options=[option])
    assert result.returncode == code and text in result.stdout
    assert "Epoch" not in result.stdout and "repair.model" not in result.stdout
    assert [path.name for path in tmp_path.iterdir()] == ["code"]


@on_one_backend
@pytest.mark.parametrize("script", ["pass", "1 / 0", "raise SystemExit(0)"])
def test_a_check_that_meets_no_fit_fails(script, tmp_path):
    result = run(tmp_path, script, options=["--check"])
    assert result.returncode == 2 and "called no `fit`" in result.stderr


@on_one_backend
def test_help_and_the_summary_of_a_log_import_no_framework(tmp_path):
    script = (
        "import sys; from keras_gradcb.__main__ import main; main(sys.argv[1:])\n"
        "assert not {'keras', 'tensorflow', 'matplotlib'} & set(sys.modules)"
    )
    result = run(tmp_path, script, str(ROOT / "tests" / "summary" / "log_1"))
    assert result.returncode == 0 and "steps 1 to 18" in result.stdout, result.stderr


@on_one_backend
@pytest.mark.parametrize(
    "arguments, message",
    [
        (["missing.py"], "no Python script"),
        (["--check", "."], "for a script"),
        (["--check", "--recover", __file__], "not allowed"),
        (["--html", "page.html", __file__], "for logs"),
        ([], "required"),
    ],
)
def test_a_wrong_use_is_explained(arguments, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(arguments)
    assert message in capsys.readouterr().err
