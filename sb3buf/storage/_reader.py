"""Decoding a batch of slots."""

import math
from itertools import pairwise

import numpy as np

from sb3buf.codecs._base import BatchCodec, FormatError
from sb3buf.codecs._records import SPAN_COLUMNS
from sb3buf.storage import _segments, _threads
from sb3buf.storage._format import Format
from sb3buf.storage._streams import Streams

_THREADED_BYTES = 4 << 20
_LONG_RECORD = 2048
_CALL_BYTES = 32 << 10  # copying this much takes about as long as a call of join
_PIECE_BYTES = 1 << 20  # what is decoded before the tables and the layout are applied, so that it is still cached


def read(
    references: np.ndarray,
    streams: Streams,
    formats: dict[int, Format],
    slots: np.ndarray,
    column: int,
    out: np.ndarray,
    stride: int,
    arrays: list[np.ndarray],
) -> None:
    """Fill ``arrays``, one for each column from ``column`` on, which lie ``stride`` bytes apart in ``out``."""
    newest, count = next(reversed(formats.values())), len(slots)
    threaded = _threads.THREADS > 1 and _worth_threads(newest, streams, len(references), stride * len(arrays))
    if _kernels_only(formats) if threaded else newest.decodes_in_place:
        _decode(references, streams, formats, slots, column, (out, 0, stride), arrays, threaded)
        return

    step = math.ceil(count / (2 * _threads.THREADS)) if threaded else count
    if not newest.decodes_in_place:
        step = min(step, max(_PIECE_BYTES // (newest.coded.nbytes * newest.layout.stack * len(arrays)), 1))

    def decode_piece(first: int) -> None:
        piece, start = slice(first, first + step), first * (arrays[0].nbytes // count)
        _decode(references, streams, formats, slots[piece], column, (out, start, stride), [it[piece] for it in arrays])

    _threads.share(decode_piece, range(0, count, step), threaded)


def _kernels_only(formats: dict[int, Format]) -> bool:
    """Whether threads would have nothing to do but call a codec's kernel, and so seldom wait for the GIL."""
    return all(format.decodes_in_place and isinstance(format.codec, BatchCodec) for format in formats.values())


def _worth_threads(format: Format, streams: Streams, slots: int, output_bytes: int) -> bool:
    if format.compiled:
        return output_bytes >= _THREADED_BYTES
    # A library is called for each frame, and threads that make short calls only queue for the GIL.
    return format.codec._built_in and 8 * output_bytes >= _THREADED_BYTES and streams.nbytes >= _LONG_RECORD * slots


def _decode(
    references: np.ndarray,
    streams: Streams,
    formats: dict[int, Format],
    slots: np.ndarray,
    column: int,
    in_place: tuple[np.ndarray, int, int],
    arrays: list[np.ndarray],
    threaded: bool = False,
) -> None:
    """One pass for each format, newest first, until every item is found. Usually the first finds all."""
    count, columns = len(slots), len(arrays)
    found, missing = np.zeros((columns, count), np.bool_), columns * count
    for number, format in reversed(formats.items()):
        stack, frame, target = format.layout.stack, format.coded, in_place
        if not format.decodes_in_place:
            before = found.copy()
            frames = np.empty((columns, count, stack * frame.nbytes), np.uint8)
            target = frames.reshape(-1), 0, frames[0].size
        spans, firsts = np.empty((count * columns * stack, SPAN_COLUMNS), np.int64), np.empty(count + 1, np.int64)
        listed, items = _segments.locate(
            references, slots, column, streams.table, streams.counts, number, stack, frame.nbytes, *target, found,
            spans, firsts,
        )  # fmt: skip
        if listed < 0:
            break
        if threaded and 4 * items > columns * count:
            _share_spans(format, spans, firsts[_threads.tapering(count)].tolist(), target[0])
        elif listed:
            format.codec._decode_spans(spans[:listed], frame, target[0])
        if items and not format.decodes_in_place:
            for part, array in enumerate(arrays):
                if items == columns * count:
                    format.join(frames[part], array)
                else:
                    _join_some(format, frames[part], found[part] & ~before[part], array)
        missing -= items
        if not missing:
            return
    raise FormatError("damaged data: a slot refers to a frame that its segments do not hold")


def _share_spans(format: Format, spans: np.ndarray, bounds: list[int], out: np.ndarray) -> None:
    pieces = [spans[first:end] for first, end in pairwise(bounds) if first < end]
    _threads.share(lambda piece: format.codec._decode_spans(piece, format.coded, out), pieces, len(pieces) > 1)


def _join_some(format: Format, frames: np.ndarray, marked: np.ndarray, out: np.ndarray) -> None:
    """Join the marked items: a stretch at a time, unless copying them together is cheaper than the calls."""
    stretches = np.flatnonzero(np.diff(marked, prepend=False, append=False)).reshape(-1, 2).tolist()
    if len(stretches) * _CALL_BYTES <= marked.sum() * out[0].nbytes:
        for first, end in stretches:
            format.join(frames[first:end], out[first:end])
    else:
        joined = np.empty((marked.sum(), *out.shape[1:]), out.dtype)
        format.join(frames[marked], joined)
        out[marked] = joined
