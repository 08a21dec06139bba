"""Small, quick envs."""

import copy

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from oracle import ACTIONS, noise, sprites


class Pixels(gym.Env):
    """Short episodes, some terminated and some cut by a time limit."""

    def __init__(self, shape=(24, 28, 1), dtype=np.uint8, keyed=False, continuous=False, longest=9, noisy=False):
        self.longest, self.noisy, self.keyed = longest, noisy, keyed
        self.image = spaces.Box(0, 255 if dtype == np.uint8 else 1, shape, dtype)
        vector = spaces.Box(-9, 9, (3,), np.float32)
        self.observation_space = spaces.Dict(image=self.image, vector=vector) if keyed else self.image
        self.action_space = spaces.Box(-1, 1, (2,), np.float32) if continuous else copy.deepcopy(ACTIONS)
        self.video = sprites(np.random.default_rng(0), 50, shape[:2])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.age = 0
        return self.observe(), {}

    def step(self, action):
        self.age += 1
        reward = float(np.sum(action)) + self.np_random.random()
        return self.observe(), reward, bool(self.np_random.random() < 0.1), self.age >= self.longest, {}

    def action_masks(self):
        return np.arange(5) != self.age % 5

    def observe(self):
        shape = self.image.shape
        frame = self.video[self.np_random.integers(50)].reshape(*shape[:2], *[1] * (len(shape) - 2))
        image = noise(self.np_random, shape) if self.noisy else np.broadcast_to(frame, shape).copy()
        image = image if self.image.dtype == np.uint8 else (image / 255).astype(self.image.dtype)
        return {"image": image, "vector": self.np_random.normal(size=3).astype(np.float32)} if self.keyed else image


class Masks(Pixels):
    """Channels-first masks of four classes."""

    def __init__(self):
        super().__init__(shape=(12, 12, 1))
        self.observation_space = spaces.Box(0, 3, (1, 12, 12), np.uint8)

    def observe(self):
        return super().observe().reshape(1, 12, 12) // 60


class Reach(Pixels):
    """A goal env with an image."""

    def __init__(self, **options):
        super().__init__(keyed=True, **options)
        goal = self.observation_space["vector"]
        self.observation_space = spaces.Dict(observation=self.image, achieved_goal=goal, desired_goal=goal)

    def observe(self):
        seen = super().observe()
        return {"observation": seen["image"], "achieved_goal": seen["vector"], "desired_goal": np.ones(3, np.float32)}

    def compute_reward(self, achieved, desired, infos):
        return -np.linalg.norm(achieved - desired, axis=-1)


def transitions(env, steps, seed=0):
    """What an off-policy algorithm would hand to its buffer."""
    env.seed(seed)
    env.action_space.seed(seed)
    obs = copy.deepcopy(env.reset())
    for _ in range(steps):
        actions = np.array([env.action_space.sample() for _ in range(env.num_envs)])
        following, rewards, dones, infos = copy.deepcopy(env.step(actions))
        next_obs = copy.deepcopy(following)
        for i in np.flatnonzero(dones):
            last = infos[i]["terminal_observation"]
            for array, item in (
                [(next_obs[key], last[key]) for key in last] if type(last) is dict else [(next_obs, last)]
            ):
                array[i] = item
        yield obs, next_obs, actions, rewards, dones, infos
        obs = following
