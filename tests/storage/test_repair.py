"""Release 0.2.0 could open a segment with a repeat, cut off from the frame that it repeats. Such files read whole."""

import pickle

import numpy as np
import pytest
import samples
from oracle import assert_same, noise

import sb3buf
from sb3buf.io import container

# 0.2.0 wrote this from `stacks()`, under `planes` with room for two keys in a dictionary.
FILE = samples.fixture("cut-off-repeats.sb3buf")
LEADING_REPEAT = (1 << 30).to_bytes(4, "little")


def stacks():
    """Three envs whose pictures stand still now and then."""
    frames, (time, env) = samples.landscape(90, 8, 16)[:, 1], np.indices((64, 3))
    shown = np.cumsum((time * (2 + env) + env) % 5 < 3, axis=0) + 20 * env
    return frames[np.stack([shown[at : at + 60] for at in range(4)], axis=2)]


def cut_off(state):
    return [n for n, data in enumerate(state["store"]["segments"]) if data[-4:].tobytes() == LEADING_REPEAT]


@pytest.mark.parametrize("mmap", [False, True])
def test_repeats_that_were_cut_off_read_back_and_are_saved_mended(mmap):
    assert cut_off(container.read(FILE))
    array = sb3buf.load(FILE, mmap=mmap)
    assert_same(array[:], stacks())
    assert not cut_off(array.__getstate__())
    assert_same(pickle.loads(pickle.dumps(array))[:], stacks())


def test_a_repeat_whose_frame_is_gone_is_an_error_that_does_not_stop_writing():
    state, dense = container.read(FILE), stacks()
    store, gone = state["store"], cut_off(state)[0] - 1
    env = store["table"][gone, 0]
    store["table"] = np.delete(store["table"], gone, axis=0)
    del store["segments"][gone]
    array = sb3buf.CompressedArray.from_state(state)
    with pytest.raises(sb3buf.FormatError, match="damaged"):
        array[:, env]

    random, other = np.random.default_rng(0), (env + 1) % 3
    for row in random.integers(60, size=600):  # reviews and compaction read the rows of every env
        array[row, other] = dense[row, other] = noise(random, dense.shape[2:])
    assert_same(array[:, other], dense[:, other])
    array[:] = dense
    assert_same(array[:], dense)


def change_last_entry(store, change):
    segment = store["segments"][0] = store["segments"][0].copy()
    segment[-8:-4].view("<i4")[0] += change  # of two, which lie from the back


@pytest.mark.parametrize(
    ("method", "damage", "message"),
    [
        ("none", lambda store: np.put(store["index"], 0, 99), "beyond the last one stored"),
        ("none", lambda store: np.put(store["table"][1], 0, 0), "cannot hold 2 frames from frame 0"),
        ("none", lambda store: np.put(store["table"][0], 4, 0), "a context that does not exist"),
        ("none", lambda store: change_last_entry(store, -1), "segments do not hold"),
        ("zstd", lambda store: change_last_entry(store, 1), "segments do not hold"),
    ],
    ids=["reference", "overlap", "context", "short raw record", "record past the end"],
)
def test_other_damage_to_a_store_is_named(method, damage, message):
    dense = noise(np.random.default_rng(0), (2, 2, 200)) % 2
    state = sb3buf.CompressedArray.from_array(dense, compression_method=method).__getstate__()
    assert state["store"]["table"][:, :3].tolist() == [[0, 0, 2], [1, 0, 2]]  # env, first frame, count
    damage(state["store"])
    with pytest.raises(sb3buf.FormatError, match=message):
        sb3buf.CompressedArray.from_state(state)[:]
