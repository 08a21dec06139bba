"""The order of a buffer's bases: no method is shadowed, be it ours or that of a user's parent class."""

import inspect
import pickle
from itertools import combinations

import numpy as np
import pytest
from gymnasium import spaces
from oracle import ACTIONS, assert_same_epoch, assert_same_samples, box, noise, step, transition
from public_names import CONTRIB
from sb3_contrib.common.maskable import buffers as maskable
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
            for name in vars(earlier).keys() & vars(later).keys() - {"__annotate_func__"}:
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


@pytest.mark.parametrize("keyed", ["", "Dict"])
def test_a_library_class_may_come_first(keyed):
    theirs, space = getattr(maskable, f"Maskable{keyed}RolloutBuffer"), box(SHAPE)
    both = type("Both", (theirs, getattr(sb3buf, f"Compressed{keyed}RolloutBuffer")), {})
    assert len(set(both.__mro__)) == len(both.__mro__)
    buffers = [it(4, spaces.Dict(image=space) if keyed else space, ACTIONS, "cpu") for it in (both, theirs)]
    for frame in noise(np.random.default_rng(0), (4, 1, *SHAPE)):
        for buffer in buffers:
            buffer.add(*step({"image": frame} if keyed else frame, 1))
    assert buffers[0].memory_report().codec != "plain"
    assert_same_epoch(*buffers)


class WithPrivateNames(stock.ReplayBuffer):
    _arrays = _columns = ("mine",)


class BothNames(sb3buf.CompressedReplayBuffer, WithPrivateNames): ...


def test_a_parents_class_attributes_hide_none_of_ours():
    assert pickle.loads(pickle.dumps(BothNames(4, box(SHAPE), ACTIONS, "cpu"))).observations.shape == (4, 1, *SHAPE)
