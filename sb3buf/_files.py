"""``save`` and ``load``."""

import os
from typing import Any

import sb3buf
from sb3buf.storage import FormatError, _container

# A file picks its class from this list, and can name nothing else.
_KINDS = ("CompressedArray", "TrajectoryBuffer", "CompressedReplayBuffer", "CompressedDictReplayBuffer",
          "CompressedHerReplayBuffer")  # fmt: skip


def save(obj: Any, path: str | os.PathLike[str]) -> None:
    """Write a CompressedArray, a TrajectoryBuffer or a compressed replay buffer, still encoded.

    Until the new file is complete, an earlier one at ``path`` stays as it is.
    """
    if not hasattr(obj, "_state"):
        raise TypeError(f"save takes one of {', '.join(_KINDS)}, not a {type(obj).__name__}")
    _container.write(obj._state(), path)


def load(path: str | os.PathLike[str], mmap: bool = False) -> Any:
    """Read what :func:`save` wrote. No pickle is run, and nothing that the file names is imported.

    :param mmap: leave the data in the file, which may be larger than memory. It is never written to.
    :raises FormatError: the file is damaged, truncated, foreign, or from a newer sb3buf.
    """
    try:
        state = _container.read(path, mmap)
        if state.get("kind") not in _KINDS:
            raise FormatError(f"it holds a {state.get('kind')!r:.60}, which this sb3buf does not know")
        kind = getattr(sb3buf, state["kind"])
        loaded = kind.__new__(kind)
        loaded._restore(state)
    except FormatError as error:
        raise FormatError(f"cannot load {os.fspath(path)!r}: {error}") from error
    return loaded
