"""How `planes` chooses keys and writes records."""

from typing import NamedTuple

import numpy as np

from sb3buf._kernels import lanes
from sb3buf._kernels.jit import helper, kernel
from sb3buf._kernels.lanes import EACH_BYTE, LANES, PLACES, WIDENED, count_bits
from sb3buf._kernels.tables import JOB_END, JOB_FRAME, JOB_KIND, JOB_STREAM, KEYFRAME, RAW
from sb3buf._kernels.words import fill, load8, load64, move, separate2, separate4, store8, store32, store64
from sb3buf.codecs.planes._geometry import Geometry, Workspace

# What is remembered of each stream: where its key starts, and how far the picture has moved from it. Since it last
# made a key: the frames, the bytes that keys saved in all and in a recent frame, and the bytes written. And how many
# of its keys in a row did not pay.
KEY, SHIFT, _AGE, _SAVED, _SAVING, _WRITTEN, _FAILURES, STREAM_COLUMNS = range(8)
SEARCHED_KEYS, SAMPLES = 32, 32
_REACH_ACROSS, _REACH_DOWN = 5, 3
_SHIFTS = (2 * _REACH_ACROSS + 1) * (2 * _REACH_DOWN + 1)


class Keys(NamedTuple):
    """The context: whole frames, with a margin of zeros around each."""

    data: np.ndarray
    used: int
    margin: int


@helper
def _separate(frames: np.ndarray, start: int, geometry: Geometry, canvas: np.ndarray) -> None:
    """Put a frame on the canvas."""
    planes, area, _, itemsize, _, lead, stride = geometry
    for plane in range(planes):
        fill(canvas, plane * stride, 0, lead)
        source, target = start + plane * area, lead + plane * stride
        if itemsize == 1:
            move(canvas, target, frames, source, area)
        elif not plane & itemsize - 1:  # a channel's first plane, with which the others are done
            for first in range(0, area, 32):
                i = first if first + 32 <= area else area - 32  # the last round overlaps the one before
                if itemsize == 2:
                    separate2(canvas, target + i, stride, frames, source + 2 * i)
                else:
                    separate4(canvas, target + i, stride, frames, source + 4 * i)


@helper
def _find_key(
    flat: np.ndarray, size: int, width: int, samples: np.ndarray, keys: np.ndarray, used: int, margin: int,
    state: np.ndarray,
) -> None:  # fmt: skip
    """Take the best of the newest keys, and of a stream's own at shifts near its last."""
    first, step = len(samples) - SAMPLES * LANES, (size - LANES) // (SAMPLES - 1)
    for n in range(SAMPLES):
        lanes.store(samples, first + n * LANES, lanes.load(flat, n * step))
    own, centre, least = state[KEY], state[SHIFT], 1 << 62
    for candidate in range(SEARCHED_KEYS + (_SHIFTS if own else 0)):
        key, shift = used - (candidate + 1) * (size + margin), 0
        if candidate >= SEARCHED_KEYS:
            down, across = divmod(candidate - SEARCHED_KEYS, 2 * _REACH_ACROSS + 1)
            key, shift = own, centre + (down - _REACH_DOWN) * width + across - _REACH_ACROSS
        if 0 < key + shift <= used - size - LANES:
            sums = lanes.zeros()
            for n in range(SAMPLES):
                sample, guess = lanes.load(samples, first + n * LANES), lanes.load(keys, key + shift + n * step)
                sums = lanes.add(sums, lanes.distance(sample, guess))
            distance = lanes.total(sums)
            if distance < least:
                state[KEY], state[SHIFT], least = key, shift, distance


@helper
def _listing(wrong: int, changed: int) -> tuple[int, int]:
    """For each group, the wrong pixels; or, where those are fewer, the ones whose error differs from the last."""
    changed |= EACH_BYTE  # a group's first pixel has none before it
    repeating = lanes.groups_below(lanes.group_counts(changed), EACH_BYTE, lanes.group_counts(wrong), EACH_BYTE)
    # a ^ (a ^ b) & mask has the bits of b where the mask is set, and those of a elsewhere.
    return wrong ^ (wrong ^ changed) & load64(WIDENED, 8 * repeating), repeating


