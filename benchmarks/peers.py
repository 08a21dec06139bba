"""Adapters for the other libraries, each with the settings that serve it best. Runs in the peers' venv."""

import warnings
from collections.abc import Iterator
from typing import Any

import cpprb
import numpy as np
import tianshou.data
import torch
import torchrl.data
import zstandard
from sb3_extra_buffers import compressed

from benchmarks.adapters import OPTIMIZED, Adapter, Batch, SB3Adapter
from benchmarks.workloads import Workload


class ExtraBuffers(SB3Adapter):
    def __init__(self, workload: Workload, device: str, method: str) -> None:
        header = workload.header
        dtypes = compressed.find_buffer_dtypes(header.shape, np.dtype(header.dtype).type, method)
        options = {"dtypes": dtypes, "compression_method": method, **({} if workload.rollout else OPTIMIZED)}
        buffer_class = compressed.CompressedRolloutBuffer if workload.rollout else compressed.CompressedReplayBuffer
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Available memory")
            super().__init__(workload, device, buffer_class, **options)

    def sizes(self) -> dict[str, Any]:
        return {"reported": sum(len(item) for array in self.observation_arrays() for item in array.flat)}


class _ArrayAdapter(Adapter):
    """A library whose batches are named arrays. They become tensors without a copy, as its users would make them."""

    def tensors(self, arrays: dict[str, Any]) -> dict[str, torch.Tensor]:
        return {name: torch.as_tensor(array, device=self.device) for name, array in arrays.items()}

    def read(self, batch: dict[str, torch.Tensor]) -> Batch:
        return Batch(batch["rew"], batch["obs"], batch.get("next_obs"))


class Cpprb(_ArrayAdapter):
    """Its sharing needs each env's steps to be adjacent, so it gets the envs one after another.

    In a real run, several envs would need a buffer each, and one more copy to join their batches.
    """

    def __init__(self, workload: Workload, device: str) -> None:
        super().__init__(workload, device)
        header = self.header
        fields = {
            "obs": {
                "shape": (*header.frame_shape, header.stack) if header.stacked else header.shape,
                "dtype": header.dtype,
            },
            "act": {"shape": np.size(header.actions), "dtype": np.int64},
            "rew": {},
            "done": {},
        }
        sharing = {} if workload.rollout else {"next_of": "obs", "stack_compress": "obs" if header.stacked else None}
        # One spare slot: a full buffer starts to set aside the stacks that it expects to overwrite.
        self.buffer = cpprb.ReplayBuffer(workload.transitions + 1, fields, **sharing)

    def calls(self) -> Iterator[tuple[Any, ...]]:
        for env in range(self.workload.n_envs):
            for row, step in enumerate(self.steps(), 1):
                fields = {"obs": step.obs[env]} | ({} if self.workload.rollout else {"next_obs": step.next_obs[env]})
                if self.header.stacked:  # it wants the stack on the last axis
                    split = self.header.stack, -1, *self.header.shape[1:]
                    fields = {name: obs.reshape(split).transpose(2, 3, 1, 0) for name, obs in fields.items()}
                fields |= {"act": step.action[env], "rew": step.reward[env], "done": step.done[env]}
                yield fields, step.done[env] or row == self.workload.steps

    def add(self, fields: dict[str, Any], last: bool) -> None:
        self.buffer.add(**fields)
        if last:
            self.buffer.on_episode_end()

    def sample(self, size: int) -> dict[str, torch.Tensor]:
        return self.tensors(self.buffer.sample(size))

    def read(self, batch: dict[str, torch.Tensor]) -> Batch:
        numbers, obs, next_obs = super().read(batch)
        if self.header.stacked:
            obs, next_obs = (part.permute(0, 4, 3, 1, 2).flatten(1, 2) for part in (obs, next_obs))
        return Batch(numbers, obs, next_obs)


