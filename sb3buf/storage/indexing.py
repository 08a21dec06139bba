"""NumPy's indexing rules, applied to the slots of an array that is not in memory."""

from typing import Any

import numpy as np


def select(index: Any, lead: tuple[int, ...], item_ndim: int) -> tuple[np.ndarray, tuple[Any, ...]] | None:
    """Split ``index`` into flat positions on the ``lead`` axes and a basic index of each item.

    Returns None for the rare index that ties the two together, such as arrays on both.
    """
    if len(lead) == 1 and type(index) is np.ndarray and index.ndim and index.dtype.kind == "i":  # a rollout's batch
        return _positions(index, lead[0], 0), ()
    parts: list[Any] = []
    for part in index if isinstance(index, tuple) else (index,):
        if part is None or isinstance(part, bool | np.bool_):
            return None
        if not (isinstance(part, slice) or part is Ellipsis):
            part = np.asarray(part, None if np.size(part) or isinstance(part, np.ndarray) else np.intp)
            if part.dtype == bool:
                if any(earlier is Ellipsis for earlier in parts) or not part.ndim:
                    return None
                if part.shape != lead[len(parts) : len(parts) + part.ndim]:
                    return None
                parts += np.nonzero(part)
                continue
            if part.dtype.kind not in "iu":
                raise IndexError(f"only integers, slices and integer or boolean arrays are indices, not {part.dtype}")
        parts.append(part)

    ellipses = [at for at, part in enumerate(parts) if part is Ellipsis]
    spare = len(lead) + item_ndim - len(parts) + len(ellipses)
    if spare < 0 or len(ellipses) > 1 or (ellipses and not spare):
        return None
    at = ellipses[0] if ellipses else len(parts)
    parts[at : at + 1] = [slice(None)] * spare
    leading, trailing = parts[: len(lead)], parts[len(lead) :]
    arrays = any(isinstance(part, np.ndarray) and part.ndim for part in parts)
    if arrays and not all(isinstance(part, slice) for part in trailing):
        return None

    positions = [_positions(part, size, axis) for axis, (part, size) in enumerate(zip(leading, lead, strict=True))]
    flat = positions[0]
    if len(lead) == 2:
        independent = any(isinstance(part, slice) for part in leading)
        try:
            flat = np.add.outer(flat * lead[1], positions[1]) if independent else flat * lead[1] + positions[1]
        except ValueError:
            raise IndexError(f"index arrays of shapes {flat.shape} and {positions[1].shape} do not broadcast") from None
    return np.asarray(flat), tuple(part if isinstance(part, slice) else int(part) for part in trailing)


def _positions(part: slice | np.ndarray, size: int, axis: int) -> np.ndarray:
    if isinstance(part, slice):
        return np.arange(*part.indices(size), dtype=np.int64)
    if part.size:
        low, high = int(part.min()), int(part.max())
        if low < -size or high >= size:
            raise IndexError(f"index {low if low < -size else high} is out of bounds for axis {axis} with size {size}")
        if low < 0:
            return part.astype(np.int64) % size
    return part.astype(np.int64, copy=False)
