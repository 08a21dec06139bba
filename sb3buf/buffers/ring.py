"""The write position of a TrajectoryBuffer, and where its episodes end. It knows nothing of what the steps hold.

A step of one env has three numbers, each of the form ``step × envs + env``:

- Its *index* counts steps from the first that was ever added, so it means that one step for good.
- Its *position* counts steps from the oldest that the env still holds, as ``buffer[step, env]`` does.
- Its *slot* is where it lies in arrays of (rows, envs): the remainder of its index by their size.
"""

from contextlib import suppress
from typing import Any

import numpy as np

from sb3buf._kernels.jit import kernel
from sb3buf.codecs.contract import FormatError
from sb3buf.io.states import State, stored_array
from sb3buf.storage.indexing import leading_positions

Indices = np.ndarray  # of int64
Positions = np.ndarray  # of int64
Flags = np.ndarray  # of bool


class Ring:
    """A write position for each env, which goes round. The caller holds the buffer's lock.

    Each method that changes the ring may be repeated, so that it can be finished after Ctrl-C.

    :ivar ends: (rows, envs) flags for the last step of each episode, whether that ended or was cut.
    :ivar cuts: (rows, envs) flags for a first or a last step beyond which some of its episode is missing.
    :ivar added: how many steps each env has been given. An env that is left out of a step falls behind.
    :ivar lacks_start: flags for the envs whose next step will have missed the start of its episode.
    :ivar window_counts: what ``samplers.py`` keeps from one draw to the next, by length and ``cross_episodes``.
    """

    def __init__(self, ends: Flags, cuts: Flags, added: np.ndarray) -> None:
        self.ends = ends
        self.cuts = cuts
        self.added = added
        self.rows, self.envs = ends.shape
        self.lacks_start = np.zeros(self.envs, np.bool_)
        self.window_counts: dict[tuple[int, bool], Any] = {}
        self._episodes: dict[bool, np.ndarray] = {}  # what episodes() has given since the last change
        self._recount()

    def __len__(self) -> int:
        """The steps that every env holds."""
        return min(self._fewest, self.rows)

    @property
    def longest(self) -> int:
        """The most steps that an env holds."""
        return min(self._most, self.rows)

    @property
    def held(self) -> np.ndarray:
        """The steps that each env holds."""
        return np.minimum(self.added, self.rows)

    @property
    def next_step(self) -> int | None:
        """The number of the next step, if that is the same for every env."""
        return self._most if self._fewest == self._most else None

    # From one number of a step to another

    def indices(self, positions: Positions, length: int | None = None) -> Indices:
        """The indices at some positions; or with ``length``, along a new axis, of the windows that start there."""
        starts = np.asarray(positions + self._overwritten(positions), np.int64)
        if length is None:
            return starts
        return starts[..., None] + self.envs * np.arange(length)

    def slots(self, indices: Indices) -> np.ndarray:
        """The slots that have, or had, the steps of some indices."""
        size = self.ends.size
        return np.asarray(indices - indices // size * size)  # NumPy's % is several times slower

    def positions(self, numbers: np.ndarray) -> Positions:
        """The positions of held steps, from their indices or their slots."""
        return self.slots(numbers - self._overwritten(numbers))

    def slots_at(self, positions: Positions) -> np.ndarray:
        """The slots of the steps at some positions."""
        return self.slots(self.indices(positions))

    def slots_by_step(self) -> np.ndarray:
        """The slots as (steps, envs), oldest first. Beyond the steps that an env holds, they mean nothing."""
        return self.slots_at(np.arange(self.longest * self.envs)).reshape(-1, self.envs)

    def newest_slots(self) -> np.ndarray:
        """A slot for each env, which means nothing if the env has no step."""
        return (self.added - 1) % self.rows * self.envs + np.arange(self.envs)

    def next_slots(self, present: Flags) -> np.ndarray:
        """The slots for the new steps that are marked in (steps, envs), in that array's order."""
        steps = self.added + present.cumsum(axis=0) - 1
        indices = steps * self.envs + np.arange(self.envs)
        return self.slots(indices[present])

    def positions_by_env(self) -> Positions:
        """The position of every step: those of the first env in time order, then those of the second, and so on."""
        positions = np.arange(self.longest * self.envs).reshape(-1, self.envs).T
        return positions[self.holds(positions)]

    def select(self, key: object) -> Positions:
        """The positions that an index of steps and envs selects. It must mean as many steps in each of its envs."""
        positions = self._select(key, self.longest)
        if len(self) == self.longest or not positions.size:
            return positions

        held = self.held[positions % self.envs]
        fewest = int(held.min())
        most = int(held.max())
        in_longest = self._select(key, most)
        # An IndexError would stop a loop over the buffer in silence.
        with suppress(IndexError):
            in_shortest = self._select(key, fewest)
            if in_shortest.shape == in_longest.shape:
                # A negative step counts back from each env's own newest.
                surplus = self.held[in_shortest % self.envs] - fewest
                return np.where(in_shortest == in_longest, in_shortest, in_shortest + surplus * self.envs)
        raise ValueError(
            f"these envs hold from {fewest:,} to {most:,} steps, so this index would leave some out. Take one env "
            "at a time, as in buffer[:, env]; or episodes(); or the steps that all have, as buffer[: len(buffer)]"
        )

    # What is known of some steps

    def holds(self, positions: Positions) -> Flags:
        """Whether there is a step at each position."""
        return positions < np.minimum(self._added_to(positions), self.rows) * self.envs

    def still_holds(self, indices: Indices) -> Flags:
        """Whether each step has yet to be overwritten."""
        limits = self._added_to(indices) * self.envs
        unknown = indices.view(np.uint64) >= limits  # a negative index becomes huge
        if np.count_nonzero(unknown):
            raise IndexError(f"no step has had the index {indices[unknown][0]}")
        return indices >= limits - self.ends.size

    def is_first(self, indices: Indices) -> Flags:
        """Whether each step follows an episode's end, or is the oldest that its env holds."""
        before = indices - self.envs
        return (before < self._overwritten(indices)) | self.is_last(before)

    def is_last(self, indices: Indices) -> Flags:
        """Whether each step is the last of its episode."""
        return self.ends.take(self.slots(indices))

    def is_cut(self, positions: Positions) -> Flags:
        """Whether steps may be missing beside each position, be it that they were never added, or were overwritten."""
        follows_overwritten = (positions < self.envs) & (self._overwritten(positions) > 0)
        return follows_overwritten | self.cuts.take(self.slots_at(positions))

    def room(self, indices: Indices, reach: int) -> np.ndarray:
        """How many steps of its episode are held before each step, and after it, up to ``reach``: (2, *shape)."""
        room = np.zeros((2, indices.size), np.int64)
        _count_room(self.ends, self.added, indices.flatten(), reach, room)
        return room.reshape(2, *indices.shape)

    def episodes(self, whole_only: bool) -> np.ndarray:
        """The first position and the length of each episode, as (episodes, 2) in the order of those positions."""
        if whole_only not in self._episodes:
            positions = self.positions_by_env()
            is_first = self.is_first(self.indices(positions))
            firsts = positions[is_first]
            lasts = positions[np.roll(is_first, -1)]
            spans = np.column_stack([firsts, (lasts - firsts) // self.envs + 1])
            if whole_only:
                spans = spans[self.is_last(self.indices(lasts)) & ~self.is_cut(firsts) & ~self.is_cut(lasts)]
            self._episodes[whole_only] = spans[np.argsort(spans[:, 0])]
        return self._episodes[whole_only]

    # Changes

    def add_row(self, step: int, ends: Flags, cuts: Flags) -> None:
        """Take in the step of this number for every env. This is the usual case of :meth:`add`, and is quicker."""
        row = step % self.rows
        self.ends[row] = ends
        self.cuts[row] = cuts
        self.lacks_start.fill(False)
        self.added.fill(step + 1)
        self._fewest = self._most = step + 1
        self._episodes = {}

    def add(self, slots: np.ndarray, ends: Flags, cuts: Flags, starts: Flags, added: np.ndarray) -> None:
        """Take in the steps at some slots. No env may get so many that they overwrite the step before a start.

        :param starts: the steps that end the episode of the step before, or cut it if they are among ``cuts``.
        :param added: how many steps each env has been given, with these.
        """
        self.ends.put(slots, ends)
        self.cuts.put(slots, cuts)
        if np.count_nonzero(starts) and self.rows > 1:  # with one row, the step before is gone
            before = self.slots(slots - self.envs)
            self.ends.put(before[starts], True)
            self.cuts.put(before[starts & cuts], True)
        self.lacks_start[slots % self.envs] = False
        self.added[:] = added
        self._recount()

    def end_newest(self, mask: Flags, cut: bool) -> None:
        """End or cut the running episodes of some envs, whose next steps will begin new ones."""
        slots = self.newest_slots()[mask & (self.added > 0)]
        running = slots[~self.ends.take(slots)]
        if cut:
            self.cuts.put(running, True)
        self.ends.put(running, True)
        self.lacks_start[mask] = False
        self._episodes = {}

    def state(self) -> State:
        return {"ends": self.ends.copy(), "cuts": self.cuts.copy(), "added": self.added.copy()}

    @classmethod
    def from_state(cls, state: State) -> "Ring":
        ends = stored_array(state["ends"], np.bool_, (None, None), "array of episode ends")
        cuts = stored_array(state["cuts"], np.bool_, ends.shape, "array of episode cuts")
        added = stored_array(state["added"], np.int64, ends.shape[1:], "count of added steps")
        # Every index must fit in an int64.
        if not ends.size or not 0 <= added.min() <= added.max() < (1 << 62) // len(added):
            raise FormatError(f"{added} steps cannot have been added to a buffer of shape {ends.shape}")
        return cls(ends, cuts, added)

    def _recount(self) -> None:
        """Bring up to date what is worked out from ``added`` and ``ends``."""
        self._fewest = int(self.added.min())
        self._most = int(self.added.max())
        self._episodes = {}

    def _added_to(self, numbers: Indices | Positions) -> np.ndarray | int:
        """How many steps have been given to the env of each index or position."""
        if self._fewest == self._most:
            return self._most
        return self.added[numbers % self.envs]

    def _overwritten(self, numbers: Indices | Positions) -> np.ndarray | int:
        """By how much an index exceeds its position, in the env of each index or position."""
        if self._fewest == self._most:
            return (self._most - self.longest) * self.envs
        return (self.added - self.held)[numbers % self.envs] * self.envs

    def _select(self, key: object, steps: int) -> Positions:
        positions = leading_positions(key, (steps, self.envs))
        if positions is None:
            raise IndexError("a TrajectoryBuffer is indexed by steps and then envs")
        return positions


@kernel
def _count_room(ends: Flags, added: np.ndarray, indices: Indices, reach: int, room: np.ndarray) -> None:
    rows, envs = ends.shape
    for i in range(len(indices)):
        step, env = divmod(indices[i], envs)
        earliest = max(step - reach, added[env] - rows, 0)
        latest = min(step + reach, added[env] - 1)
        first = last = step
        while first > earliest and not ends[(first - 1) % rows, env]:
            first -= 1
        while last < latest and not ends[last % rows, env]:
            last += 1
        room[0, i] = step - first
        room[1, i] = last - step
