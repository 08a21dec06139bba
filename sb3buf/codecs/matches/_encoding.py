"""Encodes ``matches`` records. A frame is laid out as pixels just past the dictionary, so one distance reaches both."""

from typing import NamedTuple

import numpy as np

from sb3buf._kernels.jit import helper, kernel
from sb3buf._kernels.tables import BLANK, JOB_END, JOB_FRAME, JOB_KIND, JOB_STREAM, KEYFRAME, RAW
from sb3buf._kernels.words import (
    copy,
    differences,
    fill,
    interleave3,
    load8,
    load32,
    load64,
    lowest_bit,
    store8,
    store16,
    store32,
)
from sb3buf.codecs.matches._format import (
    FROM_PALETTE,
    HEADER,
    LONG_MATCH,
    MANY_LITERALS,
    MARGIN,
    NEIGHBOURS,
    NEW_SOURCE,
    PALETTE_BITS,
    PALETTE_SIZE,
    PLAIN_LITERALS,
    RECENT_COLOURS,
    REMEMBERED,
    WHOLE_COLOUR,
    Geometry,
)

# The encoder's state. A frame or a palette joins the dictionary once doing without has cost several times
# its size, which bounds the loss where it then turns out useless.
USED_BYTES, SPENT, PALETTE, MISSED, NEWEST_KEY, STATE_SIZE = range(6)
KEY_PRICE, _PALETTE_PRICE = 12, 2

WAYS = 4  # places that the dictionary's hash table keeps for each hash
_LONGEST, _WIDEST_STRIDE = 0xFFFF, 4

# One array holds two hash tables: of places in the frame, and of entries in the list of displacements.
_NEAR_BITS, _LINK_BITS = 11, 8
_LINKS = 4 << _NEAR_BITS
_NEAR_SIZE = _LINKS + (4 << _LINK_BITS)

# The candidates for a match, as distances: the neighbours, the latest that were used, the last one used in this
# column, and those that the two hash tables suggest.
_LATEST, _COLUMN = NEIGHBOURS, NEIGHBOURS + 6
_HASHED = _COLUMN + 1
_CANDIDATES = _HASHED + 1 + WAYS


class Memory(NamedTuple):
    """What an encoder keeps between calls, besides its dictionary."""

    state: np.ndarray
    keys: np.ndarray  # where each stream's latest frame in the dictionary starts, or -1
    table: np.ndarray  # the hash table of places in the dictionary
    seen: np.ndarray  # the colours of the next palette


class Scratch(NamedTuple):
    """What it needs only for one frame."""

    candidates: np.ndarray
    columns: np.ndarray  # for every four columns, the distance that was last used there
    near: np.ndarray
    words: np.ndarray
    literals: np.ndarray
    listed: np.ndarray  # the record's list of displacements, and then its list of colours


def scratch_for(geometry: Geometry) -> Scratch:
    _, width, area = geometry
    sizes = 4 * _CANDIDATES, width + 64, _NEAR_SIZE, 4 * area + 16, 4 * area + 64, 4 * area + 1024
    return Scratch(*[np.empty(size, np.uint8) for size in sizes])


def room(depth: int, area: int) -> int:
    """How many bytes past the dictionary one frame may need: it twice, and a palette."""
    return (2 * area + PALETTE_SIZE * (depth > 1) + 3 * MARGIN) * depth


@helper
def _mix(word: int, bits: int) -> int:
    """A hash: the top bits of a product."""
    return word * 0x5851F42D4C957F2D >> 64 - bits & (1 << bits) - 1


@helper
def _bucket(pixels: np.ndarray, at: int, depth: int, table: np.ndarray) -> int:
    """Where the table lists places that start with these eight pixels."""
    mixed = load64(pixels, at) * 0x2545F4914F6CDD1D + load64(pixels, at + 4 * depth - 4) * 0x14057B7EF767814F
    mixed = (mixed ^ mixed >> 31) + load64(pixels, at + 8 * depth - 8)
    return _mix(mixed, 24) * 4 * WAYS & len(table) - 1


