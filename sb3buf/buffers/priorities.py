"""Proportional priorities (Schaul et al., 2016) in a sum tree. Like every sampler, it knows only slots."""

import math
from numbers import Real
from typing import Any

import numpy as np

from sb3buf._kernels.jit import helper, kernel
from sb3buf.io.states import stored_array
from sb3buf.storage.atomic import finish

_FAN = 8  # children of a node: a cache line of sums, and a tree a seventh the size of its leaves
_HEAVIEST = 1e280  # no sum of such masses overflows


class SumTree:
    """Draws each of its first ``held`` slots in proportion to its *mass*, which is ``priority ** alpha``.

    Level 0 has the masses, and a node of each further level has the sum and the least positive mass below it. A node is
    always computed afresh from its children, so rounding errors cannot build up. The caller checks slots, and locks.
    """

    def __init__(self, size: int, alpha: float) -> None:
        self.alpha, self.held, self.largest = exponent(alpha, "alpha"), 0, 1.0
        groups = [math.ceil(size / _FAN)]
        while groups[-1] > 1:
            groups.append(math.ceil(groups[-1] / _FAN))
        self._starts = np.cumsum([0, *groups], dtype=np.int64) * _FAN  # of each level; the last is the root alone
        self.priorities = np.zeros(size)
        self._sums = np.zeros(self._starts[-1] + 1)
        self._least = np.full(len(self._sums) - self._starts[1], np.inf)  # from level 1 on
        # This compiles the kernel. A save that interrupts a real update repeats it, and could not.
        self._assign(np.arange(0, dtype=np.int64), np.zeros(0), self.held, self.largest)

    @property
    def total(self) -> float:
        return float(self._sums[-1])

    def hold(self, count: int) -> None:
        """Draw from the first ``count`` slots. Those that join get the largest priority so far."""
        held = self.held  # once, for a save that interrupts this call holds them too
        if count != held:
            slots = np.arange(min(count, held), max(count, held))
            finish(self._assign, slots, np.array([self.largest * (count > held)]), count, self.largest)

    def renew(self, start: int, stop: int, priorities: np.ndarray | None = None) -> None:
        """Give the held slots of a range these priorities, or else the largest so far."""
        slots = np.arange(start, min(stop, self.held))
        if priorities is None:
            finish(self._assign, slots, np.array([self.largest]), self.held, self.largest)
        else:
            self.update(slots, priorities[: len(slots)])

    def update(self, slots: np.ndarray, priorities: np.ndarray) -> None:
        """Set float64 priorities, or raise and change nothing. Where a slot is repeated, the last one holds."""
        finish(self._assign, slots, priorities, self.held, self.check(slots, priorities))

    def check(self, slots: np.ndarray, priorities: np.ndarray) -> float:
        """Raise if ``update`` would. Otherwise return what the largest priority so far would then be."""
        largest = float(priorities.max(initial=self.largest))
        if not priorities.min(initial=0) >= 0 or largest == math.inf:
            at = np.flatnonzero(~((priorities >= 0) & np.isfinite(priorities)))[0]
            raise ValueError(
                f"priorities must be finite and not negative, but that of index {slots[at]} is {priorities[at]}"
            )
        if self.alpha * math.log(largest) > math.log(_HEAVIEST):
            raise ValueError(f"a priority of {largest:g} is too large to sum with alpha={self.alpha:g}")
        return largest

    def draw(self, fractions: np.ndarray) -> np.ndarray:
        """The slot that lies at each fraction, from 0 to 1, of the total mass. It always has some mass."""
        if not self.total:
            raise ValueError("cannot sample, because every priority is 0. Add a small number to each, such as 1e-6")
        slots = np.zeros(len(fractions), np.int64)
        _descend(self._sums, self._starts, fractions * self.total, slots)
        return slots

    def weights(self, slots: np.ndarray, beta: float) -> np.ndarray:
        """Importance weights, as a share of that of the least likely slot that can be drawn."""
        return (self._least[-1] / self._sums.take(slots)) ** beta

    def state(self) -> dict[str, Any]:
        priorities = self.priorities[: self.held].copy()
        return {"alpha": self.alpha, "largest_priority": self.largest, "priorities": priorities}

    @classmethod
    def from_state(cls, state: dict[str, Any], size: int, held: int) -> "SumTree":
        priorities, largest = stored_array(state["priorities"], float, (held,), "priorities"), state["largest_priority"]
        if type(largest) is not float or not 1 <= largest < math.inf or priorities.max(initial=0) > largest:
            raise ValueError(f"the largest priority so far cannot be {largest!r:.40}")
        tree = cls(size, state["alpha"])
        tree.held, tree.largest = held, largest
        tree.update(np.arange(held), priorities)
        return tree

    def _assign(self, slots: np.ndarray, priorities: np.ndarray, held: int, largest: float) -> None:
        self.held, self.largest = held, largest
        _set_leaves(self.priorities, self._sums, self._least, self._starts, held, self.alpha, slots, priorities)


def exponent(value: Any, name: str) -> float:
    if not isinstance(value, Real) or not 0 <= float(value) < math.inf:
        raise ValueError(f"{name} must be a finite number that is not negative, not {value!r:.40}")
    return float(value)


@kernel
def _set_leaves(
    priorities: Any, sums: Any, least: Any, starts: Any, held: int, alpha: float, slots: Any, values: Any
) -> None:
    """There is a value for each slot, or one for all."""
    for i in range(len(slots)):
        priorities[slots[i]] = value = values[min(i, len(values) - 1)]
        sums[slots[i]] = value**alpha if slots[i] < held else 0.0
    _recompute(sums, least, starts, slots)


@helper
def _recompute(sums: Any, least: Any, starts: Any, slots: Any) -> None:
    """The ancestors of some slots. Going a level at a time lets the processor wait for many cache lines at once."""
    leaves, span = starts[1], 1
    for level in range(1, len(starts)):
        span, previous = span * _FAN, -1
        for slot in slots:
            node = slot // span
            if node == previous:
                continue
            previous, first, total, lightest = node, starts[level - 1] + node * _FAN, 0.0, np.inf
            for child in range(first, first + _FAN):
                total += sums[child]
                if level > 1:
                    lightest = min(lightest, least[child - leaves])
                else:
                    lightest = min(lightest, sums[child] if sums[child] > 0 else np.inf)
            sums[starts[level] + node], least[starts[level] + node - leaves] = total, lightest


@kernel
def _descend(sums: Any, starts: Any, targets: Any, nodes: Any) -> None:
    """From the root, take the last child that has mass and begins at or before the target, however sums round."""
    for level in range(len(starts) - 2, -1, -1):
        for i in range(len(nodes)):
            first, chosen, passed, begins = nodes[i] * _FAN, 0, 0.0, 0.0
            for child in range(_FAN):
                mass = sums[starts[level] + first + child]
                if (mass > 0) & (begins <= targets[i]):
                    chosen, passed = child, begins
                begins += mass
            nodes[i], targets[i] = first + chosen, targets[i] - passed
