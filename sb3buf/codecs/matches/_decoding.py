"""How ``matches`` reads a record: first the literals, then the tokens into whole pixels, then those into planes.

No branch on a literal's code or on a token's source could be foreseen, so vectors and masks take their place.
"""

from typing import NamedTuple

import numpy as np

from sb3buf._kernels.emit import I32, I64, Array, Value, gives_nothing, stack, where
from sb3buf._kernels.jit import Address, Bytes, Table, helper, kernel, macro
from sb3buf._kernels.tables import (
    COPY_RAW,
    PADDING,
    STEP_CONTEXT,
    STEP_OPERATION,
    STEP_TARGET,
    USED,
    block,
    bytes_to_prefetch,
    carry_out_plain,
    step_bytes,
)
from sb3buf._kernels.words import (
    CACHE_LINE,
    address_of,
    choose,
    copy,
    fill,
    get,
    interleave_channels,
    load8,
    load16,
    load32,
    load64,
    mask_if,
    move,
    opaque,
    prefetch,
    separate_channels,
    store32,
    store64,
    view,
    wrapping_multiply,
)
from sb3buf.codecs.matches._format import (
    FROM_PALETTE,
    HEADER,
    LONG_MATCH,
    MANY_LITERALS,
    MARGIN,
    NEIGHBOURS,
    NEW_SOURCE,
    PALETTE_SIZE,
    PLAIN_LITERALS,
    RECENT_COLOURS,
    WHOLE_COLOUR,
    Geometry,
    start_displacements,
)

RGB = 3  # the usual depth

# Literals are read a batch at a time, in three passes. In one pass, each would wait for a long chain of loads.
# For each literal of a batch, the first pass keeps a *note*, which is its code below the end of the list of colours,
# and its extra bytes. The second turns those bytes into a *term*, and finds the address of a word to add to that.
_BATCH = 256
_NOTES = 0
_TERMS = 4 * _BATCH
_ADDRESSES = 8 * _BATCH
_BATCH_BYTES = 16 * _BATCH
_VECTOR = 16  # literals

# By code: how a literal moves the end of the list in a note; and for each depth, how many extra bytes it has.
_LIST_GROWTH = np.where(np.arange(256) <= WHOLE_COLOUR, 4 << 8, 0)
_EXTRA_BYTES = np.array([[1] * WHOLE_COLOUR + [depth] + [0] * RECENT_COLOURS for depth in range(5)])


class Workspace(NamedTuple):
    """The parts of a thread's scratch memory."""

    batch: Bytes  # of literals
    pixels: Bytes
    literals: Bytes
    listed: Bytes  # the record's list of colours, and then its list of displacements


def scratch_size(geometry: Geometry) -> int:
    depth, _, area = geometry
    return _BATCH_BYTES + 2 * (depth * area + MARGIN) + 4 * (area + 512)


@kernel
def decode_steps(plan: Table, blocks: Table, out: Bytes, scratch: Bytes, settings: Table) -> bool:
    return _decode_steps(plan, blocks, out, scratch, settings, settings[0])


@kernel
def decode_rgb_steps(plan: Table, blocks: Table, out: Bytes, scratch: Bytes, settings: Table) -> bool:
    """The usual depth has a kernel of its own, since the loops are faster where it is a constant."""
    return _decode_steps(plan, blocks, out, scratch, settings, RGB)


@helper
def _decode_steps(plan: Table, blocks: Table, out: Bytes, scratch: Bytes, settings: Table, depth: int) -> bool:
    """Carry out a plan, or return False at a damaged record."""
    _, width, area, as_pixels = settings
    geometry = Geometry(depth, width, area)
    work = _divide_scratch(scratch, depth * area + MARGIN)
    for step in range(len(plan)):
        source, size = step_bytes(plan, step, blocks)
        target = plan[step, STEP_TARGET]
        if as_pixels and plan[step, STEP_OPERATION] == COPY_RAW:
            interleave_channels(out, target, view(source, size), 0, area, RGB, area)
            continue
        if carry_out_plain(plan, step, blocks, out):
            continue
        next_record, next_size = bytes_to_prefetch(plan, step, blocks)
        for line in range(0, min(next_size, 2048), CACHE_LINE):
            prefetch(next_record + line)

        if size < HEADER:
            return False
        record = view(source, size + PADDING)
        tokens, words, count, palette = _read_header(record)
        literals_start = HEADER + 2 * (tokens + words)
        if max(tokens, count) > area or literals_start + count > size:
            return False

        dictionary = block(blocks, plan[step, STEP_CONTEXT], USED)
        if not _read_literals(record[literals_start:], count, palette, depth, dictionary, work):
            return False
        if not _paint_pixels(record, dictionary, geometry, work, address_of(out) + target):
            return False
        if as_pixels:
            copy(out, target, work.pixels, 0, depth * area)
        else:
            separate_channels(out, target, area, work.pixels, 0, depth, area)
    return True


