"""Atari games as SB3 is usually trained on them."""

import difflib
from typing import TYPE_CHECKING

import gymnasium as gym

from sb3buf.extras import require

if TYPE_CHECKING:
    from stable_baselines3.common.vec_env import VecEnv

_SUFFIX = "NoFrameskip-v4"


def atari_id(game: str) -> str:
    """The Gymnasium id of a game such as ``"Pong"``."""
    require("ale_py", "atari")  # which registers the games
    games = [name.removesuffix(_SUFFIX) for name in gym.registry if name.endswith(_SUFFIX)]
    if game not in games:
        hint = "".join(f"; did you mean {name!r}?" for name in difflib.get_close_matches(game, games, n=1))
        raise ValueError(f"unknown Atari game {game!r}{hint}")
    return game + _SUFFIX


def make_atari(game: str, n_envs: int = 1, seed: int | None = None) -> "VecEnv":
    """SB3's ``make_atari_env`` and ``VecFrameStack(4)``: uint8 observations ``(n_envs, 84, 84, 4)``.

    :param game: a name such as ``"Pong"``, which is played as ``PongNoFrameskip-v4``.
    :param n_envs: how many games play side by side.
    :param seed: for the games.
    """
    if n_envs < 1:
        raise ValueError(f"n_envs must be at least 1, not {n_envs!r}")
    env_id = atari_id(game)
    ale = require("ale_py", "atari")
    ale.ALEInterface.setLoggerMode(ale.LoggerMode.Error)  # as each env does, but before the first prints a banner
    require("cv2", "atari")
    from stable_baselines3.common.env_util import make_atari_env
    from stable_baselines3.common.vec_env import VecFrameStack

    return VecFrameStack(make_atari_env(env_id, n_envs=n_envs, seed=seed), 4)