@helper
def _lay_out(frames: np.ndarray, start: int, depth: int, area: int, pixels: np.ndarray, base: int) -> None:
    """Write a frame's planes as pixels, and zeros as a margin."""
    whole = area // 32 * 32 if depth == 3 else area * (depth == 1)
    if depth == 1:
        copy(pixels, base, frames, start, area)
    else:
        for at in range(0, whole, 32):
            interleave3(pixels, base + 3 * at, frames, start + at, area)
    at = whole
    while at < area:
        word = 0
        for plane in range(4):
            word |= load8(frames, start + min(plane, depth - 1) * area + at) << 8 * plane
        store32(pixels, base + at * depth, word)
        at += 1
    fill(pixels, base + area * depth, 0, MARGIN * depth)


@helper
def _index(pixels: np.ndarray, base: int, depth: int, area: int, table: np.ndarray) -> None:
    """List a new frame of the dictionary in the hash table, apart from the insides of its runs."""
    for at in range(base + depth, base + (area - 8) * depth, depth):
        if (load64(pixels, at - depth) ^ load64(pixels, at)) << 64 - 16 * depth:  # of three pixels, some differ
            bucket = _bucket(pixels, at, depth, table)
            copy(table, bucket + 4, table, bucket, 4 * WAYS - 4)
            store32(table, bucket, at)


@helper
def _common(pixels: np.ndarray, first: int, second: int) -> int:
    """How many of the 64 bytes from two places on are the same before any differ."""
    low, high = differences(pixels, first, pixels, second), differences(pixels, first + 32, pixels, second + 32)
    return lowest_bit(low | high << 32)


@helper
def _best_match(pixels: np.ndarray, at: int, limit: int, depth: int, candidates: np.ndarray) -> tuple[int, int]:
    """The candidate that saves most, and its bytes. Those from a hash table would cost a word more."""
    # A score is the saving × 32 + (31 - number), so max() finds both, and prefers the earlier of two that are equal.
    # `unfinished` has a bit for each candidate that matched all 64 bytes, for which size >> 6 is 1.
    best, unfinished = 0, 0
    for number in range(_CANDIDATES):
        size = _common(pixels, max(at - load32(candidates, 4 * number), 0), at)
        best = max(best, (size + 2 * depth * (number < _HASHED)) * 32 + 31 - number)
        unfinished |= size >> 6 << number
    done = 64
    while unfinished and done < limit:  # in rounds, which takes fewer unforeseen branches than one at a time
        left = unfinished
        while left:
            number, left = lowest_bit(left), left & left - 1  # take the lowest bit out
            size = _common(pixels, max(at - load32(candidates, 4 * number), 0) + done, at + done)
            best = max(best, (done + size + 2 * depth * (number < _HASHED)) * 32 + 31 - number)
            unfinished ^= (1 - (size >> 6)) << number
        done += 64
    number = 31 - (best & 31)
    return number, min((best >> 5) - 2 * depth * (number < _HASHED), limit)


