"""How ``planes`` chooses keys and writes records."""

from typing import TypeAlias

from sb3buf._kernels.jit import Bytes, Table, helper, kernel
from sb3buf._kernels.tables import JOB_END, JOB_FRAME, JOB_KIND, JOB_STREAM, KEYFRAME, RAW
from sb3buf._kernels.words import fill, load8, mask_if, move, separate_channels, store8, store32, store64
from sb3buf.codecs.planes import _lanes as lanes
from sb3buf.codecs.planes._geometry import KEY_FIELD, Geometry, Workspace
from sb3buf.codecs.planes._lanes import EACH_BYTE, LANES, SET_BITS, WIDENED, count_bits

# What is remembered of each stream: where its key starts, and how far the picture has moved from it. Since it last
# made a key: the frames, the bytes that keys saved in all and in a recent frame, and the bytes written. And how many
# of its keys in a row did not pay.
KEY, SHIFT, _AGE, _SAVED, _SAVING, _WRITTEN, _FAILURES, STREAM_COLUMNS = range(8)
_MOST_FAILURES = 6

# A frame is compared at _SAMPLES chunks with the newest keys, and with its stream's own key at nearby shifts.
_SAMPLES = 32
SEARCHED_KEYS = 32
_REACH_ACROSS = 5
_REACH_DOWN = 3
_SHIFTS = (2 * _REACH_ACROSS + 1) * (2 * _REACH_DOWN + 1)

# The context, which is whole frames with a margin of zeros around each; its used bytes; and the size of that margin.
Keys: TypeAlias = tuple[Bytes, int, int]


@kernel
def encode_jobs(
    frames: Bytes, jobs: Table, geometry: Geometry, work: Workspace, context: Keys, streams: Table, payload: Bytes
) -> tuple[int, int]:
    """Encode jobs until one needs a key that finds no room. Return how many, and the size of the context."""
    planes, area, width, itemsize, _, _, lead, stride = geometry
    keys, used, margin = context
    canvas = work.canvas
    size = planes * area
    key_size = size + margin
    end = 0
    for number, job in enumerate(jobs):
        job[JOB_END] = end
        if job[JOB_KIND] != KEYFRAME:
            continue
        stream = streams[job[JOB_STREAM]]
        becomes_key = margin > 0 and (used == margin or _wants_key(stream, key_size))
        if becomes_key and used + key_size > len(keys):
            return number, used

        start = job[JOB_FRAME] * size
        for plane in range(0, planes, itemsize):
            separate_channels(canvas, lead + plane * stride, stride, frames, start + plane * area, itemsize, area)
        if becomes_key:
            _flatten(geometry, canvas, keys, used)
            _take_new_key(stream, used, key_size)
            used += key_size
        else:
            _flatten(geometry, canvas, work.errors, 0)
            _find_key(work.errors, size, width, (keys, used, margin), stream)

        key = stream[KEY] + stream[SHIFT]
        source = keys if key else canvas  # which starts with zeros
        widths_start, count, saved = _predict(geometry, work, source, key, payload, end)
        written = _pack_errors(geometry, work.errors, count, payload, widths_start) - end
        _count_record(stream, saved, written)
        if written < size:
            end += written
            job[JOB_END] = end
        else:
            job[JOB_KIND] = RAW
    return len(jobs), used


@helper
def _flatten(geometry: Geometry, canvas: Bytes, flat: Bytes, start: int) -> None:
    """Lay the planes end to end, as a key has them."""
    planes, area, _, _, _, _, lead, stride = geometry
    for plane in range(planes):
        move(flat, start + plane * area, canvas, lead + plane * stride, area)


@helper
def _wants_key(stream: Table, price: int) -> bool:
    """Replace a key that has paid when it saves less than it has on average. Otherwise try again, ever more rarely."""
    profit = stream[_SAVED] - price
    if profit > 0:
        return stream[_SAVING] * stream[_AGE] < profit
    return stream[_WRITTEN] > price << (2 + stream[_FAILURES])


