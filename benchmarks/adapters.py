"""One interface over every contender, and the adapters for stock SB3 and sb3buf."""

import importlib
import sys
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common import buffers

from benchmarks.contenders import Contender
from benchmarks.recording import Step
from benchmarks.workloads import Workload


class Batch(NamedTuple):
    """What a batch claims to be."""

    numbers: torch.Tensor
    obs: torch.Tensor
    next_obs: torch.Tensor | None


class Adapter(ABC):
    """A buffer that exactly holds a workload. Only ``add``, ``sample`` and ``epoch`` are timed.

    Each transition's number is stored as its reward or value, so that a batch can be checked against the frames
    however the buffer chose it.
    """

    def __init__(self, workload: Workload, device: str) -> None:
        self.workload, self.header, self.device = workload, workload.header, device

    def steps(self) -> Iterator[Step]:
        n_envs = self.workload.n_envs
        for row, step in enumerate(self.workload.replay()):
            yield step._replace(reward=np.arange(row * n_envs, (row + 1) * n_envs, dtype=np.float32))

    @abstractmethod
    def calls(self) -> Iterator[tuple[Any, ...]]:
        """The arguments of each ``add``."""

    @abstractmethod
    def add(self, *args: Any) -> None: ...

    @abstractmethod
    def sample(self, size: int) -> Any:
        """A batch as tensors on the device."""

    @abstractmethod
    def read(self, batch: Any) -> Batch: ...

    def epoch(self, size: int) -> Iterator[Any]:
        """A pass over a rollout. A library without a rollout buffer draws as many random observations."""
        for _ in range(self.workload.transitions // size):
            yield self.sample(size)

    def sizes(self) -> dict[str, Any]:
        """Under ``"reported"``, the bytes held for observations by the library's own count."""
        return {}


def build(contender: Contender, workload: Workload, device: str) -> Adapter:
    module, name = contender.adapter.split(".")
    return getattr(importlib.import_module(f"benchmarks.{module}"), name)(workload, device, **contender.options)


class SB3Adapter(Adapter):
    """Any buffer with SB3's interface."""

    def __init__(self, workload: Workload, device: str, buffer_class: Any, slots: int = 0, **options: Any) -> None:
        super().__init__(workload, device)
        header = self.header
        low = -header.high if np.isinf(header.high) else 0
        space = spaces.Box(low, header.high, header.shape, np.dtype(header.dtype).type)
        actions = (spaces.Discrete if isinstance(header.actions, int) else spaces.MultiDiscrete)(header.actions)
        size = workload.steps if workload.rollout else slots or workload.transitions
        self.buffer = buffer_class(size, space, actions, device=device, n_envs=workload.n_envs, **options)

    def calls(self) -> Iterator[tuple[Any, ...]]:
        starts, log_prob = np.ones(self.workload.n_envs, bool), torch.zeros(self.workload.n_envs)
        for step in self.steps():
            if self.workload.rollout:
                yield step.obs, step.action, step.reward, starts, torch.from_numpy(step.reward), log_prob
                starts = step.done
            else:
                yield step

    def add(self, *args: Any) -> None:
        self.buffer.add(*args)

    def sample(self, size: int) -> Any:
        return self.buffer.sample(size)

    def epoch(self, size: int) -> Iterator[Any]:
        return self.buffer.get(size)

    def read(self, batch: Any) -> Batch:
        if self.workload.rollout:
            return Batch(batch.old_values, batch.observations, None)
        return Batch(batch.rewards, batch.observations, batch.next_observations)

    def observation_arrays(self) -> list[np.ndarray]:
        arrays = (getattr(self.buffer, name, None) for name in ("observations", "next_observations"))
        return [array for array in arrays if array is not None]


OPTIMIZED = {"optimize_memory_usage": True, "handle_timeout_termination": False}  # SB3 refuses both at once


class Stock(SB3Adapter):
    def __init__(self, workload: Workload, device: str, optimize: bool = False) -> None:
        buffer_class = buffers.RolloutBuffer if workload.rollout else buffers.ReplayBuffer
        super().__init__(workload, device, buffer_class, **(OPTIMIZED if optimize else {}))

    def sizes(self) -> dict[str, Any]:
        return {"reported": sum(array.nbytes for array in self.observation_arrays())}


class Ours(SB3Adapter):
    def __init__(self, workload: Workload, device: str, slots: int = 0, folder: str = "") -> None:
        """:param folder: holds the package of another revision, to take the place of this one."""
        if folder:
            sys.path.insert(0, folder)
        import sb3buf  # not in the peers' venv, and it reads SB3BUF_THREADS when imported

        if not sb3buf.__file__.startswith(folder):
            raise RuntimeError(f"sb3buf was not imported from {folder}")
        buffer_class = sb3buf.CompressedRolloutBuffer if workload.rollout else sb3buf.CompressedReplayBuffer
        super().__init__(workload, device, buffer_class, slots)

    def sizes(self) -> dict[str, Any]:
        report = self.buffer.memory_report()
        return {"reported": self.buffer.observation_nbytes, "batch_bytes": report.batch_bytes, "codec": report.codec}
