"""How ``tiles`` fills its dictionary and writes records."""

from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from sb3buf._kernels.jit import Bytes, Table, helper, kernel
from sb3buf._kernels.tables import BLANK, DELTA, JOB_END, JOB_FRAME, JOB_KIND, JOB_STREAM, KEYFRAME
from sb3buf._kernels.words import (
    get,
    load16,
    load64,
    move,
    store32,
    transpose_words,
    wrapping_multiply,
)
from sb3buf.codecs.tiles._format import TILE, Corners, Geometry, TokenFormat, token_format

# What is remembered of each stream: the frames since its keyframe, where its backdrop starts, the tokens that keyframes
# have spent on differing from that, and its page. A backdrop is replaced once that is several for each position.
AGE, _BACKDROP, _SPENT, _PAGE, STREAM_COLUMNS = range(5)
_SPENDING_LIMIT = 4

Ids: TypeAlias = NDArray[np.uint16]  # of tiles: a map, or a hash table in which 0 is an empty slot
Positions: TypeAlias = NDArray[np.uint32]

# The dictionary and its used bytes, its hash table, and for each stream a map and the columns above.
# This is a plain tuple since numba takes longer to recognise a named one, and an add makes one call.
Memory: TypeAlias = tuple[Bytes, int, Ids, Ids, Table]


