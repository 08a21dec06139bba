"""The video codec: a frame is a map of 4×4 tiles from a dictionary, and a record lists what changed.

A keyframe and the deltas after it are a single list of tokens, so reaching any frame costs one pass over that
list and one painting. docs/format.md has the layout of the tokens, the dictionary and its backdrops.
"""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np

from sb3buf._kernels.jit import helper, kernel
from sb3buf._kernels.tables import (
    BLANK,
    DECODE,
    DELTA,
    JOB_END,
    JOB_FRAME,
    JOB_KIND,
    JOB_STREAM,
    KEYFRAME,
    STEP_CONTEXT,
    STEP_OPERATION,
    STEP_TARGET,
    USED,
    block,
    carry_out_plain,
    step_bytes,
)
from sb3buf._kernels.team import share
from sb3buf._kernels.words import (
    copy,
    load16,
    load32,
    load64,
    prefetch,
    store16,
    store32,
    store64,
    transpose_words,
    view,
)
from sb3buf.codecs.contract import Batch, Codec, Context, Encoder, FormatError, FrameType
from sb3buf.codecs.kernel_codec import KERNEL_TRAITS, KernelCodec

_ENTRY = 16
_LARGEST_DICTIONARY = _ENTRY << 16
_KEYFRAME_INTERVAL = 32
_MOST_TILES = 1 << 15

# What the encoder remembers of each stream. A backdrop is replaced once keyframes have spent several
# times its size on differing from it.
_AGE, _BACKDROP, _SPENT, _PAGE, _STREAM_COLUMNS = range(5)
_SPENDING_LIMIT = 4


