"""A CompressedArray under NumPy's methods, operators and functions, and under torch. NumPy runs the same code."""

import copy
import pickle

import numpy as np
import pytest
import torch as th
from oracle import assert_same

import sb3buf
from sb3buf import CompressedArray, FormatError
from sb3buf.storage.array import env_after_env, rows_and_envs, store_behind

READS = """
a.copy(); a.astype(np.float32); a.mean(); a.mean(axis=(0, 1)); a.max(); a.min(-1, keepdims=True); a.std(); a.argmax(0)
a.squeeze(); a.flatten(); a.ravel(); a.tolist(); a.T; a.transpose(); a.real; a.itemsize; a.any(); a.sum(); a.item(3)
a.clip(1, 2); a.cumsum(0); a.nonzero(); a.take([1], 0); a.view(np.uint8); a.flat[5]; a.reshape(-1, order="F")
a.reshape(-1); a.reshape((2, -1)); a.swapaxes(0, -1); a.swapaxes(1, 0).sum(); a.swapaxes(0, 1).reshape(-1, 2)
a / 255; 255 - a; a > 2; a == a; a != None; -a; abs(a); a ** 2; a // 2; divmod(a, 2); a & 1; ~a; a * b; b * a; b < a
a @ b.swapaxes(-1, -2); 3 in a; a.reshape(7); a.swapaxes(0, 9); a.squeeze(0); a.no_such_thing; a + np.ones(7)
np.sqrt(a); np.add.reduce(a); np.add(b, 1, where=a > 1, out=b.copy()); np.concatenate([a, b]); np.stack((a, a), 1)
np.where(a > 1, a, 0); np.unique(a); np.moveaxis(a, 0, -1); np.shape(a); np.zeros_like(a); np.array_equal(a, b)
np.mean(a=a); np.result_type(a, 1.0); np.nan_to_num(a); th.as_tensor(a); th.tensor(a, dtype=th.float64)
"""
WRITES = """
a += 1; a *= b; a //= 2; a /= 2; a -= a; a[1:] += 1; a.fill(3); a.sort(0); a.put([0, 5], 1); a.clip(1, 2, out=a)
np.add(b, 1, out=a); np.add(b, 1, a, where=b > 1); np.add.at(a, [0, 0], 1); np.copyto(a, b); np.cumsum(b, 0, out=a)
np.putmask(a, b > 1, 0); a[a > 2] = 0; a[...] = a[::-1]
a.squeeze()[-1] = 1; np.divmod(b, 2, out=(a, b.copy()))
"""
VIEWS = """
a; a.swapaxes(0, 1); a.reshape(-1, *a.shape[2:]); a.swapaxes(0, 1).reshape(-1, *a.shape[2:]); a.squeeze()
a.reshape(*a.shape[:2], -1); a.swapaxes(0, 1).swapaxes(0, 1).reshape(-1, 8); a.swapaxes(0, 1).reshape(-1, 2, 2, 8)
"""


def statements(text):
    return [it.strip() for line in text.strip().splitlines() for it in line.split(";")]


def pair(shape=(4, 3, 1, 4, 2), dtype=np.uint8):
    dense = (np.random.default_rng(0).random(shape) * 6).astype(dtype)
    return CompressedArray.from_array(dense, compression_method="none"), dense


def outcome(run, code, a):
    """What the code gives, or the kind of error that it raises."""
    names = {"a": a, "b": np.arange(a.size).reshape(a.shape).astype(a.dtype) % 5, "np": np, "th": th}
    try:
        result = run(code, names)
    except (AttributeError, IndexError, TypeError, ValueError) as error:
        return type(error)
    assert names["a"] is a
    return result


def assert_same_outcome(ours, stock, code):
    if isinstance(stock, type | np.dtype):
        assert ours == stock, code
    else:
        assert type(ours) in (type(stock), CompressedArray), code
        assert_same(ours, stock, code)


@pytest.mark.parametrize(("shape", "dtype"), [((4, 3, 1, 4, 2), np.uint8), ((4, 1, 4, 2), np.float32)])
@pytest.mark.parametrize("view", statements(VIEWS))
def test_methods_operators_and_functions_in_any_order(view, shape, dtype):
    array, dense = pair(shape, dtype)
    ours, stock = eval(view, {"a": array}), eval(view, {"a": dense})
    assert isinstance(ours, CompressedArray) and ours._store.views[id(ours)] is ours
    steps = [(eval, code) for code in statements(READS)] + [(exec, code) for code in statements(WRITES)]
    random = np.random.default_rng(len(view))
    for number in random.permutation(len(steps)):
        run, code = steps[number]
        assert_same_outcome(outcome(run, code, ours), outcome(run, code, stock), code)
        if run is exec:
            assert_same((ours[:], array[:]), (stock, dense), code)
            array[:] = dense[:] = (random.random(shape) * 6).astype(dtype)  # a view sees this, and a copy does not


