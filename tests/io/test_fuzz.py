import json

import pytest
from oracle import needs_posix, run_python


@pytest.mark.slow
@needs_posix
def test_no_mutant_crashes_hangs_or_reaches_out_of_bounds():
    script = """
        import fuzz, numpy as np, pytest, samples, sb3buf
        from sb3buf._kernels.jit import kernel
        from sb3buf._kernels.words import load64

        with pytest.raises(IndexError):  # the checks really are on, for our own word-wide access too
            kernel(lambda data: load64(data, 1))(np.zeros(8, np.uint8))
        for name, (dense, _) in samples.arrays().items():  # and the writing kernels run under them
            assert np.array_equal(samples.build("array-" + name)[:], dense)
        pixels = np.repeat(np.arange(25 * 41, dtype=np.uint8).reshape(1, 1, 25, 41, 1), 3, axis=-1)  # many colours
        assert np.array_equal(sb3buf.CompressedArray.from_array(pixels)[:], pixels)
        fuzz.main(250, 0)
    """
    outcomes = json.loads(run_python(script, NUMBA_BOUNDSCHECK="1"))
    assert len(outcomes) == 4 and min(outcomes.values()) > 500
