"""Adding steps to a TrajectoryBuffer: the values go to its fields, and the ends of episodes to its ring."""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
from numpy.typing import ArrayLike

from sb3buf.buffers.episodes import EndFields, EpisodeRule
from sb3buf.buffers.ring import Flags, Ring
from sb3buf.buffers.sources import Source
from sb3buf.storage.atomic import atomically
from sb3buf.storage.field import take_slots
from sb3buf.storage.fields import Fields
from sb3buf.storage.inputs import piece_length
from sb3buf.storage.keys import Row


class StepWriter:
    """Writes steps, and finds their episodes by one rule. Hold the lock to add or overwrite."""

    def __init__(self, fields: Fields, ring: Ring, end_fields: EndFields) -> None:
        self._fields = fields
        self._ring = ring
        self._every_env = np.ones(ring.envs, np.bool_)
        self.rule = EpisodeRule(fields.items, end_fields)
        self._newest: Row | None = None  # what the rule reads in each env's newest step, so that an add decodes nothing

    def add(self, step: Row, ends: Flags | None, present: Flags | None) -> None:
        """Add one conformed step, or raise and add nothing.

        :param ends: the envs whose episodes it ends, or None to let the rule decide.
        :param present: the envs that get the step, or None for all.
        """
        ring = self._ring
        rule = self.rule
        has_every_env = present is None or present.all()
        if present is None:
            present = self._every_env
        starts = np.zeros(ring.envs, np.bool_)
        cuts = ring.lacks_start.copy()

        # Does the step end its episode, or show that the one before did?
        newest = None
        if ends is None:
            ends = rule.ends(step, ring.envs)
            if rule.earlier_keys:
                newest = {key: step[key].copy() for key in rule.earlier_keys}
                if self._newest is None:
                    [self._newest] = self._fields.gather(ring.newest_slots(), keys=rule.earlier_keys)
                if not rule.plainly_follows(self._newest, step):
                    ended = ring.ends.take(ring.newest_slots())
                    starts, breaks = rule.between(self._newest, step, ended, present & (ring.added > 0))
                    cuts |= breaks

        self._newest = None  # in case the write is interrupted

        # Mostly the step is one row of the arrays, and changes no other.
        number = ring.next_step
        if number is not None and has_every_env and not np.count_nonzero(starts):
            self._fields.count_rows(number + 1)
            atomically(self._commit_row, number, self._fields.prepare(step), ends, cuts)
        else:
            items = {key: values[present] for key, values in step.items()}
            self._append(present[None], items, ends[present], cuts[present], starts[present], undo=True)
        if has_every_env:
            self._newest = newest

    def overwrite(self, slots: np.ndarray, items: Row) -> None:
        """Change some fields of steps that are held. Episodes keep their ends."""
        self._newest = None
        self._fields.make_plain(items, self._ring.longest)  # encoding what does not shrink would only take time
        self._fields.put(slots, items)

    def extend(self, source: Source, done: ArrayLike | None = None, first: ArrayLike | None = None) -> None:
        """Add arrays of steps to a buffer that is given up if this raises. The arguments are ``from_arrays``'s."""
        rule = self.rule
        envs = source.envs
        all_ends = source.stated_ends(done, first).ravel()
        before = None
        for start, stop in self._pieces(source.steps):
            items = source.read(start, stop)
            indices = np.arange(start * envs, stop * envs)
            # Beside `first`, only the flags that are named as end_fields count.
            if done is None and (first is None or rule.end_fields is not None):
                all_ends[indices] |= rule.ends(items, len(indices))
            starts = cuts = np.zeros(len(indices), np.bool_)
            if done is None and first is None and rule.earlier_keys:
                before = before or items  # the very first step follows nothing, so any values serve
                earlier = {key: np.concatenate([before[key][-envs:], items[key][:-envs]]) for key in rule.earlier_keys}
                before = items
                starts, cuts = rule.between(earlier, items, all_ends[indices - envs], indices >= envs)
            self._fill(np.ones((stop - start, envs), np.bool_), items, all_ends[indices], cuts, starts)

    def copy(self, arrays: Row, ring: Ring, first_env: int) -> None:
        """Add some envs of another recording to a buffer that is given up if this raises. Hold its lock."""
        envs = first_env + np.arange(self._ring.envs)
        for start, stop in self._pieces(ring.longest):
            positions = np.arange(start, stop)[:, None] * ring.envs + envs
            present = ring.holds(positions)
            slots = ring.slots_at(positions[present])
            items = {key: take_slots(array, slots) for key, array in arrays.items()}
            ends = ring.ends.take(slots)
            self._fill(present, items, ends, ring.is_cut(positions[present]), np.zeros_like(ends))

    def _pieces(self, steps: int) -> Iterator[tuple[int, int]]:
        """Ranges of steps that fit in memory, and that leave the step before them in the ring."""
        length = piece_length(self._fields.item_bytes * self._ring.envs)
        length = min(length, max(self._ring.rows - 1, 1))
        for start in range(0, steps, length):
            yield start, min(start + length, steps)

    def _fill(self, present: Flags, values: Row, ends: Flags, cuts: Flags, starts: Flags) -> None:
        """Append unchecked values, with no way back."""
        items = self._fields.conform_items(values, ends.shape, "step")
        with self._fields.lock:
            self._append(present, items, ends, cuts, starts, undo=False)

    def _commit_row(self, number: int, prepared: Sequence[dict], ends: Flags, cuts: Flags) -> None:
        """Make a prepared step the one of this number in every env. It may be repeated."""
        self._fields.commit(number % self._ring.rows, prepared)
        self._ring.add_row(number, ends, cuts)

    def _append(self, present: Flags, items: Row, ends: Flags, cuts: Flags, starts: Flags, undo: bool) -> None:
        """Add the steps that are marked in (steps, envs), whose items and flags come in that array's order."""
        ring = self._ring
        slots = ring.next_slots(present)
        added = ring.added + present.sum(axis=0)
        self._fields.count_rows(int(added.max()))
        self._fields.put(slots, items, partial(ring.add, slots, ends, cuts, starts, added), undo)
