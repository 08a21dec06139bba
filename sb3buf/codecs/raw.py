"""``none``: the frame's own bytes."""

import numpy as np

from sb3buf._kernels.calls import Decoding
from sb3buf._kernels.jit import Bytes, Table, kernel
from sb3buf._kernels.tables import JOB_END, JOB_KIND, KEYFRAME, RAW, carry_out_plain
from sb3buf.codecs.contract import FormatError, FrameType, output_bytes
from sb3buf.codecs.kernel_codec import KERNEL_TRAITS, KernelCodec, KernelEncoder


class _RawEncoder(KernelEncoder):
    """Marks every record as RAW, so the store copies its bytes, and reads them without the codec."""

    def run(self, frames: Bytes, jobs: Table) -> tuple[Bytes, int]:
        _leave_raw(jobs)
        return frames, len(jobs)  # any array serves as the payload, since no record lies in it


class Raw(KernelCodec):
    """Stores frames as they are."""

    name = "none"
    traits = KERNEL_TRAITS._replace(any_values=False)
    encoder_class = _RawEncoder

    def encode(self, frame: np.ndarray) -> bytes:
        return np.asarray(frame).tobytes()

    def decode(self, data: bytes, out: np.ndarray) -> np.ndarray:
        target = output_bytes(out)
        if len(data) != target.size:
            raise FormatError(f"damaged none data: it does not have the frame's {target.size} bytes")
        target[:] = np.frombuffer(data, np.uint8)
        return out

    def decoding_time(self, frame: FrameType, size: float) -> float:
        return 0.1 * frame.nbytes

    def decoding(self, frame: FrameType) -> Decoding:
        return Decoding(copy_steps, np.zeros(0, np.int64), 0)


@kernel
def _leave_raw(jobs: Table) -> None:
    for job in jobs:
        job[JOB_END] = 0
        if job[JOB_KIND] == KEYFRAME:
            job[JOB_KIND] = RAW


@kernel
def copy_steps(plan: Table, blocks: Table, out: Bytes, scratch: Bytes, settings: Table) -> bool:
    """Carry out the steps that need no codec, and say whether there are no others."""
    is_plain = True
    for step in range(len(plan)):
        is_plain &= carry_out_plain(plan, step, blocks, out)
    return is_plain
