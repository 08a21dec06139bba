"""Samplers choose slots, which are ``row × envs + env``. They know nothing of what the slots hold."""

from typing import Any

import numpy as np

from sb3buf._kernels.jit import kernel
from sb3buf.storage.indexing import leading_positions

_GUESSES = 4  # rounds of drawing windows blindly before listing the valid ones


def uniform_slots(rows: np.ndarray, among: int, envs: int) -> np.ndarray:
    """For each row that SB3 drew, one of the first ``among`` envs: from NumPy's global generator, as SB3 goes on."""
    slots = np.multiply(np.asarray(rows), envs, dtype=np.int64)
    if among != 1:  # NumPy draws nothing for a choice of one
        slots += np.random.randint(0, among, size=len(rows))
    return slots


class Ring:
    """Write positions that go round, one for each env, and where episodes end.

    A *place* is ``step × envs + env``, where step 0 is the oldest that the env holds. An *index* is the same with
    step 0 the first ever added, so it means one step for good. Its remainder by the ring's size is the slot.

    :ivar ends: (rows, envs) flags for the last step of each episode, whether that ended or was cut.
    :ivar cuts: the same for a first or a last step beyond which some of its episode is missing.
    :ivar midway: flags for the envs whose next step will have missed the start of its episode.
    """

    def __init__(self, ends: np.ndarray, cuts: np.ndarray, added: np.ndarray) -> None:
        self.cuts = cuts
        self.midway = np.zeros(len(added), np.bool_)
        self.every_env = np.ones(len(added), np.bool_)
        self.ends, self.added, (self.rows, self.envs) = ends, added, ends.shape
        self._fewest, self._most = int(added.min()), int(added.max())
        self.changes = 0  # for those that keep something worked out from the ring

    def __len__(self) -> int:
        """The steps that every env holds."""
        return min(self._fewest, self.rows)

    @property
    def longest(self) -> int:
        return min(self._most, self.rows)

    @property
    def held(self) -> np.ndarray:
        return np.minimum(self.added, self.rows)

    @property
    def next_step(self) -> int | None:
        """The number of the next step, if that is the same for every env."""
        return self._most if self._fewest == self._most else None

    def next_slots(self, present: np.ndarray) -> np.ndarray:
        """Where the steps go that are marked in (steps, envs), in that array's order."""
        numbers = self.added + present.cumsum(axis=0) - 1
        return self.slots((numbers * self.envs + np.arange(self.envs))[present])

    def reach(self, added: np.ndarray | int) -> None:
        """Take these as the numbers of steps that the envs have been given."""
        self.changes += 1
        self.added[:] = added
        self._fewest, self._most = (added, added) if isinstance(added, int) else (int(added.min()), int(added.max()))

    def newest_slots(self) -> np.ndarray:
        """One for each env. It means nothing for an env that has no step."""
        return (self.added - 1) % self.rows * self.envs + np.arange(self.envs)

    def end_newest(self, mask: np.ndarray, cut: bool) -> None:
        """End or cut the running episodes of some envs, whose next steps will begin new ones. It may be repeated."""
        slots = self.newest_slots()[mask & (self.added > 0)]
        running = slots[~self.ends.take(slots)]
        self.changes += 1
        if cut:
            self.cuts.put(running, True)
        self.ends.put(running, True)
        self.midway[mask] = False

    def places(self, key: Any) -> np.ndarray:
        """Those that an index of steps and envs selects. It must mean as many steps in each of its envs."""
        places = leading_positions(key, (self.longest, self.envs))
        if places is None:
            raise IndexError("a TrajectoryBuffer is indexed by steps and then envs")
        if len(self) == self.longest or not places.size:
            return places
        held = self.held[np.unique(places % self.envs)]
        fewest = int(held.min())
        most = int(held.max())
        try:
            in_shortest: Any = leading_positions(key, (fewest, self.envs))
        except IndexError:  # at which a loop over the buffer would stop in silence
            if fewest == most:
                raise
            in_shortest = None
        in_longest: Any = leading_positions(key, (most, self.envs))
        if in_shortest is None or in_shortest.shape != in_longest.shape:
            raise ValueError(
                f"these envs hold from {fewest:,} to {most:,} steps, so this index would leave some out. Take one env "
                "at a time, as in buffer[:, env]; or episodes(); or the steps that all have, as buffer[: len(buffer)]"
            )
        counts_back = in_shortest != in_longest  # from each env's own newest step
        return np.asarray(in_shortest + counts_back * (self.held[in_shortest % self.envs] - fewest) * self.envs)

    def indices(self, places: np.ndarray, length: int | None = None) -> np.ndarray:
        """Those of some places; with ``length``, of the windows that start there."""
        even = self._fewest == self._most
        lost = self._most - self.longest if even else (self.added - self.held)[places % self.envs]
        starts = np.asarray(places + lost * self.envs, np.int64)
        return starts if length is None else starts[..., None] + self.envs * np.arange(length)

    def slots(self, indices: np.ndarray) -> np.ndarray:
        return np.asarray(indices - indices // self.ends.size * self.ends.size)  # NumPy's % is several times slower

    def still_held(self, indices: np.ndarray) -> np.ndarray:
        ends = self._most * self.envs if self._fewest == self._most else self.added[indices % self.envs] * self.envs
        if np.count_nonzero(unknown := indices.view(np.uint64) >= ends):  # a negative one becomes huge
            raise IndexError(f"no step has had the index {indices[unknown][0]}")
        return indices >= ends - self.ends.size

    def are_first(self, indices: np.ndarray) -> np.ndarray:
        """Whether each step follows an episode's end, or is the oldest that its env holds."""
        oldest = indices // self.envs == (self.added - self.held)[indices % self.envs]
        return oldest | self.ends.take(self.slots(indices - self.envs))

    def room(self, indices: np.ndarray, reach: int) -> tuple[np.ndarray, np.ndarray]:
        """How many steps of its episode are held before each step, and how many after it, counting up to ``reach``."""
        before, after = np.zeros(indices.size, np.int64), np.zeros(indices.size, np.int64)
        _count_room(self.ends, self.added, indices.flatten(), reach, before, after)
        return before.reshape(indices.shape), after.reshape(indices.shape)

    def in_order(self, array: np.ndarray) -> np.ndarray:
        """A (rows, envs) array by step instead of by row. Beyond the steps that an env holds, it means nothing."""
        rows = (np.arange(self.longest)[:, None] + (self.added - self.held)) % self.rows
        return np.take_along_axis(array, rows, 0)

    def episodes(self, whole_only: bool) -> np.ndarray:
        """The first place and the length of each episode, as (episodes, 2) in the order of those places."""
        steps, ends = np.arange(self.longest)[:, None], self.in_order(self.ends)
        envs, lasts = np.nonzero(((ends & (steps < self.held)) | (steps == self.held - 1)).T)
        firsts = np.where(np.diff(envs, prepend=-1), 0, np.roll(lasts, 1) + 1)
        spans = np.column_stack([firsts * self.envs + envs, lasts + 1 - firsts])
        if whole_only:
            cuts = self.in_order(self.cuts)
            has_start = ~cuts[firsts, envs] & ((firsts > 0) | (self.added[envs] <= self.rows))
            has_end = ~cuts[lasts, envs] & ends[lasts, envs]
            spans = spans[has_start & has_end]
        return spans[np.argsort(spans[:, 0])]


@kernel
def _count_room(ends: Any, added: Any, indices: Any, reach: int, before: Any, after: Any) -> None:
    rows, envs = ends.shape
    for i in range(len(indices)):
        step, env = indices[i] // envs, indices[i] % envs
        earliest, latest = max(step - reach, added[env] - rows, 0), min(step + reach, added[env] - 1)
        first = last = step
        while first > earliest and not ends[(first - 1) % rows, env]:
            first -= 1
        while last < latest and not ends[last % rows, env]:
            last += 1
        before[i], after[i] = step - first, last - step


class WindowSampler:
    """Draws evenly from windows of consecutive steps of one env, as the places at which they start."""

    def __init__(self, seed: int | None) -> None:
        self.random = np.random.Generator(np.random.PCG64(seed))

    @staticmethod
    def every(ring: Ring, length: int, cross_episodes: bool = False) -> np.ndarray:
        if length > ring.longest:
            return np.zeros(0, np.int64)
        fits = np.arange(length, ring.longest + 1)[:, None] <= ring.held
        if not cross_episodes:
            ends = ring.in_order(ring.ends)
            episode = np.cumsum(ends, axis=0) - ends
            fits &= episode[length - 1 :] == episode[: len(fits)]
        return np.flatnonzero(fits)

    def draw(self, ring: Ring, count: int, length: int, cross_episodes: bool = False) -> np.ndarray:
        drawn = np.zeros(0, np.int64)
        for _ in range(_GUESSES if length <= ring.longest else 0):
            guesses = self.random.integers((ring.longest - length + 1) * ring.envs, size=2 * count)
            if len(ring) < ring.longest:
                guesses = guesses[guesses // ring.envs + length <= ring.held[guesses % ring.envs]]
            if not cross_episodes:
                guesses = guesses[~ring.ends.take(ring.slots(ring.indices(guesses, length - 1))).any(axis=1)]
            drawn = np.concatenate([drawn, guesses])[:count]
            if len(drawn) == count:
                return drawn
        windows = self.every(ring, length, cross_episodes)
        if not len(windows):
            unit = "env" if cross_episodes else "episode"
            message = f"no {unit} in the buffer has {length} steps; it holds {len(ring)} for each env"
            if ring.cuts.any() and not cross_episodes:
                message += ". Unless end_fields is given, an episode is cut wherever next_obs is not the following obs"
            raise ValueError(message)
        return np.concatenate([drawn, self.random.choice(windows, count - len(drawn))])
