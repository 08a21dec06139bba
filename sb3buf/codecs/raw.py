"""``none``: the frame's own bytes."""

from collections.abc import Callable

import numpy as np

from sb3buf._kernels.jit import kernel
from sb3buf._kernels.tables import JOB_END, JOB_KIND, KEYFRAME, RAW
from sb3buf.codecs.contract import Codec, Encoder, FormatError, FrameType, Traits, output_bytes


class Raw(Codec):
    name, traits = "none", Traits(lossless=True, thread_safe=True, releases_gil=True)
    _shares_calls = True  # none of its records needs the codec

    def encode(self, frame: np.ndarray) -> bytes:
        return np.asarray(frame).tobytes()

    def decode(self, data: bytes, out: np.ndarray) -> np.ndarray:
        return fill_frame(self, out, data)

    def decoding_time(self, frame: FrameType, size: float) -> float:
        return 0.1 * frame.nbytes

    def start_encoding(self, frame: FrameType, streams: int, claim: Callable[[int], None]) -> Encoder:
        return _RawEncoder(self, frame)


class _RawEncoder(Encoder):
    _no_payload = np.empty(0, np.uint8)

    def run(self, frames: np.ndarray, jobs: np.ndarray) -> tuple[np.ndarray, int]:
        _leave_raw(jobs)
        return self._no_payload, len(jobs)


@kernel
def _leave_raw(jobs: np.ndarray) -> None:
    for job in range(len(jobs)):
        jobs[job, JOB_END] = 0
        if jobs[job, JOB_KIND] == KEYFRAME:
            jobs[job, JOB_KIND] = RAW


def fill_frame(codec: Codec, out: np.ndarray, data: bytes) -> np.ndarray:
    target = output_bytes(out)
    if len(data) != target.size:
        raise FormatError(f"damaged {codec.name} data: it does not decode to the frame's {target.size} bytes")
    target[:] = np.frombuffer(data, np.uint8)
    return out
