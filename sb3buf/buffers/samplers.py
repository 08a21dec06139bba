"""Drawing windows from a ring. A *window* is some consecutive steps of one env, and is named by its first index.

A sampler chooses steps, and knows nothing of what those hold. The one for priorities is in ``window_priorities.py``.
"""

import numpy as np

from sb3buf._kernels.jit import Table, kernel
from sb3buf.buffers.priorities import SumTree
from sb3buf.buffers.ring import Flags, Indices, Ring
from sb3buf.io.states import State

Draw = tuple[Indices, dict[str, np.ndarray]]  # some windows, and what a batch's info says about their drawing

_GUESSES = 4  # rounds of drawing windows blindly before building a tree of the valid ones
_MOST_TREES = 4


def list_windows(ring: Ring, length: int, cross_episodes: bool) -> Indices:
    """Every window, in the order of their positions."""
    tree = WindowTree(ring, length, cross_episodes)
    tree.catch_up()
    indices = ring.by_step()
    return indices[tree.begins_window.take(ring.slots(indices))]


class WindowTree(SumTree):
    """A sum tree over a ring's slots, in which only the first steps of one kind of window have any mass.

    :ivar seen: the ring's ``added``, when this last caught up.
    """

    def __init__(self, ring: Ring, length: int, cross_episodes: bool) -> None:
        super().__init__(ring.ends.size, alpha=1)
        self.held = ring.ends.size
        self.begins_window = np.zeros(self.held, np.bool_)
        self.seen = np.zeros(ring.envs, np.int64)
        self._ring = ring
        self._length = int(length)
        self._cross_episodes = bool(cross_episodes)

    def catch_up(self) -> Table:
        """Take in the steps that have been added, and give the slots whose mass may have changed."""
        ring = self._ring
        # A new step changes its own slot, and that of the window which it completes.
        changed = np.empty(min(2 * sum((ring.added - self.seen).tolist()), self.held), np.int64)
        length = min(self._length, ring.rows + 1)  # which fits in an int64
        count = _find_windows(
            ring.ends, ring.added, self.seen, length, self._cross_episodes, self.begins_window, changed
        )
        return changed[:count]

    def draw_slots(self, random: np.random.Generator, count: int) -> Table:
        """The slots at which some windows begin, drawn by their masses."""
        if self.total or self.begins_window.any():
            return self.draw(random.random(count))
        unit = "env" if self._cross_episodes else "episode"
        message = f"no {unit} in the buffer has {self._length} steps; it holds {len(self._ring)} for each env"
        if self._ring.cuts.any() and not self._cross_episodes:
            message += ". Unless end_fields is given, an episode is cut wherever next_obs is not the following obs"
        raise ValueError(message)

    def numbered(self, numbers: Table) -> Indices:
        """Some windows by their numbers, where each has the mass 1. They count round the ring from its oldest row."""
        ring = self._ring
        oldest_slot = int(ring.slots(ring.indices(np.array(0))))
        places = (numbers.ravel() + self.mass_before(oldest_slot)) % self.total
        slots = self.draw((places + 0.5) / self.total)
        return ring.indices_in(slots).reshape(numbers.shape)


class Sampler:
    """Draws windows evenly. The caller holds the buffer's lock."""

    alpha: float | None = None

    def __init__(self, ring: Ring) -> None:
        self._ring = ring
        self._trees: dict[tuple[int, bool], WindowTree] = {}  # by length and cross_episodes, the latest used last

    @property
    def nbytes(self) -> int:
        return sum(tree.nbytes + tree.begins_window.nbytes for tree in list(self._trees.values()))

    def draw(self, random: np.random.Generator, count: int, length: int, cross_episodes: bool, beta: float) -> Draw:
        ring = self._ring
        span = (length - 1) * ring.envs
        candidates = ring.longest * ring.envs - span
        drawn = np.zeros(0, np.int64)
        # A tree takes memory for each step of the ring, and most guesses are valid.
        for _ in range(_GUESSES):
            if candidates < 1:
                break
            guesses = ring.indices(random.integers(candidates, size=2 * count))
            if len(ring) < ring.longest:
                guesses = guesses[ring.has_reached(guesses + span)]
            if not cross_episodes:
                ends_early = ring.is_last(ring.windows(guesses, length - 1)).any(axis=1)
                guesses = guesses[~ends_early]
            drawn = np.concatenate([drawn, guesses])
            if len(drawn) >= count:
                return drawn[:count], {}
        slots = self.tree(length, cross_episodes).draw_slots(random, count)
        return ring.indices_in(slots), {}

    def tree(self, length: int, cross_episodes: bool) -> WindowTree:
        """The tree of one kind of window, up to date. Only adding changes it: an episode ends at its newest step."""
        kind = length, cross_episodes
        # The tree is taken away meanwhile. So after Ctrl-C, a half-changed one is built anew.
        tree = self._trees.pop(kind, None)
        if tree is None:
            tree = WindowTree(self._ring, length, cross_episodes)
        if tree.seen.tobytes() != self._ring.added.tobytes():
            self._weigh(tree, tree.catch_up())
        if len(self._trees) == _MOST_TREES:
            del self._trees[next(iter(self._trees))]
        self._trees[kind] = tree
        return tree

    def state(self) -> State:
        return {}

    def _weigh(self, tree: WindowTree, slots: Table) -> None:
        """Give some slots of a tree their masses."""
        tree.update(slots, tree.begins_window.take(slots).astype(np.float64))


@kernel
def _find_windows(
    ends: Flags, added: Table, seen: Table, length: int, cross_episodes: bool, begins_window: Flags, changed: Table
) -> int:
    """Walk back from each env's newest step, as far as a window may reach a step beyond those ``seen``."""
    rows, envs = ends.shape
    count = 0
    for env in range(envs):
        earliest = max(seen[env] - length + 1, added[env] - rows, 0)
        room = 0  # for a window that begins at the step
        for step in range(added[env] - 1, earliest - 1, -1):
            row = step % rows
            if ends[row, env] and not cross_episodes:
                room = 0
            room += 1
            if step >= seen[env] or room >= length:
                begins_window[row * envs + env] = room >= length
                changed[count] = row * envs + env
                count += 1
        seen[env] = added[env]
    return count
