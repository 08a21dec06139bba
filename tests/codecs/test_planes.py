import math

import numpy as np
import pytest
import reference
import samples
from oracle import assert_same
from reference_planes import read_record
from test_format_page import alone, both_decoders, library_decode, page_bytes, page_frame

import sb3buf
from sb3buf._kernels.tables import JOB_COLUMNS
from sb3buf.codecs import FrameType


def scene(shape, dtype, count=5):
    """Frames with every kind of group, in any number of channels."""
    height, width = (1, *shape)[-2:]
    frames = samples.landscape(count, height, width)[:, np.arange(math.prod(shape[:-2])) % 3].reshape(count, *shape)
    return frames if dtype == "uint8" else (frames * np.float32(101.3)).astype(dtype)


def grain(*shape):
    return np.random.default_rng(0).integers(100, 132, shape, np.uint8)


def stored(frames, tmp_path):
    """The state of a file of (steps, envs, *shape) frames, which must first read back whole."""
    array = sb3buf.CompressedArray.from_array(frames, compression_method="planes")
    assert_same(array[:], frames)
    sb3buf.save(array, tmp_path / "frames.sb3buf")
    return reference.read_file(tmp_path / "frames.sb3buf")


def sizes(state):
    return [sum(part.size for part in state["store"][parts]) for parts in ("segments", "contexts")]


@both_decoders
def test_the_example(decode):
    assert_same(decode("planes", alone(page_bytes("planes-record")), (8, 8), np.uint8), page_frame("planes-frame"))


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        *(((channels, 21, 75), "uint8") for channels in (1, 2, 3, 4, 16)),
        *(((3, 24, width), "uint8") for width in (8, 9, 31, 63, 64, 65, 129)),
        ((1, 67, 67), "uint8"),  # over 64 chunks
        ((1, 23, 29), "uint16"),
        ((2, 23, 29), "float16"),  # four planes, yet no colours
        ((1, 23, 29), "float32"),
        ((3, 20, 16), "int32"),
    ],
)
def test_the_reference_reads_what_is_written(shape, dtype, tmp_path):
    frames = scene(shape, dtype)
    state = stored(frames[:, None], tmp_path)
    assert_same(reference.read_array(state), frames[:, None])
    assert sizes(state)[0] < 0.8 * frames.nbytes
    data = sb3buf.codecs.get("planes").encode(frames[1])
    assert len(data) < frames[1].nbytes
    assert_same(reference.decode_frame("planes", data, shape, dtype), frames[1])


def test_the_fixture_has_every_kind_of_group_and_a_shifted_key():
    store = reference.read_file(samples.fixture("array-planes-rgb.sb3buf"))["store"]
    segment, count = store["segments"][0].tobytes(), store["table"][0, 2]
    _, ends = reference._entries(segment, count)
    records = [read_record(segment[ends[n] : ends[n + 1]], 3, 21 * 75) for n in range(count)]
    assert len({group[:3] for _, groups, _ in records for group in groups}) == 8
    assert records[1][0] == records[0][0] + 2  # an env has every second frame


@pytest.mark.parametrize("shape", [(7, 9), (64, 7), (17, 8, 8), (63,)])
def test_frames_that_do_not_suit_are_stored_raw(shape):
    codec, frame = sb3buf.codecs.get("planes"), np.ones(shape, np.uint8)
    assert not codec.suits(FrameType(shape, frame.dtype))
    assert codec.encode(frame) == b"\3" + frame.tobytes()
    with pytest.raises(sb3buf.FormatError, match="never stored so"):
        codec.decode(alone(bytes(5)), frame)


def test_noise_blanks_and_repeats_mix_with_records(tmp_path):
    frames = scene((3, 21, 75), "uint8", 12)
    frames[[1, 2, 7]] = np.random.default_rng(0).integers(256, size=frames[:3].shape)
    frames[4], frames[9] = 0, frames[8]
    stacks = np.stack([np.concatenate(frames[n : n + 3]) for n in range(10)])[:, None]
    assert_same(reference.read_array(stored(stacks, tmp_path)), stacks)


@pytest.mark.parametrize(("down", "across"), [(0, 0), (0, 2), (0, -1), (1, 0)])
def test_a_still_or_scrolling_backdrop_is_kept_once(down, across, tmp_path):
    wall = grain(3, 90, 140)
    frames = np.array([wall[:, down * t :, 20 + across * t :][:, :64, :96] for t in range(5)])
    frames[np.arange(5), :, 30, np.arange(5)] = 0
    records, keys = sizes(stored(frames[:, None], tmp_path))
    assert keys < 1.1 * frames[0].nbytes and records < 0.1 * frames.nbytes


def test_envs_share_a_backdrop(tmp_path):
    frames = np.tile(grain(1, 32, 64), (20, 50, 1, 1, 1))
    frames[..., 0, :4] = np.random.default_rng(1).integers(256, size=(20, 50, 1, 4))
    records, keys = sizes(stored(frames, tmp_path))
    assert keys < 3 * 32 * 64 and records < 0.03 * frames.nbytes


def test_each_new_level_gets_a_key_and_full_contexts_are_left_behind(tmp_path):
    frames = np.repeat(grain(40, 1, 1, 32, 64), 24, axis=0)
    frames[:, 0, 0, 0, 0] = np.arange(len(frames)) % 24
    state = stored(frames, tmp_path)
    assert len(state["store"]["contexts"]) > 1
    assert sum(sizes(state)) < 0.2 * frames.nbytes


def test_the_encoder_claims_the_room_for_each_key():
    claims, codec = [], sb3buf.codecs.get("planes")
    encoder = codec.start_encoding(FrameType((32, 64), np.dtype(np.uint8)), 1, claims.append)
    context, first = encoder.context, encoder.context.data.size
    claims.clear()
    for frame in np.repeat(grain(4, 32 * 64), 24, axis=0):
        encoder.run(frame, np.zeros((1, JOB_COLUMNS), np.int64))
    assert sum(claims) >= context.data.size - first > 3 * 32 * 64


def test_keys_that_never_pay_become_rare(tmp_path):
    frames = grain(600, 1, 1, 32, 32)
    assert sizes(stored(frames, tmp_path))[1] < 0.025 * frames.nbytes


def test_the_page_and_the_library_agree_on_which_records_are_valid():
    def outcome(decode, record, error):
        try:
            return decode("planes", alone(record, bytes(range(200))), (8, 8), np.uint8).tolist()
        except error:
            return None

    record = page_bytes("planes-record")
    changed = [record[:at] + bytes([byte]) + record[at + 1 :] for at in range(len(record)) for byte in range(256)]
    too_wide = record[:10] + b"\x09\0\0\0" + bytes(9)
    for other in [*(record[:end] for end in range(1, len(record))), record + b"\0", too_wide, *changed]:
        expected = outcome(reference.decode_frame, other, ValueError)
        assert outcome(library_decode, other, sb3buf.FormatError) == expected, other.hex(" ")
