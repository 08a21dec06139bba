"""docs/format.md is enough to decode what sb3buf writes: reference.py follows the page and nothing else."""

import itertools
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import reference
import samples
from oracle import assert_same

import sb3buf


def library_decode(config, data, shape, dtype):
    return sb3buf.codecs.get(config).decode(data, np.empty(shape, dtype))


both_decoders = pytest.mark.parametrize("decode", [reference.decode_frame, library_decode], ids=["page", "library"])


def page_bytes(name):
    return bytes.fromhex(" ".join(reference.page_block(name)))


def page_frame(name):
    return np.array([line.split() for line in reference.page_block(name)], np.uint8)


def alone(record, context=b""):
    return b"\0" + len(context).to_bytes(4, "little") + context + record


def pack(bits):
    return np.packbits([int(bit) for bit in bits.replace(" ", "")], bitorder="little").tobytes()


def token(operation, number=0, value=9):
    """An edges token's bits, from the codes that the page prints."""
    for name, _, low, extra, code in reference.page_table("edges-tokens"):
        if name == operation and 0 <= (offset := number - int(low)) < 1 << int(extra):
            literal = f"{value:08b}"[::-1] if operation == "NEW_LITERAL" else ""
            return code + "".join(str(offset >> place & 1) for place in range(int(extra))) + literal
    raise LookupError(f"the page has no token for {operation} {number}")


def test_the_reference_loads_nothing_of_the_library():
    script = "import sys, reference; print([name for name in sys.modules if name.split('.')[0] == 'sb3buf'])"
    reference_folder = Path(__file__).parents[1]
    result = subprocess.run([sys.executable, "-c", script], cwd=reference_folder, capture_output=True, text=True)
    assert result.stdout.strip() == "[]", result.stderr


@pytest.mark.parametrize("name", sorted(path.stem for path in samples.FIXTURES.parent.glob("v*/*.frame")))
def test_the_reference_decodes_the_stored_frames(name):
    frame, data = np.tile(samples.picture(3), (3, 3)), (samples.fixture(f"{name}.frame")).read_bytes()
    assert_same(reference.decode_frame(samples.SETTINGS[name], data, frame.shape, frame.dtype), frame)


@pytest.mark.parametrize("name", sorted(path.stem for path in samples.FIXTURES.parent.glob("v*/array-*.sb3buf")))
def test_the_reference_reads_the_stored_arrays(name):
    dense, _ = samples.arrays()[name.removeprefix("array-")]
    assert_same(reference.read_array(reference.read_file(samples.fixture(f"{name}.sb3buf"))), dense)


RLE_OPTIONS = [
    {"elem_type": "int16"},
    {"len_type": "int8", "pos_type": "int8"},
    {"len_type": "uint64", "pos_type": "uint64"},
    {"auto_slice": True},
    {"auto_slice": True, "pos_type": "uint32"},
]


@pytest.mark.parametrize(
    "config",
    [sb3buf.codecs.get(name).get_config() for name in sb3buf.codecs.names()]
    + [{"id": "rle", **it} for it in RLE_OPTIONS],
    ids=lambda config: "-".join(map(str, config.values())),
)
def test_the_reference_decodes_what_the_stored_frames_leave_out(config):
    large = np.kron(samples.picture(3), np.ones((4, 4), np.uint8))  # over 512 tiles
    image = np.repeat(large[..., None], 3, axis=-1)
    small = [np.array(7, np.int16), np.zeros((0, 3), np.uint8), np.zeros(700, np.uint8), large[:3, :5]]
    for frame in [large, large[:-1, :-2], image, image.astype(np.float32), large.astype(np.int64), *small]:
        data = sb3buf.codecs.get(config).encode(frame)
        assert_same(reference.decode_frame(config, data, frame.shape, frame.dtype), frame)


def test_the_edge_code_is_a_canonical_prefix_code():
    table = reference.page_table("edges-tokens")
    codes = [code for *_, code in table]
    assert [len(code) for code in codes] == [int(length) for _, length, *_ in table]
    assert sum(2.0 ** -len(code) for code in codes) <= 1
    assert not any(code.startswith(other) for code, other in itertools.permutations(codes, 2))
    assert codes == list(reference.edge_codes())


def test_every_edges_token_means_the_same_to_the_library():
    runs = [token("NEW_LITERAL", length, value) for length, value in [(300, 5), (300, 6), (300, 7), (0, 8)]]
    two_rows = "".join(runs) + token("MOVE", 5) + token("MOVE", -7) + token("MOVE", 3) + token("FINISH")
    for operation, _, low, extra, _ in reference.page_table("edges-tokens"):
        for number in {int(low), int(low) + min((1 << int(extra)) - 1, 255)}:
            ends_row = operation in ("SAME", "FINISH") or (operation.startswith("NEW") and not number)
            rest = "" if ends_row else token("MOVE") + token("FINISH")
            data = alone(pack(two_rows + token(operation, number) + rest))
            frame = (2 + (number if operation == "SAME" else 1), 1200), np.uint8
            expected = reference.decode_frame("edges", data, *frame)
            assert_same(library_decode("edges", data, *frame), expected, f"{operation} {number}")


def test_the_page_and_the_library_agree_on_which_edges_records_are_valid():
    def outcome(decode, record, error):
        try:
            return decode("edges", alone(record), shape, np.uint8).tolist()
        except error:
            return None

    record, shape = page_bytes("edges-record"), page_frame("edges-frame").shape
    changed = [record[:at] + bytes([byte]) + record[at + 1 :] for at in range(len(record)) for byte in range(256)]
    for other in [record[:-1], record + b"\0", *changed]:
        expected = outcome(reference.decode_frame, other, ValueError)
        assert outcome(library_decode, other, sb3buf.FormatError) == expected, other.hex(" ")


@both_decoders
def test_the_edges_example(decode):
    frame, record = page_frame("edges-frame"), page_bytes("edges-record")
    assert_same(decode("edges", alone(record), frame.shape, np.uint8), frame)


def test_the_steps_of_the_edges_example_spell_its_record():
    steps = reference.page_table("edges-steps")
    assert pack("".join(bits for bits, *_ in steps)) == page_bytes("edges-record")
    for bits, operation, number, _ in steps:
        assert bits.replace(" ", "") == token(operation, int(number), value=7)


@both_decoders
def test_the_tiles_example(decode):
    dictionary, keyframe, delta = (page_bytes(f"tiles-{part}") for part in ("dictionary", "keyframe", "delta"))
    for records, name in [(keyframe, "tiles-frame"), (keyframe + delta, "tiles-next-frame")]:
        assert_same(decode("tiles", alone(records, dictionary), (4, 8), np.uint8), page_frame(name))


@both_decoders
def test_the_example_of_a_tiles_page(decode):
    dictionary = page_bytes("tiles-dictionary").ljust(16 * 32_771, b"\0") + bytes(range(16))
    expected = np.hstack([page_frame("tiles-frame")[:, :4], np.arange(16, dtype=np.uint8).reshape(4, 4)])
    records = bytes.fromhex("02 00 00  ff 03 00  01 06 00")
    assert_same(decode("tiles", alone(records, dictionary), (4, 8), np.uint8), expected)


@both_decoders
def test_the_rle_and_auto_examples(decode):
    assert_same(decode("rle", page_bytes("rle-record"), (5,), np.uint8), np.uint8([7, 7, 7, 0, 0]))
    assert_same(decode("auto", page_bytes("auto-record"), (4,), np.float32), np.float32([0, 1.5, 1.5, 0]))
