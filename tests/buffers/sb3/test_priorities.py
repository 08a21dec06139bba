"""The prioritized buffer, against the paper's formulas in NumPy."""

import copy
import pickle
import sys

import numpy as np
import pytest
import samples
import torch as th
from oracle import ACTIONS, assert_same, box, noise, transition
from stable_baselines3.common.buffers import ReplayBuffer
from test_threads import SPACE, assert_whole, is_open_to_other_threads, meanwhile, numbered

import sb3buf
from benchmarks.cliffwalk import updates_needed
from sb3buf import CompressedPrioritizedReplayBuffer, FormatError
from sb3buf.io import container

VECTOR = box((2,), np.float32)


def add(buffer, steps=1):
    obs = np.zeros((buffer.n_envs, 2), np.float32)
    for _ in range(steps):
        buffer.add(*transition(obs, obs, buffer.n_envs))


def holding(priorities, size=12, n_envs=2, **arguments):
    buffer = CompressedPrioritizedReplayBuffer(size, VECTOR, ACTIONS, "cpu", n_envs, **arguments)
    add(buffer, len(priorities) // n_envs)
    buffer.update_priorities(np.arange(len(priorities)), priorities)
    return buffer


def assert_draws_follow(buffer, priorities, alpha=0.6, draws=20_000):
    """Pearson's test, six deviations out; and each weight as the paper defines it."""
    assert buffer.priorities.tolist() == list(priorities)
    chances = np.array(priorities, float) ** alpha / np.sum(np.array(priorities, float) ** alpha)
    np.random.seed(0)
    batch = buffer.sample(draws, beta=0.7)
    counts, possible = np.bincount(batch.indices, minlength=len(chances)), chances > 0
    assert len(counts) == len(chances) and not counts[~possible].any()
    expected, freedom = draws * chances[possible], possible.sum() - 1
    assert np.sum((counts[possible] - expected) ** 2 / expected) <= freedom + 6 * np.sqrt(2 * freedom)
    weights = (len(chances) * chances[batch.indices]) ** -0.7 / np.max((len(chances) * chances[possible]) ** -0.7)
    th.testing.assert_close(batch.weights, th.tensor(weights, dtype=th.float32)[:, None], rtol=1e-6, atol=0)


@pytest.mark.parametrize("alpha", [0, 0.6, 1, 2])
def test_draws_follow_the_distribution(alpha):
    priorities = np.random.default_rng(0).uniform(0.2, 3, 999) * (np.arange(999) % 10 > 0)
    assert_draws_follow(holding(priorities, 1500, 3, alpha=alpha), priorities, alpha, draws=1_000_000)


def test_weights_are_scaled_by_the_buffer_and_not_by_the_batch():
    batch = holding([1e-12, 0, 1, 1], alpha=1).sample(8, beta=0.25)
    assert batch.weights.flatten().tolist() == pytest.approx([1e-3] * 8)


def test_new_transitions_get_the_largest_priority_so_far_until_a_reset():
    buffer = holding([0.5, 0.25], size=6)
    add(buffer)
    assert_draws_follow(buffer, [0.5, 0.25, 1, 1])
    buffer.update_priorities([1, 3, 1], [7, 3, 2])
    add(buffer, 2)
    assert_draws_follow(buffer, [7, 7, 1, 3, 7, 7])
    buffer.reset()
    with pytest.raises(ValueError, match="empty"):
        buffer.sample(1)
    add(buffer)
    assert_draws_follow(buffer, [1, 1])


def test_priorities_come_as_arrays_tensors_or_lists():
    errors = th.tensor([[3.0], [0.5]], requires_grad=True)
    for indices, priorities in [
        (th.tensor([2, 0]), errors),
        (np.array([[2], [0]], np.int32), errors.bfloat16()),
        ([2, 0], np.array([3, 9, 0.5], np.float16)[::2]),
    ]:
        buffer = holding([1, 1, 1, 1])
        buffer.update_priorities(indices, priorities)
        buffer.update_priorities([], [])
        assert_draws_follow(buffer, [0.5, 1, 3, 1])
    with pytest.raises(ValueError, match="read-only"):
        buffer.priorities[0] = 2


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda it: it.update_priorities([0, 1], [9, np.nan]), ValueError, "that of index 1 is nan"),
        (lambda it: it.update_priorities([0, 3], th.tensor([9, -0.5])), ValueError, "that of index 3 is -0.5"),
        (lambda it: it.update_priorities([0, 1], [9, np.inf]), ValueError, "that of index 1 is inf"),
        (lambda it: it.update_priorities([0, 1], [9, 1e308]), ValueError, "too large"),
        (lambda it: it.update_priorities([0, 1], [9]), ValueError, "2 real numbers"),
        (lambda it: it.update_priorities([0, 1], np.ones((2, 2))), ValueError, r"shape \(2, 2\)"),
        (lambda it: it.update_priorities([0], [1j]), ValueError, "real numbers"),
        (lambda it: it.update_priorities([0, 4], [9, 9]), IndexError, "index 4 is not among"),
        (lambda it: it.update_priorities([0, -1], [9, 9]), IndexError, "index -1 is not among"),
        (lambda it: it.sample(2, beta=-1), ValueError, "beta must be"),
        (lambda it: it.sample(2, 0.4), TypeError, "beta=0.4"),
        (lambda it: setattr(it, "alpha", np.nan), ValueError, "alpha must be"),
        (lambda it: setattr(it, "alpha", 900), ValueError, "too large"),
        (lambda it: it.add(*transition(np.zeros((2, 3)), np.zeros((2, 3)), 2)), ValueError, "shape"),
    ],
)
def test_a_refused_call_names_its_cause_and_changes_nothing(call, error, message):
    buffer = holding([1, 2, 3, 4], alpha=1)
    with pytest.raises(error, match=message):
        call(buffer)
    add(buffer)
    assert_draws_follow(buffer, [1, 2, 3, 4, 4, 4], alpha=1)


