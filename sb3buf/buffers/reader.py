"""Reading a TrajectoryBuffer. A sampler or an index gives positions in the ring, and ``read`` decodes those."""

import operator
from collections.abc import Iterator
from functools import partial

import numpy as np
from numpy.typing import ArrayLike

from sb3buf.buffers.nests import Nest, flatten, unflatten
from sb3buf.buffers.offsets import Offsets, OffsetsByName
from sb3buf.buffers.priorities import exponent
from sb3buf.buffers.ring import Indices, Positions
from sb3buf.buffers.samplers import draw_windows, list_windows
from sb3buf.buffers.steps import HeldSteps, as_indices
from sb3buf.storage.indexing import gives_view
from sb3buf.storage.inputs import check_count
from sb3buf.storage.keys import Key
from sb3buf.storage.views import unwritable


class StepReader(HeldSteps):
    """The methods of a TrajectoryBuffer that give its steps back."""

    _random: np.random.Generator

    def sample(
        self,
        batch_size: int,
        num_steps: int | None = None,
        *,
        cross_episodes: bool = False,
        return_info: bool = False,
        offsets: OffsetsByName | None = None,
        beta: float = 0.4,
    ) -> Nest:
        """Windows of (batch_size, num_steps, ...), drawn from all that lie within one episode.

        They are drawn evenly, unless the buffer has an ``alpha``. Without ``num_steps``, they are single steps of
        (batch_size, ...).

        :param cross_episodes: draw also from the windows that run on from one episode into the env's next.
        :param return_info: give ``(batch, info)``. For each step, ``info["indices"]`` is what :meth:`update` takes,
            and ``info["is_first"]`` and ``info["is_last"]`` say whether it begins or ends an episode.
        :param offsets: in place of windows, draw from all steps, and give only these fields, each at its own
            offsets from the step, as in ``{"observation/front": [-1, 0], "action": range(16)}``. Beyond an episode's
            ends its first or last step is repeated, and ``"<name>_is_pad"`` is true.
        :param beta: with an ``alpha``, ``info["weights"]`` has a weight for each draw. This is how far those undo the
            bias of priorities, from 0 for not at all to 1 for wholly.
        """
        check_count(batch_size, "batch_size")
        request = self._checked_request(num_steps, offsets, cross_episodes)
        length = 1 if num_steps is None else num_steps
        beta = exponent(beta, "beta")
        with self.lock:
            if self._priorities is None:
                positions = draw_windows(self.ring, self._random, batch_size, length, cross_episodes)
                return self._batch(positions, num_steps, request, return_info)
            positions, weights = self._priorities.draw(self._random, batch_size, length, cross_episodes, beta)
            return self._batch(positions, num_steps, request, return_info, weights=weights.astype(np.float32))

    def indices(self, num_steps: int | None = None, *, cross_episodes: bool = False) -> np.ndarray:
        """The index of the first step of every window that is held; or without ``num_steps``, of every step."""
        self._checked_request(num_steps, None)
        with self.lock:
            return self.ring.indices(list_windows(self.ring, num_steps or 1, cross_episodes))

    def gather(
        self,
        indices: ArrayLike,
        num_steps: int | None = None,
        *,
        offsets: OffsetsByName | None = None,
        return_info: bool = False,
    ) -> Nest:
        """What :meth:`sample` would give had it drawn these first steps. A window may run on into the next episode.

        :param indices: some of :meth:`indices`, or of the ``info["indices"]`` of a batch.
        :raises IndexError: a step has been overwritten, or its window runs on beyond its env's newest step.
        """
        indices = as_indices(indices)
        request = self._checked_request(num_steps, offsets)
        length = int(num_steps or 1)
        ring = self.ring
        span = min(length - 1, ring.rows) * ring.envs
        with self.lock:
            positions = ring.positions(indices)
            is_whole = ring.still_holds(indices) & ring.holds(positions + span)
            if not is_whole.all():
                raise IndexError(f"the buffer does not hold {length} steps from the index {indices[~is_whole][0]} on")
            return self._batch(positions, num_steps, request, return_info)

    def _batch(
        self,
        positions: Positions,
        num_steps: int | None,
        offsets: Offsets | None,
        return_info: bool,
        **info: np.ndarray,
    ) -> Nest:
        """What ``sample`` and ``gather`` return."""
        batch = self.read(positions, num_steps, offsets, as_tensors=self.decode_on == "gpu")
        if not return_info:
            return batch
        ring = self.ring
        indices = ring.indices(positions, num_steps)
        return batch, {"indices": indices, "is_first": ring.is_first(indices), "is_last": ring.is_last(indices), **info}

    def __getitem__(self, key: object) -> Nest:
        """``buffer[steps, envs]``, where step 0 is an env's oldest and -1 its newest: a nest of decoded arrays."""
        if isinstance(key, str):
            raise TypeError(f"index by steps and envs; for one field, use buffer.fields[{key!r}]")
        with self.lock:
            steps = self.read(self.ring.select(key))
        if not gives_view(key):
            return steps
        # A write to these would look like one to the buffer, and be lost.
        refusal = "indexing a TrajectoryBuffer gives a copy. Call .copy() to change that, or write to buffer.fields"
        arrays = {name: unwritable(array, refusal) for name, array in flatten(steps).items()}
        return unflatten(arrays, steps)

    def episodes(self, whole_only: bool = False) -> Iterator[Nest]:
        """Each episode as (steps, ...), in the order in which they began, and by env where they began together.

        :param whole_only: leave out those still running, those that were cut, and those whose start may be lost.
        """
        with self.lock:
            added = self.ring.added.sum()
            spans = self.ring.episodes(whole_only)
        for position, length in spans:
            episode = self.read(position, length)
            if self.ring.added.sum() != added:
                raise RuntimeError("the buffer was added to while its episodes were being walked")
            yield episode

    def count_episodes(self, whole_only: bool = False) -> int:
        """How many :meth:`episodes` would give. Nothing is decoded."""
        with self.lock:
            return len(self.ring.episodes(whole_only))

    def episode(self, number: int, whole_only: bool = False) -> Nest:
        """One of those that :meth:`episodes` would give, counting from 0, or back from -1."""
        with self.lock:
            spans = self.ring.episodes(whole_only)
            if not -len(spans) <= operator.index(number) < len(spans):
                raise IndexError(f"there is no episode {number} among {len(spans)}")
            return self.read(*spans[number])

    def read(
        self,
        positions: Positions,
        num_steps: int | None = None,
        offsets: Offsets | None = None,
        as_tensors: bool = False,
    ) -> Nest:
        """The steps, windows or offsets at some positions of the ring. Every read ends here; it checks nothing.

        :meta private:
        """
        gather = partial(self._gather, as_tensors=as_tensors)
        with self.lock:
            indices = self.ring.indices(positions, num_steps)
            if offsets is None:
                return gather(indices, self._space)
            as_mask = self._as_tensor if as_tensors else np.asarray
            return offsets.read(self.ring, indices, gather, as_mask)

    def _gather(self, indices: Indices, space: Nest, key: Key = None, *, as_tensors: bool) -> Nest:
        """Some steps as (*indices.shape, ...): all of each, or the part of the space that has a key."""
        slots = self.ring.slots(indices).ravel()
        keys = flatten(space, key=key)
        row: dict[Key, Nest]
        if as_tensors:
            row = self._gather_tensors(slots, keys)
        else:
            [row] = self._fields.gather(slots, keys=keys)
        arrays = {name: items.reshape(indices.shape + items.shape[1:]) for name, items in row.items()}
        return unflatten(arrays, space, key)

    def _checked_request(
        self, num_steps: int | None, offsets: OffsetsByName | None, cross_episodes: bool = False
    ) -> Offsets | None:
        """Check the arguments that say what a sample is, and give its offsets, if any."""
        if num_steps is not None:
            check_count(num_steps, "num_steps")
        if offsets is None:
            return None
        if num_steps or cross_episodes:
            raise ValueError("offsets take the place of a window, so give neither num_steps nor cross_episodes")
        return Offsets(self.space, offsets)
