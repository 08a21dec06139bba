"""Run-length encoding of the flattened frame."""

import numpy as np
from numpy.typing import DTypeLike

from sb3buf._kernels.jit import kernel
from sb3buf._kernels.tables import PADDING
from sb3buf._kernels.words import copy, differences, equal, fill, load8, load64, lowest_bit, store64
from sb3buf.codecs.casting import cast_exactly, numeric_dtype
from sb3buf.codecs.contract import BYTE_TRAITS, Codec, FormatError, as_bytes, output_bytes


class Rle(Codec):
    """Each run is a value, a length and, with ``pos_type``, a start within its slice of the frame.

    A run longer than ``len_type`` holds is split, and the frame is cut into slices that ``pos_type``
    can address. ``auto_slice`` makes both types uint8.
    """

    name, traits = "rle", BYTE_TRAITS

    def __init__(
        self,
        elem_type: DTypeLike | None = None,
        len_type: DTypeLike = "uint16",
        pos_type: DTypeLike | None = None,
        auto_slice: bool = False,
    ) -> None:
        self.elem_type = None if elem_type is None else numeric_dtype(elem_type, "elem_type").name
        self.len_type = _counting_type(len_type, "len_type")
        self.pos_type = None if pos_type is None else _counting_type(pos_type, "pos_type")
        self.auto_slice = bool(auto_slice)
        lengths = np.iinfo("uint8" if auto_slice else self.len_type)
        starts = np.iinfo("uint8" if auto_slice else self.pos_type or "int64")
        self._longest, self._slice = min(lengths.max, 2**40), min(starts.max, 2**40) + 1
        self._field_bytes = lengths.bits // 8, starts.bits // 8 if self.pos_type else 0

    def encode(self, frame: np.ndarray) -> bytes:
        frame = np.asarray(frame)
        values = cast_exactly(frame, np.dtype(self.elem_type or frame.dtype))
        runs = np.empty(values.size * (values.itemsize + sum(self._field_bytes)) + PADDING, np.uint8)
        size = _encode(as_bytes(values), values.itemsize, *self._field_bytes, self._longest, self._slice, runs)
        return runs[:size].tobytes()

    def decode(self, data: bytes, out: np.ndarray) -> np.ndarray:
        output_bytes(out)
        values = out if self.elem_type is None or out.dtype == self.elem_type else np.empty(out.shape, self.elem_type)
        runs = np.frombuffer(bytes(data) + bytes(PADDING), np.uint8)
        if not _decode(runs, values.itemsize, *self._field_bytes, self._slice, as_bytes(values)):
            raise FormatError(f"damaged rle data: its runs do not add up to the frame's {out.size} elements")
        if values is not out:
            with np.errstate(all="ignore"):
                out[...] = values
        return out


def _counting_type(dtype: DTypeLike, what: str) -> str:
    resolved = numeric_dtype(dtype, what)
    if resolved.kind not in "iu":
        raise ValueError(f"{what} counts elements, so it must be an integer dtype, not {resolved}")
    return resolved.name


@kernel
def _encode(
    values: np.ndarray, width: int, len_bytes: int, pos_bytes: int, longest: int, piece: int, runs: np.ndarray
) -> int:
    count, start, size = len(values) // width, 0, 0
    while start < count:
        limit = min(count, start + longest, start - start % piece + piece) * width
        at = (start + 1) * width
        # A run ends at the first byte that differs from the byte one element before it.
        while at + 32 <= limit:
            changed = differences(values, at, values, at - width)
            if changed:
                at += lowest_bit(changed)
                break
            at += 32
        while at < limit and load8(values, at) == load8(values, at - width):
            at += 1
        copy(runs, size, values, start * width, width)
        store64(runs, size + width, at // width - start)
        store64(runs, size + width + len_bytes, start % piece)
        size += width + len_bytes + pos_bytes
        start = at // width
    return size


@kernel
def _decode(runs: np.ndarray, width: int, len_bytes: int, pos_bytes: int, piece: int, out: np.ndarray) -> bool:
    size, step, count, start = len(runs) - PADDING, width + len_bytes + pos_bytes, len(out) // width, 0
    if size % step:
        return False
    for run in range(0, size, step):
        length = load64(runs, run + width) & ((1 << min(8 * len_bytes, 62)) - 1)
        position = load64(runs, run + width + len_bytes) & ((1 << min(8 * pos_bytes, 62)) - 1)
        if not 0 < length <= count - start or (pos_bytes and position != start % piece):
            return False
        at, total = start * width, length * width
        if equal(runs, run, runs, run + 1, width - 1):
            fill(out, at, load8(runs, run), total)
        else:
            copy(out, at, runs, run, width)
            done = width
            while done < total:
                copy(out, at + done, out, at, min(done, total - done))
                done *= 2
        start += length
    return start == count
