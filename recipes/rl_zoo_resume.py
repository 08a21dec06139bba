"""Resuming an RL Zoo run with its replay buffer, which the Zoo's own --save-freq does not save."""

import contextlib
import sys
import tempfile
from pathlib import Path
from unittest.mock import patch

import numpy as np
from rl_zoo3.train import train
from stable_baselines3 import DQN
from stable_baselines3.common.callbacks import BaseCallback

HYPERPARAMETERS = """
atari:
  env_wrapper:
    - stable_baselines3.common.atari_wrappers.AtariWrapper
  frame_stack: 4
  policy: CnnPolicy
  n_timesteps: 120
  buffer_size: 1000000
  learning_starts: 100
  batch_size: 4
  replay_buffer_class: "__import__('sb3buf').CompressedReplayBuffer"
  callback:
    - rl_zoo_resume.Checkpoints:
        folder: checkpoints
        every: 80
"""


class Checkpoints(BaseCallback):
    """Saves FOLDER/STEPS/model.zip, and beside it replay_buffer.pkl, where the Zoo's --trained-agent looks for it."""

    def __init__(self, folder: str, every: int) -> None:
        super().__init__()
        self.folder, self.every = Path(folder), every

    def _on_training_start(self) -> None:
        # The Zoo counts from 0 again, which would start exploration and every schedule afresh.
        self.model.num_timesteps = self.model.checkpoint_steps = getattr(self.model, "checkpoint_steps", 0)

    def _on_rollout_start(self) -> None:
        if (steps := self.model.num_timesteps) - self.model.checkpoint_steps >= self.every:
            self.model.checkpoint_steps = steps  # saved with the model
            self.folder.mkdir(parents=True, exist_ok=True)
            partial = Path(tempfile.mkdtemp(prefix=".partial-", dir=self.folder))
            self.model.save(partial / "model.zip")
            self.model.save_replay_buffer(partial / "replay_buffer.pkl")
            partial.rename(self.folder / str(steps))  # so a crash leaves no half of a checkpoint under that name

    def _on_step(self) -> bool:
        return True


def zoo(*arguments: str) -> None:
    """What ``python -m rl_zoo3.train`` does."""
    usual = "--algo dqn --env PongNoFrameskip-v4 --conf-file dqn.yml --eval-freq -1 --verbose 0 --save-replay-buffer"
    with patch.object(sys, "argv", ["train", *usual.split(), *arguments]):
        train()


def finished(logs: str) -> DQN:
    (run,) = Path(logs).glob("dqn/Pong*")
    model = DQN.load(run / "PongNoFrameskip-v4.zip")
    model.load_replay_buffer(run / "replay_buffer.pkl")
    return model


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        Path("dqn.yml").write_text(HYPERPARAMETERS, encoding="utf-8")
        zoo("--log-folder", "first", "--seed", "0")
        zoo("--log-folder", "resumed", "--seed", "1", "--trained-agent", "checkpoints/80/model.zip")
        first, resumed = finished("first"), finished("resumed")
    print(resumed.replay_buffer.memory_report())

    assert resumed.num_timesteps == resumed.replay_buffer.size() == 120
    assert np.array_equal(resumed.replay_buffer.observations[:80], first.replay_buffer.observations[:80])
    assert not np.array_equal(resumed.replay_buffer.actions[80:120], first.replay_buffer.actions[80:120])
    print("The resumed run kept the checkpoint's 80 transitions, and played the 40 that remained.")
