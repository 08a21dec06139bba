"""The benchmark's recordings reach a buffer as SB3's own wrappers would hand them over."""

import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecTransposeImage

from benchmarks import capture, recording


class Film(gym.Env):
    def __init__(self, frames, first):
        self.observation_space = gym.spaces.Box(0, 255, frames.shape[1:], frames.dtype)
        self.action_space = gym.spaces.Discrete(2)
        self.reel = zip(frames, [*first[1:], False], strict=True)

    def reset(self, *, seed=None, options=None):
        return next(self.reel)[0], {}

    def step(self, action):
        frame, last = next(self.reel)
        return frame, 0.0, last, False, {}


@pytest.mark.parametrize(("channels", "stack", "dtype"), [(3, 3, "u1"), (1, 4, "u1"), (3, 1, "u1"), (1, 1, "f4")])
def test_a_rendered_game_replays_as_sb3_stacks_it(tmp_path, channels, stack, dtype):
    frames = np.random.default_rng(0).integers(256, size=(20, 14, 16, channels)).astype(dtype)
    first = np.isin(np.arange(20), [0, 7, 9])
    recording.write(tmp_path / "film.zst", *capture.of_game(frames, first, stack))
    env = VecFrameStack(DummyVecEnv([lambda: Film(frames, first)]), stack, "last")
    env = VecTransposeImage(env) if dtype == "u1" else env

    obs = env.reset()
    for step in recording.replay(tmp_path / "film.zst", 17):
        np.testing.assert_array_equal(step.obs, obs, strict=True)
        assert step.obs.strides[1:] == obs.strides[1:]
        obs, _, done, [info] = env.step(step.action)
        assert step.done == done
        np.testing.assert_array_equal(step.next_obs[0], info.get("terminal_observation", obs[0]), strict=True)
