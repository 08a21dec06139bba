"""A plain, slow decoder of `planes`, written from docs/format.md. It imports nothing from sb3buf."""

import math

import numpy as np


def _require(condition, rule):
    if not condition:
        raise ValueError(f"invalid data: {rule}")


def _bits(data):
    return [byte >> place & 1 for byte in data for place in range(8)]


def read_record(record, planes, area):
    """The key; (keyed, masked, full, mask) for each group; and the codes of each plane."""
    position = 0

    def take(count):
        nonlocal position
        position += count
        _require(position <= len(record), "the parts end where the record does")
        return record[position - count : position]

    key, chunks = int.from_bytes(take(4), "little"), math.ceil(area / 64)
    flags = [take(3) if present else b"\xff\0\0" for present in _bits(take(math.ceil(chunks / 8)))[:chunks]]
    groups = [
        (keyed, masked, full, _bits(take(1)) if masked else [full] * 8)
        for chunk in flags
        for keyed, masked, full in zip(*(_bits([byte]) for byte in chunk), strict=True)
    ]
    _require(all(mask[0] for _, _, full, mask in groups if full), "a full group lists its first pixel")
    runs = math.ceil(sum(sum(mask) for *_, mask in groups) / 64)
    words = [take(4) for _ in range(planes * runs)]
    widths = [byte >> shift & 15 for word in words for shift in (0, 4) for byte in word]
    _require(all(width <= 8 for width in widths), "no width is over 8")
    bundles = [take(width) for width in widths]
    codes = [sum((byte >> j & 1) << k for k, byte in enumerate(bundle)) for bundle in bundles for j in range(8)]
    _require(position == len(record), "the parts end where the record does")
    return key, groups, [codes[64 * runs * plane : 64 * runs * (plane + 1)] for plane in range(planes)]


def _errors(groups, codes):
    errors, codes = [], iter(codes)
    for _, _, full, mask in groups:
        for listed in mask:
            if listed:
                code = next(codes)
                errors.append(-(code + 1) // 2 if code % 2 else code // 2)
            else:
                errors.append(errors[-1] if full else 0)
    return np.array(errors)


def planes_decode(record, context, shape, dtype):
    """The frame's bytes."""
    width, area, itemsize = shape[-1], math.prod(shape[-2:]), np.dtype(dtype).itemsize
    planes = math.prod(shape[:-2]) * itemsize
    key, groups, codes = read_record(record, planes, area)
    _require(not key or key + planes * area + 64 <= len(context), "64 bytes of the context follow the key")
    errors = [_errors(groups, it) for it in codes]
    if itemsize == 1 and planes in (3, 4):
        errors[0] += errors[1]
        errors[2] += errors[1]
    frame = [[] for _ in range(planes)]
    for plane, pixels in enumerate(frame):
        for i, error in enumerate(errors[plane][:area].tolist()):
            if groups[i // 8][0]:
                prediction = context[key + plane * area + i] if key else 0
            else:
                prediction = pixels[i - width] if i >= width else 0
            pixels.append((prediction + error) % 256)
    return np.array(frame, np.uint8).reshape(-1, itemsize, area).swapaxes(1, 2).tobytes()
