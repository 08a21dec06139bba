"""What a store chooses for which frames."""

import errno
from functools import partial

import numpy as np
import pytest
import reference
import zstandard
from oracle import ACTIONS, assert_same, assert_same_samples, blobs, box, noise, sprites, transition
from stable_baselines3.common.buffers import ReplayBuffer

import sb3buf
from sb3buf.codecs.layout import Layout
from sb3buf.codecs.selection import Selector, Tally
from sb3buf.codecs.transforms import ColourTable
from sb3buf.codecs.trial import Candidate, Trial
from sb3buf.storage.housekeeping import Housekeeper


@pytest.mark.parametrize("method", ["zstd", "gzip", "lz4-block"])
def test_a_library_gets_pixels_or_planes_whichever_is_smaller(method):
    random = np.random.default_rng(0)
    words = noise(random, (300, 4, 3))  # runs of four pixels that recur, which are too short to match in a plane
    pixels = words[random.integers(30, size=(12, 1, 32, 8))].reshape(12, 1, 32, 32, 3).transpose(0, 1, 4, 2, 3)
    planes = pixels.copy()
    planes[:, :, 0], planes[:, :, 1:] = noise(random, (12, 1, 32, 32)), 7
    for dense, interleaved in ((pixels, True), (planes, False)):
        array = sb3buf.CompressedArray.from_array(dense, compression_method=method)
        assert ("interleaved" in array.codec) == interleaved
        assert_same(array[:], dense)
        assert_same(reference.read_item(array.__getstate__()["store"], 11, 0), dense[11, 0])


@pytest.mark.parametrize("fault", ["shorter", "longer", "cut"])
def test_a_batch_of_zstd_records_must_each_fill_a_frame(fault):
    record = zstandard.compress(bytes(range(100)) * {"shorter": 5, "longer": 7, "cut": 6}[fault])
    batch = sb3buf.codecs.Batch.of_record(
        record[: -9 if fault == "cut" else None], np.zeros(0, np.uint8), np.zeros(600, np.uint8)
    )
    with pytest.raises(sb3buf.FormatError, match="damaged zstd"):
        sb3buf.codecs.get("zstd").decode_batch(batch)


@pytest.mark.parametrize("channels", [4, 5, 6, 7, 8, 9, 11, 12, 16, 20, 28])
@pytest.mark.parametrize("dtype", ["u1", "f2", "f4", "i8"])
def test_channels_last_stacks_of_colour_frames(channels, dtype):
    dense = noise(np.random.default_rng(0), (3, 2, 29, 31, channels), dtype)
    for given in (dense, dense.transpose(0, 1, 4, 2, 3)):
        array = sb3buf.CompressedArray.from_array(given, compression_method="none")
        assert_same(array[:], given)
        assert_same(reference.read_item(array.__getstate__()["store"], 2, 1), given[2, 1])


