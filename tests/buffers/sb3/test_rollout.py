import copy
import pickle

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from oracle import ACTIONS, assert_same, assert_same_epoch, blobs, box, noise, step
from stable_baselines3.common.buffers import DictRolloutBuffer, RolloutBuffer

import sb3buf
from sb3buf import CompressedRolloutBuffer, codecs, envs

MIXED = spaces.Dict(image=box((3, 24, 24)), vector=box((7,), np.float32), choice=spaces.Discrete(500))
OLD_DTYPES = {"len_type": np.uint16, "pos_type": np.uint16, "elem_type": np.uint8}


def filled(space, rows, n_envs=2, **options):
    stock_class = DictRolloutBuffer if isinstance(space, spaces.Dict) else RolloutBuffer
    ours = CompressedRolloutBuffer(len(rows), space, ACTIONS, "cpu", n_envs=n_envs, **options)
    stock = stock_class(len(rows), space, ACTIONS, "cpu", n_envs=n_envs)
    for buffer in (ours, stock):
        for row in rows:
            buffer.add(*step(row, n_envs))
        buffer.compute_returns_and_advantage(th.ones(n_envs), np.zeros(n_envs))
    return ours, stock


def sampled(space, steps=6, n_envs=2):
    space.seed(0)
    rows = [[space.sample() for _ in range(n_envs)] for _ in range(steps)]
    if isinstance(space, spaces.Dict):
        return [{key: np.stack([item[key] for item in row]) for key in space} for row in rows]
    return [np.stack(row) for row in rows]


@pytest.mark.parametrize("method", ["auto", "rle"])
@pytest.mark.parametrize("shape", [(100,), (2, 20, 30)])
@pytest.mark.parametrize("dtype", ["bool", "int8", "uint8", "int16", "uint16", "int32", "int64", "f2", "f4", "f8"])
def test_any_dtype_and_bit_pattern(dtype, shape, method):
    rows = noise(np.random.default_rng(0), (6, 2, *shape), dtype)
    if rows.dtype.kind == "f":
        rows.reshape(12, -1)[:, :5] = np.nan, np.inf, -np.inf, 0.0, -0.0
    assert_same_epoch(*filled(box(shape, dtype), rows, compression_method=method))


@pytest.mark.parametrize("method", ["auto", "zstd"])
@pytest.mark.parametrize(
    "space", [MIXED, spaces.Discrete(500), spaces.MultiDiscrete([3, 400]), spaces.MultiBinary([30, 30]), box((), "f4")]
)
def test_dict_and_discrete_spaces(space, method):
    ours, stock = filled(space, sampled(space), compression_method=method)
    assert isinstance(ours, CompressedRolloutBuffer) and isinstance(ours, type(stock))
    for buffer in (pickle.loads(pickle.dumps(ours)), ours, ours):
        assert_same_epoch(buffer, stock)
        assert_same_epoch(copy.deepcopy(buffer), stock, None)


@pytest.mark.parametrize(
    "options",
    [
        {"dtypes": OLD_DTYPES, "compression_method": "rle"},
        {"dtypes": OLD_DTYPES, "compression_method": "rle-jit", "auto_slice": True},
        {"dtypes": OLD_DTYPES, "auto_slice": True},
        {"dtypes": np.uint8, "compression_method": "rle"},
        {"dtypes": {"runs_type": np.uint8}, "compression_method": "rle"},
        {"dtypes": sb3buf.find_buffer_dtypes((300, 256), np.uint8, "rle-jit"), "compression_method": "rle-jit"},
        {"compression_method": "gzip", "compression_kwargs": {"compresslevel": 5}, "decompression_kwargs": {}},
        {"compression_method": "rle", "compression_kwargs": OLD_DTYPES, "decompression_kwargs": OLD_DTYPES},
        {"compression_method": "zstd3", "compression_kwargs": {"threads": 0}},
        {"compression_method": "igzip1", "dtypes": OLD_DTYPES},
        {"compression_method": codecs.get("lz4-block/5")},
    ],
)
@pytest.mark.parametrize("dtype", [np.uint8, np.float32])
def test_the_arguments_of_sb3_extra_buffers(options, dtype):
    random, before = np.random.default_rng(0), copy.deepcopy(options)
    rows = np.array([[blobs(random, (300, 256)), np.full((300, 256), step)] for step in range(20)], dtype)
    ours, stock = filled(box((300, 256), dtype), rows, **options)
    assert_same_epoch(ours, stock)
    assert ours.observation_nbytes < rows.size / 5
    assert options == before


