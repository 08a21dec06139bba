"""A job that is being pre-empted saves in a signal's handler. The simulation tries that at each line of each call."""

import copy
import itertools
import pickle
import signal
import sys
from collections import Counter

import numpy as np
import pytest
from disk_support import quick_folder
from oracle import ACTIONS, assert_same, box, is_same, noise, run_python, step, transition
from stable_baselines3 import DQN
from toys import Pixels

import sb3buf
from sb3buf._kernels.cache import KernelCache
from sb3buf.storage import inputs

SPACE = box((1, 30, 30))


@pytest.fixture
def folder():
    with quick_folder() as path:
        yield path


def signalled_at(number, work, handler):
    """Do some work, with a real signal at one of its calls or returns. Gives the handler's result in a list, if any."""
    results = []

    def count_down(*_):
        nonlocal number
        number -= 1
        if not number:
            signal.raise_signal(signal.SIGTERM)

    earlier = signal.signal(signal.SIGTERM, lambda *_: results.append(handler()))
    sys.setprofile(count_down)
    try:
        work()
    finally:
        sys.setprofile(None)
        signal.signal(signal.SIGTERM, earlier)
    return results


def contents(buffer):
    names = "observations", "next_observations", "actions", "rewards", "dones", "timeouts", "pos", "full"
    return {name: np.array(getattr(buffer, name)) for name in names}


@pytest.mark.parametrize("on_disk", [False, True])
def test_save_replay_buffer_gives_the_buffer_before_an_add_or_after_it(on_disk, folder):
    options = {"compression_method": "zstd", "directory": folder / "frames" if on_disk else None}
    model = sb3buf.compressed(DQN, **options)("MlpPolicy", Pixels(), buffer_size=4, learning_starts=99, device="cpu")
    buffer = model.learn(8).replay_buffer
    random = np.random.default_rng(0)
    saved_after = set()

    def checkpoint():
        model.save_replay_buffer(folder / "replay")
        return contents(sb3buf.load(folder / "replay.pkl"))

    for number in range(1, 1000, 5):  # adds differ in length, so the signal may come too late for one
        obs, next_obs = noise(random, (2, 1, *buffer.obs_shape))
        arguments = transition(obs, next_obs, 1, reward=number)
        before = contents(buffer)
        found = signalled_at(number, lambda arguments=arguments: buffer.add(*arguments), checkpoint)
        assert buffer.pos == number % 4 and buffer.rewards[buffer.pos - 1] == number
        for saved in found:
            saved_after.add(is_same(saved, contents(buffer)))
            assert is_same(saved, before) or is_same(saved, contents(buffer)), number
    assert saved_after == {False, True}


def test_a_save_while_an_array_is_being_adopted_leaves_its_size_right():
    def report_with_signal(number):
        buffer = sb3buf.CompressedRolloutBuffer(4, SPACE, ACTIONS, "cpu", n_envs=2)
        buffer.observations = sb3buf.CompressedArray((4, 2, *SPACE.shape), np.uint8, compression_method="tiles")
        buffer.observations[0] = 1  # which leaves an open tail for each env, and an open dictionary
        saved = signalled_at(number, buffer.memory_report, lambda: pickle.dumps(buffer))
        return saved, buffer.observation_nbytes

    _, undisturbed = report_with_signal(0)
    for number in itertools.count(1):
        saved, nbytes = report_with_signal(number)
        assert nbytes == undisturbed, number
        if not saved:
            break
    assert number > 100


def saved_at_line(number, work, buffer):
    """Do some work, and save the buffer at one of our lines. Gives the number of lines that the work passed."""
    lines = 0

    def trace(frame, event, _):
        nonlocal lines
        if event == "line" and frame.f_globals["__name__"].startswith("sb3buf."):
            lines += 1
            if lines == number:
                pickle.dumps(buffer)
        return trace

    sys.settrace(trace)
    try:
        work()
    finally:
        sys.settrace(None)
    return lines


def test_a_save_at_any_line_of_a_rollouts_reset_leaves_it_whole():
    """The simulation strikes only some of the lines in each run, and this strikes all."""
    frames = noise(np.random.default_rng(0), (2, *SPACE.shape))

    def reset_with_save(number):
        buffer = sb3buf.CompressedRolloutBuffer(2, SPACE, ACTIONS, "cpu", n_envs=2, compression_method="zstd")
        buffer.add(*step(frames, 2))
        lines = saved_at_line(number, buffer.reset, buffer)
        assert not buffer.observations[:].any(), number
        buffer.add(*step(frames, 2))
        assert_same(buffer.observations[0], frames)
        return lines

    count = reset_with_save(0)
    assert count > 200
    for number in range(1, count + 1):
        reset_with_save(number)


