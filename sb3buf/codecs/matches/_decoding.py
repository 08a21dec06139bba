"""Decodes ``matches`` records: first the literals, then the tokens into whole pixels, then those into planes."""

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from sb3buf._kernels.jit import helper, kernel
from sb3buf._kernels.tables import (
    DECODE,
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
    fill,
    load8,
    load16,
    load32,
    load64,
    prefetch,
    separate3,
    separate4,
    store8,
    store32,
    store64,
    view,
)
from sb3buf.codecs.contract import Batch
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
    REMEMBERED,
    WHOLE_COLOUR,
    Geometry,
)

_LISTS = 2048  # room in the list of colours, or of displacements, beyond one entry for each pixel
_ADDRESS_BYTES = 8 * 256

# No branch on a literal's code could be predicted, so a table says what to add up. A colour is the sum of a word in
# memory, of the literal before, of the extra bytes and of a constant, each of which the table may mask away.
_SCALE, _RECENT, _BEFORE, _WHOLE, _CONSTANT, _EXTRA, _JOINS, _RECIPE_ROWS = range(8)
_STEPS = np.array([(x & 15) + (x >> 4 << 16) - 0x080008 for x in range(256)] + [0], np.int32)


@lru_cache(maxsize=4)
def _recipes(depth: int) -> np.ndarray:
    table = np.zeros((_RECIPE_ROWS, 256), np.int32)
    step, listed, recent = slice(FROM_PALETTE), slice(FROM_PALETTE, WHOLE_COLOUR), slice(WHOLE_COLOUR + 1, None)
    table[_SCALE, step], table[_BEFORE, step] = 4, -1
    table[_CONSTANT, step] = (np.arange(FROM_PALETTE) - 32) * 0x010101
    table[_SCALE, listed], table[_WHOLE, WHOLE_COLOUR], table[_RECENT, recent] = depth, -1, -1
    table[_EXTRA, :WHOLE_COLOUR], table[_EXTRA, WHOLE_COLOUR], table[_JOINS, : WHOLE_COLOUR + 1] = 1, depth, 4
    return table.ravel().view(np.uint8)


class Workspace(NamedTuple):
    """Two tables, and the parts of a thread's scratch memory."""

    recipes: np.ndarray
    steps: np.ndarray
    addresses: np.ndarray  # for each code, where its word in memory lies
    pixels: np.ndarray
    literals: np.ndarray
    listed: np.ndarray  # the record's list of colours, and then its list of displacements


def decode(batch: Batch, geometry: Geometry) -> bool:
    """Carry out a plan, or return False at a damaged record."""
    depth, _, area = geometry
    scratch_bytes = _ADDRESS_BYTES + 2 * (depth * area + MARGIN) + 4 * area + _LISTS
    return batch._share(_decode_all, scratch_bytes, (*geometry, _recipes(depth), _STEPS))


@helper
def _recipe(recipes: np.ndarray, row: int, code: int) -> int:
    return int(np.int64(np.int32(load32(recipes, 1024 * row + 4 * code))))


@helper
def _read_literals(data: np.ndarray, codes: int, count: int, depth: int, work: Workspace) -> None:
    """Every colour is written at the end of the list, and joins it if ``known`` then moves on."""
    recipes, addresses, colours, literals = work.recipes, work.addresses, work.listed, work.literals
    fill(colours, 0, 0, 4 * RECENT_COLOURS)
    extra, known, colour = codes + count, 4 * RECENT_COLOURS, 0
    for number in range(count):
        code, word = load8(data, codes + number), load32(data, extra)
        offset = (word & 255) * _recipe(recipes, _SCALE, code) + (known & _recipe(recipes, _RECENT, code))
        found = load32(view(load64(addresses, 8 * code) + offset, 4), 0)
        found += (word & _recipe(recipes, _WHOLE, code)) + _recipe(recipes, _CONSTANT, code)
        colour = found + (colour & _recipe(recipes, _BEFORE, code))
        store32(colours, known, colour)
        store32(literals, number * depth, colour)
        extra, known = extra + _recipe(recipes, _EXTRA, code), known + _recipe(recipes, _JOINS, code)


@helper
def _count_codes(data: np.ndarray, codes: int, count: int) -> tuple[Any, Any, Any]:
    """How many literals are steps, how many come from the palette, and how many are whole colours."""
    steps = short = new = np.int32(0)
    for number in range(count):
        code = load8(data, codes + number)
        steps, short = np.int32(steps + (code < FROM_PALETTE)), np.int32(short + (code < WHOLE_COLOUR))
        new = np.int32(new + (code == WHOLE_COLOUR))
    return steps, short - steps, new


