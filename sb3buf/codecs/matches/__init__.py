"""The codec for drawn frames: runs of whole pixels are copied from earlier in the frame, or from a dictionary.

The dictionary holds a few whole frames, its *keys*, so no record needs another. docs/format.md has the layout.
"""

import numpy as np

from sb3buf._kernels.calls import Decoding
from sb3buf._kernels.jit import Bytes, Table
from sb3buf.codecs.contract import Context, FrameType
from sb3buf.codecs.kernel_codec import KERNEL_TRAITS, KernelCodec, LearningEncoder
from sb3buf.codecs.matches._decoding import RGB, decode_rgb_steps, decode_steps, scratch_size
from sb3buf.codecs.matches._encoding import KEY_PRICE, PALETTE, SPENT, STATE_SIZE, USED_BYTES, Memory, encode_jobs
from sb3buf.codecs.matches._format import MARGIN, NO_PALETTE, PALETTE_SIZE, Geometry
from sb3buf.codecs.matches._search import scratch_for

_FEWEST_PIXELS = 32
_MOST_PIXELS = 1 << 19
_PLACES = 1 << 21  # pixels that a token can name, in the frame and the dictionary together
_KEYS = 24  # frames in a full dictionary, besides two for each stream; the hash table has forgotten older ones


def _geometry(frame: FrameType) -> Geometry:
    depth = frame.planes if 1 <= frame.planes <= 4 else 1
    return Geometry(depth, frame.width, frame.nbytes // depth)


class _MatchEncoder(LearningEncoder):
    """Keeps the dictionary, with room behind it for the frame that is being encoded."""

    def __post_init__(self) -> None:
        self._geometry = _geometry(self.frame)
        depth, _, area = self._geometry
        colours = PALETTE_SIZE if depth > 1 else 0
        # One job may add a palette and a key to the dictionary, and then lays its frame out again.
        self._room = (colours + 2 * area + 3 * MARGIN) * depth
        # The room ends in the frame that is being encoded, so this counts its places too.
        self._largest = min((_KEYS + 2 * self.streams) * area + 2 * PALETTE_SIZE, _PLACES) * depth
        slots = 1 << min(max((4 * area).bit_length(), 10), 15)
        self.claim(4 * (slots + PALETTE_SIZE + self.streams) + self._room)
        self._memory = Memory(
            state=np.zeros(STATE_SIZE, np.int64),
            keys=np.empty(self.streams, np.int32),
            table=np.zeros(slots, np.uint32),
            seen=np.zeros(colours, np.uint32),
        )
        self._start_dictionary()

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self._memory)

    def run(self, frames: Bytes, jobs: Table) -> tuple[Bytes, int]:
        geometry = self._geometry
        scratch = scratch_for(geometry)
        # The last record may outgrow its frame before it is given up.
        payload = np.empty(len(jobs) * self.frame.nbytes + 8 * geometry.area + 64, np.uint8)
        while True:
            context = self.context
            done = encode_jobs(frames, jobs, geometry, context.data, self._room, self._memory, scratch, payload)
            context.used = int(self._memory.state[USED_BYTES])
            if done:
                return payload, done
            needed = context.used + self._room
            if needed > self._largest:
                self.claim(self._room)
                self._start_dictionary()
            else:
                self._grow_context(min(needed + context.used // 32, self._largest))

    def _start_dictionary(self) -> None:
        """Leave a full dictionary to its records; it goes when they do."""
        self.context = Context(np.zeros(self._room, np.uint8), 0)
        state, keys, table, _ = self._memory
        table[:] = 0
        keys[:] = -1
        state[:] = 0
        state[PALETTE] = NO_PALETTE
        if not self.is_alone:  # the next frame becomes a key at once
            state[SPENT] = KEY_PRICE * self.frame.nbytes


class Matches(KernelCodec):
    """For sprites, flat colours and scrolling scenes, in which the same pixels come again."""

    name = "matches"
    traits = KERNEL_TRAITS._replace(learns=True)
    encoder_class = _MatchEncoder

    def get_config(self) -> dict[str, str]:
        return {"id": "sb3buf:matches"}

    def suits(self, frame: FrameType) -> bool:
        return _FEWEST_PIXELS <= _geometry(frame).area <= _MOST_PIXELS

    def decoding_time(self, frame: FrameType, size: float) -> float:
        is_grey = _geometry(frame).depth == 1  # and so the record is all tokens
        per_byte = 4.5 if is_grey else 2.2
        return 0.03 * frame.nbytes + per_byte * size

    def decoding(self, frame: FrameType) -> Decoding:
        geometry = _geometry(frame)
        as_planes, as_pixels = np.array([(*geometry, False), (*geometry, True)], np.int64)
        if geometry.depth == RGB:
            return Decoding(decode_rgb_steps, as_planes, scratch_size(geometry), as_pixels)
        return Decoding(decode_steps, as_planes, scratch_size(geometry))
