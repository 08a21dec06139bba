"""The seeded streams of transitions on which every size and speed is measured, and the envs that play them."""

import difflib
import os
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from stable_baselines3.common.env_util import make_atari_env
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, VecFrameStack, VecTransposeImage

from sb3buf.envs._doom import DoomEnv
from sb3buf.envs._scenarios import SCENARIOS, Scenario, is_doom
from sb3buf.envs.play import Transition, play
from sb3buf.extras import needs_extra
from sb3buf.storage.inputs import check_count

#: The five games that the benchmarks measure.
ATARI_GAMES: tuple[str, ...] = ("MsPacman", "Pong", "Breakout", "Seaquest", "Riverraid")
_ATARI_SUFFIX = "NoFrameskip-v4"
_DEATHMATCH_VIEWS = {"masks": ["mask"], "rgb": ["rgb"], "rgb+mask": ["rgb", "mask"]}  # by the workload's name

# Doom's random policy. Each step may redraw the buttons, and then presses each with its own chance.
_REDRAW_CHANCE = 0.4
_PRESS_CHANCES = {
    "MOVE_FORWARD": 0.7,
    "TURN_LEFT": 0.3,
    "TURN_RIGHT": 0.3,
    "MOVE_LEFT": 0.15,
    "MOVE_RIGHT": 0.15,
    "ATTACK": 0.2,
}
_OTHER_PRESS_CHANCE = 0.1


@dataclass(eq=False)
class Workload:
    """Transitions as an SB3 off-policy algorithm hands them to its buffer. Made by :func:`workload`.

    Each iteration starts its own envs, yields a :class:`Transition` for each of the same ``steps`` steps, and closes
    them. Its ``observation_space`` and ``action_space`` are those to build the buffer with.
    """

    name: str  #: What is played.
    steps: int  #: The steps of each env.
    seed: int  #: For the envs and the policy.
    float32: bool  #: Whether observations are divided by their upper bound.
    n_envs = 4  #: How many envs play side by side.

    def __post_init__(self) -> None:
        with closing(_make_envs(self.name, 1)) as env:
            space = env.observation_space
            self.action_space = env.action_space
        assert isinstance(space, spaces.Box)
        self._high = np.float32(space.high.max())
        self.observation_space = spaces.Box(0, 1, space.shape, np.float32) if self.float32 else space

    def __len__(self) -> int:
        return self.steps

    def __iter__(self) -> Iterator[Transition]:
        with closing(_make_envs(self.name, self.n_envs)) as env:
            actions = _random_actions(env, self.seed)
            for step in play(env, self.steps, self.seed, lambda _: next(actions)):
                for info in step.infos:
                    if "terminal_observation" in info:
                        info["terminal_observation"] = self._convert(info["terminal_observation"])
                yield step._replace(obs=self._convert(step.obs), next_obs=self._convert(step.next_obs))

    def _convert(self, frames: np.ndarray) -> np.ndarray:
        return frames / self._high if self.float32 else frames


def workload(name: Scenario, steps: int | None = None, seed: int = 0, float32: bool = False) -> Workload:
    """A repeatable stream of transitions from four envs under a random policy.

    :param name: ``"masks"``, ``"rgb"``, ``"rgb+mask"``, ``"noise"``, an Atari game, or for its masks, a Doom scenario
        or .cfg.
    :param steps: steps per env; by default 4,096 for masks and noise, 1,024 for RGB and 10,000 for Atari.
    :param seed: seeds the envs and the policy. NumPy's global generator is not used.
    :param float32: give observations as float32 in [0, 1], divided by the space's upper bound.
    """
    if steps is None:
        if name in ("rgb", "rgb+mask"):
            steps = 1024
        elif name in ("masks", "noise") or is_doom(name):
            steps = 4096
        else:
            steps = 10_000
    check_count(steps, "steps")
    check_count(seed, "seed", least=0)
    return Workload(os.fspath(name), int(steps), int(seed), float32)


def make_atari(game: str, n_envs: int = 1, seed: int | None = None) -> VecEnv:
    """SB3's ``make_atari_env`` and ``VecFrameStack(4)``: uint8 observations ``(n_envs, 84, 84, 4)``.

    :param game: a name such as ``"Pong"``, which is played as ``PongNoFrameskip-v4``.
    :param n_envs: how many games play side by side.
    :param seed: for the games.
    """
    with needs_extra("atari"):
        import ale_py  # which registers the games
        import cv2  # noqa: F401  # with which SB3 resizes the screens

    check_count(n_envs, "n_envs")
    games = [env_id.removesuffix(_ATARI_SUFFIX) for env_id in gym.registry if env_id.endswith(_ATARI_SUFFIX)]
    if game not in games:
        nearest = difflib.get_close_matches(game, games, n=1)
        hint = f"; did you mean {nearest[0]!r}?" if nearest else ""
        raise ValueError(f"unknown Atari game {game!r}{hint}")
    # Each env sets this too, but only after the first has printed a banner.
    ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
    return VecFrameStack(make_atari_env(game + _ATARI_SUFFIX, n_envs, seed), 4)


class NoiseEnv(gym.Env):
    """The worst case for compression: one endless episode of independent, uniformly random frames."""

    def __init__(self) -> None:
        self.observation_space = spaces.Box(0, 255, (1, 84, 84), np.uint8)
        self.action_space = spaces.Discrete(2)

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        return self._frame(), {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict]:
        return self._frame(), 0.0, False, False, {}

    def _frame(self) -> np.ndarray:
        return self.np_random.integers(256, size=self.observation_space.shape, dtype=np.uint8)


def _make_envs(name: str, n_envs: int) -> VecEnv:
    """The envs of a workload, with their channels first."""
    if name == "noise":
        return DummyVecEnv([NoiseEnv] * n_envs)
    scenario = "deathmatch" if name in _DEATHMATCH_VIEWS else name
    if is_doom(scenario):
        views = _DEATHMATCH_VIEWS.get(name, "mask")
        buttons = list(_PRESS_CHANCES) if scenario == "deathmatch" else None
        return DummyVecEnv([lambda: DoomEnv(scenario, views, buttons=buttons, multi_discrete=True)] * n_envs)
    try:
        # Playing seeds the games again. Without a seed here, SB3 would draw one from NumPy's global generator.
        return VecTransposeImage(make_atari(name, n_envs, seed=0))
    except ValueError as error:
        raise ValueError(
            f"a workload is masks, rgb, rgb+mask, noise, a Doom .cfg, a Doom scenario ({', '.join(SCENARIOS)}) "
            f"or an Atari game: {error}"
        ) from None


def _random_actions(env: VecEnv, seed: int) -> Iterator[np.ndarray]:
    """Uniform actions; or for Doom, buttons that are held over several steps, so that the player gets somewhere."""
    rng = np.random.default_rng([seed, 1])  # not the stream of env 0, which is seeded with `seed`
    if isinstance(env.action_space, spaces.Discrete):
        while True:
            yield rng.integers(int(env.action_space.n), size=env.num_envs)

    chances = [_PRESS_CHANCES.get(button, _OTHER_PRESS_CHANCE) for button in env.get_attr("buttons")[0]]
    held = np.zeros((env.num_envs, len(chances)), np.int64)
    while True:
        redraws = rng.random((env.num_envs, 1)) < _REDRAW_CHANCE
        drawn = rng.random(held.shape) < chances
        held = np.where(redraws, drawn, held)
        yield held.copy()
