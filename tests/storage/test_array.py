import copy
import gc
import pickle
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import reference
import torch as th
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp
from oracle import assert_same, blobs, noise, sprites

from sb3buf import CompressedArray, FormatError, codecs
from sb3buf.storage import _threads, decoder

DENSE = noise(np.random.default_rng(0), (6, 3, 4, 5)) % 3


@pytest.fixture(scope="module")
def array():
    return CompressedArray.from_array(DENSE)


def stacked(frames, depth):
    """(steps, envs, ...) to (steps, envs, depth, ...), padded with zeros."""
    padded = np.concatenate([np.zeros_like(frames[: depth - 1]), frames])
    return np.stack([padded[shift : shift + len(frames)] for shift in range(depth)], axis=2)


def video(steps, shape, envs=2, seed=0):
    return np.stack([sprites(np.random.default_rng(seed + env), steps, shape) for env in range(envs)], axis=1)


def masks(steps, shape=(48, 64), envs=2):
    random = np.random.default_rng(0)
    return np.array([[blobs(random, shape) for _ in range(envs)] for _ in range(steps)])


@settings(derandomize=True, deadline=None, max_examples=300, database=None)
@given(st.one_of(hnp.basic_indices(DENSE.shape, allow_newaxis=True), hnp.integer_array_indices(DENSE.shape)))
def test_reads_as_numpy_does(array, key):
    assert_same(array[key], DENSE[key])


@pytest.mark.parametrize(
    "key",
    [
        np.s_[[0, 5, -1], [2, 0, 1], :],
        np.s_[[[0], [1]], [0, 2]],
        np.s_[1:4, [2, 2]],
        np.s_[[3, 1], :, 1:3],
        np.s_[[3, 1], :, 2],
        np.s_[2, :, [0, 3]],
        np.s_[[]],
        np.s_[DENSE[:, 0, 0, 0] > 0],
        np.s_[DENSE[:, :, 0, 0] > 0],
        np.s_[:, np.array([True, False, True])],
        np.s_[DENSE > 1],
        np.s_[np.array([1, 4], np.uint8), np.int8(-1)],
    ],
)
def test_fancy_reads(array, key):
    assert_same(array[key], DENSE[key])


@pytest.mark.parametrize("key", [6, -7, (0, 3), [1, 9], ([0, 1], [0, 1, 2]), (0,) * 5, 1.0, "a", np.ones(5, bool)])
def test_bad_indices(array, key):
    with pytest.raises(IndexError):
        array[key]


def test_writes_as_numpy_does():
    random, dense, array = np.random.default_rng(0), np.zeros_like(DENSE), CompressedArray(DENSE.shape)
    assert_same(array[:], dense)
    keys = np.s_[4, -1, (2, 1), 1:3, (slice(None), 0), [5, 0], ([1, 1, 3], [0, 2, 2]), (2, 1, 0), (..., slice(2)), :]
    for key in keys:
        dense[key] = array[key] = noise(random, dense[key].shape)
        assert_same(np.asarray(array), dense)
    dense[1:3, 1] = array[1:3, 1] = 7
    assert_same(np.array(list(array)), dense)


def test_without_an_env_axis():
    frames = masks(9)[:, 0]
    array = CompressedArray.from_array(frames, env_axis=False)
    assert (array.shape, len(array), array.ndim, array.size) == (frames.shape, 9, 3, frames.size)
    assert_same(array[[3, 1], 5:], frames[[3, 1], 5:])
    scalars = CompressedArray.from_array(np.arange(5.0), env_axis=False)
    assert scalars[3] == 3 and scalars[::-2].tolist() == [4, 2, 0]


def test_bad_values_are_refused_and_change_nothing(array):
    for value, message in [
        (np.full((3, 4, 5), 300), "300, which uint8 would turn into 44"),
        (np.full((3, 4, 5), 0.5), "0.5"),
        (np.zeros((2, 4, 5), np.uint8), "a batch for 2 envs"),
        (np.full((3, 4, 5), "a"), "array of numbers"),
    ]:
        with pytest.raises(ValueError, match=message):
            array[0] = value
    assert_same(array[:], DENSE)


def test_an_index_array_is_left_as_it_was(array):
    rows = np.array([-1, 2])
    assert_same(array[rows, rows], DENSE[rows, rows])
    assert rows.tolist() == [-1, 2]


