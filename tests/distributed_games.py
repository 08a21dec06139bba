"""Small games for the distributed tests. Actors and clients import this, so it must not load torch."""

import os
import threading
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Blocks(gym.Env):
    """A block wanders over a picture. Episodes end both ways, and every output depends on seed and actions."""

    metadata = {"render_modes": ["rgb_array"]}  # noqa: RUF012

    def __init__(self, kind="image", size=42):
        self.kind, self.size, self.render_mode, self.bonus = kind, size, "rgb_array", 0.0
        image = spaces.Box(0, 255, (size, size, 3), np.uint8)
        parts = {"image": image, "place": spaces.Box(0, 1, (2,), np.float32), "time": spaces.Discrete(100)}
        self.observation_space = {
            "image": image,
            "float": spaces.Box(0, 1, image.shape, np.float32),
            "dict": spaces.Dict(parts),
            "tuple": spaces.Tuple(parts.values()),
        }[kind]
        self.action_space = spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time, self.place = 0, self.np_random.integers(self.size - 8, size=2)
        self.colour = self.np_random.integers(1, 256, 3)
        return self.observe(), {"seed": seed, **(options or {})}

    def step(self, action):
        self.time += 1
        self.place = (self.place + int(action) + self.np_random.integers(3, size=2)) % (self.size - 8)
        reward = self.place[0] / 7 + self.bonus
        return self.observe(), reward, bool(self.np_random.random() < 0.1), self.time == 9, {"time": self.time}

    def render(self):
        image = np.zeros((self.size, self.size, 3), np.uint8)
        image[self.place[0] : self.place[0] + 8, self.place[1] : self.place[1] + 8] = self.colour
        return image

    def observe(self):
        image = self.render()
        parts = {"image": image, "place": self.place / self.size, "time": self.time}  # float64, as many envs give
        return {"image": image, "float": image / np.float32(255), "dict": parts, "tuple": tuple(parts.values())}[
            self.kind
        ]

    def pid(self):
        return os.getpid()


class Faulty(Blocks):
    """Raises on action 1, and takes its process down on action 2 or while ``fuse`` exists."""

    def __init__(self, fuse=None):
        super().__init__()
        if fuse and Path(fuse).exists():
            os._exit(1)

    def step(self, action):
        if action == 1:
            raise KeyError("the game broke")
        if action == 2:
            os._exit(1)
        return super().step(action)


class Filming(Blocks):
    """Takes a moment to write its file when it is closed, as a video recorder does."""

    def __init__(self, film, seconds=0.5):
        super().__init__()
        self.film = film
        self.seconds = seconds

    def close(self):
        time.sleep(self.seconds)
        if self.film is None:
            raise OSError("the disk is full")
        self.film.touch()


class Tunable(gym.Env):
    """Shows everything that was done to it. It cannot be pickled, and it draws each observation into one array."""

    observation_space = spaces.Box(-np.inf, np.inf, (5,), np.float32)
    action_space = spaces.Discrete(3)

    def __init__(self, settings):
        self.engine = threading.Lock()
        self.settings = settings
        self.level = self.bonus = self.map = self.time = 0
        self.tasks = []
        self.screen = np.zeros(5, np.float32)

    def reset(self, *, seed=None, options=None):
        self.map = (options or {}).get("map", self.map)
        if self.map < 0:
            raise ValueError("there is no such map")
        self.time = 0
        self.world = "built"
        return self.observe(), {}

    def step(self, action):
        if action == 2:
            os._exit(1)
        self.time += 1
        return self.observe(), 1.0, self.time == 3, False, {}

    def observe(self):
        self.screen[:] = self.settings["size"], self.level, self.map, sum(self.tasks), self.time
        return self.screen

    def set_level(self, level, times=1):
        self.level = level * times + self.bonus

    def set_tasks(self, tasks):
        self.tasks = tasks

    def set_from_file(self, path):
        self.level = int(Path(path).read_text())

    def add_task(self, task):
        assert self.world == "built"
        self.tasks.append(task)
        return len(self.tasks)

    def get_level(self):
        return self.level

    def action_masks(self):
        return [True, self.level > 0, False]


def assert_same(ours, theirs):
    """The same nest, dtypes and bytes."""
    if isinstance(theirs, dict):
        assert ours.keys() == theirs.keys()
        for key in theirs:
            assert_same(ours[key], theirs[key])
    elif isinstance(theirs, list | tuple):
        assert type(ours) is type(theirs)
        for one, other in zip(ours, theirs, strict=True):
            assert_same(one, other)
    elif isinstance(theirs, np.ndarray) and theirs.dtype == object:
        assert_same(ours.tolist(), theirs.tolist())
    elif isinstance(theirs, np.ndarray):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        assert ours.tobytes() == theirs.tobytes()
    else:
        assert ours == theirs
