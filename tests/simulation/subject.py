"""What every kind of buffer under simulation has: cameras, an oracle, and calls that can be made on either."""

import copy
import os
import pickle
import tempfile
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import ClassVar, NamedTuple

import numpy as np
from oracle import assert_same

import sb3buf
from simulation.cameras import Camera
from simulation.invariants import check_store
from simulation.old_files import as_written_by_0_2
from simulation.snapshots import NAMES, Snapshots, linking


class Act(NamedTuple):
    """One call. Each function takes its side's buffer, and returns what can be compared."""

    on_ours: Callable
    on_oracle: Callable | None = None  # where it differs


def refuse(_):
    raise ValueError("the call is one that must be refused")


def clone(oracle):
    if isinstance(oracle, np.ndarray):
        return oracle.copy()
    if isinstance(oracle, dict):
        return {key: clone(it) if isinstance(it, np.ndarray | dict) else it for key, it in oracle.items()}
    twin = object.__new__(type(oracle))
    vars(twin).update(clone(vars(oracle)))
    return twin


def each(function, nest):
    return {key: each(function, it) for key, it in nest.items()} if isinstance(nest, dict) else function(nest)


def leaves(nest):
    return [leaf for it in nest.values() for leaf in leaves(it)] if isinstance(nest, dict) else [nest]


def dense(nest):
    return each(np.array, nest)


class Subject:
    """A subclass builds ``ours`` and ``oracle``. Each of its CALLS is a method that draws an Act."""

    CALLS: ClassVar[dict[str, int]] = {"reload": 1, "copy": 1, "save": 1, "snapshot": 1, "refused": 1}  # with weights
    SIDE_CALLS: ClassVar[tuple[str, ...]] = ()  # further ones, which change no step, and take no turns from those
    INTRUDERS: ClassVar[tuple[str, ...]]  # those that another thread makes
    ALONE: ClassVar[tuple[str, ...]] = ("reload",)  # those that are several steps, between which a thread may come

    def __init__(self, random, codec, folder, keys):
        self.envs = int(random.choice([1, 1, 2, 2, 3, 3, 4, 7, 16]))
        self.rows = int(random.choice([1, 2, 3, 5, 8, 8, 12, 12, 20, 40]).clip(max=160 // self.envs))
        self.cameras = {key: Camera(random, self.envs, codec == "auto" and self.envs <= 4) for key in keys}
        self.ending, self.codec, self.path = random.choice([0, 0.1, 0.3]), codec, folder / "files" / "buffer"
        self.path.parent.mkdir()
        self.directory = folder / "frames" if random.random() < 0.35 else None
        self.snapshots = Snapshots(folder / "snapshots", self.view)

    def __repr__(self):
        return f"{type(self.ours).__name__} of {self.rows} rows × {self.envs} envs, {self.codec}, {self.cameras}"

    def view(self, buffer):
        """Everything that ours or the oracle holds."""
        raise NotImplementedError

    def arrays(self):
        """Those of ours that may be compressed."""
        raise NotImplementedError

    def has_wrapped(self):
        """Whether an add would now displace a step, and move the oldest one."""
        return False

    def budget(self):
        return self.ours._fields.budget

    def stores(self):
        return {it.store for it in self.arrays() if isinstance(it, sb3buf.CompressedArray)}

    def locks(self):
        return [self.ours._fields.lock, *(store.lock for store in self.stores())]

    def check(self):
        assert not any(lock._is_owned() for lock in self.locks()), "a lock is still held"
        for store in self.stores():
            check_store(store)
        self.snapshots.settle()

    def take(self, buffer):
        """Go on with a copy."""
        self.ours = buffer

    def observe(self):
        return {key: camera.observe() for key, camera in self.cameras.items()}

    def step(self, random):
        """The observations before and after a step, and where it ends an episode."""
        obs, done = self.observe(), random.random(self.envs) < self.ending
        for camera in self.cameras.values():
            camera.advance(random)
        next_obs = self.observe()
        for camera in self.cameras.values():
            for env in np.flatnonzero(done):
                camera.restart(env)
        return obs, next_obs, done

    def checkpoint(self, how):
        """Save from a signal's handler, and view what a kill would then leave. A save meets one to its own place."""
        if how == "copy":
            return self.view(pickle.loads(pickle.dumps(self.ours)))
        if how == "save":
            place = self.path
        elif self.snapshots.pending:
            place = self.snapshots.folder / self.snapshots.pending[0]
        else:
            place = self.snapshots.folder / "pre-empted"
        sb3buf.save(self.ours, place, incremental=how == "snapshot")
        return self.view(sb3buf.load(place))

    # Calls

    def reload(self, random):
        how = random.choice(["pickle", "copy", *(["file", "snapshot", "snapshot"] if "save" in self.CALLS else [])])
        writing = as_written_by_0_2 if random.integers(2) else nullcontext
        mapped, links, name = random.random() < 0.3, random.random() < 0.8, random.choice(NAMES)

        def reload(ours):
            with writing():
                if how == "file":
                    sb3buf.save(ours, self.path)
                    loaded = sb3buf.load(self.path, mapped, directory=self.directory)
                    if mapped and os.name == "nt":  # which refuses to replace a mapped file
                        self.path = Path(tempfile.mkdtemp(dir=self.path.parents[1]), "buffer")
                elif how == "snapshot":
                    self.snapshots.save(ours, name, links)
                    with linking(links):
                        loaded = sb3buf.load(self.snapshots.folder / name, mapped, directory=self.directory)
                else:
                    loaded = pickle.loads(pickle.dumps(ours)) if how == "pickle" else copy.deepcopy(ours)
                    loaded.store_budget.use_directory(self.directory)
            before = sum(store.nbytes for store in self.stores())
            self.take(loaded)
            assert self.has_replaced_arrays or sum(it.nbytes for it in self.stores()) <= before, "the copy is larger"

        return Act(reload, lambda _: None)

    has_replaced_arrays = False  # two of those may share a store, and their copies do not

    def copy(self, random):
        return Act(lambda ours: self.view(copy.deepcopy(ours)), self.view)

    def snapshot(self, random):
        """The others must have outlasted all that the buffer has done since, and the loss of any one of them."""
        if random.random() < 0.3:
            self.snapshots.delete(random.choice(NAMES))
        self.snapshots.check()
        name, links = random.choice(NAMES), random.random() < 0.8
        return Act(lambda ours: self.snapshots.save(ours, name, links), self.view)

    def save(self, random):
        def save(ours):
            earlier = self.path.exists() and self.path.read_bytes()
            try:
                sb3buf.save(ours, self.path)
            except BaseException:
                assert set(os.listdir(self.path.parent)) <= {self.path.name}, "a partial file was left"
                if (self.path.exists() and self.path.read_bytes()) != earlier:
                    assert_same(self.view(sb3buf.load(self.path)), self.view(ours), "the file")
                raise
            return self.view(sb3buf.load(self.path))

        return Act(save, self.view)
