"""A plain, slow decoder of `matches` records, written from docs/format.md. It imports nothing from sb3buf."""

import io
import math

import numpy as np


def _require(condition, rule):
    if not condition:
        raise ValueError(f"invalid data: {rule}")


def _read(source, size):
    data = source.read(size)
    _require(len(data) == size, "a record holds all that it calls for")
    return data


def _number(source, size):
    return int.from_bytes(_read(source, size), "little")


def _shared(dictionary, depth, start, count):
    _require((start + count) * depth + 128 <= len(dictionary), "128 bytes follow what is used of the dictionary")
    return [bytes(dictionary[at * depth : (at + 1) * depth]) for at in range(start, start + count)]


def _literals(source, count, palette, dictionary, depth):
    if palette == 0xFFFFFF:
        return [_read(source, depth) for _ in range(count)]
    entries = [] if palette == 0xFFFFFE else _shared(dictionary, depth, palette, 4096)
    colours, literals = [bytes(depth)] * 175, [bytes(depth)]
    for code in _read(source, count):
        if code < 64:
            high, low = divmod(_number(source, 1), 16)
            step = (code - 32) * 0x010101 + (low - 8) + (high - 8) * 0x010000
            colours.append(((int.from_bytes(literals[-1], "little") + step) % 256**depth).to_bytes(depth, "little"))
        elif code < 80:
            _require(entries, "only a record with a palette uses one")
            colours.append(entries[(code - 64) * 256 + _number(source, 1)])
        elif code == 80:
            colours.append(_read(source, depth))
        literals.append(colours[-max(code - 80, 1)])
    return literals[1:]


def matches_decode(record, dictionary, shape, dtype):
    """The frame's bytes."""
    planes, width = math.prod(shape[:-2]), (shape[-1] if shape else 1) * dtype.itemsize
    depth = planes if 1 <= planes <= 4 else 1
    area, source = math.prod(shape) * dtype.itemsize // depth, io.BytesIO(record)
    token_count, word_count, literal_count, palette = (_number(source, 3) for _ in range(4))
    _require(max(token_count, literal_count) <= area, "there are no more tokens or literals than pixels")
    tokens, words = [_number(source, 2) for _ in range(token_count)], io.BytesIO(_read(source, 2 * word_count))
    literals = _literals(source, literal_count, palette, dictionary, depth)
    pixels, displacements = [], []
    for token in tokens:
        count, code, length = token % 8, token // 8 % 64, token // 512
        count = _number(words, 2) if count == 7 else count
        _require(count <= len(literals), "a token takes only literals that are there")
        pixels, literals = pixels + literals[:count], literals[count:]
        if code >= 32:
            displacements.append((code - 32) * 65536 + _number(words, 2) - len(pixels))
        length = _number(words, 2) if length == 127 else length
        if not length:
            continue
        if code < 5:
            start = len(pixels) - (width, 1, width - 1, width + 1, 2 * width)[code]
        else:
            back = 1 if code >= 32 else code - 4
            _require(back <= len(displacements), "a repeated displacement has been given")
            start = len(pixels) + displacements[-back]
        if start >= area:
            pixels += _shared(dictionary, depth, start - area, length)
        else:
            _require(0 <= start < len(pixels), "a match in the frame starts at a pixel that is there")
            for place in range(start, start + length):
                pixels.append(pixels[place])
    _require(len(pixels) == area and not (literals or words.read() or source.read()), "the record is just the frame")
    return np.frombuffer(b"".join(pixels), np.uint8).reshape(area, depth).T.tobytes()
