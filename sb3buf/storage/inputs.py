"""Checking what is given to be stored."""

from contextlib import suppress
from numbers import Integral
from typing import Any

import numpy as np

from sb3buf.codecs.casting import cast

_PIECE_BYTES = 8 << 20


def check_count(value: object, name: str) -> None:
    if not isinstance(value, Integral) or int(value) < 1:
        raise ValueError(f"{name} must be a positive integer, not {value!r:.40}")


def as_numbers(value: Any, field: str) -> np.ndarray:
    if type(value) is not np.ndarray:
        try:
            value = np.asarray(_on_host(value) if hasattr(value, "detach") else value)
        except (TypeError, ValueError) as error:
            raise ValueError(f"{field} is not an array of one shape: {error}") from None
    if value.dtype.kind not in "biufc":
        if np.can_cast(value.dtype, np.float32):  # as JAX's bfloat16 can
            return value.astype(np.float32)
        found = (
            f"a {type(value.item()).__name__}" if value.dtype == object and not value.ndim else f"dtype {value.dtype}"
        )
        raise ValueError(f"{field} must be an array of numbers, not {found}")
    return value


def _on_host(tensor: Any) -> Any:
    """NumPy has no bfloat16, and float32 holds each of its values."""
    tensor = tensor.detach().cpu()
    return tensor.float() if str(getattr(tensor, "dtype", None)) == "torch.bfloat16" else tensor


def as_sliceable(value: Any, field: str, env_axis: bool = True) -> Any:
    """``value`` itself, unread, if it has NumPy's shape, dtype and slicing; otherwise an array of it."""
    if hasattr(value, "_as_sliceable"):  # the lab's frames know their steps and envs, and can be read either way
        return value._as_sliceable(env_axis)
    dtype = getattr(value, "dtype", None)
    numeric = isinstance(dtype, np.dtype) and dtype.kind in "biufc"
    return value if numeric and hasattr(value, "shape") and hasattr(value, "__getitem__") else as_numbers(value, field)


def piece_length(size: int) -> int:
    """How many things of ``size`` bytes to hold at a time, where there may be too many to hold at once."""
    return max(_PIECE_BYTES // max(size, 1), 1)


def without_repeats(values: np.ndarray) -> np.ndarray:
    """What ``values`` was broadcast from, or else ``values``."""
    if 0 not in values.strides:
        return values
    return values[tuple(slice(None if stride else 1) for stride in values.strides)]


def fit_batch(values: np.ndarray, envs: int, item: tuple[int, ...], field: str) -> np.ndarray:
    """``values`` as (envs, *item). Only a missing or spare axis of length one is forgiven; nothing is broadcast."""
    wanted, found = (envs, *item), values.shape
    if found == wanted:
        return values
    if (envs == 1 and found == item) or (item in ((), (1,)) and values.size == envs == max(found, default=1)):
        return values.reshape(wanted)
    moved = [(*item[:-3], *item[-2:], item[-3]), (*item[:-3], item[-1], *item[-3:-1])] if len(item) >= 3 else []
    if found == item or (not found and item == (1,)):
        cause = f"the batch axis is missing: give one item for each of the {envs} envs, as np.stack(items) does"
    elif found in moved or found[1:] in moved:
        has, needs = ("last", "first") if moved[0] in (found, found[1:]) else ("first", "last")
        cause = (
            f"the frames look channels-{has}, where channels-{needs} is expected; transpose them (VecTransposeImage)"
        )
    elif found[1:] == item:
        cause = f"that is a batch for {found[0]} envs, and this buffer was made for {envs}"
    else:
        cause = f"each of the {envs} items must have shape {item}, as the space says"
    raise ValueError(f"{field} has shape {found}, but {wanted} is expected: {cause}")


def fit_dtype(values: np.ndarray, dtype: np.dtype, field: str) -> np.ndarray:
    """``values`` as ``dtype``. Floats round to a shorter float; any other change of value is refused."""
    if values.dtype == dtype:
        return values
    if values.dtype.kind == dtype.kind and dtype.kind in "fc":
        with suppress(FloatingPointError), np.errstate(over="raise", under="ignore"):
            return values.astype(dtype)
        converted = cast(values, dtype)
        changed = np.isinf(converted) & ~np.isinf(values)
    elif dtype.kind in "iu" and np.can_cast(values.dtype, dtype):
        return values.astype(dtype)
    else:
        converted = cast(values, dtype)
        changed = (converted != values) | (cast(converted, values.dtype) != values)
        changed &= (converted == converted) | (values == values)
    if changed.any():
        first = int(changed.argmax())
        raise ValueError(
            f"{field} holds {values.flat[first]!s}, which {dtype} would turn into {converted.flat[first]!s}. "
            "Such values need a space or an array of another dtype"
        )
    return converted


def fit_quantities(values: np.ndarray, dtype: np.dtype, field: str) -> np.ndarray:
    """Rewards or actions as ``dtype``, by :func:`fit_dtype`'s rule, except that integers too may round to a float."""
    if values.dtype.kind in "biu" and dtype.kind == "f" and dtype.itemsize >= 4:
        return values.astype(dtype)
    return fit_dtype(values, dtype, field)
