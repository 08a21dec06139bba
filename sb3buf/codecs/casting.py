"""Changing dtype without changing a value."""

import numpy as np
from numpy.typing import DTypeLike

from sb3buf.codecs.contract import as_bytes


def numeric_dtype(dtype: DTypeLike, name: str) -> np.dtype:
    """The dtype that the argument ``name`` stands for, provided that it is one that can be stored."""
    try:
        resolved = np.dtype(dtype)
    except (TypeError, ValueError, SyntaxError):
        raise ValueError(f"{name} must be a NumPy dtype, not {dtype!r}") from None
    if resolved.kind not in "biufc" or not resolved.isnative:
        raise ValueError(f"{name} must be a boolean or numeric dtype in native byte order, not {resolved}")
    return resolved


def find_smallest_dtype(max_val: float, signed: bool = False, fallback: DTypeLike = np.float32) -> DTypeLike:
    """The narrowest integer type that reaches ``max_val``, or else float32, float64 or ``fallback``."""
    kind = "i" if signed else "u"
    for size in (1, 2, 4, 8):
        dtype = np.dtype(f"{kind}{size}")
        if max_val <= np.iinfo(dtype).max:
            return dtype.type
    for float_type in (np.float32, np.float64):
        if max_val <= float(np.finfo(float_type).max):
            return float_type
    return fallback


def cast(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """``astype`` without its warnings, for callers that check the result themselves."""
    if dtype.kind != "c":
        values = values.real
    with np.errstate(all="ignore"):
        return values.astype(dtype)


def cast_exactly(values: np.ndarray, elem_type: np.dtype) -> np.ndarray:
    """``values`` as ``elem_type``, provided that every bit pattern comes back."""
    if values.dtype == elem_type:
        return values
    narrowed = cast(values, elem_type)
    changed_bytes = as_bytes(cast(narrowed, values.dtype)) != as_bytes(values)
    lost = np.flatnonzero(changed_bytes) // values.itemsize
    if not lost.size and values.dtype.kind in "iu":  # -1 comes back from 255, but was wrapped
        lost = np.flatnonzero((values < 0) != (narrowed < 0))
    if lost.size:
        # A short float of NumPy's prints as the very value that it misses, and Python's float does not.
        raise ValueError(
            f"the {values.dtype} value {values.flat[lost[0]]!s} does not survive elem_type={elem_type} "
            f"(it would become {narrowed.item(lost[0])!s}); leave elem_type out, or choose a wider one"
        )
    return narrowed
