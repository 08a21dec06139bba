"""One contract for all codecs: every built-in one, and two of a user's, pass the same checks."""

import json
import pickle
from contextlib import suppress

import numpy as np
import pytest
from oracle import ACTIONS, assert_same, assert_same_samples, blobs, box, noise, sprites, transition
from stable_baselines3.common.buffers import ReplayBuffer
from test_extension import Sparse

import sb3buf
from sb3buf import codecs
from sb3buf.codecs import registry

DTYPES = ["bool", "uint8", "int8", "int16", "uint32", "int64", "float16", "float32", "float64", "complex128"]
SHAPES = [(), (1,), (100,), (0, 3), (3, 70), (4, 4), (33, 1), (21, 33), (3, 18, 47), (18, 47, 3), (300, 5)]


class Trimmed(codecs.Codec):
    """The least that a user writes. It leaves out the bytes at a frame's end that equal ``filler``."""

    name = "trimmed"

    def __init__(self, filler=0):
        self.filler = filler

    def encode(self, frame):
        return frame.tobytes().rstrip(bytes([self.filler]))

    def decode(self, data, out):
        out.flat = np.frombuffer(data.ljust(out.nbytes, bytes([self.filler])), out.dtype)
        return out


BUILT_IN = codecs.names()
USERS = [Trimmed, Sparse]
# Only ours promise to notice damage.
built_in = pytest.mark.parametrize("codec", BUILT_IN, indirect=True)


@pytest.fixture(params=[*BUILT_IN, *(codec_class.name for codec_class in USERS)])
def codec(request, monkeypatch):
    monkeypatch.setattr(registry, "_CLASSES", dict(registry._CLASSES))
    for codec_class in USERS:
        codecs.register(codec_class)
    return codecs.get(request.param)


def assert_round_trip(codec, frame):
    record = codec.encode(frame)
    assert type(record) is bytes
    out = noise(np.random.default_rng(1), frame.shape, frame.dtype)
    assert codec.decode(record, out) is out
    assert_same(out, frame)


def mixed_frames(count):
    """Video with every kind of record: coded, blank, repeated and raw."""
    random = np.random.default_rng(0)
    frames = sprites(random, count, (36, 44))
    frames[:, 30:] = 0
    frames[5::11] = 0
    frames[7::11] = frames[6::11]
    frames[9::11] = noise(random, frames[9::11].shape)
    return frames


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_bit_comes_back(codec, dtype):
    random = np.random.default_rng(0)
    for shape in SHAPES:
        runs = np.sort(random.integers(3, size=int(np.prod(shape))))
        few_values = noise(random, (3,), dtype)[runs].reshape(shape)
        for frame in (noise(random, shape, dtype), np.zeros(shape, dtype), few_values, few_values.T):
            assert_round_trip(codec, frame)


def test_special_floats_come_back(codec):
    special = np.array([np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0], np.float32)
    assert_round_trip(codec, np.repeat(special, 200).reshape(30, 40))


def test_a_name_a_config_or_a_pickle_rebuilds_the_codec(codec):
    assert codecs.get(codec.name) == codec
    assert codecs.get(json.loads(json.dumps(codec.get_config()))) == codec
    assert pickle.loads(pickle.dumps(codec)) == codec


@built_in
def test_a_pickle_does_not_name_the_class(codec):
    assert type(codec).__module__.encode() not in pickle.dumps(codec)


@built_in
def test_a_truncated_record_or_a_wrong_output_is_refused(codec):
    record = codec.encode(blobs(np.random.default_rng(0), (48, 64)))
    for damaged, shape in [(b"", (48, 64)), (record[: len(record) // 2], (48, 64)), (record, (480, 64))]:
        with pytest.raises(sb3buf.FormatError, match="damaged"):
            codec.decode(damaged, np.empty(shape, np.uint8))
    with pytest.raises(ValueError, match="C-contiguous"):
        codec.decode(record, np.empty((64, 48), np.uint8).T)


@built_in
def test_a_damaged_record_never_writes_outside_its_frame(codec):
    random = np.random.default_rng(0)
    record = np.frombuffer(codec.encode(blobs(random, (48, 64))), np.uint8)
    memory = np.full((3, 48, 64), 0xA5, np.uint8)
    for _ in range(300):
        damaged = record.copy()
        damaged[random.integers(len(record), size=2)] = random.integers(256, size=2)
        with suppress(sb3buf.FormatError):
            codec.decode(damaged.tobytes(), memory[1])
    assert (memory[::2] == 0xA5).all()


def test_a_replay_buffer_gives_stock_batches_before_and_after_saving(codec, tmp_path):
    frames = mixed_frames(110).reshape(2, 55, 36, 44)
    arguments = 60, box((3, 36, 44)), ACTIONS, "cpu", 2
    ours = sb3buf.CompressedReplayBuffer(*arguments, compression_method=codec)
    stock = ReplayBuffer(*arguments)

    def play(buffers, times):
        for time in times:
            for buffer in buffers:
                buffer.add(*transition(frames[:, time : time + 3], frames[:, time + 1 : time + 4], 2))

    play([ours, stock], range(40))
    sb3buf.save(ours, tmp_path / "file")
    buffers = [ours, sb3buf.load(tmp_path / "file"), pickle.loads(pickle.dumps(ours))]
    play([*buffers, stock], range(40, 52))
    for buffer in buffers:
        assert_same_samples(buffer, stock, 64)


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [((3,), "uint8"), ((2, 9), "int16"), ((17, 8, 8), "uint8"), ((20, 24, 3), "uint8"), ((20, 24), "float64")],
)
def test_an_array_takes_any_items_whether_or_not_the_codec_suits_them(codec, shape, dtype):
    random = np.random.default_rng(0)
    dense = noise(random, (6, 2, *shape), dtype)
    dense[:4] = dense.flat[:3][np.sort(random.integers(3, size=dense[:4].shape))]
    assert_same(sb3buf.CompressedArray.from_array(dense, compression_method=codec)[:], dense)
