"""The codec for drawn frames: runs of whole pixels are copied from earlier in the frame, or from a dictionary.

The dictionary holds a few whole frames, so no record needs another. docs/format.md has the layout.
"""

import math
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np

from sb3buf.codecs.contract import Batch, Codec, Context, Encoder, FormatError, FrameType
from sb3buf.codecs.kernel_codec import KERNEL_TRAITS, KernelCodec
from sb3buf.codecs.matches._decoding import date_pixels, decode
from sb3buf.codecs.matches._encoding import (
    KEY_PRICE,
    PALETTE,
    SPENT,
    STATE_SIZE,
    USED_BYTES,
    Memory,
    encode_all,
    room,
    scratch_for,
)
from sb3buf.codecs.matches._format import NO_PALETTE, PALETTE_SIZE, REMEMBERED, Geometry

_FEWEST_PIXELS, _MOST_PIXELS = 32, 1 << 19
_PLACES = 1 << 21  # pixels that a token can name, in the frame and the dictionary together
_KEYS = 24  # frames in a full dictionary, besides two for each stream; the hash table has forgotten older ones


@lru_cache(maxsize=16)
def _geometry(frame: FrameType) -> Geometry:
    planes = math.prod(frame.shape[:-2])
    depth = planes if 1 <= planes <= 4 else 1
    return Geometry(depth, frame.width, frame.nbytes // depth)


class Matches(KernelCodec):
    """For sprites, flat colours and scrolling scenes, in which the same pixels come again."""

    name, traits = "matches", KERNEL_TRAITS._replace(learns=True)

    def get_config(self) -> dict[str, Any]:
        return {"id": "sb3buf:matches"}

    def suits(self, frame: FrameType) -> bool:
        return _FEWEST_PIXELS <= _geometry(frame).area <= _MOST_PIXELS

    def decoding_time(self, frame: FrameType, size: float) -> float:
        return 0.03 * frame.nbytes + (4.5 if _geometry(frame).depth == 1 else 2.2) * size  # grey is all tokens

    def start_encoding(self, frame: FrameType, streams: int, claim: Callable[[int], None]) -> Encoder:
        return _MatchEncoder(self, frame, streams, claim)

    def _start_alone(self, frame: FrameType) -> Encoder:
        encoder = _MatchEncoder(self, frame, 1, lambda _: None)
        encoder.memory.state[SPENT] = 0  # no later frame would repay a place in the dictionary
        return encoder

    def decode_batch(self, batch: Batch) -> None:
        if not self.suits(batch.frame):
            raise FormatError(f"damaged matches data: frames of shape {batch.frame.shape} are never stored so")
        if not decode(batch, _geometry(batch.frame)):
            raise FormatError("damaged matches data: a record does not make up a frame")

    def _date_context(
        self, frame: FrameType, data: np.ndarray, records: np.ndarray, context: np.ndarray, dates: np.ndarray
    ) -> None:
        """See ``storage.usage.context_bytes``."""
        depth, _, area = _geometry(frame)
        date_pixels(data, records, dates, depth, area, np.zeros(REMEMBERED, np.int64))


class _MatchEncoder(Encoder):
    context: Context

    def __init__(self, codec: Codec, frame: FrameType, streams: int, claim: Callable[[int], None]) -> None:
        super().__init__(codec, frame)
        self._claim, self._geometry = claim, _geometry(frame)
        depth, _, area = self._geometry
        self._room = room(depth, area)
        # The room ends in the frame that is being encoded, so this counts its places too.
        self._largest = min((_KEYS + 2 * streams) * area + 2 * PALETTE_SIZE, _PLACES) * depth
        places = 1 << min(max((4 * area).bit_length(), 10), 15)
        claim(4 * (places + PALETTE_SIZE + streams) + self._room)
        self.memory = Memory(
            state=np.zeros(STATE_SIZE, np.int64),
            keys=np.empty(streams, np.int32),
            table=np.zeros(4 * places, np.uint8),
            seen=np.zeros(4 * PALETTE_SIZE * (depth > 1), np.uint8),
        )
        self._start_dictionary()

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self.memory)

    def run(self, frames: np.ndarray, jobs: np.ndarray) -> tuple[np.ndarray, int]:
        geometry, memory, scratch = self._geometry, self.memory, scratch_for(self._geometry)
        payload = np.empty(len(jobs) * self.frame.nbytes + 8 * geometry.area + 64, np.uint8)
        while True:
            context = self.context
            last_start = context.data.size - self._room
            done = encode_all(frames, jobs, geometry, context.data, last_start, memory, scratch, payload)
            context.used = int(memory.state[USED_BYTES])
            if done:
                return payload, done
            if context.used + self._room > self._largest:
                self._claim(self._room)
                self._start_dictionary()
            else:
                self._grow()

    def _start_dictionary(self) -> None:
        """Leave a full dictionary to its records; it goes when they do. The next frame opens the new one."""
        self.context = Context(np.zeros(self._room, np.uint8), 0)
        state, keys, table, _ = self.memory
        table[:], keys[:], state[:] = 0, -1, 0
        state[SPENT], state[PALETTE] = KEY_PRICE * self.frame.nbytes, NO_PALETTE

    def _grow(self) -> None:
        context = self.context
        size = min(context.used + context.used // 32 + self._room, self._largest)
        self._claim(size - context.data.size)
        data = np.zeros(size, np.uint8)
        data[: context.used] = context.data[: context.used]
        context.data = data