@helper
def _take_new_key(stream: Table, key: int, price: int) -> None:
    if stream[_SAVED] > price:
        stream[_FAILURES] = 0
    elif stream[_FAILURES] < _MOST_FAILURES:
        stream[_FAILURES] += 1
    stream[KEY] = key
    stream[SHIFT] = stream[_AGE] = stream[_SAVED] = stream[_WRITTEN] = 0


@helper
def _count_record(stream: Table, saved: int, written: int) -> None:
    if not stream[_AGE]:
        stream[_SAVING] = saved
    stream[_SAVING] = (7 * stream[_SAVING] + saved + 4) >> 3  # a moving average
    stream[_AGE] += 1
    stream[_SAVED] += saved
    stream[_WRITTEN] += written


@helper
def _find_key(flat: Bytes, size: int, width: int, context: Keys, stream: Table) -> None:
    """Give a stream the key and the shift that are nearest to a frame."""
    keys, used, margin = context
    step = (size - LANES) // (_SAMPLES - 1)
    own_key = stream[KEY]
    last_shift = stream[SHIFT]
    least = 1 << 62
    for candidate in range(SEARCHED_KEYS + _SHIFTS):
        if candidate < SEARCHED_KEYS:
            key = used - (candidate + 1) * (size + margin)
            shift = 0
        elif own_key:
            down, across = divmod(candidate - SEARCHED_KEYS, 2 * _REACH_ACROSS + 1)
            key = own_key
            shift = last_shift + (down - _REACH_DOWN) * width + across - _REACH_ACROSS
        else:
            break
        if not 0 < key + shift <= used - size - LANES:
            continue
        sums = lanes.repeat(0)
        for number in range(_SAMPLES):
            sample = lanes.load(flat, number * step)
            from_key = lanes.load(keys, key + shift + number * step)
            sums = lanes.add(sums, lanes.distance(sample, from_key))
        distance = lanes.total(sums)
        if distance < least:
            least = distance
            stream[KEY] = key
            stream[SHIFT] = shift


