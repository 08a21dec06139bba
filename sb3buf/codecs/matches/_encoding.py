"""How ``matches`` fills its dictionary and puts records together. _search.py writes their tokens."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from sb3buf._kernels.jit import Bytes, Table, helper, kernel
from sb3buf._kernels.tables import BLANK, JOB_END, JOB_FRAME, JOB_KIND, JOB_STREAM, KEYFRAME, RAW
from sb3buf._kernels.words import copy, fill, interleave_channels, load32, mask_if, store8, store16, store32
from sb3buf.codecs.matches._format import (
    FROM_PALETTE,
    HEADER,
    MARGIN,
    PALETTE_BITS,
    PALETTE_SIZE,
    PLAIN_LITERALS,
    RECENT_COLOURS,
    WHOLE_COLOUR,
    Geometry,
)
from sb3buf.codecs.matches._search import Scratch, Words, hash_of, index_key, write_tokens

# The encoder's state: the size of the dictionary, the bytes written since the newest key, where the palette starts, the
# bytes that a new palette would have saved, and where the newest key starts.
USED_BYTES, SPENT, PALETTE, _MISSED, _NEWEST_KEY, STATE_SIZE = range(6)

# A frame or a palette joins the dictionary once doing without has cost so many times its size. That bounds the loss
# where it then turns out useless.
KEY_PRICE = 12
_PALETTE_PRICE = 2


class Memory(NamedTuple):
    """What an encoder keeps between calls, besides its dictionary."""

    state: Table
    keys: NDArray[np.int32]  # where each stream's latest key starts, or -1
    table: Words  # the hash table of offsets in the dictionary
    seen: Words  # the colours of the next palette


@kernel
def encode_jobs(
    frames: Bytes,
    jobs: Table,
    geometry: Geometry,
    dictionary: Bytes,
    room: int,
    memory: Memory,
    scratch: Scratch,
    payload: Bytes,
) -> int:
    """Encode jobs while the dictionary has ``room`` bytes to spare, and return how many."""
    depth, _, area = geometry
    state, keys, table, seen = memory
    frame_size = depth * area
    margin = (MARGIN + depth - 1) // depth * depth  # in whole pixels
    end = 0
    for number, job in enumerate(jobs):
        job[JOB_END] = end
        if job[JOB_KIND] == BLANK:
            continue
        if state[USED_BYTES] + room > len(dictionary):
            return number
        if state[_MISSED] > _PALETTE_PRICE * PALETTE_SIZE * depth:
            _add_palette(dictionary, depth, margin, seen, state)

        # The frame that reaches the price becomes a key, and is encoded again.
        stream = job[JOB_STREAM]
        size = 0
        while True:
            base = state[USED_BYTES]
            interleave_channels(dictionary, base, frames, job[JOB_FRAME] * frame_size, area, depth, area)
            fill(dictionary, base + frame_size, 0, MARGIN * depth)
            if state[SPENT] >= KEY_PRICE * frame_size:
                index_key(dictionary, base, geometry, table)
                keys[stream] = state[_NEWEST_KEY] = base
                state[USED_BYTES] += frame_size + margin
                state[SPENT] = 0
                continue
            key = keys[stream]
            if key < 0:
                key = state[_NEWEST_KEY]
            sizes = write_tokens(dictionary, base, key, geometry, table, scratch, payload[end + HEADER :])
            size = _complete_record(payload[end:], sizes, depth, dictionary, memory, scratch)
            state[SPENT] += min(size, frame_size)
            if state[SPENT] < KEY_PRICE * frame_size:
                break

        if size < frame_size:
            end += size
            job[JOB_KIND] = KEYFRAME
            job[JOB_END] = end
        else:
            job[JOB_KIND] = RAW
    return len(jobs)


@helper
def _add_palette(dictionary: Bytes, depth: int, margin: int, seen: Words, state: Table) -> None:
    start = state[USED_BYTES]
    for slot in range(PALETTE_SIZE):
        store32(dictionary, start + slot * depth, seen[slot])
    end = start + PALETTE_SIZE * depth
    fill(dictionary, end, 0, margin)
    state[USED_BYTES] = end + margin
    state[PALETTE] = start // depth
    state[_MISSED] = 0


@helper
def _complete_record(
    record: Bytes, sizes: tuple[int, int, int], depth: int, dictionary: Bytes, memory: Memory, scratch: Scratch
) -> int:
    """Add the words, the literals and the header to a record's tokens, and return its size."""
    token_bytes, word_bytes, literal_bytes = sizes
    copy(record, HEADER + token_bytes, scratch.words, 0, word_bytes)

    start = HEADER + token_bytes + word_bytes
    count = literal_bytes // depth
    palette = memory.state[PALETTE]
    size = literal_bytes
    if depth > 1:
        size = _code_literals(record[start:], count, depth, dictionary, memory, scratch)
    if size >= literal_bytes:
        copy(record, start, scratch.literals, 0, literal_bytes)
        size = literal_bytes
        palette = PLAIN_LITERALS

    for field, number in enumerate((token_bytes // 2, word_bytes // 2, count, palette)):
        store16(record, 3 * field, number)
        store8(record, 3 * field + 2, number >> 16)
    return start + size


@helper
def _code_literals(coded: Bytes, count: int, depth: int, dictionary: Bytes, memory: Memory, scratch: Scratch) -> int:
    """Write each literal's code, and then the extra bytes that go with them. Return the size of both."""
    state, _, _, seen = memory
    _, _, entries, _, literals, colours = scratch  # `entries` becomes a hash table of entries in the list of colours
    entries[:1024] = 0
    store32(colours, 0, 0)
    known = 1
    previous = 0
    next_extra = count
    colour_mask = (1 << 8 * depth) - 1
    palette = state[PALETTE] * depth
    for number in range(count):
        colour = load32(literals, number * depth) & colour_mask
        slot = hash_of(colour, PALETTE_BITS)
        entry_slot = slot >> 1 & 1023
        entry = entries[entry_slot]
        if known - entry <= RECENT_COLOURS and load32(colours, 4 * entry) == colour:
            code = WHOLE_COLOUR + known - entry
        else:
            entries[entry_slot] = known
            store32(colours, 4 * known, colour)
            known += 1
            # A step adds green's change to every channel, and then -8 to 7 to red and to blue. With 8 added to
            # each of those two, the rest must fit in their low four bits, which are then folded into one byte.
            green = ((colour >> 8) - (previous >> 8) + 32) & 63
            rest = (colour - previous - (green - 32) * 0x010101 + 0x080008) & colour_mask
            extra_size = 1
            if not rest & ~0x0F000F:
                code = green
                extra = rest | rest >> 12
            elif palette < len(dictionary) and load32(dictionary, palette + slot * depth) & colour_mask == colour:
                code = FROM_PALETTE + (slot >> 8)
                extra = slot
            else:
                code = WHOLE_COLOUR
                extra = colour
                extra_size = depth
                state[_MISSED] += (depth - 1) & mask_if(seen[slot] == colour)
            seen[slot] = colour
            store32(coded, next_extra, extra)
            next_extra += extra_size
        store8(coded, number, code)
        previous = colour
    return next_extra
