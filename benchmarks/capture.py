"""Plays the games, once, into the cache."""

import subprocess
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, VecTransposeImage
from tqdm import tqdm

from benchmarks import derived, recording
from benchmarks.recording import N_ENVS, Header, Step
from benchmarks.venvs import venv_python
from benchmarks.workloads import MASKS, RGB, ROOT, Workload
from sb3buf import envs, hub
from sb3buf.envs.play import play

SEED = 0
_STACKS = {"control": 3, "gymnasium": 4}


def capture(workload: Workload) -> None:
    """Record a source, unless it is in the cache.

    The sources are ``<family>.<game>`` of ``games``, ``grey``, ``small-masks-x<envs>``, ``vectors``,
    ``MiniGrid-<task>``, ``<agent>-<scenario>`` and those of ``sb3buf.envs.workload``.
    """
    if workload.path.exists():
        return
    kind, _, task = workload.source.partition("-")
    if "." in kind:
        _capture_game(workload)
    elif kind == "grey":
        capture(RGB.first(workload.steps))
        _write(workload, *derived.grey(RGB.first(workload.steps)))
    elif kind == "small":
        capture(MASKS)
        _write(workload, *derived.small(MASKS, workload))
    elif kind == "vectors":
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


def _capture_game(workload: Workload) -> None:
    with tempfile.TemporaryDirectory() as folder:
        path, python = Path(folder, "frames.npz"), venv_python("games", "--no-deps")
        command = [python, "-m", "benchmarks.games", workload.source, str(workload.steps), path]
        subprocess.run(command, cwd=ROOT, check=True)
        _convert(workload, path)


def _convert(workload: Workload, path: Path) -> None:
    with np.load(path) as played:
        stack = _STACKS.get(workload.source.partition(".")[0], 1)
        _write(workload, *derived.rendered(played["frames"], played["first"], stack))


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
