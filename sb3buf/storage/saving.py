"""From a buffer's state to a file or a snapshot, and back to a buffer."""

import os
from collections.abc import Callable
from typing import Any

from sb3buf.codecs.contract import FormatError
from sb3buf.io import container, snapshots
from sb3buf.io.paths import PathOrFile, is_path, name_of
from sb3buf.io.scratch import is_in_memory
from sb3buf.io.states import State, Stateful
from sb3buf.storage.budget import Budget, Directory, checked_directory


def write_state(state: State, target: PathOrFile, budget: Budget, incremental: bool) -> None:
    """Write a file; or a snapshot, which the buffer's budget then remembers for the sake of the next."""
    try:
        if not incremental:
            container.write(state, target)
        elif is_path(target):
            kind = state["kind"]
            budget.histories[kind] = snapshots.write(state, target, budget.histories.get(kind))
        else:
            raise ValueError("incremental=True needs the path of a folder, not a file object")
    except FormatError as error:
        raise FormatError(
            f"cannot save to {name_of(target)}: {error}. The buffer reads frames from that file, so go on from an "
            "earlier save, or save again once those frames have been overwritten"
        ) from error


def read_object(
    source: PathOrFile,
    class_of: Callable[[str], type[Stateful] | None],
    refusal: str,
    mapped: bool = False,
    directory: Directory = None,
    verify: bool = True,
) -> Any:
    """The array or the buffer in a file or a snapshot.

    :param class_of: gives the class for a kind of state, or None to have it refused with the words of ``refusal``.
    """
    directory = checked_directory(directory)
    on_disk = None if directory is None or is_in_memory(directory) else directory
    history = None
    try:
        if is_path(source) and os.path.isdir(os.path.expanduser(source)):
            state, history = snapshots.read(source, mapped, on_disk, verify)
        else:
            state = container.read(source, mapped, on_disk, verify)
        kind = state.get("kind") if isinstance(state, dict) else None
        if kind == snapshots.KIND:
            raise FormatError("it is the manifest of a snapshot: give the path of the folder that it lies in")
        cls = class_of(str(kind))
        if cls is None:
            raise FormatError(f"it holds a {kind!r:.60}, {refusal}")
        loaded = cls.from_state(state)
    except FormatError as error:
        raise FormatError(f"cannot load {name_of(source)}: {error}") from error
    if history:
        loaded.store_budget.histories[kind] = history
    loaded.store_budget.use_directory(directory)
    return loaded
