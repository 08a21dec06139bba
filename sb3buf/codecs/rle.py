"""Run-length encoding of the flattened frame."""

import numpy as np
from numpy.typing import DTypeLike

from sb3buf._kernels.jit import Bytes, kernel
from sb3buf._kernels.tables import PADDING
from sb3buf._kernels.words import copy, differences, equal, fill, load8, load64, store64, trailing_zeros
from sb3buf.codecs.casting import cast_exactly, numeric_dtype
from sb3buf.codecs.contract import BYTE_TRAITS, Codec, FormatError, as_bytes, output_bytes

_ENDLESS = 2**40  # more elements than any frame has, and few enough for a kernel's sums


class Rle(Codec):
    """Each run is a value, a length and, with ``pos_type``, a start within its slice of the frame.

    A run longer than ``len_type`` holds is split, and the frame is cut into slices that ``pos_type``
    can address. ``auto_slice`` makes both types uint8.
    """

    name = "rle"
    traits = BYTE_TRAITS

    def __init__(
        self,
        elem_type: DTypeLike | None = None,
        len_type: DTypeLike = "uint16",
        pos_type: DTypeLike | None = None,
        auto_slice: bool = False,
    ) -> None:
        self.elem_type = None
        if elem_type is not None:
            self.elem_type = numeric_dtype(elem_type, "elem_type").name
        self.len_type = _counting_type(len_type, "len_type")
        self.pos_type = None
        if pos_type is not None:
            self.pos_type = _counting_type(pos_type, "pos_type")
        self.auto_slice = bool(auto_slice)

        lengths = np.iinfo("uint8" if auto_slice else self.len_type)
        self._longest = min(lengths.max, _ENDLESS)
        self._slice = 256 if auto_slice else _ENDLESS
        pos_bytes = 0
        if self.pos_type:
            starts = np.iinfo("uint8" if auto_slice else self.pos_type)
            self._slice = min(starts.max + 1, _ENDLESS)
            pos_bytes = starts.bits // 8
        self._field_bytes = (lengths.bits // 8, pos_bytes)

    def encode(self, frame: np.ndarray) -> bytes:
        values = np.asarray(frame)
        if self.elem_type:
            values = cast_exactly(values, np.dtype(self.elem_type))
        run_bytes = values.itemsize + sum(self._field_bytes)
        runs = np.empty(values.size * run_bytes + PADDING, np.uint8)
        size = _encode(as_bytes(values), values.itemsize, *self._field_bytes, self._longest, self._slice, runs)
        return runs[:size].tobytes()

    def decode(self, data: bytes, out: np.ndarray) -> np.ndarray:
        output_bytes(out)  # refuses an array that cannot be filled
        values = out
        if self.elem_type and out.dtype != self.elem_type:
            values = np.empty(out.shape, self.elem_type)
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
    values: Bytes, width: int, len_bytes: int, pos_bytes: int, longest: int, per_slice: int, runs: Bytes
) -> int:
    """Write the runs of elements of ``width`` bytes, and return their size."""
    count = len(values) // width
    start = size = 0
    while start < count:
        position = start % per_slice
        limit = min(count, start + longest, start - position + per_slice) * width
        # A run ends at the first byte that differs from the byte one element before it.
        at = (start + 1) * width
        while at + 32 <= limit:
            changed = differences(values, at, values, at - width)
            if changed:
                at += trailing_zeros(changed)
                break
            at += 32
        while at < limit and load8(values, at) == load8(values, at - width):
            at += 1
        end = at // width
        # Each number is written as a whole word, and what follows overwrites the bytes beyond its field.
        copy(runs, size, values, start * width, width)
        store64(runs, size + width, end - start)
        store64(runs, size + width + len_bytes, position)
        size += width + len_bytes + pos_bytes
        start = end
    return size


@kernel
def _decode(runs: Bytes, width: int, len_bytes: int, pos_bytes: int, per_slice: int, out: Bytes) -> bool:
    """Fill ``out`` from runs that are followed by PADDING, and say whether they were valid."""
    size = len(runs) - PADDING
    run_bytes = width + len_bytes + pos_bytes
    if size % run_bytes:
        return False
    count = len(out) // width
    length_mask = (1 << min(8 * len_bytes, 62)) - 1
    position_mask = (1 << min(8 * pos_bytes, 62)) - 1
    start = 0
    for run in range(0, size, run_bytes):
        length = load64(runs, run + width) & length_mask
        position = load64(runs, run + width + len_bytes) & position_mask
        if not 0 < length <= count - start or (pos_bytes and position != start % per_slice):
            return False
        at = start * width
        total = length * width
        if equal(runs, run, runs, run + 1, width - 1):  # all of the value's bytes are alike
            fill(out, at, load8(runs, run), total)
        else:
            # Write the value once, and then double what is there.
            copy(out, at, runs, run, width)
            done = width
            while done < total:
                copy(out, at + done, out, at, min(done, total - done))
                done *= 2
        start += length
    return start == count
