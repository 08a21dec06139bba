"""No write waits for much housekeeping. These tests count the work, and do not time it."""

from collections import Counter

import numpy as np
import pytest
from oracle import assert_same, blobs, noise, peak_of
from test_choice import looping

import sb3buf
from sb3buf.codecs import selection
from sb3buf.storage import housekeeping
from sb3buf.storage.housekeeping import Housekeeper


def count_by_write(monkeypatch, name, amount=lambda *_: 1):
    """For each write, by its number, how much a method of the housekeepers was asked to do."""
    counts, real = Counter(), getattr(Housekeeper, name)

    def counted(housekeeper, *arguments):
        counts[housekeeper._writer.writes] += amount(*arguments)
        return real(housekeeper, *arguments)

    monkeypatch.setattr(Housekeeper, name, counted)
    return counts


def test_many_keys_take_turns_and_each_still_gets_its_codec(monkeypatch):
    monkeypatch.setattr(selection, "_FIRST_LONG_TRIAL", 64)
    reviews, long_trials = (count_by_write(monkeypatch, it) for it in ("_review", "_run_long_trial"))
    masks = np.array([blobs(np.random.default_rng(seed), (32, 32)) for seed in range(150)])
    steps = {f"key {number}": np.roll(masks, number, 0) for number in range(24)}
    buffer = sb3buf.TrajectoryBuffer.from_arrays(steps, env_axis=False)
    assert max(reviews.values()) == housekeeping.MOST_EFFORT
    assert list(long_trials.values()) == [1] * len(steps)
    assert buffer.memory_report().codec == "edges"
    assert_same(buffer[:, 0], steps)


def test_keys_that_wait_for_their_first_trial_are_compressed_meanwhile():
    masks = np.array([[blobs(np.random.default_rng(seed), (64, 64)) for seed in range(16)]])
    buffer = sb3buf.TrajectoryBuffer.from_arrays({f"key {number}": masks for number in range(12)})
    assert buffer.memory_report().codec == "edges, zstd3"


def test_frames_are_stored_again_a_few_with_each_write(monkeypatch):
    monkeypatch.setattr(housekeeping, "_MOST_BYTES_TO_REWRITE", 4 << 20)
    rewritten = count_by_write(monkeypatch, "_rewrite", lambda _, is_wanted: is_wanted.sum())
    dense = looping(np.random.default_rng(0), 900)[:, None]
    array = sb3buf.CompressedArray.from_array(dense)
    assert sum(rewritten.values()) > 700 > 10 * max(rewritten.values())
    assert len(array.store.pipelines) == 1
    assert_same(array[:], dense)


def long_trial(array, frames):
    array[: len(frames)] = frames


def compaction(array, frames):
    array[:200] = frames
    for row in [*range(1, 200, 2), *range(2, 200, 4)] * 2:
        array[row] = frames[-row]
    array.store.index.sweep_at = 1
    for row in range(40):
        array[row] = frames[row]


def refusal(array, frames):
    array[0] = frames[0]
    array.store.budget.max_bytes = array.nbytes
    with pytest.raises(sb3buf.MemoryLimitError):
        for row, frame in enumerate(frames):
            array[row] = frame


@pytest.mark.parametrize("writes", [long_trial, compaction])
def test_housekeeping_makes_no_pass_over_the_slots(writes, monkeypatch):
    monkeypatch.setattr(selection, "_FIRST_LONG_TRIAL", 64)
    moves = count_by_write(monkeypatch, "_run_long_trial" if writes is long_trial else "_go_on_moving")
    frames = noise(np.random.default_rng(0), (200, 1, 16, 16)) // (64 if writes is long_trial else 1)
    writes(sb3buf.CompressedArray(frames.shape), frames)  # which compiles
    array = sb3buf.CompressedArray((4_000_000, 1, 16, 16))
    moves.clear()
    assert peak_of(lambda: writes(array, frames)) < len(array)
    assert moves


def test_a_write_at_the_limit_counts_no_references(monkeypatch):
    frames = noise(np.random.default_rng(0), (200, 1, 16, 16))
    array = sb3buf.CompressedArray(frames.shape)
    array[:2] = frames[:2]  # which has a journal
    monkeypatch.delattr("sb3buf.storage.references._count_all")
    refusal(array, frames)