@pytest.mark.parametrize(
    "code",
    statements("""
    a.T[0] = 9; a.ravel()[0] = 9; a.reshape(-1)[0] = 9; a.swapaxes(2, 3)[...] = 9; a.flat[0] = 9; a.flat = 9; a.real = 9
    a.view()[0] = 9; a.resize(2); a.setflags(write=False); a.shape = (-1,); a.byteswap(True); np.cumsum(b, 0, None, a)
    a.fill(300); a.fill([1, 2]); np.asarray(a, copy=False); a.__dlpack__(copy=False); np.copyto(dst=a, src=b)
    """),
)
def test_a_write_that_cannot_reach_the_array_raises(code):
    array, dense = pair()
    with pytest.raises((AttributeError, BufferError, TypeError, ValueError)):
        exec(code, {"a": array, "b": dense, "np": np})
    assert_same(array[:], dense)


@pytest.mark.parametrize("code", statements("a[1]; np.asarray(a); np.reshape(a, (12, 8)); np.moveaxis(a, 0, 1)"))
def test_indexing_and_functions_give_a_copy_that_can_be_written_to(code):
    array, dense = pair()
    result = eval(code, {"a": array, "np": np})
    result[0] = 9
    assert type(result) is np.ndarray
    assert_same(array[:], dense)


def test_nan_to_num_writes_only_when_asked():
    array = CompressedArray.from_array(np.full((2, 2), np.nan))
    assert not np.nan_to_num(array).any() and np.isnan(array).all()
    assert np.nan_to_num(array, copy=False) is array and not array.any()


def test_neither_output_of_a_ufunc_changes_when_the_second_is_refused():
    values = np.random.default_rng(0).integers(256, size=(20, 2, 30, 30), dtype=np.uint8)
    quotients, remainders = (CompressedArray.from_array(np.ones_like(values), max_bytes=it) for it in (None, 30_000))
    with pytest.raises(sb3buf.MemoryLimitError):
        np.divmod(values, 200, out=(quotients, remainders))
    assert_same([quotients[:], remainders[:]], [np.ones_like(values)] * 2)


def test_merging_the_axes_of_an_array_too_large_to_decode():
    array = CompressedArray((100_000, 4, 4, 1000, 1000), compression_method="zstd1")  # 1.6 TB
    array[1, 2] = 7
    assert array.reshape(-1, 4, 1000, 1000)[[5, 6], 0, 0, 0].tolist() == [0, 7]
    assert array.swapaxes(0, 1).reshape(-1, 4, 1000, 1000)[[6, 200_001], 0, 0, 0].tolist() == [0, 7]


def test_torch_decodes_once_and_shapes_decode_nothing(monkeypatch):
    (array, dense), reads = pair(), []
    read = array._store.read
    monkeypatch.setattr(
        array._store, "read", lambda slots, **options: reads.append(len(slots)) or read(slots, **options)
    )
    assert (np.shape(array), np.size(array), array.itemsize) == (dense.shape, dense.size, 1)
    assert_same(array.reshape(-1, 4, 2)[[5, 7]], dense.reshape(-1, 4, 2)[[5, 7]])
    assert_same((th.as_tensor(array), th.tensor(array)), (th.as_tensor(dense),) * 2)
    old = np.__version__.startswith("1.")  # there, each conversion decodes twice
    assert reads == [2, 12, 12] or (old and reads == [2, 12, 12, 12, 12])


@pytest.mark.parametrize("view", statements(VIEWS))
def test_views_pickle_and_save(view, tmp_path):
    ours, stock = (eval(view, {"a": it}) for it in pair())
    sb3buf.save(ours, tmp_path / "view.sb3buf")
    for twin in (pickle.loads(pickle.dumps(ours)), copy.copy(ours), sb3buf.load(tmp_path / "view.sb3buf")):
        assert_same(twin[:], stock)


@pytest.mark.parametrize("damage", [{"lead_shape": [11]}, {"lead_shape": []}, {"item_shape": [9]}, {"item_shape": 8}])
def test_a_view_whose_shape_does_not_fit_is_refused(damage):
    state = pair()[0].reshape(12, 8).__getstate__() | damage
    with pytest.raises(FormatError):
        CompressedArray.__new__(CompressedArray).__setstate__(state)


def test_only_a_view_of_rows_and_envs_shows_its_store():
    array, _ = pair((3, 3, 4))
    for same in (array, rows_and_envs(env_after_env(array)), array.reshape(9, 4).reshape(3, 3, 4)):
        assert store_behind(same) == (array._store, 0)
    for other in (env_after_env(array), array.swapaxes(0, 1), array.reshape(9, 4), array.reshape(3, 3, 2, 2)):
        assert store_behind(other) is None
