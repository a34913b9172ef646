import gc
import os
import shutil

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
# Two logical devices for the tests of `tf.distribute` and `keras.distribution`.
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "2")

import keras
import pytest

BACKEND = keras.backend.backend()
if BACKEND == "tensorflow":
    import tensorflow as tf

    cpu = tf.config.list_physical_devices("CPU")[0]
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)


@pytest.fixture(autouse=True)
def fresh_keras():
    keras.backend.clear_session(free_memory=False)
    keras.utils.set_random_seed(0)
    keras.config.disable_traceback_filtering()


@pytest.fixture(autouse=BACKEND == "tensorflow")
def prompt_collection():
    """Left to pile up, a test's dead graphs and iterators can stall a later one for a minute."""
    if not gc.get_freeze_count():
        gc.freeze()  # The imported modules, which would make each collection slow.
    yield
    gc.collect()


def find_program(label, *names):
    """A check that needs a missing program is skipped, except in CI."""
    for name in names:
        if path := shutil.which(name):
            return path
    reason = f"needs {label}, and `{names[0]}` is not on the PATH"
    if os.environ.get("CI") == "true":
        pytest.fail(f"With CI=true this check is required. It {reason}.", pytrace=False)
    pytest.skip(reason)


@pytest.fixture(scope="session")
def chromium():
    return find_program("Chromium", "chromium", "chromium-browser")


@pytest.fixture(scope="session")
def graphviz():
    return find_program("Graphviz", "dot")
