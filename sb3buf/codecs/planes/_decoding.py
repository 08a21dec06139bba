"""How ``planes`` reads a record, in passes that each run over the whole frame."""

from sb3buf._kernels.jit import Address, Bytes, Table, helper, kernel
from sb3buf._kernels.tables import (
    PADDING,
    STEP_CONTEXT,
    STEP_TARGET,
    USED,
    block,
    bytes_to_prefetch,
    carry_out_plain,
    step_bytes,
)
from sb3buf._kernels.words import (
    address_of,
    fill,
    interleave_channels,
    load8,
    load32,
    load64,
    mask_if,
    prefetch,
    store64,
    view,
    wrapping_multiply,
)
from sb3buf.codecs.planes import _lanes as lanes
from sb3buf.codecs.planes._geometry import KEY_FIELD, Geometry, Workspace, workspace_sizes
from sb3buf.codecs.planes._lanes import EACH_BYTE, LANES, RANKS, WIDENED, count_bits

# A chunk's note is two words: the mask of its listed pixels, and its flags. Those are three bytes with a bit for each
# group, which say whether it is keyed, masked and full.
_NOTE = 16
_FLAGS = 8
_ALL_KEYED = 255  # the flags of an absent chunk


@kernel
def decode_steps(plan: Table, blocks: Table, out: Bytes, scratch: Bytes, settings: Table) -> bool:
    """Carry out a plan, or return False at a damaged record."""
    planes, area, width, itemsize, is_colour, chunks, lead, stride = settings
    geometry = Geometry(planes, area, width, itemsize, is_colour != 0, chunks, lead, stride)
    _, canvas_size, errors_size, _ = workspace_sizes(geometry)
    canvas_end = LANES + canvas_size
    errors_end = canvas_end + errors_size
    work = Workspace(scratch[:LANES], scratch[LANES:canvas_end], scratch[canvas_end:errors_end], scratch[errors_end:])
    for plane in range(planes):
        fill(work.canvas, plane * stride, 0, lead)

    for step in range(len(plan)):
        if carry_out_plain(plan, step, blocks, out):
            continue
        source, size = step_bytes(plan, step, blocks)
        record = view(source, size + PADDING)
        key = load32(record, 0)
        keys = work.canvas  # it starts with zeros, which stand in for a key
        if key:
            keys = block(blocks, plan[step, STEP_CONTEXT], USED)
            if key + planes * area + LANES > len(keys):
                return False

        widths_start, count = _read_masks(record, size, chunks, work.notes)
        runs = (count + LANES - 1) >> 6
        if not _unpack_errors(record, size, widths_start, planes * runs, work.errors):
            return False
        target = plan[step, STEP_TARGET]
        next_record, _ = bytes_to_prefetch(plan, step, blocks)
        _spread_errors(geometry, work, runs * LANES, address_of(keys) + key, next_record)
        _add_predictions(geometry, work, keys, key, address_of(out) + target)
        for plane in range(0, planes, itemsize):
            interleave_channels(out, target + plane * area, work.canvas, lead + plane * stride, stride, itemsize, area)
    return True


@helper
def _read_masks(record: Bytes, size: int, chunks: int, notes: Bytes) -> tuple[int, int]:
    """Fill the notes in. Return where the widths start, which is past ``size`` after damage, and the listed pixels."""
    next_flags = KEY_FIELD + ((chunks + 7) >> 3)
    if next_flags > size:
        return next_flags, 0
    # The masks follow three bytes of flags for each present chunk.
    next_mask = next_flags
    for first in range(0, chunks, 64):
        spare_bits = max(first + 64 - chunks, 0)
        next_mask += 3 * count_bits(load64(record, KEY_FIELD + (first >> 3)) << spare_bits)

    count = 0
    for chunk in range(chunks):
        if next_mask > size:
            break
        listed = 0
        flags = _ALL_KEYED
        if load8(record, KEY_FIELD + (chunk >> 3)) >> (chunk & 7) & 1:
            flags = load32(record, next_flags) & 0xFFFFFF
            masked = flags >> 8 & 255
            full = flags >> 16
            # The masks lie end to end: move each to its group's byte. A full group without one lists every pixel.
            masks = lanes.permute_word(load64(record, next_mask), RANKS[masked]) & WIDENED[masked]
            listed = masks | WIDENED[full & ~masked]
            if WIDENED[full] & ~listed & EACH_BYTE:  # a full group lacks its first pixel
                return size + 1, 0
            next_flags += 3
            next_mask += count_bits(masked)
            count += count_bits(listed)
        store64(notes, _NOTE * chunk, listed)
        store64(notes, _NOTE * chunk + _FLAGS, flags)
    return next_mask, count


