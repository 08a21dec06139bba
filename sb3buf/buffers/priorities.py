"""Proportional priorities (Schaul et al., 2016) in a sum tree. Like every sampler, it knows only slots."""

import math
from numbers import Real

import numpy as np

from sb3buf._kernels.jit import Table, kernel
from sb3buf.io.states import State, stored_array
from sb3buf.storage.atomic import atomically

Floats = np.ndarray  # of float64

_FAN = 8  # children of a node: a cache line of sums, and a tree a seventh the size of its leaves
_LOG_OF_HEAVIEST = math.log(1e280)  # no sum of such masses overflows


class SumTree:
    """Draws each of its first ``held`` slots in proportion to its *mass*, which is ``priority ** alpha``.

    Level 0 has the masses, and a node of each further level has the sum and the least positive mass below it. A node is
    always computed afresh from its children, so rounding errors cannot build up. The caller checks slots, and locks.

    :ivar largest: the largest priority so far, which a new slot gets.
    """

    def __init__(self, size: int, alpha: float) -> None:
        self.alpha = exponent(alpha, "alpha")
        self.priorities = np.zeros(size)

        # The levels lie one after another, each in whole groups of siblings. The last is the root alone.
        groups = [math.ceil(size / _FAN)]
        while groups[-1] > 1:
            groups.append(math.ceil(groups[-1] / _FAN))
        self._starts = np.cumsum([0, *groups], dtype=np.int64) * _FAN
        self._sums = np.zeros(self._starts[-1] + 1)
        self._least = np.full(len(self._sums) - self._starts[1], np.inf)  # from level 1 on

        # This also compiles the kernel. A save that interrupts a real update repeats it, and could not compile.
        self._assign(np.zeros(0, np.int64), np.zeros(0), held=0, largest=1.0)

    @property
    def total(self) -> float:
        """The sum of all masses."""
        return self._sums[-1]

    @property
    def nbytes(self) -> int:
        return self.priorities.nbytes + self._sums.nbytes + self._least.nbytes

    def hold(self, count: int) -> None:
        """Draw from the first ``count`` slots. Those that join get the largest priority so far."""
        slots = np.arange(*sorted([self.held, count]))  # those that join or leave
        atomically(self._assign, slots, np.array([self.largest]), count, self.largest)

    def renew(self, start: int, stop: int, priorities: Floats | None = None) -> None:
        """Give the held slots of a range these priorities, or else the largest so far."""
        slots = np.arange(start, min(stop, self.held))
        if priorities is None:
            atomically(self._assign, slots, np.array([self.largest]), self.held, self.largest)
        else:
            self.update(slots, priorities[: len(slots)])

    def update(self, slots: Table, priorities: Floats) -> None:
        """Set float64 priorities, or raise and change nothing. Where a slot is repeated, the last one holds."""
        largest = self.check(slots, priorities)
        atomically(self._assign, slots, priorities, self.held, largest)

    def check(self, slots: Table, priorities: Floats) -> float:
        """Raise if :meth:`update` would. Otherwise return what the largest priority so far would then be."""
        return largest_with(slots, priorities, self.largest, self.alpha)

    def draw(self, fractions: Floats) -> Table:
        """The slot that lies at each fraction, from 0 to 1, of the total mass. That slot always has some mass."""
        total = self.total
        if not total:
            raise ValueError("cannot sample, because every priority is 0. Add a small number to each, such as 1e-6")
        slots = np.zeros(len(fractions), np.int64)
        _descend(self._sums, self._starts, fractions * total, slots)
        return slots

    def weights(self, slots: Table, beta: float) -> Floats:
        """Importance weights, divided by that of the least likely slot that can be drawn."""
        return (self._least[-1] / self._sums.take(slots)) ** beta

    def state(self) -> State:
        priorities = self.priorities[: self.held].copy()
        return {"alpha": self.alpha, "largest_priority": self.largest, "priorities": priorities}

    @classmethod
    def from_state(cls, state: State, size: int, held: int) -> "SumTree":
        priorities, largest = stored_priorities(state, held)
        tree = cls(size, state["alpha"])
        tree.held = held
        tree.largest = largest
        tree.update(np.arange(held), priorities)
        return tree

    def _assign(self, slots: Table, priorities: Floats, held: int, largest: float) -> None:
        """The one change of the tree, which may be repeated. There is a priority for each slot, or one for all."""
        self.held = held
        self.largest = largest
        _set_leaves(self.priorities, self._sums, self._least, self._starts, held, self.alpha, slots, priorities)