def test_nothing_can_be_drawn_where_every_priority_is_zero():
    with pytest.raises(ValueError, match="every priority is 0"):
        holding([0, 0]).sample(1)


def test_a_new_alpha_applies_to_the_priorities_that_are_held():
    buffer = holding([0, 2, 3, 4], alpha=0, optimize_memory_usage=True)
    buffer.alpha = 1
    assert_draws_follow(buffer, [0, 2, 3, 4], alpha=1)


def test_a_step_that_max_bytes_refuses_keeps_the_priority_it_would_replace():
    buffer = CompressedPrioritizedReplayBuffer(4, box((1, 200, 200)), ACTIONS, "cpu")
    for _ in range(4):
        buffer.add(*transition(*np.zeros((2, 1, 1, 200, 200), np.uint8), 1))
    buffer.update_priorities(range(4), [1, 2, 3, 4])
    buffer.max_bytes = buffer.observation_nbytes
    with pytest.raises(sb3buf.MemoryLimitError):
        buffer.add(*transition(*noise(np.random.default_rng(0), (2, 1, 1, 200, 200)), 1))
    assert buffer.priorities.tolist() == [1, 2, 3, 4]


def resize_arrays(buffer, rows):
    for name in ("observations", "next_observations", "actions", "rewards", "dones", "timeouts"):
        array = getattr(buffer, name)
        setattr(buffer, name, np.resize(array, (rows, *array.shape[1:])))
    buffer.buffer_size = rows


@pytest.mark.parametrize(
    ("edit", "adds", "expected"),
    [
        (lambda it: setattr(it, "pos", 1), 0, [1, 2]),
        (lambda it: setattr(it, "pos", 1), 1, [1, 2, 6, 6]),
        (lambda it: setattr(it, "full", True), 0, [1, 2, 3, 4, 5, 6, 6, 6, 6, 6]),
        (lambda it: setattr(it, "buffer_size", 4), 2, [6, 6, 3, 4, 5, 6, 6, 6]),
        (lambda it: vars(it).update(buffer_size=2, full=True), 1, [1, 2, 3, 4]),
        (lambda it: setattr(it, "n_envs", 1), 0, [1, 3, 5]),
        (lambda it: resize_arrays(it, 40), 4, [1, 2, 3, 4, 5, 6] + [6] * 8),
        (lambda it: (resize_arrays(it, 2), vars(it).update(pos=1, full=True)), 1, [1, 2, 6, 6]),
    ],
)
def test_priorities_follow_edits_of_sb3s_attributes(edit, adds, expected):
    buffer = holding([1, 2, 3, 4, 5, 6], size=10)
    edit(buffer)
    add(buffer, adds)
    for each in (pickle.loads(pickle.dumps(buffer)), buffer):
        assert_draws_follow(each, expected)


def test_the_transitions_of_envs_that_come_back_get_the_largest_priority():
    buffer = holding([1, 2, 3, 4, 5, 6], size=10)
    buffer.n_envs = 1
    assert_draws_follow(buffer, [1, 3, 5])
    buffer.n_envs = 2
    assert_draws_follow(buffer, [1, 6, 3, 6, 5, 6])