def test_a_slow_codec_must_save_more_than_a_little():
    frames = np.random.default_rng(0).integers(128, size=(20, 1, 4096), dtype=np.uint8)
    assert len(zstandard.compress(frames[0].tobytes())) < 0.9 * 4096
    assert sb3buf.CompressedArray.from_array(frames).codec == "none"
    assert sb3buf.CompressedArray.from_array(frames // 32).codec != "none"


def test_small_grids_are_compressed_and_vectors_stay_plain():
    video = sprites(np.random.default_rng(0), 2001, (10, 10))[..., None] == np.array([1, 60, 61, 121])
    ours, stock = (
        it(2000, box((10, 10, 4), bool), ACTIONS, "cpu") for it in (sb3buf.CompressedReplayBuffer, ReplayBuffer)
    )
    for buffer in (ours, stock):
        for step in range(2000):
            buffer.add(*transition(video[step, None], video[step + 1, None], 1))
    assert_same_samples(ours, stock)
    assert ours.memory_report().ratio > 8
    for space in (box((400,)), box((10, 10), np.float32)):
        assert type(sb3buf.CompressedReplayBuffer(9, space, ACTIONS).observations) is np.ndarray


def shaded(random, count):
    """Smooth colour with a fresh grain in each frame, so that no run of pixels comes again."""
    y, x = np.indices((48, 64))
    smooth = np.array([[y + x + time, 2 * y + time, 3 * x - time] for time in range(count)])
    return (smooth + random.integers(4, size=(count, 1, 48, 64))).astype(np.uint8)


def drawn(random, count):
    """A textured wall of many colours, which slides by."""
    wall = np.tile(noise(random, (3, 24, 37)), (1, 2, 3))
    return np.array([np.roll(wall, (5 * time, 9 * time), (1, 2))[:, :48, :64] for time in range(count)])


@pytest.mark.parametrize(("scene", "codec"), [(shaded, "planes"), (drawn, "matches")])
def test_auto_tells_shaded_frames_from_drawn_ones(scene, codec):
    dense = scene(np.random.default_rng(0), 100)[:, None]
    array = sb3buf.CompressedArray.from_array(dense)
    assert array.codec == codec
    assert_same(array[:], dense)


def test_auto_settles_when_two_scenes_alternate():
    random, array, codecs = np.random.default_rng(0), sb3buf.CompressedArray((3000, 1, 3, 48, 64)), []
    day, night = drawn(random, 200), shaded(random, 100)
    for row, frame in enumerate(np.concatenate([day, night] * 10)):
        array[row] = frame[None]
        codecs.append(array.codec)
    assert len(set(codecs[:1500])) > 1 and len(set(codecs[1500:])) == 1


def looping(random, count, period=6):
    """Shaded frames that come again. A short trial ends before a dictionary has taken them in."""
    return shaded(random, period)[np.arange(count) % period]


def test_auto_notices_a_loop_and_stores_the_earlier_frames_again():
    dense = looping(np.random.default_rng(0), 1500)[:, None]
    early = sb3buf.CompressedArray.from_array(dense[:500])
    sizes = [sb3buf.CompressedArray.from_array(dense, compression_method=it).nbytes for it in ("tiles", "matches")]
    array, again = (sb3buf.CompressedArray.from_array(dense) for _ in range(2))
    assert early.codec == "planes" != array.codec
    assert array.nbytes == again.nbytes < 1.1 * min(sizes) < early.nbytes
    assert_same(array[:], dense)


def test_what_a_long_trial_chose_gives_way_to_noise():
    random, array = np.random.default_rng(0), sb3buf.CompressedArray((10_000, 1, 3, 48, 64))
    array[:1000] = looping(random, 1000)[:, None]
    assert array.codec == "matches"
    array[1000:1100] = noise(random, (100, 1, 3, 48, 64))
    assert array.codec == "none"


def test_a_long_trial_after_an_undone_write_finds_nothing_to_try(monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    dense = looping(np.random.default_rng(0), 900)[:, None]
    array = sb3buf.CompressedArray(dense.shape)
    with monkeypatch.context() as patched, pytest.raises(KeyboardInterrupt):
        patched.setattr(Housekeeper, "_run_long_trial", interrupt)
        array[:] = dense
    array[:] = dense
    assert_same(array[:], dense)


def test_a_disk_without_room_to_store_frames_again_refuses_no_write(monkeypatch):
    def rewrite(housekeeper, *rows, real=Housekeeper._rewrite):
        if housekeeper._writer.writes > 64:
            raise OSError(errno.ENOSPC, "No space left on device")
        real(housekeeper, *rows)

    monkeypatch.setattr(Housekeeper, "_rewrite", rewrite)
    dense = looping(np.random.default_rng(0), 900)[:, None]
    array = sb3buf.CompressedArray.from_array(dense)
    assert len(array.store.pipelines) == 2
    assert_same(array[:], dense)


def test_frames_that_grow_sharply_bring_the_review_forward():
    random, array = np.random.default_rng(0), sb3buf.CompressedArray((100_000, 1, 48, 64))
    array[:500] = sprites(random, 500, (48, 64))[:, None]
    assert array.codec != "none"
    array[500:600] = noise(random, (100, 1, 48, 64))
    assert array.codec == "none"


def test_a_colour_table_is_not_kept_for_frames_of_another_shape():
    random, array = np.random.default_rng(0), sb3buf.CompressedArray((400, 1, 4, 48, 64))
    colours = noise(random, (9, 4))[[blobs(random, (48, 64)) for _ in range(401)]].transpose(0, 3, 1, 2)
    stacks = np.concatenate([colours[100:-1, :2], colours[101:, :2]], axis=1)
    dense = np.concatenate([colours[:100], stacks])[:, None]
    array[:100] = dense[:100]
    assert array.codec == "colour table + edges"
    array[100:] = dense[100:]
    assert array.codec == "colour table + edges, stacks of 2"
    assert_same(array[:], dense)


def test_after_a_table_overflows_another_is_started_only_after_ever_longer_waits():
    history = np.float32([[blobs(np.random.default_rng(seed), (48, 64)) for seed in range(4)]])
    selector = Selector(sb3buf.codecs.get("zstd"), True, 1000)

    def starts_table(writes):
        return "value table" in str(selector.review(history, None, True, writes, Tally()))

    assert starts_table(0)
    selector.overflowed(100)
    assert not starts_table(101) and starts_table(200)
    selector.overflowed(300)
    assert not starts_table(400) and starts_table(1000)


def test_a_named_codec_stays_where_a_device_decodes_only_others():
    dense = sprites(np.random.default_rng(0), 9, (48, 64))[:, None]
    array = sb3buf.CompressedArray(dense.shape, compression_method="zstd")
    array.store.suit_device([type(sb3buf.codecs.get("tiles"))])
    array[:] = dense
    assert array.codec == "zstd3"
    assert_same(array[:], dense)


def test_frames_that_come_seldom_are_compressed_though_no_trial_meets_one():
    dense = np.zeros((400, 1, 96, 96), np.uint8)
    dense[37::50, 0] = sprites(np.random.default_rng(0), 8, (96, 96))
    array = sb3buf.CompressedArray.from_array(dense)
    assert array.nbytes < dense[37::50].nbytes
    assert_same(array[:], dense)


def _stackings():
    """Each axis of a frame, and each place for a new one."""
    for shape in [(40, 44), (3, 40, 44), (40, 44, 3), (600,)]:
        yield from ((shape, np.concatenate, axis) for axis in range(len(shape)))
        yield from ((shape, np.stack, axis) for axis in range(len(shape) + 1))


@pytest.mark.parametrize("direction", [1, -1])
@pytest.mark.parametrize(("shape", "join", "axis"), list(_stackings()))
def test_a_stack_is_found_on_any_axis_and_in_either_direction(shape, join, axis, direction):
    random = np.random.default_rng(0)
    frames = np.array([blobs(random, (40, 44)) for _ in range(104)])
    if len(shape) == 1:
        frames = frames.reshape(104, -1)[:, 500:1100]
    elif len(shape) == 3:
        frames = np.moveaxis(noise(random, (256, 3))[frames], -1, 1 + shape.index(3))
    items = np.array([join(frames[time : time + 4][::direction], axis) for time in range(100)])
    array, alone = (
        sb3buf.CompressedArray.from_array(it, env_axis=False, compression_method="zstd") for it in (items, frames)
    )
    assert array.store.payload_bytes <= 1.05 * alone.store.payload_bytes
    assert_same(array[:], items)
    assert_same(reference.read_item(array.__getstate__()["store"], 99, 0), items[99])

    ours, stock = (it(40, box(items.shape[1:]), ACTIONS, "cpu") for it in (sb3buf.CompressedReplayBuffer, ReplayBuffer))
    for time in range(30):
        for buffer in (ours, stock):
            buffer.add(*transition(items[time, None], items[time + 1, None], 1))
    assert ours.observations.codec.endswith("stacks of 4" if direction == 1 else "stacks of 4, newest first")
    assert_same_samples(ours, stock)


def speckled(random, share, classes):
    masks = np.array([[blobs(random, (96, 128))] for _ in range(400)])
    return np.where(random.random(masks.shape) < share, random.integers(classes, size=masks.shape), masks).astype("u1")


def softmax(random, grain):
    scores = 6.0 * (speckled(random, 0, 1)[:, :, ::2, ::2] % 5 == np.arange(5)[:, None, None])
    scores = np.exp(
        (scores + np.roll(scores, 1, 2) + np.roll(scores, 1, 3)) / 3 + grain * random.normal(size=scores.shape)
    )
    return scores / scores.sum(axis=1, keepdims=True)


@pytest.mark.parametrize(
    "scene",
    [
        *(partial(speckled, share=share, classes=classes) for share in (0.003, 0.03, 0.3) for classes in (3, 32)),
        *(lambda random, grain=grain: (softmax(random, grain) * 255).astype(np.uint8) for grain in (0.02, 0.5)),
        *(lambda random, grain=grain: softmax(random, grain).astype(np.float16) for grain in (0.02, 0.5)),
        *(lambda random, top=top: random.integers(top, size=(400, 1, 64, 64), dtype=np.uint8) for top in (16, 64)),
    ],
)
def test_no_speed_is_worth_a_quarter_more_than_zstd(scene):
    frames = scene(np.random.default_rng(0))
    auto, zstd = (
        sb3buf.CompressedArray.from_array(frames, env_axis=False, compression_method=it) for it in ("auto", "zstd")
    )
    assert auto.nbytes <= 1.25 * zstd.nbytes


def test_upright_stripes_that_change_at_their_foot_are_no_stack():
    frames = np.tile(np.arange(64, dtype=np.uint8) // 8, (40, 1, 50, 1))
    frames[:, :, 45:, 20:30] = np.arange(40)[:, None, None, None] % 2 * 9
    frames[::2] = frames[0, 0, 0]
    assert "stack" not in sb3buf.CompressedArray.from_array(frames[:, None]).codec


def textured(random, count, shades=200):
    """Grainy slopes in colours whose values say nothing of their shade, as a game's palette draws them."""
    palette = noise(np.random.default_rng(1), (256, 3))
    y, x = np.indices((64, 64))
    slopes = [(y // 4 + x + 37 * time + random.integers(3, size=y.shape)) % shades for time in range(count)]
    return palette[slopes].transpose(0, 3, 1, 2)[:, None]


def test_colours_that_touch_get_near_numbers_and_none_is_lost():
    frames = textured(np.random.default_rng(0), 12)
    table = ColourTable(sb3buf.codecs.FrameType(frames.shape[2:], frames.dtype))
    table.apply(np.full_like(frames[0], 99))  # a colour that the frames lack
    numbers = table.apply(frames).reshape(-1, 64, 64)
    in_order = table.sorted_by_adjacency(numbers)
    errors = np.diff(in_order.apply(frames).reshape(numbers.shape).view(np.int8), axis=1)
    assert np.median(abs(errors)) <= 2 < 20 < np.median(abs(np.diff(numbers.view(np.int8), axis=1)))
    assert sorted(in_order.entries) == sorted(table.entries) and in_order.entries[0] == 0


def test_a_palette_is_sorted_for_planes_and_again_once_it_has_grown(monkeypatch):
    monkeypatch.setattr("sb3buf.codecs.selection._FIRST_LONG_TRIAL", 64)
    random = np.random.default_rng(0)
    dense = np.concatenate([textured(random, 70, 150), textured(random, 300)])
    array = sb3buf.CompressedArray(dense.shape)
    array[:60] = dense[:60]
    assert array.codec == "colour table + zstd3"
    array[60:70] = dense[60:70]
    first = array.store.pipeline
    array[70:] = dense[70:]
    assert str(first) == array.codec == "colour table + planes"
    assert first.transforms[0].growth > 1.3 and array.store.pipeline.transforms[0].growth == 1
    assert_same(array[:], dense)


@pytest.mark.parametrize("frames_that_fit", range(16, 22))
def test_a_long_trial_has_enough_frames_wherever_enough_fit(frames_that_fit, monkeypatch):
    monkeypatch.setattr("sb3buf.codecs.selection._FIRST_LONG_TRIAL", 64)
    dense = textured(np.random.default_rng(0), 70)
    monkeypatch.setattr("sb3buf.storage.housekeeping._LONG_BYTES", frames_that_fit * dense[0].nbytes)
    assert sb3buf.CompressedArray.from_array(dense).codec == "colour table + planes"


def test_a_long_trial_judges_every_codec_on_the_same_scenes():
    random = np.random.default_rng(0)
    frames = np.concatenate([sprites(random, 32, (48, 64)), noise(random, (32, 48, 64))])
    trial = Trial([frames[None]], Layout.of_stack((48, 64)), None, (), long=True)
    sizes = [trial.size(trial.build(Candidate((), sb3buf.codecs.get(it)))) for it in ("zstd", "matches")]
    assert min(sizes) > 0.9 * 48 * 64


@pytest.mark.parametrize("stack", [1, 3])
def test_matches_gives_pixels_of_frames_of_every_kind(stack):
    random = np.random.default_rng(0)
    frames = drawn(random, 40)
    frames[20], frames[25], frames[30] = noise(random, frames[0].shape), 0, frames[29]
    items = np.array([frames[time : time + stack].transpose(0, 2, 3, 1) for time in range(37)])
    arguments = 40, box(items.shape[1:]), ACTIONS, "cpu"
    ours, stock = sb3buf.CompressedReplayBuffer(*arguments, compression_method="matches"), ReplayBuffer(*arguments)
    for time in range(36):
        for buffer in (ours, stock):
            buffer.add(*transition(items[time, None], items[time + 1, None], 1))
    pipeline = ours.observations.store.pipeline
    assert pipeline.layout.stack == stack and not len(pipeline.program.stages)
    assert_same_samples(ours, stock, 200)
