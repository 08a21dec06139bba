"""Drawing windows evenly from a ring. A sampler chooses steps, and knows nothing of what those hold."""

import numpy as np

from sb3buf._kernels.jit import Table, helper, kernel
from sb3buf.buffers.ring import Flags, Positions, Ring

_GUESSES = 4  # rounds of drawing windows blindly before counting the valid ones
_MOST_COUNTS = 4  # kinds of window whose counts are kept for later draws


def list_windows(ring: Ring, length: int, cross_episodes: bool = False) -> Positions:
    """The first position of each window, which is ``length`` consecutive steps of one env."""
    span = (length - 1) * ring.envs
    lasts = np.arange(span, ring.longest * ring.envs)
    fits = ring.holds(lasts)
    if not cross_episodes:
        ends = ring.ends.take(ring.slots_by_step())
        episode_numbers = (np.cumsum(ends, axis=0) - ends).ravel()
        fits &= episode_numbers[span:] == episode_numbers[: len(lasts)]
    return np.flatnonzero(fits)


class WindowCounts:
    """Finds the windows of :func:`list_windows` by their number in that list, with no pass over the ring.

    It has a running count of windows for each env, which an add only extends. The list itself could not be kept so,
    since its order changes whenever one env overwrites a step and another does not. Each call takes the same ring,
    and the caller holds the buffer's lock.
    """

    def __init__(self, ring: Ring, length: int, cross_episodes: bool = False) -> None:
        self._length = min(int(length), ring.rows + 1)  # which fits in an int64
        self._cross_episodes = bool(cross_episodes)
        # How many windows begin before each step, be that held or the next to come. Only differences matter.
        self._before = np.zeros((ring.rows + 1, ring.envs), np.int64)
        self._seen = np.zeros(ring.envs, np.int64)  # the ring's ``added``, when this last caught up

    def total(self, ring: Ring) -> int:
        """Catch up, and give the number of windows. Only adding changes it: an episode is ended at its newest step."""
        return _count_windows(ring.ends, ring.added, self._seen, self._length, self._cross_episodes, self._before)

    def positions(self, ring: Ring, numbers: Table) -> Positions:
        """The first positions of some windows, whose numbers are below what :meth:`total` has just given."""
        if numbers.size > ring.rows:  # each search looks at every env, so listing is quicker
            return list_windows(ring, self._length, self._cross_episodes)[numbers]
        oldest_rows = (ring.added - ring.held) % len(self._before)
        starts = np.maximum(ring.held - self._length + 1, 0)
        positions = np.empty(numbers.size, np.int64)
        _search_windows(self._before, oldest_rows, starts, numbers.flatten(), positions)
        return positions.reshape(numbers.shape)


def draw_windows(ring: Ring, random: np.random.Generator, count: int, length: int, cross_episodes: bool) -> Positions:
    """The first positions of ``count`` windows, drawn evenly from those that :func:`list_windows` gives."""
    span = (length - 1) * ring.envs
    candidates = ring.longest * ring.envs - span
    drawn = np.zeros(0, np.int64)
    # Counting takes memory for each step of the ring, and most guesses are valid.
    for _ in range(_GUESSES):
        if candidates < 1:
            break
        guesses = random.integers(candidates, size=2 * count)
        if len(ring) < ring.longest:
            guesses = guesses[ring.holds(guesses + span)]
        if not cross_episodes:
            ends_early = ring.is_last(ring.indices(guesses, length - 1)).any(axis=1)
            guesses = guesses[~ends_early]
        drawn = np.concatenate([drawn, guesses])
        if len(drawn) >= count:
            return drawn[:count]

    kept = ring.window_counts
    kind = length, cross_episodes
    if kind not in kept:
        if len(kept) == _MOST_COUNTS:
            del kept[next(iter(kept))]
        kept[kind] = WindowCounts(ring, length, cross_episodes)
    total = kept[kind].total(ring)
    if not total:
        raise no_window(ring, length, cross_episodes)
    numbers = random.integers(total, size=count - len(drawn))
    return np.concatenate([drawn, kept[kind].positions(ring, numbers)])


def no_window(ring: Ring, length: int, cross_episodes: bool) -> ValueError:
    """The error for a draw from a ring that has no such window."""
    unit = "env" if cross_episodes else "episode"
    message = f"no {unit} in the buffer has {length} steps; it holds {len(ring)} for each env"
    if ring.cuts.any() and not cross_episodes:
        message += ". Unless end_fields is given, an episode is cut wherever next_obs is not the following obs"
    return ValueError(message)


@kernel
def _count_windows(ends: Flags, added: Table, seen: Table, length: int, cross_episodes: bool, before: Table) -> int:
    """Count the windows that end at a step beyond those ``seen``, and give how many are held in all."""
    rows, envs = ends.shape
    size = len(before)
    total = 0
    for env in range(envs):
        oldest = max(added[env] - rows, 0)
        stop = max(added[env] - length + 1, oldest)  # no window begins here or later
        if seen[env] < added[env]:
            first = max(seen[env] - length + 1, oldest)
            run = 0  # steps of one episode, up to this one
            for step in range(first, added[env]):
                run += 1
                start = step - length + 1
                if start >= first:
                    before[(start + 1) % size, env] = before[start % size, env] + (run >= length)
                if ends[step % rows, env] and not cross_episodes:
                    run = 0
            seen[env] = added[env]
        total += before[stop % size, env] - before[oldest % size, env]
    return total


@helper
def _windows_below(before: Table, oldest_rows: Table, starts: Table, env: int, step: int) -> int:
    """How many windows begin in an env's first so many steps that are held."""
    row = oldest_rows[env] + min(step, starts[env])
    if row >= len(before):  # % would take most of the search's time
        row -= len(before)
    return before[row, env] - before[oldest_rows[env], env]


@kernel
def _search_windows(before: Table, oldest_rows: Table, starts: Table, numbers: Table, positions: Positions) -> None:
    """Bisect for the step at which each window begins, and then go along that step's envs.

    :param starts: for each env, how many of its steps are far enough from the newest to begin a window.
    """
    envs = len(starts)
    for i, number in enumerate(numbers):
        low = 0
        high = len(before)
        passed = 0  # the windows that begin before step `low`
        while high - low > 1:
            middle = (low + high) // 2
            below = 0
            for env in range(envs):
                below += _windows_below(before, oldest_rows, starts, env, middle)
            if below <= number:
                low = middle
                passed = below
            else:
                high = middle
        for env in range(envs):
            passed += _windows_below(before, oldest_rows, starts, env, low + 1)
            passed -= _windows_below(before, oldest_rows, starts, env, low)
            if passed > number:
                positions[i] = low * envs + env
                break