@helper
def _repeat_pixel(pixels: np.ndarray, at: int, end: int, depth: int, spread: int) -> None:
    """Multiplying by ``spread`` repeats a pixel throughout a word, which holds two whole ones of three bytes."""
    pattern, step = (load32(pixels, at - depth) & (1 << 8 * depth) - 1) * spread, 6 if depth == 3 else 8
    while at < end:
        for part in range(12):
            store64(pixels, at + part * step, pattern)
        at += 12 * step


@helper
def _paint(
    data: np.ndarray, tokens: int, words: int, dictionary: np.ndarray, literal_bytes: int, geometry: Geometry,
    work: Workspace, output: int,
) -> bool:  # fmt: skip
    """Carry out the tokens. Places are in bytes; a copy moves a fixed number, of which later ones overwrite some.

    A token's kind of source cannot be predicted. So instead of branches there are masks, of all ones or all zeros,
    which come from shifting a difference's sign bit down; and ``a + (b - a & mask)`` is b where the mask is set.
    """
    depth, width, total = geometry.depth, geometry.width, geometry.depth * geometry.area
    pixels, literals, shifts = work.pixels, work.literals, work.listed
    spread = 0
    for bit in range(0, 64, 8 * depth):
        spread |= 1 << bit
    for number, distance in enumerate((width, 1, width - 1, width + 1, 2 * width)):
        store32(shifts, 4 * number, -distance * depth)
    fill(shifts, 4 * NEIGHBOURS, 0, 4 * REMEMBERED)  # a displacement of 0 is never valid
    frame_address, dictionary_address = np.int64(pixels.ctypes.data), np.int64(dictionary.ctypes.data) - total
    reach = total + len(dictionary) - MARGIN
    at, literal, known, word = 0, 0, NEIGHBOURS + REMEMBERED, HEADER + 2 * tokens
    last_word, fetched = word + 2 * words, 0
    for number in range(tokens):
        prefetch(output + fetched)
        prefetch(output + fetched + 64)
        fetched = min(fetched + 128, total - 128)
        token = load16(data, HEADER + 2 * number)
        count, code, length = token & 7, token >> 3 & 63, token >> 9
        copy(pixels, at, literals, literal, 32)
        if count == MANY_LITERALS:
            count, word = load16(data, word), word + 2
            if max(at, literal) + count * depth > total:
                return False
            for done in range(32, count * depth, 64):
                copy(pixels, at + done, literals, literal + done, 64)
        at, literal = at + count * depth, literal + count * depth

        # The list starts with the neighbours. A new displacement is always written at its end, and kept if `new` is 1.
        # The entry is `code` for a neighbour, `known` for a new one, and otherwise counts back from `known`.
        new = code >> 5
        store32(shifts, 4 * known, ((code & 31) << 16 | load16(data, word)) * depth - at)
        repeated = ~(code - NEIGHBOURS >> 8)
        entry = code + (known + NEIGHBOURS - 1 - 2 * code & repeated) + (code - NEIGHBOURS + 1 & -new)
        shift = int(np.int64(np.int32(load32(shifts, 4 * entry))))
        known, word = known + new, word + 2 * new
        if length == LONG_MATCH:
            length, word = load16(data, word), word + 2

        start, size = at + shift, length * depth
        outside = total - 1 - start >> 63  # the mask for a match in the dictionary
        if (at + size > total) | (word > last_word):
            return False
        # One sign bit tells if it starts before the frame, overruns the dictionary, or reads what is not yet written.
        if (start | reach - start - size & outside | -1 - shift & ~outside) < 0:
            if size:
                return False
            continue
        address = frame_address + (dictionary_address - frame_address & outside)
        source = view(address, len(pixels) + (reach + MARGIN - len(pixels) & outside))
        gap = min(-shift & 0xFFFFFFF, MARGIN)  # what may be copied at once; a shift forwards becomes huge
        if size <= gap:
            copy(pixels, at, source, start, 64)
            copy(pixels, at + 64, source, start + 64, 64)
        elif gap == depth:
            _repeat_pixel(pixels, at, at + size, depth, spread)
        else:
            done, gap = 0, min(gap, 64)
            while done < size:
                copy(pixels, at + done, source, start + done, 64)
                done += gap
        at += size
    return at == total and literal == literal_bytes and word == last_word


@helper
def _separate(pixels: np.ndarray, depth: int, area: int, out: np.ndarray, target: int) -> None:
    if depth == 1:
        copy(out, target, pixels, 0, area)
    elif depth == 2:
        for at in range(area):
            store8(out, target + at, load8(pixels, 2 * at))
            store8(out, target + area + at, load8(pixels, 2 * at + 1))
    else:
        for first in range(0, area, 32):
            at = min(first, area - 32)
            if depth == 3:
                separate3(out, target + at, area, pixels, 3 * at)
            else:
                separate4(out, target + at, area, pixels, 4 * at)


