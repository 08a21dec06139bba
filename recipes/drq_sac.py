"""SAC from pixels in the style of DrQ: a stack of three frames, 3-step returns, and random shifts."""

from typing import Any

import gymnasium as gym
import torch as th
from gymnasium.wrappers import AddRenderObservation, ResizeObservation
from stable_baselines3 import SAC
from stable_baselines3.common.buffers import NStepReplayBuffer
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack

import sb3buf

STEPS, LEARNING_STARTS, BUFFER_SIZE, BATCH_SIZE, GAMMA = 60, 50, 1000, 8, 0.99
SIZE, SHIFT, LONGEST_EPISODE = 48, 4, 25


def shifted(images: th.Tensor) -> th.Tensor:
    """Each stack moved by up to SHIFT pixels each way, with its edges drawn out."""
    count, channels, height, width = images.shape
    rows, columns = (
        (th.arange(size) + th.randint(-SHIFT, SHIFT + 1, (count, 1))).clamp(0, size - 1).to(images.device)
        for size in (height, width)
    )
    images = images.gather(2, rows[:, None, :, None].expand(-1, channels, -1, width))
    return images.gather(3, columns[:, None, None, :].expand(-1, channels, height, -1))


class Shifting:
    def sample(self, *args: Any, **kwargs: Any) -> Any:
        batch = super().sample(*args, **kwargs)
        return batch._replace(
            observations=shifted(batch.observations), next_observations=shifted(batch.next_observations)
        )


class DrQBuffer(Shifting, sb3buf.CompressedReplayBuffer):
    pass


class StockDrQBuffer(Shifting, NStepReplayBuffer):
    pass


def make_env() -> gym.Env:
    env = gym.make("Pendulum-v1", render_mode="rgb_array", max_episode_steps=LONGEST_EPISODE)
    return ResizeObservation(AddRenderObservation(env), (SIZE, SIZE))


def train(buffer_class: type) -> SAC:
    model = SAC(
        "CnnPolicy",
        VecFrameStack(DummyVecEnv([make_env]), 3),
        buffer_size=BUFFER_SIZE,
        learning_starts=LEARNING_STARTS,
        batch_size=BATCH_SIZE,
        gamma=GAMMA,
        replay_buffer_class=buffer_class,
        replay_buffer_kwargs={"n_steps": 3, "gamma": GAMMA},  # SB3's class needs both; ours follows the model
        policy_kwargs={"features_extractor_kwargs": {"features_dim": 50}, "share_features_extractor": True},
        seed=0,
        device="cpu",
    )
    return model.learn(STEPS)


if __name__ == "__main__":
    ours = train(DrQBuffer)
    print(report := ours.replay_buffer.memory_report())

    stock = train(StockDrQBuffer)
    th.testing.assert_close(ours.policy.state_dict(), stock.policy.state_dict(), rtol=0, atol=0)
    assert report.ratio > 6, "of a transition's six frames, only one is new"
    print("The weights are those that SB3's n-step buffer gives.")
