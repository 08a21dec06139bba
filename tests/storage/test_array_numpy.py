"""A CompressedArray under NumPy's methods, operators and functions, and under torch. NumPy runs the same code."""

import copy
import pickle
import weakref

import numpy as np
import pytest
import torch as th
from oracle import ACTIONS, assert_same, box, step

import sb3buf
from sb3buf import CompressedArray, FormatError
from sb3buf.storage.array import env_after_env, rows_and_envs, store_behind
from sb3buf.storage.views import DecodedView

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
bool(a)
"""
WRITES = """
a += 1; a *= b; a //= 2; a /= 2; a -= a; a[1:] += 1; a.fill(3); a.sort(0); a.put([0, 5], 1); a.clip(1, 2, out=a)
np.add(b, 1, out=a); np.add(b, 1, a, where=b > 1); np.add.at(a, [0, 0], 1); np.copyto(a, b); np.cumsum(b, 0, out=a)
np.putmask(a, b > 1, 0); a[a > 2] = 0; a[...] = a[::-1]
a.squeeze()[-1] = 1; np.divmod(b, 2, out=(a, b.copy()))
"""
# Each of these gives a view in NumPy, or else a copy. Each of the writes below is then made to it, as ``v``.
PARTS = """
a[1]; a[1:3]; a[::-2]; a[...]; a[-1, ...][0]; a[None, :, 0]; a[..., 1]; a[:, ::-1, ..., :1]; a[np.int64(2)][::-1]
next(iter(a)); list(a[1:])[1]; a[1:].T; a[1].swapaxes(0, -1); a[:].squeeze(); np.sort(a[1])
a[0].view(np.int8); a[1].real; np.moveaxis(a, 0, -1); np.flip(a[1:], 0); np.array_split(a[:], 2)[1]
np.asanyarray(a[1]); a[1].astype(a.dtype, copy=False); a[th.tensor(1)]; a[:0]; a[1:][:0]
a[[1, 2]]; a[np.array(1)]; a[:][[1, 2]]; a[1].copy(); a[1].flatten(); a[1] + 1; np.array(a); np.array(a[1])
a[:2].repeat(2); copy.copy(a[1]); copy.deepcopy(a[1]); pickle.loads(pickle.dumps(a[1])); a[..., :1].T.copy()
"""
RESHAPED = "a[2].reshape(-1); a[:2].ravel()[3:9]; np.reshape(a, (4, -1)); a[1:3].T.reshape(-1); np.ravel(a[1, 1:])"
WRITES_TO_PARTS = """
v[0] = 9; v[...] = 7; v[-1, ...] += 1; v[(0,) * v.ndim] = 8; v[v > 2] = 0; v[[0, 0]] = 3; v[...] = v[::-1]; v += 1
v *= v; v.fill(4); v.sort(); v.partition(0, 0); v.put([0], 9); v.clip(1, 2, out=v); np.add(v, 1, out=v); np.add(v, 2, v)
np.add.at(v, [0, 0], 1); np.copyto(v, 6); np.putmask(v, v > 1, 0); np.clip(v, 2, 3, out=v); np.cumsum(v + 0, 0, out=v)
np.take(v + 1, range(len(v)), 0, out=v); np.divmod(v + 3, 2, out=(v, v.copy()));
np.random.default_rng(0).shuffle(v); np.place(v, v > 1, [1, 2]); v[len(v)] = 1; v[...] = np.ones(7)
[row.fill(9) for row in v[:, None]]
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
        assert type(ours) in (type(stock), CompressedArray, DecodedView), code
        assert_same(ours, stock, code)


