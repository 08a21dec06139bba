"""``auto`` for a frame on its own. A store goes further, and chooses with a view of recent frames."""

import numpy as np

from sb3buf.codecs._base import Codec, FormatError, output_bytes
from sb3buf.codecs._edges import Edges
from sb3buf.codecs._libraries import Raw, Zstd
from sb3buf.codecs._palette import Palette, PaletteFull

_INNER: tuple[Codec, ...] = (Raw(), Edges(), Zstd())
_NARROWED = 0x80


class Auto(Codec, built_in=True):
    """The best of ``none``, ``edges`` and ``zstd``, after a value table where one fits.

    One byte names the choice. If its top bit is set, a count and that many non-zero patterns follow.
    """

    name = "auto"

    def encode(self, frame: np.ndarray) -> bytes:
        frame = np.ascontiguousarray(frame)
        flag, table = 0, b""
        if frame.itemsize in (2, 4, 8) and frame.size > 512:
            palette = Palette(frame.itemsize)
            try:
                frame = palette.narrow(frame)
                flag, table = _NARROWED, bytes([len(palette.entries) - 1]) + palette.entries[1:].tobytes()
            except PaletteFull:
                pass
        records = {1: _INNER[1].encode(_as_rows(frame))}
        if len(records[1]) * 64 > frame.nbytes:  # zstd does not beat edges on frames this plain
            records |= {choice: _INNER[choice].encode(frame) for choice in (0, 2)}
        choice = min(records, key=lambda choice: len(records[choice]))
        return bytes([flag | choice]) + table + records[choice]

    def decode(self, data: bytes, out: np.ndarray) -> np.ndarray:
        output_bytes(out)
        if not data or data[0] & ~_NARROWED >= len(_INNER):
            raise FormatError("damaged auto data: it does not start with a known codec")
        codec = _INNER[data[0] & ~_NARROWED]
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
