"""A codec or a format upgrade can be added from outside, without a change to the core."""

import inspect
import pickle
import re
from pathlib import Path

import numpy as np
import pytest
import samples
from oracle import ACTIONS, assert_same, assert_same_samples, box, noise, sprites, transition
from stable_baselines3.common.buffers import ReplayBuffer

import sb3buf
from sb3buf import codecs
from sb3buf.codecs import registry
from sb3buf.codecs.options import ARRAY_OPTIONS, OPTIONS, ROLLOUT_OPTIONS, TRAJECTORY_OPTIONS, Options
from sb3buf.io import upgrade

ROOT = Path(__file__).parents[2]


@pytest.fixture(autouse=True)
def own_registry(monkeypatch):
    monkeypatch.setattr(registry, "_CLASSES", dict(registry._CLASSES))


class Sparse(codecs.Codec):
    """The places and values at which a frame differs from the first frame, which is the context."""

    name, traits = "sparse", codecs.Traits(lossless=True)
    PAIR = np.dtype([("place", "u4"), ("value", "u1")])

    def encode(self, frame):
        return frame.tobytes()

    def decode(self, data, out):
        out.flat = np.frombuffer(data, out.dtype)
        return out

    def suits(self, frame):
        return frame.dtype == np.uint8

    def start_encoding(self, frame, streams, claim):
        return SparseEncoder(self, frame)

    def decode_batch(self, batch):
        for record, context, out in batch.records():
            pairs = np.frombuffer(record, self.PAIR)
            out.flat = context
            out.reshape(-1)[pairs["place"]] = pairs["value"]


class SparseEncoder(codecs.Encoder):
    def encode_batch(self, frames, streams):
        if frames and self.context is None:
            self.context = codecs.Context(frames[0].flatten(), frames[0].size)
        records = []
        for frame in frames:
            places = np.flatnonzero(frame.ravel() != self.context.data)
            records.append(np.rec.fromarrays([places, frame.ravel()[places]], Sparse.PAIR).tobytes())
        return records


def fill(buffers, video, depth=3):
    for time in range(len(video) - depth):
        for buffer in buffers:
            buffer.add(*transition(video[None, time : time + depth], video[None, time + 1 : time + depth + 1], 1))


def test_a_batch_codec_with_a_context_is_called_once_a_batch(monkeypatch, tmp_path):
    codecs.register(Sparse)
    video = sprites(np.random.default_rng(0), 500, (60, 60))
    video[450], video[460] = 0, noise(np.random.default_rng(1), (60, 60))  # a blank record, and a raw one
    arguments = 200, box((3, 60, 60)), ACTIONS, "cpu"
    ours, stock = sb3buf.CompressedReplayBuffer(*arguments, compression_method="sparse"), ReplayBuffer(*arguments)
    fill([ours, stock], video)
    assert ours.observation_nbytes < 200 * 60 * 60 / 5

    calls, decode_batch = [], Sparse.decode_batch
    monkeypatch.setattr(Sparse, "decode_batch", lambda *given: calls.append(decode_batch(*given)))
    monkeypatch.setattr(Sparse, "decode", None)
    sb3buf.save(ours, tmp_path / "file")
    for buffer in (ours, sb3buf.load(tmp_path / "file")):
        assert_same_samples(buffer, stock, 256)
    assert len(calls) == 2


class Nibbles(codecs.Codec):
    name = "nibbles"

    def __init__(self, flip=False):
        self.flip = flip

    def encode(self, frame):
        flat = frame.reshape(-1)
        return (flat[::2] << 4 | flat[1::2] & 15).tobytes()

    def decode(self, data, out):
        pairs = np.frombuffer(data, np.uint8)
        out.reshape(-1)[::2], out.reshape(-1)[1::2] = pairs >> 4, pairs & 15
        return out


def test_a_users_codec(tmp_path):
    with pytest.raises(ValueError, match="register"):
        sb3buf.CompressedArray((2, 1, 8), compression_method=Nibbles())
    codecs.register(Nibbles)
    frames = noise(np.random.default_rng(0), (5, 2, 30, 30)) % 16
    array = sb3buf.CompressedArray.from_array(frames, compression_method="nibbles", compression_kwargs={"flip": True})
    with pytest.raises(ValueError, match="'nibbles' is not lossless"):
        array[0] = frames[0] + 16
    sb3buf.save(array, tmp_path / "a")
    assert_same(sb3buf.load(tmp_path / "a")[:], frames)
    del registry._CLASSES["nibbles"]
    with pytest.raises(sb3buf.FormatError, match=r"unknown codec 'nibbles'.*register"):
        sb3buf.load(tmp_path / "a")


