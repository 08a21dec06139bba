"""A storage for TorchRL's replay buffers that keeps each frame once, though a step has it in `pixels` and `next`."""

from typing import Any

import gymnasium as gym
import torch as th
from gymnasium.wrappers import AddRenderObservation, ResizeObservation
from tensordict import TensorDict
from torchrl.data import LazyTensorStorage, ReplayBuffer, Storage
from torchrl.envs import CatFrames, Compose, GymWrapper, TransformedEnv, UnsqueezeTransform

import sb3buf

STEPS, BUFFER_SIZE, BATCH_SIZE, SIZE, STACK = 300, 200, 64, 64, 3


class CompressedStorage(Storage):
    """For TorchRL's default writer, which goes round as a ``TrajectoryBuffer`` does. Extend it in time order."""

    def __init__(self, max_size: int, **options: Any) -> None:
        super().__init__(max_size)
        self.options = {"end_fields": [], **options}  # TorchRL's samplers know where episodes end
        self._empty()

    def set(self, cursor: Any, data: TensorDict, *, set_cursor: bool = True) -> None:
        rows = th.arange(self.max_size)[cursor].reshape(-1).numpy()
        if not set_cursor:  # an assignment to steps that are held
            newest = self.added - 1
            self.steps.update(newest - (newest - rows) % self.max_size, data.reshape(-1))
            return
        for row, step in zip(rows, data.reshape(-1), strict=True):
            if row != self.added % self.max_size:
                raise ValueError(f"the next step belongs in row {self.added % self.max_size}, not {row}")
            if self.steps is None:
                self.steps = sb3buf.TrajectoryBuffer(step, 1, self.max_size, **self.options)
            self.steps.add(step)
            self.added += 1

    def get(self, index: Any) -> TensorDict:
        rows = th.arange(len(self))[index].numpy()
        return TensorDict(self.steps[(rows - self.added) % len(self), 0], rows.shape)

    def __len__(self) -> int:
        return min(self.added, self.max_size)

    def contains(self, item: int) -> bool:
        return 0 <= item < len(self)

    def state_dict(self) -> dict[str, Any]:
        return {"steps": self.steps, "added": self.added}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.steps, self.added = state_dict["steps"], state_dict["added"]

    def _empty(self) -> None:
        self.steps, self.added = None, 0


def play() -> TensorDict:
    game = gym.make("Pendulum-v1", render_mode="rgb_array", max_episode_steps=70)
    env = GymWrapper(ResizeObservation(AddRenderObservation(game), (SIZE, SIZE)))
    stack = UnsqueezeTransform(-4, in_keys=["pixels"]), CatFrames(STACK, -4, in_keys=["pixels"])
    return TransformedEnv(env, Compose(*stack)).rollout(STEPS, break_when_any_done=False)


if __name__ == "__main__":
    steps, storage, batches = play(), CompressedStorage(BUFFER_SIZE), []
    for each in (storage, LazyTensorStorage(BUFFER_SIZE)):
        buffer = ReplayBuffer(storage=each, collate_fn=lambda batch: batch, generator=th.Generator().manual_seed(0))
        for part in steps.split(50):
            buffer.extend(part)
        buffer[[3, 150]] = steps[:2]
        batches.append(th.cat([buffer.sample(BATCH_SIZE), buffer[:]]))
    print(report := storage.steps.memory_report())

    assert (batches[0] == batches[1]).all()
    assert report.ratio > 2 * STACK, "of a step's six frames, only one is new"
    print("The batches are those of TorchRL's LazyTensorStorage.")
