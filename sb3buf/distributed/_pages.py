"""Observations of episodes that grow side by side and end at any length, each known by a number."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from sb3buf.storage import CompressedArray, FormatError

_ROW_BITS = 16  # a reference is a page's number, then a row
_FEWEST_ROWS, _MOST_ROWS = 256, 8192
_MOST_OPEN = 256


@dataclass
class _Tail:
    """A page with room left. One episode writes to it at a time, so that its frames follow each other."""

    page: int
    filled: int = 0
    episode: str | None = None


class Pages:
    """Append-only pages, each a CompressedArray for every leaf of an observation, shared by many episodes."""

    def __init__(self, capacity: int, options: Mapping[str, Any]) -> None:
        self._capacity, self._options = capacity, options
        self.pages: dict[int, list[CompressedArray]] = {}
        self.grown = False  # since the last sweep
        self._tails: list[_Tail] = []
        self._next = 0

    def append(self, episode: str, leaves: Sequence[np.ndarray]) -> int:
        """Store one observation, and return its reference."""
        tail = next((tail for tail in self._tails if tail.episode == episode), None) or self._take_tail(leaves)
        tail.episode, arrays = episode, self.pages[tail.page]
        for array, leaf in zip(arrays, leaves, strict=True):
            array[tail.filled] = leaf
        tail.filled += 1
        if tail.filled == len(arrays[0]):
            self._tails.remove(tail)
            self.pages[tail.page] = list(map(copy.copy, arrays))  # a copy has the frames, but nothing to write with
        return tail.page << _ROW_BITS | tail.filled - 1

    def release(self, episode: str) -> None:
        """Let another episode go on where this one ended."""
        for tail in self._tails:
            if tail.episode == episode:
                tail.episode = None

    def read(self, references: np.ndarray) -> list[np.ndarray]:
        """Each leaf as (len(references), *shape)."""
        pages, rows = np.divmod(references, 1 << _ROW_BITS)
        like = next(iter(self.pages.values()))
        leaves = [np.empty((len(references), *array.shape[1:]), array.dtype) for array in like]
        for page in np.unique(pages).tolist():
            here = pages == page
            for leaf, array in zip(leaves, self.pages[page], strict=True):
                leaf[here] = array[rows[here].tolist()]  # for a list, a page keeps no batch memory of its own
        return leaves

    def sweep(self, references: np.ndarray) -> None:
        """Drop the pages that hold none of these."""
        live = set(np.unique(references >> _ROW_BITS).tolist())
        self.pages = {number: arrays for number, arrays in self.pages.items() if number in live}
        self._tails = [tail for tail in self._tails if tail.page in live]
        self.grown = False

    def restore(self, pages: dict[int, list[CompressedArray]], references: np.ndarray) -> None:
        """Take over pages without writing to them again, since their last owner may."""
        numbers, rows = np.divmod(references, 1 << _ROW_BITS)
        for number in np.unique(numbers).tolist():
            if number not in pages or rows[numbers == number].max() >= len(pages[number][0]):
                raise FormatError(f"an episode refers to observations that page {number} does not hold")
        self.pages, self._tails, self._next = pages, [], max(pages, default=-1) + 1

    def _take_tail(self, leaves: Sequence[np.ndarray]) -> _Tail:
        if free := next((tail for tail in self._tails if tail.episode is None), None):
            return free
        if len(self._tails) == _MOST_OPEN:
            return self._tails[-1]
        # Each tail leaves a half-dead page behind, so together they should be a small part of the whole.
        rows = min(max(self._capacity // (16 * (len(self._tails) + 1)), _FEWEST_ROWS), _MOST_ROWS)
        self.pages[self._next] = [
            CompressedArray((rows, *leaf.shape), leaf.dtype, env_axis=False, **self._options) for leaf in leaves
        ]
        self._tails.append(_Tail(self._next))
        self._next, self.grown = self._next + 1, True
        return self._tails[-1]
