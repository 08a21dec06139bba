"""``save`` and ``load``."""

import warnings
from typing import Any

from sb3buf import buffers
from sb3buf.io import container
from sb3buf.io.places import Place, name_of
from sb3buf.io.states import Stateful, restore, state_of
from sb3buf.storage import CompressedArray, FormatError

# A file picks its class from this list, and can name nothing else.
_KINDS = ("CompressedArray", "TrajectoryBuffer", "CompressedReplayBuffer", "CompressedDictReplayBuffer",
          "CompressedHerReplayBuffer", "CompressedPrioritizedReplayBuffer",
          "CompressedPrioritizedDictReplayBuffer")  # fmt: skip


def save(obj: Any, path: Place) -> None:
    """Write a CompressedArray, a TrajectoryBuffer or a compressed replay buffer, still encoded.

    :param obj: the array or buffer to save.
    :param path: a path, where an earlier file stays as it is until the new one is complete; or a binary file
        object, which is written to from its position and left open.
    :raises PermissionError: there is a file at ``path`` that you may not write to.
    """
    if not isinstance(obj, Stateful):
        raise TypeError(f"save takes one of {', '.join(_KINDS)}, not a {type(obj).__name__}")
    container.write(state_of(obj), path)
    # Last, so that the file is there even where warnings are errors.
    if names := list(obj._added_attributes()):
        warnings.warn(
            f"{name_of(path)} loads as a {obj._kind}, without these attributes of this {type(obj).__name__}: "
            f"{', '.join(names)}. A pickle keeps them",
            stacklevel=2,
        )


def load(path: Place, mmap: bool = False) -> Any:
    """Read what :func:`save` wrote. No pickle is run, and nothing that the file names is imported.

    :param path: a path, or a binary file object, which is read from its position to its end and left open.
    :param mmap: leave the data in the file, which may be larger than memory. It is never written to.
    :raises FormatError: the file is damaged, truncated, foreign, or from a newer sb3buf.
    """
    try:
        state = container.read(path, mmap)
        if state.get("kind") not in _KINDS:
            raise FormatError(f"it holds a {state.get('kind')!r:.60}, which this sb3buf does not know")
        kind: Any = CompressedArray if state["kind"] == "CompressedArray" else getattr(buffers, state["kind"])
        return restore(kind.__new__(kind), state)
    except FormatError as error:
        raise FormatError(f"cannot load {name_of(path)}: {error}") from error
