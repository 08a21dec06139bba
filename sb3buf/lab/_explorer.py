"""One frame through one codec, under sliders."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np

from sb3buf import codecs
from sb3buf.lab._controls import Choice, number, switch
from sb3buf.lab._frames import Frames
from sb3buf.lab._panel import Panel, View
from sb3buf.lab._round_trip import round_trip
from sb3buf.lab._sources import open_frames
from sb3buf.lab._stacks import painter_of

_ELEMENT_TYPES = ["own", "bool", "int8", "uint8", "uint16", "float16", "float32"]
_LENGTH_TYPES = ["uint8", "uint16", "uint32"]
_LOWEST_LEVEL, _HIGHEST_LEVEL = -5, 15  # higher ones are too slow to follow a slider


def codec_explorer(datasets: Mapping[str, Any] | None = None) -> Panel:
    """Sliders for the codec, its options and the frame; shows the ratio, round trip, runs, bytes and speed.

    The frame goes through a real store, after those before it, so it costs what it would in a buffer.

    :param datasets: by name, anything that :func:`open_frames` takes or gives. By default, shipped recordings.
    """
    if datasets is not None and not (isinstance(datasets, Mapping) and datasets):
        raise ValueError("datasets must be a dict of at least one name and its frames, such as {'mine': frames}")
    return _Explorer(_shipped() if datasets is None else {name: open_frames(it) for name, it in datasets.items()})


class _Explorer(Panel):
    def __init__(self, sources: dict[str, Frames]) -> None:
        self._sources = sources
        self._painter = cache(lambda dataset: painter_of(sources[dataset]))
        self.controls = {
            "dataset": Choice("dataset", list(sources)),
            "frame": number("frame", 0),
            "codec": Choice("codec", codecs.names(), "rle"),
            "level": number("level", 0, 360),
            "elem_type": Choice("element dtype", _ELEMENT_TYPES),
            "len_type": Choice("length dtype", _LENGTH_TYPES, "uint16"),
            "auto_slice": switch("auto-slice"),
        }
        for name in ("frame", "level"):
            self.controls[name].continuous_update = False
        for name, fit in {"dataset": self._fit_dataset, "codec": self._fit_codec, "auto_slice": self._fit_rle}.items():
            fit()
            self.controls[name].observe(fit, "value")
        super().__init__(self._show, self.controls)

    def still(self, **values: Any) -> View:
        if (codec := self._chosen(values)["codec"]) != self.controls["codec"].value:
            values = {"level": _levels(codec)[1]} | values
        return super().still(**values)

    def _fit_dataset(self, change: Any = None) -> None:
        dataset = self.controls["dataset"].value
        source = self._sources[dataset]
        self.controls["frame"].max = len(source) - 1
        frame = codecs.FrameType(self._painter(dataset).layout.frame_shape, source.dtype)
        self.controls["codec"].offer([name for name in codecs.names() if _suits(name, frame)])

    def _fit_codec(self, change: Any = None) -> None:
        level, (levels, default) = self.controls["level"], _levels(self.controls["codec"].value)
        level.disabled = not levels
        if levels:
            with level.hold_trait_notifications():
                level.min, level.max, level.value = levels[0], levels[-1], default
        self._fit_rle()

    def _fit_rle(self, change: Any = None) -> None:
        """Grey out what the codec ignores."""
        other = self.controls["auto_slice"].disabled = self.controls["codec"].value != "rle"
        self.controls["len_type"].disabled = other or self.controls["auto_slice"].value

    def _show(
        self, dataset: str, frame: int, codec: str, level: int, elem_type: str, len_type: str, auto_slice: bool
    ) -> View:
        source, dtype = self._sources[dataset], None if elem_type == "own" else elem_type
        options: dict[str, Any] = {}
        if codec == "rle":
            options = {"elem_type": dtype, "len_type": "uint8" if auto_slice else len_type, "auto_slice": auto_slice}
        if levels := _levels(codec)[0]:
            options["level"] = min(max(level, levels[0]), levels[-1])
        return round_trip(
            source, min(frame, len(source) - 1), codecs.get(codec, **options), dtype, self._painter(dataset)
        )


def _shipped() -> dict[str, Frames]:
    from sb3buf.envs import CLASS_NAMES
    from sb3buf.hub import load_recording

    masks, basic, screens = (open_frames(load_recording(name)) for name in ("masks", "basic", "rgb"))
    scale = np.float32(len(CLASS_NAMES) - 1)
    noise = np.random.default_rng(0).integers(256, size=(8, *masks.shape), dtype=np.uint8)
    return {
        "masks": masks,
        "basic": basic,
        "float32": replace(masks, read=lambda steps: masks.read(steps) / scale, dtype=scale.dtype),
        "rgb": screens,
        "noise": open_frames(noise),
    }


def _suits(name: str, frame: codecs.FrameType) -> bool:
    with suppress(ValueError):  # a user's codec may need arguments
        return codecs.get(name).suits(frame)
    return False


def _levels(name: str) -> tuple[list[int], int]:
    """Those on offer, and the codec's default."""
    codec = codecs.get(name)
    levels = [it for it in getattr(codec, "_levels", ()) if _LOWEST_LEVEL <= it <= _HIGHEST_LEVEL]
    return levels, getattr(codec, "level", 0) if levels else 0
