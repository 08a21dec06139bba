"""The codec for masks: follow each run's end from the row above, as fax machines do. docs/format.md has the tokens."""

import numpy as np

from sb3buf._kernels.calls import Decoding
from sb3buf._kernels.jit import Bytes, Table
from sb3buf.codecs.contract import FrameType
from sb3buf.codecs.edges._decoding import BRUSH, decode_steps
from sb3buf.codecs.edges._encoding import encode_jobs
from sb3buf.codecs.edges._format import FINISH, NEW_ABOVE, NEW_EARLIER, NEW_LITERAL, PASS, READING, RUN, SAME, SLOPE
from sb3buf.codecs.kernel_codec import KERNEL_TRAITS, KernelCodec, KernelEncoder

# The GPU's decoder reads the same tokens.
__all__ = ["FINISH", "NEW_ABOVE", "NEW_EARLIER", "NEW_LITERAL", "PASS", "READING", "SAME", "SLOPE", "Edges"]


class _EdgeEncoder(KernelEncoder):
    def run(self, frames: Bytes, jobs: Table) -> tuple[Bytes, int]:
        frame = self.frame
        two_rows = np.empty(2 * RUN * frame.width, np.int32)
        payload = np.empty(len(jobs) * frame.nbytes + 32, np.uint8)  # a record is given up soon after it is too long
        encode_jobs(frames, jobs, frame.height, frame.width, two_rows, payload)
        return payload, len(jobs)


class Edges(KernelCodec):
    """For class masks and other images of flat regions."""

    name = "edges"
    traits = KERNEL_TRAITS
    encoder_class = _EdgeEncoder

    def decoding_time(self, frame: FrameType, size: float) -> float:
        return 0.05 * frame.nbytes + 12 * size

    def decoding(self, frame: FrameType) -> Decoding:
        # Only two rows of runs are needed at a time. With room for more, they are seldom moved.
        most_runs = min(4 * frame.width, frame.nbytes) + 8
        run_bytes = 4 * RUN * most_runs
        settings = np.array([frame.height, frame.width, run_bytes], np.int64)
        return Decoding(decode_steps, settings, run_bytes + frame.nbytes + BRUSH)