@macro
def _divide_scratch(scratch: Bytes, frame_room: int) -> Workspace:
    pixels_end = _BATCH_BYTES + frame_room
    literals_end = pixels_end + frame_room
    return Workspace(
        scratch, scratch[_BATCH_BYTES:pixels_end], scratch[pixels_end:literals_end], scratch[literals_end:]
    )


@helper
def _read_header(record: Bytes) -> tuple[int, int, int, int]:
    """The numbers of tokens, of words and of literals, and the palette's field."""
    mask = 0xFFFFFF
    return load32(record, 0) & mask, load32(record, 3) & mask, load32(record, 6) & mask, load32(record, 9) & mask


@helper
def _read_literals(coded: Bytes, count: int, palette: int, depth: int, dictionary: Bytes, work: Workspace) -> bool:
    """Turn the end of a record into ``count`` pixels, and say whether it was valid."""
    batch, _, literals, colours = work
    size = len(coded) - PADDING
    if palette == PLAIN_LITERALS:
        copy(literals, 0, coded, 0, min(size, count * depth))
        return size == count * depth

    steps, from_palette, whole = _count_codes(coded, count)
    if size != count + steps + from_palette + whole * depth:
        return False
    if from_palette and (palette + PALETTE_SIZE) * depth + MARGIN > len(dictionary):
        return False

    # Every colour is written at the end of the list, and joins it if that then moves on. `list_end` is as in a note.
    fill(colours, 0, 0, 4 * RECENT_COLOURS)
    list_end = 4 * RECENT_COLOURS << 8
    next_extra = count
    colour = 0
    for first in range(0, count, _BATCH):
        length = min(count - first, _BATCH)
        for i in range(length):
            code = load8(coded, first + i)
            store32(batch, _NOTES + 4 * i, list_end + code)
            store32(batch, _TERMS + 4 * i, load32(coded, next_extra))
            next_extra += _EXTRA_BYTES[depth, code]
            list_end += get(_LIST_GROWTH, code)
        for i in range(0, length, _VECTOR):
            _find_terms(batch, i, depth, address_of(dictionary) + palette * depth, address_of(colours))
        for i in range(length):
            note = load32(batch, _NOTES + 4 * i)
            word = load32(view(load64(batch, _ADDRESSES + 8 * i), 4), 0)
            is_step = mask_if(note & 255 < FROM_PALETTE)
            colour = load32(batch, _TERMS + 4 * i) + word + (colour & is_step)
            store32(colours, note >> 8, colour)
            store32(literals, (first + i) * depth, colour)
    return True


@gives_nothing
def _find_terms(batch: Array, first: Value, depth: Value, palette: Value, colours: Value) -> None:
    """The second pass, for a vector of literals. A step or a whole colour adds the list's first word, which is 0."""
    notes = batch.load(first * 4 + _NOTES, 4 * _VECTOR, I32)
    extras = batch.load(first * 4 + _TERMS, 4 * _VECTOR, I32)
    codes = notes & 255
    byte = extras & 255
    step = (codes - 32) * 0x010101 + (byte & 15) + (byte >> 4 << 16) - 0x080008
    terms = where(codes < FROM_PALETTE, step, where(codes.equals(WHOLE_COLOUR), extras, 0))
    batch.store(first * 4 + _TERMS, terms)

    page = codes - FROM_PALETTE
    is_from_palette = page < WHOLE_COLOUR - FROM_PALETTE
    in_palette = (page * 256 + byte) * stack([depth.astype(I32)] * _VECTOR)
    in_list = where(codes.like(WHOLE_COLOUR) < codes, (notes >> 8) - (codes - WHOLE_COLOUR) * 4, 0)
    offsets = where(is_from_palette, in_palette, in_list).astype(I64)
    tables = where(is_from_palette, stack([palette] * _VECTOR), stack([colours] * _VECTOR))
    batch.store(first * 8 + _ADDRESSES, tables + offsets)


@helper
def _count_codes(codes: Bytes, count: int) -> tuple[np.int32, np.int32, np.int32]:
    """How many literals are steps, come from the palette, and are whole colours. Sums of 32 bits fill vectors well."""
    steps = with_one_extra = whole = np.int32(0)
    for number in range(count):
        code = load8(codes, number)
        steps = np.int32(steps + (code < FROM_PALETTE))
        with_one_extra = np.int32(with_one_extra + (code < WHOLE_COLOUR))
        whole = np.int32(whole + (code == WHOLE_COLOUR))
    return steps, with_one_extra - steps, whole


