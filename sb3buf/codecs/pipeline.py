"""The steps between an item and its records: a layout, transforms, then a codec."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from sb3buf.codecs.contract import Codec, FormatError, FrameType
from sb3buf.codecs.layout import Layout
from sb3buf.codecs.raw import Raw
from sb3buf.codecs.registry import get
from sb3buf.codecs.transforms import BYTE, TRANSFORMS, Transform, ValueTable

# What a frame costs under any pipeline: bytes, nanoseconds, and nanoseconds for each of its bytes.
_INDEX_BYTES, _FIXED_TIME, _OUTPUT_TIME = 12, 100, 0.1
_STOCK_TIME, _BROKEN_PROMISE = 2.5, 1.5  # stock SB3's time, in such costs; and the handicap for losing to it


class Pipeline:
    """One way of storing items. Each segment names its pipeline, so a store can change its mind."""

    def __init__(self, layout: Layout, dtype: np.dtype, transforms: Sequence[Transform], codec: Codec) -> None:
        self.layout, self.dtype, self.transforms, self.codec = layout, dtype, tuple(transforms), codec
        types = [FrameType(layout.frame_shape, dtype)]
        for transform in transforms:
            if (result := transform.result(types[-1])) is None:
                raise FormatError(f"frames of shape {layout.frame_shape} and {dtype} cannot have a {transform.name}")
            types.append(result)

        # A value table takes whole items, for it makes them quicker to rearrange and to compare.
        early = int(bool(transforms) and type(transforms[0]) is ValueTable)
        self._early, self._late = self.transforms[:early], self.transforms[early:]
        self.shared, self.coded = types[early], types[-1]  # a frame as it is compared, and as the codec sees it
        steps: list[tuple[Callable[..., None], int]] = [(it.undo, types[n].nbytes) for n, it in enumerate(transforms)]
        if not layout.is_planar:
            steps.insert(early, (self._undo_layout, self.shared.nbytes))
        self._undoing, self.decodes_in_place = steps[::-1], not steps

    @property
    def parts(self) -> tuple[Any, ...]:
        return self.layout, self.transforms, self.codec

    @property
    def writing_codec(self) -> Codec:
        return self.codec if self.codec.suits(self.coded) else Raw()

    def __str__(self) -> str:
        level = getattr(self.codec, "level", "")
        name = f"{self.codec.name}{'/' if '-' in self.codec.name and level != '' else ''}{level}"
        text = " + ".join([*(transform.name for transform in self.transforms), name])
        return f"{text}, stacks of {self.layout.stack}" if self.layout.stack > 1 else text

    def cost(self, size: float) -> float:
        """What candidates are ranked by, given the bytes of a record.

        Twice the time must save a sixth of the size, and five times the time a third. A pipeline that is slower than
        stock SB3, or saves less than half, has a handicap besides.
        """
        plain = math.prod(self.layout.frame_shape) * self.dtype.itemsize
        undoing = sum(it.undoing_time * it.source.nbytes for it in self.transforms)
        least = _FIXED_TIME + _OUTPUT_TIME * plain
        time = least + undoing + self.codec.decoding_time(self.coded, size)
        handicap = max(math.sqrt(time / (_STOCK_TIME * least)), 2 * size / plain, 1)
        return float((size + _INDEX_BYTES) * time**0.25 * min(handicap, _BROKEN_PROMISE))

    def before(self, transform: Transform) -> "Pipeline":
        """The same, without this transform and those that follow it."""
        return Pipeline(self.layout, self.dtype, self.transforms[: self.transforms.index(transform)], self.codec)

    def split(self, items: np.ndarray) -> np.ndarray:
        """(n, *shape) to the flat bytes of n × stack frames, as they are compared. May raise TableFull."""
        for transform in self._early:
            items = transform.apply(items)
        return self.layout.to_planar(items)

    def prepare(self, frames: np.ndarray, numbers: np.ndarray) -> np.ndarray:
        """Those frames as the codec sees them. The ``numbers`` of the ones wanted are kept up to date."""
        if self._late and len(numbers) * self.shared.nbytes < frames.size:
            frames, numbers[:] = frames.reshape(-1, self.shared.nbytes)[numbers], np.arange(len(numbers))
        for transform in self._late:
            frames = transform.apply(frames).reshape(-1)
        return frames

    def join(self, data: np.ndarray, out: np.ndarray) -> None:
        """Undo the steps before the codec, from its decoded bytes into the flat bytes of whole items."""
        count = data.size // self.coded.nbytes
        for undo, frame_bytes in self._undoing[:-1]:
            source, data = data, np.empty(count * frame_bytes, BYTE)
            undo(source, data)
        self._undoing[-1][0](data, out)

    def _undo_layout(self, data: np.ndarray, out: np.ndarray) -> None:
        dtype = self.shared.dtype
        self.layout.from_planar(data.view(dtype), out.view(dtype).reshape(-1, *self.layout.shape))

    def state(self) -> dict[str, Any]:
        learned = {kind.field: None for kind in TRANSFORMS} | {it.field: it.entries.copy() for it in self.transforms}
        return {"order": self.layout.order, "stack": self.layout.stack, "codec": self.codec.get_config(), **learned}

    @classmethod
    def from_state(
        cls, state: dict[str, Any], shape: tuple[int, ...], dtype: np.dtype, tables: dict[Any, Transform]
    ) -> "Pipeline":
        """:param tables: those of the store's other pipelines. A state repeats a table that they share in memory."""
        layout, codec = Layout(shape, state["order"], state["stack"]), get(state["codec"])
        layout.check()
        pipeline = cls(layout, dtype, (), codec)
        for kind in TRANSFORMS:
            if (entries := state.get(kind.field)) is not None:
                table = kind(pipeline.coded, entries)
                fit = None if kind is ValueTable else table.source.shape  # a value table takes any shape
                table = tables.setdefault((kind, fit, table.entries.tobytes()), table)
                pipeline = cls(layout, dtype, (*pipeline.transforms, table), codec)
        return pipeline
