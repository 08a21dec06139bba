"""One frame, into a real store and out again, under sliders."""

import textwrap
from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np

from sb3buf import codecs, hub
from sb3buf._kernels.tables import ENTRY
from sb3buf.codecs import Codec
from sb3buf.codecs.casting import cast_exactly
from sb3buf.codecs.registry import built_in_class
from sb3buf.codecs.rle import Rle
from sb3buf.envs import CLASS_NAMES
from sb3buf.lab._colours import INK, Painter, Picture, painter_of, planes_of
from sb3buf.lab._drawings import run_starts
from sb3buf.lab._frames import Frames
from sb3buf.lab._measuring import STEPS_TO_FIND_STACK, time_batches, watch_growth
from sb3buf.lab._opening import open_frames
from sb3buf.lab._panel import Panel, View, choice, slider, widgets
from sb3buf.lab._sheet import as_png, draw_sheet
from sb3buf.lab._table import Table
from sb3buf.lab.text import counted, format_ratio, format_time
from sb3buf.storage.array import CompressedArray

_LEVELS = range(-5, 16)  # higher ones are too slow to follow a slider
_USUAL_LEVELS = range(10)  # for a user's codec that does not list its own
# The steps that are written before the one shown.
_MOST_LEAD_STEPS = 64
_MOST_LEAD_BYTES = 4 << 20


def codec_explorer(datasets: Mapping[str, object] | None = None) -> Panel:
    """Sliders for the codec, its options and the frame; shows the ratio, round trip, runs, bytes and speed.

    The frame goes through a real store, after those before it, so it costs what it would in a buffer.

    :param datasets: by name, anything that :func:`open_frames` takes or gives. By default, shipped recordings.
    """
    if datasets is None:
        datasets = _shipped()
    if not isinstance(datasets, Mapping) or not datasets:
        raise ValueError("datasets must be a dict of at least one name and its frames, such as {'mine': frames}")
    return _Explorer({name: open_frames(frames) for name, frames in datasets.items()})


def _shipped() -> dict[str, object]:
    masks = open_frames(hub.load_recording("masks"))
    scale = np.float32(len(CLASS_NAMES) - 1)
    return {
        "masks": masks,
        "basic": hub.load_recording("basic"),
        "float32": replace(masks, fetch=lambda steps, envs: masks.fetch(steps, envs) / scale, dtype=scale.dtype),
        "rgb": hub.load_recording("rgb"),
        "noise": np.random.default_rng(0).integers(256, size=(8, *masks.shape), dtype=np.uint8),
    }


class _Explorer(Panel):
    def __init__(self, sources: dict[str, Frames]) -> None:
        self._sources = sources
        self._painter = cache(lambda dataset: painter_of(sources[dataset]))
        self.controls = controls = {
            "dataset": choice("dataset", sources),
            "frame": slider("frame", continuous_update=False),
            "codec": choice("codec", filter(_has_defaults, codecs.names()), value="rle"),
            "level": slider("level", continuous_update=False),
            "elem_type": choice("element dtype", ["own", "bool", "int8", "uint8", "uint16", "float16", "float32"]),
            "len_type": choice("length dtype", ["uint8", "uint16", "uint32"], value="uint16"),
            "auto_slice": widgets.Checkbox(description="auto-slice"),
        }
        widgets.dlink((controls["dataset"], "value"), (controls["frame"], "max"), lambda name: len(sources[name]) - 1)
        self._fit_codec()
        controls["codec"].observe(self._fit_codec, "value")
        super().__init__(self._show, controls)

    def still(self, **values: Any) -> View:
        codec = self._chosen(values)["codec"]
        if codec != self.controls["codec"].value:  # the level slider is set for another codec
            values.setdefault("level", _default_level(codec))
        return super().still(**values)

    def _fit_codec(self, change: object = None) -> None:
        """Offer the codec's levels, starting at its default, and grey out the options that it does not have."""
        codec = self.controls["codec"].value
        for name in ("len_type", "auto_slice"):
            self.controls[name].disabled = codec != "rle"
        levels = _levels(codec)
        level = self.controls["level"]
        level.disabled = not levels
        if levels:
            with level.hold_trait_notifications():
                level.min = min(levels)
                level.max = max(levels)
                level.value = _default_level(codec)

    def _show(
        self, dataset: str, frame: int, codec: str, level: int, elem_type: str, len_type: str, auto_slice: bool
    ) -> View:
        named_type = None if elem_type == "own" else elem_type
        options: dict[str, Any] = {}
        if codec == "rle":
            options.update(elem_type=named_type, len_type="uint8" if auto_slice else len_type, auto_slice=auto_slice)
        levels = _levels(codec)
        if levels:
            options["level"] = min(levels, key=lambda other: abs(other - level))
        chosen = codecs.get(codec, **options)

        source = self._sources[dataset]
        facts, pictures = _round_trip(source, min(frame, len(source) - 1), chosen, named_type, self._painter(dataset))
        header = ["Codec", f"{chosen!r} on {named_type or source.dtype} values"]
        return View(as_png(draw_sheet(pictures, 3)), Table(header, facts.items(), f"The dataset has {source}."))


