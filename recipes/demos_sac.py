"""SAC on batches that are half demonstrations and half its own play. The demonstrations stay in their file."""

import tempfile
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import torch as th
from gymnasium.wrappers import AddRenderObservation, ResizeObservation
from stable_baselines3 import SAC

import sb3buf

DEMO_STEPS, STEPS, LEARNING_STARTS, BUFFER_SIZE, BATCH_SIZE, SIZE = 60, 20, 15, 1000, 8, 36


class HalfAndHalf:
    """All that SAC's ``train`` asks of a buffer."""

    def __init__(self, demos: Any, online: Any) -> None:
        self.demos, self.online = demos, online

    def sample(self, batch_size: int, env: Any = None) -> Any:
        halves = self.demos.sample(batch_size // 2, env), self.online.sample(batch_size - batch_size // 2, env)
        return halves[0]._make(None if pair[0] is None else th.cat(pair) for pair in zip(*halves, strict=True))


class DemoSAC(sb3buf.compressed(SAC)):
    demos: Any  # assign it after building the model, and again after loading one

    def train(self, gradient_steps: int, batch_size: int = 64) -> None:
        online = self.replay_buffer
        self.replay_buffer = HalfAndHalf(self.demos, online)
        try:
            super().train(gradient_steps, batch_size)
        finally:
            self.replay_buffer = online

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "demos"]


def make_env() -> gym.Env:
    env = gym.make("Pendulum-v1", render_mode="rgb_array", max_episode_steps=DEMO_STEPS)
    return ResizeObservation(AddRenderObservation(env), (SIZE, SIZE))


def write_demos(model: SAC, path: Path) -> None:
    """The expert swings the pendulum up, with all its strength. That is how the check below knows its steps."""
    env = sb3buf.EnvRecorder(make_env(), DEMO_STEPS)
    env.reset(seed=0)
    for _ in range(DEMO_STEPS):
        env.step(np.float32([2 if env.unwrapped.state[1] > 0 else -2]))
    demos = sb3buf.CompressedReplayBuffer(DEMO_STEPS, model.observation_space, model.action_space, model.device)
    sb3buf.fill_replay(demos, env.buffer)
    sb3buf.save(demos, path)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        folder, sizes = Path(name), {"buffer_size": BUFFER_SIZE, "learning_starts": LEARNING_STARTS}
        model = DemoSAC("CnnPolicy", make_env(), batch_size=BATCH_SIZE, seed=0, device="cpu", **sizes)
        write_demos(model, folder / "demos.sb3buf")
        model.demos = sb3buf.load(folder / "demos.sb3buf", mmap=True)
        model.learn(STEPS).save(folder / "model")
        model.save_replay_buffer(folder / "online")

        model = DemoSAC.load(folder / "model", make_env(), device="cpu")
        model.load_replay_buffer(folder / "online")
        assert not hasattr(model, "demos") and model.replay_buffer.size() == STEPS
        model.demos, judged = sb3buf.load(folder / "demos.sb3buf", mmap=True), []
        model.critic.register_forward_hook(lambda _, inputs, __: judged.append(inputs[1]))
        model.learn(3, reset_num_timesteps=False)
        del model  # Windows cannot delete a file that is mapped

    replayed = th.stack([actions[:, 0] for actions in judged if not actions.requires_grad])
    assert (replayed.abs() == 1).sum(1).tolist() == [BATCH_SIZE // 2] * 3
    print("Half of each batch was the expert's, and the checkpoint held none of that.")
