"""Plays the games, once, into the cache, and makes further workloads of their frames."""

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

from benchmarks import recording
from benchmarks.installs import venv_python
from benchmarks.recording import N_ENVS, Header, Player, Step
from benchmarks.workloads import MASKS, RGB, ROOT, Workload
from sb3buf import envs, hub
from sb3buf.envs.play import play

SEED = 0
_SMALL = 28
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
        _write(workload, *_grey(RGB.first(workload.steps)))
    elif kind == "small":
        capture(MASKS)
        _write(workload, *_small(MASKS, workload))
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
        with np.load(path) as played:
            stack = _STACKS.get(workload.source.partition(".")[0], 1)
            _write(workload, *of_game(played["frames"], played["first"], stack))


def of_game(frames: np.ndarray, first: np.ndarray, stack: int) -> tuple[Header, Iterator[Step]]:
    """One env's steps from what ``games`` records. SB3 transposes only uint8 images."""
    height, width, channels = frames.shape[1:]
    image = frames.dtype == np.uint8
    shape = (stack * channels, height, width) if image else (height, width, stack * channels)
    high = {"uint8": 255, "bool": 1}.get(frames.dtype.name, np.inf)
    header = Header(shape, frames.dtype.name, high, stack > 1, image, actions=2, n_envs=1, stack=stack)
    ends = np.append(first[1:], False)
    rows = ((frames[i - 1 : i], frames[i : i + 1], ends[i : i + 1]) for i in np.flatnonzero(~first))
    return header, _steps(header, rows)


def _grey(screens: Workload) -> tuple[Header, Iterator[Step]]:
    """RGB screens as SB3's Atari wrappers would leave them: grey, 84×84 and in stacks of four."""
    import cv2

    def warp(obs: np.ndarray) -> np.ndarray:
        greys = (cv2.cvtColor(screen, cv2.COLOR_RGB2GRAY) for screen in obs.transpose(0, 2, 3, 1))
        return np.stack([cv2.resize(screen, (84, 84), interpolation=cv2.INTER_AREA) for screen in greys])[..., None]

    header = screens.header._replace(shape=(4, 84, 84), stacked=True)
    return header, _steps(header, ((warp(step.obs), warp(step.next_obs), step.done) for step in screens.replay()))


def _small(masks: Workload, workload: Workload) -> tuple[Header, Iterator[Step]]:
    """The masks at 28×28, by nearest neighbour. Their envs are joined into a ring, and ours start evenly around it."""
    header = masks.header
    ys, xs = ((2 * np.arange(_SMALL) + 1) * side // (2 * _SMALL) for side in header.shape[1:])
    scaled = (
        (step.obs[..., ys[:, None], xs], step.next_obs[..., ys[:, None], xs], step.done) for step in masks.replay()
    )
    obs, next_obs, done = (np.concatenate(np.stack(part, 1)) for part in zip(*scaled, strict=True))
    done[masks.steps - 1 :: masks.steps] = True
    starts = np.arange(workload.n_envs) * len(done) // workload.n_envs
    places = ((starts + step) % len(done) for step in range(workload.steps))
    header = header._replace(shape=obs.shape[1:], n_envs=workload.n_envs)
    return header, _steps(header, ((obs[at], next_obs[at], done[at]) for at in places))


def _steps(header: Header, rows: Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]) -> Iterator[Step]:
    """Stacks each step's frames before and after it. Actions and rewards are zero."""
    player, record = Player(header), np.zeros(header.n_envs, header.record)
    for before, record["frame"], record["done"] in rows:
        yield player.step(before[player.starting], record)


def _capture_env(
    workload: Workload, env: VecEnv, act: Callable[[Any], np.ndarray] | None = None, transposed: bool = False
) -> None:
    rng = np.random.default_rng([SEED, 1])
    with closing(env):
        steps = play(env, workload.steps, SEED, act or (lambda _: rng.integers(env.action_space.n, size=N_ENVS)))
        _write(workload, _header(env, False, transposed), map(Step._make, steps))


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
