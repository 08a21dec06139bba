"""``save`` and ``load``.

A save goes this way: the object gives its *state* (``io/states.py``), ``storage/saving.py`` chooses between a file and
a snapshot, ``io/container.py`` or ``io/snapshots.py`` lays the state out, and ``io/paths.py`` puts it on the disk.
"""

import importlib
from typing import Any

from sb3buf.io.paths import PathOrFile
from sb3buf.io.states import Stateful
from sb3buf.storage.budget import Directory
from sb3buf.storage.saving import read_object, write_state

# A file picks its class from this table, and can name nothing else. Most of the modules import torch, so each is
# imported only for a file that needs it.
_MODULES = {
    "CompressedArray": "sb3buf.storage.array",
    "TrajectoryBuffer": "sb3buf.buffers.trajectory",
    "CompressedReplayBuffer": "sb3buf.buffers.sb3.replay",
    "CompressedDictReplayBuffer": "sb3buf.buffers.sb3.replay",
    "CompressedHerReplayBuffer": "sb3buf.buffers.sb3.her",
    "CompressedPrioritizedReplayBuffer": "sb3buf.buffers.sb3.prioritized",
    "CompressedPrioritizedDictReplayBuffer": "sb3buf.buffers.sb3.prioritized",
}


def save(obj: object, path: PathOrFile, *, incremental: bool = False, drop_attributes: bool = False) -> None:
    """Write a CompressedArray, a TrajectoryBuffer or a compressed replay buffer, still encoded.

    :param obj: the array or buffer to save.
    :param path: a path, where an earlier file stays as it is until the new one is complete; or a binary file
        object, which is written to from its position and left open.
    :param incremental: write a *snapshot* instead of a file. That is a folder, which shares by hard links whatever
        the buffer's directory or its latest snapshot holds already (see docs/memory.md).
    :param drop_attributes: save although ``obj`` has attributes of your own, which a file cannot hold.
    :raises TypeError: it has such attributes, and ``drop_attributes`` is false.
    :raises FormatError: frames that it keeps on disk have been damaged.
    :raises PermissionError: there is a file at ``path`` that you may not write to.
    """
    if not isinstance(obj, Stateful):
        raise TypeError(f"save takes one of {', '.join(_MODULES)}, not a {type(obj).__name__}")
    state = obj.to_state()
    added = obj.added_attributes()
    if added and not drop_attributes:
        raise TypeError(
            f"a file would load as a {state['kind']}, without these attributes of this {type(obj).__name__}: "
            f"{', '.join(added)}. Pickle it to keep them, or pass drop_attributes=True"
        )
    write_state(state, path, obj.store_budget, incremental)


def load(path: PathOrFile, mmap: bool = False, *, directory: Directory = None, verify: bool = True) -> Any:
    """Read what :func:`save` wrote. No pickle is run, and nothing that the file names is imported.

    :param path: that of a file or a snapshot; or a binary file object, which is read from its position to its end and
        left open.
    :param mmap: leave the data in the file, which may be larger than memory. It is never written to. An
        uncompressed array is still read into memory if it is small, if it has one number for each step, or if it is
        filled only in part and that part is at most 256 MiB. A file object cannot be mapped, and one that cannot seek
        is first read into memory whole.
    :param directory: keep the frames in files there, as the buffer's argument of that name does. With ``mmap``, only
        new frames go there.
    :param verify: False skips the checksums of what stays on disk unread, until it is copied.
    :raises FormatError: the file is damaged, truncated, foreign, or from a newer sb3buf.
    """
    return read_object(path, _class_of, "which this sb3buf does not know", mmap, directory, verify)


def _class_of(kind: str) -> Any:
    if kind not in _MODULES:
        return None
    return getattr(importlib.import_module(_MODULES[kind]), kind)
