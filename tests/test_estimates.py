"""``estimate`` with the arguments of the buffers."""

import inspect

import pytest
from toys import Pixels

import sb3buf
from sb3buf.codecs.options import OPTIONS, Options

BUFFERS = (
    sb3buf.CompressedReplayBuffer,
    sb3buf.CompressedRolloutBuffer,
    sb3buf.CompressedHerReplayBuffer,
    sb3buf.TrajectoryBuffer,
    sb3buf.CompressedArray,
)


def estimate(**options):
    return sb3buf.estimate(Pixels(), 10_000, transitions=64, **options)


def test_each_argument_of_a_buffer_is_taken_or_refused_by_name():
    defaults = {name: getattr(Options(), name) for name in OPTIONS}
    for buffer in BUFFERS:
        defaults |= {name: parameter.default for name, parameter in inspect.signature(buffer).parameters.items()}
    taken = {}
    for name in defaults.keys() - inspect.signature(sb3buf.estimate).parameters.keys():
        try:
            taken[name] = estimate(**{name: defaults[name]}).expected
        except TypeError as error:
            assert str(error).startswith(f"estimate takes no {name}.")
    assert taken.keys() >= {"normalize_images", "output_dtype", "decode_on", "decompression_kwargs", "max_bytes"}
    assert set(taken.values()) == {estimate(normalize_images=True, output_dtype="float").expected}


def test_max_bytes_decides_what_fits():
    expected = estimate().expected
    assert estimate(max_bytes=expected).fits
    assert not estimate(max_bytes=expected - 1).fits
    assert not estimate(max_bytes=1).fits


def test_optimize_memory_usage_halves_the_stock_buffer():
    assert 2 * estimate(optimize_memory_usage=True).uncompressed == estimate().uncompressed


def test_decoding_on_a_gpu_leaves_out_the_codecs_that_it_lacks(monkeypatch):
    monkeypatch.setattr("sb3buf.gpu.support.CODECS", {type(sb3buf.codecs.get("none"))})
    assert estimate(decode_on="gpu").expected > estimate().expected
    with pytest.raises(ValueError, match="decode_on"):
        estimate(decode_on="cuda")
