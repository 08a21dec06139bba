"""Plays the games, once, into the cache."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, VecTransposeImage
from tqdm import tqdm

from benchmarks import recording
from benchmarks.recording import N_ENVS, Header, Step
from benchmarks.workloads import Workload
from sb3buf import envs, hub
from sb3buf.envs.play import play

SEED = 0


def capture(workload: Workload) -> None:
    """Record ``vectors``, ``MiniGrid-<task>``, ``<agent>-<scenario>`` or any source of ``sb3buf.envs.workload``."""
    kind, _, task = workload.source.partition("-")
    if kind == "vectors":
        _capture_env(workload, DummyVecEnv([lambda: gym.wrappers.TimeLimit(_Vectors(), 1000)] * N_ENVS))
    elif kind == "MiniGrid":
        _capture_env(workload, VecTransposeImage(DummyVecEnv([partial(_minigrid, task)] * N_ENVS)), transposed=True)
    elif task:
        policy = hub.load_model(kind, task)
        env = DummyVecEnv([partial(envs.DoomEnv, task)] * N_ENVS)
        _capture_env(workload, env, lambda obs: policy.predict(obs, deterministic=True)[0])
    else:
        source = envs.workload(kind, workload.steps, SEED)
        stacked = source.observation_space.shape == (4, 84, 84)
        _write(workload, _header(source, stacked, transposed=stacked or kind == "rgb"), map(Step._make, source))


def _capture_env(
    workload: Workload, env: VecEnv, act: Callable[[Any], np.ndarray] | None = None, transposed: bool = False
) -> None:
    with closing(env):
        _write(workload, _header(env, False, transposed), _play(env, workload.steps, act))


def _play(env: VecEnv, steps: int, act: Callable[[Any], np.ndarray] | None) -> Iterator[Step]:
    rng = np.random.default_rng([SEED, 1])
    return map(Step._make, play(env, steps, SEED, act or (lambda _: rng.integers(env.action_space.n, size=N_ENVS))))


def _header(source: Any, stacked: bool, transposed: bool) -> Header:
    space, actions = source.observation_space, source.action_space
    choices = int(actions.n) if isinstance(actions, spaces.Discrete) else actions.nvec.tolist()
    return Header(space.shape, str(space.dtype), float(space.high.max()), stacked, transposed, choices)


def _write(workload: Workload, header: Header, steps: Iterable[Step]) -> None:
    workload.path.parent.mkdir(parents=True, exist_ok=True)
    progress = tqdm(steps, f"Capturing {workload.source}", workload.steps, unit="step", disable=None)
    recording.write(workload.path, header, progress)


def _minigrid(task: str) -> gym.Env:
    from minigrid.wrappers import ImgObsWrapper, RGBImgObsWrapper

    return ImgObsWrapper(RGBImgObsWrapper(gym.make(f"MiniGrid-{task}-v0")))


class _Vectors(gym.Env):
    """Observations of HalfCheetah's size, with nothing in them to compress."""

    def __init__(self) -> None:
        self.observation_space = spaces.Box(-np.inf, np.inf, (17,), np.float32)
        self.action_space = spaces.Discrete(2)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        return self.np_random.standard_normal(17, np.float32), {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        return self.np_random.standard_normal(17, np.float32), 0.0, False, False, {}
