"""The seeded streams of transitions on which every size and speed is measured."""

import os
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from sb3buf.envs._atari import atari_id, make_atari
from sb3buf.envs._doom import DoomEnv
from sb3buf.envs._noise import NoiseEnv
from sb3buf.envs._scenarios import SCENARIOS, is_doom
from sb3buf.envs.play import Transition, play
from sb3buf.storage.inputs import check_count

if TYPE_CHECKING:
    from stable_baselines3.common.vec_env import VecEnv

#: The five games that the benchmarks measure.
ATARI_GAMES: tuple[str, ...] = ("MsPacman", "Pong", "Breakout", "Seaquest", "Riverraid")

_REDRAW = 0.4
_PRESS = {
    "MOVE_FORWARD": 0.7,
    "TURN_LEFT": 0.3,
    "TURN_RIGHT": 0.3,
    "MOVE_LEFT": 0.15,
    "MOVE_RIGHT": 0.15,
    "ATTACK": 0.2,
}
_PRESS_OTHER = 0.1


class Workload:
    """Transitions as an SB3 off-policy algorithm hands them to its buffer. Made by :func:`workload`.

    Each iteration starts its own envs, yields a :class:`Transition` for each of the same ``steps`` steps, and closes
    them. Its ``observation_space`` and ``action_space`` are those to build the buffer with.
    """

    n_envs = 4  #: How many envs play side by side.

    def __init__(self, name: str | os.PathLike[str], steps: int | None, seed: int, float32: bool) -> None:
        if steps is not None:
            check_count(steps, "steps")
        if not isinstance(seed, int | np.integer) or seed < 0:
            raise ValueError(f"seed must be a non-negative integer, not {seed!r}")
        self.name, self.seed, self.float32 = os.fspath(name), int(seed), float32
        self._make, default_steps = _recipe(self.name)
        self.steps = int(steps or default_steps)
        with self._open(1) as env:
            space, self.action_space = env.observation_space, env.action_space
        assert isinstance(space, spaces.Box)
        self._high = np.float32(space.high.max())
        self.observation_space = spaces.Box(0, 1, space.shape, np.float32) if float32 else space

    def __len__(self) -> int:
        return self.steps

    def __repr__(self) -> str:
        return f"workload({self.name!r}, steps={self.steps}, seed={self.seed}, float32={self.float32})"

    def __iter__(self) -> Iterator[Transition]:
        with self._open(self.n_envs) as env:
            actions = _random_actions(env, self.seed)
            for step in play(env, self.steps, self.seed, lambda _: next(actions)):
                for info in (step.infos[at] for at in np.flatnonzero(step.done)):
                    info["terminal_observation"] = self._convert(info["terminal_observation"])
                yield step._replace(obs=self._convert(step.obs), next_obs=self._convert(step.next_obs))

    def _convert(self, frames: Any) -> np.ndarray:
        return frames / self._high if self.float32 else frames

    @contextmanager
    def _open(self, n_envs: int) -> Iterator["VecEnv"]:
        from stable_baselines3.common.vec_env import VecTransposeImage

        with closing(self._make(n_envs)) as env:
            channels_last = self.name == "rgb" or not (self.name in ("masks", "noise") or is_doom(self.name))
            yield VecTransposeImage(env) if channels_last else env


def workload(name: str | os.PathLike[str], steps: int | None = None, seed: int = 0, float32: bool = False) -> Workload:
    """A repeatable stream of transitions from four envs under a random policy.

    :param name: ``"masks"``, ``"rgb"``, ``"noise"``, an Atari game, or a Doom scenario or .cfg (as masks).
    :param steps: steps per env; by default 4,096 for masks and noise, 1,024 for RGB and 10,000 for Atari.
    :param seed: seeds the envs and the policy. NumPy's global generator is not used.
    :param float32: give observations as float32 in [0, 1], divided by the space's upper bound.
    """
    return Workload(name, steps, seed, float32)


def _recipe(name: str) -> tuple[Callable[[int], "VecEnv"], int]:
    """How to make a workload's envs, and its default number of steps."""
    if name == "noise":
        return partial(_vectorize, NoiseEnv), 4096
    if name in ("masks", "rgb", "deathmatch"):
        observation, steps = ("rgb", 1024) if name == "rgb" else ("mask", 4096)
        doom = partial(DoomEnv, "deathmatch", observation, buttons=tuple(_PRESS), multi_discrete=True)
        return partial(_vectorize, doom), steps
    if is_doom(name):
        return partial(_vectorize, partial(DoomEnv, name, multi_discrete=True)), 4096
    try:
        atari_id(name)
    except ValueError as error:
        raise ValueError(
            f"a workload is masks, rgb, noise, a Doom .cfg, a Doom scenario ({', '.join(SCENARIOS)}) "
            f"or an Atari game: {error}"
        ) from None
    # Playing seeds the games again. Without a seed here, SB3 would draw one from NumPy's global generator.
    return partial(make_atari, name, seed=0), 10_000


def _vectorize(make: Callable[[], gym.Env], n_envs: int) -> "VecEnv":
    from stable_baselines3.common.vec_env import DummyVecEnv

    return DummyVecEnv([make] * n_envs)


def _random_actions(env: "VecEnv", seed: int) -> Iterator[np.ndarray]:
    """Uniform actions, or for Doom buttons held over several steps, so that the player gets somewhere."""
    rng = np.random.default_rng([seed, 1])  # not the stream of env 0, which is seeded with ``seed``
    while isinstance(env.action_space, spaces.Discrete):
        yield rng.integers(int(env.action_space.n), size=env.num_envs)
    chance = [_PRESS.get(button, _PRESS_OTHER) for button in env.get_attr("buttons")[0]]
    held = np.zeros((env.num_envs, len(chance)), np.int64)
    while True:
        redraw = rng.random((env.num_envs, 1)) < _REDRAW
        held = np.where(redraw, rng.random(held.shape) < chance, held)
        yield held.copy()
