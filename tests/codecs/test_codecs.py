"""What is particular to one codec or transform. test_contract.py has what holds for all codecs."""

import gzip
import tracemalloc

import lz4.frame
import numpy as np
import pytest
import reference
import zstandard
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import assert_same, blobs, noise, sprites

import sb3buf
from sb3buf import codecs
from sb3buf.codecs.pipeline import Pipeline
from sb3buf.codecs.transforms import ColourTable, TableFull, ValueTable

seeded = settings(derandomize=True, deadline=None, max_examples=60, database=None)


def round_trip(codec, frame):
    data = codec.encode(frame)
    assert type(data) is bytes
    out = noise(np.random.default_rng(1), frame.shape, frame.dtype)
    assert codec.decode(data, out) is out
    assert_same(out, frame)
    return data


@pytest.mark.parametrize(
    ("spelling", "name", "level"),
    [
        ("GZIP", "gzip", 9),
        ("gzip1", "gzip", 1),
        ("igzip1", "igzip", 1),
        ("lz4", "lz4-frame", 0),
        ("zstd3", "zstd", 3),
        ("zstd-3", "zstd", -3),
        ("zstd/-5", "zstd", -5),
        ("lz4-frame/1", "lz4-frame", 1),
        ("lz4-block/5", "lz4-block", 5),
        ("lz4-block/-2", "lz4-block", -2),
        ("rle-jit", "rle", None),
        ("none1", "none", None),
        ("igzip9", "igzip", 3),
        ("lz4-block/16", "lz4-block", 12),
    ],
)
def test_spellings(spelling, name, level):
    codec = codecs.get(spelling)
    assert (codec.name, codec.get_config().get("level")) == (name, level)
    round_trip(codec, blobs(np.random.default_rng(0), (20, 30)))


@pytest.mark.parametrize(
    ("spelling", "options", "message"),
    [
        ("zsdt", {}, "nearest is 'zstd'"),
        ("gzip10", {}, "levels 0 to 9"),
        ("edges3", {}, "unknown codec 'edges3'; the nearest is 'edges'"),
        ("edges", {"level": 3}, "takes no options"),
        ("gzip1", {"compresslevel": 5}, "more than one level"),
        ("rle", {"len_type": "float32"}, "integer dtype"),
        ("rle", {"elem_type": "object"}, "numeric dtype"),
        ("rle", {"elem_type": ">u2"}, "native byte order"),
    ],
)
def test_bad_names_and_options(spelling, options, message):
    with pytest.raises(ValueError, match=message):
        codecs.get(spelling, **options)


def test_library_codecs_write_their_libraries_formats():
    frame = blobs(np.random.default_rng(0), (20, 30))
    readers = {"gzip": gzip.decompress, "igzip": gzip.decompress, "zstd": zstandard.decompress}
    for name, decompress in {**readers, "lz4": lz4.frame.decompress}.items():
        assert decompress(codecs.get(name).encode(frame)) == frame.tobytes()


def test_zstd_uses_the_level_of_each_codec_in_turn():
    frame = blobs(np.random.default_rng(0), (200, 300))
    expected = {level: zstandard.compress(frame.tobytes(), level) for level in (19, -5, 3)}
    assert len(set(expected.values())) == 3
    for level, data in expected.items():
        assert codecs.get("zstd", level=level).encode(frame) == data


@pytest.mark.parametrize("name", ["gzip1", "igzip", "lz4-frame"])
def test_a_stream_that_goes_on_beyond_its_frame_is_refused_unread(name):
    codec, out = codecs.get(name), np.zeros(100, np.uint8)
    followed, huge = codec.encode(out) + b"more", codec.encode(np.zeros(8 << 20, np.uint8))
    tracemalloc.start()
    try:
        for data in (followed, huge):
            with pytest.raises(sb3buf.FormatError, match="damaged"):
                codec.decode(data, out)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 2 << 20


