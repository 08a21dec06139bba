"""The codec for shaded frames. Each 8 pixels are predicted from the row above or from a *key*, an earlier frame.

Pixels that the prediction gets right take no room, and the errors of the others only as many bit planes as they need.
Keys lie uncompressed in the context, so every record decodes alone. docs/format.md has the layout.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from sb3buf._kernels.lanes import LANES
from sb3buf.codecs._planes_decoding import decode_all
from sb3buf.codecs._planes_encoding import KEY, SAMPLES, SEARCHED_KEYS, SHIFT, STREAM_COLUMNS, encode_all
from sb3buf.codecs.contract import Batch, Codec, Context, Encoder, FormatError, FrameType
from sb3buf.codecs.kernel_codec import KERNEL_TRAITS, KernelCodec

_NARROWEST, _MOST_PLANES, _LARGEST_FRAME = 8, 16, 64 << 20
_LARGEST_CONTEXT = 16 << 20  # growing it means copying it, which must not stall a step


class _Geometry(NamedTuple):
    """A frame as planes of bytes. A channel of wider values has a plane for each of their bytes."""

    planes: int
    area: int
    width: int
    itemsize: int
    colour: int  # 1 where red and blue are stored less green
    lead: int  # the zeros before each plane of the canvas, which stand for the row above the first
    stride: int

    def workspace(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The canvas, room for the errors, and room for notes on each chunk of 64 pixels."""
        canvas = self.planes * self.stride
        return _aligned(canvas), _aligned(canvas + 2 * self.planes * LANES), _aligned(self.stride // 4 + 2 * LANES)


def _aligned(size: int) -> np.ndarray:
    memory = np.empty(size + LANES, np.uint8)
    return memory[-memory.ctypes.data % LANES :][:size]


def _fits(frame: FrameType) -> bool:
    height, width = (1, 1, *frame.shape)[-2:]
    area, largest = height * width, min(_MOST_PLANES * height * width, _LARGEST_FRAME)
    return frame.dtype.itemsize in (1, 2, 4) and width >= _NARROWEST and LANES <= area <= frame.nbytes <= largest


def _geometry(frame: FrameType) -> _Geometry:
    if not _fits(frame):
        raise FormatError(f"damaged planes data: frames of {frame.shape} {frame.dtype} are never stored as planes")
    height, width = (1, *frame.shape)[-2:]
    area, itemsize = height * width, frame.dtype.itemsize
    planes, lead = frame.nbytes // area, width + -width % LANES
    colour = int(itemsize == 1 and planes in (3, 4))
    return _Geometry(planes, area, width, itemsize, colour, lead, lead + area + -area % LANES)


class Planes(KernelCodec):
    """For rendered scenes, photographs and depth."""

    name, traits = "planes", KERNEL_TRAITS._replace(any_values=False, learns=True)

    def get_config(self) -> dict[str, Any]:
        return {"id": "sb3buf:planes"}

    def suits(self, frame: FrameType) -> bool:
        return _fits(frame)

    def decoding_time(self, frame: FrameType, size: float) -> float:
        return 300 + 0.08 * frame.nbytes + 0.25 * size

    def start_encoding(self, frame: FrameType, streams: int, claim: Callable[[int], None]) -> Encoder:
        # A key can be shifted as far as the margins around it reach.
        return _PlaneEncoder(self, frame, streams, claim, margin=(2 + frame.nbytes // 2048) * LANES)

    def decode_batch(self, batch: Batch) -> None:
        geometry = _geometry(batch.frame)
        if not batch.run(decode_all, *geometry, *geometry.workspace()):
            raise FormatError("damaged planes data: a record's parts do not add up, or its key does not exist")

    def _start_alone(self, frame: FrameType) -> Encoder:
        return _PlaneEncoder(self, frame, 1, lambda _: None, margin=0)


class _PlaneEncoder(Encoder):
    """With a margin of 0, it makes no keys."""

    context: Context

    def __init__(self, codec: Codec, frame: FrameType, streams: int, claim: Callable[[int], None], margin: int) -> None:
        super().__init__(codec, frame)
        self._geometry, self._claim, self._margin = _geometry(frame), claim, margin
        self._key_bytes = frame.nbytes + margin
        self._most_keys = max(min(max(SEARCHED_KEYS, 4 * streams), _LARGEST_CONTEXT // self._key_bytes), 2)
        self._workspace = self._geometry.workspace()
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
            done, context.used = encode_all(
                frames, jobs, *self._geometry, *self._workspace, context.data, context.used, self._margin,
                self._streams, payload,
            )  # fmt: skip
            if done:
                return payload, done
            keys = context.used // self._key_bytes
            if keys >= self._most_keys:
                self.forget()
            else:
                more = (1 + keys // 16) * self._key_bytes
                self._claim(more)
                context.data = np.concatenate([context.data, np.zeros(more, np.uint8)])
