"""``auto``: a list of candidates, of which the cheapest is taken."""

from collections.abc import Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from sb3buf.codecs.contract import BYTE_TRAITS, Codec, FormatError, FrameType, output_bytes
from sb3buf.codecs.edges import Edges
from sb3buf.codecs.libraries import Zstd
from sb3buf.codecs.matches import Matches
from sb3buf.codecs.planes import Planes
from sb3buf.codecs.raw import Raw
from sb3buf.codecs.tiles import Tiles
from sb3buf.codecs.transforms import ColourTable, Interleave, TableFull, Transform, ValueTable

if TYPE_CHECKING:
    from sb3buf.codecs.pipeline import Pipeline


class Candidate(NamedTuple):
    """A pipeline to try. Those of its transforms that cannot take the frames are left out."""

    transforms: tuple[type[Transform], ...]
    codec: Codec
    good_enough: float = 0.0  # it is not tried once a frame has shrunk to this share, nor are its kernels compiled

    @classmethod
    def of(cls, pipeline: "Pipeline") -> "Candidate":
        return cls(tuple(map(type, pipeline.transforms)), pipeline.codec)


_TABLES = ValueTable, ColourTable
CANDIDATES = [
    Candidate((ValueTable,), Raw()),
    Candidate(_TABLES, Edges()),
    Candidate(_TABLES, Tiles()),
    Candidate((ValueTable,), Matches(), 1 / 16),
    Candidate(_TABLES, Zstd(3)),
    Candidate((ValueTable, Interleave), Zstd(3), 1 / 8),
    Candidate((ValueTable,), Planes(), 1 / 16),
    Candidate((), Planes(), 1 / 16),
]


def candidates_for(codec: Codec) -> list[Candidate]:
    if isinstance(codec, Auto):
        return CANDIDATES
    orders = [(), (Interleave,)] if codec.traits.any_order else [()]
    return [Candidate((ValueTable, *order), codec) for order in orders]


_NUMBERED: tuple[Codec, ...] = (Raw(), Edges(), Zstd(3))  # those that a frame on its own can name
_NARROWED = 0x80
_PLAIN_SHARE = 1 / 64  # once a frame is this small, a slower codec cannot gain enough


class Auto(Codec):
    """In a store, it tries the candidates on recent frames. Alone, a frame's first byte names its own choice."""

    name, traits = "auto", BYTE_TRAITS

    def encode(self, frame: np.ndarray) -> bytes:
        frame, flag, table = np.ascontiguousarray(frame), 0, b""
        with suppress(TableFull):
            if frame.size > 512 and ValueTable.result(kind := FrameType(frame.shape, frame.dtype)):
                values = ValueTable(kind)
                frame = values.apply(frame)
                flag, table = _NARROWED, bytes([len(values.entries) - 1]) + values.entries[1:].tobytes()
        rows = _as_rows(frame)
        records: Mapping[int, bytes] = {1: _NUMBERED[1].encode(rows)}
        if len(records[1]) > _PLAIN_SHARE * frame.nbytes:
            records = {**records, **{number: _NUMBERED[number].encode(rows) for number in (0, 2)}}
        best = min(records, key=lambda number: len(records[number]))
        return bytes([flag | best]) + table + records[best]

    def decode(self, data: bytes, out: np.ndarray) -> np.ndarray:
        output_bytes(out)
        if not data or data[0] & ~_NARROWED >= len(_NUMBERED):
            raise FormatError("damaged auto data: it does not start with a known codec")
        codec = _NUMBERED[data[0] & ~_NARROWED]
        if not data[0] & _NARROWED:
            codec.decode(data[1:], _as_rows(out))
            return out
        end = 2 + int.from_bytes(data[1:2], "little") * out.itemsize
        if out.itemsize not in (2, 4, 8) or end > len(data):
            raise FormatError(f"damaged auto data: its value table does not fit a frame of {out.dtype}")
        table = np.frombuffer(bytes(out.itemsize) + data[2:end], f"u{out.itemsize}")
        numbers = codec.decode(data[end:], _as_rows(np.empty(out.shape, np.uint8)))
        if numbers.max(initial=0) >= len(table):
            raise FormatError("damaged auto data: a value is not in its table")
        np.take(table, numbers.reshape(-1), out=out.reshape(-1).view(table.dtype), mode="clip")
        return out


def _as_rows(frame: np.ndarray) -> np.ndarray:
    """(height, width, channels) has ``height`` rows, not one for each pixel."""
    channels_last = frame.ndim >= 3 and frame.size and frame.shape[-1] < min(frame.shape[-3:-1])
    return frame.reshape(-1, frame.shape[-2] * frame.shape[-1]) if channels_last else frame
