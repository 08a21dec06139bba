"""A field that is updated, and that `auto` cannot shrink, becomes a NumPy array. The oracle is NumPy."""

import copy
import io
import pickle
import weakref

import numpy as np
import pytest
from oracle import assert_same

import sb3buf
from sb3buf import TrajectoryBuffer
from sb3buf.storage import fields

ROWS, ENVS, WIDTH = 40, 2, 256
ROW_BYTES = ENVS * WIDTH * 4
EVERY_STEP = np.arange(ROWS * ENVS).reshape(ROWS, ENVS)


def dense(seed, rows=ROWS):
    return np.random.default_rng(seed).standard_normal((rows, ENVS, WIDTH), np.float32)


def one_hot(seed):
    return np.eye(WIDTH, dtype=np.float32)[np.random.default_rng(seed).integers(WIDTH, size=(ROWS, ENVS))]


def holding(latents, **options):
    return TrajectoryBuffer.from_arrays({"latent": latents}, **options)


def is_plain_after_update(buffer):
    """Update the first step, and check all."""
    expected = np.array(buffer[:]["latent"])
    expected[:1] = dense(99, 1)
    buffer.update(buffer.indices()[:ENVS], {"latent": expected[0]})
    assert_same(np.array(buffer[:]["latent"]), expected)
    return type(buffer.fields["latent"]) is np.ndarray


def test_dense_latents_become_plain_and_their_store_is_freed():
    buffer = holding(dense(0, ROWS + 7), max_length=ROWS)
    streams = weakref.ref(buffer.fields["latent"].store.streams)
    assert is_plain_after_update(buffer)
    assert streams() is None
    assert buffer.store_budget.held == ROWS * ROW_BYTES


def test_zeros_stay_compressed_until_most_are_updated():
    buffer = holding(np.zeros_like(dense(0, 2 * ROWS)), max_length=1000)
    buffer.update(EVERY_STEP, {"latent": dense(1)})
    assert not is_plain_after_update(buffer)
    buffer.update(EVERY_STEP + EVERY_STEP.size, {"latent": dense(2)})
    assert is_plain_after_update(buffer)


def test_latents_that_shrink_stay_compressed_however_often_they_are_updated():
    halves = (dense(0) > 0) * dense(1)
    buffer = holding(halves, max_length=100_000)
    for _ in range(4):  # what these overwrite is not freed yet
        buffer.update(EVERY_STEP, {"latent": halves})
    assert not is_plain_after_update(buffer)
    assert not is_plain_after_update(holding(one_hot(0)))


def test_a_few_steps_decide_nothing():
    assert not is_plain_after_update(holding(dense(0, 5), max_length=1000))


def test_what_the_user_has_chosen_stays(tmp_path):
    assert not is_plain_after_update(holding(dense(0), compression_method="none"))
    assert not is_plain_after_update(holding(dense(0), dtypes={"elem_type": np.float64}))
    assert not is_plain_after_update(holding(dense(0), directory=tmp_path))
    steps = dense(0, ROWS + 1)
    assert not is_plain_after_update(TrajectoryBuffer.from_arrays({"latent": steps[:-1], "next_latent": steps[1:]}))
    sb3buf.save(holding(dense(0)), tmp_path / "file")
    assert not is_plain_after_update(sb3buf.load(tmp_path / "file", mmap=True))


@pytest.mark.parametrize("show", [lambda it: it, lambda it: it.swapaxes(0, 1).swapaxes(0, 1), lambda it: it[5:9][1:]])
def test_an_array_or_a_view_that_is_held_goes_on_working(show):
    buffer = holding(dense(0))
    held = show(buffer.fields["latent"])
    assert not is_plain_after_update(buffer)
    held[2] = 7
    assert np.count_nonzero(buffer[:]["latent"] == 7) == ENVS * WIDTH
    del held
    assert is_plain_after_update(buffer)


def test_the_change_needs_room_and_no_limit(monkeypatch):
    buffer = holding(dense(0), max_length=1000)
    buffer.max_bytes = 1 << 40
    assert not is_plain_after_update(buffer)
    buffer.max_bytes = None
    with monkeypatch.context() as small_machine:
        small_machine.setattr(fields, "available_memory", lambda: 999 * ROW_BYTES)
        assert not is_plain_after_update(buffer)
    assert is_plain_after_update(buffer)


def reloaded(buffer):
    sb3buf.save(buffer, file := io.BytesIO())
    return sb3buf.load(io.BytesIO(file.getvalue()))


@pytest.mark.parametrize("twin", [lambda it: it, reloaded, copy.deepcopy, lambda it: pickle.loads(pickle.dumps(it))])
def test_only_the_filled_rows_count(twin):
    original = holding(dense(0), max_length=1000)
    assert is_plain_after_update(original)
    assert len(pickle.dumps(original)) < 1.1 * ROWS * ROW_BYTES
    buffer = twin(original)
    assert_same(buffer.fields, original.fields)
    assert buffer.memory_report().stored == buffer.memory_report().uncompressed == ROWS * ROW_BYTES

    buffer.max_bytes = (ROWS + 2) * ROW_BYTES
    step = {"latent": dense(1)[0]}
    buffer.add_batch(step)
    buffer.add_batch(step, mask=[True, False])
    with pytest.raises(sb3buf.MemoryLimitError):
        buffer.add_batch(step)
    assert buffer.ring.added.tolist() == [ROWS + 2, ROWS + 1]