@seeded
@given(
    st.lists(st.tuples(st.integers(0, 3), st.integers(1, 700)), min_size=1, max_size=8),
    st.sampled_from(["uint8", "int16", "float32"]),
    st.sampled_from(["uint8", "int8", "uint16", "uint32"]),
    st.sampled_from([None, "uint8", "uint16"]),
)
def test_rle_matches_the_reference(runs, dtype, len_type, pos_type):
    frame = np.repeat(*zip(*runs, strict=True)).astype(dtype)
    data = round_trip(codecs.get("rle", len_type=len_type, pos_type=pos_type), frame)
    assert data == reference.rle_encode(frame, len_type, pos_type)


def test_rle_refuses_a_run_that_is_not_where_it_says():
    codec, out = codecs.get("rle", len_type="uint8", pos_type="uint8"), np.empty(5, np.uint8)
    assert codec.decode(bytes([7, 2, 0, 9, 3, 2]), out).tolist() == [7, 7, 9, 9, 9]
    with pytest.raises(sb3buf.FormatError, match="damaged rle"):
        codec.decode(bytes([7, 2, 0, 9, 3, 1]), out)


def test_auto_slice_makes_lengths_and_positions_uint8():
    frame = np.full((144, 256), 7, np.uint8)
    data = round_trip(codecs.get("rle", len_type="uint16", pos_type="uint16", auto_slice=True), frame)
    assert data == reference.rle_encode(frame, "uint8", "uint8")


@pytest.mark.parametrize(
    ("values", "elem_type", "named"),
    [([1, 0.25], "uint8", "0.25"), ([300.0], "uint8", "300"), ([-0.0], "int8", "-0"), ([0.1], "float16", "0.1")],
)
def test_rle_refuses_an_elem_type_that_loses_a_value(values, elem_type, named):
    with pytest.raises(ValueError, match=f"value {named}"):
        codecs.get("rle", elem_type=elem_type).encode(np.array(values, np.float32))
    with pytest.raises(ValueError, match="value -1"):
        codecs.get("rle", elem_type="uint8").encode(np.array([-1], np.int8))
    assert len(round_trip(codecs.get("rle", elem_type=elem_type), np.full(9, 3, np.float32))) <= 4


@seeded
@given(st.integers(0, 999), st.integers(8, 300), st.integers(16, 700), st.floats(0, 0.02))
def test_edges_matches_the_reference(seed, height, width, speckle):
    random = np.random.default_rng(seed)
    frame = blobs(random, (height, width))
    frame[random.random(frame.shape) < speckle] = 200
    data = round_trip(codecs.get("edges"), frame)
    assert_same(reference.edges_decode(data[5:], height, width), frame)


@pytest.mark.parametrize("shape", [(84, 84), (30, 47), (130, 90)])
def test_tiles_matches_the_reference(shape):
    frame = np.tile(sprites(np.random.default_rng(0), 1, (8, 8))[0], (20, 20))[: shape[0], : shape[1]]
    data = round_trip(codecs.get("tiles"), frame)
    record = 5 + int.from_bytes(data[1:5], "little")
    assert_same(reference.tiles_decode(data[record:], data[5:record], *shape), frame)


def test_auto_alone_is_small_on_masks_and_floats_and_no_worse_than_raw_on_noise():
    auto, random = codecs.get("auto"), np.random.default_rng(0)
    mask = blobs(random, (144, 256))
    size = len(round_trip(auto, mask))
    assert size < 0.75 * len(codecs.get("gzip9").encode(mask))
    assert len(round_trip(auto, mask[..., None] / np.float32(255))) < 1.2 * size + 40
    assert len(round_trip(auto, noise(random, (84, 84)))) == 84 * 84 + 1