@kernel
def encode_jobs(
    frames: Bytes, jobs: Table, geometry: Geometry, memory: Memory, interval: int, tiles: Bytes, payload: Bytes
) -> tuple[int, int, int]:
    """Encode jobs while the dictionary has room. Return how many, its used bytes, and the size that the next needs.

    Every ``interval`` frames have a keyframe. ``tiles`` is scratch memory for a frame's tiles and a list of positions.
    """
    frame_size, width, corners = geometry
    dictionary, used, lookup, maps, streams = memory
    positions = len(corners)
    tokens = token_format(positions)
    backdrop_size = (2 * positions + TILE - 1) // TILE * TILE
    changed = tiles[positions * TILE :].view(np.uint32)
    end = 0
    for number, job in enumerate(jobs):
        stream = streams[job[JOB_STREAM]]
        ids = maps[job[JOB_STREAM]]
        if job[JOB_KIND] == BLANK:
            stream[AGE] += 1
            job[JOB_END] = end
            continue

        _cut_tiles(frames, job[JOB_FRAME] * frame_size, width, corners, tiles)
        count = _list_changed_tiles(tiles, ids, dictionary, changed)
        needed = used + count * TILE + backdrop_size
        if needed > len(dictionary):
            return number, used, needed
        used = _update_map(ids, changed[:count], tiles, dictionary, used, lookup)

        stream[AGE] += 1
        job[JOB_KIND] = DELTA
        if stream[AGE] >= interval:
            if not stream[_BACKDROP] or stream[_SPENT] > _SPENDING_LIMIT * positions:
                _add_backdrop(streams, stream, ids, dictionary, used)
                used += backdrop_size
            # A keyframe names its backdrop, and lists what differs from that.
            job[JOB_KIND] = KEYFRAME
            store32(payload, end, stream[_BACKDROP] // TILE)
            end += tokens.size
            count = _list_changed_ids(ids, dictionary, stream[_BACKDROP], changed)
            stream[_SPENT] += count
            stream[AGE] = stream[_PAGE] = 0
        end = _write_tokens(ids, changed[:count], tokens, stream, payload, end)
        job[JOB_END] = end
    return len(jobs), used, used


@helper
def _cut_tiles(frames: Bytes, start: int, width: int, corners: Corners, tiles: Bytes) -> None:
    """Lay a frame's tiles out one after another: four at a time, and then the rest of each row."""
    across = (width + 3) // 4
    in_fours = width // 16 * 4
    for first in range(0, len(corners), across):
        for position in range(first, first + in_fours, 4):
            at = start + get(corners, position)
            transpose_words(tiles, position * TILE, TILE, frames, at, at + width, at + 2 * width, at + 3 * width)
        for position in range(first + in_fours, first + across):
            at = start + get(corners, position)
            for y in range(4):
                move(tiles, position * TILE + 4 * y, frames, at + y * width, 4)


@helper
def _list_changed_tiles(tiles: Bytes, ids: Ids, dictionary: Bytes, changed: Positions) -> int:
    """List the positions whose tile is not the one in the map, and return their number."""
    count = 0
    for position in range(len(ids)):
        entry = ids[position] * TILE
        low = load64(tiles, position * TILE) ^ load64(dictionary, entry)
        high = load64(tiles, position * TILE + 8) ^ load64(dictionary, entry + 8)
        changed[count] = position  # it is always written, and kept by counting it, which takes no branch
        if low | high:
            count += 1
    return count


@helper
def _list_changed_ids(ids: Ids, dictionary: Bytes, backdrop: int, changed: Positions) -> int:
    """List the positions at which a map differs from a backdrop, and return their number."""
    count = 0
    for position in range(len(ids)):
        changed[count] = position
        if ids[position] != load16(dictionary, backdrop + 2 * position):
            count += 1
    return count


@helper
def _update_map(ids: Ids, changed: Positions, tiles: Bytes, dictionary: Bytes, used: int, lookup: Ids) -> int:
    """Put the changed tiles' ids in the map, and the new tiles in the dictionary. Return its used bytes."""
    for number in range(len(changed)):
        position = changed[number]
        at = position * TILE
        tile = 0
        if load64(tiles, at) | load64(tiles, at + 8):  # the blank tile is not in the hash table
            slot = _find_slot(dictionary, lookup, tiles, at)
            if not lookup[slot]:
                lookup[slot] = used // TILE
                move(dictionary, used, tiles, at, TILE)
                used += TILE
            tile = lookup[slot]
        ids[position] = tile
    return used


@helper
def _find_slot(dictionary: Bytes, lookup: Ids, tiles: Bytes, at: int) -> int:
    """The slot of the hash table that holds the id of the tile ``at``, or the empty one where it belongs."""
    low = load64(tiles, at)
    high = load64(tiles, at + 8)
    mixed = wrapping_multiply(low, 0x2545F4914F6CDD1D)
    mixed = wrapping_multiply(mixed ^ mixed >> 29 ^ high, 0x5851F42D4C957F2D)
    slot = mixed >> 40 & (len(lookup) - 1)
    while lookup[slot]:
        entry = lookup[slot] * TILE
        if load64(dictionary, entry) == low and load64(dictionary, entry + 8) == high:
            break
        slot = (slot + 1) & (len(lookup) - 1)
    return slot


@kernel
def rehash(dictionary: Bytes, old: Ids, new: Ids) -> None:
    """Fill a larger hash table with the ids in the old one."""
    for tile in old:
        if tile:
            new[_find_slot(dictionary, new, dictionary, tile * TILE)] = tile


@helper
def _add_backdrop(streams: Table, stream: Table, ids: Ids, dictionary: Bytes, used: int) -> None:
    """Make a stream's map its backdrop, at the end of the dictionary."""
    move(dictionary, used, ids.view(np.uint8), 0, 2 * len(ids))
    if not stream[_BACKDROP]:  # all streams start from one, or many streams would fill the dictionary
        streams[:, _BACKDROP] = used
    stream[_BACKDROP] = used
    stream[_SPENT] = 0


@helper
def _write_tokens(ids: Ids, changed: Positions, tokens: TokenFormat, stream: Table, payload: Bytes, end: int) -> int:
    """Write the changes whose ids are on the stream's page, and then any on the other. Return where they end."""
    number_bits = 8 * tokens.size - tokens.position_bits
    waiting = len(changed)
    while True:
        for number in range(len(changed)):
            position = changed[number]
            tile = np.int64(ids[position])
            store32(payload, end, position | tile << tokens.position_bits)  # and kept if `end` moves on
            if tile >> number_bits == stream[_PAGE]:
                end += tokens.size
                waiting -= 1
        if not waiting:
            return end
        stream[_PAGE] ^= 1
        store32(payload, end, tokens.page_position | stream[_PAGE] << tokens.position_bits)
        end += tokens.size
