"""How ``matches`` finds its matches, and writes them as tokens.

A frame is laid out as pixels just past the dictionary, so one *distance* back reaches both. Offsets, distances and
sizes are in bytes, but for those that go into a record.
"""

from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from sb3buf._kernels.jit import Bytes, helper
from sb3buf._kernels.words import (
    differences64,
    load8,
    load32,
    load64,
    mask_if,
    move,
    store16,
    store32,
    trailing_zeros,
    wrapping_add,
    wrapping_multiply,
)
from sb3buf.codecs.matches._format import (
    LONG_MATCH,
    MANY_LITERALS,
    MARGIN,
    NEIGHBOURS,
    NEW_SOURCE,
    Geometry,
    start_displacements,
)

Words: TypeAlias = NDArray[np.uint32]

_LONGEST = 0xFFFF  # the most pixels that a word counts
_WIDEST_STRIDE = 4
_WAYS = 4  # offsets that the dictionary's hash table keeps for each hash

# Two more hash tables share an array: one of offsets in the frame, and one of entries in the list of displacements.
_OFFSET_BITS = 11
_OFFSET_SLOTS = 1 << _OFFSET_BITS
_ENTRY_SLOTS = 128

# The candidates for a match, as distances, start at these numbers: after the neighbours come the latest that were used,
# the last one used in this column, and those that the frame's and the dictionary's hash tables suggest.
_LATEST = NEIGHBOURS
_COLUMN = _LATEST + 6
_HASHED = _COLUMN + 1
_CANDIDATES = _HASHED + 1 + _WAYS


class Scratch(NamedTuple):
    """What an encoder needs only for one frame."""

    candidates: Words
    columns: Words  # for every four columns, the distance that was last used there
    hashed: Words  # the two hash tables
    words: Bytes
    literals: Bytes
    listed: Bytes  # the record's list of displacements, and then its list of colours