@helper
def _decode_steps(plan: np.ndarray, blocks: np.ndarray, out: np.ndarray, scratch: np.ndarray, settings: Any) -> bool:
    depth, width, area, recipes, steps = settings
    addresses, rest, room = scratch[:_ADDRESS_BYTES], scratch[_ADDRESS_BYTES:], depth * area + MARGIN
    pixels, literals, listed = rest[:room], rest[room : 2 * room], rest[2 * room :]
    geometry, work = Geometry(depth, width, area), Workspace(recipes, steps, addresses, pixels, literals, listed)
    for code in range(256):  # where each code's word lies. That of a whole colour is the zero after the steps.
        recent = np.int64(listed.ctypes.data) + 4 * (WHOLE_COLOUR - code)
        fixed = np.int64(steps.ctypes.data) + 1024 * (code == WHOLE_COLOUR)
        store64(addresses, 8 * code, recent if code > WHOLE_COLOUR else fixed)
    for step in range(len(plan)):
        if carry_out_plain(plan, step, blocks, out):
            continue
        for ahead in range(step + 1, min(step + 3, len(plan))):
            if plan[ahead, STEP_OPERATION] == DECODE:
                following, length = step_bytes(plan, ahead, blocks)
                for line in range(0, min(length, 2048), 64):
                    prefetch(following + line)
                break
        source, size = step_bytes(plan, step, blocks)
        if size < HEADER:
            return False
        data, dictionary = view(source, size + 8), block(blocks, plan[step, STEP_CONTEXT], USED)
        tokens, words = load32(data, 0) & 0xFFFFFF, load32(data, 3) & 0xFFFFFF
        count, palette = load32(data, 6) & 0xFFFFFF, load32(data, 9) & 0xFFFFFF
        codes = HEADER + 2 * (tokens + words)
        if max(tokens, count) > area or codes + count > size:
            return False
        if palette == PLAIN_LITERALS:
            if codes + count * depth != size:
                return False
            copy(literals, 0, data, codes, count * depth)
        else:
            stepped, looked_up, whole = _count_codes(data, codes, count)
            if codes + count + stepped + looked_up + whole * depth != size:
                return False
            if looked_up and (palette + PALETTE_SIZE) * depth + MARGIN > len(dictionary):
                return False
            for page in range(WHOLE_COLOUR - FROM_PALETTE):
                first = np.int64(dictionary.ctypes.data) + (palette + 256 * page) * depth
                store64(addresses, 8 * (FROM_PALETTE + page), first)
            _read_literals(data, codes, count, depth, work)
        if not _paint(
            data,
            tokens,
            words,
            dictionary,
            count * depth,
            geometry,
            work,
            np.int64(out.ctypes.data) + plan[step, STEP_TARGET],
        ):
            return False
        _separate(pixels, depth, area, out, plan[step, STEP_TARGET])
    return True


@kernel
def _decode_all(
    plan: np.ndarray, blocks: np.ndarray, out: np.ndarray, team: np.ndarray, scratch: np.ndarray, settings: Any
) -> bool:
    return share(_decode_steps, plan, blocks, out, team, scratch, settings)


@helper
def _date_bytes(dates: np.ndarray, start: int, size: int, date: int) -> None:
    for at in range(max(start, 0), min(start + size, len(dates))):
        dates[at] = min(dates[at], date)


@kernel
def date_pixels(
    data: np.ndarray, records: np.ndarray, dates: np.ndarray, depth: int, area: int, shifts: np.ndarray
) -> None:
    """Follow the tokens without painting, and date what they copy from the dictionary. ``shifts`` is a ring."""
    for record in range(len(records)):
        start, stop, date = records[record, 0], records[record, 1], records[record, 3]
        if stop - start < HEADER:
            continue
        tokens, palette = load32(data, start) & 0xFFFFFF, load32(data, start + 9) & 0xFFFFFF
        if palette * depth < len(dates) and date < dates[palette * depth]:
            _date_bytes(dates, palette * depth, PALETTE_SIZE * depth, date)
        word, at, known = start + HEADER + 2 * tokens, 0, 0
        for number in range(tokens):
            if word > stop:  # damaged; the padding after the records covers one token's words
                break
            token = load16(data, start + HEADER + 2 * number)
            count, source, length = token & 7, token >> 3 & 63, token >> 9
            if count == MANY_LITERALS:
                count, word = load16(data, word), word + 2
            at += count
            if source >= NEW_SOURCE:
                shifts[known % len(shifts)] = ((source - NEW_SOURCE) << 16) + load16(data, word) - at
                known, word, source = known + 1, word + 2, NEIGHBOURS  # which is now the latest
            if length == LONG_MATCH:
                length, word = load16(data, word), word + 2
            if source >= NEIGHBOURS:
                place = at + shifts[(known - 1 - (source - NEIGHBOURS)) % len(shifts)]
                _date_bytes(dates, (place - area) * depth, length * depth, date)
            at += length
