import numpy as np
import pytest
import reference
import samples
from oracle import assert_same, blobs, noise
from test_format_page import alone, both_decoders, page_bytes, page_frame

import sb3buf
from sb3buf import CompressedArray
from sb3buf._kernels.tables import JOB_COLUMNS

PLAIN, NO_PALETTE = 0xFFFFFF, 0xFFFFFE


def record(tokens, words=(), literals=b"", count=None, palette=PLAIN):
    """Tokens are (count, source, length)."""
    header = len(tokens), len(words), len(literals) if count is None else count, palette
    numbers = [count | source << 3 | length << 9 for count, source, length in tokens] + list(words)
    return b"".join(it.to_bytes(3, "little") for it in header) + np.array(numbers, "<u2").tobytes() + literals


def assert_both_read(dense, path):
    array = CompressedArray.from_array(dense, compression_method="matches")
    sb3buf.save(array, path)
    assert_same(array[:], dense)
    assert_same(reference.read_array(reference.read_file(path)), dense)


def wallpaper(random, planes, height, width):
    """Runs, short periods, repeats from far away, shading and noise, in bands."""
    palette, (y, x) = noise(random, (64, planes)), np.indices((height, width))
    kinds = [y * 0, x % 2, x % 5 + y % 3, blobs(random, (height, width)), random.integers(64, size=(height, width))]
    frame = palette[np.choose((y * width + x) * 7 // (height * width) % 5, kinds)]
    frame[-1] = x[0, :, None] * 3 + random.integers(4, size=(width, planes))
    return np.ascontiguousarray(np.moveaxis(frame, -1, 0))


@both_decoders
def test_the_example_on_the_page(decode):
    frame = decode("matches", alone(page_bytes("matches-record")), (3, 4, 8), np.uint8)
    assert_same(frame[0], page_frame("matches-plane"))
    assert frame[:, 0, 5:7].T.tolist() == [[10, 20, 30], [13, 22, 32]]


@pytest.mark.parametrize("planes", [1, 2, 3, 4, 5])
@pytest.mark.parametrize("size", [(7, 33), (64, 64), (45, 1), (40, 2), (3, 300)])
def test_the_reference_decodes_every_depth(planes, size):
    frame, codec = wallpaper(np.random.default_rng(planes), planes, *size), sb3buf.codecs.get("matches")
    data = codec.encode(frame)
    assert len(data) < 0.7 * frame.nbytes or min(size) < 7
    assert_same(reference.decode_frame("matches", data, frame.shape, frame.dtype), frame)
    assert_same(codec.decode(data, np.empty_like(frame)), frame)


def test_runs_and_literals_longer_than_a_word_can_count():
    frame, codec = np.full((500, 600), 7, np.uint8), sb3buf.codecs.get("matches")
    frame[:120] = noise(np.random.default_rng(0), (120, 600))
    data = codec.encode(frame)
    assert len(data) < 120 * 600 + 100
    assert_same(reference.decode_frame("matches", data, frame.shape, frame.dtype), frame)
    assert_same(codec.decode(data, np.empty_like(frame)), frame)


@pytest.mark.parametrize("planes", [1, 2, 3, 4])
def test_a_scrolling_scene_is_found_in_earlier_frames(planes, tmp_path):
    scenes = noise(np.random.default_rng(0), (2, planes, 64, 48))
    dense = np.array([scenes[:, :, time % 8 : time % 8 + 48] for time in range(24)])
    assert_both_read(dense[:6], tmp_path / "a")
    long = CompressedArray.from_array(np.tile(dense, (30, 1, 1, 1, 1)), compression_method="matches")
    assert long.nbytes < 0.15 * 30 * dense.nbytes  # each frame alone is noise


def test_colours_that_recur_come_from_a_palette():
    frames = samples.scroller(400)
    sizes = [CompressedArray.from_array(frames[:n, None], compression_method="matches").nbytes for n in (200, 400)]
    assert (sizes[1] - sizes[0]) / 200 < 2.7 * 12 * 40  # the confetti's colours alone would take 3 bytes each


def test_the_largest_frames_share_a_dictionary_until_its_last_place():
    random = np.random.default_rng(0)
    dense = np.repeat(noise(random, (3, 1, 1, 512, 1024)), 40, axis=0)  # three scenes, each of which becomes a key
    dense[np.arange(120), ..., np.arange(120), :] = 0
    array = CompressedArray.from_array(dense, compression_method="matches")
    assert array.nbytes < 0.3 * dense.nbytes
    assert_same(array[:], dense)


def test_dictionaries_are_replaced_and_freed():
    random, array = np.random.default_rng(0), CompressedArray((40, 2, 3, 32, 32), compression_method="matches")
    dense, sizes = np.zeros(array.shape, np.uint8), []
    for step in range(1600):
        dense[step % 40] = dense[step % 40 - 1]
        dense[step % 40, :, :, :24] = noise(random, (2, 3, 24, 32))
        array[step % 40] = dense[step % 40]
        if step % 40 == 39:
            assert_same(array[:], dense)
            sizes.append(array.nbytes)
    assert max(sizes[20:]) < 1.15 * max(sizes[:20])


def test_the_encoder_claims_what_it_holds():
    claims, dictionaries, codec = [], {}, sb3buf.codecs.get("matches")
    encoder = codec.start_encoding(sb3buf.codecs.FrameType((32, 32), np.dtype(np.uint8)), 1, claims.append)
    dictionaries[encoder.context] = first = encoder.context.data.size
    assert sum(claims) > encoder.nbytes + first - 100  # a few counters go unclaimed
    claims.clear()
    for frame in noise(np.random.default_rng(0), (2000, 32 * 32)):
        encoder.run(frame, np.zeros((1, JOB_COLUMNS), np.int64))
        dictionaries[encoder.context] = encoder.context.data.size
    assert len(dictionaries) > 1 and sum(claims) >= sum(dictionaries.values()) - first


def test_a_frame_that_is_too_small_has_no_record():
    with pytest.raises(sb3buf.FormatError, match="never stored so"):
        sb3buf.codecs.get("matches").decode(alone(record([(1, 1, 30)], literals=b"a")), np.empty(31, np.uint8))


INVALID = {
    "too few pixels": record([(1, 1, 30)], literals=b"a"),
    "too many pixels": record([(1, 1, 32)], literals=b"a"),
    "a literal left over": record([(1, 1, 31)], literals=b"ab"),
    "a literal missing": record([(2, 1, 30)], literals=b"a"),
    "a word left over": record([(1, 1, 31)], [0], b"a"),
    "a word missing": record([(1, 1, 127)], literals=b"a"),
    "above the first row": record([(1, 0, 31)], literals=b"a"),
    "a pixel not yet written": record([(1, 32, 31)], [1], b"a"),
    "no displacement to repeat": record([(1, 5, 31)], literals=b"a"),
    "into the dictionary's margin": record([(0, 32, 32)], [33]),
    "no palette": record([(1, 1, 31)], literals=b"\x40\0", count=1, palette=NO_PALETTE),
    "a palette past the end": record([(1, 1, 31)], literals=b"\x40\0", count=1, palette=0),
    "an extra byte missing": record([(1, 1, 31)], literals=b"\x50", count=1, palette=NO_PALETTE),
}


@both_decoders
@pytest.mark.parametrize("fault", INVALID)
def test_invalid_records_are_refused(decode, fault):
    dictionary = bytes(range(160))
    valid = alone(record([(0, 32, 32)], [32]), dictionary)
    assert decode("matches", valid, (4, 8), np.uint8).tobytes() == dictionary[:32]
    with pytest.raises(ValueError, match=r"invalid data|damaged matches"):
        decode("matches", alone(INVALID[fault], dictionary), (4, 8), np.uint8)
