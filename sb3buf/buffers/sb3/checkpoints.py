"""A model's files: the zip file of the model itself, and the file, snapshot or pickle of its replay buffer.

Both have the names that SB3 gives them, and both are written atomically.
"""

import importlib.util
import operator
import os
import pickle
import pkgutil
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from gymnasium import spaces
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.her import HerReplayBuffer

from sb3buf.buffers.nests import flatten
from sb3buf.buffers.sb3.conversion import OUR_REPLAY, options_of, replay_arguments, replay_like
from sb3buf.buffers.sb3.inner import as_nest
from sb3buf.buffers.sb3.prioritized import CompressedPrioritizedReplayBuffer
from sb3buf.buffers.sb3.replay import CompressedReplayBuffer
from sb3buf.codecs.options import ATTRIBUTE_OPTIONS
from sb3buf.io.paths import (
    PathOrFile,
    full_path,
    is_path,
    name_of,
    open_to_read,
    open_to_write,
    partial_beside,
    sync,
    when_free,
)
from sb3buf.io.sharing import CallOnLoad
from sb3buf.io.snapshots import is_only_snapshot, is_snapshot
from sb3buf.storage.saving import read_object, write_state

_EARLIER = ".sb3buf-earlier"  # ends the name of a checkpoint while another takes its place


# Names


def _with_suffix(path: Any, suffix: str) -> Any:
    """SB3 adds a suffix to a name that has none."""
    if is_path(path) and not Path(path).suffix:
        return f"{Path(path)}.{suffix}"
    return path


def find(path: Any, suffix: str) -> Any:
    """What a save to ``path`` wrote; or else what SB3 would open, which takes ``~`` for an ordinary name."""
    if not is_path(path):
        return path
    expanded = os.path.expanduser(path)
    saved = _with_suffix(expanded, suffix)
    earlier = os.path.realpath(saved) + _EARLIER
    for name in (saved, earlier, expanded, f"{expanded}.{suffix}", path, f"{path}.{suffix}"):
        is_other_folder = os.path.isdir(name) and not is_snapshot(name)  # such as that of the run
        if os.path.exists(name) and not is_other_folder:
            return name
    return expanded if os.path.exists(expanded) else saved


# The model


def write_model(content: memoryview, path: PathOrFile) -> None:
    name = Path(_with_suffix(path, "zip"))
    targets = [name]
    # SB3's own ``load`` takes ~ for a folder's name, and must find no older model there.
    if str(name).startswith("~") and os.path.isdir(name.parts[0]):
        targets.append(name.absolute())
    for target in targets:
        with open_to_write(target) as file:
            file.write(content)


def where_installed(value: object, otherwise: object) -> CallOnLoad:
    """What a saved model loads as ``value`` with sb3buf, and as ``otherwise`` without it.

    This is pickled as calls of the standard library. Neither of the two may need sb3buf to load.
    """
    is_installed = CallOnLoad(bool, CallOnLoad(importlib.util.find_spec, "sb3buf"))
    return CallOnLoad(operator.getitem, (otherwise, value), is_installed)


def class_where_installed(ours: type, stock: type | None) -> CallOnLoad:
    """What a saved model loads as a class of ours with sb3buf, and as ``stock`` without it.

    SB3 pickles a class by its name, so ours itself would keep the model from opening anywhere else.
    """
    stock_name = f"{stock.__module__}:{stock.__name__}" if stock else "builtins:None"
    return CallOnLoad(pkgutil.resolve_name, where_installed(f"{ours.__module__}:{ours.__name__}", stock_name))


# Saving the replay buffer


def save_buffer(buffer: Any, path: PathOrFile) -> None:
    """Write a buffer in our format, which is safe to open; or, where that would lose something, as a pickle."""
    path = _with_suffix(path, "pkl")
    state = None
    if type(buffer) in OUR_REPLAY and not buffer.added_attributes():
        with suppress(TypeError):  # a HER buffer has an unusual value in an info
            state = buffer.to_state()

    as_snapshot = state is not None and buffer.store_budget.directory is not None and is_path(path)
    with _replacing(path, with_folder=as_snapshot) as target:
        if state:
            write_state(state, target, buffer.store_budget, as_snapshot)
        else:
            with open_to_write(target) as file:
                pickle.dump(buffer, file, pickle.HIGHEST_PROTOCOL)


@contextmanager
def _replacing(path: Any, with_folder: bool) -> Iterator[PathOrFile]:
    """Where to save. A folder cannot be renamed over a file, nor the reverse, so there the earlier one steps aside."""
    if not is_path(path):
        yield path
        return
    target = full_path(path)
    earlier = Path(f"{target}{_EARLIER}")
    changes_kind = target.is_file() if with_folder else is_only_snapshot(target)
    if changes_kind:
        new = partial_beside(target)
        yield new
        _exchange(new, target, earlier)
    else:
        yield path
    _remove(earlier)