@helper
def _predict(
    geometry: Geometry, work: Workspace, keys: np.ndarray, key: int, payload: np.ndarray, start: int
) -> tuple[int, int, int]:
    """Write a record up to its widths, and list its errors. Returns its end, their number, and what the key saved."""
    (planes, area, width, _, colour, lead, stride), (canvas, errors, notes) = geometry, work
    chunks, pending, order = (area + LANES - 1) >> 6, planes * stride, len(notes) - LANES
    has_key = -(key != 0)  # all ones, or else it turns every place in the key into 0, where there are zeros
    at, noted, count, saved = start + 4 + ((chunks + 7) >> 3), 0, 0, 0
    store32(payload, start, key)
    fill(payload, start + 4, 0, at - start - 4)
    for chunk in range(chunks):
        pixel = chunk * LANES
        inside = -1 if pixel + LANES <= area else (1 << area - pixel) - 1  # a bit for each pixel of the frame

        # Work the errors out both ways, into the pending part of `errors`, and the bits that a pixel would take.
        zeros = green_above = green_key = any_above = any_key = changes_above = changes_key = lanes.zeros()
        bits_above = bits_key = (planes >> 1) * EACH_BYTE  # a pixel's share of the widths
        for turn in range(planes):
            plane = turn ^ (colour & (turn < 2))  # 1, 0, 2: green first, as red and blue are stored less its error
            here = lead + plane * stride + pixel
            value, guess = lanes.load(canvas, here), lanes.load(keys, key + plane * area + pixel & has_key)
            above = lanes.choose(inside, lanes.subtract(value, lanes.load(canvas, here - width)), zeros)
            keyed = lanes.choose(inside, lanes.subtract(value, guess), zeros)
            if colour and not turn:
                green_above, green_key = above, keyed
            elif turn < 3:
                above, keyed = lanes.subtract(above, green_above), lanes.subtract(keyed, green_key)
            above, keyed = lanes.zigzag(above), lanes.zigzag(keyed)
            lanes.store(errors, pending + 2 * plane * LANES, above)
            lanes.store(errors, pending + (2 * plane + 1) * LANES, keyed)
            any_above, any_key = lanes.either(any_above, above), lanes.either(any_key, keyed)
            changes_above = lanes.either(changes_above, lanes.changes(above))
            changes_key = lanes.either(changes_key, lanes.changes(keyed))
            bits_above, bits_key = bits_above + lanes.group_widths(above), bits_key + lanes.group_widths(keyed)

        # Each group takes the way for which listed pixels × bits is less, and the key where those are equal.
        list_above, repeat_above = _listing(lanes.nonzero(any_above), lanes.nonzero(changes_above))
        list_key, repeat_key = _listing(lanes.nonzero(any_key), lanes.nonzero(changes_key))
        count_above = lanes.group_counts(list_above)
        from_key = 255 ^ lanes.groups_below(count_above, bits_above, lanes.group_counts(list_key), bits_key)
        keyed_lanes = load64(WIDENED, 8 * from_key)
        listed = list_key & keyed_lanes | list_above & ~keyed_lanes
        bits, counts = bits_key & keyed_lanes | bits_above & ~keyed_lanes, lanes.group_counts(listed)
        saved += lanes.sum_products(count_above, bits_above) - lanes.sum_products(counts, bits)
        if not list_key:  # the chunk equals the key, so it is absent
            continue

        # A group has a mask only where the pixels that it leaves out would take more than that byte.
        some = lanes.groups_below(0, 0, counts, EACH_BYTE)
        masked = some & lanes.groups_below(8 * EACH_BYTE, EACH_BYTE, 8 * EACH_BYTE - counts, bits)
        full = some ^ masked | repeat_key & from_key | repeat_above & ~from_key
        # Mark the chunk present, and write its flags. Its masks wait in the notes, for they follow all the flags.
        store8(payload, start + 4 + (chunk >> 3), load8(payload, start + 4 + (chunk >> 3)) | 1 << (chunk & 7))
        store32(payload, at, from_key | masked << 8 | full << 16)
        store64(notes, noted, lanes.permute_word(listed, load64(PLACES, 8 * masked)))
        at, noted, listed = at + 3, noted + count_bits(masked), listed | load64(WIDENED, 8 * (some ^ masked))

        # Keep the chosen errors of the listed pixels, packed together. A group without a mask lists all of its own.
        lanes.store(notes, order, lanes.gathering(listed, PLACES))
        for both in range(pending, pending + 2 * planes * LANES, 2 * LANES):
            lanes.store(
                errors, both, lanes.choose(keyed_lanes, lanes.load(errors, both + LANES), lanes.load(errors, both))
            )
        for plane in range(planes):
            lanes.gather(errors, plane * stride + count, errors, pending + 2 * plane * LANES, listed, notes, order)
        count += count_bits(listed)
    move(payload, at, notes, 0, noted)
    return at + noted, count, saved >> 3


