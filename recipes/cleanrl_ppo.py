"""PPO on Breakout in one loop, in the style of CleanRL. A CompressedArray holds the observations."""

from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np
import torch as th
from ale_py.vector_env import AtariVectorEnv
from torch import nn
from torch.distributions import Categorical

import sb3buf

ITERATIONS, STEPS, ENVS, EPOCHS, MINIBATCHES = 2, 32, 2, 2, 4
GAMMA, LAMBDA, CLIP = 0.99, 0.95, 0.1


def train(make_array: Callable[..., Any]) -> tuple[nn.Module, Any]:
    th.manual_seed(0)
    envs = AtariVectorEnv("breakout", ENVS, autoreset_mode=gym.vector.AutoresetMode.SAME_STEP)
    shape, choices = envs.single_observation_space.shape, int(envs.single_action_space.n)
    net = nn.Sequential(nn.Conv2d(4, 8, 8, 4), nn.ReLU(), nn.Flatten(), nn.Linear(8 * 20 * 20, choices + 1))
    optimizer = th.optim.Adam(net.parameters(), 2.5e-4)

    def policy_and_value(frames: np.ndarray) -> tuple[Categorical, th.Tensor]:
        output = net(th.as_tensor(frames) / 255)
        return Categorical(logits=output[:, :-1]), output[:, -1]

    observations = make_array((STEPS, ENVS, *shape), np.uint8)
    actions, log_probs, rewards, dones, advantages = th.zeros(5, STEPS, ENVS)
    values = th.zeros(STEPS + 1, ENVS)
    obs, _ = envs.reset(seed=0)
    for _ in range(ITERATIONS):
        with th.no_grad():
            for step in range(STEPS):
                observations[step] = obs
                policy, values[step] = policy_and_value(obs)
                actions[step] = action = policy.sample()
                log_probs[step] = policy.log_prob(action)
                obs, reward, terminated, truncated, _ = envs.step(action.numpy())
                rewards[step], dones[step] = th.as_tensor(reward), th.as_tensor(terminated | truncated)
            values[-1], advantage = policy_and_value(obs)[1], 0
            for step in reversed(range(STEPS)):
                discount = GAMMA * (1 - dones[step])
                error = rewards[step] + discount * values[step + 1] - values[step]
                advantages[step] = advantage = error + discount * LAMBDA * advantage

        flat, returns = observations.reshape(-1, *shape), advantages + values[:-1]  # this decodes nothing
        for _ in range(EPOCHS):
            for chosen in th.randperm(STEPS * ENVS).chunk(MINIBATCHES):
                policy, value = policy_and_value(flat[chosen.numpy()])  # and this, only the minibatch
                ratio = (policy.log_prob(actions.take(chosen)) - log_probs.take(chosen)).exp()
                gain = advantages.take(chosen)
                gain = (gain - gain.mean()) / (gain.std() + 1e-8)
                surrogate = th.min(gain * ratio, gain * ratio.clamp(1 - CLIP, 1 + CLIP))
                loss = (0.5 * (value - returns.take(chosen)) ** 2 - surrogate - 0.01 * policy.entropy()).mean()
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
    envs.close()
    return net, observations


if __name__ == "__main__":
    ours, compressed = train(sb3buf.CompressedArray)
    print(compressed)

    plain, dense = train(np.zeros)
    th.testing.assert_close(ours.state_dict(), plain.state_dict(), rtol=0, atol=0)
    assert compressed.nbytes < dense.nbytes / 4
    print("The weights are those that a NumPy array gives.")
