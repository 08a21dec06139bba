"""SBX, the JAX version of SB3, takes SB3's buffers, and so takes ours. Here its SAC learns from flattened pixels."""

from typing import Any

import gymnasium as gym
import jax
import numpy as np
from gymnasium.wrappers import AddRenderObservation, FlattenObservation, ResizeObservation
from sbx import SAC

import sb3buf

STEPS, LEARNING_STARTS, BUFFER_SIZE, BATCH_SIZE, SIZE = 120, 100, 1000, 16, 32


def train(**buffer_arguments: Any) -> SAC:
    env = AddRenderObservation(gym.make("Pendulum-v1", render_mode="rgb_array", max_episode_steps=50))
    env = FlattenObservation(ResizeObservation(env, (SIZE, SIZE)))
    sizes = {"buffer_size": BUFFER_SIZE, "learning_starts": LEARNING_STARTS, "batch_size": BATCH_SIZE}
    return SAC("MlpPolicy", env, seed=0, **sizes, **buffer_arguments).learn(STEPS)


def weights(model: SAC) -> list[np.ndarray]:
    return jax.tree.leaves([model.policy.actor_state.params, model.policy.qf_state.params])


if __name__ == "__main__":
    ours = train(replay_buffer_class=sb3buf.CompressedReplayBuffer)
    print(report := ours.replay_buffer.memory_report())

    stock = train()
    assert all(np.array_equal(*pair) for pair in zip(weights(ours), weights(stock), strict=True))
    assert ours.policy.qf_state.step == STEPS - LEARNING_STARTS and report.ratio > 2
    print("The weights are those that SB3's buffer gives.")
