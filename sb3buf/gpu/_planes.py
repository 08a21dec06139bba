"""``planes`` on the device. Running sums find each part of the record, and then a thread goes down each column.

The work space has a note for each group of 8 pixels, and then the codes, a byte each. A note packs the group's mask of
listed pixels, its two flags, and how many pixels are listed before it.
"""

import numpy as np

from sb3buf.codecs.contract import FrameType
from sb3buf.gpu._blockwise import divide, own_share, read
from sb3buf.gpu._jobs import AREA, CODED_ITEMSIZE, COLUMNS, HEIGHT, WIDTH
from sb3buf.gpu._runtime import THREADS, cuda, device_function, view, wide

_FULL, _KEYED, _BEFORE_AT = 1 << 8, 1 << 9, 10
_KEY_BYTES, _KEY_MARGIN = 4, 64
_NIBBLE_TO_BYTES, _EACH_BYTE = 0x00204081, 0x01010101


def work_bytes(frame: FrameType, longest: int) -> int:
    height, width = (1, *frame.shape)[-2:]
    area = height * width
    return (area + -area % 64) * (1 + frame.nbytes // area)


@device_function
def _running_sum(number: int, sums: np.ndarray) -> tuple[int, int]:
    """The sum of the numbers of the threads before this one, and that of all. ``sums`` is shared memory."""
    thread, reach, total = cuda.threadIdx.x, 1, number
    sums[thread] = total
    cuda.syncthreads()
    while reach < THREADS:
        if thread >= reach:
            total += sums[thread - reach]
        cuda.syncthreads()
        sums[thread], reach = total, 2 * reach
        cuda.syncthreads()
    whole = sums[THREADS - 1]
    cuda.syncthreads()
    return total - number, whole


@device_function
def _bits(number: int) -> int:
    return wide(cuda.popc(np.uint32(number)))


@device_function
def _is_present(record: np.ndarray, chunk: int) -> int:
    return read(record, _KEY_BYTES + (chunk >> 3)) >> (chunk & 7) & 1


@device_function
def _take_notes(record: np.ndarray, notes: np.ndarray, sums: np.ndarray) -> tuple[int, int, bool]:
    """Returns where the widths start, how many pixels are listed, and whether this thread's masks are valid."""
    chunks = len(notes) >> 3
    first, end = own_share(chunks)
    present = 0
    for chunk in range(first, end):
        present += _is_present(record, chunk)
    before, total = _running_sum(present, sums)
    start = _KEY_BYTES + (chunks + 7 >> 3)
    flags, start, masks = start + 3 * before, start + 3 * total, 0
    for number in range(present):
        masks += _bits(read(record, flags + 3 * number + 1))
    before, total = _running_sum(masks, sums)

    at, listed, whole = start + before, 0, True
    for chunk in range(first, end):
        keyed, masked, full = 255, 0, 0
        if _is_present(record, chunk):
            keyed, masked, full = read(record, flags), read(record, flags + 1), read(record, flags + 2)
            flags += 3
        for group in range(8):
            is_full = full >> group & 1
            mask = 255 * is_full
            if masked >> group & 1:
                mask, at = read(record, at), at + 1
            if is_full > mask & 1:  # there is no error to repeat
                whole = False
            notes[8 * chunk + group] = mask | _FULL * is_full | _KEYED * (keyed >> group & 1) | listed << _BEFORE_AT
            listed += _bits(mask)
    before, listed = _running_sum(listed, sums)
    for group in range(8 * first, 8 * end):
        notes[group] += before << _BEFORE_AT
    return start + total, listed, whole


@device_function
def _width(record: np.ndarray, start: int, bundle: int) -> int:
    return read(record, start + (bundle >> 3 << 2) + (bundle & 3)) >> (bundle & 4) & 15


@device_function
def _unpack(record: np.ndarray, start: int, codes: np.ndarray, sums: np.ndarray) -> bool:
    """Turn bit planes into codes, four to a word, and say whether they end where the record does."""
    bundles = len(codes) >> 1
    first, end = own_share(bundles)
    length = 0
    for bundle in range(first, end):
        length += _width(record, start, bundle)
    before, total = _running_sum(length, sums)
    at, whole = start + (bundles >> 1) + before, start + (bundles >> 1) + total == len(record)
    for bundle in range(first, end):
        width, low, high = _width(record, start, bundle), 0, 0
        for bit in range(min(width, 8)):
            plane = read(record, at + bit)
            low |= ((plane & 15) * _NIBBLE_TO_BYTES & _EACH_BYTE) << bit
            high |= ((plane >> 4) * _NIBBLE_TO_BYTES & _EACH_BYTE) << bit
        codes[2 * bundle], codes[2 * bundle + 1], at, whole = low, high, at + width, whole and width <= 8
    return whole


@device_function
def _error(codes: np.ndarray, at: int) -> int:
    code = wide(codes[at])
    return code >> 1 ^ -(code & 1)


@device_function
def decode(record: np.ndarray, context: int, context_bytes: int, canvas: int, work: int, settings: np.ndarray) -> bool:
    area, width, itemsize = settings[AREA], settings[COLUMNS], settings[CODED_ITEMSIZE]
    frame = view(canvas, settings[HEIGHT] * settings[WIDTH], np.uint8)
    planes, notes = divide(len(frame), area)[0], view(work, area + 63 >> 6 << 3, np.int64)
    key = read(record, 0) | read(record, 1) << 8 | read(record, 2) << 16 | read(record, 3) << 24
    if key and key + len(frame) + _KEY_MARGIN > context_bytes:
        return False
    sums = cuda.shared.array(THREADS, np.int64)
    start, listed, whole = _take_notes(record, notes, sums)
    room, work = listed + 63 & -64, work + 8 * len(notes)
    whole &= _unpack(record, start, view(work, planes * room >> 2, np.uint32), sums)
    if cuda.syncthreads_or(np.int32(not whole)):
        return False

    keys, codes = view(context + key, len(frame) if key else 0, np.uint8), view(work, planes * room, np.uint8)
    colour = itemsize == 1 and 3 <= planes <= 4
    for column in range(cuda.threadIdx.x, planes * width, THREADS):
        plane, x = divide(column, width)
        channel, byte = divide(plane, itemsize)
        value, adds_green = 0, colour and not plane & ~2
        for pixel in range(x, area, width):
            note, place = notes[pixel >> 3], pixel & 7
            if note & _KEYED:
                value = read(keys, plane * area + pixel)
            if note & (_FULL | 1 << place):
                rank = (note >> _BEFORE_AT) + _bits(note & (2 << place) - 1) - 1
                value += _error(codes, plane * room + rank) + (_error(codes, room + rank) if adds_green else 0)
            frame[(channel * area + pixel) * itemsize + byte] = value & 255
    return True
