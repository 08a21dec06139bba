"""``tiles`` on the device. The threads find the last token for each position at once, then paint a tile each.

A token has a position in its low ``bits``, and a tile's number within the current page above them. One whose position
is all ones turns the page instead. docs/format.md has the details.
"""

import numpy as np

from sb3buf._kernels.jit import Bytes, Table
from sb3buf.gpu._blockwise import any_thread, divide, own_stretch, own_turns, read
from sb3buf.gpu._jobs import HEIGHT, WIDTH
from sb3buf.gpu._runtime import THREADS, cuda, device_function, view, wide
from sb3buf.gpu.support import SIMULATED

_WINDOW = 256 if SIMULATED else 2048  # positions in shared memory at a time
_TILE = 16  # bytes, in four rows


@device_function
def decode(  # noqa: C901  # its phases share many values, and barriers part them
    record: Bytes, context: int, context_bytes: int, canvas: int, work: int, settings: Table
) -> bool:
    latest = cuda.shared.array(_WINDOW, np.int32)  # twice the number of a position's last token, plus its page
    height = settings[HEIGHT]
    width = settings[WIDTH]
    across = (width + 3) >> 2
    positions = ((height + 3) >> 2) * across
    size, bits = (3, 9) if positions < 512 else (4, 16)  # a token's bytes, and the bits of its position
    position_mask = (1 << bits) - 1
    tokens = divide(len(record), size)[0]
    if not tokens:
        return False

    # The first token names the backdrop, which has a tile for each position that no other token names.
    backdrop_start = _TILE * _token(record, 0, size)
    if backdrop_start + 2 * positions > context_bytes:
        return False
    backdrop = view(context + backdrop_start, positions, np.uint16)
    first, end = own_stretch(tokens)
    first = max(first, 1)
    first_page = _page_before(record, first, end, size, bits)

    is_whole = True
    for window in range(0, positions, _WINDOW):
        count = min(positions - window, _WINDOW)
        for i in own_turns(count):
            latest[i] = 0
        cuda.syncthreads()

        page = first_page
        for number in range(first, end):
            token = _token(record, number, size)
            position = token & position_mask
            if position == position_mask:
                page = (token >> bits) & 1
            elif position >= positions:
                is_whole = False
            elif window <= position < window + count:
                cuda.atomic.max(latest, position - window, np.int32(2 * number + page))
        cuda.syncthreads()

        for i in own_turns(count):
            last = wide(latest[i])
            if last:
                tile = _token(record, last >> 1, size) >> bits
                tile |= (last & 1) << 15
            else:
                tile = read(backdrop, window + i)
            row, column = divide(window + i, across)
            if _TILE * tile + _TILE <= context_bytes:
                # The last row and column of tiles overlap those before, where the sides are no multiples of four.
                corner = min(4 * row, height - 4) * width + min(4 * column, width - 4)
                _paint(context + _TILE * tile, canvas, height, width, corner)
            else:
                is_whole = False
    return is_whole


@device_function
def _token(record: Bytes, number: int, size: int) -> int:
    at = number * size
    token = wide(record[at]) | wide(record[at + 1]) << 8 | wide(record[at + 2]) << 16
    if size == 4:
        token |= wide(record[at + 3]) << 24
    return token


@device_function
def _page_before(record: Bytes, first: int, end: int, size: int, bits: int) -> int:
    """The page on which this thread's tokens, from ``first`` to ``end``, start."""
    last_pages = cuda.shared.array(THREADS, np.int32)  # the last that each thread's tokens turn to, or -1
    page = -1
    for number in range(first, end):
        token = _token(record, number, size)
        if not ~token & ((1 << bits) - 1):
            page = (token >> bits) & 1
    last_pages[cuda.threadIdx.x] = page
    if any_thread(page >= 0):
        for thread in range(cuda.threadIdx.x - 1, -1, -1):
            if last_pages[thread] >= 0:
                return wide(last_pages[thread])
    return 0


@device_function
def _paint(tile: int, canvas: int, height: int, width: int, corner: int) -> None:
    """Copy the tile at an address to the canvas, where its top left byte is number ``corner``."""
    if width & 3:
        pixels = view(tile, _TILE, np.uint8)
        frame = view(canvas, height * width, np.uint8)
        for i in range(_TILE):
            frame[corner + (i >> 2) * width + (i & 3)] = pixels[i]
    else:  # each row is one word, and neighbouring threads write neighbouring words
        words = view(canvas, height * width >> 2, np.uint32)
        source = view(tile, 4, np.uint32)
        rows = source[0], source[1], source[2], source[3]  # all are loaded first, so that none waits for a store
        for y in range(4):
            words[(corner >> 2) + y * (width >> 2)] = rows[y]