COLOURS = noise(np.random.default_rng(0), (256, 3))
VIDEO = video(70, (36, 44))
LAYOUTS = {
    "masks": (masks(70), "edges"),
    "video": (VIDEO, "tiles"),
    "noise": (noise(np.random.default_rng(0), (70, 2, 30, 30)), "none"),
    "float masks": (masks(70) / np.float32(255), "value table + edges"),
    "stack": (stacked(VIDEO, 4), "tiles, stacks of 4"),
    "channels-last stack": (np.moveaxis(stacked(VIDEO, 4), 2, -1).copy(), "tiles, stacks of 4"),
    "transposed view": (np.moveaxis(np.moveaxis(stacked(VIDEO, 3), 2, -1).copy(), -1, 2), "tiles, stacks of 3"),
    "stack of tables": (stacked(VIDEO.reshape(70, 2, 528, 3), 4), "zstd3, stacks of 4"),
    "side by side": (np.moveaxis(stacked(VIDEO, 4), 2, 3).reshape(70, 2, 36, 176), "tiles, stacks of 4"),
    "rgb": (COLOURS[VIDEO], "colour table + tiles"),
    "planar rgb": (np.moveaxis(COLOURS[masks(70)], -1, 2).copy(), "colour table + edges"),
    "rgb stack": (stacked(COLOURS[VIDEO], 2), "colour table + tiles, stacks of 2"),
    "float rgb": (COLOURS[VIDEO] / np.float32(255), "value table + colour table + tiles"),
    "float64 stack": (np.moveaxis(stacked(VIDEO / 255, 5), 2, -1).copy(), "value table + tiles, stacks of 5"),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_auto_finds_the_layout_and_the_codec_and_the_reference_reads_it(name):
    dense, codec = LAYOUTS[name]
    array = CompressedArray.from_array(dense)
    assert array.codec == codec
    assert_same(array[:], dense)
    store = array.__getstate__()["store"]
    for row in (0, 1, 31, 32, 33, 69):
        assert_same(reference.read_item(store, row, 1), dense[row, 1])


@pytest.mark.parametrize("method", codecs.names())
def test_every_codec_in_a_store(method):
    for dense, _ in LAYOUTS.values():
        assert_same(CompressedArray.from_array(dense[:40], compression_method=method)[::-1], dense[:40][::-1])


def test_only_the_frames_beyond_the_overlap_are_stored():
    random = np.random.default_rng(0)
    frames = noise(random, (400, 20, 20))
    starts = np.cumsum([1] * 70 + random.integers(0, 6, 60).tolist())
    items = np.stack([frames[start : start + 4] for start in starts])
    store = CompressedArray.from_array(items, env_axis=False).__getstate__()["store"]
    expected = sum(map(len, map(reference.new_frames, [None, *items], items)))
    assert reference.records_with_bytes(store) == expected < 2.5 * len(items)


def test_the_choice_follows_the_data():
    random, array, chosen = np.random.default_rng(0), CompressedArray((900, 2, 48, 64), np.float32), []
    parts = [masks(300), noise(random, (300, 2, 48, 64), np.float32), video(300, (48, 64))]
    dense = np.concatenate([part.astype(np.float32) for part in parts])
    for row, items in enumerate(dense):
        array[row] = items
        chosen.append(array.codec)
    assert chosen[299::300] == ["value table + edges", "none", "value table + tiles"]
    order = random.permutation(900)
    assert_same(array[order], dense[order])
    assert_same(pickle.loads(pickle.dumps(array))[order], dense[order])


def test_auto_leaves_tiles_whose_dictionary_never_settles():
    random, frames = np.random.default_rng(0), np.zeros((900, 1, 96, 96), np.uint8)
    for frame in frames:  # a patch of faint noise: few tiles change, and each is new
        frame[0, :40, :60] = noise(random, (40, 60)) % 8
    sizes = {it: CompressedArray.from_array(frames, compression_method=it).nbytes for it in ("auto", "tiles", "zstd")}
    assert sizes["auto"] < 1.5 * sizes["zstd"] < sizes["tiles"]


def test_hundreds_of_envs_share_one_backdrop():
    frames = sprites(np.random.default_rng(0), 5 * 300, (144, 256)).reshape(5, 300, 144, 256)
    array = CompressedArray.from_array(frames, compression_method="tiles")
    assert_same(array[4], frames[4])
    assert array.store.written < 200 * 5 * 300


def test_too_many_colours_end_the_colour_table():
    dense = COLOURS[masks(40)]
    dense[25] = noise(np.random.default_rng(0), dense[25].shape)
    assert_same(CompressedArray.from_array(dense)[:], dense)


def test_full_dictionaries_are_replaced_and_freed():
    random = np.random.default_rng(0)
    dense, sizes = np.zeros((50, 3, 40, 40), np.uint8), []
    array = CompressedArray(dense.shape, compression_method="tiles")
    for step in range(1500):  # 300 new tiles a step, so several dictionaries and both pages of each
        dense[step % 50] = array[step % 50] = noise(random, dense.shape[1:])
        if step % 50 == 49:
            assert_same(array[:], dense)
            sizes.append(array.nbytes)
            assert_same(reference.read_item(array.__getstate__()["store"], 49, 2), dense[49, 2])
    assert max(sizes) < 2.2e6 < 1500 * 300 * 16


def test_segments_go_when_no_slot_needs_them_in_any_order_of_writing():
    random = np.random.default_rng(0)
    dense, array = np.zeros((40, 2, 80, 80), np.uint8), CompressedArray((40, 2, 80, 80))
    for row in [0, *random.integers(1, 40, 1500)]:  # row 0 pins the oldest segment
        dense[row] = array[row] = noise(random, dense.shape[1:])
    assert_same(array[:], dense)
    assert array.nbytes < 3.5 * dense.nbytes
    array.store.housekeeper.sweep()
    store = array.__getstate__()["store"]
    assert reference.live_segments(store) == list(range(len(store["table"])))


def test_a_stream_that_never_changes_levels_off():
    array, sizes = CompressedArray((4, 1, 2, 8, 8)), []
    for step in range(30_000):
        array.store.commit(step % 4, 0, array.store.prepare(np.full((1, 2, 8, 8), step % 2, np.uint8))[0])
        sizes.append(array.nbytes if step % 1000 == 0 else 0)
    assert max(sizes) < 60_000


def test_references_widen_before_they_overflow():
    dense, array = masks(100), CompressedArray((100, 2, 48, 64))
    array.store.streams.heads[:] = 2**32 - 50
    array[:] = dense
    assert_same(pickle.loads(pickle.dumps(array))[:], dense)


def test_output_memory_is_reused_but_never_while_something_refers_to_it():
    dense = masks(20)
    array, rows = CompressedArray.from_array(dense), np.arange(8)
    first = array[rows]
    address, holders = first.ctypes.data, [th.from_numpy(first)[2:], None]
    del first
    holders[1] = memoryview(array[rows + 1][3])
    for shift in range(2, 9):
        assert_same(array[rows + shift], dense[rows + shift])
    assert_same(holders[0].numpy(), dense[2:8])
    assert_same(np.asarray(holders[1]), dense[4])
    holders.clear()
    assert array[rows].ctypes.data == address


@pytest.mark.parametrize("method", ["auto", "zstd3"])
@pytest.mark.parametrize("coloured", [False, True])
def test_heavy_batches_are_shared_with_helper_threads(method, coloured, monkeypatch):
    dense = masks(40, (144, 256))
    if method == "zstd3":  # its calls hold the GIL, so only long records are worth threads
        dense[..., :30, :] = noise(np.random.default_rng(0), (40, 2, 30, 256))
    dense = COLOURS[dense] if coloured else dense
    array, rows = CompressedArray.from_array(dense, compression_method=method), np.arange(101) * 7 % 40
    helped = threading.Event()

    def watched(real):
        def call(*arguments):
            if threading.current_thread().name == "sb3buf":
                result = real(*arguments)  # the caller waits, so a kernel's helper decodes all that is left
                helped.set()
                return result
            assert helped.wait(20), "no helper took a piece"
            return real(*arguments)

        return call

    monkeypatch.setattr(_threads, "THREADS", 3)
    for name in ("read_items", "copy_steps"):
        monkeypatch.setattr(decoder, name, watched(getattr(decoder, name)))
    assert_same(array[rows], dense[rows])
    assert helped.is_set()


def test_a_helpers_error_reaches_the_caller(monkeypatch):
    monkeypatch.setattr(_threads, "THREADS", 2)
    failed = threading.Event()

    def work(piece):
        if threading.current_thread().name == "sb3buf":
            failed.set()
            raise FormatError("damaged piece")
        assert failed.wait(30)

    with pytest.raises(FormatError, match="damaged piece"):
        _threads.run_pieces(work, range(2), threaded=True)


def test_ctrl_c_waits_for_a_helpers_piece_and_drops_the_rest(monkeypatch):
    monkeypatch.setattr(_threads, "THREADS", 2)
    begun, done = threading.Event(), []

    def work(piece):
        if threading.current_thread().name != "sb3buf":
            assert begun.wait(30)
            raise KeyboardInterrupt
        begun.set()
        time.sleep(0.05)
        done.append(piece)

    with pytest.raises(KeyboardInterrupt):
        _threads.run_pieces(work, range(1000), threaded=True)
    assert 0 < len(done) < 999


@pytest.mark.parametrize("side", [20, 150])
def test_a_batch_may_mix_colour_tables_with_other_pipelines(side):
    dense = np.concatenate([COLOURS[masks(70, (side, side))], noise(np.random.default_rng(0), (20, 2, side, side, 3))])
    array, rows = CompressedArray.from_array(dense), np.arange(60) * 37 % 90
    assert len({bool(it.transforms) for it in array.store.pipelines.values()}) == 2
    assert_same(array[rows], dense[rows])


def test_reading_while_another_thread_writes():
    array = CompressedArray((8, 1, 90, 90), compression_method="tiles")
    frames = noise(np.random.default_rng(0), (64, 1, 90, 90))
    frames[:, 0, 0, 0] = np.arange(64)
    array[:] = frames[:8]
    with ThreadPoolExecutor(1) as pool:
        writing = pool.submit(lambda: [array.__setitem__(n % 8, frames[n % 64]) for n in range(1536)])
        while not writing.done():
            items = array[:]
            assert_same(items, frames[items[:, 0, 0, 0]])
        writing.result()
    assert_same(array[:], frames[-8:])


def test_copies_are_independent_and_a_deleted_array_is_freed():
    dense = masks(10)
    array = CompressedArray.from_array(dense)
    for twin in (copy.deepcopy(array), copy.copy(array)):
        twin[0] = dense[5]
    assert_same(array[:], dense)
    gc.disable()
    try:
        store = weakref.ref(array.store)
        del array
        assert store() is None
    finally:
        gc.enable()
