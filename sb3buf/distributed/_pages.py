"""The observations of episodes that grow side by side and end at any length.

They are appended to *pages*, which many episodes share. A page is a CompressedArray for each leaf of an observation.
An observation is known by its *reference*: the number of its page and its row there, in one integer.

Pickles of RLlib's buffers name this module, and hold these classes' attributes.
"""

import copy
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from sb3buf.storage import CompressedArray, FormatError

Leaves = Sequence[np.ndarray]
Page = list[CompressedArray]

_PAGE_STRIDE = 1 << 16  # a reference is page * _PAGE_STRIDE + row
_FEWEST_ROWS = 256
_MOST_ROWS = 8192
_MOST_TAILS = 256


@dataclass
class _Tail:
    """A page with room left. One episode writes to it at a time, so that its frames follow each other."""

    page: int
    filled: int = 0
    episode: str | None = None


class Pages:
    """The pages of a buffer of ``capacity`` steps. ``options`` are the arguments of their arrays."""

    def __init__(self, capacity: int, options: dict) -> None:
        self.pages: dict[int, Page] = {}
        self.grown = False  # since the last sweep
        self._capacity = capacity
        self._options = options
        self._tails: list[_Tail] = []
        self._next = 0  # the number of the next page

    def newest(self) -> Page:
        """The page that was made last, or an empty list."""
        return next(reversed(self.pages.values()), [])

    def append(self, episode: str, leaves: Leaves) -> int:
        """Store one observation, and return its reference."""
        tail = self._tail_for(episode, leaves)
        tail.episode = episode
        page = self.pages[tail.page]
        row = tail.filled
        for array, leaf in zip(page, leaves, strict=True):
            array[row] = leaf
        tail.filled += 1
        if tail.filled == len(page[0]):
            self._tails.remove(tail)
            # A copy has the frames, but not the memory that writing takes.
            self.pages[tail.page] = [copy.copy(array) for array in page]
        return tail.page * _PAGE_STRIDE + row

    def release(self, episode: str) -> None:
        """Let another episode go on where this one ended."""
        for tail in self._tails:
            if tail.episode == episode:
                tail.episode = None

    def read(self, references: np.ndarray) -> Leaves:
        """Each leaf of some observations, as (len(references), *shape)."""
        numbers, rows = np.divmod(references, _PAGE_STRIDE)
        leaves = [np.empty((len(references), *array.shape[1:]), array.dtype) for array in self.newest()]
        for number in np.unique(numbers):
            on_page = numbers == number
            for leaf, array in zip(leaves, self.pages[number], strict=True):
                leaf[on_page] = array[rows[on_page].tolist()]  # for a list, an array keeps no batch memory of its own
        return leaves

    def holds(self, reference: int, leaves: Leaves) -> bool:
        """Whether the observation of this reference has exactly these bytes."""
        stored = self.read(np.array([reference]))
        return [leaf.tobytes() for leaf in stored] == [leaf.tobytes() for leaf in leaves]

    def sweep(self, references: np.ndarray) -> None:
        """Drop the pages that hold none of these references."""
        live = np.unique(references // _PAGE_STRIDE).tolist()
        self.pages = {number: self.pages[number] for number in live}
        self._tails = [tail for tail in self._tails if tail.page in self.pages]
        self.grown = False

    def restore(self, pages: dict[int, Page], references: np.ndarray) -> None:
        """Take over pages that must hold these references. They are not written to again, as their last owner may."""
        numbers, rows = np.divmod(references, _PAGE_STRIDE)
        for number in np.unique(numbers):
            if number not in pages or rows[numbers == number].max() >= len(pages[number][0]):
                raise FormatError(f"an episode refers to observations that page {number} does not hold")
        self.pages = pages
        self._tails = []
        self._next = max(pages, default=-1) + 1

    def _tail_for(self, episode: str, leaves: Leaves) -> _Tail:
        """The episode's own tail, or else a free one, or else that of a new page."""
        for owner in (episode, None):
            for tail in self._tails:
                if tail.episode == owner:
                    return tail
        if len(self._tails) < _MOST_TAILS:
            # Each tail leaves a half-dead page behind, so together they should be a small part of the whole.
            rows = self._capacity // (16 * (len(self._tails) + 1))
            rows = min(max(rows, _FEWEST_ROWS), _MOST_ROWS)
            self.pages[self._next] = [
                CompressedArray((rows, *leaf.shape), leaf.dtype, env_axis=False, **self._options) for leaf in leaves
            ]
            self._tails.append(_Tail(self._next))
            self._next += 1
            self.grown = True
        return self._tails[-1]