def test_a_codec_that_could_not_give_its_frames_back_is_refused():
    idle = codecs.register(type("Idle", (Nibbles,), {"decode": lambda self, data, out: out}))
    frames = np.ones((2, 1, 8), np.uint8)
    with pytest.raises(ValueError, match="not lossless"):
        sb3buf.CompressedArray.from_array(frames, compression_method=idle())
    with pytest.raises(ValueError, match="registered for another class than Nibbles"):
        sb3buf.CompressedArray.from_array(frames, compression_method=Nibbles())


def test_built_in_names_cannot_be_taken():
    for name in ("zstd", "zstd3", "lz4"):
        with pytest.raises(ValueError, match="built-in"):
            codecs.register(type("Mine", (Nibbles,), {"name": name}))
    with pytest.raises(TypeError, match="subclass of Codec"):
        codecs.register(codecs.Codec)


def test_a_subclass_of_a_library_codec_decodes_with_its_own_method():
    @codecs.register
    class Inverted(type(codecs.get("zstd"))):
        name = "inverted"

        def encode(self, frame):
            return super().encode(~frame)

        def decode(self, data, out):
            return np.invert(super().decode(data, out), out)

    dense = sprites(np.random.default_rng(0), 5, (30, 30))[:, None]
    assert_same(sb3buf.CompressedArray.from_array(dense, compression_method="inverted")[:], dense)


def test_a_subclass_does_not_inherit_a_promise():
    @codecs.register
    class Careless(type(codecs.get("gzip"))):
        name = "careless"

        def encode(self, frame):
            return super().encode(frame & 254)

    with pytest.raises(ValueError, match="not lossless"):
        sb3buf.CompressedArray.from_array(np.ones((2, 1, 30, 30), np.uint8), compression_method="careless")


@pytest.mark.parametrize("dtype", ["uint8", "float32"])
def test_a_codec_that_promises_nothing_sees_the_frames_as_they_are_and_cannot_change_them(dtype):
    @codecs.register
    class Watches(type(codecs.get("gzip"))):
        name = "watches"

        def encode(self, frame):
            seen.add((frame.shape, frame.dtype.name, frame.flags.writeable))
            return super().encode(frame)

    seen, dense = set(), (noise(np.random.default_rng(0), (9, 1, 3, 20, 30)) % 3).astype(dtype)
    assert_same(sb3buf.CompressedArray.from_array(dense, compression_method="watches")[:], dense)
    assert seen == {((3, 20, 30), dtype, False)}


@pytest.mark.parametrize("name", ["edges2", "none1"])
def test_a_name_may_end_in_a_digit(name):
    codecs.register(type("Second", (Sparse,), {"name": name}))
    assert codecs.get(name).get_config() == {"id": name}


@pytest.mark.parametrize("name", ["planes", "matches"])
def test_a_users_codec_may_keep_a_name_that_a_built_in_one_took_later(name, monkeypatch, tmp_path):
    dense = sprites(np.random.default_rng(0), 20, (60, 60))[:, None]
    built_in = pickle.dumps(sb3buf.CompressedArray.from_array(dense, compression_method=name))
    with monkeypatch.context() as patch:
        patch.setattr(registry, "_CLASSES", dict(registry._CLASSES))
        mine = codecs.register(type("Mine", (Sparse,), {"name": name}))
        assert type(codecs.get(name)) is mine
        assert codecs.names().count(name) == 1
        sb3buf.save(sb3buf.CompressedArray.from_array(dense, compression_method=name), tmp_path / "mine")
        assert_same(sb3buf.load(tmp_path / "mine")[:], dense)
        assert_same(pickle.loads(built_in)[:], dense)
    with pytest.raises(sb3buf.FormatError, match="register your codec"):
        sb3buf.load(tmp_path / "mine")


def test_files_and_pickles_pass_through_every_upgrade(monkeypatch):
    def step(limit):
        return lambda state: {**state, "max_bytes": (state["max_bytes"] or 0) + limit}

    now = upgrade.VERSION
    monkeypatch.setattr(upgrade, "VERSION", now + 2)
    monkeypatch.setattr(upgrade, "_STEPS", {**upgrade._STEPS, now: step(10**6), now + 1: step(7)})
    stored = samples.FIXTURES / "array-tiles"
    for array in (sb3buf.load(f"{stored}.sb3buf"), pickle.loads(Path(f"{stored}.pkl").read_bytes())):
        state = pickle.loads(pickle.dumps(array)).__getstate__()
        assert (state["version"], state["max_bytes"]) == (now + 2, 10**6 + 7)


@pytest.mark.parametrize("name", [name for name in sb3buf.__all__ if name.endswith(("Buffer", "Array"))])
def test_a_class_shows_its_source(name):
    assert inspect.getsource(getattr(sb3buf, name)).startswith(f"class {name}(")


