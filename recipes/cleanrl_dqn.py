"""DQN on Pong in one loop, in the style of CleanRL. Only the buffer's class changes."""

import copy

import gymnasium as gym
import numpy as np
import torch as th
from ale_py.vector_env import AtariVectorEnv
from stable_baselines3.common.buffers import ReplayBuffer
from torch import nn

import sb3buf

STEPS, LEARNING_STARTS, BUFFER_SIZE, BATCH_SIZE, GAMMA = 120, 60, 200, 16, 0.99
LONGEST_EPISODE = 200  # in the game's frames, four to a step


def train(buffer_class: type[ReplayBuffer]) -> tuple[nn.Module, ReplayBuffer]:
    th.manual_seed(0)
    np.random.seed(0)
    mode = gym.vector.AutoresetMode.SAME_STEP
    envs = AtariVectorEnv("pong", 2, max_num_frames_per_episode=LONGEST_EPISODE, autoreset_mode=mode)
    observation_space, action_space = envs.single_observation_space, envs.single_action_space
    q = nn.Sequential(nn.Conv2d(4, 8, 8, 4), nn.ReLU(), nn.Flatten(), nn.Linear(8 * 20 * 20, int(action_space.n)))
    target, optimizer = copy.deepcopy(q), th.optim.Adam(q.parameters(), 1e-4)
    buffer = buffer_class(BUFFER_SIZE, observation_space, action_space, "cpu", envs.num_envs)

    obs, _ = envs.reset(seed=0)
    for step in range(STEPS):
        if np.random.random() < max(1 - 2 * step / STEPS, 0.01):
            actions = np.random.randint(action_space.n, size=envs.num_envs)
        else:
            actions = q(th.as_tensor(obs) / 255).argmax(1).numpy()
        following, rewards, terminated, truncated, infos = envs.step(actions)
        next_obs = following.copy()
        for env in np.flatnonzero(terminated | truncated):  # these have been reset already
            next_obs[env] = infos["final_obs"][env]
        time_limits = [{"TimeLimit.truncated": it} for it in truncated & ~terminated]
        buffer.add(obs, next_obs, actions, rewards, terminated | truncated, time_limits)
        obs = following

        if step >= LEARNING_STARTS and step % 4 == 0:
            batch = buffer.sample(BATCH_SIZE)
            with th.no_grad():
                best = target(batch.next_observations / 255).amax(1, keepdim=True)
            values = q(batch.observations / 255).gather(1, batch.actions)
            loss = nn.functional.mse_loss(values, batch.rewards + GAMMA * best * (1 - batch.dones))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        if step % 50 == 0:
            target.load_state_dict(q.state_dict())
    envs.close()
    return q, buffer


if __name__ == "__main__":
    ours, buffer = train(sb3buf.CompressedReplayBuffer)
    print(buffer.memory_report())

    stock, _ = train(ReplayBuffer)
    th.testing.assert_close(ours.state_dict(), stock.state_dict(), rtol=0, atol=0)
    assert buffer.timeouts.any() and buffer.memory_report().ratio > 10
    print("The weights are those that SB3's buffer gives.")