@helper
def _parse(
    pixels: np.ndarray, base: int, geometry: Geometry, key: int, table: np.ndarray, scratch: Scratch,
    payload: np.ndarray, first_token: int,
) -> tuple[int, int, int]:  # fmt: skip
    """Greedily write the tokens, words and plain literals of the frame at ``base``. Returns the bytes of each.

    Whether a token needs a word cannot be predicted, so the word is always written, and kept by moving on past it.
    """
    (depth, width, area), (candidates, columns, near, words, literals, shifts) = geometry, scratch
    for number, distance in enumerate((width, 1, width - 1, width + 1, 2 * width)):
        store32(candidates, 4 * number, distance * depth)
        store32(shifts, 4 * number, -distance * depth)
    # The others start as the same place in the key. Where the frame is its own key, they start a pixel back.
    for number in range(_LATEST, _COLUMN):
        store32(candidates, 4 * number, base - key + depth * (base == key))
    fill(shifts, 4 * NEIGHBOURS, 0, 4 * REMEMBERED)
    for cell in range(0, width, 4):
        store32(columns, cell, base - key + depth * (base == key))
    fill(near, 0, 0, _NEAR_SIZE)
    end, shortest = base + area * depth, 2 + (depth == 1)
    per_pixel = (1 << 32) // depth + 1  # x * per_pixel >> 32 is x // depth, without the slow division
    # The literals from `waiting` to `at` have no token yet, and `known` displacements are listed.
    at, waiting, column, known, latest = base, base, 0, NEIGHBOURS + REMEMBERED, 0
    token, word, literal = first_token, 0, 0
    while waiting < end:
        number, size, back, distance = 0, 0, 0, width * depth
        if at < end and at - waiting < _LONGEST * depth:
            # Find the best match at this pixel, and stretch it back over the waiting literals.
            here, bucket = load64(pixels, at), _bucket(pixels, at, depth, table)
            slot = 4 * _mix(here, _NEAR_BITS)
            store32(candidates, 4 * _COLUMN, load32(columns, column & -4))
            store32(candidates, 4 * _HASHED, at - load32(near, slot))
            store32(near, slot, at)
            for way in range(WAYS):
                store32(candidates, 4 * (_HASHED + 1 + way), at - load32(table, bucket + 4 * way))
            number, size = _best_match(pixels, at, min(end - at, _LONGEST * depth), depth, candidates)
            start = max(at - load32(candidates, 4 * number), 0)
            if start < base:
                size = min(size, base - MARGIN - start)
            if size >= 2 * depth and start < at:
                most = min(at - waiting, start - base if start >= base else start, _LONGEST * depth - size)
                while back < most and load8(pixels, start - back - 1) == load8(pixels, at - back - 1):
                    back += 1
            size, back, distance = size * per_pixel >> 32, back * per_pixel >> 32, at - start
            if size + back < shortest + 2 * (number >= _HASHED) or not distance:
                stride = min(1 + ((at - waiting) * per_pixel >> 32 + 3), _WIDEST_STRIDE)  # hurry through noise
                at, column = min(at + stride * depth, end, waiting + _LONGEST * depth), column + stride
                column *= column < width  # 0 at the end of a row
                continue

        # Write a token: the waiting literals, and then the match, which has no length if none was looked for.
        at, size = at - back * depth, size + back
        count, start = (at - waiting) * per_pixel >> 32, at - distance
        for done in range(0, at - waiting + 1, 32):
            copy(literals, literal + done, pixels, waiting + done, 32)
        literal += at - waiting
        store16(words, word, count)
        word += 2 * (count >= MANY_LITERALS)
        # Its source is a neighbour, a displacement that is still near the end of the list, or else a new one.
        place = start - base if start >= base or not size else start + area * depth
        shift = place - (at - base) & 0xFFFFFFFF
        link = _LINKS + 4 * _mix(shift, _LINK_BITS)
        neighbour = load32(shifts, 4 * min(number, NEIGHBOURS - 1)) == shift
        entry = load32(near, link)
        code = min(number, NEIGHBOURS - 1) if neighbour else known + NEIGHBOURS - 1 - entry
        if not neighbour | (code < NEW_SOURCE) & (load32(shifts, 4 * entry) == shift):
            store32(near, link, known)
            store32(shifts, 4 * known, shift)
            place = place * per_pixel >> 32
            store16(words, word, place)
            known, word, code = known + 1, word + 2, NEW_SOURCE | place >> 16
        store16(words, word, size)
        word += 2 * (size >= LONG_MATCH)
        store16(payload, token, min(count, MANY_LITERALS) | code << 3 | min(size, LONG_MATCH) << 9)
        token += 2

        # Remember the distance: in the ring of the latest, and for its columns. A neighbour's goes to a spare cell.
        if number >= _COLUMN:
            store32(candidates, 4 * (_LATEST + latest), distance)
            latest = (latest + 1) * (latest + 1 < _COLUMN - _LATEST)
        cell = column & -4 if number >= _LATEST else width + 8
        store32(columns, cell, distance)
        store32(columns, cell + 4 * (size >= 8), distance)
        at = waiting = at + size * depth
        column = int(np.int64(np.uint32((at - base) * per_pixel >> 32) % np.uint32(width)))
    return token - first_token, word, literal