@pytest.mark.parametrize(("shape", "dtype"), [((4, 3, 1, 4, 2), np.uint8), ((4, 1, 4, 2), np.float32)])
@pytest.mark.parametrize("view", statements(VIEWS))
def test_methods_operators_and_functions_in_any_order(view, shape, dtype):
    array, dense = pair(shape, dtype)
    ours, stock = eval(view, {"a": array}), eval(view, {"a": dense})
    assert isinstance(ours, CompressedArray) and ours.store.views[id(ours)] is ours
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
    np.asarray(a)[0] = 9; np.ascontiguousarray(a)[0] = 9; a[1].flat[0] = 9; a[1].flat = 9; a[1].real = 9
    a[1].byteswap(True); a[1].setfield(9, np.uint8); np.take(b, [0], 0, a[1:2]); np.copyto(dst=a[1], src=b[0])
    a[:, 0].reshape(-1)[0] = 9; np.ravel(a[::2])[:2].fill(9); a.swapaxes(0, 1)[1].ravel().sort()
    a[1][0] = 1.5; a[1][...] = np.array([300])
    """),
)
def test_a_write_that_cannot_reach_the_array_raises(code):
    array, dense = pair()
    with pytest.raises((AttributeError, BufferError, TypeError, ValueError)):
        exec(code, {"a": array, "b": dense, "np": np})
    assert_same(array[:], dense)


@pytest.mark.parametrize("view", statements(VIEWS)[:3])
def test_a_write_to_what_was_read_reaches_the_array_just_where_it_does_in_numpy(view):
    array, dense = pair()
    random, writes = np.random.default_rng(len(view)), statements(WRITES_TO_PARTS)
    modules = {"np": np, "th": th, "copy": copy, "pickle": pickle}
    for part in statements(PARTS) + statements(RESHAPED) * (view != "a.swapaxes(0, 1)"):
        for write in writes if view == "a" else random.choice(writes, 4):
            array[:] = dense[:] = random.integers(6, size=dense.shape)
            results = []
            for whole in (array, dense):
                names = {**modules, "v": eval(part, {**modules, "a": eval(view, {"a": whole})})}
                try:
                    exec(write, names)
                    results.append(names["v"])
                except (IndexError, TypeError, ValueError):  # NumPy 1 refuses `+= 1` on a uint8 without axes
                    results.append(None)
            assert_same((results[0], array[:]), (results[1], dense), f"v = {part}; {write}")


@pytest.mark.parametrize("write", statements("v[0, 0, 0, 0] += 1; v[...] = v * 2; v[v > 2] = 0; v += 1; v.sort()"))
@pytest.mark.parametrize("change", statements("a[1] = 7; a[1].fill(7); th.as_tensor(v).fill_(7)"))
def test_a_write_to_what_was_read_undoes_no_later_change(change, write):
    array, _ = pair()
    names = {"a": array, "v": array[1], "th": th}
    exec(change, names)
    before = np.array(array), names["v"].copy()
    with pytest.raises(ValueError, match="index it again"):
        exec(write, names)
    assert_same((array[:], names["v"]), before)


def test_what_was_read_can_be_written_to_after_other_parts_have_changed():
    array, dense = pair(dtype=np.float32)
    for whole in (array, dense):
        whole[1, 0] = np.nan
        rows = whole[1:]
        whole[2] = 3
        rows[0, 1, 0, 0, 0] += 1
        rows[0] *= 2
    assert_same(array[:], dense)


def test_a_write_to_what_was_read_from_one_rollout_does_not_reach_the_next():
    rollout = sb3buf.CompressedRolloutBuffer(2, box((1, 30, 30)), ACTIONS, "cpu")
    frames = np.ones((1, 1, 30, 30), np.uint8)
    rollout.add(*step(frames, 1))
    kept = rollout.observations[0]
    rollout.reset()
    rollout.add(*step(frames, 1))
    kept += 1
    assert_same((kept, rollout.observations[0]), (frames + 1, frames))


def test_what_was_read_can_be_put_back():
    array, dense = pair()
    array[0], array[1] = array[1], array[0]
    row = array[2]
    array[2] = 0
    array[2] = row
    assert_same(array[:], dense[[1, 0, 2, 3]])


def test_each_item_that_is_edited_in_place_is_stored_once(monkeypatch):
    (array, _), stored = pair(), []
    prepare = array.store.prepare
    monkeypatch.setattr(
        array.store, "prepare", lambda items, envs: stored.append(len(envs)) or prepare(items, envs=envs)
    )
    for row in array[:]:
        row += 1
    assert sum(stored) == 12
    array[1:] += 1
    assert sum(stored) == 12 + 9


def test_a_write_to_what_was_read_is_refused_as_one_to_the_array_is():
    array = CompressedArray((3, 2, 5), np.int32, dtypes={"elem_type": np.uint8})
    with pytest.raises(ValueError, match="256"):
        array[1:][...] = np.arange(237, 257).reshape(2, 2, 5)
    assert not array.any()


@pytest.mark.parametrize("code", statements("a[1]; a[:]; a[1, 0].T; np.moveaxis(a, 0, 1); np.array(a); a[[1]]"))
def test_what_was_read_passes_for_an_ordinary_array(code):
    ours, stock = (eval(code, {"a": whole, "np": np}) for whole in pair())
    assert ours.flags.writeable  # torch warns otherwise, though only once in a process
    assert_same((th.from_numpy(ours), th.as_tensor(ours)), (th.from_numpy(stock),) * 2)
    assert type(th.utils.data.default_convert(ours)) is th.Tensor
    assert (repr(ours), pickle.dumps(ours)) == (repr(stock), pickle.dumps(stock))
    for result in (ours.copy(), ours.astype(float), ours + 1, np.stack([ours]), np.zeros_like(ours), ours.max(0)):
        assert type(result) is np.ndarray


def test_what_was_read_does_not_keep_the_array_alive():
    array, dense = pair()
    kept = [array[1], array[:], np.asarray(array[1]), th.as_tensor(array[1]), np.asarray(array), np.sort(array)]
    store = weakref.ref(array.store)
    del array
    assert store() is None
    kept[0] += 1
    assert_same(kept[0], dense[1] + 1)


def test_an_array_of_one_element_is_as_true_as_that():
    assert [bool(CompressedArray.from_array(np.full((1, 1), value))) for value in (0, 2)] == [False, True]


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
    read = array.store.read
    monkeypatch.setattr(
        array.store, "read", lambda slots, **options: reads.append(len(slots)) or read(slots, **options)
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
        assert store_behind(same) == (array.store, 0)
    for other in (env_after_env(array), array.swapaxes(0, 1), array.reshape(9, 4), array.reshape(3, 3, 2, 2)):
        assert store_behind(other) is None
