import os

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
# Two logical devices for the tests of `tf.distribute` and `keras.distribution`.
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "2")

import keras
import pytest

if keras.backend.backend() == "tensorflow":
    import tensorflow as tf

    cpu = tf.config.list_physical_devices("CPU")[0]
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)


@pytest.fixture(autouse=True)
def fresh_keras():
    keras.backend.clear_session(free_memory=False)
    keras.utils.set_random_seed(0)
    keras.config.disable_traceback_filtering()
