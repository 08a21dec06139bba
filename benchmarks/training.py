"""A short, whole training run: env, network and buffer."""

from contextlib import ExitStack, closing
from functools import partial
from statistics import harmonic_mean
from time import perf_counter

import numpy as np
import torch
from stable_baselines3 import DQN, PPO
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.vec_env import DummyVecEnv

import sb3buf
from benchmarks.markdown import Row, number
from benchmarks.recording import N_ENVS
from sb3buf.envs import DoomEnv, MaskCNN, make_atari

_WARM_UP = 512  # one rollout of PPO's, and past DQN's learning_starts


def train(name: str, turns: int) -> Row:
    """Env steps a second, and their range over turns. Short turns give both the same share of a drifting machine."""
    title, build, steps = {"ppo-masks": ("PPO on masks", _ppo, 512), "dqn-atari": ("DQN on MsPacman", _dqn, 128)}[name]
    models, states = {}, {}
    speeds: dict[str, list[float]] = {"stock": [], "ours": []}
    with ExitStack() as stack:
        for side in speeds:
            model = models[side] = build(side == "ours")
            stack.enter_context(closing(model.env))
            model.set_logger(Logger(None, []))  # SB3's default leaves a folder behind
            model.learn(_WARM_UP)
            states[side] = np.random.get_state(), torch.get_rng_state()
        for turn in range(turns):
            for side in sorted(speeds, reverse=bool(turn % 2)):
                np.random.set_state(states[side][0])
                torch.set_rng_state(states[side][1])
                start = perf_counter()
                models[side].learn(steps, reset_num_timesteps=False)
                speeds[side].append(steps / (perf_counter() - start))
                states[side] = np.random.get_state(), torch.get_rng_state()
    weights = (torch.nn.utils.parameters_to_vector(model.policy.parameters()) for model in models.values())
    stock, ours = (f"{number(harmonic_mean(it))} ({number(min(it))}–{number(max(it))})" for it in speeds.values())
    return {
        "Run": title,
        "Stock, steps/s": stock,
        "sb3buf, steps/s": ours,
        "sb3buf ÷ stock": harmonic_mean(speeds["ours"]) / harmonic_mean(speeds["stock"]),
        "Same final weights": "yes" if torch.equal(*weights) else "no",
    }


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