def _exchange(new: Path, target: Path, earlier: Path) -> None:
    """Rename ``target`` to ``earlier``, and ``new`` to ``target``.

    Between the two renames, :func:`find` finds the earlier checkpoint. A signal's handler may save there too.
    """
    _remove(earlier)
    try:
        when_free(lambda: os.replace(target, earlier), target, new)
        when_free(lambda: os.replace(new, target), target, new)
    except BaseException as error:
        if not target.exists():
            os.replace(earlier, target)
        if not isinstance(error, OSError) or target.is_dir() != new.is_dir():
            raise
        _remove(new)  # a later save has come in between
    sync(target.parent)


def _remove(checkpoint: Path) -> None:
    shutil.rmtree(checkpoint, ignore_errors=True)
    with suppress(OSError):  # Windows deletes no file that is mapped
        checkpoint.unlink()


# Loading the replay buffer


def load_buffer(path: PathOrFile, like: CompressedReplayBuffer) -> CompressedReplayBuffer:
    """What a file or a pickle holds, in a buffer that compresses, records and samples as ``like`` does."""
    directory = like.store_budget.directory
    buffer = _read(find(path, "pkl"), directory)
    _check_suits(buffer, like, name_of(path))
    if not hasattr(buffer, "handle_timeout_termination"):  # it is from an early SB3
        buffer.handle_timeout_termination = False
        buffer.timeouts = buffer.dones * 0
    buffer.device = like.device  # first, for decode_on looks at it

    # Build the buffer anew, if it is too small or stores its steps in another way.
    settings = replay_arguments(like)
    if len(buffer.rewards) < like.buffer_size and type(like) in OUR_REPLAY:
        buffer = replay_like(buffer, settings | options_of(like), like.buffer_size * like.n_envs)
    elif _storage_of(buffer) != _storage_of(like):
        buffer = replay_like(buffer, settings | options_of(like))

    if isinstance(like, HerReplayBuffer) and buffer.n_sampled_goal == like.n_sampled_goal:
        del settings["n_sampled_goal"]  # assigning it would undo a her_ratio that the user has set
    for name in ("gamma", "n_steps", *settings, *ATTRIBUTE_OPTIONS):
        setattr(buffer, name, getattr(like, name))
    buffer.store_budget.use_directory(directory)
    return buffer


def _storage_of(buffer: ReplayBuffer) -> object:
    """What a buffer cannot change once it is built: its codecs, and whether it has priorities."""
    if not isinstance(buffer, CompressedReplayBuffer):
        return None
    return buffer.codec_arguments(), isinstance(buffer, CompressedPrioritizedReplayBuffer)


def _read(source: Any, directory: str | None) -> Any:
    classes = {cls.__name__: cls for cls in OUR_REPLAY}
    if is_path(source) and os.path.isdir(source):
        return read_object(source, classes.get, "not a replay buffer", directory=directory)
    with open_to_read(source) as file:
        start = file.tell()
        is_archive = file.read(2) == b"PK"  # no pickle of a buffer starts so
        file.seek(start)
        if is_archive:
            return read_object(file, classes.get, "not a replay buffer", directory=directory)
        return pickle.load(file)


def _check_suits(buffer: Any, like: Any, name: str) -> None:
    """Refuse a buffer whose transitions are not of the kind that the model adds to ``like``."""
    needed_class = ReplayBuffer if type(like) in OUR_REPLAY else type(like)
    # By name, for SB3 saves a script's own class with the model, and loads a copy of it.
    is_derived = needed_class.__name__ in [base.__name__ for base in type(buffer).__mro__]
    is_her = isinstance(buffer, HerReplayBuffer)
    if not is_derived or is_her != isinstance(like, HerReplayBuffer):
        raise ValueError(f"{name} holds a {type(buffer).__name__}, but the model needs a {type(like).__name__}")
    stored = _description(buffer)
    for what, needed in _description(like).items():
        if stored[what] != needed:
            raise ValueError(f"{name} holds a buffer with {what} {stored[what]}, but the model needs {needed}")
    if is_her and like.copy_info_dict and not buffer.copy_info_dict:
        raise ValueError(
            f"{name} holds no infos, but the model has copy_info_dict=True, and computes rewards from them"
        )


def _description(buffer: ReplayBuffer) -> dict[str, object]:
    observations = flatten(buffer.observation_space)
    for key, space in observations.items():
        # A Box's bounds change no stored value, whereas actions are stored as a share of theirs.
        if isinstance(space, spaces.Box):
            observations[key] = f"{space.dtype} {space.shape}"
    return {"n_envs": buffer.n_envs, "observations": as_nest(observations), "actions": buffer.action_space}
