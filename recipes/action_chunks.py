"""Behaviour cloning with action chunks: from the last two images, predict the expert's next eight actions."""

from typing import Any

import gymnasium as gym
import numpy as np
import torch as th
from torch.utils.data import DataLoader

import sb3buf

EPISODES, EPOCHS, BATCH_SIZE, CHUNK, SIZE = 150, 12, 64, 8, 24
OFFSETS = {"observation": [-1, 0], "action": range(CHUNK)}


class Homing(gym.Env):
    """A spot of light must be steered to the middle of the image."""

    observation_space = gym.spaces.Box(0, 255, (SIZE, SIZE), np.uint8)
    action_space = gym.spaces.Box(-1, 1, (2,))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self.place = self.np_random.uniform(-10, 10, 2)
        return self.image(), {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        self.place += np.clip(action, -1, 1)
        home = bool(np.abs(self.place).max() < 1.5)
        return self.image(), float(home), home, False, {}

    def image(self) -> np.ndarray:
        rows, columns = np.exp(-((np.arange(SIZE) - SIZE // 2 - self.place[:, None]) ** 2) / 8)
        return (255 * np.outer(rows, columns)).astype(np.uint8)


def demonstrations() -> sb3buf.TrajectoryBuffer:
    env = sb3buf.EnvRecorder(game := Homing(), 10 * EPISODES)
    for seed in range(EPISODES):
        env.reset(seed=seed)
        while not env.step(np.clip(-game.place, -1, 1))[2]:
            pass
    return env.buffer


def clone(demos: sb3buf.TrajectoryBuffer, epochs: int) -> th.nn.Module:
    th.manual_seed(0)
    layers = th.nn.Linear(2 * SIZE * SIZE, 128), th.nn.ReLU(), th.nn.Linear(128, CHUNK * 2)
    policy = th.nn.Sequential(th.nn.Flatten(), *layers, th.nn.Unflatten(1, (CHUNK, 2)))
    optimizer = th.optim.Adam(policy.parameters(), 3e-3)
    loader = DataLoader(demos.as_dataset(offsets=OFFSETS), BATCH_SIZE, shuffle=True)
    for _ in range(epochs):
        for batch in loader:
            errors = (policy(batch["observation"] / 255) - batch["action"]).square().mean(-1)
            optimizer.zero_grad()
            errors[~batch["action_is_pad"]].mean().backward()  # nothing is learnt from beyond an episode's end
            optimizer.step()
    return policy


@th.no_grad()
def gets_home(policy: th.nn.Module, seed: int) -> bool:
    images = [(env := Homing()).reset(seed=seed)[0]] * 2  # the first is repeated, as it was in training
    for _ in range(2):
        for action in policy(th.as_tensor(np.array([images[-2:]])) / 255)[0].numpy():
            image, _, home, _, _ = env.step(action)
            images.append(image)
            if home:
                return True
    return False


if __name__ == "__main__":
    demos = demonstrations()
    policies = clone(demos, 0), clone(demos, EPOCHS)
    before, after = (sum(gets_home(it, EPISODES + seed) for seed in range(50)) for it in policies)
    assert before < 10 and after > 40, (before, after)
    print(f"Of 50 new starts, {before} got home before cloning {len(demos)} steps, and {after} after it.")
