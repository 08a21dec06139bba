"""Lending torch's threads to the decoders, for a batch that stays on the CPU.

After each operation they spin for some milliseconds, so a helper thread of our own would wait for a core. They
themselves start at once. Stock SB3's batches use them too, for their copy into tensors.
"""

import ctypes
import os
import sys

import torch as th

from sb3buf.storage.decoder import borrowed

_SOFT_PAUSE = 1


def _find_team() -> int:
    """The address of the function that starts them, or 0 where torch has loaded no such OpenMP library."""
    library = ctypes.CDLL(None) if sys.platform == "linux" else None
    if not (library and hasattr(library, "GOMP_parallel") and hasattr(library, "omp_pause_resource_all")):
        return 0
    # This ends the threads until they are needed again. A child would wait forever for those of its parent.
    os.register_at_fork(before=lambda: library.omp_pause_resource_all(_SOFT_PAUSE))
    return ctypes.cast(library.GOMP_parallel, ctypes.c_void_p).value or 0


TEAM = _find_team()


class _Loan:
    def __enter__(self) -> None:
        borrowed.team = TEAM if th.get_num_threads() > 1 else 0

    def __exit__(self, *_: object) -> None:
        borrowed.team = 0


torch_threads = _Loan()
