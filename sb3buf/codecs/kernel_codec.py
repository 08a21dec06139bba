"""What the image codecs share. Their kernels work on batches, so a frame alone is a batch of one."""

import struct
from abc import abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from sb3buf._kernels.calls import Decoding
from sb3buf._kernels.tables import JOB_COLUMNS, JOB_END, JOB_KIND, KEYFRAME, RAW
from sb3buf.codecs.contract import (
    BYTE_TRAITS,
    Batch,
    Claim,
    Codec,
    Context,
    Encoder,
    FormatError,
    FrameType,
    kernel_bytes,
    output_bytes,
)

KERNEL_TRAITS = BYTE_TRAITS._replace(releases_gil=True, uses_team=True)

# A frame alone is RAW and its bytes. Or else it is this header, of KEYFRAME and the size of the context, followed by
# the context and the record.
_HEADER = struct.Struct("<BI")


@dataclass(eq=False)
class KernelEncoder(Encoder):
    """An encoder whose subclass gives ``run``, which calls a kernel."""

    codec: Codec
    frame: FrameType
    streams: int
    claim: Claim
    is_alone: bool = False  # whether it gets only one frame, so that nothing is worth keeping for later ones

    def __post_init__(self) -> None:
        """Claim and make the memory that is held between calls."""


class LearningEncoder(KernelEncoder):
    """An encoder with a context that grows. Kernels allocate nothing, so one stops when it needs more room there."""

    context: Context

    def _grow_context(self, size: int) -> None:
        context = self.context
        self.claim(size - context.data.size)
        data = np.zeros(size, np.uint8)
        data[: context.used] = context.data[: context.used]
        context.data = data


class KernelCodec(Codec):
    """A codec whose subclass gives ``encoder_class`` and ``decoding``."""

    encoder_class: ClassVar[type[KernelEncoder]]

    def encode(self, frame: np.ndarray) -> bytes:
        frame = np.asarray(frame)
        data = kernel_bytes(frame)
        frame_type = FrameType(frame.shape, frame.dtype)
        if data.size and self.suits(frame_type):
            encoder = self.encoder_class(self, frame_type, 1, claim_freely, is_alone=True)
            jobs = np.zeros((1, JOB_COLUMNS), np.int64)
            payload, _ = encoder.run(data, jobs)
            context = encoder.context_bytes().tobytes()
            record = payload[: jobs[0, JOB_END]].tobytes()
            encoded = _HEADER.pack(KEYFRAME, len(context)) + context + record
            if jobs[0, JOB_KIND] == KEYFRAME and len(encoded) <= data.size:
                return encoded
        return bytes([RAW]) + data.tobytes()

    def start_encoding(self, frame: FrameType, streams: int, claim: Claim) -> Encoder:
        self._require_suited(frame)
        return self.encoder_class(self, frame, streams, claim)

    def decode(self, data: bytes, out: np.ndarray) -> np.ndarray:
        target = output_bytes(out)
        encoded = np.frombuffer(data, np.uint8)
        if len(data) == 1 + target.size and data[0] == RAW:
            target[:] = encoded[1:]
            return out
        record_start = _HEADER.size + int.from_bytes(data[1 : _HEADER.size], "little")
        if len(data) <= record_start or data[0] != KEYFRAME or not target.size:
            raise FormatError(f"damaged {self.name} data: its header does not fit a frame of {target.size} bytes")
        context = encoded[_HEADER.size : record_start]
        self.decode_batch(Batch.of_record(data[record_start:], context, out))
        return out

    def decode_batch(self, batch: Batch) -> None:
        self._require_suited(batch.frame)
        kernel, settings, scratch_bytes, _ = self.decoding(batch.frame)
        if not kernel(batch.plan, batch.blocks, batch.out, np.empty(scratch_bytes, np.uint8), settings):
            raise damaged_record(self)

    @abstractmethod
    def decoding(self, frame: FrameType) -> Decoding:
        """The decoding kernel, with its settings for such frames."""

    def _require_suited(self, frame: FrameType) -> None:
        """Refuse frames for which the kernels would reach outside their arrays."""
        if not self.suits(frame):
            raise FormatError(f"damaged {self.name} data: frames of {frame.shape} {frame.dtype} are never stored so")


def damaged_record(codec: Codec) -> FormatError:
    return FormatError(f"damaged {codec.name} data: a record does not make up a frame")


def claim_freely(size: int) -> None:
    """The ``claim`` of an encoder that has no budget."""