def scratch_for(geometry: Geometry) -> Scratch:
    _, width, area = geometry
    return Scratch(
        np.empty(_CANDIDATES, np.uint32),
        np.empty(width // 4 + 16, np.uint32),
        np.empty(_OFFSET_SLOTS + _ENTRY_SLOTS, np.uint32),
        *np.empty((3, 4 * area + 1024), np.uint8),
    )


@helper
def hash_of(word: int, bits: int) -> int:
    """The top bits of a product."""
    return wrapping_multiply(word, 0x5851F42D4C957F2D) >> (64 - bits) & ((1 << bits) - 1)


@helper
def _bucket(pixels: Bytes, at: int, depth: int, table: Words) -> int:
    """Where the dictionary's table lists the offsets that start with these eight pixels."""
    first = wrapping_multiply(load64(pixels, at), 0x2545F4914F6CDD1D)
    middle = wrapping_multiply(load64(pixels, at + 4 * depth - 4), 0x14057B7EF767814F)
    mixed = wrapping_add(first, middle)
    mixed = wrapping_add(mixed ^ mixed >> 31, load64(pixels, at + 8 * depth - 8))
    return hash_of(mixed, 24) * _WAYS & (len(table) - 1)


@helper
def index_key(pixels: Bytes, base: int, geometry: Geometry, table: Words) -> None:
    """List a new frame of the dictionary in the hash table, apart from the insides of its runs."""
    depth, _, area = geometry
    for at in range(base + depth, base + (area - 8) * depth, depth):
        if (load64(pixels, at - depth) ^ load64(pixels, at)) << (64 - 16 * depth):  # of three pixels, some differ
            bucket = _bucket(pixels, at, depth, table)
            for way in range(_WAYS - 1, 0, -1):
                table[bucket + way] = table[bucket + way - 1]
            table[bucket] = at


@helper
def _best_match(pixels: Bytes, at: int, limit: int, depth: int, candidates: Words) -> tuple[int, int]:
    """The number of the candidate that saves most, and its size up to ``limit``.

    Candidates are compared in rounds of 64 bytes, which takes fewer unforeseen branches than one at a time.
    """
    best = 0
    unfinished = 0  # a bit for each candidate that has matched everything so far
    for number in range(_CANDIDATES):
        size = trailing_zeros(differences64(pixels, max(at - candidates[number], 0), pixels, at))
        best = max(best, _score(number, size, depth))
        unfinished |= size >> 6 << number  # the first shift gives 1 only for a size of 64
    done = 64
    while unfinished and done < limit:
        waiting = unfinished
        unfinished = 0
        while waiting:
            number = trailing_zeros(waiting)
            waiting &= waiting - 1  # clears that bit
            source = max(at - int(candidates[number]), 0)
            size = trailing_zeros(differences64(pixels, source + done, pixels, at + done))
            best = max(best, _score(number, done + size, depth))
            unfinished |= size >> 6 << number
        done += 64
    number = 31 - (best & 31)
    size = (best - _score(number, 0, depth)) >> 5
    return number, min(size, limit)


@helper
def _score(number: int, size: int, depth: int) -> int:
    """What a match saves, above five bits that name its candidate and favour the earlier. So max() finds both."""
    bonus = 2 * depth & mask_if(number < _HASHED)  # those from a hash table would cost a word more
    return (size + bonus) * 32 + 31 - number


@helper
def _start_frame(geometry: Geometry, key_distance: int, scratch: Scratch) -> None:
    """Forget the last frame. Every candidate that is no neighbour starts as the same place in the key."""
    start_displacements(scratch.listed, geometry)
    scratch.hashed[:] = 0
    scratch.columns[:] = key_distance
    scratch.candidates[:] = key_distance
    for number in range(NEIGHBOURS):
        scratch.candidates[number] = -load32(scratch.listed, 4 * number)


@helper
def write_tokens(  # noqa: C901 (one hot loop, whose state stays in registers)
    pixels: Bytes, base: int, key: int, geometry: Geometry, table: Words, scratch: Scratch, tokens: Bytes
) -> tuple[int, int, int]:
    """Greedily write the tokens, words and plain literals of the frame at ``base``. Return the bytes of each.

    Whether a token needs a word cannot be predicted, so the word is always written, and kept by moving on past it.
    """
    depth, width, area = geometry
    candidates, columns, hashed, words, literals, displacements = scratch
    _start_frame(geometry, max(base - key, depth), scratch)  # without a key, they start a pixel back
    end = base + area * depth
    longest = _LONGEST * depth
    shortest = 3 if depth == 1 else 2
    per_pixel = (1 << 32) // depth + 1  # x * per_pixel >> 32 is x // depth, without the slow division
    known = NEW_SOURCE  # how many displacements are listed
    at = waiting = base  # the literals from `waiting` to `at` have no token yet
    column = latest = next_token = next_word = next_literal = 0
    while waiting < end:
        # Where no match is looked for, the token has an empty one from the first neighbour.
        number = length = 0
        distance = width * depth
        if at < end and at - waiting < longest:
            # Find the best match at this pixel.
            slot = hash_of(load64(pixels, at), _OFFSET_BITS)
            bucket = _bucket(pixels, at, depth, table)
            candidates[_COLUMN] = columns[np.uint64(column >> 2)]
            candidates[_HASHED] = at - hashed[slot]
            hashed[slot] = at
            for way in range(_WAYS):
                candidates[_HASHED + 1 + way] = at - table[bucket + way]
            number, size = _best_match(pixels, at, min(end - at, longest), depth, candidates)
            start = max(at - candidates[number], 0)
            distance = at - start
            earliest = base
            if start < base:
                size = min(size, base - MARGIN - start)
                earliest = 0

            # Stretch it back over the waiting literals.
            back = 0
            if size >= 2 * depth and distance:
                furthest = min(at - waiting, start - earliest, longest - size)
                while back < furthest and load8(pixels, start - back - 1) == load8(pixels, at - back - 1):
                    back += 1
            stretch = back * per_pixel >> 32
            length = (size * per_pixel >> 32) + stretch

            if length < shortest + (2 & mask_if(number >= _HASHED)) or not distance:
                # It does not pay. Move on, the faster the more literals wait, so as to hurry through noise.
                stride = min(1 + ((at - waiting) * per_pixel >> 35), _WIDEST_STRIDE)
                at = min(at + stride * depth, end, waiting + longest)
                column += stride
                column &= mask_if(column < width)
                continue
            at -= stretch * depth

        # Write a token. First come the waiting literals.
        for done in range(0, at - waiting + 1, 32):
            move(literals, next_literal + done, pixels, waiting + done, 32)
        next_literal += at - waiting
        count = (at - waiting) * per_pixel >> 32
        store16(words, next_word, count)
        next_word += 2 & mask_if(count >= MANY_LITERALS)

        # The match's source is a neighbour, a displacement that is still near the end of the list, or else a new one.
        place = at - distance - base
        if place < 0 and length:
            place += end  # the dictionary's places follow the frame's
        displacement = (place - (at - base)) & 0xFFFFFFFF
        slot = _OFFSET_SLOTS + hash_of(displacement, 8) % _ENTRY_SLOTS
        entry = hashed[slot]
        neighbour = min(number, NEIGHBOURS - 1)
        is_neighbour = load32(displacements, 4 * neighbour) == displacement
        source = neighbour if is_neighbour else NEIGHBOURS + known - 1 - entry
        is_listed = (source < NEW_SOURCE) & (load32(displacements, 4 * entry) == displacement)
        if not is_neighbour | is_listed:
            hashed[slot] = known
            store32(displacements, 4 * known, displacement)
            known += 1
            place = place * per_pixel >> 32
            source = NEW_SOURCE | place >> 16
            store16(words, next_word, place)
            next_word += 2
        store16(words, next_word, length)
        next_word += 2 & mask_if(length >= LONG_MATCH)
        store16(tokens, next_token, min(count, MANY_LITERALS) | source << 3 | min(length, LONG_MATCH) << 9)
        next_token += 2

        # Remember the distance: in the ring of the latest, and for its columns. A neighbour's goes to a spare cell.
        if number >= _COLUMN:
            candidates[_LATEST + latest] = distance
            latest += 1
            latest &= mask_if(_LATEST + latest < _COLUMN)
        cell = (column if number >= _LATEST else width + 8) >> 2
        columns[np.uint64(cell)] = distance
        columns[np.uint64(cell + min(length >> 3, 1))] = distance  # a match of 8 pixels reaches the next cell
        at = waiting = at + length * depth
        pixel = (at - base) * per_pixel >> 32
        column = int(np.int64(np.uint32(pixel) % np.uint32(width)))  # dividing 32 bits is faster
    return next_token, next_word, next_literal