@helper
def _unpack_errors(record: Bytes, size: int, widths_start: int, runs: int, errors: Bytes) -> bool:
    """Read runs of 64 errors, and say whether they end where the record does, with no width over 8."""
    at = widths_start + 4 * runs
    if at > size:
        return False
    for run in range(runs):
        nibbles = load32(record, widths_start + 4 * run)
        widths = (nibbles | nibbles << 28) & 15 * EACH_BYTE  # a byte for each width
        length = wrapping_multiply(widths, EACH_BYTE) >> 56  # the product's top byte is the sum of all eight
        too_wide = (widths + 7 * EACH_BYTE) & 16 * EACH_BYTE  # a width over 8, plus 7, sets bit 4
        if at + length > size or too_wide:
            return False
        lanes.store(errors, run * LANES, lanes.unzigzag(lanes.load_bit_planes(record, at, widths)))
        at += length
    return at == size


@helper
def _spread_errors(geometry: Geometry, work: Workspace, room: int, key: Address, next_record: Address) -> None:
    """Move each error to its pixel, from ``room`` bytes for each plane. Meanwhile fetch the key and the next record."""
    planes, area, _, _, _, chunks, lead, stride = geometry
    order, canvas, errors, notes = work
    count = 0
    for chunk in range(chunks):
        pixel = chunk * LANES
        prefetch(next_record + pixel)
        for plane in range(planes):
            prefetch(key + plane * area + pixel)
        listed = load64(notes, _NOTE * chunk)
        if listed:
            lanes.plan_spread(order, listed)
            for plane in range(planes):
                lanes.spread(canvas, lead + plane * stride + pixel, errors, plane * room + count, listed, order)
            count += count_bits(listed)


@helper
def _add_predictions(geometry: Geometry, work: Workspace, keys: Bytes, key: int, output: Address) -> None:
    """Turn the errors on the canvas into pixels. Meanwhile fetch the output."""
    planes, area, width, _, is_colour, chunks, lead, stride = geometry
    _, canvas, _, notes = work
    has_key = mask_if(key != 0)  # without a key, it turns every offset into 0, where there are zeros
    zeros = lanes.repeat(0)
    for chunk in range(chunks):
        pixel = chunk * LANES
        flags = load64(notes, _NOTE * chunk + _FLAGS)
        if flags == _ALL_KEYED:
            for plane in range(planes):
                prefetch(output + plane * area + pixel)
                from_key = lanes.load(keys, (key + plane * area + pixel) & has_key)
                lanes.store(canvas, lead + plane * stride + pixel, from_key)
            continue

        keyed = WIDENED[flags & 255]
        wrong = load64(notes, _NOTE * chunk) | WIDENED[flags >> 16 & 255]
        green_error = zeros
        if is_colour:
            green_error = lanes.load(canvas, lead + stride + pixel)
        for plane in range(planes):
            prefetch(output + plane * area + pixel)
            from_key = lanes.load(keys, (key + plane * area + pixel) & has_key)
            here = lead + plane * stride + pixel
            error = lanes.load(canvas, here)
            if plane == 0 or plane == 2:
                error = lanes.add(error, green_error)
            error = lanes.choose(wrong, error, zeros)  # the other lanes still hold an earlier frame
            # Each round settles one more of the rows that share a chunk.
            settled = 0
            while settled < LANES:
                prediction = lanes.choose(keyed, from_key, lanes.load(canvas, here - width))
                lanes.store(canvas, here, lanes.add(prediction, error))
                settled += width
