"""A workload on disk, each frame once, and its replay. The peers' venv runs this too, so it needs no sb3buf.

A file is one zstd stream: a JSON header line, then for each step the first frames of any new episodes and one
record. Streaming keeps the frames out of the resident memory that is being measured.
"""

import io
import json
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
import zstandard

N_ENVS = 4


class Step(NamedTuple):
    """One step of every env, in the order that ``ReplayBuffer.add`` takes."""

    obs: np.ndarray
    next_obs: np.ndarray
    action: np.ndarray
    reward: np.ndarray
    done: np.ndarray
    infos: list[dict[str, Any]]


class Header(NamedTuple):
    """What the envs' observations and actions are."""

    shape: tuple[int, ...]  # as the buffer sees one observation
    dtype: str
    high: float
    stacked: bool  # by VecFrameStack
    transposed: bool  # a channels-first view of channels-last memory
    actions: int | list[int]  # Discrete or MultiDiscrete
    n_envs: int = N_ENVS
    stack: int = 4  # frames in an observation, if it is stacked

    @property
    def frame_shape(self) -> tuple[int, ...]:
        """The new pixels of one observation, in the env's own memory order."""
        *sides, channels = (*self.shape[1:], self.shape[0]) if self.transposed else self.shape
        return (*sides, channels // self.stack if self.stacked else channels)

    @property
    def record(self) -> np.dtype:
        fields = [("frame", self.dtype, self.frame_shape), ("action", "i8", np.shape(self.actions))]
        return np.dtype([*fields, ("reward", "f4"), ("done", "?"), ("truncated", "?")])

    def newest(self, obs: np.ndarray) -> np.ndarray:
        """The frames that a batch of observations adds to the batch before it."""
        return (obs.transpose(0, 2, 3, 1) if self.transposed else obs)[..., -self.frame_shape[-1] :]


def write(path: Path, header: Header, steps: Iterable[Step]) -> None:
    """Record ``steps``, checking that each will be replayed exactly. The file appears only when it is whole."""
    partial = path.with_suffix(f".{os.getpid()}.partial")
    player = Player(header)
    with zstandard.open(partial, "wb") as file:
        file.write(json.dumps(header).encode() + b"\n")
        for step in steps:
            first = header.newest(step.obs)[player.starting]
            record = np.empty(header.n_envs, header.record)
            record["frame"], record["action"] = header.newest(step.next_obs), step.action
            record["reward"], record["done"] = step.reward, step.done
            record["truncated"] = [info.get("TimeLimit.truncated", False) for info in step.infos]
            again = player.step(first, record)
            if not (np.array_equal(again.obs, step.obs) and np.array_equal(again.next_obs, step.next_obs)):
                raise ValueError(f"{path.name}: these observations do not follow from their newest frames")
            file.write(first.tobytes() + record.tobytes())
    partial.rename(path)


def read_header(path: Path) -> Header:
    with _open(path) as file:
        return _header(file)


def replay(path: Path, steps: int, float32: bool = False) -> Iterator[Step]:
    """The first ``steps`` steps, in new arrays laid out as an SB3 algorithm hands them over."""
    with _open(path) as file:
        header = _header(file)
        player, record = Player(header), header.record
        frame = np.dtype((header.dtype, header.frame_shape))
        high = np.float32(header.high)
        for _ in range(steps):
            first = np.frombuffer(file.read(frame.itemsize * int(player.starting.sum())), frame)
            step = player.step(first, np.frombuffer(file.read(record.itemsize * header.n_envs), record))
            yield step._replace(obs=step.obs / high, next_obs=step.next_obs / high) if float32 else step


def _open(path: Path) -> IO[bytes]:
    return io.BufferedReader(zstandard.open(path, "rb"))


def _header(file: IO[bytes]) -> Header:
    shape, *rest = json.loads(file.readline())
    return Header(tuple(shape), *rest)


class Player:
    """Rebuilds observations from frames, as ``VecFrameStack`` and ``VecTransposeImage`` do."""

    def __init__(self, header: Header) -> None:
        self.header = header
        self.starting = np.ones(header.n_envs, bool)
        *sides, self.channels = header.frame_shape
        depth = self.channels * (header.stack if header.stacked else 1)
        self.last = np.zeros((header.n_envs, *sides, depth), header.dtype)

    def step(self, first: np.ndarray, record: np.ndarray) -> Step:
        obs, self.last, new = self.last.copy(), np.empty_like(self.last), self.channels
        obs[self.starting] = 0
        obs[self.starting, ..., -new:] = first
        if self.header.stacked:  # a pixel's frames are adjacent, newest last, so one copy moves every stack along
            self.last.ravel()[:-new] = obs.ravel()[new:]
        self.last[..., -new:] = record["frame"]
        self.starting = record["done"].copy()
        infos = [{"TimeLimit.truncated": truncated} for truncated in record["truncated"].tolist()]
        action, reward = record["action"].copy(), record["reward"].copy()
        return Step(self._view(obs), self._view(self.last), action, reward, self.starting.copy(), infos)

    def _view(self, obs: np.ndarray) -> np.ndarray:
        return obs.transpose(0, 3, 1, 2) if self.header.transposed else obs
