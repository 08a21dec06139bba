"""Drawing windows evenly from a ring. A sampler chooses steps, and knows nothing of what those hold."""

import numpy as np

from sb3buf.buffers.ring import Positions, Ring

_GUESSES = 4  # rounds of drawing windows blindly before listing the valid ones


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


def draw_windows(ring: Ring, random: np.random.Generator, count: int, length: int, cross_episodes: bool) -> Positions:
    """The first positions of ``count`` windows, drawn evenly from those that :func:`list_windows` gives."""
    span = (length - 1) * ring.envs
    candidates = ring.longest * ring.envs - span
    drawn = np.zeros(0, np.int64)
    # Listing takes a pass over the whole ring, and most guesses are valid.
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

    windows = list_windows(ring, length, cross_episodes)
    if not len(windows):
        raise no_window(ring, length, cross_episodes)
    return np.concatenate([drawn, random.choice(windows, count - len(drawn))])


def no_window(ring: Ring, length: int, cross_episodes: bool) -> ValueError:
    """The error for a draw from a ring that has no such window."""
    unit = "env" if cross_episodes else "episode"
    message = f"no {unit} in the buffer has {length} steps; it holds {len(ring)} for each env"
    if ring.cuts.any() and not cross_episodes:
        message += ". Unless end_fields is given, an episode is cut wherever next_obs is not the following obs"
    return ValueError(message)
