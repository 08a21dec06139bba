"""A TrajectoryBuffer as a torch dataset."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch as th
from torch.utils.data import Dataset, get_worker_info
from torch.utils.data._utils.collate import default_collate_fn_map  # torch documents this, to be extended

from sb3buf.buffers.nests import flatten, unflatten
from sb3buf.buffers.offsets import Offsets
from sb3buf.buffers.samplers import WindowSampler


class Windows(Dataset[Any]):
    """Every window that lies within an episode, or with offsets every step. It follows the buffer as that grows.

    A loader draws its indices from the length that it was told. Since then, windows may have been overwritten, and a
    worker has only its own copy of the buffer. So such an index goes round among the windows that there are.
    """

    _offsets: Offsets | None = None  # which an earlier release's pickle lacks
    _longest_told = 0

    def __init__(self, buffer: Any, num_steps: int | None, offsets: Offsets | None) -> None:
        self._buffer, self._num_steps, self._offsets = buffer, num_steps, offsets
        self._listed_at = 0
        self._listed = np.zeros(0, np.int64)

    def __len__(self) -> int:
        with self._buffer._fields.lock:
            length = len(self._windows())
            self._longest_told = max(self._longest_told, length)
            return length

    def __iter__(self) -> Iterator[Any]:
        return (self[index] for index in range(len(self)))

    def __getitem__(self, index: Any) -> Any:
        with self._buffer._fields.lock:
            windows = self._windows()
            if not isinstance(index, slice) and np.max(index, initial=-1) >= len(windows):
                index = self._wrapped(np.asarray(index), len(windows))
            return self._buffer._read(np.asarray(windows[index]), self._num_steps, self._offsets)

    def __getitems__(self, indices: Sequence[int]) -> list[Any]:
        """What a DataLoader calls for a batch. It is decoded at once, and each sample is a view of that."""
        batch = self[np.asarray(indices, np.int64)]
        leaves = flatten(batch).items()
        return [unflatten({key: _Row.of(it, at) for key, it in leaves}, batch) for at in range(len(indices))]

    def _wrapped(self, indices: np.ndarray, length: int) -> np.ndarray:
        if indices.max() >= self._longest_told and not get_worker_info():
            raise IndexError(f"there is no sample {indices.max()} among {length}")
        if not length:
            raise IndexError(
                "the buffer holds no window. A worker sees it as it was when the worker started, so do not use "
                "persistent_workers with a buffer that is still empty"
            )
        return indices % length

    def _windows(self) -> np.ndarray:
        ring = self._buffer._ring
        if self._listed_at != (now := int(ring.added.sum())):  # ending an episode at its newest step changes no window
            self._listed_at, self._listed = now, WindowSampler.every(ring, self._num_steps or 1)
        return self._listed


class _Row(np.ndarray):
    """One sample's part of a decoded batch. Stacking those again would take half as long as decoding them did."""

    source: tuple[np.ndarray | None, int] = None, 0  # the batch and the row; an array derived from this one has none

    @classmethod
    def of(cls, batch: np.ndarray, at: int) -> "_Row":
        row = batch[at, ...].view(cls)
        row.source = batch, at
        return row

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        return array[()] if return_scalar else array.view(np.ndarray)


def _collate_rows(rows: list[Any], *, collate_fn_map: Any = None) -> Any:
    """The batch that the rows came from, if they are still all of it, in order."""
    batch = rows[0].source[0]
    sources = [getattr(it, "source", (None, 0)) for it in rows]
    whole = all(it is batch and row == at for at, (it, row) in enumerate(sources))
    # A worker must copy its batch into shared memory anyway, and torch stacks it straight there.
    if batch is not None and len(batch) == len(rows) and whole and not get_worker_info():
        return th.as_tensor(batch)
    return default_collate_fn_map[np.ndarray](rows, collate_fn_map=collate_fn_map)


default_collate_fn_map[_Row] = _collate_rows
