import json

from oracle import run_python


def test_no_mutant_crashes_hangs_or_reaches_out_of_bounds():
    script = """
        import fuzz, numpy as np, pytest, samples
        from sb3buf.codecs._jit import kernel
        from sb3buf.codecs._words import load64

        with pytest.raises(IndexError):  # the checks really are on, for our own word-wide access too
            kernel(lambda data: load64(data, 1))(np.zeros(8, np.uint8))
        for name, (dense, _) in samples.arrays().items():  # and the writing kernels run under them
            assert np.array_equal(samples.build("array-" + name)[:], dense)
        fuzz.main(120, 0)
    """
    outcomes = json.loads(run_python(script, NUMBA_BOUNDSCHECK="1"))
    assert len(outcomes) == 4 and min(outcomes.values()) > 200
