"""The steps between an item and its records: a layout, transforms, then a codec."""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from sb3buf._kernels.calls import STAGE_BYTES, Program, stage_table
from sb3buf._kernels.jit import Bytes
from sb3buf._kernels.words import CACHE_LINE
from sb3buf.codecs.contract import Codec, Config, FormatError, FrameType
from sb3buf.codecs.layout import Layout, Shape
from sb3buf.codecs.pixels import interleaving
from sb3buf.codecs.raw import Raw
from sb3buf.codecs.registry import get
from sb3buf.codecs.transforms import TRANSFORMS, Transform, ValueTable

# What a frame costs under any pipeline.
_INDEX_BYTES = 12
_FIXED_TIME = 100  # nanoseconds
_OUTPUT_TIME = 0.1  # nanoseconds for each of its bytes

_STOCK_TIME = 2.5  # stock SB3 takes this many times those costs
_LARGEST_HANDICAP = 1.5


class Pipeline:
    """One way of storing items. Each segment names its pipeline, so a store can change its mind.

    To write, :meth:`split` turns items into frames of the type ``shared``, which a store compares with those that it
    has. :meth:`transform` turns the new ones into the type ``coded``, for the codec. :attr:`program` undoes both.
    """

    def __init__(self, layout: Layout, dtype: np.dtype, transforms: Sequence[Transform], codec: Codec) -> None:
        self.layout = layout
        self.dtype = dtype
        self.transforms = tuple(transforms)
        self.codec = codec
        self.parts = layout, self.transforms, codec  # two pipelines with equal parts store items alike
        self.decodes_in_place = layout.is_planar and not transforms  # the codec gives the items' own bytes

        self.shared = self.coded = FrameType(layout.frame_shape, dtype)
        for transform in transforms:
            result = transform.result(self.coded)
            if result is None:
                raise FormatError(f"frames of shape {self.coded.shape} and {dtype} cannot have a {transform.name}")
            self.coded = result
            if type(transform) is ValueTable:
                self.shared = result

        # A value table comes before the layout, as it makes items quicker to rearrange and to compare.
        self._before_layout = [transform for transform in transforms if type(transform) is ValueTable]
        self.after_layout = transforms[len(self._before_layout) :]

    @property
    def writing_codec(self) -> Codec:
        """The codec, or ``none`` if the codec cannot take these frames."""
        return self.codec if self.codec.suits(self.coded) else Raw()

    def __str__(self) -> str:
        """In words, such as ``colour table + zstd3, stacks of 4``."""
        name = self.codec.name
        if hasattr(self.codec, "level"):
            separator = "/" if "-" in name else ""
            name += f"{separator}{self.codec.level}"
        if self.layout.stack > 1:
            name += f", stacks of {self.layout.stack}"
        if self.layout.newest_first:
            name += ", newest first"
        return " + ".join([transform.name for transform in self.transforms] + [name])

    def cost(self, size: float) -> float:
        """What candidates are ranked by, given the bytes of a record.

        Twice the time must save a sixth of the size, and five times the time a third. A pipeline that is slower than
        stock SB3, or saves less than half, has a handicap besides.
        """
        plain_size = math.prod(self.layout.frame_shape) * self.dtype.itemsize
        least_time = _FIXED_TIME + _OUTPUT_TIME * plain_size
        undoing_time = sum(transform.undoing_time * transform.source.nbytes for transform in self.transforms)
        time = least_time + undoing_time + self.codec.decoding_time(self.coded, size)
        handicap = max(math.sqrt(time / (_STOCK_TIME * least_time)), 2 * size / plain_size, 1)
        return (size + _INDEX_BYTES) * math.pow(time, 0.25) * min(handicap, _LARGEST_HANDICAP)

    def before(self, transform: Transform) -> "Pipeline":
        """This pipeline without a transform and those that follow it."""
        kept = self.transforms[: self.transforms.index(transform)]
        return Pipeline(self.layout, self.dtype, kept, self.codec)

    def split(self, items: np.ndarray) -> Bytes:
        """Turn (n, *shape) into the bytes of n × stack frames, as they are compared. This may raise TableFull."""
        for transform in self._before_layout:
            items = transform.apply(items)
        frames = self.layout.to_planar(items)
        if self.layout.newest_first:  # a stream has the oldest first, and a plan turns them round again
            return frames.reshape(len(items), self.layout.stack, -1)[:, ::-1].ravel()
        return frames

    def transform(self, frames: Bytes, numbers: np.ndarray) -> Bytes:
        """Turn what :meth:`split` gave into frames as the codec sees them. This may raise TableFull.

        :param numbers: those of the frames that are wanted. If the others are left out, these are renumbered in place.
        """
        if self.after_layout and len(numbers) * self.shared.nbytes < frames.size:
            frames = frames.reshape(-1, self.shared.nbytes)[numbers]
            numbers[:] = np.arange(len(numbers))
        for transform in self.after_layout:
            frames = transform.apply(frames).reshape(-1)
        return frames

    @cached_property
    def program(self) -> Program:
        """How to read items back. Asking for it compiles the kernels that it names."""
        layout = self.layout
        stages = [transform.undoing() for transform in reversed(self.after_layout)]
        stages += layout.undoing(self.shared.dtype.itemsize)
        stages += [transform.undoing() for transform in self._before_layout]

        address = scratch_bytes = 0
        settings = np.zeros(0, np.int64)
        codec = self.writing_codec
        decoding = codec.decoding(self.coded) if codec.traits.uses_team else None
        if decoding:
            address = decoding.address
            settings = decoding.settings
            scratch_bytes = _whole_lines(decoding.scratch_bytes)
            # A codec that works on pixels need not part them into planes, only to have those joined again.
            if decoding.pixel_settings is not None and stages[:1] == interleaving(self.coded.planes, self.coded.area):
                settings = decoding.pixel_settings
                stages = stages[1:]

        frame_bytes = self.coded.nbytes
        parts = layout.stack if layout.is_planar else 1  # a frame alone stays in the cache
        table = stage_table(stages, layout.stack * frame_bytes // parts)
        spare_bytes = 2 * _whole_lines(int(table[:-1, STAGE_BYTES].max(initial=0)))
        return Program(
            layout.stack, layout.newest_first, frame_bytes, address, settings, scratch_bytes, table, parts, spare_bytes
        )

    def state(self) -> dict[str, Any]:
        state = {**self.layout.state(), "codec": self.codec.get_config()}
        for kind in TRANSFORMS:
            state[kind.field] = None
        for transform in self.transforms:
            state[transform.field] = transform.entries.copy()
        return state

    @classmethod
    def from_state(cls, state: Config, shape: Shape, dtype: np.dtype, tables: dict[object, Transform]) -> "Pipeline":
        """Rebuild a stored pipeline, for items of this shape and dtype.

        :param tables: those of the store's other pipelines, to which this one's are added. States repeat a table that
            several pipelines share, and it is shared again here.
        """
        layout = Layout.from_state(state, shape)
        pipeline = cls(layout, dtype, (), get(state["codec"]))
        for kind in TRANSFORMS:
            if state.get(kind.field) is None:
                continue
            table = kind(pipeline.coded, state[kind.field])
            fits = None if kind is ValueTable else table.source.shape  # a value table takes any shape
            table = tables.setdefault((kind, fits, table.entries.tobytes()), table)
            pipeline = cls(layout, dtype, (*pipeline.transforms, table), pipeline.codec)
        return pipeline


def _whole_lines(size: int) -> int:
    return math.ceil(size / CACHE_LINE) * CACHE_LINE
