"""Calls other than a buffer's add and batch, each against the plain way with NumPy or stock SB3."""

from collections.abc import Callable, Iterator
from functools import partial
from time import perf_counter
from types import ModuleType
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.buffers import NStepReplayBuffer, ReplayBuffer

from benchmarks.adapters import SB3Adapter, build
from benchmarks.contenders import Contender
from benchmarks.markdown import Row
from benchmarks.measure import fill, sample_seconds
from benchmarks.timing import seconds_per_call, steady_allocator
from benchmarks.workloads import Workload

Times = tuple[float, float]  # the seconds of our call, and of the plain way

_TURNS = 8
_TURN_SECONDS = 0.08
_STEPS = 1200  # which is past the first long trial of every key


def measure(contender: Contender, games: list[Workload], crafter: Workload, masks: Workload) -> list[Row]:
    build(contender, masks.first(1), "cpu")  # which imports the contender's revision
    import sb3buf

    steady_allocator()
    mask_frames = np.array([step.obs for step in masks.first(500).replay()])
    times = {
        "3-step returns of Atari, batch of 32": _n_step_batch(sb3buf, games),
        "16 windows of 64 Crafter steps": _windows(sb3buf, crafter),
        "`array[i, j]`, one mask": _one_item(sb3buf, mask_frames),
        "`fill_replay` of 100,000 vector steps": _fill_replay(sb3buf),
        "`update` of 16 × 64 random latents": _update(sb3buf),
        "the longest `add`, with 200 keys": _longest_add(sb3buf, mask_frames, 200, _STEPS),
        "the longest `add`, with ten million slots": _longest_add(sb3buf, mask_frames, 1, 10_000_000),
    }
    return [
        {
            "Call": call,
            "Revision": contender.label if contender.options else None,
            "Time, µs": ours,
            "Plain, µs": plain,
            "Speed ÷ plain": plain / ours,
        }
        for call, (ours, plain) in times.items()
    ]


def _in_turns(
    ours: Callable[[], Any], plain: Callable[[], Any], time: Callable[..., float] = seconds_per_call
) -> Times:
    turns = [(time(ours, _TURN_SECONDS), time(plain, _TURN_SECONDS)) for _ in range(_TURNS)]
    return tuple(np.min(turns, axis=0))


def _n_step_batch(sb3buf: ModuleType, games: list[Workload]) -> Times:
    """The geometric mean of the games, by the method of every other batch."""
    times = []
    for game in games:
        classes = sb3buf.CompressedReplayBuffer, NStepReplayBuffer
        adapters = [SB3Adapter(game, "cpu", cls, n_steps=3, gamma=0.99) for cls in classes]
        for adapter in adapters:
            fill(adapter)
        times.append(_in_turns(*adapters, lambda adapter, seconds: sample_seconds(adapter, 32, seconds)))
    return tuple(np.exp(np.log(times).mean(axis=0)))


def _windows(sb3buf: ModuleType, crafter: Workload) -> Times:
    """As Dreamer keeps them, the images have their channels last."""
    images = np.array([step.obs.transpose(0, 2, 3, 1) for step in crafter.replay()], order="C")
    arrays = {"image": images, "reward": np.zeros(images.shape[:2], np.float32)}
    buffer = sb3buf.TrajectoryBuffer.from_arrays(arrays, seed=0)
    random = np.random.default_rng(0)

    def plain() -> dict[str, np.ndarray]:
        rows = random.integers(len(images) - 63, size=(16, 1)) + np.arange(64)
        return {name: array[rows, 0] for name, array in arrays.items()}

    return _in_turns(partial(buffer.sample, 16, 64), plain)


def _one_item(sb3buf: ModuleType, frames: np.ndarray) -> Times:
    array = sb3buf.CompressedArray.from_array(frames)
    return _in_turns(lambda: array[len(frames) // 2, 2], lambda: frames[len(frames) // 2, 2].copy())


def _fill_replay(sb3buf: ModuleType) -> Times:
    steps = 100_000
    obs = np.random.default_rng(0).standard_normal((steps + 1, 1, 17), np.float32)
    numbers = np.ones((steps, 1), np.float32)
    arrays = {
        "obs": obs[:-1],
        "next_obs": obs[1:],
        "action": numbers.astype(int),
        "reward": numbers,
        "terminated": 0 * numbers,
    }
    recording = sb3buf.TrajectoryBuffer.from_arrays(arrays)
    arguments = steps, spaces.Box(-np.inf, np.inf, (17,)), spaces.Discrete(2), "cpu"
    ours = sb3buf.CompressedReplayBuffer(*arguments)
    stock = ReplayBuffer(*arguments)

    def plain() -> None:
        stock.observations[:] = obs[:-1]
        stock.next_observations[:] = obs[1:]
        stock.actions[..., 0] = numbers
        stock.rewards[:] = numbers

    return seconds_per_call(partial(sb3buf.fill_replay, ours, recording)), seconds_per_call(plain)


def _update(sb3buf: ModuleType) -> Times:
    """Latents of 1,024 floats, against ``array[rows, envs] = latents``, in a ring that has wrapped."""
    rows = 4096
    envs = 4
    random = np.random.default_rng(0)
    dense = random.random((rows + 100, envs, 1024), np.float32)
    buffer = sb3buf.TrajectoryBuffer.from_arrays({"latent": dense}, max_length=rows, seed=0)
    _, info = buffer.sample(16, 64, return_info=True)
    latents = random.random((16, 64, 1024), np.float32)
    rows_and_envs = np.divmod(info["indices"] % (rows * envs), envs)
    ours = seconds_per_call(partial(buffer.update, info["indices"], {"latent": latents}))
    return ours, seconds_per_call(partial(dense.__setitem__, rows_and_envs, latents))


def _longest_add(sb3buf: ModuleType, frames: np.ndarray, keys: int, slots: int) -> Times:
    """Each key has the masks at 72×64, from another place in the recording. The plain way is its longest too."""
    masks = frames.reshape(-1, *frames.shape[-2:])[:, ::2, ::4].copy()
    sb3buf.CompressedArray.from_array(masks, env_axis=False)[:]  # which compiles

    def steps() -> Iterator[dict[str, np.ndarray]]:
        for time in range(_STEPS):
            yield {f"key {key}": masks[(time + 7 * key) % len(masks)] for key in range(keys)}

    buffer = sb3buf.TrajectoryBuffer(next(steps()), max_length=slots)
    arrays = {key: np.zeros((_STEPS, *masks.shape[1:]), np.uint8) for key in next(steps())}
    times = []
    for time, step in enumerate(steps()):
        start = perf_counter()
        buffer.add(step)
        middle = perf_counter()
        for key, mask in step.items():
            arrays[key][time] = mask
        times.append((middle - start, perf_counter() - middle))
    return tuple(np.max(times, axis=0))
