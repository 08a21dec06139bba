"""``planes`` on the device. Running sums find each part of the record, and then a thread goes down each column.

The work space has a note for each group of 8 pixels, and then the codes of the errors, a byte each. A note packs the
group's mask of listed pixels, its two flags, and how many pixels are listed before it. docs/format.md explains the
record, with its chunks, groups and bundles.
"""

import numpy as np

from sb3buf._kernels.jit import Bytes, Table
from sb3buf.codecs.contract import FrameType
from sb3buf.gpu._blockwise import any_thread, divide, own_stretch, own_turns, read
from sb3buf.gpu._jobs import AREA, CODED_ITEMSIZE, COLUMNS, HEIGHT, WIDTH
from sb3buf.gpu._runtime import THREADS, cuda, device_function, view, wide

# The bits of a note, above its mask.
_FULL = 1 << 8
_KEYED = 1 << 9
_BEFORE_AT = 10

_KEY_BYTES = 4  # a record starts with the place of its key frame in the context, or 0
_KEY_MARGIN = 64


def work_bytes(frame: FrameType, longest_record: int) -> int:
    whole_chunks = frame.area + -frame.area % 64
    return whole_chunks * (1 + frame.nbytes // frame.area)


@device_function
def decode(record: Bytes, context: int, context_bytes: int, canvas: int, work: int, settings: Table) -> bool:
    area = settings[AREA]
    width = settings[COLUMNS]
    itemsize = settings[CODED_ITEMSIZE]
    frame = view(canvas, settings[HEIGHT] * settings[WIDTH], np.uint8)
    planes = divide(len(frame), area)[0]  # of bytes, so a channel of wider values has several
    key_start = read(record, 0) | read(record, 1) << 8 | read(record, 2) << 16 | read(record, 3) << 24
    if key_start and key_start + len(frame) + _KEY_MARGIN > context_bytes:
        return False

    sums = cuda.shared.array(THREADS, np.int64)
    chunks = (area + 63) >> 6
    notes = view(work, 8 * chunks, np.int64)
    widths_start, listed, is_whole = _take_notes(record, notes, sums)
    codes_at = work + 8 * len(notes)
    room = (listed + 63) & -64  # for each plane's codes
    is_whole &= _unpack(record, widths_start, view(codes_at, planes * room >> 2, np.uint32), sums)
    if any_thread(not is_whole):
        return False

    key_bytes = len(frame) if key_start else 0
    key = view(context + key_start, key_bytes, np.uint8)
    codes = view(codes_at, planes * room, np.uint8)
    is_colour = itemsize == 1 and 3 <= planes <= 4
    for column in own_turns(planes * width):
        plane, x = divide(column, width)
        channel, byte = divide(plane, itemsize)
        adds_green = is_colour and not plane & ~2  # red and blue, which are planes 0 and 2
        value = 0
        for pixel in range(x, area, width):
            note = notes[pixel >> 3]
            place = pixel & 7
            if note & _KEYED:
                value = read(key, plane * area + pixel)
            if note & (_FULL | 1 << place):
                # The error is that of the last listed pixel up to this one.
                rank = (note >> _BEFORE_AT) + _count_bits(note & ((2 << place) - 1)) - 1
                value += _error(codes, plane * room + rank)
                if adds_green:
                    value += _error(codes, room + rank)
            frame[(channel * area + pixel) * itemsize + byte] = value & 255
    return True


@device_function
def _take_notes(record: Bytes, notes: Table, sums: Table) -> tuple[int, int, bool]:
    """Fill in the notes. Returns where the widths start, how many pixels are listed, and if the masks are valid."""
    chunks = len(notes) >> 3
    first, end = own_stretch(chunks)

    # After a bit for each chunk come three bytes of flags for each one that is present, and then the masks.
    present = 0
    for chunk in range(first, end):
        present += _is_present(record, chunk)
    present_before, all_present = _running_sum(present, sums)
    flags_start = _KEY_BYTES + ((chunks + 7) >> 3)
    flags_at = flags_start + 3 * present_before
    masks_start = flags_start + 3 * all_present
    masks = 0
    for number in range(present):
        masks += _count_bits(read(record, flags_at + 3 * number + 1))
    masks_before, all_masks = _running_sum(masks, sums)

    mask_at = masks_start + masks_before
    listed = 0
    is_whole = True
    for chunk in range(first, end):
        keyed = 255  # each of these has a bit for each group
        masked = full = 0
        if _is_present(record, chunk):
            keyed = read(record, flags_at)
            masked = read(record, flags_at + 1)
            full = read(record, flags_at + 2)
            flags_at += 3
        for group in range(8):
            full_bit = (full >> group) & 1
            keyed_bit = (keyed >> group) & 1
            mask = 255 * full_bit
            if (masked >> group) & 1:
                mask = read(record, mask_at)
                mask_at += 1
            if full_bit > mask & 1:  # there is no error to repeat
                is_whole = False
            notes[8 * chunk + group] = mask | _FULL * full_bit | _KEYED * keyed_bit | listed << _BEFORE_AT
            listed += _count_bits(mask)

    listed_before, all_listed = _running_sum(listed, sums)
    for group in range(8 * first, 8 * end):
        notes[group] += listed_before << _BEFORE_AT
    return masks_start + all_masks, all_listed, is_whole


@device_function
def _unpack(record: Bytes, widths_start: int, codes: np.ndarray, sums: Table) -> bool:
    """Turn bit planes into codes, four to a word, and say whether they end where the record does."""
    bundles = len(codes) >> 1
    first, end = own_stretch(bundles)
    length = 0
    for bundle in range(first, end):
        length += _width(record, widths_start, bundle)
    length_before, whole_length = _running_sum(length, sums)

    bits_start = widths_start + (bundles >> 1)
    is_whole = bits_start + whole_length == len(record)
    at = bits_start + length_before
    for bundle in range(first, end):
        width = _width(record, widths_start, bundle)
        low = high = 0
        for bit in range(min(width, 8)):
            bit_plane = read(record, at + bit)
            low |= _spread(bit_plane & 15) << bit
            high |= _spread(bit_plane >> 4) << bit
        codes[2 * bundle] = low
        codes[2 * bundle + 1] = high
        at += width
        is_whole = is_whole and width <= 8
    return is_whole


@device_function
def _running_sum(number: int, sums: Table) -> tuple[int, int]:
    """The sum of the numbers of the threads before this one, and that of all. ``sums`` is shared memory."""
    thread = cuda.threadIdx.x
    so_far = sums[thread] = number
    cuda.syncthreads()
    reach = 1
    while reach < THREADS:
        if thread >= reach:
            so_far += sums[thread - reach]
        cuda.syncthreads()
        sums[thread] = so_far
        reach *= 2
        cuda.syncthreads()
    total = sums[THREADS - 1]
    cuda.syncthreads()
    return so_far - number, total


@device_function
def _count_bits(number: int) -> int:
    return wide(cuda.popc(np.uint32(number)))


@device_function
def _spread(nibble: int) -> int:
    """Four bits, as the lowest bits of four bytes."""
    return nibble * 0x00204081 & 0x01010101


@device_function
def _is_present(record: Bytes, chunk: int) -> int:
    return (read(record, _KEY_BYTES + (chunk >> 3)) >> (chunk & 7)) & 1


@device_function
def _width(record: Bytes, widths_start: int, bundle: int) -> int:
    """The number of a bundle's bit planes. Four bytes hold those of eight bundles, the first four in the low halves."""
    byte = read(record, widths_start + 4 * (bundle >> 3) + (bundle & 3))
    return (byte >> (bundle & 4)) & 15


@device_function
def _error(codes: Bytes, at: int) -> int:
    """Codes stand for 0, -1, 1, -2 and so on."""
    code = wide(codes[at])
    return (code >> 1) ^ -(code & 1)
