"""What sb3buf needs in order to be imported, and the helpers that sb3-extra-buffers' programs import."""

import numpy as np
import pytest
from oracle import run_python

import sb3buf


def test_without_the_compiler_it_imports_and_a_kernel_says_why_it_cannot_run():
    code = """
        import numpy as np, sb3buf
        frame = np.ones((32, 32), np.uint8)
        zstd = sb3buf.codecs.get("zstd")
        print(zstd.decode(zstd.encode(frame), np.zeros_like(frame)).sum())
        try:
            sb3buf.CompressedArray.from_array(frame[None])
        except RuntimeError as error:
            print(error)
    """
    total, message = run_python(code, NUMBA_DISABLE_JIT="1").splitlines()
    assert total == "1024" and "NUMBA_DISABLE_JIT" in message


def test_only_igzip_needs_isal():
    code = """
        import sys
        sys.modules["isal"] = None
        import numpy as np, sb3buf
        for name in ("gzip", "igzip"):
            try:
                print(sb3buf.codecs.get(name).encode(np.ones(9))[:2].hex())
            except ImportError as error:
                print(error)
    """
    magic, message = run_python(code).splitlines()
    assert magic == "1f8b" and "isal" in message


@pytest.mark.parametrize(
    ("arguments", "expected"),  # as sb3-extra-buffers 0.5.0 gives them
    [
        ((255,), np.uint8),
        ((256,), np.uint16),
        ((128, True), np.int16),
        ((2**64 - 1,), np.uint64),
        ((2**63, True), np.float32),
        ((1e39,), np.float64),
        ((np.inf, False, np.int64), np.int64),
    ],
)
def test_find_smallest_dtype(arguments, expected):
    assert sb3buf.find_smallest_dtype(*arguments) is expected


@pytest.mark.slow
def test_init_jit_leaves_nothing_for_rle_to_compile():
    code = """
        import gc, numba, numpy as np, sb3buf
        dtypes = sb3buf.find_buffer_dtypes((84, 84), np.uint8, "rle-jit")
        sb3buf.init_jit(**dtypes)
        kernels = [it for it in gc.get_objects() if type(it) is numba.core.registry.CPUDispatcher]
        print(sum(len(it.signatures) for it in kernels if it.__module__.endswith("rle")))
        frames = np.arange(3 * 84 * 84).reshape(3, 84, 84) // 500
        sb3buf.CompressedArray.from_array(frames.astype(np.uint8), compression_method="rle-jit", dtypes=dtypes)[1]
        print(sum(len(it.signatures) for it in kernels if it.__module__.endswith("rle")))
    """
    warmed, used = map(int, run_python(code).split())
    assert warmed == used > 0