def _fits(height: int, width: int) -> bool:
    return min(height, width) >= 4 and -(-height // 4) * -(-width // 4) <= _MOST_TILES


@lru_cache(maxsize=16)
def _geometry(height: int, width: int) -> tuple[np.ndarray, int, int]:
    """Where each tile starts in the frame, a token's size in bytes, and how many of its bits are the position."""
    if not _fits(height, width):
        raise FormatError(f"damaged tiles data: frames of {height} × {width} bytes are never stored as tiles")
    rows, columns = (np.minimum(np.arange(0, side, 4), side - 4) for side in (height, width))
    corners = (rows[:, None] * width + columns).reshape(-1).astype(np.uint32)
    return (corners, 3, 9) if len(corners) < 512 else (corners, 4, 16)


class Tiles(KernelCodec):
    """For Atari and other games in which little moves, and what moves has been seen before."""

    name, traits = "tiles", KERNEL_TRAITS._replace(learns=True)

    def suits(self, frame: FrameType) -> bool:
        return _fits(frame.height, frame.width)

    def decoding_time(self, frame: FrameType, size: float) -> float:
        return 0.05 * frame.nbytes + 3 * size  # the frames of an item share one replay of the deltas

    def start_encoding(self, frame: FrameType, streams: int, claim: Callable[[int], None]) -> Encoder:
        return _TileEncoder(self, frame, streams, claim)

    def decode_batch(self, batch: Batch) -> None:
        frame = batch.frame
        corners, token, position_bits = _geometry(frame.height, frame.width)
        id_bytes = 2 << position_bits  # room for any position that a token can name
        decode = _decode_short_tokens if token == 3 else _decode_all
        if not batch._share(decode, id_bytes, (frame.height, frame.width, corners, token, position_bits)):
            raise FormatError("damaged tiles data: a record names a tile that does not exist")

    def _date_context(
        self, frame: FrameType, data: np.ndarray, records: np.ndarray, context: np.ndarray, dates: np.ndarray
    ) -> None:
        """See ``storage.usage.context_bytes``."""
        corners, token, position_bits = _geometry(frame.height, frame.width)
        _date_entries(data, records, context, dates, len(corners), token, position_bits)


class _TileEncoder(Encoder):
    context: Context

    def __init__(self, codec: Codec, frame: FrameType, streams: int, claim: Callable[[int], None]) -> None:
        super().__init__(codec, frame)
        self._claim = claim
        self._corners, self._token, self._position_bits = _geometry(frame.height, frame.width)
        tiles = len(self._corners)
        claim(streams * (2 * tiles + 8 * _STREAM_COLUMNS))
        self._maps = np.zeros(streams * 2 * tiles, np.uint8)
        self._streams = np.zeros((streams, _STREAM_COLUMNS), np.int64)
        self._start_dictionary()

    @property
    def nbytes(self) -> int:
        return self._maps.nbytes + self._streams.nbytes + self._lookup.nbytes

    def forget(self) -> None:
        self._streams[:, _AGE] = _KEYFRAME_INTERVAL

    def run(self, frames: np.ndarray, jobs: np.ndarray) -> tuple[np.ndarray, int]:
        tiles = len(self._corners)
        payload = np.empty(len(jobs) * (tiles + 2) * 4 + 4, np.uint8)
        while True:
            context = self.context
            done, context.used, needed = _encode_all(
                frames, jobs, self.frame.height, self.frame.width, self._corners, self._token, self._position_bits,
                context.data, context.used, self._lookup, self._maps, self._streams, _KEYFRAME_INTERVAL,
                np.empty(tiles * (_ENTRY + 4) + 4, np.uint8), payload,
            )  # fmt: skip
            if done:
                return payload, done
            if needed > _LARGEST_DICTIONARY:
                self._start_dictionary()
            else:
                self._grow(needed)

    def _start_dictionary(self) -> None:
        """Leave a full dictionary to its records; it goes when they do."""
        self.context = Context(np.zeros(_ENTRY, np.uint8), _ENTRY)
        self._lookup = np.zeros(0, np.uint16)
        self._maps[:] = 0
        self._streams[:] = _KEYFRAME_INTERVAL, 0, 0, 0

    def _grow(self, needed: int) -> None:
        context = self.context
        size = min(needed + max(needed // 64, 4096) // _ENTRY * _ENTRY, _LARGEST_DICTIONARY)
        slots = 1 << (size // _ENTRY * 5 // 4).bit_length()
        self._claim(size - context.data.size + 2 * (slots - self._lookup.size))
        data = np.zeros(size, np.uint8)
        data[: context.used] = context.data[: context.used]
        if slots > self._lookup.size:
            lookup = np.zeros(slots, np.uint16)
            _rehash(data, self._lookup, lookup)
            self._lookup = lookup
        context.data = data


@helper
def _find_slot(dictionary: np.ndarray, lookup: np.ndarray, low: int, high: int) -> int:
    """The slot of the hash table that holds this tile's id, or the empty one where it belongs."""
    mixed = low * 0x2545F4914F6CDD1D
    slot = ((mixed ^ mixed >> 29) + high) * 0x5851F42D4C957F2D >> 40 & (len(lookup) - 1)
    while lookup[slot]:
        entry = lookup[slot] * _ENTRY
        if load64(dictionary, entry) == low and load64(dictionary, entry + 8) == high:
            break
        slot = (slot + 1) & (len(lookup) - 1)
    return slot


@kernel
def _rehash(dictionary: np.ndarray, old: np.ndarray, new: np.ndarray) -> None:
    for tile in old:
        if tile:
            low, high = load64(dictionary, tile * _ENTRY), load64(dictionary, tile * _ENTRY + 8)
            new[_find_slot(dictionary, new, low, high)] = tile


@helper
def _cut(frames: np.ndarray, start: int, width: int, corners: np.ndarray, tiles: np.ndarray) -> None:
    """Lay a frame's tiles out one after another."""
    across = (width + 3) // 4
    for first in range(0, len(corners), across):
        for tile in range(first, first + width // 16 * 4, 4):
            at = start + corners[tile]
            transpose_words(tiles, tile * _ENTRY, _ENTRY, frames, at, at + width, at + 2 * width, at + 3 * width)
        for tile in range(first + width // 16 * 4, first + across):
            for y in range(4):
                store32(tiles, tile * _ENTRY + 4 * y, load32(frames, start + corners[tile] + y * width))


@kernel
def _encode_all(
    frames: np.ndarray, jobs: np.ndarray, height: int, width: int, corners: np.ndarray, token: int,
    position_bits: int, dictionary: np.ndarray, used: int, lookup: np.ndarray, maps: np.ndarray,
    streams: np.ndarray, keyframe_interval: int, tiles: np.ndarray, payload: np.ndarray,
) -> tuple[int, int, int]:  # fmt: skip
    """Encode jobs while the dictionary has room. Returns how many, its new size, and the size the next needs."""
    count, size, id_bits = len(corners), 0, 8 * token - position_bits
    backdrop_size = (2 * count + _ENTRY - 1) // _ENTRY * _ENTRY
    changes = count * _ENTRY  # the list of changed positions follows the tiles in the scratch array
    for job in range(len(jobs)):
        stream = jobs[job, JOB_STREAM]
        ids = stream * 2 * count
        if jobs[job, JOB_KIND] == BLANK:
            streams[stream, _AGE] += 1
            jobs[job, JOB_END] = size
            continue

        _cut(frames, jobs[job, JOB_FRAME] * height * width, width, corners, tiles)
        changed = changes
        for position in range(count):
            entry, at = load16(maps, ids + 2 * position) * _ENTRY, position * _ENTRY
            low, high = load64(tiles, at), load64(tiles, at + 8)
            store32(tiles, changed, position)
            changed += 4 * (((low ^ load64(dictionary, entry)) | (high ^ load64(dictionary, entry + 8))) != 0)

        needed = used + (changed - changes) // 4 * _ENTRY + backdrop_size
        if needed > len(dictionary):
            return job, used, needed

        for change in range(changes, changed, 4):
            position, tile = load32(tiles, change), 0
            low, high = load64(tiles, position * _ENTRY), load64(tiles, position * _ENTRY + 8)
            if low | high:
                slot = _find_slot(dictionary, lookup, low, high)
                if not lookup[slot]:
                    lookup[slot] = used // _ENTRY
                    store64(dictionary, used, low)
                    store64(dictionary, used + 8, high)
                    used += _ENTRY
                tile = lookup[slot]
            store16(maps, ids + 2 * position, tile)

        streams[stream, _AGE] += 1
        keyframe = streams[stream, _AGE] >= keyframe_interval
        if keyframe:
            if not streams[stream, _BACKDROP] or streams[stream, _SPENT] > _SPENDING_LIMIT * count:
                if not streams[stream, _BACKDROP]:  # all streams start from one, or many would fill the dictionary
                    for other in range(len(streams)):
                        streams[other, _BACKDROP] = used
                streams[stream, _BACKDROP], streams[stream, _SPENT] = used, 0
                copy(dictionary, used, maps, ids, 2 * count)
                used += backdrop_size
            backdrop, changed = streams[stream, _BACKDROP], changes
            for position in range(count):
                store32(tiles, changed, position)
                changed += 4 * (load16(maps, ids + 2 * position) != load16(dictionary, backdrop + 2 * position))
            store32(payload, size, backdrop // _ENTRY)
            size += token
            streams[stream, _SPENT] += (changed - changes) // 4
            streams[stream, _AGE], streams[stream, _PAGE] = 0, 0

        waiting = (changed - changes) // 4
        while True:  # the tiles of the current page, then those of the other
            for change in range(changes, changed, 4):
                position = load32(tiles, change)
                tile = load16(maps, ids + 2 * position)
                store32(payload, size, position | tile << position_bits)
                on_page = tile >> id_bits == streams[stream, _PAGE]
                size, waiting = size + token * on_page, waiting - on_page
            if not waiting:
                break
            streams[stream, _PAGE] ^= 1
            store32(payload, size, (1 << position_bits) - 1 | streams[stream, _PAGE] << position_bits)
            size += token
        jobs[job, JOB_KIND], jobs[job, JOB_END] = KEYFRAME if keyframe else DELTA, size
    return len(jobs), used, used


@helper
def _paint_tile(dictionary: np.ndarray, tile: int, out: np.ndarray, at: int, width: int) -> None:
    low, high = load64(dictionary, tile * _ENTRY), load64(dictionary, tile * _ENTRY + 8)
    store32(out, at, low)
    store32(out, at + width, low >> 32)
    store32(out, at + 2 * width, high)
    store32(out, at + 3 * width, high >> 32)


@helper
def _paint_frame(
    dictionary: np.ndarray, ids: np.ndarray, corners: np.ndarray, out: np.ndarray, start: int, width: int
) -> None:
    across, grouped = (width + 3) // 4, width // 16 * 4
    for first in range(0, len(corners), across):
        row = start + corners[first]
        for x in range(0, grouped, 4):
            at = 2 * (first + x)
            a, b, c, d = load16(ids, at), load16(ids, at + 2), load16(ids, at + 4), load16(ids, at + 6)
            transpose_words(out, row + 4 * x, width, dictionary, a * _ENTRY, b * _ENTRY, c * _ENTRY, d * _ENTRY)
        for x in range(grouped, across):
            _paint_tile(dictionary, load16(ids, 2 * (first + x)), out, row + min(4 * x, width - 4), width)


@helper
def _replay(data: np.ndarray, size: int, token: int, position_bits: int, ids: np.ndarray, entries: int) -> int:
    """Apply the tokens after a keyframe's first to the map, and return the page they end on."""
    page, mask = 0, (1 << position_bits) - 1
    if token == 3 and entries <= 1 << 15:  # half the work, unless a token turns the page after all
        store16(ids, 2 * mask, 1 << 15)
        for number in range(1, size // token):
            store16(ids, 2 * (load16(data, 3 * number) & mask), load16(data, 3 * number + 1) >> 1)
        if load16(ids, 2 * mask) == 1 << 15:
            return page
    for number in range(1, size // token):
        word = load32(data, number * token) & (1 << 8 * token) - 1
        position, tile = word & mask, word >> position_bits
        page = tile << 15 if position == mask else page
        store16(ids, 2 * position, tile | page)
    return page & 1 << 15


@helper
def _fetch_ahead(plan: np.ndarray, step: int, blocks: np.ndarray, token: int, position_bits: int, page: int) -> None:
    """Have the tiles of the following deltas, and the next keyframe's tokens, arrive while this frame is painted."""
    source, size = step_bytes(plan, step, blocks)
    reach = size
    for ahead in range(step + 1, min(step + 10, len(plan))):
        if plan[ahead, STEP_OPERATION] == DECODE:
            following, length = step_bytes(plan, ahead, blocks)
            if following != source:
                for line in range(0, length + 512, 64):
                    prefetch(following + line)
                break
            reach = max(reach, length)
    data, mask = view(source, reach + 4), (1 << position_bits) - 1
    dictionary = block(blocks, plan[step, STEP_CONTEXT], USED).ctypes.data
    for number in range(size // token, reach // token):
        word = load32(data, number * token) & (1 << 8 * token) - 1
        page = (word >> position_bits & 1) << 15 if word & mask == mask else page
        prefetch(np.int64(dictionary) + (word >> position_bits | page) * _ENTRY)


@helper
def _decode(plan: np.ndarray, blocks: np.ndarray, out: np.ndarray, ids: np.ndarray, settings: Any) -> bool:
    height, width, corners, token, position_bits = settings
    count, token_mask, position_mask = len(corners), (1 << 8 * token) - 1, (1 << position_bits) - 1
    last_source, last_size, last_target, page = 0, 0, 0, 0
    for step in range(len(plan)):
        if carry_out_plain(plan, step, blocks, out):
            continue
        (source, size), target = step_bytes(plan, step, blocks), plan[step, STEP_TARGET]
        data, dictionary = view(source, size + 4), block(blocks, plan[step, STEP_CONTEXT], USED)
        entries = len(dictionary) // _ENTRY
        if source == last_source and 0 <= size - last_size < count * token // 2:
            copy(out, target, out, last_target, height * width)
            for number in range(last_size // token, size // token):
                word = load32(data, number * token) & token_mask
                position, tile = word & position_mask, word >> position_bits
                if position == position_mask:
                    page = (tile & 1) << 15
                elif position < count and tile | page < entries:
                    _paint_tile(dictionary, tile | page, out, target + corners[np.uint64(position)], width)
                else:
                    return False
        else:
            backdrop = (load32(data, 0) & token_mask) * _ENTRY
            if size < token or backdrop + 2 * count > len(dictionary):
                return False
            copy(ids, 0, dictionary, backdrop, 2 * count)
            page = _replay(data, size, token, position_bits, ids, entries)
            _fetch_ahead(plan, step, blocks, token, position_bits, page)
            highest = np.uint16(0)
            for position in range(count):
                highest = max(highest, np.uint16(load16(ids, 2 * position)))
            if highest >= entries:
                return False
            _paint_frame(dictionary, ids, corners, out, target, width)
        last_source, last_size, last_target = source, size, target
    return True


@helper
def _decode_short(plan: np.ndarray, blocks: np.ndarray, out: np.ndarray, ids: np.ndarray, settings: Any) -> bool:
    """As constants, the sizes make the token loops faster."""
    height, width, corners, _, _ = settings
    return _decode(plan, blocks, out, ids, (height, width, corners, np.int64(3), np.int64(9)))


@kernel
def _decode_all(
    plan: np.ndarray, blocks: np.ndarray, out: np.ndarray, team: np.ndarray, scratch: np.ndarray, settings: Any
) -> bool:
    return share(_decode, plan, blocks, out, team, scratch, settings)


@kernel
def _decode_short_tokens(
    plan: np.ndarray, blocks: np.ndarray, out: np.ndarray, team: np.ndarray, scratch: np.ndarray, settings: Any
) -> bool:
    """It is apart so that a game compiles only one of the two."""
    return share(_decode_short, plan, blocks, out, team, scratch, settings)


@helper
def _date_entry(dates: np.ndarray, entry: int, date: int) -> None:
    for at in range(entry * _ENTRY, min((entry + 1) * _ENTRY, len(dates))):
        dates[at] = min(dates[at], date)


@kernel
def _date_entries(
    data: np.ndarray, records: np.ndarray, dictionary: np.ndarray, dates: np.ndarray, count: int, token: int,
    position_bits: int,
) -> None:  # fmt: skip
    page, token_mask, position_mask = 0, (1 << 8 * token) - 1, (1 << position_bits) - 1
    for record in range(len(records)):
        start, stop, kind, date = records[record, 0], records[record, 1], records[record, 2], records[record, 3]
        for at in range(start, stop - token + 1, token):
            word = load32(data, at) & token_mask
            if kind == KEYFRAME and at == start:
                page, backdrop = 0, word * _ENTRY
                if backdrop + 2 * count <= len(dictionary) and date < dates[backdrop]:
                    for position in range(count):  # a new tile may be named by its backdrop alone
                        _date_entry(dates, load16(dictionary, backdrop + 2 * position), date)
                        _date_entry(dates, word + 2 * position // _ENTRY, date)
            elif word & position_mask == position_mask:
                page = (word >> position_bits & 1) << 15
            else:
                _date_entry(dates, word >> position_bits | page, date)
