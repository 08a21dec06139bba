"""Drawing the windows of a ring by the priority of their first step."""

import numpy as np

from sb3buf._kernels.jit import Table, kernel
from sb3buf.buffers.priorities import Floats, SumTree, exponent, largest_with, stored_priorities
from sb3buf.buffers.ring import Flags, Indices, Positions, Ring
from sb3buf.buffers.samplers import no_window
from sb3buf.io.states import State
from sb3buf.storage.atomic import atomically

_MOST_TREES = 4


class WindowPriorities:
    """A priority for each slot of a ring. The caller holds the buffer's lock.

    The last steps of an episode begin no window, so they are never drawn and keep their first, large priority. Drawing
    from all steps and rejecting those would soon reject nearly every draw. So each kind of window has its own tree.

    Adding a step does nothing here. Each call first catches up with the ring, and ``largest`` changes only after that.
    """

    def __init__(self, ring: Ring, alpha: float) -> None:
        self.alpha = exponent(alpha, "alpha")
        self.largest = 1.0
        self._ring = ring
        self._priorities = np.zeros(ring.ends.size)
        self._seen = np.zeros(ring.envs, np.int64)  # the ring's ``added``, when this last caught up
        self._trees: dict[tuple[int, bool], _WindowTree] = {}  # by length and cross_episodes, the latest used last
        # This also compiles the kernel, which a save that interrupts another call could not do.
        _renew(self._priorities, ring.added, self._seen, self.largest)

    @property
    def nbytes(self) -> int:
        trees = [tree.masses.nbytes + tree.begins_window.nbytes for tree in list(self._trees.values())]
        return self._priorities.nbytes + sum(trees)

    def draw(
        self, random: np.random.Generator, count: int, length: int, cross_episodes: bool, beta: float
    ) -> tuple[Positions, Floats]:
        """The first positions of ``count`` windows, and their weights."""
        self._catch_up()
        kind = length, cross_episodes
        tree = self._trees.pop(kind, None)
        if tree is None:
            tree = _WindowTree(self._ring, length, cross_episodes)
            tree.weigh(tree.find_windows(np.zeros_like(self._seen)), self._priorities, self.alpha)
            if len(self._trees) == _MOST_TREES:
                del self._trees[next(iter(self._trees))]
        self._trees[kind] = tree
        if not tree.masses.total and not tree.begins_window.any():
            raise no_window(self._ring, length, cross_episodes)
        slots = tree.masses.draw(random.random(count))
        return self._ring.positions(slots), tree.masses.weights(slots, beta)

    def update(self, indices: Indices, priorities: Floats) -> Flags:
        """Set the priorities of those steps that are still held, and say which are; or raise and change nothing."""
        largest = largest_with(indices, priorities, self.largest, self.alpha)
        held = self._ring.still_holds(indices)
        if np.count_nonzero(held) < held.size:
            indices = indices[held]
            priorities = priorities[held]
            largest = priorities.max(initial=self.largest).item()
        self._catch_up()
        atomically(self._assign, self._ring.slots(indices), priorities, largest)
        return held

    def state(self) -> State:
        self._catch_up()
        return {"alpha": self.alpha, "largest_priority": self.largest, "priorities": self._priorities.copy()}

    @classmethod
    def from_state(cls, state: State, ring: Ring) -> "WindowPriorities":
        restored = cls(ring, state["alpha"])
        priorities, largest = stored_priorities(state, ring.ends.size)
        checked = np.append(priorities, largest)
        restored.largest = largest_with(np.arange(len(checked)), checked, 1.0, restored.alpha)
        restored._priorities = priorities
        restored._seen = ring.added.copy()
        return restored

    # The two changes take the trees away meanwhile. So after Ctrl-C, a half-changed tree is built anew.

    def _catch_up(self) -> None:
        """Give the steps that have been added the largest priority so far."""
        seen = self._seen
        added = self._ring.added
        if seen.tobytes() == added.tobytes():
            return
        trees = self._trees
        self._trees = {}
        _renew(self._priorities, added, seen, self.largest)
        for tree in trees.values():
            tree.weigh(tree.find_windows(seen), self._priorities, self.alpha)
        self._seen = added.copy()
        self._trees = trees

    def _assign(self, slots: Table, priorities: Floats, largest: float) -> None:
        trees = self._trees
        self._trees = {}
        self.largest = largest
        self._priorities[slots] = priorities
        for tree in trees.values():
            tree.weigh(slots, self._priorities, self.alpha)
        self._trees = trees


class _WindowTree:
    """A sum tree of masses, in which only the first steps of one kind of window have any."""

    def __init__(self, ring: Ring, length: int, cross_episodes: bool) -> None:
        size = ring.ends.size
        self.masses = SumTree(size, alpha=1)
        self.masses.held = size
        self.begins_window = np.zeros(size, np.bool_)
        self._ring = ring
        self._length = min(int(length), ring.rows + 1)  # which fits in an int64
        self._cross_episodes = bool(cross_episodes)

    def find_windows(self, seen: Table) -> Table:
        """Take in the steps beyond so many of each env, and give the slots whose mass may have changed."""
        ring = self._ring
        # A new step changes its own slot, and that of the window which it completes.
        changed = np.empty(min(2 * sum((ring.added - seen).tolist()), ring.ends.size), np.int64)
        count = _find_windows(
            ring.ends, ring.added, seen, self._length, self._cross_episodes, self.begins_window, changed
        )
        return changed[:count]

    def weigh(self, slots: Table, priorities: Floats, alpha: float) -> None:
        self.masses.update(slots, priorities.take(slots) ** alpha * self.begins_window.take(slots))


@kernel
def _renew(priorities: Floats, added: Table, seen: Table, largest: float) -> None:
    envs = len(added)
    rows = len(priorities) // envs
    for env in range(envs):
        for step in range(max(seen[env], added[env] - rows), added[env]):
            priorities[step % rows * envs + env] = largest


@kernel
def _find_windows(
    ends: Flags, added: Table, seen: Table, length: int, cross_episodes: bool, begins_window: Flags, changed: Table
) -> int:
    """Walk back from each env's newest step, as far as a window may reach a step that is new."""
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
    return count