@pytest.mark.parametrize(("option", "divisor"), [({"normalize_images": True}, 255), ({"output_dtype": "float"}, 1)])
def test_a_batch_is_scaled_as_asked(option, divisor):
    frames = noise(np.random.default_rng(0), (7, 1, 1, 30, 30))
    buffer = CompressedPrioritizedReplayBuffer(6, box((1, 30, 30)), ACTIONS, "cpu", **option)
    for time in range(6):
        buffer.add(*transition(frames[time], frames[time + 1], 1))
    np.random.seed(0)
    batch, scaled = buffer.sample(9), frames[:, 0].astype(np.float32) / np.float32(divisor)
    assert_same(batch.observations.numpy(), scaled[batch.indices])
    assert_same(batch.next_observations.numpy(), scaled[batch.indices + 1])


def test_a_class_of_sb3s_that_resets_while_it_is_built_can_be_mixed_in():
    class Mine(ReplayBuffer):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)
            self.reset()

    buffer = type("Both", (CompressedPrioritizedReplayBuffer, Mine), {})(4, VECTOR, ACTIONS, "cpu", alpha=1)
    add(buffer, 2)
    buffer.update_priorities([0], [5])
    assert_draws_follow(buffer, [5, 1], alpha=1)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", samples.PRIORITIZED)
def test_copies_files_and_fixtures_keep_priorities_and_draw_alike(name, tmp_path):
    original = samples.build(name)
    sb3buf.save(original, tmp_path / "file")
    copies = [copy.deepcopy(original), sb3buf.load(tmp_path / "file", mmap=True)]
    copies += [
        sb3buf.load(samples.fixture(f"{name}.sb3buf")),
        pickle.loads(samples.fixture(f"{name}.pkl").read_bytes()),
    ]
    batches = []
    for buffer in (original, *copies):
        samples.replay(name, [14], buffer)
        # Step t gave its second env t / 4, and the first the largest so far; rows 0 to 4 have been overwritten.
        steps = [10, 11, 12, 13, 14, 5, 6, 7, 8, 9]
        assert_draws_follow(buffer, [it for t in steps for it in (max((t - 1) / 4, 1), t / 4)], 0.5, draws=500)
        batches.append(buffer.sample(30))
    for batch in batches[1:]:
        assert_same(batch, batches[0])


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        ({"priorities": np.array([1, np.nan])}, "index 1 is nan"),
        ({"priorities": np.array([-1.0, 1])}, "index 0 is -1"),
        ({"priorities": np.array([1, np.inf])}, "largest priority"),
        ({"priorities": np.ones(13)}, r"should be float64 \(2,\)"),
        ({"priorities": np.ones(2, np.int64)}, "should be float64"),
        ({"priorities": None}, "should be float64"),
        ({"largest_priority": 1.5}, "largest priority"),
        ({"largest_priority": "2"}, "largest priority"),
        ({"largest_priority": 1e308, "alpha": 1}, "too large"),
        ({"alpha": -1}, "alpha must be"),
        ({"alpha": None}, "alpha must be"),
    ],
)
def test_damaged_priorities_are_refused(damage, message, tmp_path):
    state = holding([1, 2]).__getstate__() | damage
    container.write(state, tmp_path / "file")
    with pytest.raises(FormatError, match=message):
        sb3buf.load(tmp_path / "file")


CONTAINERS = {
    "itself": lambda indices: indices,
    "a tensor": th.as_tensor,
    "a list": lambda indices: indices.tolist(),
    "a column of int32": lambda indices: np.array(indices, np.int32)[:, None],
    "a pickle": lambda indices: pickle.loads(pickle.dumps(indices)),
    "a slice": lambda indices: indices[:400],
    "a choice": lambda indices: indices[np.arange(len(indices)) % 5 > 0],
}


@pytest.mark.parametrize("container", CONTAINERS)
def test_an_update_skips_what_was_overwritten_since_its_batch_was_drawn(container):
    buffer = holding([1, 2, 3, 4, 5, 6], size=6)
    early = CONTAINERS[container](buffer.sample(500).indices)
    add(buffer)
    late = CONTAINERS[container](buffer.sample(500).indices)
    add(buffer)
    buffer.update_priorities(early, np.full(len(early), 0.5))
    assert buffer.priorities.tolist() == [6, 6, 6, 6, 0.5, 0.5]
    buffer.update_priorities(late, np.full(len(late), 0.25))
    assert buffer.priorities.tolist() == [0.25, 0.25, 6, 6, 0.25, 0.25]
    buffer.update_priorities([2], [3])  # no batch's indices, so they mean what is there now
    assert buffer.priorities[2] == 3