def test_auto_alone_refuses_a_codec_or_a_value_just_beyond_the_last():
    auto, out = codecs.get("auto"), np.empty(2, np.uint16)
    narrowed = bytes([0x80, 1, 7, 0])  # raw numbers, into a table of 0 and 7
    assert auto.decode(narrowed + bytes([1, 0]), out).tolist() == [7, 0]
    for data, message in [(narrowed + bytes([2, 0]), "not in its table"), (bytes([3, 0, 0, 0, 0]), "known codec")]:
        with pytest.raises(sb3buf.FormatError, match=message):
            auto.decode(data, out)


@pytest.mark.parametrize("entries", [[1, 2], [0, 5, 5], [0, 0]])
def test_a_stored_value_table_starts_with_zero_and_repeats_nothing(entries):
    with pytest.raises(sb3buf.FormatError, match="damaged value table"):
        ValueTable(codecs.FrameType((1,), np.dtype("u2")), np.array(entries, "u2"))


def undone(transform, numbers):
    kernel, settings, growth = transform.undoing()
    out = np.full(numbers.size * growth + 64, 7, np.uint8)
    kernel(numbers.ravel(), out[:-64], *settings)
    assert (out[-64:] == 7).all()  # such as another group's plane
    return out[:-64]


def stored_pipeline(stack, tables):
    """For items of six planes."""
    state = {"order": "first", "stack": stack, "codec": {"id": "none"}, "colours": np.array([0, 0x0201], "u4")}
    return Pipeline.from_state(state, (6, 4, 4), np.dtype(np.uint8), tables)


def test_stored_pipelines_share_an_equal_colour_table_only_for_equal_frames():
    tables = {}
    first, again, other = (stored_pipeline(stack, tables) for stack in (2, 2, 3))
    assert first.transforms[0] is again.transforms[0] is not other.transforms[0]
    for pipeline, stack, pixel in [(first, 2, [1, 2, 0]), (other, 3, [1, 2])]:
        out = undone(pipeline.transforms[0], np.ones(16 * stack, np.uint8))
        assert out.tolist() == np.repeat(pixel * stack, 16).tolist()


@pytest.mark.parametrize("stack", [4, -2])
def test_a_stored_stack_must_divide_its_item(stack):
    with pytest.raises(sb3buf.FormatError, match=f"no stack of {stack}"):
        stored_pipeline(stack, {})


@pytest.mark.parametrize("dtype", ["u2", "u4", "u8"])
def test_a_value_table_numbers_256_patterns_and_no_more(dtype):
    random, palette = np.random.default_rng(0), ValueTable(codecs.FrameType((1,), np.dtype(dtype)))
    patterns = np.concatenate([np.zeros(1, dtype), np.unique(noise(random, (400,), dtype) | 1)[:255]])
    for known in (3, 100, 256):
        values = random.permutation(np.tile(patterns[:known], 40))
        numbers = palette.apply(values)
        assert_same(palette.entries[numbers], values)
        assert_same(undone(palette, numbers).view(dtype), values)
    with pytest.raises(TableFull):
        palette.apply(np.array([2], dtype))


@pytest.mark.parametrize("area", [31, 32, 64, 3001])
@pytest.mark.parametrize("colours", [31, 32, 63, 64, 95, 96, 255])
@pytest.mark.parametrize("planes", [2, 3, 4])
def test_a_colour_table_holds_whole_pixels(planes, colours, area):
    random, table = np.random.default_rng(0), ColourTable(codecs.FrameType((planes, 1, area), np.dtype(np.uint8)))
    palette = (np.arange(1, colours + 1)[:, None] * [1, 3, 5, 7][:planes]).astype(np.uint8)
    table.apply(np.ascontiguousarray(np.repeat(palette[..., None], area, axis=-1)))
    assert len(table.entries) == colours + 1
    pixels = palette[random.integers(colours, size=(2, area))]
    frames = np.ascontiguousarray(pixels.swapaxes(1, 2))
    numbers = table.apply(frames)
    assert_same(table.entries[numbers].view(np.uint8).reshape(2, -1, 4)[..., :planes].swapaxes(1, 2), frames)
    assert_same(undone(table, numbers), frames.ravel())
