"""Saving and loading a model's replay buffer, under the names that SB3 gives its files."""

import os
import pickle
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from gymnasium import spaces
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.her import HerReplayBuffer

from sb3buf.buffers.nests import flatten
from sb3buf.buffers.sb3 import conversion
from sb3buf.buffers.sb3.common import CompressedBuffer
from sb3buf.codecs.options import ATTRIBUTE_OPTIONS
from sb3buf.io.places import full_path, is_path, name_of, partial_beside, reading, sync, when_free, writing
from sb3buf.io.snapshots import is_only_snapshot, is_snapshot
from sb3buf.io.states import state_of
from sb3buf.storage.saving import read_object, write_state

_EARLIER = ".sb3buf-earlier"  # ends the name of a checkpoint while another takes its place


def named(path: Any, suffix: str) -> Any:
    """SB3 adds a suffix to a name that has none."""
    return f"{Path(path)}.{suffix}" if is_path(path) and not Path(path).suffix else path


def write_model(content: memoryview, path: Any) -> None:
    name = Path(named(path, "zip"))
    places = [name]
    # SB3's own ``load`` takes ~ for a folder's name, and must find no older model there.
    if str(name).startswith("~") and os.path.isdir(name.parts[0]):
        places.append(name.absolute())
    for place in places:
        with writing(place) as file:
            file.write(content)


def found(path: Any, suffix: str) -> Any:
    """What a save to ``path`` wrote; or else what SB3 would open, which takes ``~`` for an ordinary name."""
    if not is_path(path):
        return path
    expanded = os.path.expanduser(path)
    saved = named(expanded, suffix)
    earlier = os.path.realpath(saved) + _EARLIER
    for name in (saved, earlier, expanded, f"{expanded}.{suffix}", path, f"{path}.{suffix}"):
        is_other_folder = os.path.isdir(name) and not is_snapshot(name)  # such as that of the run
        if os.path.exists(name) and not is_other_folder:
            return name
    return expanded if os.path.exists(expanded) else saved


def save_buffer(buffer: Any, path: Any) -> None:
    """Write the safe format; or, where that would lose something, a pickle."""
    path = named(path, "pkl")
    state = _whole_state(buffer)
    if state is None:
        with _in_place_of(path, folder=False) as place, writing(place) as file:
            pickle.dump(buffer, file, pickle.HIGHEST_PROTOCOL)
        return
    budget = buffer._store_budget
    incremental = budget.directory is not None and is_path(path)
    with _in_place_of(path, incremental) as place:
        write_state(state, place, budget, incremental)


def _whole_state(buffer: Any) -> dict[str, Any] | None:
    if type(buffer) not in conversion.OUR_REPLAY or buffer._added_attributes():
        return None
    try:
        return state_of(buffer)
    except TypeError:  # a HER buffer has an unusual value in an info
        return None


@contextmanager
def _in_place_of(path: Any, folder: bool) -> Iterator[Any]:
    """Where to save. A folder cannot be renamed over a file, nor the reverse, so there the earlier one steps aside."""
    if not is_path(path):
        yield path
        return
    target = full_path(path)
    earlier = Path(f"{target}{_EARLIER}")
    changes_kind = target.is_file() if folder else is_only_snapshot(target)
    if changes_kind:
        new = partial_beside(target)
        yield new
        _exchange(new, target, earlier)
    else:
        yield path
    _remove(earlier)


def _exchange(new: Path, target: Path, earlier: Path) -> None:
    """Between the two renames, :func:`found` finds the earlier checkpoint. A signal's handler may save there too."""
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


def load_buffer(path: Any, like: Any) -> Any:
    """What a file or a pickle holds, in a buffer that compresses, records and samples as ``like`` does."""
    buffer = _read(found(path, "pkl"), like._store_budget.directory)
    _check_suits(buffer, like, name_of(path))
    if not hasattr(buffer, "handle_timeout_termination"):  # an early SB3's
        buffer.handle_timeout_termination = False
        buffer.timeouts = buffer.dones * 0
    buffer.device = like.device  # first, for decode_on looks at it
    settings = conversion.replay_arguments(like)
    grows = len(buffer.rewards) < like.buffer_size and type(like) in conversion.OUR_REPLAY
    if (
        grows
        or not isinstance(buffer, CompressedBuffer)
        or buffer._fields.options != like._fields.options
        or isinstance(buffer, conversion.PRIORITIZED) != isinstance(like, conversion.PRIORITIZED)
    ):
        size = like.buffer_size * like.n_envs if grows else None
        buffer = conversion.replay_like(buffer, settings | conversion.options_of(like), size)
    settings |= {name: getattr(like, name) for name in ATTRIBUTE_OPTIONS}
    if isinstance(like, HerReplayBuffer) and buffer.n_sampled_goal == like.n_sampled_goal:
        del settings["n_sampled_goal"]  # assigning it would undo a her_ratio that the user has set
    buffer.gamma = like.gamma
    buffer.n_steps = like.n_steps
    for name, value in settings.items():
        setattr(buffer, name, value)
    buffer._store_budget.use_directory(like._store_budget.directory)
    return buffer


def _check_suits(buffer: Any, like: Any, name: str) -> None:
    """Refuse a buffer whose transitions are not of the kind that the model adds to ``like``."""
    needed_class = ReplayBuffer if type(like) in conversion.OUR_REPLAY else type(like)
    # By name, for SB3 saves a script's own class with the model, and loads a copy of it.
    is_derived = needed_class.__name__ in (base.__name__ for base in type(buffer).__mro__)
    if not is_derived or isinstance(buffer, HerReplayBuffer) != isinstance(like, HerReplayBuffer):
        raise ValueError(f"{name} holds a {type(buffer).__name__}, but the model needs a {type(like).__name__}")
    stored = _description(buffer)
    for what, needed in _description(like).items():
        if stored[what] != needed:
            raise ValueError(f"{name} holds a buffer with {what} {stored[what]}, but the model needs {needed}")
    if isinstance(buffer, HerReplayBuffer) and like.copy_info_dict and not buffer.copy_info_dict:
        raise ValueError(
            f"{name} holds no infos, but the model has copy_info_dict=True, and computes rewards from them"
        )


def _description(buffer: ReplayBuffer) -> dict[str, object]:
    observations: dict[object, object] = {}
    for key, space in flatten(buffer.observation_space).items():
        # A Box's bounds change no stored value, whereas actions are stored as a share of theirs.
        observations[key] = f"{space.dtype} {space.shape}" if isinstance(space, spaces.Box) else space
    return {
        "n_envs": buffer.n_envs,
        "observations": observations.get(None, observations),
        "actions": buffer.action_space,
    }


def _read(place: Any, directory: str | None) -> Any:
    kinds = {kind._kind: kind for kind in conversion.OUR_REPLAY}
    if is_path(place) and os.path.isdir(place):
        return read_object(place, kinds.get, "not a replay buffer", directory=directory)
    with reading(place) as file:
        start = file.tell()
        is_archive = file.read(2) == b"PK"  # no pickle of a buffer starts so
        file.seek(start)
        if is_archive:
            return read_object(file, kinds.get, "not a replay buffer", directory=directory)
        return pickle.load(file)
