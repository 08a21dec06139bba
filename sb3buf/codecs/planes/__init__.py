"""The codec for shaded frames. Each 8 pixels are predicted from the row above or from a *key*, an earlier frame.

Pixels that the prediction gets right take no room, and the errors of the others only as many bit planes as they need.
Keys lie uncompressed in the context, so every record decodes alone. docs/format.md has the layout.
"""

import math

import numpy as np

from sb3buf._kernels.calls import Decoding
from sb3buf._kernels.jit import Bytes, Table
from sb3buf._kernels.tables import STEP_BLOCK, STEP_START
from sb3buf.codecs.contract import Batch, Context, FrameType
from sb3buf.codecs.kernel_codec import KERNEL_TRAITS, KernelCodec, LearningEncoder
from sb3buf.codecs.planes._decoding import decode_steps
from sb3buf.codecs.planes._encoding import KEY, SEARCHED_KEYS, SHIFT, STREAM_COLUMNS, encode_jobs
from sb3buf.codecs.planes._geometry import KEY_FIELD, Geometry, Workspace, workspace_sizes
from sb3buf.codecs.planes._lanes import LANES

_NARROWEST = 8
_MOST_PLANES = 16
_OVERRUN = 64 * LANES  # beyond twice its frame, the most that a record of a tiny one can take
_LARGEST_FRAME = 64 << 20
_LARGEST_CONTEXT = 16 << 20  # growing it means copying it, which must not stall a step


def _geometry(frame: FrameType) -> Geometry:
    itemsize = frame.dtype.itemsize
    area = frame.area
    width = frame.width // itemsize
    planes = frame.planes * itemsize
    is_colour = itemsize == 1 and planes in (3, 4)
    chunks = math.ceil(area / LANES)
    lead = math.ceil(width / LANES) * LANES
    return Geometry(planes, area, width, itemsize, is_colour, chunks, lead, stride=lead + chunks * LANES)


class _PlaneEncoder(LearningEncoder):
    """Keeps the keys, with a ``margin`` of zeros around each. With a margin of 0, it makes none."""

    def __post_init__(self) -> None:
        self._margin = 0
        if not self.is_alone:  # a key can be shifted as far as the margins around it reach
            self._margin = (2 + self.frame.nbytes // 2048) * LANES
        self._geometry = _geometry(self.frame)
        self._workspace = Workspace(*map(_aligned, workspace_sizes(self._geometry)))
        self.claim(self.streams * 8 * STREAM_COLUMNS)
        self._streams = np.zeros((self.streams, STREAM_COLUMNS), np.int64)
        self.forget()

    @property
    def nbytes(self) -> int:
        return self._streams.nbytes + sum(workspace_sizes(self._geometry))

    def forget(self) -> None:
        """Leave the keys to their records; they go when those do."""
        self.context = Context(np.zeros(self._margin, np.uint8), self._margin)
        self._streams[:, [KEY, SHIFT]] = 0

    def run(self, frames: Bytes, jobs: Table) -> tuple[Bytes, int]:
        # The last record may outgrow its frame before it is given up.
        payload = np.empty((len(jobs) + 1) * self.frame.nbytes + _OVERRUN, np.uint8)
        while True:
            context = self.context
            keys = context.data, context.used, self._margin
            done, context.used = encode_jobs(
                frames, jobs, self._geometry, self._workspace, keys, self._streams, payload
            )
            if done:
                return payload, done
            self._make_room()

    def _make_room(self) -> None:
        """Let the context take another key, or start a new one."""
        key_bytes = self.frame.nbytes + self._margin
        count = self.context.used // key_bytes
        wanted = max(SEARCHED_KEYS, 4 * self.streams)
        allowed = max(_LARGEST_CONTEXT // key_bytes, 2)
        if count >= min(wanted, allowed):
            self.forget()
        else:
            more = (1 + count // 16) * key_bytes
            self._grow_context(self.context.data.size + more)


class Planes(KernelCodec):
    """For rendered scenes, photographs and depth."""

    name = "planes"
    traits = KERNEL_TRAITS._replace(any_values=False, learns=True)
    encoder_class = _PlaneEncoder

    def get_config(self) -> dict[str, str]:
        return {"id": "sb3buf:planes"}

    def suits(self, frame: FrameType) -> bool:
        itemsize = frame.dtype.itemsize
        if itemsize not in (1, 2, 4) or frame.width < _NARROWEST * itemsize:
            return False
        return LANES <= frame.area <= frame.nbytes <= min(_MOST_PLANES * frame.area, _LARGEST_FRAME)

    def decoding_time(self, frame: FrameType, size: float) -> float:
        return 300 + 0.08 * frame.nbytes + 0.25 * size

    def decoding(self, frame: FrameType) -> Decoding:
        geometry = _geometry(frame)
        return Decoding(decode_steps, np.array(geometry, np.int64), sum(workspace_sizes(geometry)))

    def context_ranges(self, batch: Batch) -> tuple[Table, Table]:
        """A record reads only its key, and begins by saying where that lies."""
        records = batch.plan[:, [STEP_BLOCK, STEP_START]].tolist()
        fields = b"".join(batch.arrays[segment].data[start : start + KEY_FIELD] for segment, start in records)
        keys = np.frombuffer(fields, "<u4").astype(np.int64)
        return keys, keys + np.where(keys, batch.frame.nbytes, 0)


def _aligned(size: int) -> Bytes:
    """Zeros that start on a cache line."""
    memory = np.zeros(size + LANES, np.uint8)
    start = -memory.ctypes.data % LANES
    return memory[start : start + size]