@helper
def _predict(
    geometry: Geometry, work: Workspace, keys: Bytes, key: int, payload: Bytes, start: int
) -> tuple[int, int, int]:
    """Write a record up to its widths, and list its errors. Return its end, their number, and what the key saved."""
    planes, area, width, _, is_colour, chunks, lead, stride = geometry
    order, canvas, errors, notes = work
    has_key = mask_if(key != 0)  # without a key, it turns every offset into 0, where there are zeros
    zeros = lanes.repeat(0)
    pending = planes * stride  # where in `errors` a chunk's errors wait until each group has chosen its prediction
    presence = start + KEY_FIELD
    next_flags = presence + ((chunks + 7) >> 3)
    store32(payload, start, key)
    fill(payload, presence, 0, next_flags - presence)

    mask_bytes = count = saved_bits = 0
    for chunk in range(chunks):
        pixel = chunk * LANES
        inside = -1  # a bit for each pixel of the frame
        if pixel + LANES > area:
            inside = (1 << (area - pixel)) - 1

        # Work the errors out both ways, from the row above and from the key, and the bits that a pixel would take.
        green_above = green_key = wrong_above = wrong_key = changes_above = changes_key = zeros
        bits_above = bits_key = (planes >> 1) * EACH_BYTE  # a pixel's share of the widths
        for turn in range(planes):
            plane = turn
            if is_colour and turn < 2:
                plane = 1 - turn  # green comes first, since red and blue are stored less its error
            here = lead + plane * stride + pixel
            value = lanes.load(canvas, here)
            from_key = lanes.load(keys, (key + plane * area + pixel) & has_key)
            error_above = lanes.choose(inside, lanes.subtract(value, lanes.load(canvas, here - width)), zeros)
            error_key = lanes.choose(inside, lanes.subtract(value, from_key), zeros)
            if is_colour and turn == 0:
                green_above = error_above
                green_key = error_key
            elif turn < 3:
                error_above = lanes.subtract(error_above, green_above)
                error_key = lanes.subtract(error_key, green_key)
            error_above = lanes.zigzag(error_above)
            error_key = lanes.zigzag(error_key)
            lanes.store(errors, pending + 2 * plane * LANES, error_above)
            lanes.store(errors, pending + 2 * plane * LANES + LANES, error_key)
            wrong_above = lanes.either(wrong_above, error_above)
            wrong_key = lanes.either(wrong_key, error_key)
            changes_above = lanes.either(changes_above, lanes.changes(error_above))
            changes_key = lanes.either(changes_key, lanes.changes(error_key))
            bits_above += lanes.group_widths(error_above)
            bits_key += lanes.group_widths(error_key)

        # Each group takes the way for which listed pixels × bits is less, and the key where those are equal.
        listed_above, repeating_above = _list_pixels(lanes.nonzero(wrong_above), lanes.nonzero(changes_above))
        listed_key, repeating_key = _list_pixels(lanes.nonzero(wrong_key), lanes.nonzero(changes_key))
        counts_above = lanes.group_counts(listed_above)
        keyed = 255 ^ lanes.groups_below(counts_above, bits_above, lanes.group_counts(listed_key), bits_key)
        keyed_lanes = WIDENED[keyed]
        listed = lanes.merge(keyed_lanes, listed_key, listed_above)
        bits = lanes.merge(keyed_lanes, bits_key, bits_above)
        counts = lanes.group_counts(listed)
        saved_bits += lanes.sum_products(counts_above, bits_above) - lanes.sum_products(counts, bits)
        if not listed_key:  # the chunk equals the key, so it is absent
            continue

        # A group has a mask only where the pixels that it leaves out would take more than that byte.
        lists_some = lanes.groups_below(0, 0, counts, EACH_BYTE)
        masked = lists_some & lanes.groups_below(8 * EACH_BYTE, EACH_BYTE, 8 * EACH_BYTE - counts, bits)
        lists_all = lists_some ^ masked
        full = lists_all | lanes.merge(keyed, repeating_key, repeating_above)

        # Mark the chunk present, and write its flags. Its masks wait in the notes, for they follow all the flags.
        present = presence + (chunk >> 3)
        store8(payload, present, load8(payload, present) | 1 << (chunk & 7))
        store32(payload, next_flags, keyed | masked << 8 | full << 16)
        next_flags += 3
        store64(notes, mask_bytes, lanes.permute_word(listed, SET_BITS[masked]))
        mask_bytes += count_bits(masked)

        # Keep the chosen errors of the listed pixels, packed together.
        listed |= WIDENED[lists_all]
        lanes.plan_gather(order, listed, SET_BITS)
        for pair in range(pending, pending + 2 * planes * LANES, 2 * LANES):
            chosen = lanes.choose(keyed_lanes, lanes.load(errors, pair + LANES), lanes.load(errors, pair))
            lanes.store(errors, pair, chosen)
        for plane in range(planes):
            lanes.gather(errors, plane * stride + count, errors, pending + 2 * plane * LANES, listed, order)
        count += count_bits(listed)
    move(payload, next_flags, notes, 0, mask_bytes)
    return next_flags + mask_bytes, count, saved_bits >> 3


@helper
def _list_pixels(wrong: int, changed: int) -> tuple[int, int]:
    """List each group's wrong pixels or, where those are fewer, the ones whose error differs from the one before.

    Return the mask of the listed pixels, and a bit for each group that takes the second way.
    """
    changed |= EACH_BYTE  # a group's first pixel has none before it
    repeating = lanes.groups_below(lanes.group_counts(changed), EACH_BYTE, lanes.group_counts(wrong), EACH_BYTE)
    return lanes.merge(WIDENED[repeating], changed, wrong), repeating


@helper
def _pack_errors(geometry: Geometry, errors: Bytes, count: int, payload: Bytes, next_widths: int) -> int:
    """Write the widths and the bit planes of ``count`` errors in each plane, and return where they end."""
    runs = (count + LANES - 1) >> 6
    end = next_widths + 4 * geometry.planes * runs
    for plane in range(geometry.planes):
        start = plane * geometry.stride
        lanes.store(errors, start + count, lanes.repeat(0))
        for at in range(start, start + count, LANES):
            run = lanes.load(errors, at)
            widths = lanes.group_widths(run)
            # The last four widths go in the high halves of the first four's bytes.
            store32(payload, next_widths, widths | widths >> 28)
            next_widths += 4
            end = lanes.store_bit_planes(payload, end, run, widths)
    return end