SPACES = box((30, 30)), ACTIONS
HOLDERS = {
    "CompressedReplayBuffer": ((4, *SPACES), OPTIONS),
    "CompressedPrioritizedReplayBuffer": ((4, *SPACES), OPTIONS),
    "CompressedRolloutBuffer": ((4, *SPACES), ROLLOUT_OPTIONS),
    "TrajectoryBuffer": ((np.zeros((30, 30)),), TRAJECTORY_OPTIONS),
    "CompressedArray": (((4, 1, 30, 30),), ARRAY_OPTIONS),
}


@pytest.mark.parametrize("name", HOLDERS)
def test_each_compression_argument_is_taken_or_refused_by_name(name):
    holder = getattr(sb3buf, name)
    arguments, taken = HOLDERS[name]
    holder(*arguments, **{option: getattr(Options(), option) for option in taken})
    for option in {"compresion_method", *OPTIONS} - taken:
        with pytest.raises(TypeError, match=option):
            holder(*arguments, **{option: None})


def test_the_manual_lists_every_compression_argument():
    page = (ROOT / "docs" / "arguments.md").read_text(encoding="utf-8")
    table = page.split("\n## ")[0]
    assert set(re.findall(r"^\| `(\w+)`", table, re.MULTILINE)) == OPTIONS


@pytest.mark.parametrize("method", ["plain", {"key": "zstd"}])
def test_an_array_takes_one_codec(method):
    with pytest.raises(ValueError, match="must be one codec"):
        sb3buf.CompressedArray((4, 1, 30, 30), compression_method=method)


def resolve(method, arguments=None, **options):
    return Options(compression_method=method, compression_kwargs=arguments, **options).compression


class Masked(codecs.Codec):
    """Its arguments are spelt like those that the built-in codecs accept from sb3-extra-buffers."""

    def __init__(self, level=5, compresslevel=5, block_size=5, threads=5, elem_type=5, len_type=5, runs_type=5):
        self.level, self.compresslevel, self.block_size, self.threads = level, compresslevel, block_size, threads
        self.elem_type, self.len_type, self.runs_type = elem_type, len_type, runs_type

    encode, decode = Sparse.encode, Sparse.decode


@pytest.mark.parametrize("name", ["zstd-mine", "lz4mine", "rle-mine", "none-mine"])
@pytest.mark.parametrize("value", [64, None])
def test_a_users_codec_gets_each_argument_however_it_is_given(name, value):
    mine = codecs.register(type("Mine", (Masked,), {"name": name}))
    for argument in inspect.signature(Masked).parameters:
        wanted = mine(**{argument: value})
        for given in [(name, {argument: value}), ({"id": name, argument: value},), (wanted,)]:
            options = resolve(*given)
            assert options.codec.get_config() == wanted.get_config() and options.elem_type is None
            assert Options(**options.arguments()).compression.codec.get_config() == wanted.get_config()


@pytest.mark.parametrize("argument", ["threads", "block_size", "elem_type", "pos_type", "level", "other"])
def test_an_argument_that_nothing_takes_is_refused(argument):
    codecs.register(type("Mine", (Sparse,), {"name": "zstd-mine"}))
    for method in ("zstd-mine", "plain"):
        with pytest.raises(ValueError, match=argument):
            sb3buf.CompressedReplayBuffer(
                4, box((30, 30)), ACTIONS, compression_method=method, compression_kwargs={argument: 1}
            )


@pytest.mark.parametrize("options", [{"auto_slice": True}, {"decompression_kwargs": {"threads": 2}}])
def test_arguments_for_the_built_in_codecs_are_refused_for_a_users(options):
    codecs.register(Sparse)
    for method in ("sparse", {"key": "sparse"}):
        with pytest.raises(ValueError, match=next(iter(options))):
            resolve(method, **options)


def test_a_codec_whose_arguments_would_not_survive_saving_is_refused():
    @codecs.register
    class Forgetful(Sparse):
        name = "forgetful"

        def __init__(self, level=0, bits=1):
            self._level, self.bits = level, bits

    @codecs.register
    class Doubling(Sparse):
        name = "doubling"

        def __init__(self, size=1):
            self.size = 2 * size

    assert resolve("forgetful", {"bits": 2}).codec.bits == 2
    for given in [("forgetful3",), ("forgetful", {"level": 3}), ({"id": "forgetful", "level": 3},), (Forgetful(3),)]:
        with pytest.raises(ValueError, match="lose its argument 'level'"):
            resolve(*given)
    with pytest.raises(ValueError, match="loading would turn"):
        resolve("doubling")