class TorchRL(_ArrayAdapter):
    """``CompressedListStorage`` with zstd3 through its hooks; before Python 3.14 its default is the slower zlib.

    It compresses each field of an item on its own. So an item is one tensor with both ``obs`` and ``next_obs``,
    which lets zstd find what they share, and the scalars lie in plain arrays.
    """

    def __init__(self, workload: Workload, device: str) -> None:
        super().__init__(workload, device)
        warnings.filterwarnings("ignore", "The given buffer is not writable")  # torch.stack copies it
        size = workload.transitions
        self._compressor, self._decompressor = zstandard.ZstdCompressor(3), zstandard.ZstdDecompressor()
        self.storage = torchrl.data.CompressedListStorage(
            size, compression_fn=self._compress, decompression_fn=self._decompress
        )
        self.buffer = torchrl.data.ReplayBuffer(storage=self.storage, collate_fn=torch.stack)
        self.scalars = {
            "act": np.zeros((size, *np.shape(self.header.actions)), np.int64),
            "rew": np.zeros(size, np.float32),
            "done": np.zeros(size, bool),
        }

    def _compress(self, tensor: torch.Tensor) -> bytes:
        return bytes(memoryview(self._compressor.compress(tensor.numpy())))  # a copy, without the spare capacity

    def _decompress(self, data: bytes, metadata: dict[str, Any]) -> torch.Tensor:
        return torch.frombuffer(self._decompressor.decompress(data), dtype=metadata["dtype"]).view(metadata["shape"])

    def calls(self) -> Iterator[tuple[Any, ...]]:
        for step in self.steps():
            frames = [step.obs] if self.workload.rollout else [step.obs, step.next_obs]
            yield frames, {"act": step.action, "rew": step.reward, "done": step.done}

    def add(self, frames: list[np.ndarray], scalars: dict[str, np.ndarray]) -> None:
        items = np.empty((self.workload.n_envs, len(frames), *self.header.shape), self.header.dtype)
        slots = self.buffer.extend(list(torch.from_numpy(np.stack(frames, 1, out=items)))).numpy()
        for name, values in scalars.items():
            self.scalars[name][slots] = values

    def sample(self, size: int) -> dict[str, torch.Tensor]:
        items, info = self.buffer.sample(size, return_info=True)
        slots = info["index"].numpy()
        frames = dict(zip(("obs", "next_obs"), items.unbind(1), strict=False))
        return self.tensors(frames | {name: array[slots] for name, array in self.scalars.items()})

    def sizes(self) -> dict[str, Any]:
        return {"reported": self.storage.bytes()}


class Tianshou(_ArrayAdapter):
    """Set up as in its Atari examples: one frame of each stack, and ``obs_next`` read from the following slot."""

    def __init__(self, workload: Workload, device: str) -> None:
        super().__init__(workload, device)
        stacks = {"stack_num": self.header.stack, "save_only_last_obs": True} if self.header.stacked else {}
        self.buffer = tianshou.data.VectorReplayBuffer(
            workload.transitions, self.workload.n_envs, ignore_obs_next=True, **stacks
        )

    def calls(self) -> Iterator[tuple[Any, ...]]:
        for step in self.steps():
            truncated = np.array([info["TimeLimit.truncated"] for info in step.infos])
            ends = {"terminated": step.done & ~truncated, "truncated": truncated}
            obs = step.obs
            if self.header.stacked:  # it wants the stack on an axis of its own
                obs = obs.reshape(len(obs), self.header.stack, -1, *obs.shape[2:])
            yield (tianshou.data.Batch(obs=obs, act=step.action, rew=step.reward, **ends),)

    def add(self, batch: tianshou.data.Batch) -> None:
        self.buffer.add(batch)

    def sample(self, size: int) -> dict[str, torch.Tensor]:
        if self.workload.rollout:  # its sample() would also gather obs_next, which the others are spared
            slots = self.buffer.sample_indices(size)
            return self.tensors({name: self.buffer.get(slots, name) for name in ("obs", "act", "rew", "done")})
        batch, _ = self.buffer.sample(size)
        return self.tensors(
            {name: batch[name] for name in ("obs", "act", "rew", "done")} | {"next_obs": batch.obs_next}
        )

    def read(self, batch: dict[str, torch.Tensor]) -> Batch:
        numbers, obs, next_obs = super().read(batch)
        if self.header.stacked:
            obs, next_obs = obs.flatten(1, 2), next_obs.flatten(1, 2)
        return Batch(numbers, obs, next_obs)

    def sizes(self) -> dict[str, Any]:
        return {"reported": self.buffer.obs.nbytes}


tianshou.data.VectorReplayBuffer(4, 4)  # compiles its kernels here, once, and not in every forked job
