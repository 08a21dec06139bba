"""Saving and loading a model's replay buffer, under the names that SB3 gives its files."""

import os
import pickle
import shutil
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.save_util import open_path
from stable_baselines3.her import HerReplayBuffer

from sb3buf.buffers.sb3 import conversion
from sb3buf.buffers.sb3.common import CompressedBuffer
from sb3buf.io.places import is_path, name_of, partial_beside, when_free, writing
from sb3buf.io.snapshots import is_only_snapshot, is_snapshot
from sb3buf.io.states import state_of
from sb3buf.storage.saving import read_object, write_state

_SAMPLING = "n_steps", "gamma", "n_sampled_goal", "her_ratio", "goal_selection_strategy"


def named(path: Any, suffix: str) -> Any:
    """SB3 adds a suffix to a name that has none."""
    return f"{Path(path)}.{suffix}" if is_path(path) and not Path(path).suffix else path


def save_buffer(buffer: Any, path: Any) -> None:
    """Write the safe format; or, where that would lose something, a pickle and a warning."""
    try:
        state = _whole_state(buffer)
    except TypeError as obstacle:
        with _in_place_of(named(path, "pkl"), folder=False) as place, writing(place) as file:
            pickle.dump(buffer, file, pickle.HIGHEST_PROTOCOL)
        warnings.warn(f"the replay buffer was saved as a pickle, not in the safe format: {obstacle}", stacklevel=3)
    else:
        budget = buffer._store_budget
        incremental = budget.directory is not None and is_path(path)
        with _in_place_of(named(path, "pkl"), incremental) as place:
            write_state(state, place, budget, incremental)


@contextmanager
def _in_place_of(path: Any, folder: bool) -> Iterator[Any]:
    """Where to save. A folder cannot be renamed over a file, nor the reverse, so there the two change places."""
    target = Path(os.path.realpath(os.path.expanduser(path))) if is_path(path) else None
    if not target or not (target.is_file() if folder else is_only_snapshot(target)):
        yield path
        return
    new, old = partial_beside(target), partial_beside(target)
    yield new
    try:
        when_free(lambda: os.replace(target, old), target, new)
        when_free(lambda: os.replace(new, target), target, new)
    except BaseException:
        if not target.exists():
            os.replace(old, target)
        raise
    if folder:
        old.unlink()
    else:
        shutil.rmtree(old, ignore_errors=True)


def _whole_state(buffer: Any) -> dict[str, Any]:
    if type(buffer) not in conversion.OUR_REPLAY:
        raise TypeError(f"only a pickle can store a {type(buffer).__name__}")
    if added := buffer._added_attributes():
        raise TypeError(f"only a pickle can store its attributes {', '.join(added)}")
    return state_of(buffer)


def load_buffer(path: Any, like: Any) -> Any:
    """What a file or a pickle holds, in a buffer that compresses and samples as ``like`` does."""
    buffer = _read(path, like._store_budget.directory)
    if isinstance(buffer, ReplayBuffer) and not hasattr(buffer, "handle_timeout_termination"):  # an early SB3's
        buffer.handle_timeout_termination, buffer.timeouts = False, buffer.dones * 0
    own_class = type(like) not in conversion.OUR_REPLAY
    if (
        not isinstance(buffer, type(like) if own_class else ReplayBuffer)
        or isinstance(buffer, HerReplayBuffer) != isinstance(like, HerReplayBuffer)
        or buffer.obs_shape != like.obs_shape
    ):
        found = f"{type(buffer).__name__} of observations {getattr(buffer, 'obs_shape', None)}"
        needed = f"{type(like).__name__} of {like.obs_shape}"
        raise ValueError(f"{name_of(path)} holds a {found}, but the model needs a {needed}")
    buffer.device = like.device  # first, for decode_on looks at it
    prioritized = isinstance(like, conversion.PRIORITIZED)
    if (
        not isinstance(buffer, CompressedBuffer)
        or buffer._fields.options != like._fields.options
        or isinstance(buffer, conversion.PRIORITIZED) != prioritized
    ):
        kwargs = conversion.replay_arguments(buffer) | conversion.options_of(like)
        kwargs.pop("alpha", None)
        buffer = conversion.replay_like(buffer, kwargs | ({"alpha": like.alpha} if prioritized else {}))
    for name in (*_SAMPLING, *conversion.ATTRIBUTE_OPTIONS, *(["alpha"] if prioritized else [])):
        if hasattr(like, name):
            setattr(buffer, name, getattr(like, name))
    buffer._store_budget.use_directory(like._store_budget.directory)
    return buffer


def _read(path: Any, directory: str | None) -> Any:
    kinds = {kind._kind: kind for kind in conversion.OUR_REPLAY}
    # In the order in which SB3 tries them, but a folder of something else, such as the run's, comes last.
    names = [Path(path).expanduser(), Path(f"{Path(path).expanduser()}.pkl")] if is_path(path) else []
    found = list(filter(Path.exists, names))
    found.sort(key=lambda it: it.is_dir() and not is_snapshot(it))
    if found and found[0].is_dir():
        return read_object(found[0], kinds.get, "not a replay buffer", directory=directory)
    with open_path(Path(path).expanduser(), "r", suffix="pkl") if is_path(path) else nullcontext(path) as file:
        start = file.tell()
        is_archive = file.read(2) == b"PK"  # no pickle of a buffer starts so
        file.seek(start)
        return (
            read_object(file, kinds.get, "not a replay buffer", directory=directory)
            if is_archive
            else pickle.load(file)
        )
