"""How `planes` reads records, in passes that each run over the whole frame."""

import numpy as np

from sb3buf._kernels import lanes
from sb3buf._kernels.jit import helper, kernel
from sb3buf._kernels.lanes import EACH_BYTE, LANES, RANKS, WIDENED, count_bits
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
from sb3buf._kernels.team import share
from sb3buf._kernels.words import copy, fill, interleave2, interleave4, load8, load32, load64, prefetch, store64, view
from sb3buf.codecs.planes._geometry import Geometry, Workspace, workspace_sizes

# A chunk's note: the mask of its listed pixels, then the flags of its groups.
_NOTE, _MASKED, _FULL = 16, 1, 2
_ALL_KEY = 255


@helper
def _read_masks(data: np.ndarray, size: int, chunks: int, notes: np.ndarray) -> tuple[int, int]:
    """Fill the notes in. Returns where the widths start, and how many pixels are listed."""
    flags = at = 4 + ((chunks + 7) >> 3)
    if at > size:
        return at, 0
    # The masks follow three bytes of flags for each present chunk. The shift drops the bits beyond the last chunk.
    for first in range(0, chunks, 64):
        at += 3 * count_bits(load64(data, 4 + (first >> 3)) << (64 - chunks + first if first + 64 > chunks else 0))
    count = 0
    for chunk in range(chunks):
        if at > size:
            break
        listed, word = 0, _ALL_KEY
        if load8(data, 4 + (chunk >> 3)) >> (chunk & 7) & 1:
            word, masked = load32(data, flags) & 0xFFFFFF, load8(data, flags + _MASKED)
            # The masks lie end to end: move each to its group's byte. A full group without one lists every pixel.
            masks = lanes.permute_word(load64(data, at), load64(RANKS, 8 * masked)) & load64(WIDENED, 8 * masked)
            listed = masks | load64(WIDENED, 8 * (word >> 8 * _FULL & ~masked))
            if load64(WIDENED, 8 * (word >> 8 * _FULL)) & ~listed & EACH_BYTE:  # a full group lacks its first pixel
                return size + 1, 0
            flags, at, count = flags + 3, at + count_bits(masked), count + count_bits(listed)
        store64(notes, _NOTE * chunk, listed)
        store64(notes, _NOTE * chunk + 8, word)
    return at, count


@helper
def _unpack(data: np.ndarray, size: int, at: int, runs: int, errors: np.ndarray) -> bool:
    """Read runs of 64 errors, and say whether they end where the record does, with no width over 8."""
    end = at + 4 * runs
    if end > size:
        return False
    for run in range(runs):
        nibbles = load32(data, at + 4 * run)
        widths = (nibbles | nibbles << 28) & 15 * EACH_BYTE  # a byte for each width
        length = widths * EACH_BYTE >> 56  # the product's top byte is the sum of all eight
        if end + length > size or widths + 7 * EACH_BYTE & 16 * EACH_BYTE:  # a width over 8, plus 7, sets bit 4
            return False
        lanes.store(errors, run * LANES, lanes.unzigzag(lanes.load_bit_planes(data, end, widths)))
        end += length
    return end == size


@helper
def _spread(geometry: Geometry, work: Workspace, chunks: int, room: int, key_address: int, ahead: int) -> None:
    """Move each error to its pixel, from ``room`` bytes for each plane. Meanwhile fetch the key and the next record."""
    (planes, area, _, _, _, lead, stride), (canvas, errors, notes) = geometry, work
    count, order = 0, len(notes) - LANES
    for chunk in range(chunks):
        listed, pixel = load64(notes, _NOTE * chunk), chunk * LANES
        prefetch(ahead + pixel)
        for plane in range(planes):
            prefetch(key_address + plane * area + pixel)
        if listed:
            lanes.store(notes, order, lanes.spreading(listed))
            for plane in range(planes):
                lanes.spread(canvas, lead + plane * stride + pixel, errors, plane * room + count, listed, notes, order)
            count += count_bits(listed)


