"""Checking what is given to be stored. Each check takes the name that its error should call the value by."""

import math
from numbers import Integral
from typing import Any

import numpy as np

from sb3buf.codecs.casting import cast
from sb3buf.storage.keys import Shape

ArrayOrTensor = Any  # or a list, a number, or anything else that NumPy can make an array of

_PIECE_BYTES = 8 << 20
_FLOAT32 = np.dtype(np.float32)


def check_count(value: object, name: str, least: int = 1) -> None:
    if not isinstance(value, Integral) or int(value) < least:
        wanted = "a positive integer" if least == 1 else f"an integer of at least {least}"
        raise ValueError(f"{name} must be {wanted}, not {value!r:.40}")


def on_host(value: ArrayOrTensor) -> ArrayOrTensor:
    """A tensor, from any device, as a NumPy array. Any other value is returned as it is."""
    if not hasattr(value, "detach"):
        return value
    tensor = value.detach().cpu()
    if str(getattr(tensor, "dtype", None)) == "torch.bfloat16":  # NumPy has none, and float32 holds each of its values
        tensor = tensor.float()
    return np.asarray(tensor)


def as_numbers(value: ArrayOrTensor, name: str) -> np.ndarray:
    """A value as a NumPy array of numbers."""
    if type(value) is not np.ndarray:
        try:
            value = np.asarray(on_host(value))
        except (TypeError, ValueError) as error:
            raise ValueError(f"{name} is not an array of one shape: {error}") from None
    if value.dtype.kind in "biufc":
        return value
    if np.can_cast(value.dtype, np.float32):  # as JAX's bfloat16 can
        return value.astype(np.float32)
    if value.dtype == object and not value.ndim:
        raise ValueError(f"{name} must be an array of numbers, not a {type(value.item()).__name__}")
    raise ValueError(f"{name} must be an array of numbers, not dtype {value.dtype}")


def as_sliceable(value: ArrayOrTensor, name: str, env_axis: bool = True) -> ArrayOrTensor:
    """``value`` itself, unread, if it has NumPy's shape, dtype and slicing; otherwise an array of it."""
    if hasattr(value, "as_sliceable"):  # the lab's frames know their steps and envs, and can be read either way
        return value.as_sliceable(env_axis)
    dtype = getattr(value, "dtype", None)
    has_numbers = isinstance(dtype, np.dtype) and dtype.kind in "biufc"
    if has_numbers and hasattr(value, "shape") and hasattr(value, "__getitem__"):
        return value
    return as_numbers(value, name)


def piece_length(size: int) -> int:
    """How many things of ``size`` bytes to hold at a time, where there may be too many to hold at once."""
    return max(_PIECE_BYTES // max(size, 1), 1)


def fit_batch(values: np.ndarray, envs: int, item: Shape, name: str) -> np.ndarray:
    """``values`` as (envs, *item). Only a missing or spare axis of length one is forgiven; nothing is broadcast."""
    wanted = envs, *item
    found = values.shape
    if found == wanted:
        return values
    is_lone_item = envs == 1 and found == item
    is_number_for_each = item in ((), (1,)) and values.size == envs == max(found, default=1)
    if is_lone_item or is_number_for_each:
        return values.reshape(wanted)
    raise ValueError(f"{name} has shape {found}, but {wanted} is expected: {_likely_cause(found, envs, item)}")


def _likely_cause(found: Shape, envs: int, item: Shape) -> str:
    """Why a batch has the wrong shape."""
    if found == item or (not found and item == (1,)):
        return f"the batch axis is missing: give one item for each of the {envs} envs, as np.stack(items) does"
    if len(item) >= 3:
        *outer, first, middle, last = item
        advice = "transpose them (VecTransposeImage)"
        if (*outer, middle, last, first) in (found, found[1:]):
            return f"the frames look channels-last, where channels-first is expected; {advice}"
        if (*outer, last, first, middle) in (found, found[1:]):
            return f"the frames look channels-first, where channels-last is expected; {advice}"
    if found[1:] == item:
        return f"that is a batch for {found[0]} envs, and this buffer was made for {envs}"
    return f"each of the {envs} items must have shape {item}, as the space says"


def fit_dtype(values: np.ndarray, dtype: np.dtype, name: str) -> np.ndarray:
    """``values`` as ``dtype``. Floats round to a shorter float; any other change of value is refused."""
    if values.dtype == dtype:
        return values
    if dtype.kind in "iu" and np.can_cast(values.dtype, dtype):
        return values.astype(dtype)
    if values.dtype.kind == dtype.kind and dtype.kind in "fc":
        try:
            with np.errstate(over="raise", under="ignore"):
                return values.astype(dtype)
        except FloatingPointError:
            converted = cast(values, dtype)
            changed = np.isinf(converted) & ~np.isinf(values)
    else:
        converted = cast(values, dtype)
        changed = (converted != values) | (cast(converted, values.dtype) != values)
        changed &= (converted == converted) | (values == values)  # a NaN that stays one is no change
    if changed.any():
        first = int(changed.argmax())
        raise ValueError(
            f"{name} holds {values.flat[first]!s}, which {dtype} would turn into {converted.flat[first]!s}. "
            "Such values need a space or an array of another dtype"
        )
    return converted


def fit_quantities(values: np.ndarray, dtype: np.dtype, name: str) -> np.ndarray:
    """Rewards or actions as ``dtype``, by :func:`fit_dtype`'s rule, except that integers too may round to a float."""
    kind = values.dtype.kind
    if kind in "biu" and dtype.kind == "f" and dtype.itemsize >= 4:
        return values.astype(dtype)
    # Floats far from overflow can only round. Checking a few in Python is quicker than np.errstate.
    is_few_floats = kind == "f" and values.ndim == 1 and len(values) < 64
    if is_few_floats and dtype == _FLOAT32 and math.hypot(*values.tolist()) < 1e38:
        return values.astype(dtype)
    return fit_dtype(values, dtype, name)
