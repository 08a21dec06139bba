"""A TrajectoryBuffer as a torch dataset."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch as th
from torch.utils.data import Dataset, get_worker_info
from torch.utils.data._utils.collate import default_collate_fn_map  # torch documents this, to be extended

from sb3buf.buffers.nests import Nest, flatten, unflatten
from sb3buf.buffers.offsets import Offsets
from sb3buf.buffers.reader import StepReader
from sb3buf.buffers.samplers import WindowCounts
from sb3buf.storage.indexing import leading_positions


class Windows(Dataset):
    """Every window that lies within an episode, or with offsets every step. It follows the buffer as that grows.

    A loader draws its indices from the length that it was told. Since then, windows may have been overwritten, and a
    worker has only its own copy of the buffer. So such an index goes round among the windows that there are.
    """

    # These are the class's, since the pickles of earlier releases lack them.
    _offsets: Offsets | None = None
    _longest_told = 0
    _counts: WindowCounts | None = None

    def __init__(self, buffer: StepReader, num_steps: int | None, offsets: Offsets | None) -> None:
        self._buffer = buffer
        self._num_steps = num_steps
        self._offsets = offsets

    def __getstate__(self) -> dict[str, Any]:
        """The counts are left out, since they take more room than many a buffer does."""
        return vars(self) | {"_counts": None}

    def __len__(self) -> int:
        with self._buffer.lock:
            length = self._windows().total(self._buffer.ring)
            self._longest_told = max(self._longest_told, length)
            return length

    def __iter__(self) -> Iterator[Nest]:
        return (self[index] for index in range(len(self)))

    def __getitem__(self, index: int | slice | np.ndarray) -> Nest:
        ring = self._buffer.ring
        with self._buffer.lock:
            windows = self._windows()
            length = windows.total(ring)
            if not isinstance(index, slice) and np.any(np.asarray(index) >= length):
                index = self._wrapped(np.asarray(index), length)
            numbers = leading_positions(index, (length,))
            if numbers is None:
                raise IndexError("a dataset is indexed by samples, and has no other axis")
            return self._buffer.read(windows.positions(ring, numbers), self._num_steps, self._offsets)

    def __getitems__(self, indices: Sequence[int]) -> list[Nest]:
        """What a DataLoader calls for a batch. The batch is decoded at once, and each sample is a view of it."""
        batch = self[np.asarray(indices, np.int64)]
        arrays = flatten(batch)
        samples = []
        for number in range(len(indices)):
            rows = {key: _Row.of(array, number) for key, array in arrays.items()}
            samples.append(unflatten(rows, batch))
        return samples

    def _wrapped(self, indices: np.ndarray, length: int) -> np.ndarray:
        if indices.max() >= self._longest_told and not get_worker_info():
            raise IndexError(f"there is no sample {indices.max()} among {length}")
        if not length:
            raise IndexError(
                "the buffer holds no window. A worker sees it as it was when the worker started, so do not use "
                "persistent_workers with a buffer that is still empty"
            )
        return indices % length

    def _windows(self) -> WindowCounts:
        if self._counts is None:
            self._counts = WindowCounts(self._buffer.ring, self._num_steps or 1)
        return self._counts


class _Row(np.ndarray):
    """One sample's part of a decoded batch. Stacking those again would take half as long as decoding them did."""

    # The batch and the row's number in it. An array that is derived from a row has none.
    source: tuple[np.ndarray | None, int] = None, 0

    @classmethod
    def of(cls, batch: np.ndarray, number: int) -> "_Row":
        row = batch[number, ...].view(cls)
        row.source = batch, number
        return row

    def __array_wrap__(self, array: np.ndarray, context: object = None, return_scalar: bool = False) -> Any:
        """What is computed from a row is a plain array or a number."""
        return array[()] if return_scalar else array.view(np.ndarray)


def _collate_rows(rows: list[_Row], *, collate_fn_map: dict | None = None) -> th.Tensor:
    """The batch that the rows came from, if they are still all of it, in order. Otherwise torch stacks them."""
    batch, _ = rows[0].source
    is_whole = batch is not None and len(batch) == len(rows)
    for number, row in enumerate(rows):
        is_whole &= isinstance(row, _Row) and row.source[0] is batch and row.source[1] == number
    # A worker must copy its batch into shared memory anyway, and torch stacks it straight there.
    if is_whole and not get_worker_info():
        return th.as_tensor(batch)
    return default_collate_fn_map[np.ndarray](rows, collate_fn_map=collate_fn_map)


default_collate_fn_map[_Row] = _collate_rows
