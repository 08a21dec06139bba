"""Plain, slow versions of the kernels, written from docs/format.md. The tests hold the kernels to them."""

import itertools
import math

import numpy as np

from sb3buf import codecs
from sb3buf.codecs import _edges as edges

KEY, DELTA, BLANK, RAW = range(4)


def rle_encode(frame, len_type, pos_type):
    values, longest = frame.reshape(-1), np.iinfo(len_type).max
    piece = np.iinfo(pos_type).max + 1 if pos_type else len(values)
    data = b""
    for first in range(0, len(values), piece):
        start = 0
        for value, run in itertools.groupby(element.tobytes() for element in values[first : first + piece]):
            left = len(list(run))
            while left:
                length = min(left, longest)
                data += value + np.array(length, len_type).tobytes()
                data += np.array(start, pos_type).tobytes() if pos_type else b""
                start, left = start + length, left - length
    return data


def _edge_codes():
    """The canonical prefix code: {bits as text: (operation, lowest number, extra bits)}."""
    codes, code, previous = {}, 0, 0
    for operation, length, low, extra in sorted(edges.SYMBOLS, key=lambda symbol: symbol[1]):
        code <<= length - previous
        codes[f"{code:0{length}b}"] = operation, low, extra
        code, previous = code + 1, length
    return codes


def edges_decode(record, height, width):
    bits, codes = iter(np.unpackbits(np.frombuffer(record, np.uint8), bitorder="little").tolist()), _edge_codes()

    def number(count):
        return sum(next(bits) << place for place in range(count))

    def token():
        code = ""
        while code not in codes:
            code += str(next(bits))
        operation, low, extra = codes[code]
        return operation, low + number(extra)

    rows, above, recent = [], [(width, 0, 0)], [1, 2]
    runs, cursor, x = [], 0, 0
    while len(rows) < height:
        operation, n = token()
        if operation == edges.SAME:
            rows += [rows[-1]] * n
            continue
        if operation == edges.PASS:
            cursor += n
            continue
        if operation in (edges.MOVE, edges.SLOPE):
            end, value, slope = above[cursor]
            shift = n + slope if operation == edges.SLOPE else n
            runs.append((end + shift, value, shift))
            cursor += 1
        elif operation == edges.FINISH:
            runs.append((width, above[-1][1], 0))
        else:
            cursor = next(run for run in range(cursor, len(above)) if above[run][0] > x)
            if operation == edges.NEW_LITERAL:
                recent = [number(8), recent[0]]
            elif operation == edges.NEW_EARLIER:
                recent.reverse()
            end = x + n if n else width
            runs.append((end, above[cursor][1] if operation == edges.NEW_ABOVE else recent[0], 0))
            cursor = next((run for run in range(cursor, len(above)) if above[run][0] > end), len(above) - 1)
        x = runs[-1][0]
        if x == width:
            ends, values, _ = zip(*runs, strict=True)
            rows.append(np.repeat(values, np.diff(ends, prepend=0)))
            above, runs, cursor, x = runs, [], 0, 0
    return np.array(rows, np.uint8)


def tiles_decode(records, dictionary, height, width):
    """The frame at the end of a key and its deltas."""
    corners = [(min(y, height - 4), min(x, width - 4)) for y in range(0, height, 4) for x in range(0, width, 4)]
    size, positions = (3, 1 << 9) if len(corners) < 512 else (4, 1 << 16)
    backdrop, *tokens = (int.from_bytes(records[at : at + size], "little") for at in range(0, len(records), size))
    ids, page = np.frombuffer(dictionary, "<u2", len(corners), 16 * backdrop).tolist(), 0
    for tile, position in (divmod(token, positions) for token in tokens):
        if position == positions - 1:
            page = tile << 15
        else:
            ids[position] = page + tile
    frame = np.empty((height, width), np.uint8)
    for (y, x), tile in zip(corners, ids, strict=True):
        frame[y : y + 4, x : x + 4] = np.frombuffer(dictionary, np.uint8, 16, 16 * tile).reshape(4, 4)
    return frame


