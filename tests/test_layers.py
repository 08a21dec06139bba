"""The order of a buffer's bases: no method is shadowed, be it ours or that of a user's parent class."""

import inspect
from itertools import combinations

import numpy as np
import pytest
from interface import CONTRIB
from oracle import ACTIONS, assert_same_epoch, assert_same_samples, box, noise, step, transition
from stable_baselines3.common import buffers as stock

import sb3buf

CLASSES = [getattr(sb3buf, it) for it in (*sb3buf.__all__, *CONTRIB) if it.startswith("Compressed") and "Buffer" in it]
SHAPE = 1, 24, 32


def with_parent(cls):
    parent = next(it for it in cls.__mro__ if not it.__module__.startswith("sb3buf"))
    return type("Both", (cls, type("Mine", (parent,), {})), {})


@pytest.mark.parametrize("cls", CLASSES)
def test_the_order_of_our_bases_is_the_one_that_is_written(cls):
    assert list(cls.__mro__) == type.mro(cls)


@pytest.mark.parametrize("cls", CLASSES)
def test_no_method_of_ours_hides_another_by_accident(cls):
    for earlier, later in combinations(with_parent(cls).__mro__, 2):
        assert not issubclass(later, earlier), f"{later.__name__} comes after its own base"
        if not issubclass(earlier, later) and all(it.__module__.startswith("sb3buf") for it in (earlier, later)):
            for name in vars(earlier).keys() & vars(later).keys():
                method = vars(earlier)[name]
                assert not inspect.isfunction(method) or "super" in method.__code__.co_names, (earlier, later, name)


@pytest.mark.parametrize("kind", ["Replay", "Rollout"])
def test_another_parent_makes_every_tensor(kind):
    class Halving(getattr(stock, f"{kind}Buffer")):
        def to_torch(self, array, copy=True):
            return super().to_torch(array, copy) / 2

    both = type("Both", (getattr(sb3buf, f"Compressed{kind}Buffer"), Halving), {})
    buffers = [it(4, box(SHAPE), ACTIONS, "cpu") for it in (both, Halving)]
    for frame in noise(np.random.default_rng(0), (4, 1, *SHAPE)):
        for buffer in buffers:
            buffer.add(*(transition(frame, frame, 1) if kind == "Replay" else step(frame, 1)))
    (assert_same_samples if kind == "Replay" else assert_same_epoch)(*buffers)
