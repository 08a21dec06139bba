"""How ``tiles`` replays tokens into a map, and paints the frame from that."""

import numpy as np

from sb3buf._kernels.jit import Bytes, Table, helper, kernel
from sb3buf._kernels.tables import (
    DECODE,
    PADDING,
    STEP_CONTEXT,
    STEP_OPERATION,
    STEP_TARGET,
    USED,
    block,
    carry_out_plain,
    step_bytes,
)
from sb3buf._kernels.words import (
    CACHE_LINE,
    address_of,
    copy,
    get,
    load16,
    load32,
    move,
    prefetch,
    store16,
    transpose_words,
    view,
)
from sb3buf.codecs.tiles._format import LONG_TOKENS, SECOND_PAGE, SHORT_TOKENS, TILE, TokenFormat


# Each format of token has a kernel of its own, since the loops are faster where its sizes are constants.
@kernel
def decode_short_tokens(plan: Table, blocks: Table, out: Bytes, ids: Bytes, settings: Table) -> bool:
    return _decode_steps(plan, blocks, out, ids, settings, SHORT_TOKENS)


@kernel
def decode_long_tokens(plan: Table, blocks: Table, out: Bytes, ids: Bytes, settings: Table) -> bool:
    return _decode_steps(plan, blocks, out, ids, settings, LONG_TOKENS)


@helper
def _decode_steps(plan: Table, blocks: Table, out: Bytes, ids: Bytes, settings: Table, tokens: TokenFormat) -> bool:
    """Carry out a plan, or return False at a damaged record. ``ids`` has room for a map, of 16 bits a position."""
    frame_size, width = settings[:2]
    corners = settings[2:]
    positions = len(corners)
    last_source = last_count = last_target = page = 0
    for step in range(len(plan)):
        if carry_out_plain(plan, step, blocks, out):
            continue
        source, size = step_bytes(plan, step, blocks)
        record = view(source, size + PADDING)
        count = size // tokens.size
        dictionary = block(blocks, plan[step, STEP_CONTEXT], USED)
        entries = len(dictionary) // TILE
        target = plan[step, STEP_TARGET]

        if source == last_source and 0 <= count - last_count < positions // 2:
            # The frame comes a few tokens after the last one, as it does in a stack. So paint those over a copy.
            copy(out, target, out, last_target, frame_size)
            for number in range(last_count, count):
                position, tile, page = _read_token(record, number, tokens, page)
                if position < positions and tile < entries:
                    _paint_tile(dictionary, tile, out, target + get(corners, position), width)
                elif position != tokens.page_position:
                    return False
        else:
            backdrop = _token_at(record, 0, tokens) * TILE
            if not count or backdrop + 2 * positions > len(dictionary):
                return False
            copy(ids, 0, dictionary, backdrop, 2 * positions)
            page = _replay(record, count, tokens, ids, entries)
            _fetch_ahead(plan, step, blocks, tokens, dictionary, page)
            if _highest_id(ids, positions) >= entries:
                return False
            _paint_frame(dictionary, ids, corners, width, out, target)
        last_source = source
        last_count = count
        last_target = target
    return True


@helper
def _token_at(record: Bytes, number: int, tokens: TokenFormat) -> int:
    mask = (1 << 8 * tokens.size) - 1
    return load32(record, number * tokens.size) & mask


@helper
def _read_token(record: Bytes, number: int, tokens: TokenFormat, page: int) -> tuple[int, int, int]:
    """A token's position, its tile's id, and the page after it, which is 0 or SECOND_PAGE."""
    token = _token_at(record, number, tokens)
    position = token & tokens.page_position
    tile = token >> tokens.position_bits
    if position == tokens.page_position:
        page = (tile & 1) * SECOND_PAGE
    return position, tile | page, page


@helper
def _replay(record: Bytes, count: int, tokens: TokenFormat, ids: Bytes, entries: int) -> int:
    """Apply the tokens after a keyframe's first to the map, and return the page on which they end."""
    if tokens.size == 3 and entries <= SECOND_PAGE:
        # Ignoring pages is half the work. A token that turns one after all overwrites this mark, which no id equals.
        mark = 2 * tokens.page_position
        store16(ids, mark, SECOND_PAGE)
        for number in range(1, count):
            position = load16(record, 3 * number) & tokens.page_position
            tile = load16(record, 3 * number + 1) >> 1  # the token's bits 9 to 23
            store16(ids, 2 * position, tile)
        if load16(ids, mark) == SECOND_PAGE:
            return 0
    page = 0
    for number in range(1, count):
        position, tile, page = _read_token(record, number, tokens, page)
        store16(ids, 2 * position, tile)
    return page


@helper
def _highest_id(ids: Bytes, positions: int) -> np.uint16:
    highest = np.uint16(0)  # so that a vector holds many
    for position in range(positions):
        highest = max(highest, np.uint16(load16(ids, 2 * position)))
    return highest


@helper
def _fetch_ahead(plan: Table, step: int, blocks: Table, tokens: TokenFormat, dictionary: Bytes, page: int) -> None:
    """Have the tiles of the following deltas, and the next keyframe's tokens, arrive while this frame is painted."""
    source, size = step_bytes(plan, step, blocks)
    reach = size
    for ahead in range(step + 1, min(step + 10, len(plan))):
        if plan[ahead, STEP_OPERATION] == DECODE:
            next_source, next_size = step_bytes(plan, ahead, blocks)
            if next_source != source:
                for line in range(0, next_size + 512, CACHE_LINE):
                    prefetch(next_source + line)
                break
            reach = max(reach, next_size)
    record = view(source, reach + PADDING)
    for number in range(size // tokens.size, reach // tokens.size):
        _, tile, page = _read_token(record, number, tokens, page)
        prefetch(address_of(dictionary) + tile * TILE)


@helper
def _paint_frame(dictionary: Bytes, ids: Bytes, corners: Table, width: int, out: Bytes, target: int) -> None:
    """Paint a map's tiles: four at a time, and then the rest of each row."""
    across = (width + 3) // 4
    in_fours = width // 16 * 4
    for first in range(0, len(corners), across):
        row = target + get(corners, first)
        for column in range(0, in_fours, 4):
            at = 2 * (first + column)
            a = load16(ids, at) * TILE
            b = load16(ids, at + 2) * TILE
            c = load16(ids, at + 4) * TILE
            d = load16(ids, at + 6) * TILE
            transpose_words(out, row + 4 * column, width, dictionary, a, b, c, d)
        for position in range(first + in_fours, first + across):
            _paint_tile(dictionary, load16(ids, 2 * position), out, target + get(corners, position), width)


@helper
def _paint_tile(dictionary: Bytes, tile: int, out: Bytes, corner: int, width: int) -> None:
    for y in range(4):
        move(out, corner + y * width, dictionary, tile * TILE + 4 * y, 4)