def _entries(segment, count):
    words = np.frombuffer(segment[len(segment) - 4 * count :], "<u4")[::-1]
    return (words >> 30).tolist(), [0, *(words & (1 << 30) - 1).tolist()]


def _segment_of(store, env, frame):
    for (stream, first, count, number, context), segment in zip(store["table"], store["segments"], strict=True):
        if stream == env and first <= frame < first + count:
            form = next(form for form in store["formats"] if form["number"] == number)
            dictionary = store["contexts"][context].tobytes() if context >= 0 else b""
            return segment.tobytes(), frame - first, count, form, dictionary
    raise LookupError(f"frame {frame} of env {env} is in no segment")


def _read_frame(store, env, frame, shape, dtype):
    segment, at, count, form, dictionary = _segment_of(store, env, frame)
    kinds, offsets = _entries(segment, count)
    if kinds[at] == BLANK:
        return np.zeros(shape, dtype)
    key = max(entry for entry in range(at + 1) if kinds[entry] in (KEY, RAW))
    data, size = segment[offsets[key] : offsets[at + 1]], (math.prod(shape[:-1]), shape[-1] * dtype.itemsize)
    if kinds[key] == RAW:
        decoded = data
    elif form["codec"]["id"] == "edges":
        decoded = edges_decode(data, *size)
    elif form["codec"]["id"] == "tiles":
        decoded = tiles_decode(data, dictionary, *size)
    else:
        decoded = codecs.get(form["codec"]).decode(data, np.empty(shape, dtype))
    return np.frombuffer(decoded, dtype).reshape(shape)


def read_item(store, row, env, column=0):
    """One item of a store's state."""
    shape, dtype, end = tuple(store["item_shape"]), np.dtype(store["dtype"]), int(store["index"][row, env, column])
    if not end:
        return np.zeros(shape, dtype)
    form = _segment_of(store, env, end - 1)[3]
    stack, order = form["stack"], form["order"]
    if order == "last":
        planar = (*shape[:-3], shape[-1], *shape[-3:-1])
    else:
        planar = (stack, *shape[:-1], shape[-1] // stack) if order == "wide" else shape or (1,)
    frame_shape = (planar[0] // stack, *planar[1:])
    numbered = form["values"] is not None or form["colours"] is not None
    coded = frame_shape if form["colours"] is None else frame_shape[-2:], np.dtype(np.uint8) if numbered else dtype
    frames = [_read_frame(store, env, frame, *coded) for frame in range(end - stack, end)]
    if form["colours"] is not None:
        planes = range(math.prod(frame_shape[:-2]))
        frames = [[(form["colours"][frame] >> 8 * plane).astype(np.uint8) for plane in planes] for frame in frames]
    item = np.array(frames).reshape(planar)
    item = (item if form["values"] is None else form["values"][item]).view(dtype)
    if order == "wide":
        return np.concatenate(list(item), axis=-1)
    return np.moveaxis(item, -3, -1) if order == "last" else item.reshape(shape)


def records_with_bytes(store):
    """How many frames of a store's state take any room."""
    pairs = zip(store["segments"], store["table"][:, 2], strict=True)
    return sum(np.count_nonzero(np.diff(_entries(segment.tobytes(), count)[1])) for segment, count in pairs)


def new_frames(last, item):
    """The frames of a stack that do not continue the last one."""
    overlaps = (n for n in range(len(item), 0, -1) if last is not None and np.array_equal(last[-n:], item[:n]))
    return item[next(overlaps, 0) :]


def live_segments(store):
    """The rows of a store's table that some slot needs."""
    stack = max(form["stack"] for form in store["formats"])
    return [
        row
        for row, (stream, first, count, _, _) in enumerate(store["table"])
        if any(first < end < first + count + stack for end in store["index"][:, stream].reshape(-1).tolist())
    ]
