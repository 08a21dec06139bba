"""``init_jit``."""

from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from sb3buf.storage.array import CompressedArray


def init_jit(*, elem_type: DTypeLike = np.uint8, runs_type: DTypeLike = np.uint16, **unused: Any) -> None:
    """Compile the kernels of ``rle`` now instead of on first use. No buffer needs that; sb3-extra-buffers' did."""
    frames = np.ones((2, 32, 32), elem_type)
    dtypes = {"elem_type": elem_type, "runs_type": runs_type}
    np.asarray(CompressedArray.from_array(frames, compression_method="rle", dtypes=dtypes))
