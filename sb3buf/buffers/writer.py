"""Writing to a TrajectoryBuffer: the values go to its fields, and the ends of episodes to its ring."""

import copy
from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
from numpy.typing import ArrayLike

from sb3buf.buffers.episodes import EndFields, EpisodeRule
from sb3buf.buffers.nests import Nest, flatten
from sb3buf.buffers.priorities import as_priorities
from sb3buf.buffers.ring import Flags
from sb3buf.buffers.sources import Source
from sb3buf.buffers.steps import HeldSteps, as_indices
from sb3buf.storage.atomic import atomically
from sb3buf.storage.field import take_slots
from sb3buf.storage.inputs import as_numbers, fit_batch, piece_length
from sb3buf.storage.keys import Row, subscripts


class StepWriter(HeldSteps):
    """The methods of a TrajectoryBuffer that add steps or change them. One rule finds the episodes of all."""

    _rule: EpisodeRule
    _newest: Row | None  # what the rule reads in each env's newest step, so that an add decodes nothing

    @property
    def end_fields(self) -> EndFields:
        """The fields that end an episode, or None for the usual marks. Assigning it affects only later steps."""
        return copy.copy(self._rule.end_fields)

    @end_fields.setter
    def end_fields(self, names: EndFields) -> None:
        with self.lock:
            self._newest = None
            self._rule = EpisodeRule(self._fields.items, names)

    # One step

    def add_batch(self, step: Nest, done: ArrayLike | None = None, *, mask: ArrayLike | None = None) -> None:
        """Add one step of every env, each array with a leading axis of ``batch_size``; or raise and add nothing.

        :param done: a flag for each env that says whether this step ends its episode, whatever the step's fields say.
        :param mask: a flag for each env. Those that are false are left out of this step, and get no gap for it.
        """
        ring = self.ring
        row = self._fields.conform(flatten(step, self._space), "step")
        if done is not None:
            ends = self._flags(done, "done")
        present: Flags | bool = True
        has_every_env = True
        if mask is not None:
            present = self._flags(mask, "mask")
            has_every_env = bool(present.all())

        with self.lock:
            rule = self._rule
            starts = np.zeros(ring.envs, np.bool_)
            cuts = ring.lacks_start.copy()

            # Does the step end its episode, or show that the one before did?
            newest = None
            if done is None:
                ends = rule.ends(row, ring.envs)
                if rule.earlier_keys:
                    newest = {key: row[key].copy() for key in rule.earlier_keys}
                    if self._newest is None:
                        [self._newest] = self._fields.gather(ring.newest_slots(), keys=rule.earlier_keys)
                    if not rule.plainly_follows(self._newest, row):
                        ended = ring.ends.take(ring.newest_slots())
                        starts, breaks = rule.between(self._newest, row, ended, present & (ring.added > 0))
                        cuts |= breaks

            self._newest = None  # in case the write is interrupted

            # Mostly the step is one row of the arrays, and changes no other.
            number = ring.next_step
            if number is not None and has_every_env and not np.count_nonzero(starts):
                self._fields.count_rows(number + 1)
                atomically(self._commit_row, number, self._fields.prepare(row), ends, cuts)
            else:
                present = np.full(ring.envs, present)
                items = {key: values[present] for key, values in row.items()}
                self._append(present[None], items, ends[present], cuts[present], starts[present], undo=True)
            if has_every_env:
                self._newest = newest

    def _commit_row(self, number: int, prepared: Sequence[dict], ends: Flags, cuts: Flags) -> None:
        """Make a prepared step the one of this number in every env. It may be repeated."""
        self._fields.commit(number % self.ring.rows, prepared)
        self.ring.add_row(number, ends, cuts)

    def add(self, step: Nest, done: bool | None = None) -> None:
        """Add one step, without a batch axis, to a buffer of one env."""
        if self.batch_size != 1:
            key, value = next(iter(flatten(step, self.space).items()))
            wanted = (self.batch_size, *self._fields.items[key][0])
            raise ValueError(
                f"add takes the step of a lone env, but batch_size is {self.batch_size}: step{subscripts(key)} has "
                f"shape {np.shape(value)}; stack the envs' steps to {wanted} and call add_batch"
            )
        self.add_batch(step, done)

    def end_episodes(self, mask: ArrayLike | None = None, *, cut: bool = False) -> None:
        """Make the newest step of every env, or of those in ``mask``, the last of its episode.

        :param cut: the running episodes were broken off, as when a recording is resumed, so they are not whole.
        """
        if mask is None:
            mask = np.ones(self.batch_size)
        with self.lock:
            atomically(self.ring.end_newest, self._flags(mask, "mask"), cut)

    def _flags(self, flags: ArrayLike, name: str) -> Flags:
        """An argument that has a flag for each env."""
        return fit_batch(as_numbers(flags, name), self.batch_size, (), name).astype(np.bool_)

    # Steps that are held

    def update(self, indices: ArrayLike, values: Nest) -> np.ndarray:
        """Write some fields back to sampled steps, and return which of those steps were still held.

        The others have been overwritten since, and are skipped. Episodes keep their ends. After an error, nothing has
        been written. A field that ``auto`` cannot shrink becomes a NumPy array; see docs/sequences.md. It stays
        compressed if it has an ``elem_type``, if it shares its frames with another, while it has fewer than 64 steps
        in a buffer with room for more, or if the array would not fit in memory.

        :param indices: ``info["indices"]`` of :meth:`sample`, or any part of it.
        :param values: a nest of the fields to change, whose arrays have the shape of ``indices`` and then their own.
        """
        indices = as_indices(indices)
        items = self._fields.conform_items(flatten(values), indices.shape, "values")
        flat = indices.ravel()
        with self.lock:
            held = self.ring.still_holds(flat)
            if np.count_nonzero(held) < held.size:
                flat = flat[held]
                items = {key: array[held] for key, array in items.items()}
            self._newest = None
            self._fields.make_plain(items, self.ring.longest)  # encoding what does not shrink would only take time
            self._fields.put(self.ring.slots(flat), items)
        return held.reshape(indices.shape)

    def update_priorities(self, indices: ArrayLike, priorities: ArrayLike) -> np.ndarray:
        """Give sampled steps their priorities, and return which were still held, as :meth:`update` does.

        :param indices: ``info["indices"]`` of :meth:`sample`, or any part of it.
        :param priorities: one for each index; or one for each window, which goes to its first step.
        """
        indices = as_indices(indices)
        values = as_numbers(priorities, "priorities")
        if indices.ndim == 2 and values.shape in ((len(indices),), (len(indices), 1)):
            indices = indices[:, 0]
        values = as_priorities(values, indices.shape, "index, or else one for each window")
        with self.lock:
            held = self._needed_priorities().update(indices.ravel(), values)
        return held.reshape(indices.shape)

    # Many steps, for a new buffer that is given up if one of these raises

    def _extend(self, source: Source, done: ArrayLike | None = None, first: ArrayLike | None = None) -> None:
        """Add arrays of steps. The arguments are ``from_arrays``'s."""
        rule = self._rule
        envs = source.envs
        all_ends = source.stated_ends(done, first).ravel()
        is_stated = done is not None or first is not None
        # Beside `first`, only the flags that are named as end_fields count.
        flags_count = done is None and (first is None or rule.end_fields is not None)
        before = None
        for piece in self._pieces(source.steps):
            items = source.read(piece)
            indices = np.arange(piece.start * envs, piece.stop * envs)
            if flags_count:
                all_ends[indices] |= rule.ends(items, len(indices))
            starts = cuts = np.zeros(len(indices), np.bool_)
            if rule.earlier_keys and not is_stated:
                before = before or items  # the very first step follows nothing, so any values serve
                earlier = {key: np.concatenate([before[key][-envs:], items[key][:-envs]]) for key in rule.earlier_keys}
                before = items
                starts, cuts = rule.between(earlier, items, all_ends[indices - envs], indices >= envs)
            self._fill(np.ones_like(cuts).reshape(-1, envs), items, all_ends[indices], cuts, starts)

    def _copy_envs(self, part: HeldSteps, first_env: int) -> None:
        """Add as many of a recording's envs as this has, with their priorities. Hold the recording's lock."""
        ring = part.ring
        arrays = flatten(part.fields)
        earlier = self.ring.added.copy()
        envs = np.arange(self.batch_size)
        steps = np.arange(ring.longest)[:, None]
        positions = steps * ring.envs + first_env + envs
        present = ring.holds(positions)

        for piece in self._pieces(ring.longest):
            some = positions[piece][present[piece]]
            slots = ring.slots_at(some)
            items = {key: take_slots(array, slots) for key, array in arrays.items()}
            ends = ring.ends.take(slots)
            self._fill(present[piece], items, ends, ring.is_cut(some), np.zeros_like(ends))
        if self.alpha is not None and part.alpha is not None:
            indices = (earlier + steps) * self.batch_size + envs
            self.update_priorities(indices[present], part.priorities.take(ring.slots_at(positions[present])))

    def _pieces(self, steps: int) -> Iterator[slice]:
        """Ranges of steps that fit in memory, and that leave the step before them in the ring."""
        length = piece_length(self._fields.item_bytes * self.ring.envs)
        length = min(length, max(self.ring.rows - 1, 1))
        for start in range(0, steps, length):
            yield slice(start, min(start + length, steps))

    def _fill(self, present: Flags, values: Row, ends: Flags, cuts: Flags, starts: Flags) -> None:
        """Append unchecked values, with no way back."""
        items = self._fields.conform_items(values, ends.shape, "step")
        with self.lock:
            self._append(present, items, ends, cuts, starts, undo=False)

    def _append(self, present: Flags, items: Row, ends: Flags, cuts: Flags, starts: Flags, undo: bool) -> None:
        """Add the steps that are marked in (steps, envs), whose items and flags come in that array's order."""
        ring = self.ring
        slots = ring.next_slots(present)
        added = ring.added + present.sum(axis=0)
        self._fields.count_rows(int(added.max()))
        self._fields.put(slots, items, partial(ring.add, slots, ends, cuts, starts, added), undo)