@helper
def _pack(errors: np.ndarray, planes: int, stride: int, count: int, payload: np.ndarray, at: int) -> int:
    """Write the widths and the bit planes of the errors, and return where they end."""
    end = at + planes * 4 * ((count + LANES - 1) >> 6)
    for plane in range(planes):
        lanes.store(errors, plane * stride + count, lanes.zeros())
        for first in range(0, count, LANES):
            values = lanes.load(errors, plane * stride + first)
            widths = lanes.group_widths(values)
            store32(payload, at, widths | widths >> 28)  # the last four go in the high halves of the first four's bytes
            at, end = at + 4, lanes.store_bit_planes(payload, end, values, widths)
    return end


@helper
def _wants_key(state: np.ndarray, price: int) -> bool:
    """A key that has paid goes when it saves less than it has on average. Else try again, ever more rarely."""
    profit = state[_SAVED] - price
    return state[_SAVING] * state[_AGE] < profit if profit > 0 else state[_WRITTEN] > price << 2 + state[_FAILURES]


@kernel
def encode_all(
    frames: np.ndarray, jobs: np.ndarray, geometry: Geometry, work: Workspace, context: Keys, streams: np.ndarray,
    payload: np.ndarray,
) -> tuple[int, int]:  # fmt: skip
    """Encode jobs until one needs a key that finds no room. Returns how many, and the size of the context."""
    (planes, area, width, _, _, lead, stride), (canvas, errors, _), (keys, used, margin) = geometry, work, context
    size, end = planes * area, np.int64(0)
    for job in range(len(jobs)):
        if jobs[job, JOB_KIND] == KEYFRAME:
            state = streams[jobs[job, JOB_STREAM]]
            renew = margin > 0 and (used == margin or _wants_key(state, size + margin))
            if renew and used + size + margin > len(keys):
                return job, used
            _separate(frames, jobs[job, JOB_FRAME] * size, geometry, canvas)
            # Its planes end to end are a new key, or else are what the keys are compared with.
            flat, first = (keys, used) if renew else (errors, 0)
            for plane in range(planes):
                move(flat, first + plane * area, canvas, lead + plane * stride, area)
            if renew:
                state[_FAILURES] = 0 if state[_SAVED] > size + margin else state[_FAILURES] + (state[_FAILURES] < 6)
                state[KEY], used = used, used + size + margin
                state[SHIFT] = state[_AGE] = state[_SAVED] = state[_WRITTEN] = 0
            else:
                _find_key(errors, size, width, payload, keys, used, margin, state)
            key = state[KEY] + state[SHIFT]
            source = keys if key else canvas  # which starts with zeros
            at, count, saved = _predict(geometry, work, source, key, payload, end)
            written = _pack(errors, planes, stride, count, payload, at) - end
            state[_SAVING] = (7 * state[_SAVING] + saved + 4) >> 3 if state[_AGE] else saved  # a moving average
            state[_AGE] += 1
            state[_SAVED] += saved
            state[_WRITTEN] += written
            if written < size:
                end += written
            else:
                jobs[job, JOB_KIND] = RAW
        jobs[job, JOB_END] = end
    return len(jobs), used
