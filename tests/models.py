"""Tiny models of every algorithm."""

import gymnasium as gym
import torch as th
from sb3_contrib import QRDQN, TQC, TRPO, CrossQ, MaskablePPO, RecurrentPPO
from stable_baselines3 import A2C, DDPG, DQN, PPO, SAC, TD3, HerReplayBuffer
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecNormalize
from toys import Pixels

OFF_POLICY = {"buffer_size": 50, "learning_starts": 24, "batch_size": 8, "train_freq": 4}
SETTINGS = {
    PPO: {"n_steps": 16, "batch_size": 12, "n_epochs": 2},
    A2C: {},
    TRPO: {"n_steps": 24, "batch_size": 16, "n_critic_updates": 2, "cg_max_steps": 2},
    MaskablePPO: {"n_steps": 16, "batch_size": 16, "n_epochs": 2},
    RecurrentPPO: {"n_steps": 16, "batch_size": 16, "n_epochs": 1},
    **dict.fromkeys([DQN, QRDQN, SAC, TD3, DDPG, TQC, CrossQ], OFF_POLICY),
}
HER = {"replay_buffer_class": HerReplayBuffer, "replay_buffer_kwargs": {"n_sampled_goal": 2, "copy_info_dict": True}}


def build(algorithm, stack=False, normalize=False, toy=Pixels, device="cpu", settings=(), wrap=None, **toy_options):
    continuous = algorithm in (SAC, TD3, DDPG, TQC, CrossQ)
    env = DummyVecEnv([lambda: toy(continuous=continuous, **toy_options)] * 2)
    env = VecFrameStack(env, 3) if stack else env
    env = VecNormalize(env) if normalize else env
    keyed, recurrent = isinstance(env.observation_space, gym.spaces.Dict), algorithm is RecurrentPPO
    policy = ("MultiInput" if keyed else "Mlp") + "Lstm" * recurrent + "Policy"
    network = {"net_arch": [8]} | ({"lstm_hidden_size": 8} if recurrent else {})
    if keyed:  # the toy image is too small for NatureCNN
        network["features_extractor_class"] = Flatten
    settings = SETTINGS[algorithm] | dict(settings)
    made = wrap(algorithm) if wrap else algorithm
    return made(policy, env, seed=1, device=device, policy_kwargs=network, **settings)


class Flatten(th.nn.Module):
    def __init__(self, space):
        super().__init__()
        self.features_dim = gym.spaces.flatdim(space)

    def forward(self, observations):
        return th.cat([observations[key].flatten(1) for key in sorted(observations)], dim=1)


def end_episodes(buffer):
    """What a stock replay buffer needs before its envs are reset, and does not get from SB3."""
    newest = (buffer.pos - 1) % buffer.buffer_size
    running = buffer.dones[newest] == 0
    buffer.dones[newest, running] = 1
    buffer.timeouts[newest, running] = 1
    if isinstance(buffer, HerReplayBuffer):
        for env in range(buffer.n_envs):
            buffer._compute_episode_length(env)


def weights(model):
    return dict(model.policy.state_dict())


def buffer_of(model):
    return getattr(model, "replay_buffer", None) or model.rollout_buffer