@helper
def _paint_pixels(record: Bytes, dictionary: Bytes, geometry: Geometry, work: Workspace, output: Address) -> bool:
    """Carry out the tokens, and say whether they were valid. Meanwhile fetch the output.

    Offsets are in bytes. A copy moves a fixed number of those, of which later copies overwrite some. Shifting a number
    right by 63 gives a mask, which is set if it was negative.
    """
    depth, _, area = geometry
    _, pixels, literals, displacements = work
    tokens, words, literal_count, _ = _read_header(record)
    frame_size = depth * area
    # The dictionary's places follow the frame's. A match may read up to `reach`.
    dictionary_address = address_of(dictionary) - frame_size
    reach = frame_size + len(dictionary) - MARGIN
    repeater = 0  # multiplying by it repeats a pixel throughout a word
    for bit in range(0, 64, 8 * depth):
        repeater |= 1 << bit
    start_displacements(displacements, geometry)
    known = NEW_SOURCE  # how many displacements are listed
    next_word = HEADER + 2 * tokens
    words_end = next_word + 2 * words
    at = next_literal = fetched = 0
    for number in range(tokens):
        prefetch(output + fetched)
        prefetch(output + fetched + CACHE_LINE)
        fetched = min(fetched + 128, frame_size - 128)
        token = load16(record, HEADER + 2 * number)
        count = token & 7
        source = token >> 3 & 63
        length = token >> 9

        move(pixels, at, literals, next_literal, 32)
        if count == MANY_LITERALS:
            count = load16(record, next_word)
            next_word += 2
            if max(at, next_literal) + count * depth > frame_size:
                return False
            done = 32
            while done < count * depth:
                move(pixels, at + done, literals, next_literal + done, 64)
                done = opaque(done + 64)
        at += count * depth
        next_literal += count * depth

        # A new displacement is always written at the end of the list, and kept if `added` is 1.
        added = source >> 5
        place = (source & 31) << 16 | load16(record, next_word)
        store32(displacements, 4 * known, place * depth - at)
        # A neighbour's entry is its source. A repeat counts back from `known`, and a new one takes that count back.
        is_neighbour = (source - NEIGHBOURS) >> 63
        steps_back = source - NEIGHBOURS + 1
        entry = choose(is_neighbour, source, known - steps_back) + (steps_back & -added)
        displacement = int(np.int32(load32(displacements, 4 * entry)))
        known += added
        next_word += 2 * added
        if length == LONG_MATCH:
            length = load16(record, next_word)
            next_word += 2

        start = at + displacement
        size = length * depth
        if (at + size > frame_size) | (next_word > words_end):
            return False
        # One sign bit tells if it starts before the frame, overruns the dictionary, or reads what is not yet written.
        in_dictionary = (frame_size - 1 - start) >> 63
        dictionary_left = (reach - start - size) & in_dictionary
        already_written = (-1 - displacement) & ~in_dictionary
        if (start | dictionary_left | already_written) < 0:
            if size:
                return False
            continue
        address = choose(in_dictionary, dictionary_address, address_of(pixels))
        readable = view(address, choose(in_dictionary, reach + MARGIN, len(pixels)))
        _copy_match(pixels, at, readable, start, size, depth, repeater)
        at += size
    return at == frame_size and next_literal == literal_count * depth and next_word == words_end


@helper
def _copy_match(pixels: Bytes, at: int, source: Bytes, start: int, size: int, depth: int, repeater: int) -> None:
    """Copy a match, which may run into the pixels that it writes, and spoil up to MARGIN bytes after it."""
    gap = min((at - start) & 0xFFFFFFF, MARGIN)  # what may be copied at once; from the dictionary, the first is huge
    done = 0
    if size <= gap:
        move(pixels, at, source, start, 64)
        move(pixels, at + 64, source, start + 64, 64)
    elif gap == depth:
        # A run of one colour. A word holds only two whole pixels of three bytes.
        word = wrapping_multiply(load32(source, start) & ((1 << 8 * depth) - 1), repeater)
        step = 6 if depth == 3 else 8
        while done < size:
            for part in range(12):
                store64(pixels, at + done + part * step, word)
            done = opaque(done + 12 * step)
    else:
        while done < size:
            move(pixels, at + done, source, start + done, 64)
            done = opaque(done + min(gap, 64))
