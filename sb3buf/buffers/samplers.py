"""Samplers choose slots, which are ``row × envs + env``. They know nothing of what the slots hold."""

import numpy as np

_GUESSES = 4  # rounds of drawing windows blindly before listing the valid ones


def uniform_slots(rows: np.ndarray, among: int, envs: int) -> np.ndarray:
    """For each row that SB3 drew, one of the first ``among`` envs: from NumPy's global generator, as SB3 goes on."""
    slots = np.random.randint(0, among, size=len(rows))
    slots += np.multiply(rows, envs, dtype=np.int64)
    return slots


class Ring:
    """A write position that goes round, and where episodes end. Step 0 is the oldest that is held."""

    def __init__(self, ends: np.ndarray, added: int = 0) -> None:
        self.ends, self.added, (self.rows, self.envs) = ends, added, ends.shape

    def __len__(self) -> int:
        return min(self.added, self.rows)

    def row(self, steps: np.ndarray | int) -> np.ndarray:
        return (np.asarray(steps) + (self.added - len(self))) % self.rows

    def slots(self, places: np.ndarray, length: int | None = None) -> np.ndarray:
        """The slots at ``step × envs + env``; with ``length``, of the windows that start there."""
        places = places if length is None else places[..., None] + self.envs * np.arange(length)
        return np.asarray((places + (self.added - len(self)) * self.envs) % self.ends.size, np.int64)

    def ends_in_order(self) -> np.ndarray:
        return self.ends[self.row(np.arange(len(self)))]


class WindowSampler:
    """Draws evenly from the windows that lie within one episode, as the places at which they start."""

    def __init__(self, seed: int | None) -> None:
        self.random = np.random.Generator(np.random.PCG64(seed))

    @staticmethod
    def every(ring: Ring, length: int) -> np.ndarray:
        if length > len(ring):
            return np.zeros(0, np.int64)
        ends = ring.ends_in_order()
        episode = np.cumsum(ends, axis=0) - ends
        return np.flatnonzero(episode[length - 1 :] == episode[: len(ring) - length + 1])

    def draw(self, ring: Ring, count: int, length: int) -> np.ndarray:
        drawn = np.zeros(0, np.int64)
        for _ in range(_GUESSES if length <= len(ring) else 0):
            guesses = self.random.integers((len(ring) - length + 1) * ring.envs, size=2 * count)
            crossing = ring.ends.take(ring.slots(guesses, length - 1)).any(axis=1)
            drawn = np.concatenate([drawn, guesses[~crossing]])[:count]
            if len(drawn) == count:
                return drawn
        windows = self.every(ring, length)
        if not len(windows):
            raise ValueError(f"no episode in the buffer has {length} steps; it holds {len(ring)} for each env")
        return np.concatenate([drawn, self.random.choice(windows, count - len(drawn))])
