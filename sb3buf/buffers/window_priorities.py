"""Drawing the windows of a ring by the priority of their first step."""

import numpy as np

from sb3buf._kernels.jit import Table, kernel
from sb3buf.buffers.priorities import Floats, exponent, largest_with, stored_priorities
from sb3buf.buffers.ring import Flags, Indices, Ring
from sb3buf.buffers.samplers import Draw, Sampler, WindowTree
from sb3buf.io.states import State
from sb3buf.storage.atomic import atomically


class PrioritySampler(Sampler):
    """A sampler with a priority for each slot of its ring.

    The last steps of an episode begin no window, so they are never drawn and keep their first, large priority. Drawing
    from all steps and rejecting those would soon reject nearly every draw. So every draw comes from a tree.

    Adding a step does nothing here. Each call first catches up with the ring, and ``largest`` changes only after that.

    :param state: one that has the priorities to start with, or an empty one.
    """

    alpha: float

    def __init__(self, ring: Ring, alpha: float, state: State) -> None:
        super().__init__(ring)
        self.alpha = exponent(alpha, "alpha")
        self.largest = 1.0
        self._priorities = np.zeros(ring.ends.size)
        self._seen = np.zeros(ring.envs, np.int64)  # the ring's ``added``, when this last caught up
        self._catch_up()  # this also compiles the kernel, which a save that interrupts another call could not do
        if state:
            self._priorities, self.largest = stored_priorities(state, ring.ends.size)
            largest_with(np.arange(ring.ends.size), self._priorities, self.largest, self.alpha)  # which checks them

    @property
    def nbytes(self) -> int:
        return super().nbytes + self._priorities.nbytes

    def draw(self, random: np.random.Generator, count: int, length: int, cross_episodes: bool, beta: float) -> Draw:
        self._catch_up()
        tree = self.tree(length, cross_episodes)
        slots = tree.draw_slots(random, count)
        return self._ring.indices_in(slots), {"weights": tree.weights(slots, beta).astype(np.float32)}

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

    def _catch_up(self) -> None:
        _renew(self._priorities, self._ring.added, self._seen, self.largest)

    def _assign(self, slots: Table, priorities: Floats, largest: float) -> None:
        # The trees are taken away meanwhile. So after Ctrl-C, a half-changed one is built anew.
        trees = self._trees
        self._trees = {}
        self.largest = largest
        self._priorities[slots] = priorities
        for tree in trees.values():
            self._weigh(tree, slots)
        self._trees = trees

    def _weigh(self, tree: WindowTree, slots: Table) -> None:
        tree.update(slots, self._priorities.take(slots) ** self.alpha * tree.begins_window.take(slots))


@kernel
def _renew(priorities: Floats, added: Table, seen: Table, largest: float) -> None:
    """Give the steps beyond those ``seen`` the largest priority so far."""
    envs = len(added)
    rows = len(priorities) // envs
    for env in range(envs):
        for step in range(max(seen[env], added[env] - rows), added[env]):
            priorities[step % rows * envs + env] = largest
        seen[env] = added[env]