def test_find_buffer_dtypes_spans_the_observation():
    assert sb3buf.find_buffer_dtypes((4, 84, 84)) == {"elem_type": np.uint8, "runs_type": np.uint16}
    assert sb3buf.find_buffer_dtypes(70_000, np.float32, "zstd3") == {"elem_type": np.float32, "runs_type": np.uint32}


def test_floats_are_exact_by_default_and_refused_by_a_narrow_elem_type():
    rows = np.array([[[0.25, -0.5, 300]]], np.float32)
    assert_same_epoch(*filled(box((3,), np.float32), rows, n_envs=1))
    for method in ("auto", "rle", "gzip"):
        with pytest.raises(ValueError, match=r"obs: the float32 value 0\.25 does not survive elem_type=uint8"):
            filled(box((3,), np.float32), rows, n_envs=1, dtypes={"elem_type": np.uint8}, compression_method=method)


def test_floats_are_rounded_as_sb3_rounds_them():
    rows = np.random.default_rng(0).normal(size=(3, 2, 30, 30))
    assert_same_epoch(*filled(box((30, 30), np.float32), rows))


@pytest.mark.parametrize("kind", ["Rollout", "Replay"])
@pytest.mark.parametrize("field", ["obs", "action", "reward"])
@pytest.mark.parametrize("dtype", ["int8", "uint8", "int64", "float32"])
def test_a_value_is_stored_as_it_is_or_refused_whatever_its_dtype(kind, field, dtype):
    space = spaces.Box(0, 9, (1,), dtype)
    buffer = getattr(sb3buf, f"Compressed{kind}Buffer")(9, space, space, "cpu")
    array = getattr(buffer, {"obs": "observations", "action": "actions", "reward": "rewards"}[field])
    for value in [np.float64(3), np.float32(0.5), np.int16(-1), np.int64(300), np.float64(1e300), np.True_, 2j]:
        given = {"obs": np.zeros((1, 1), dtype), "action": np.zeros((1, 1), dtype), "reward": np.zeros(1, np.float32)}
        given[field] = np.full(given[field].shape, value)
        obs, action, reward = given.values()
        if kind == "Rollout":
            arguments = obs, action, reward, np.zeros(1), th.zeros(1), th.zeros(1)
        else:
            arguments = obs, obs, action, reward, np.zeros(1), [{}]
        with np.errstate(all="ignore"):
            fits = given[field].real.astype(array.dtype).item() == value
        row = buffer.pos
        if fits:
            buffer.add(*arguments)
            assert array[row].item() == value
        else:
            with pytest.raises(ValueError, match=f"{field} holds"):
                buffer.add(*arguments)
            assert buffer.pos == row


def test_normalize_images_touches_images_only():
    space = spaces.Dict({**MIXED.spaces, "depth": box((24, 24), np.float32)})
    ours, stock = filled(space, sampled(space), normalize_images=True)
    batches = [(np.random.seed(0), next(buffer.get()))[1].observations for buffer in (ours, stock)]
    assert_same(batches[0], {**batches[1], "image": batches[1]["image"].float() / 255})


GOOD = np.ones((4, 4, 84, 84), np.uint8)


@pytest.mark.parametrize(
    ("position", "value", "message"),
    [
        (0, np.ones((4, 84, 84, 4), np.uint8), r"obs has shape \(4, 84, 84, 4\), but \(4, 4, 84, 84\).*channels-last"),
        (0, GOOD[0], r"obs has shape \(4, 84, 84\), but \(4, 4, 84, 84\).*batch axis"),
        (0, GOOD[:3], "a batch for 3 envs"),
        (0, {"image": GOOD}, "obs must be an array of numbers, not a dict"),
        (1, np.zeros(3), r"action has shape \(3,\)"),
        (2, np.array(["a"] * 4), "reward must be an array of numbers"),
        (4, np.zeros(4), "value must be a tensor"),
    ],
)
def test_a_refused_add_names_the_cause_and_changes_nothing(position, value, message):
    buffer = CompressedRolloutBuffer(2, box((4, 84, 84)), ACTIONS, "cpu", n_envs=4)
    buffer.add(*step(GOOD, 4))
    before, arguments = pickle.dumps(buffer), list(step(2 * GOOD, 4))
    arguments[position] = value
    with pytest.raises(ValueError, match=message):
        buffer.add(*arguments)
    assert pickle.dumps(buffer) == before
    buffer.add(*step(3 * GOOD, 4))
    assert_same(buffer.observations[:], np.stack([GOOD, 3 * GOOD]))
    with pytest.raises(IndexError, match="full"):
        buffer.add(*step(GOOD, 4))


def test_one_env_needs_no_batch_axis():
    assert_same_epoch(*filled(box((4, 84, 84)), GOOD, n_envs=1))