def test_a_save_may_adopt_an_array_at_any_line_of_its_measuring():
    def measure_with_save(number):
        buffer = sb3buf.CompressedRolloutBuffer(2, SPACE, ACTIONS, "cpu", n_envs=2)
        array = sb3buf.CompressedArray((2, 2, *SPACE.shape), compression_method="zstd")
        array[0] = 1
        buffer.observations = array
        sizes = []
        lines = saved_at_line(number, lambda: sizes.append(array.nbytes), buffer)
        assert sizes[0] > 0
        return lines

    count = measure_with_save(0)
    assert count > 10
    for number in range(1, count + 1):
        measure_with_save(number)


def test_a_second_signal_may_interrupt_the_handler_of_the_first():
    array = sb3buf.CompressedArray.from_array(np.ones((3, 2, 30), np.uint8), compression_method="none")
    commit, rows_written, seen = array.store.commit, [], []

    def commit_and_save(row, *arguments):
        commit(row, *arguments)
        rows_written.append(row)
        for number in range(1, 1000 if row == 1 else 0):
            first = []
            second = signalled_at(number, lambda first=first: first.append(pickle.dumps(array)), array.__getstate__)
            if not second:
                break
            twin = sb3buf.CompressedArray.__new__(sb3buf.CompressedArray)
            twin.__setstate__(second[0])
            seen.extend([twin.max(), pickle.loads(first[0]).max()])

    array.store.commit = commit_and_save
    array[:] = 2
    assert rows_written == [0, 1, 2] and set(seen) == {1}
    assert_same(array[:], np.full(array.shape, 2, np.uint8))


def test_a_second_ctrl_c_does_not_cut_the_undoing_of_a_write_short(monkeypatch):
    array = sb3buf.CompressedArray.from_array(np.ones((4, 2, 30), np.uint8), compression_method="none")
    monkeypatch.setattr(inputs, "_PIECE_BYTES", 1)  # so that each row is undone by itself
    calls = Counter()

    def interrupted(owner, name, numbers):
        real = getattr(owner, name)

        def call(*arguments, **options):
            calls[name] += not options  # the recount that only compiles has one
            if calls[name] in numbers:
                raise KeyboardInterrupt
            return real(*arguments, **options)

        monkeypatch.setattr(owner, name, call)

    interrupted(array.store, "commit", [4])
    interrupted(array.store.index, "recount", [1, 2])
    with pytest.raises(KeyboardInterrupt):
        array[:] = 2
    assert calls["recount"] == 3
    assert_same(array[:], np.ones(array.shape, np.uint8))


def save_during_each_first_use_of_a_kernel():
    """numba cannot compile a kernel from within its own compilation, so mending a change must need no new one."""
    buffers, load, loading = [], KernelCache.load_overload, []

    def save_and_load(cache, *arguments):
        assert not loading, f"a save needed {cache._name} while {loading[0]} was being compiled"
        loading.append(cache._name)
        pickle.dumps(buffers)
        loading.clear()
        return load(cache, *arguments)

    KernelCache.load_overload = save_and_load
    frames = np.ones((2, *SPACE.shape), np.uint8)
    buffers.append(sb3buf.CompressedPrioritizedReplayBuffer(8, SPACE, ACTIONS, "cpu", 2, compression_method="zstd"))
    buffers.append(sb3buf.CompressedRolloutBuffer(4, SPACE, ACTIONS, "cpu", n_envs=2, compression_method="rle"))
    replay, rollout = buffers
    replay.add(*transition(frames, frames, 2))
    replay.update_priorities(replay.sample(2).indices, [2, 3])
    rollout.observations[:] = 1
    rollout.add(*step(frames, 2))
    rollout.reset()
    print(len(copy.deepcopy(buffers)))


@pytest.mark.slow
def test_a_save_needs_no_kernel_that_the_interrupted_call_may_be_compiling():
    script = "import test_signals; test_signals.save_during_each_first_use_of_a_kernel()"
    assert run_python(script).split() == ["2"]
