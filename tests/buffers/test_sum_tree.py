"""The sum tree alone, against NumPy's cumulative sum and Python's exact one."""

import math

import numpy as np
import pytest

from sb3buf.buffers.priorities import SumTree


def tree_of(priorities, alpha=1.0, spare=0):
    tree = SumTree(len(priorities) + spare, alpha)
    tree.hold(len(priorities))
    tree.update(np.arange(len(priorities)), np.array(priorities, float))
    return tree


@pytest.mark.parametrize("size", [1, 2, 7, 8, 9, 63, 64, 65, 513, 5000])
def test_a_draw_inverts_the_cumulative_sum(size):
    random = np.random.default_rng(size)
    priorities = random.integers(0, 4, size) ** 2.0  # whole masses, so every sum is exact
    priorities[size // 2] = 9
    tree, masses = tree_of(priorities, 0.5, spare=size % 3), np.sqrt(priorities)
    fractions = (np.arange(masses.sum()) + 0.5) / masses.sum()
    assert tree.draw(fractions).tolist() == np.repeat(np.arange(size), masses.astype(int)).tolist()


def test_rounding_never_leads_to_a_slot_without_mass():
    random = np.random.default_rng(0)
    for _ in range(200):
        priorities = 10 ** random.uniform(-20, 20, 300) * (random.random(300) < 0.1)
        edges = np.cumsum(priorities) / priorities.sum()
        fractions = np.concatenate([[0, 1], edges, np.nextafter(edges, 0), np.nextafter(edges, 2)]).clip(0, 1)
        assert priorities[tree_of(priorities, spare=300).draw(fractions)].all()


def test_ten_million_updates_leave_no_drift():
    """A tree that added differences would keep the rounding errors of the huge priorities, which dwarf the last."""
    size, random = 10_000, np.random.default_rng(0)
    tree, expected = tree_of(np.ones(size), 0.6), np.ones(size)
    for exponent in np.linspace(30, -30, 100):
        slots, priorities = random.integers(size, size=100_000), random.random(100_000) * 10**exponent
        tree.update(slots, priorities)
        expected[slots] = priorities
        assert tree.total == pytest.approx(math.fsum(expected**0.6), rel=1e-14, abs=0)
    tree.update(np.arange(size), expected := expected.clip(max=1e-30))
    masses = expected**0.6
    assert tree.total == pytest.approx(math.fsum(masses), rel=1e-14, abs=0)
    assert tree.draw((np.cumsum(masses) - masses / 2) / masses.sum()).tolist() == list(range(size))
    np.testing.assert_allclose(tree.weights(np.arange(size), 1.0), masses.min() / masses, rtol=1e-14)
