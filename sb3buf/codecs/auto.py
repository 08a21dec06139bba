"""``auto``, as a codec for one frame on its own. In a store, ``selection.py`` chooses for it instead.

A record's first byte is the number of the codec that wrote the rest. If its top bit is set, that codec was given the
numbers of a value table, which comes next: a count, and the values other than zero.
"""

from contextlib import suppress

import numpy as np

from sb3buf.codecs.contract import BYTE_TRAITS, Codec, FormatError, FrameType, output_bytes
from sb3buf.codecs.edges import Edges
from sb3buf.codecs.libraries import Zstd
from sb3buf.codecs.raw import Raw
from sb3buf.codecs.transforms import TableFull, ValueTable

_CODECS = [Raw(), Edges(), Zstd(3)]
_RAW, _EDGES, _ZSTD = range(3)
_HAS_TABLE = 0x80
_SMALL_ENOUGH = 1 / 64  # once a frame has shrunk to this share, a slower codec cannot gain enough


class Auto(Codec):
    """Takes the best of several codecs."""

    name = "auto"
    traits = BYTE_TRAITS

    def encode(self, frame: np.ndarray) -> bytes:
        frame = np.ascontiguousarray(frame)
        frame_type = FrameType(frame.shape, frame.dtype)
        flag = 0
        stored_table = b""
        if frame.size > 512 and ValueTable.result(frame_type):
            table = ValueTable(frame_type)
            with suppress(TableFull):
                frame = table.apply(frame)
                flag = _HAS_TABLE
                values = table.entries[1:]
                stored_table = bytes([len(values)]) + values.tobytes()

        rows = _as_rows(frame)
        records = {_EDGES: _CODECS[_EDGES].encode(rows)}
        if len(records[_EDGES]) > _SMALL_ENOUGH * frame.nbytes:
            for number in (_RAW, _ZSTD):
                records[number] = _CODECS[number].encode(rows)
        best = min(records, key=lambda number: len(records[number]))
        return bytes([flag | best]) + stored_table + records[best]

    def decode(self, data: bytes, out: np.ndarray) -> np.ndarray:
        target = output_bytes(out)
        if not data or data[0] & ~_HAS_TABLE >= len(_CODECS):
            raise FormatError("damaged auto data: it does not start with a known codec")
        codec = _CODECS[data[0] & ~_HAS_TABLE]
        if not data[0] & _HAS_TABLE:
            codec.decode(data[1:], _as_rows(out))
            return out

        table_end = 2 + int.from_bytes(data[1:2], "little") * out.itemsize
        if out.itemsize not in (2, 4, 8) or table_end > len(data):
            raise FormatError(f"damaged auto data: its value table does not fit a frame of {out.dtype}")
        table = np.frombuffer(bytes(out.itemsize) + data[2:table_end], f"u{out.itemsize}")
        numbers = codec.decode(data[table_end:], _as_rows(np.empty(out.shape, np.uint8)))
        if numbers.max(initial=0) >= len(table):
            raise FormatError("damaged auto data: a value is not in its table")
        np.take(table, numbers.ravel(), out=target.view(table.dtype), mode="clip")
        return out


def _as_rows(frame: np.ndarray) -> np.ndarray:
    """A view in which (height, width, channels) has ``height`` rows, and not one for each pixel."""
    if frame.ndim >= 3 and frame.size and frame.shape[-1] < min(frame.shape[-3:-1]):
        return frame.reshape(-1, frame.shape[-2] * frame.shape[-1])
    return frame