@helper
def _code_literals(
    count: int, depth: int, dictionary: np.ndarray, memory: Memory, scratch: Scratch, payload: np.ndarray, codes: int
) -> int:
    """Write each literal's code, then the bytes that go with them. Returns where those end."""
    state, seen, literals, recent, colours = memory.state, memory.seen, scratch.literals, scratch.near, scratch.listed
    fill(recent, 0, 0, 4 << _NEAR_BITS)
    store32(colours, 0, 0)
    extra, known, previous, mask, palette = codes + count, 1, 0, (1 << 8 * depth) - 1, state[PALETTE] * depth
    for number in range(count):
        colour = load32(literals, number * depth) & mask
        slot = _mix(colour, PALETTE_BITS)
        link = 4 * (slot >> PALETTE_BITS - _NEAR_BITS)
        entry = load32(recent, link)
        if known - entry <= RECENT_COLOURS and load32(colours, 4 * entry) == colour:
            code = WHOLE_COLOUR + known - entry
        else:
            store32(recent, link, known)
            store32(colours, 4 * known, colour)
            known += 1
            # A step adds green's change to every channel, and then -8 to 7 to red and to blue. With 8 added to
            # each of those two, the rest must fit in their low four bits, which are then folded into one byte.
            green = (colour >> 8) - (previous >> 8) + 32 & 63
            rest = colour - previous - (green - 32) * 0x010101 + 0x080008 & mask
            if not rest & ~0x0F000F:
                code, word, size = green, rest | rest >> 12, 1
            elif palette < len(dictionary) and load32(dictionary, palette + slot * depth) & mask == colour:
                code, word, size = FROM_PALETTE + (slot >> 8), slot, 1
            else:
                code, word, size = WHOLE_COLOUR, colour, depth
                state[MISSED] += (depth - 1) * (load32(seen, 4 * slot) == colour)  # what a palette would save
            store32(seen, 4 * slot, colour)
            store32(payload, extra, word)
            extra += size
        store8(payload, codes + number, code)
        previous = colour
    return extra


@helper
def _add_palette(dictionary: np.ndarray, depth: int, margin: int, seen: np.ndarray, state: np.ndarray) -> None:
    base = state[USED_BYTES]
    for slot in range(PALETTE_SIZE):
        store32(dictionary, base + slot * depth, load32(seen, 4 * slot))
    fill(dictionary, base + PALETTE_SIZE * depth, 0, margin)
    state[PALETTE], state[MISSED], state[USED_BYTES] = base // depth, 0, base + PALETTE_SIZE * depth + margin


@kernel
def encode_all(
    frames: np.ndarray, jobs: np.ndarray, geometry: Geometry, dictionary: np.ndarray, last_start: int, memory: Memory,
    scratch: Scratch, payload: np.ndarray,
) -> int:  # fmt: skip
    """Encode jobs while the dictionary's size is at most ``last_start``. Returns how many."""
    (depth, _, area), (state, keys, table, seen) = geometry, memory
    size, total = 0, depth * area
    margin = (MARGIN + depth - 1) // depth * depth
    for job in range(len(jobs)):
        jobs[job, JOB_END], stream, end = size, jobs[job, JOB_STREAM], size
        if jobs[job, JOB_KIND] == BLANK:
            continue
        if state[USED_BYTES] > last_start:
            return job
        if state[MISSED] > _PALETTE_PRICE * PALETTE_SIZE * depth:
            _add_palette(dictionary, depth, margin, seen, state)

        while True:  # The frame that reaches the price joins the dictionary, and is encoded again.
            base = state[USED_BYTES]
            _lay_out(frames, jobs[job, JOB_FRAME] * total, depth, area, dictionary, base)
            if state[SPENT] >= KEY_PRICE * total:
                _index(dictionary, base, depth, area, table)
                keys[stream], state[NEWEST_KEY], state[SPENT], state[USED_BYTES] = base, base, 0, base + total + margin
                continue
            key = keys[stream] if keys[stream] >= 0 else state[NEWEST_KEY]
            token_bytes, word_bytes, literal_bytes = _parse(
                dictionary, base, geometry, key, table, scratch, payload, size + HEADER
            )
            codes, count, palette = size + HEADER + token_bytes + word_bytes, literal_bytes // depth, state[PALETTE]
            copy(payload, codes - word_bytes, scratch.words, 0, word_bytes)
            end = codes + literal_bytes
            if depth > 1:
                end = _code_literals(count, depth, dictionary, memory, scratch, payload, codes)
            if end >= codes + literal_bytes:
                copy(payload, codes, scratch.literals, 0, literal_bytes)
                end, palette = codes + literal_bytes, PLAIN_LITERALS
            # Four numbers of three bytes. Each store's fourth byte is overwritten, or is the first token's own.
            store32(payload, size, token_bytes // 2)
            store32(payload, size + 3, word_bytes // 2)
            store32(payload, size + 6, count)
            store32(payload, size + 9, palette | load8(payload, size + HEADER) << 24)
            state[SPENT] += min(end - size, total)
            if state[SPENT] < KEY_PRICE * total:
                break

        jobs[job, JOB_KIND], size = (KEYFRAME, end) if end - size < total else (RAW, size)
        jobs[job, JOB_END] = size
    return len(jobs)
