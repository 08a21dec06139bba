"""Comparing with stock SB3, bit for bit, and small data to do it on."""

import os
import subprocess
import sys
import textwrap
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import torch as th
from gymnasium import spaces

ACTIONS = spaces.Discrete(5)
KILLED = 15 if sys.platform == "win32" else -9  # the exit status after psutil.Process().kill()
needs_posix = pytest.mark.skipif(sys.platform == "win32", reason="needs fork, limits, modes or the like")


def assert_same(ours, stock, where="batch"):
    """Equal in structure, dtype, shape and every byte."""
    if isinstance(stock, dict):
        assert list(ours) == list(stock), where
        for key in stock:
            assert_same(ours[key], stock[key], f"{where}[{key!r}]")
    elif isinstance(stock, tuple | list):
        assert type(ours) is type(stock) and len(ours) == len(stock), where
        for name, mine, theirs in zip(getattr(stock, "_fields", range(len(stock))), ours, stock, strict=True):
            assert_same(mine, theirs, f"{where}.{name}")
    elif stock is None:
        assert ours is None, where
    else:
        assert isinstance(ours, th.Tensor) == isinstance(stock, th.Tensor), where
        mine, theirs = (np.asarray(it.cpu() if isinstance(it, th.Tensor) else it) for it in (ours, stock))
        assert (mine.dtype, mine.shape) == (theirs.dtype, theirs.shape), where
        same = mine.tobytes() == theirs.tobytes()
        assert same, where


def is_same(ours, expected):
    try:
        assert_same(ours, expected)
    except (AssertionError, TypeError):
        return False
    return True


def assert_same_samples(ours, stock, batch_size=16, seed=0, **kwargs):
    batches, states = [], []
    for buffer in (ours, stock):
        np.random.seed(seed)
        batches.append(buffer.sample(batch_size, **kwargs))
        states.append(np.random.random())
    assert_same(*batches)
    assert states[0] == states[1], "the buffers drew differently from NumPy's generator"


def assert_same_epoch(ours, stock, batch_size=7):
    epochs = []
    for buffer in (ours, stock):
        np.random.seed(0)
        epochs.append(list(buffer.get(batch_size)))
    assert_same(*epochs)


def assert_same_slots(ours, stock):
    for name in ("observations", "next_observations"):
        mine, theirs = getattr(ours, name), getattr(stock, name)
        if isinstance(theirs, dict):
            assert_same({key: array[:] for key, array in mine.items()}, theirs, name)
        else:
            assert_same(mine[:], theirs, name)
    assert (ours.pos, ours.full) == (stock.pos, stock.full)


def peak_of(call):
    """The most bytes that a call has allocated at one time."""
    tracemalloc.start()
    try:
        call()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def box(shape, dtype=np.uint8):
    if np.dtype(dtype).kind == "f":
        return spaces.Box(-np.inf, np.inf, shape, dtype)
    return spaces.Box(0, 1 if np.dtype(dtype).kind == "b" else np.iinfo(dtype).max, shape, dtype)


def noise(random, shape, dtype=np.uint8):
    """Any bit pattern at all."""
    dtype = np.dtype(dtype)
    if dtype.kind == "b":
        return random.integers(2, size=shape).astype(bool)
    return np.frombuffer(random.bytes(int(np.prod(shape)) * dtype.itemsize), dtype).reshape(shape).copy()


def blobs(random, shape):
    """A class mask: a few ellipses."""
    y, x = np.indices(shape)
    mask = (y > shape[0] / 2 + x * random.uniform(-0.3, 0.3)).astype(np.uint8)
    for _ in range(4):
        (cy, cx), (ry, rx) = random.uniform(0, shape), random.uniform(1, np.array(shape) / 3 + 2)
        mask[((y - cy) / ry) ** 2 + ((x - cx) / rx) ** 2 < 1] = random.integers(2, 9)
    return mask


def sprites(random, count, shape):
    """Video of a sprite that wanders over a busy, still background."""
    background, sprite = noise(random, shape) // 64 * 60, noise(random, (3, 3)) // 64 * 60 + 1
    frames = np.repeat(background[None], count, axis=0)
    for frame, (y, x) in zip(frames, random.integers(0, np.array(shape) - 2, (count, 2)), strict=True):
        frame[y : y + 3, x : x + 3] = sprite
    return frames


def transition(obs, next_obs, n_envs, done=False, truncated=False, reward=0.0):
    """The arguments of a replay buffer's add."""
    infos = [{"TimeLimit.truncated": bool(cut)} for cut in np.broadcast_to(truncated, n_envs)]
    rewards = np.full(n_envs, reward, np.float32)
    return obs, next_obs, np.arange(n_envs) % 5, rewards, np.broadcast_to(done, n_envs).copy(), infos


def step(obs, n_envs):
    """The arguments of a rollout buffer's add."""
    numbers = np.arange(n_envs)
    return obs, numbers % 5, numbers.astype(np.float32), numbers > 0, th.ones(n_envs, 1), th.zeros(n_envs)


def run_python(code, *arguments, timeout=600, **environment):
    """Run a script in a new interpreter that can import the tests' helpers, and return what it printed."""
    command = [sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)]
    folders = [folder for folder in sys.path if Path(folder).is_relative_to(Path(__file__).parent)]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(folders), **environment}
    result = subprocess.run(command, capture_output=True, text=True, timeout=timeout, env=environment)
    assert result.returncode == 0, f"exit status {result.returncode}\n{result.stdout}\n{result.stderr}"
    return result.stdout
