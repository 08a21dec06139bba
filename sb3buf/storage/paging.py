"""Telling the system which bytes of mapped files a read will touch.

A page that is touched without notice stalls the read, and drags hundreds of its neighbours in. Each kind of bytes is
found only through the kind before it, so there are three rounds: entries, records, and the parts of contexts.
"""

import sys

import numpy as np

from sb3buf._kernels import tables as t
from sb3buf.codecs.contract import Batch
from sb3buf.io.mapping import announce
from sb3buf.storage.plan import Request

if sys.platform != "win32":
    import resource

_QUIET_READS = 8  # after this many in a row have not needed the disk, announcing would only cost time
_OVERREAD = 128  # kernels copy in blocks


class Pager:
    """Announces the reads of one store, for as long as they have lately needed the disk."""

    def __init__(self) -> None:
        self._quiet = self._disk_reads = 0

    def before(self, request: Request) -> None:
        self._disk_reads = _count_disk_reads()
        if self._quiet >= _QUIET_READS:
            return
        blocks = request.blocks

        def fetch(numbers: np.ndarray, starts: np.ndarray, stops: np.ndarray) -> None:
            addresses, sizes = blocks.table[numbers, t.ADDRESS], blocks.table[numbers, t.SIZE]
            wanted = (blocks.files[numbers] != 0) & (starts < sizes)
            announce((addresses + np.maximum(starts, 0))[wanted], (addresses + np.minimum(stops, sizes))[wanted])

        fetch(*request.entries())
        for number, pipeline in request.pipelines.items():
            steps = request.plan(number, 0).steps
            fetch(steps[:, t.STEP_SEGMENT], steps[:, t.STEP_START], steps[:, t.STEP_STOP] + _OVERREAD)
            steps = steps[(steps[:, t.STEP_OPERATION] == t.DECODE) & (blocks.files[steps[:, t.STEP_CONTEXT]] != 0)]
            batch = Batch(pipeline.coded, steps, blocks.table, blocks.arrays, blocks.arrays[0])
            starts, stops = pipeline.codec._context_ranges(batch)
            fetch(steps[:, t.STEP_CONTEXT], starts, stops + _OVERREAD)

    def after(self) -> None:
        self._quiet = self._quiet + 1 if _count_disk_reads() == self._disk_reads else 0


def _count_disk_reads() -> int:
    if sys.platform == "win32":
        return 0
    usage = resource.getrusage(resource.RUSAGE_SELF)
    return usage.ru_inblock + usage.ru_majflt
