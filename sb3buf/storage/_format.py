"""The steps between an item and its records: value table, layout, colour table, codec."""

import math
from typing import Any

import numpy as np

from sb3buf import codecs
from sb3buf.codecs._base import BatchCodec, Codec, FormatError, FrameType
from sb3buf.codecs._libraries import Raw
from sb3buf.codecs._palette import ColourTable, Palette
from sb3buf.storage._layout import Layout

_BYTE = np.dtype(np.uint8)


class Format:
    """One way of storing items. Each segment names its format, so a store can change its mind."""

    def __init__(
        self,
        layout: Layout,
        dtype: np.dtype,
        codec: Codec,
        values: Palette | None = None,
        colours: ColourTable | None = None,
    ) -> None:
        self.layout, self.dtype, self.codec, self.values, self.colours = layout, dtype, codec, values, colours
        #: a frame as it is compared with its neighbours, and as the codec sees it
        self.shared = FrameType(layout.frame_shape, _BYTE if values else dtype)
        self.coded = FrameType(layout.frame_shape[-2:], _BYTE) if colours else self.shared
        self.decodes_in_place = layout.is_planar and not values and not colours
        self.compiled = isinstance(codec, BatchCodec | Raw)

    @property
    def parts(self) -> tuple[Layout, Codec, Palette | None, ColourTable | None]:
        return self.layout, self.codec, self.values, self.colours

    def __str__(self) -> str:
        level = getattr(self.codec, "level", "")
        name = f"{self.codec.name}{'/' if '-' in self.codec.name and level != '' else ''}{level}"
        tables = ["value table"] * bool(self.values) + ["colour table"] * bool(self.colours)
        return " + ".join([*tables, name])

    def split(self, items: np.ndarray) -> np.ndarray:
        """(n, *shape) to the flat bytes of n × stack frames. May raise PaletteFull."""
        frames = self.layout.to_planar(items, self.values and self.values.narrow).reshape(-1)
        return frames if frames.dtype is _BYTE else frames.view(_BYTE)

    def number_colours(self, frames: np.ndarray, which: Any = slice(None)) -> np.ndarray:
        assert self.colours
        return self.colours.narrow(frames.reshape(-1, self.layout.planes, self.coded.nbytes)[which]).reshape(-1)

    def join(self, frames: np.ndarray, out: np.ndarray) -> None:
        """Undo the steps before the codec, from its decoded bytes into contiguous (n, *shape)."""
        layout, shared = self.layout, self.shared
        if self.colours:
            planes = out if layout.is_planar and not self.values else np.empty(out.shape, _BYTE)
            per_frame = planes.reshape(-1, layout.planes, self.coded.nbytes).view(_BYTE)
            self.colours.widen(frames.reshape(-1, self.coded.nbytes), per_frame)
            frames = planes
        if not layout.is_planar:
            items = np.empty(out.shape, _BYTE) if self.values else out
            layout.from_planar(frames.reshape(-1).view(shared.dtype), items)
            frames = items
        if self.values:
            self.values.widen(frames, out)

    def state(self) -> dict[str, Any]:
        return {
            "order": self.layout.order,
            "stack": self.layout.stack,
            "codec": self.codec.get_config(),
            "values": self.values and self.values.entries.copy(),
            "colours": self.colours and self.colours.entries.copy(),
        }

    @classmethod
    def from_state(cls, state: dict[str, Any], shape: tuple[int, ...], dtype: np.dtype) -> "Format":
        layout = Layout(shape, state["order"], state["stack"])
        axis = {"first": layout.planar_shape[:1], "last": layout.planar_shape[:1], "wide": shape[-1:]}[layout.order]
        if (
            type(layout.stack) is not int
            or layout.stack < 1
            or axis[0] % layout.stack
            or math.prod(layout.planar_shape) != math.prod(shape)
            or (layout.order == "last" and len(shape) < 3)
        ):
            raise FormatError(f"items of shape {shape} are no stack of {layout.stack} in order {layout.order!r}")
        values = None if state["values"] is None else Palette(dtype.itemsize, state["values"])
        colours = None if state["colours"] is None else ColourTable(state["colours"])
        if colours and not takes_colours(layout, dtype, values):
            raise FormatError(f"frames of shape {layout.frame_shape} cannot have a colour table")
        return cls(layout, dtype, codecs.get(state["codec"]), values, colours)


def takes_colours(layout: Layout, dtype: np.dtype, values: Palette | None) -> bool:
    return 2 <= layout.planes <= 4 and (dtype.itemsize == 1 or values is not None)
