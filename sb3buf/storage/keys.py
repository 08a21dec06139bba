"""Keys, which name the arrays within an observation or a step."""

from collections.abc import Collection, Hashable

import numpy as np

from sb3buf.codecs.options import key_name

Key = Hashable  # None for a lone array, a name, or a tuple of names that leads into a deeper nest
Shape = tuple[int, ...]
Item = tuple[Shape, np.dtype]  # the shape and dtype of what one env gives for one key in one step
Row = dict[Key, np.ndarray]  # for each key, the items of every env


def path(key: Key) -> tuple[Hashable, ...]:
    """The names that lead to a key's array, from the outermost inwards."""
    if key is None:
        return ()
    return key if isinstance(key, tuple) else (key,)


def subscripts(key: Key) -> str:
    """A key as Python code would spell it, such as ``['outer']['inner']``."""
    return "".join(f"[{name!r}]" for name in path(key))


def label(key: Key) -> str:
    """A key as users name it in arguments and see it in reports, such as ``outer/inner``."""
    joined = "/".join(key_name(name) for name in path(key))
    return joined if joined else "observation"


def labels(keys: Collection[Key]) -> dict[Key, str]:
    """A different name for each key. ``("a", "b")`` has the same label as ``"a/b"``, so one of them is spelt out."""
    owners = {label(key): key for key in keys}
    names = {key: subscripts(key) for key in keys}
    for name, key in owners.items():
        names[key] = name
    return names
