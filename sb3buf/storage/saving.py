"""From a buffer's state to a file or a snapshot, and back to a buffer."""

import os
from collections.abc import Callable
from typing import Any

from sb3buf.codecs.contract import FormatError
from sb3buf.io import container, snapshots
from sb3buf.io.places import is_path, name_of
from sb3buf.io.scratch import is_in_memory
from sb3buf.io.states import restore
from sb3buf.storage.budget import Budget, Directory, checked_directory


def write_state(state: dict[str, Any], place: Any, budget: Budget, incremental: bool) -> None:
    if incremental and not is_path(place):
        raise ValueError("incremental=True needs the path of a folder, not a file object")
    try:
        if incremental:
            budget.histories[state["kind"]] = snapshots.write(state, place, budget.histories.get(state["kind"]))
        else:
            container.write(state, place)
    except FormatError as error:
        raise FormatError(
            f"cannot save to {name_of(place)}: {error}. The buffer reads frames from that file, so go on from an "
            "earlier save, or save again once those frames have been overwritten"
        ) from error


def read_object(
    place: Any, class_of: Callable[[str], Any], refusal: str, mapped: bool = False, directory: Directory = None,
    verify: bool = True,
) -> Any:  # fmt: skip
    """:param class_of: gives the class for a kind of state, or None to have it refused with those words."""
    directory, history = checked_directory(directory), None
    disk = None if directory is None or is_in_memory(directory) else directory
    try:
        if is_path(place) and os.path.isdir(os.path.expanduser(place)):
            state, history = snapshots.read(place, mapped, disk, verify)
        else:
            state = container.read(place, mapped, disk, verify)
        kind = state.get("kind") if isinstance(state, dict) else None
        if kind == snapshots.KIND:
            raise FormatError("it is the manifest of a snapshot: give the path of the folder that it lies in")
        if not (isinstance(kind, str) and (cls := class_of(kind))):
            raise FormatError(f"it holds a {kind!r:.60}, {refusal}")
        loaded = restore(cls.__new__(cls), state)
    except FormatError as error:
        raise FormatError(f"cannot load {name_of(place)}: {error}") from error
    if history:
        loaded._store_budget.histories[kind] = history
    loaded._store_budget.use_directory(directory)
    return loaded
