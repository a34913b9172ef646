"""The bytes of TensorBoard's event files."""

import struct
import time
from typing import Any

import numpy as np
from tensorboard.compat.proto import event_pb2, summary_pb2, types_pb2

try:
    from google_crc32c import value as crc32c
except ImportError:  # After an install with `--no-deps`. This one takes 0.17 ms a KB.
    from tensorboard.compat.tensorflow_stub import pywrap_tensorflow

    crc32c = pywrap_tensorflow.crc32c

_CRC_MASK = 0xA282EAD8


class Encoder:
    """Encodes one run's steps, in order."""

    def __init__(self) -> None:
        self._started = False
        self._described: set[str] = set()

    def begin_file(self) -> bytes:
        """The header of a file that can be read without those before it."""
        self._described.clear()
        return _record(event_pb2.Event(wall_time=time.time(), file_version="brain.Event:2"))

    def encode(
        self,
        wall_time: float,
        step: int,
        scalars: dict[str, float],
        histograms: dict[str, np.ndarray],
    ) -> bytes:
        event = event_pb2.Event(wall_time=wall_time, step=step)
        values = event.summary.value
        for tag, scalar in scalars.items():
            tensor = self._add_value(values, tag, "scalars", summary_pb2.DATA_CLASS_SCALAR)
            tensor.dtype = types_pb2.DT_FLOAT
            tensor.float_val.append(scalar)
        for tag, buckets in histograms.items():
            tensor = self._add_value(values, tag, "histograms", summary_pb2.DATA_CLASS_TENSOR)
            tensor.dtype = types_pb2.DT_DOUBLE
            tensor.tensor_content = buckets.astype("<f8").tobytes()
            for size in buckets.shape:
                tensor.tensor_shape.dim.add(size=size)
        if self._started:
            return _record(event)
        self._started = True
        # Makes TensorBoard drop what earlier files hold from this step on.
        start = event_pb2.SessionLog(status=event_pb2.SessionLog.START)
        restart = event_pb2.Event(wall_time=wall_time, step=step, session_log=start)
        return _record(restart) + _record(event)

    def _add_value(self, values: Any, tag: str, plugin: str, data_class: Any) -> Any:
        value = values.add(tag=tag)
        if tag not in self._described:
            self._described.add(tag)
            value.metadata.plugin_data.plugin_name = plugin
            value.metadata.data_class = data_class
        return value.tensor


def _record(event: Any) -> bytes:
    """A TFRecord: the length and then the data, each with its checksum."""
    data = event.SerializeToString()
    length = struct.pack("<Q", len(data))
    return length + _checksum(length) + data + _checksum(data)


def _checksum(data: bytes) -> bytes:
    crc = crc32c(data)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + _CRC_MASK) & 0xFFFFFFFF)
