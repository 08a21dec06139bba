"""The codec for shaded frames. Each 8 pixels are predicted from the row above or from a *key*, an earlier frame.

Pixels that the prediction gets right take no room, and the errors of the others only as many bit planes as they need.
Keys lie uncompressed in the context, so every record decodes alone. docs/format.md has the layout.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from sb3buf._kernels.lanes import LANES
from sb3buf._kernels.tables import STEP_SEGMENT, STEP_START
from sb3buf.codecs.contract import Batch, Codec, Context, Encoder, FormatError, FrameType
from sb3buf.codecs.kernel_codec import KERNEL_TRAITS, KernelCodec
from sb3buf.codecs.planes._decoding import decode_all
from sb3buf.codecs.planes._encoding import KEY, SAMPLES, SEARCHED_KEYS, SHIFT, STREAM_COLUMNS, Keys, encode_all
from sb3buf.codecs.planes._geometry import fits, geometry_of, workspace_for, workspace_sizes

_LARGEST_CONTEXT = 16 << 20  # growing it means copying it, which must not stall a step


class Planes(KernelCodec):
    """For rendered scenes, photographs and depth."""

    name, traits = "planes", KERNEL_TRAITS._replace(any_values=False, learns=True)

    def get_config(self) -> dict[str, Any]:
        return {"id": "sb3buf:planes"}

    def suits(self, frame: FrameType) -> bool:
        return fits(frame)

    def decoding_time(self, frame: FrameType, size: float) -> float:
        return 300 + 0.08 * frame.nbytes + 0.25 * size

    def start_encoding(self, frame: FrameType, streams: int, claim: Callable[[int], None]) -> Encoder:
        # A key can be shifted as far as the margins around it reach.
        return _PlaneEncoder(self, frame, streams, claim, margin=(2 + frame.nbytes // 2048) * LANES)

    def decode_batch(self, batch: Batch) -> None:
        geometry = geometry_of(batch.frame)
        if not batch._share(decode_all, sum(workspace_sizes(geometry)), geometry):
            raise FormatError("damaged planes data: a record's parts do not add up, or its key does not exist")

    def _context_ranges(self, batch: Batch) -> tuple[np.ndarray, np.ndarray]:
        """A record begins with the place of its key."""
        places = batch.plan[:, [STEP_SEGMENT, STEP_START]].tolist()
        heads = b"".join(batch.arrays[segment].data[start : start + 4] for segment, start in places)
        keys = np.frombuffer(heads, "<u4").astype(np.int64)
        return keys, keys + np.where(keys, batch.frame.nbytes, 0)

    def _date_context(
        self, frame: FrameType, data: np.ndarray, records: np.ndarray, context: np.ndarray, dates: np.ndarray
    ) -> None:
        """See ``storage.usage.context_bytes``."""
        starts, _, _, record_dates = records[records[:, 1] - records[:, 0] >= 4].T
        keys = data[starts[:, None] + np.arange(4)].view("<u4").ravel()
        for key in np.unique(keys[keys > 0]).tolist():
            stretch = dates[key : key + frame.nbytes]
            np.minimum(stretch, record_dates[keys == key].min(), out=stretch)

    def _start_alone(self, frame: FrameType) -> Encoder:
        return _PlaneEncoder(self, frame, 1, lambda _: None, margin=0)


class _PlaneEncoder(Encoder):
    """With a margin of 0, it makes no keys."""

    context: Context

    def __init__(self, codec: Codec, frame: FrameType, streams: int, claim: Callable[[int], None], margin: int) -> None:
        super().__init__(codec, frame)
        self._geometry, self._claim, self._margin = geometry_of(frame), claim, margin
        self._key_bytes = frame.nbytes + margin
        self._most_keys = max(min(max(SEARCHED_KEYS, 4 * streams), _LARGEST_CONTEXT // self._key_bytes), 2)
        self._workspace = workspace_for(self._geometry)
        claim(streams * 8 * STREAM_COLUMNS)
        self._streams = np.zeros((streams, STREAM_COLUMNS), np.int64)
        self.forget()

    @property
    def nbytes(self) -> int:
        return self._streams.nbytes + sum(it.nbytes for it in self._workspace)

    def forget(self) -> None:
        """Leave the keys to their records; they go when those do."""
        self.context = Context(np.zeros(self._margin, np.uint8), self._margin)
        self._streams[:, KEY] = self._streams[:, SHIFT] = 0

    def run(self, frames: np.ndarray, jobs: np.ndarray) -> tuple[np.ndarray, int]:
        # The last record may outgrow its frame before it is given up, and the samples of a frame come after that.
        payload = np.empty((len(jobs) + 1) * self.frame.nbytes + 2 * SAMPLES * LANES, np.uint8)
        while True:
            context = self.context
            keys = Keys(context.data, context.used, self._margin)
            done, context.used = encode_all(frames, jobs, self._geometry, self._workspace, keys, self._streams, payload)
            if done:
                return payload, done
            count = context.used // self._key_bytes
            if count >= self._most_keys:
                self.forget()
            else:
                more = (1 + count // 16) * self._key_bytes
                self._claim(more)
                context.data = np.concatenate([context.data, np.zeros(more, np.uint8)])
