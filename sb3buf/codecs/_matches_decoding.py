"""Decodes ``matches`` records: first the literals, then the tokens into whole pixels, then those into planes."""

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
from sb3buf._kernels.words import (
    copy,
    fill,
    load8,
    load16,
    load32,
    prefetch,
    separate3,
    separate4,
    store8,
    store32,
    store64,
    view,
)
from sb3buf.codecs._matches_format import (
    FROM_PALETTE,
    HEADER,
    LONG_MATCH,
    MANY_LITERALS,
    MARGIN,
    NEIGHBOURS,
    NO_PALETTE,
    PALETTE_SIZE,
    PLAIN_LITERALS,
    RECENT_COLOURS,
    REMEMBERED,
    WHOLE_COLOUR,
)

_LISTS = 2048  # room in the list of colours, or of displacements, for more than one entry a pixel


def scratch(depth: int, area: int) -> tuple[np.ndarray, ...]:
    """The arrays that ``decode_all`` works in: pixels, literals, and a list."""
    return tuple(np.empty(size, np.uint8) for size in (depth * area + MARGIN, depth * area + MARGIN, 4 * area + _LISTS))


@helper
def _read_literals(
    data: np.ndarray, codes: int, count: int, size: int, palette: np.ndarray, has_palette: bool, depth: int,
    colours: np.ndarray, literals: np.ndarray,
) -> bool:  # fmt: skip
    """Masks choose among the four kinds of code, since no branch could be predicted."""
    fill(colours, 0, 0, 4 * RECENT_COLOURS)
    extra, known, colour, used_palette = codes + count, 4 * RECENT_COLOURS, 0, 0
    slot_size = depth * has_palette
    for number in range(count):
        code, word = load8(data, codes + number), load32(data, min(extra, size))
        stepped, short, new = code - FROM_PALETTE >> 8, code - WHOLE_COLOUR >> 8, code - WHOLE_COLOUR - 1 >> 8
        step = (code - 32) * 0x010101 + (word & 15) + ((word & 240) << 12) - 0x080008
        listed = load32(palette, ((code & 15) << 8 | word & 255) * slot_size)
        recent = load32(colours, known + 4 * (WHOLE_COLOUR - code))
        other = listed & (short ^ stepped) | word & (new ^ short) | recent & ~new
        colour = (colour + step) & stepped | other
        store32(colours, known, colour)
        store32(literals, number * depth, colour)
        extra, known = extra - short + (depth & (new ^ short)), known + (4 & new)
        used_palette |= short ^ stepped
    return extra == size and (has_palette or not used_palette)


@helper
def _repeat_pixel(pixels: np.ndarray, at: int, end: int, depth: int, spread: int) -> None:
    pattern, step = (load32(pixels, at - depth) & (1 << 8 * depth) - 1) * spread, 6 if depth == 3 else 8
    while at < end:
        for part in range(12):
            store64(pixels, at + part * step, pattern)
        at += 12 * step


@helper
def _paint(
    data: np.ndarray, tokens: int, words: int, dictionary: np.ndarray, literals: np.ndarray, literal_bytes: int,
    depth: int, width: int, total: int, shifts: np.ndarray, pixels: np.ndarray,
) -> bool:  # fmt: skip
    """Carry out the tokens. Places are in bytes; a copy moves a fixed number, of which later ones overwrite some."""
    spread = 0
    for bit in range(0, 64, 8 * depth):
        spread |= 1 << bit
    for number, distance in enumerate((width, 1, width - 1, width + 1, 2 * width)):
        store32(shifts, 4 * number, -distance * depth)
    fill(shifts, 4 * NEIGHBOURS, 0, 4 * REMEMBERED)  # a displacement of 0 is never valid
    frame_address, dictionary_address = np.int64(pixels.ctypes.data), np.int64(dictionary.ctypes.data) - total
    reach = total + len(dictionary) - MARGIN
    at, literal, known, word = 0, 0, NEIGHBOURS + REMEMBERED, HEADER + 2 * tokens
    last_word = word + 2 * words
    for number in range(tokens):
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

        new = code >> 5
        store32(shifts, 4 * known, ((code & 31) << 16 | load16(data, word)) * depth - at)
        repeated = ~(code - NEIGHBOURS >> 8)
        entry = code + (known + NEIGHBOURS - 1 - 2 * code & repeated) + (code - NEIGHBOURS + 1 & -new)
        shift = np.int64(np.int32(load32(shifts, 4 * entry)))
        known, word = known + new, word + 2 * new
        if length == LONG_MATCH:
            length, word = load16(data, word), word + 2

        start, size = at + shift, length * depth
        outside = total - 1 - start >> 63
        if (at + size > total) | (word > last_word):
            return False
        if (start | reach - start - size & outside | -1 - shift & ~outside) < 0:
            if size:
                return False
            continue
        address = frame_address + (dictionary_address - frame_address & outside)
        source, gap = (
            view(address, len(pixels) + (reach + MARGIN - len(pixels) & outside)),
            min(-shift & 0xFFFFFFF, MARGIN),
        )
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


@kernel
def decode_all(
    plan: np.ndarray, blocks: np.ndarray, out: np.ndarray, depth: int, width: int, area: int,
    pixels: np.ndarray, literals: np.ndarray, listed: np.ndarray,
) -> bool:  # fmt: skip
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
            has_palette = palette != NO_PALETTE
            if has_palette and (palette + PALETTE_SIZE) * depth + MARGIN > len(dictionary):
                return False
            address = np.int64(dictionary.ctypes.data) + palette * depth if has_palette else source
            table = view(address, PALETTE_SIZE * depth * has_palette + 4)
            if not _read_literals(data, codes, count, size, table, has_palette, depth, listed, literals):
                return False
        if not _paint(
            data, tokens, words, dictionary, literals, count * depth, depth, width, depth * area, listed, pixels
        ):
            return False
        _separate(pixels, depth, area, out, plan[step, STEP_TARGET])
    return True
