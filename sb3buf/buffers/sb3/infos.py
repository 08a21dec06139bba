"""The infos of a HER buffer as JSON, which docs/format.md describes."""

import base64
from itertools import chain

import numpy as np

from sb3buf.io.states import stored_dtype


def encode_info(value: object) -> object:
    """An info as JSON that keeps its types: scalars as they are, and anything else as ``[tag, *parts]``."""
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufc":
        shape = list(value.shape) if isinstance(value, np.ndarray) else None
        native = value.astype(value.dtype.newbyteorder("="))
        return ["array", value.dtype.name, shape, base64.b64encode(native.tobytes()).decode()]
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, dict):
        return ["dict"] + [encode_info(part) for part in chain.from_iterable(value.items())]
    if isinstance(value, list | tuple):
        tag = "list" if isinstance(value, list) else "tuple"
        return [tag] + [encode_info(part) for part in value]
    raise TypeError(f"an info holds a {type(value).__name__}, which only a pickle (save_replay_buffer) can store")


def decode_info(value: object) -> object:
    """The info that :func:`encode_info` or a pickle was given."""
    if not isinstance(value, list):
        return value
    tag, *parts = value
    if tag == "any":
        return parts[0]
    if tag == "array":
        dtype, shape, text = parts
        array = np.frombuffer(base64.b64decode(text), stored_dtype(dtype)).copy()
        return array[0] if shape is None else array.reshape(shape)
    items = [decode_info(part) for part in parts]
    if tag == "dict":
        return dict(zip(items[::2], items[1::2], strict=True))
    return {"list": list, "tuple": tuple}[tag](items)
