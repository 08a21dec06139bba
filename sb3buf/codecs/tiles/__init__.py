"""The codec for video: a frame is a map of 4×4 tiles from a dictionary, and a record lists what changed.

A keyframe and the deltas after it are a single list of tokens, so reaching any frame costs one pass over that
list and one painting. docs/format.md has the layout of the tokens, the dictionary and its backdrops.
"""

from functools import lru_cache

import numpy as np

from sb3buf._kernels.calls import Decoding
from sb3buf._kernels.jit import Bytes, Table
from sb3buf.codecs.contract import Context, FrameType
from sb3buf.codecs.kernel_codec import KERNEL_TRAITS, KernelCodec, LearningEncoder
from sb3buf.codecs.tiles._decoding import decode_long_tokens, decode_short_tokens
from sb3buf.codecs.tiles._encoding import AGE, STREAM_COLUMNS, encode_jobs, rehash
from sb3buf.codecs.tiles._format import SHORT_TOKENS, TILE, Corners, token_format

_LARGEST_DICTIONARY = TILE << 16
_KEYFRAME_INTERVAL = 32
_MOST_POSITIONS = 1 << 15


@lru_cache(maxsize=16)
def _corners(height: int, width: int) -> Corners:
    """Where each position's tile starts in the frame. The last of a row or column moves back to end with the frame."""
    rows = np.minimum(np.arange(0, height, 4), height - 4)
    columns = np.minimum(np.arange(0, width, 4), width - 4)
    return np.add.outer(rows * width, columns).ravel().astype(np.int32)


class _TileEncoder(LearningEncoder):
    """Keeps the dictionary, a hash table of its tiles' ids, and each stream's latest map."""

    def __post_init__(self) -> None:
        self._corners = _corners(self.frame.height, self.frame.width)
        self.claim(self.streams * (2 * len(self._corners) + 8 * STREAM_COLUMNS))
        self._start_dictionary()

    @property
    def nbytes(self) -> int:
        return self._maps.nbytes + self._streams.nbytes + self._lookup.nbytes

    def forget(self) -> None:
        self._streams[:, AGE] = _KEYFRAME_INTERVAL

    def run(self, frames: Bytes, jobs: Table) -> tuple[Bytes, int]:
        # A record has at most a token for each position, one for its backdrop and one that turns the page.
        positions = len(self._corners)
        payload = np.empty(4 * len(jobs) * (positions + 2) + 4, np.uint8)
        scratch = np.empty((TILE + 4) * positions, np.uint8)
        geometry = (self.frame.nbytes, self.frame.width, self._corners)
        while True:
            context = self.context
            memory = (context.data, context.used, self._lookup, self._maps, self._streams)
            done, context.used, needed = encode_jobs(
                frames, jobs, geometry, memory, _KEYFRAME_INTERVAL, scratch, payload
            )
            if done:
                return payload, done
            if needed > _LARGEST_DICTIONARY:
                self._start_dictionary()
            else:
                self._grow_dictionary(needed)

    def _start_dictionary(self) -> None:
        """Leave a full dictionary to its records; it goes when they do. A new one has only the blank tile."""
        self.context = Context(np.zeros(TILE, np.uint8), TILE)
        self._lookup = np.zeros(0, np.uint16)
        self._maps = np.zeros((self.streams, len(self._corners)), np.uint16)
        self._streams = np.zeros((self.streams, STREAM_COLUMNS), np.int64)
        self.forget()

    def _grow_dictionary(self, needed: int) -> None:
        spare = max(needed // 64, 4096) // TILE * TILE
        size = min(needed + spare, _LARGEST_DICTIONARY)
        # The hash table grows first, so that it is never more than four fifths full.
        slots = 1 << (size // TILE * 5 // 4).bit_length()
        if slots > self._lookup.size:
            self.claim(2 * (slots - self._lookup.size))
            lookup = np.zeros(slots, np.uint16)
            rehash(self.context.data, self._lookup, lookup)
            self._lookup = lookup
        self._grow_context(size)


class Tiles(KernelCodec):
    """For Atari and other games in which little moves, and what moves has been seen before."""

    name = "tiles"
    traits = KERNEL_TRAITS._replace(learns=True)
    encoder_class = _TileEncoder

    def suits(self, frame: FrameType) -> bool:
        positions = ((frame.height + 3) // 4) * ((frame.width + 3) // 4)
        return frame.height >= 4 and frame.width >= 4 and positions <= _MOST_POSITIONS

    def decoding_time(self, frame: FrameType, size: float) -> float:
        return 0.05 * frame.nbytes + 3 * size  # the frames of an item share one replay of the deltas

    def decoding(self, frame: FrameType) -> Decoding:
        corners = _corners(frame.height, frame.width)
        tokens = token_format(len(corners))
        decode = decode_short_tokens if tokens is SHORT_TOKENS else decode_long_tokens
        map_bytes = 2 << tokens.position_bits  # room for any position that a token can name
        return Decoding(decode, np.concatenate([[frame.nbytes, frame.width], corners], dtype=np.int64), map_bytes)
