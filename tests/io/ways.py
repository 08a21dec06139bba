"""Each way in which an array or a buffer can be saved and opened again, and what a user can get out of one."""

import copy
import io
import multiprocessing
import pickle
from contextlib import contextmanager
from functools import partial
from multiprocessing.context import set_spawning_popen

import sb3buf


def through_path(stored, folder, incremental=False, mmap=False, into_directory=False):
    sb3buf.save(stored, folder / "saved", incremental=incremental)
    return sb3buf.load(folder / "saved", mmap, directory=folder / "loaded" if into_directory else None)


def through_file_object(stored, folder):
    file = io.BytesIO()
    sb3buf.save(stored, file)
    file.seek(0)
    return sb3buf.load(file)


def through_pickle(stored, folder):
    return pickle.loads(pickle.dumps(stored))


@contextmanager
def spawning():
    """What multiprocessing does while it pickles the arguments of a new process."""
    process = multiprocessing.Process()
    set_spawning_popen(process)
    try:
        yield process
    finally:
        set_spawning_popen(None)


def through_spawning(stored, folder):
    with spawning():
        return through_pickle(stored, folder)


# Each takes an object and a folder for its files, and gives the object that comes back.
FILES = {
    "file": through_path,
    "file object": through_file_object,
    "mapped file": partial(through_path, mmap=True),
    "file into a directory": partial(through_path, into_directory=True),
    "snapshot": partial(through_path, incremental=True),
    "mapped snapshot": partial(through_path, incremental=True, mmap=True),
    "snapshot into a directory": partial(through_path, incremental=True, into_directory=True),
}
COPIES = {
    "pickle": through_pickle,
    "pickle for a new process": through_spawning,
    "deepcopy": lambda stored, folder: copy.deepcopy(stored),
    "copy": lambda stored, folder: copy.copy(stored),
}
WAYS = FILES | COPIES


def contents(stored):
    """All that a user can get out."""
    if isinstance(stored, sb3buf.CompressedArray):
        return stored[:]
    if isinstance(stored, sb3buf.TrajectoryBuffer):
        ranks = stored.alpha, None if stored.alpha is None else stored.priorities
        return stored[:], list(stored.episodes()), stored.sample(6, 2), repr(stored.space).encode(), ranks
    frames = [stored.observations, stored.next_observations]
    frames = [{key: it[:] for key, it in each.items()} if isinstance(each, dict) else each[:] for each in frames]
    names = "actions", "rewards", "dones", "timeouts", "pos", "full", "n_steps", "gamma", "ep_start", "ep_length"
    names += "alpha", "priorities", "her_ratio"
    described = repr((stored.observation_space, stored.action_space, getattr(stored, "infos", None))).encode()
    return frames, [getattr(stored, name, None) for name in names], described