def test_bad_construction():
    with pytest.raises(TypeError, match="compresion"):
        CompressedRolloutBuffer(2, MIXED, ACTIONS, compresion="rle")
    with pytest.raises(ValueError, match="dtypes takes"):
        CompressedRolloutBuffer(2, MIXED, ACTIONS, dtypes={"length": np.uint8})
    with pytest.raises(ValueError, match="needs a Dict"):
        sb3buf.CompressedDictRolloutBuffer(2, ACTIONS, ACTIONS)
    with pytest.raises(ValueError, match="derive Mine from CompressedDictRolloutBuffer"):
        type("Mine", (CompressedRolloutBuffer,), {})(2, MIXED, ACTIONS)
    with pytest.raises(ValueError, match=r"obs lacks \['vector'\]"):
        filled(MIXED, [{key: value for key, value in sampled(MIXED)[0].items() if key != "vector"}])


def test_the_report_adds_up_and_escapes_keys():
    space = spaces.Dict({"<b>": box((60, 60)), "vector": box((3,), np.float32)})
    rows = [{"<b>": np.full((2, 60, 60), n, np.uint8), "vector": np.zeros((2, 3), np.float32)} for n in range(50)]
    ours, stock = filled(space, rows)
    report = ours.memory_report()
    assert report.stored == ours.observation_nbytes == sum(array.nbytes for array in ours.observations.values())
    assert report.uncompressed == sum(array.nbytes for array in stock.observations.values())
    assert report.ratio > 10 and report.keys["vector"].codec == "plain"
    assert "&lt;b&gt;" in report._repr_html_() and "<b>" not in report._repr_html_()
    assert str(report).splitlines()[-1].startswith("total")


@pytest.mark.parametrize("method", ["auto", "tiles", "zstd"])
def test_a_rollout_that_starts_on_the_last_ones_frames_holds_them_itself(method):
    film = noise(np.random.default_rng(0), (2, 20, 24, 24))
    rows = [film[:, time : time + 4] for time in range(16)]
    ours, _ = filled(box((4, 24, 24)), rows[:8], compression_method=method)
    ours.reset()
    for row in rows[8:]:
        ours.add(*step(row, 2))
    assert_same(ours.observations[:], np.stack(rows[8:]))


def test_reset_frees_the_rollout():
    rows = noise(np.random.default_rng(0), (50, 2, 60, 60))
    ours, _ = filled(box((60, 60)), rows)
    ours.reset()
    assert ours.observation_nbytes < rows.nbytes / 20 and not ours.observations[:].any()


@pytest.mark.parametrize("space", [box((3, 24, 24)), MIXED])
def test_observations_that_a_callback_keeps_outlive_the_reset(space):
    rows = sampled(space)
    ours, stock = filled(space, rows)
    kept = ours.observations
    ours.reset()
    ours.add(*step(rows[3], 2))
    assert_same({key: it[:] for key, it in kept.items()} if space is MIXED else kept[:], stock.observations)


def test_an_elem_type_meant_for_the_image_leaves_a_dicts_short_vectors_alone():
    options = {"compression_method": "rle", "dtypes": sb3buf.find_buffer_dtypes((3, 24, 24))}
    assert_same_epoch(*filled(MIXED, sampled(MIXED), **options))


def test_real_masks_are_exact_and_small_and_cost_the_same_as_floats():
    rows = np.array([transition.obs for transition in envs.workload("masks", steps=300)])
    ours, stock = filled(box(rows.shape[2:]), rows, n_envs=4)
    assert_same_epoch(ours, stock, 256)
    gzipped = sum(len(codecs.get("gzip9").encode(frame)) for frame in rows.reshape(-1, 144, 256))
    assert ours.observation_nbytes - rows[0].nbytes < 0.75 * gzipped  # so short a rollout, so less its newest row
    floats = filled(box(rows.shape[2:], np.float32), rows / np.float32(255), n_envs=4)
    assert_same_epoch(*floats, 256)
    assert floats[0].observation_nbytes < 1.1 * ours.observation_nbytes


@pytest.mark.parametrize("method", ["plain", "auto"])
def test_a_reset_does_not_cross_max_bytes_to_make_replaced_arrays_again(method):
    buffer = CompressedRolloutBuffer(500, box((24, 24)), ACTIONS, "cpu", compression_method=method)
    buffer.observations = smaller = np.zeros((500, 1, 1), np.uint8)
    buffer.max_bytes = buffer.observation_nbytes + 100
    with pytest.raises(sb3buf.MemoryLimitError):
        buffer.reset()
    assert buffer.observations is smaller
    buffer.max_bytes = None
    buffer.reset()
    assert buffer.observations.shape == (500, 1, 24, 24)