def as_priorities(values: np.ndarray, shape: tuple[int, ...], each: str) -> Floats:
    """Priorities as a flat array; or ValueError, unless they have this shape, perhaps with a last axis of length 1."""
    if values.shape not in (shape, (*shape, 1)) or values.dtype.kind == "c":
        raise ValueError(
            f"priorities must be {math.prod(shape)} real numbers of shape {shape}, one for each {each}, "
            f"not {values.dtype} of shape {values.shape}"
        )
    return values.astype(np.float64).ravel()


def largest_with(slots: Table, priorities: Floats, largest: float, alpha: float) -> float:
    """What the largest priority so far becomes with some new ones; or ValueError, if a tree could not hold those."""
    if not len(priorities):
        return largest
    # These two are several times quicker than min and max, and both point at a NaN if there is one.
    for at in (priorities.argmin(), priorities.argmax()):
        priority = float(priorities[at])
        if not 0 <= priority < math.inf:
            raise ValueError(f"priorities must be finite and not negative, but that of index {slots[at]} is {priority}")
    largest = max(priority, largest)
    if alpha * math.log(largest) > _LOG_OF_HEAVIEST:
        raise ValueError(f"a priority of {largest:g} is too large to sum with alpha={alpha:g}")
    return largest


def stored_priorities(state: State, count: int) -> tuple[Floats, float]:
    """The priorities in a state, and the largest so far."""
    priorities = stored_array(state["priorities"], float, (count,), "priorities")
    largest = state["largest_priority"]
    if type(largest) is not float or not 1 <= largest < math.inf or priorities.max(initial=0) > largest:
        raise ValueError(f"the largest priority so far cannot be {largest!r:.40}")
    return priorities, largest


def exponent(value: object, name: str) -> float:
    """A setting such as ``alpha`` or ``gamma`` as a float, if it is finite and not negative."""
    # A float comes first, since the check against Real is slow.
    if not isinstance(value, (float, Real)) or not 0 <= float(value) < math.inf:
        raise ValueError(f"{name} must be a finite number that is not negative, not {value!r:.40}")
    return float(value)


@kernel
def _set_leaves(
    priorities: Floats, sums: Floats, least: Floats, starts: Table, held: int, alpha: float, slots: Table, new: Floats
) -> None:
    """Give some slots new priorities, and compute their ancestors again."""
    for i, slot in enumerate(slots):
        priorities[slot] = new[min(i, len(new) - 1)]
        sums[slot] = priorities[slot] ** alpha if slot < held else 0.0

    # Going a level at a time lets the processor wait for many cache lines at once.
    leaves = starts[1]
    for level in range(1, len(starts)):
        slots_per_node = _FAN**level
        previous = -1
        for slot in slots:
            node = slot // slots_per_node
            if node == previous:
                continue
            previous = node
            first_child = starts[level - 1] + node * _FAN
            total = 0.0
            lightest = np.inf
            for child in range(first_child, first_child + _FAN):
                total += sums[child]
                if level > 1:
                    lightest = min(lightest, least[child - leaves])
                elif sums[child] > 0:
                    lightest = min(lightest, sums[child])
            sums[starts[level] + node] = total
            least[starts[level] + node - leaves] = lightest


@kernel
def _descend(sums: Floats, starts: Table, targets: Floats, nodes: Table) -> None:
    """From the root, take the last child that has mass and begins at or before the target, however sums round."""
    for level in range(len(starts) - 2, -1, -1):
        for i in range(len(nodes)):
            first_child = nodes[i] * _FAN
            chosen = first_child
            mass_before_chosen = mass_so_far = 0.0
            for child in range(first_child, first_child + _FAN):
                mass = sums[starts[level] + child]
                if (mass > 0) & (mass_so_far <= targets[i]):  # `and` would be a branch, and hard to predict
                    chosen = child
                    mass_before_chosen = mass_so_far
                mass_so_far += mass
            nodes[i] = chosen
            targets[i] -= mass_before_chosen