def _has_defaults(name: str) -> bool:
    """A user's codec may need arguments, which no control gives."""
    try:
        codecs.get(name)
    except ValueError:
        return False
    return True


def _levels(name: str) -> set[int]:
    """The levels that the slider offers."""
    codec = codecs.get(name)
    if not isinstance(getattr(codec, "level", None), int):
        return set()
    levels = {*getattr(codec, "levels", _USUAL_LEVELS), _default_level(name)}
    if built_in_class(codec):
        return levels.intersection(_LEVELS)
    return levels


def _default_level(name: str) -> int:
    return getattr(codecs.get(name), "level", 0)


def _round_trip(
    source: Frames, index: int, codec: Codec, elem_type: str | None, paint: Painter
) -> tuple[dict[str, str], list[Picture]]:
    """Store a frame and read it back: the facts, and each group of channels as it was, with its runs, and decoded."""
    item = source[index]
    originals = paint(item, "The frame")
    frames = _with_lead(source, index, codec)
    try:
        values = cast_exactly(frames, np.dtype(elem_type or item.dtype))[-1]
    except ValueError as refusal:
        return {"Refused": str(refusal)}, originals
    decoded = np.empty_like(item)  # with the frame's palette, if it has one
    try:
        array, added = watch_growth(frames, codec, elem_type)
        decoded[...] = array[-1]
        seconds = time_batches(array, len(array))
    except Exception as error:  # a user's codec can raise anything
        return {"Failed": f"{type(error).__name__}: {error}"}, originals

    planes = np.ascontiguousarray(planes_of(values, paint.layout))
    starts = run_starts(planes)
    runs = starts.sum()
    if isinstance(codec, Rle):  # which splits a run that is too long
        runs = len(codec.encode(planes)) // (planes.itemsize + np.dtype(codec.len_type).itemsize)
    storage, record = _last_record(array, added[-1])
    facts = {
        "Ratio": format_ratio(item.nbytes / added[-1]) if added[-1] else "free, as it repeats the frame before",
        "Round trip": "exact" if decoded.tobytes() == item.tobytes() else "NOT EXACT",
        "Mean ratio": f"{format_ratio(frames.nbytes / array.store.payload_bytes)}, for {counted(len(frames), 'step')}",
        "Stored as": f"{storage}; this step adds {added[-1]:,} bytes, with {ENTRY} to find each record",
        "Runs": f"{runs:,}",
        "Encoded": textwrap.shorten(f"{len(record):,} bytes: {record[:30].hex(' ')}", 72, placeholder=" …"),
        "Decode time": format_time(seconds),
    }

    pictures = []
    for original, result in zip(originals, paint(decoded, "Decoded"), strict=True):
        marks = starts[original.channels].max(axis=0), INK
        pictures += [original, original.marked("Where runs start (black)", marks), result]
    return facts, pictures


def _last_record(array: CompressedArray, added: int) -> tuple[str, bytes]:
    """How the newest frame is stored, and its encoded bytes. A frame that repeats the one before has none."""
    if not added:
        return array.codec, b""
    parts = array.store.writing_parts
    record = b"".join(part.streams.newest_record(0) for part in parts)
    if len(record) == sum(part.pipeline.coded.nbytes for part in parts if part.pipeline):
        return f"{array.codec} (raw, since it did not shrink)", record
    return array.codec, record


def _with_lead(source: Frames, index: int, codec: Codec) -> np.ndarray:
    """A frame, after some of those that came before it in its env."""
    lead = STEPS_TO_FIND_STACK
    # The libraries' codecs are slow, and learn nothing from earlier frames.
    if codec.traits.learns or not hasattr(codec, "level"):
        lead = np.clip(_MOST_LEAD_BYTES // source.frame_bytes, lead, _MOST_LEAD_STEPS)
    lead = min(lead, index % source.steps)
    return np.asarray(source[np.arange(index - lead, index + 1)])
