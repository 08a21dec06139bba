"""Changing dtype without changing a value."""

from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from sb3buf.codecs.contract import as_bytes


def numeric_dtype(dtype: DTypeLike, what: str) -> np.dtype:
    try:
        resolved = np.dtype(dtype)
    except (TypeError, ValueError, SyntaxError):
        raise ValueError(f"{what} must be a NumPy dtype, not {dtype!r}") from None
    if resolved.kind not in "biufc" or not resolved.isnative:
        raise ValueError(f"{what} must be a boolean or numeric dtype in native byte order, not {resolved}")
    return resolved


def find_smallest_dtype(max_val: float, signed: bool = False, fallback: Any = np.float32) -> Any:
    """The narrowest integer type that reaches ``max_val``, or else float32, float64 or ``fallback``."""
    for name in (f"{'int' if signed else 'uint'}{bits}" for bits in (8, 16, 32, 64)):
        if max_val <= np.iinfo(name).max:
            return np.dtype(name).type
    return next((wide for wide in (np.float32, np.float64) if max_val <= float(np.finfo(wide).max)), fallback)


def cast(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """``astype`` for callers that check the result themselves."""
    with np.errstate(all="ignore"):
        return (values if dtype.kind == "c" else values.real).astype(dtype)


def cast_exactly(values: np.ndarray, elem_type: np.dtype) -> np.ndarray:
    """``values`` as ``elem_type``, provided that every bit pattern comes back."""
    if values.dtype == elem_type:
        return values
    narrowed = cast(values, elem_type)
    changed = as_bytes(cast(narrowed, values.dtype)) != as_bytes(values)
    lost = changed.reshape(-1, values.itemsize).any(axis=1) if changed.any() else np.zeros(values.size, bool)
    if values.dtype.kind in "iu" and elem_type.kind in "iu":  # -1 comes back from 255, but was wrapped
        lost |= ((values < 0) != (narrowed < 0)).reshape(-1)
    if lost.any():
        first = int(lost.argmax())  # a short float prints as the very value that it misses, and Python's does not
        raise ValueError(
            f"the {values.dtype} value {values.flat[first]!s} does not survive elem_type={elem_type} "
            f"(it would become {narrowed.item(first)!s}); leave elem_type out, or choose a wider one"
        )
    return narrowed
