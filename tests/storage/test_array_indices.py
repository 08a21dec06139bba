"""Any index of a CompressedArray reads and writes as NumPy's does, in memory that follows the result."""

import threading

import h5py
import numpy as np
import pytest
import torch as th
from oracle import assert_same, noise, peak_of

from sb3buf import CompressedArray
from sb3buf.storage import inputs

VIEWS = {
    "itself": lambda it: it,
    "swapped": lambda it: it.swapaxes(0, 1),
    "merged": lambda it: it.reshape(-1, 3, 4, 2),
    "regrouped": lambda it: it.reshape(2, 3, 2, 6, 4),
    "scalars": lambda it: it.reshape(12, 24),
}


def random_index(random, shape):
    """Mostly valid, and of every kind."""
    parts, axis, block = [], 0, tuple(random.integers(1, 4, random.integers(1, 3)))
    while axis < len(shape) and random.random() < 0.85:
        size, kind = shape[axis], random.choice(9, p=[0.17, 0.1, 0.2, 0.25, 0.08, 0.08, 0.07, 0.03, 0.02])
        if kind == 0:
            parts.append(int(random.integers(-size, size + (random.random() < 0.1))))
        elif kind == 1:
            parts.append(slice(None))
        elif kind == 2:
            ends = [None if random.random() < 0.5 else int(random.integers(-size - 1, size + 2)) for _ in range(2)]
            parts.append(slice(*ends, int(random.choice([1, 1, 2, -1, -2]))))
        elif kind == 3:
            own = [length if random.random() < 0.7 else 1 for length in block[random.integers(len(block) + 1) :]]
            part = random.integers(-size, size, own)
            parts.append([np.asarray, th.as_tensor, np.ndarray.tolist][random.integers(3)](np.asarray(part)))
        elif kind == 4:
            parts.append(random.random(shape[axis : axis + random.integers(1, 6)]) < 0.5)
            axis += parts[-1].ndim - 1
        elif kind == 8:
            parts.append([])
        else:
            parts.append([None, ..., bool(random.random() < 0.8)][kind - 5])
            axis += random.integers(len(shape) - axis + 1) - 1 if kind == 6 else -1
        axis += 1
    return parts[0] if len(parts) == 1 else tuple(parts)


@pytest.mark.parametrize("piece_bytes", [50, 1 << 20])
@pytest.mark.parametrize("view", VIEWS)
def test_any_index_reads_and_writes_as_numpy_does(view, piece_bytes, monkeypatch):
    monkeypatch.setattr(inputs, "_PIECE_BYTES", piece_bytes)
    random = np.random.default_rng([piece_bytes, list(VIEWS).index(view)])
    dense = noise(random, (4, 3, 3, 4, 2))
    array = CompressedArray.from_array(dense, compression_method="none")
    ours, stock, valid = VIEWS[view](array), VIEWS[view](dense), 0
    for _ in range(200):
        key = random_index(random, stock.shape)
        try:
            expected = stock[key]
        except IndexError:
            with pytest.raises(IndexError):
                ours[key]
            with pytest.raises(IndexError):
                ours[key] = 0
            continue
        assert isinstance(ours[key], type(expected)), key
        assert_same(ours[key], expected, repr(key))
        axes = expected.shape[random.integers(expected.ndim + 1) :] if random.random() < 0.5 else expected.shape
        value = np.asarray(random.integers(0, 256, [size if random.random() < 0.8 else 1 for size in axes]))
        stock[key], ours[key] = value, th.from_numpy(value) if random.random() < 0.2 else value
        assert_same(array[:], dense, repr(key))
        valid += 1
    assert valid > 130


def test_a_bad_value_in_the_last_piece_changes_nothing(monkeypatch):
    monkeypatch.setattr(inputs, "_PIECE_BYTES", 1)
    array, values = CompressedArray((5, 2, 3), np.int32, dtypes={"elem_type": np.uint8}), np.ones((5, 2, 3), np.int32)
    values[-1, -1, 0] = 256
    for key in np.s_[:, (..., 0)]:
        with pytest.raises(ValueError, match="256"):
            array[key] = values[key]
    with pytest.raises(ValueError, match=r"shape \(4, 2, 3\), but \(5, 2, 3\)"):
        array[:] = values[:4]
    assert not array[:].any()


ROWS, ENVS, LARGE = np.arange(64) * 2, np.arange(64) % 4, (128, 4, 4, 84, 84)  # 14 MiB


@pytest.mark.parametrize(
    "key",
    [
        np.s_[ROWS, ENVS, -1],
        np.s_[:2, None],
        np.s_[..., 3, 4],
        np.s_[:, :, [0, 3], 5, [1, 2]],
        np.s_[ROWS, :, ENVS, ROWS % 84],
        np.broadcast_to(np.arange(84 * 84).reshape(84, 84) == 7, LARGE),
        np.broadcast_to(True, LARGE),
    ],
)
def test_an_index_takes_memory_in_proportion_to_its_result(key, monkeypatch):
    monkeypatch.setattr(inputs, "_PIECE_BYTES", 256 << 10)
    array = CompressedArray(LARGE, compression_method="zstd1")
    array[:] = 1
    assert array[key].all()
    assert peak_of(lambda: array[key]) < array[key].nbytes + (2 << 20)
    array[key] = 2  # loads the kernels
    assert peak_of(lambda: array.__setitem__(key, 3)) < array.size / 3
    assert (array[key] == 3).all()


@pytest.mark.parametrize("value", [0, np.eye(84), np.broadcast_to(3, LARGE)])
def test_a_broadcast_value_is_never_laid_out_whole(value, monkeypatch):
    monkeypatch.setattr(inputs, "_PIECE_BYTES", 256 << 10)
    array = CompressedArray(LARGE, compression_method="zstd1")
    array[:] = 1
    assert peak_of(lambda: array.__setitem__(slice(None), value)) < array.size / 3
    assert (array[:] == value).all()


def test_from_array_streams_an_h5py_dataset(tmp_path, monkeypatch):
    monkeypatch.setattr(inputs, "_PIECE_BYTES", 256 << 10)
    dense, made = np.broadcast_to(np.arange(255, dtype=">u2")[:, None, None, None], (255, 4, 84, 84)), []
    CompressedArray.from_array(dense[:40], compression_method="zstd1")  # loads the kernels
    with h5py.File(tmp_path / "frames.h5", "w") as file:
        dataset = file.create_dataset("frames", data=dense)
        peak = peak_of(lambda: made.append(CompressedArray.from_array(dataset, compression_method="zstd1")))
    assert peak < dense.nbytes / 4
    assert_same(made[0][:], dense.astype(np.uint16))


@pytest.mark.parametrize("action", ["array[..., 0]", "array[..., 0] = 1", "array[:] = 1", "array += 1"])
def test_other_threads_are_kept_out_between_pieces(action, monkeypatch):
    monkeypatch.setattr(inputs, "_PIECE_BYTES", 1)
    array, got_in = CompressedArray((4, 1, 3), compression_method="none"), []
    store = array.store

    def try_lock():
        got_in.append(store.lock.acquire(blocking=False))
        if got_in[-1]:
            store.lock.release()

    def watched(method):
        def call(*args, **kwargs):
            thread = threading.Thread(target=try_lock)
            thread.start()
            thread.join()
            return method(*args, **kwargs)

        return call

    for name in ("read", "prepare"):
        monkeypatch.setattr(store, name, watched(getattr(store, name)))
    exec(action, {"array": array})
    assert len(got_in) >= 4 and not any(got_in)