@helper
def _add_predictions(
    geometry: Geometry, work: Workspace, chunks: int, keys: np.ndarray, key: int, target_address: int
) -> None:
    """Turn the errors on the canvas into pixels. Meanwhile fetch the output."""
    (planes, area, width, _, colour, lead, stride), (canvas, _, notes) = geometry, work
    has_key = -(key != 0)  # all ones, or else it turns every place in the key into 0, where there are zeros
    zeros = lanes.zeros()
    for chunk in range(chunks):
        word, pixel = load64(notes, _NOTE * chunk + 8), chunk * LANES
        if word == _ALL_KEY:
            for plane in range(planes):
                prefetch(target_address + plane * area + pixel)
                lanes.store(
                    canvas, lead + plane * stride + pixel, lanes.load(keys, key + plane * area + pixel & has_key)
                )
            continue
        keyed = load64(WIDENED, 8 * (word & 255))
        wrong = load64(notes, _NOTE * chunk) | load64(WIDENED, 8 * (word >> 8 * _FULL))
        green = lanes.load(canvas, lead + stride + pixel) if colour else zeros
        for plane in range(planes):
            prefetch(target_address + plane * area + pixel)
            here, guess = lead + plane * stride + pixel, lanes.load(keys, key + plane * area + pixel & has_key)
            # Planes 0 and 2 add green's error. The lanes that are not wrong still hold an earlier frame.
            error = lanes.choose(wrong, lanes.add(lanes.load(canvas, here), zeros if plane & ~2 else green), zeros)
            settled = 0
            while True:  # each round settles one more of the rows that share a chunk
                lanes.store(
                    canvas, here, lanes.add(lanes.choose(keyed, guess, lanes.load(canvas, here - width)), error)
                )
                settled += width
                if settled >= LANES:
                    break


@helper
def _interleave(geometry: Geometry, canvas: np.ndarray, out: np.ndarray, start: int) -> None:
    """Copy the canvas to the output."""
    planes, area, _, itemsize, _, lead, stride = geometry
    for plane in range(planes):
        source, target = lead + plane * stride, start + plane * area
        if itemsize == 1:
            copy(out, target, canvas, source, area)
        elif not plane & itemsize - 1:  # a channel's first plane, with which the others are done
            for first in range(0, area, 32):
                i = first if first + 32 <= area else area - 32  # the last round overlaps the one before
                if itemsize == 2:
                    interleave2(out, target + 2 * i, canvas, source + i, stride)
                else:
                    interleave4(out, target + 4 * i, canvas, source + i, stride)


@helper
def _decode_steps(
    plan: np.ndarray, blocks: np.ndarray, out: np.ndarray, scratch: np.ndarray, geometry: Geometry
) -> bool:
    """Carry out a plan, or return False at a damaged record."""
    (planes, area, _, _, _, lead, stride), (canvas_bytes, error_bytes, _) = geometry, workspace_sizes(geometry)
    canvas, rest = scratch[:canvas_bytes], scratch[canvas_bytes:]
    errors, notes = rest[:error_bytes], rest[error_bytes:]
    work, chunks = Workspace(canvas, errors, notes), (area + LANES - 1) >> 6
    for plane in range(planes):
        fill(canvas, plane * stride, 0, lead)
    for step in range(len(plan)):
        if carry_out_plain(plan, step, blocks, out):
            continue
        (source, size), target = step_bytes(plan, step, blocks), plan[step, STEP_TARGET]
        data, ahead = view(source, size + PADDING), source
        key = load32(data, 0)
        keys = block(blocks, plan[step, STEP_CONTEXT], USED) if key else canvas  # which starts with zeros
        for following in range(step + 1, min(step + 3, len(plan))):
            if plan[following, STEP_OPERATION] == DECODE:
                ahead = step_bytes(plan, following, blocks)[0]
                break
        at, count = _read_masks(data, size, chunks, notes)
        runs = (count + LANES - 1) >> 6
        if not _unpack(data, size, at, planes * runs, errors) or (key and key + planes * area + LANES > len(keys)):
            return False
        key_address, target_address = np.int64(keys.ctypes.data) + key, np.int64(out.ctypes.data) + target
        _spread(geometry, work, chunks, runs * LANES, key_address, ahead)
        _add_predictions(geometry, work, chunks, keys, key, target_address)
        _interleave(geometry, canvas, out, target)
    return True


@kernel
def decode_all(
    plan: np.ndarray, blocks: np.ndarray, out: np.ndarray, team: np.ndarray, scratch: np.ndarray, geometry: Geometry
) -> bool:
    return share(_decode_steps, plan, blocks, out, team, scratch, geometry)