def test_a_batchs_indices_behave_as_a_plain_array():
    indices = holding([1, 2, 3, 4]).sample(5).indices
    for use in (repr, np.max, np.unique, lambda array: array // 2, lambda array: array[0], lambda array: array.sum()):
        assert repr(use(indices)) == repr(use(np.array(indices)))
    assert type(indices.max()) is np.int64 and type(indices > 0) is np.ndarray


def test_batches_that_get_no_update_are_not_remembered_without_end():
    buffer = holding([1, 2, 3, 4, 5, 6])
    for _ in range(300):
        buffer.sample(20)
    assert len(buffer._awaited) == 256


def test_one_thread_adds_while_another_draws_updates_and_pickles():
    buffer = CompressedPrioritizedReplayBuffer(16, SPACE, ACTIONS, "cpu", 2, alpha=1)

    def act(number):
        if number % 50 == 0:
            with buffer._fields.lock:  # so that it is never empty
                buffer.reset()
                act(number + 1)
        buffer.add(*transition(numbered(number), numbered(number + 1), 2, reward=number))

    with meanwhile(act):
        for turn in range(300):
            batch = (pickle.loads(pickle.dumps(buffer)) if turn % 5 == 0 else buffer).sample(16)
            assert_whole(batch)
            assert batch.weights.min() > 0 and batch.weights.max() <= 1
            buffer.update_priorities([0, 1], [1 + turn % 3, 2])
    assert_draws_follow(buffer, buffer.priorities, alpha=1, draws=2000)


def test_no_thread_gets_in_between_a_new_transition_and_its_priority():
    """It would draw the new one by the priority of the one that it replaced."""
    buffer, seen = holding([1, 2, 3, 4], size=4), set()
    rewards = buffer.rewards

    def look(frame, event, argument):
        if is_open_to_other_threads(buffer):
            seen.add((rewards[0, 0].item(), buffer.priorities[0].item()))

    obs, before = np.zeros((2, 2), np.float32), sys.getprofile()
    sys.setprofile(look)  # at every call and return
    try:
        buffer.add(*transition(obs, obs, 2, reward=9))
    finally:
        sys.setprofile(before)
    assert seen == {(0, 1), (9, 4)}


@pytest.mark.slow
def test_the_blind_cliffwalk_takes_far_fewer_updates_with_priorities():
    uniform, prioritized = (np.median([updates_needed(9, it, seed) for seed in range(3)]) for it in (False, True))
    assert uniform > 5 * prioritized


def test_add_takes_a_priority_for_all_envs_or_for_each():
    buffer, step = holding([1, 2], size=6), transition(*np.zeros((2, 2, 2), np.float32), 2)
    buffer.add(*step, priority=0.5)
    buffer.add(*step, priority=th.tensor([[7.0], [0.0]]))
    assert_draws_follow(buffer, [1, 2, 0.5, 0.5, 7, 0])
    buffer.add(*step)
    buffer.add(*step, priority=[3, 4])
    assert_draws_follow(buffer, [7, 7, 3, 4, 7, 0])


@pytest.mark.parametrize("priority", [-1, np.nan, [1, np.inf], [1, 2, 3], [1], "high", 1j])
def test_a_step_with_a_bad_priority_is_not_added(priority):
    buffer = holding([1, 2])
    with pytest.raises(ValueError, match="priorit"):
        buffer.add(*transition(*np.zeros((2, 2, 2), np.float32), 2), priority=priority)
    assert buffer.pos == 1 and buffer.priorities.tolist() == [1, 2]


@pytest.mark.parametrize(
    ("adds", "expected"),
    [(0, [9] * 6), (1, [9] * 6 + [6, 6]), (2, [6, 6, 9, 9, 9, 9, 6, 6]), (4, [6] * 8), (8, [6] * 8)],
)
def test_a_stamp_keeps_an_update_from_the_transitions_that_came_later(adds, expected):
    buffer = holding([1, 2, 3, 4, 5, 6], size=8)
    batch, stamp = buffer.sample(500, return_stamp=True)
    add(buffer, adds)
    buffer.alpha = 0.5
    buffer.update_priorities(np.tile(np.array(batch.indices), 2), np.full(1000, 9), stamp=stamp)
    assert buffer.priorities.tolist() == expected
    add(buffer)
    assert buffer.priorities[2 * (buffer.pos - 1)] == max(expected)  # one that was skipped is not the largest so far


def test_a_stamp_skips_what_was_reset_or_copied_and_still_refuses_bad_input():
    buffer = holding([1, 2, 3, 4])
    _, stamp = buffer.sample(1, return_stamp=True)
    twin = copy.deepcopy(buffer)
    buffer.reset()
    add(buffer)
    for each, expected in [(buffer, [1, 1]), (twin, [1, 2, 3, 4])]:
        each.update_priorities([0, 3], [9, 9], stamp=stamp)
        assert each.priorities.tolist() == expected
    with pytest.raises(ValueError, match="finite"):
        buffer.update_priorities([3], [np.nan], stamp=stamp)
    with pytest.raises(IndexError):
        buffer.update_priorities([12], [1], stamp=stamp)
    with pytest.raises(ValueError, match="return_stamp"):
        buffer.update_priorities([0], [1], stamp=True)
