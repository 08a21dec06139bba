"""``tiles`` on the device. The threads find the last token for each position at once, then paint a tile each."""

import numpy as np

from sb3buf.codecs.contract import FrameType
from sb3buf.gpu._blockwise import divide, own_share, read
from sb3buf.gpu._jobs import HEIGHT, WIDTH
from sb3buf.gpu._runtime import THREADS, cuda, device_function, view, wide
from sb3buf.gpu.support import SIMULATED

_WINDOW = 256 if SIMULATED else 2048  # positions in shared memory at a time


def work_bytes(frame: FrameType, longest: int) -> int:
    return 0


@device_function
def _token(record: np.ndarray, number: int, size: int) -> int:
    at = number * size
    low = wide(record[at]) | wide(record[at + 1]) << 8 | wide(record[at + 2]) << 16
    return low | wide(record[at + 3]) << 24 if size == 4 else low


@device_function
def _page_before(record: np.ndarray, first: int, end: int, size: int, bits: int) -> int:
    """The page on which this thread's tokens start."""
    pages = cuda.shared.array(THREADS, np.int32)
    last = -1
    for number in range(first, end):
        token = _token(record, number, size)
        if not ~token & (1 << bits) - 1:
            last = token >> bits & 1
    pages[cuda.threadIdx.x] = last
    if cuda.syncthreads_or(np.int32(last >= 0)):
        for thread in range(cuda.threadIdx.x - 1, -1, -1):
            if pages[thread] >= 0:
                return wide(pages[thread])
    return 0


@device_function
def _paint(tile: int, canvas: int, height: int, width: int, corner: int) -> None:
    if width & 3:
        pixels, frame = view(tile, 16, np.uint8), view(canvas, height * width, np.uint8)
        for i in range(16):
            frame[corner + (i >> 2) * width + (i & 3)] = pixels[i]
    else:  # neighbouring threads write neighbouring words
        rows, words = view(tile, 4, np.uint32), view(canvas, height * width >> 2, np.uint32)
        first, second, third, fourth = rows[0], rows[1], rows[2], rows[3]  # so that no load waits for a store
        at, step = corner >> 2, width >> 2
        words[at], words[at + step], words[at + 2 * step], words[at + 3 * step] = first, second, third, fourth


@device_function
def decode(record: np.ndarray, context: int, context_bytes: int, canvas: int, work: int, settings: np.ndarray) -> bool:
    latest = cuda.shared.array(_WINDOW, np.int32)  # twice the number of a position's last token, plus its page
    height, width = settings[HEIGHT], settings[WIDTH]
    across = width + 3 >> 2
    positions = (height + 3 >> 2) * across
    size, bits = (3, 9) if positions < 512 else (4, 16)
    tokens, page_position = divide(len(record), size)[0], (1 << bits) - 1
    if not tokens or 16 * _token(record, 0, size) + 2 * positions > context_bytes:
        return False
    backdrop = view(context + 16 * _token(record, 0, size), positions, np.uint16)
    first, end = own_share(tokens)
    first, whole = max(first, 1), True
    first_page = _page_before(record, first, end, size, bits)

    for window in range(0, positions, _WINDOW):
        count, page = min(positions - window, _WINDOW), first_page
        for i in range(cuda.threadIdx.x, count, THREADS):
            latest[i] = 0
        cuda.syncthreads()
        for number in range(first, end):
            token = _token(record, number, size)
            position = token & page_position
            if position == page_position:
                page = token >> bits & 1
            elif position >= positions:
                whole = False
            elif window <= position < window + count:
                cuda.atomic.max(latest, position - window, np.int32(2 * number + page))
        cuda.syncthreads()
        for i in range(cuda.threadIdx.x, count, THREADS):
            last = wide(latest[i])
            tile = _token(record, last >> 1, size) >> bits | (last & 1) << 15 if last else read(backdrop, window + i)
            row, column = divide(window + i, across)
            if 16 * tile + 16 <= context_bytes:
                corner = min(4 * row, height - 4) * width + min(4 * column, width - 4)
                _paint(context + 16 * tile, canvas, height, width, corner)
            else:
                whole = False
    return whole
