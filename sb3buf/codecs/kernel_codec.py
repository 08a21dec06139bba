"""Codecs whose kernels work on batches. A frame alone is a batch of one: its kind, its context and its record."""

import struct

import numpy as np

from sb3buf._kernels.tables import JOB_COLUMNS, JOB_END, JOB_KIND, KEYFRAME, RAW
from sb3buf.codecs.contract import BYTE_TRAITS, Batch, Codec, Encoder, FormatError, FrameType, as_bytes, output_bytes

KERNEL_TRAITS = BYTE_TRAITS._replace(releases_gil=True)


class KernelCodec(Codec):
    """A subclass gives ``start_encoding`` and ``decode_batch``."""

    _shares_calls = True

    def encode(self, frame: np.ndarray) -> bytes:
        frame = np.asarray(frame)
        data, kind, jobs = as_bytes(frame), FrameType(frame.shape, frame.dtype), np.zeros((1, JOB_COLUMNS), np.int64)
        if data.size and self.suits(kind):
            encoder = self._start_alone(kind)
            payload, _ = encoder.run(data, jobs)
            context, record = encoder.context_bytes().tobytes(), payload[: jobs[0, JOB_END]].tobytes()
            if jobs[0, JOB_KIND] == KEYFRAME and len(context) + len(record) + 4 < data.size:
                return struct.pack("<BI", KEYFRAME, len(context)) + context + record
        return bytes([RAW]) + data.tobytes()

    def _start_alone(self, frame: FrameType) -> Encoder:
        return self.start_encoding(frame, 1, lambda _: None)

    def decode(self, data: bytes, out: np.ndarray) -> np.ndarray:
        target = output_bytes(out)
        if len(data) == 1 + target.size and data[0] == RAW:
            target[:] = np.frombuffer(data, np.uint8)[1:]
            return out
        start = 5 + int.from_bytes(data[1:5], "little")
        if len(data) <= start or data[0] != KEYFRAME or not target.size:
            raise FormatError(f"damaged {self.name} data: its header does not fit a frame of {target.size} bytes")
        self.decode_batch(Batch.of_record(data[start:], np.frombuffer(data, np.uint8)[5:start], out))
        return out
