"""A short, whole training run: env, network and buffer."""

import zlib
from contextlib import closing
from functools import partial
from time import perf_counter
from typing import Any

from stable_baselines3 import DQN, PPO
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.vec_env import DummyVecEnv

import sb3buf
from benchmarks.recording import N_ENVS
from sb3buf.envs import DoomEnv, MaskCNN, make_atari

_WARM_UP = 512  # one rollout of PPO's, and past DQN's learning_starts


def train(name: str, compressed: bool, steps: int) -> dict[str, Any]:
    """Env steps a second after a warm-up, and a checksum of the final weights."""
    model = {"ppo-masks": _ppo, "dqn-atari": _dqn}[name](compressed)
    model.set_logger(Logger(None, []))  # SB3's default leaves a folder behind
    with closing(model.env):
        model.learn(_WARM_UP)
        first, start = model.num_timesteps, perf_counter()
        model.learn(steps, reset_num_timesteps=False)
        seconds = perf_counter() - start
    weights = b"".join(parameter.detach().numpy().tobytes() for parameter in model.policy.parameters())
    return {"steps_per_second": (model.num_timesteps - first) / seconds, "weights": zlib.crc32(weights)}


def _ppo(compressed: bool) -> PPO:
    return PPO(
        "CnnPolicy",
        DummyVecEnv([partial(DoomEnv, "deathmatch")] * N_ENVS),
        n_steps=128,
        batch_size=256,
        n_epochs=4,
        policy_kwargs={"features_extractor_class": MaskCNN},
        rollout_buffer_class=sb3buf.CompressedRolloutBuffer if compressed else None,
        seed=0,
        device="cpu",
    )


def _dqn(compressed: bool) -> DQN:
    return DQN(
        "CnnPolicy",
        make_atari("MsPacman", N_ENVS, seed=0),
        buffer_size=100_000,
        learning_starts=256,
        replay_buffer_class=sb3buf.CompressedReplayBuffer if compressed else None,
        seed=0,
        device="cpu",
    )
