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
from sb3buf.codecs.casting import cast, cast_exactly
from sb3buf.codecs.registry import built_in_class
from sb3buf.codecs.rle import Rle
from sb3buf.codecs.transforms import ValueTable
from sb3buf.envs import CLASS_NAMES
from sb3buf.lab._colours import INK, Painter, Picture, painter_of, planes_of
from sb3buf.lab._drawings import run_starts
from sb3buf.lab._frames import Frames
from sb3buf.lab._measuring import STEPS_TO_FIND_STACK, Growth, time_batches, watch_growth
from sb3buf.lab._opening import open_frames
from sb3buf.lab._panel import Choice, Panel, View, slider, widgets
from sb3buf.lab._sheet import as_png, draw_sheet
from sb3buf.lab._table import Table
from sb3buf.lab.text import format_ratio, format_time

Facts = dict[str, str]  # the rows of the table under the pictures

_LEVELS = range(-5, 16)  # higher ones are too slow to follow a slider
_USUAL_LEVELS = range(10)  # for a user's codec that does not list its own
_RUNS_LISTED = 6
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
        self.controls = {
            "dataset": Choice("dataset", list(sources)),
            "frame": slider("frame", continuous_update=False),
            "codec": Choice("codec", codecs.names(), value="rle"),
            "level": slider("level", continuous_update=False),
            "elem_type": Choice("element dtype", ["own", "bool", "int8", "uint8", "uint16", "float16", "float32"]),
            "len_type": Choice("length dtype", ["uint8", "uint16", "uint32"], value="uint16"),
            "auto_slice": widgets.Checkbox(description="auto-slice", indent=False, layout={"width": "110px"}),
        }
        for name, fit in {"dataset": self._fit_dataset, "codec": self._fit_codec, "auto_slice": self._fit_rle}.items():
            fit()
            self.controls[name].observe(fit, "value")
        super().__init__(self._show, self.controls)

    def still(self, **values: Any) -> View:
        codec = self._chosen(values)["codec"]
        if codec != self.controls["codec"].value:  # the level slider is set for another codec
            values.setdefault("level", _default_level(codec))
        return super().still(**values)

    def _fit_dataset(self, change: object = None) -> None:
        """Offer the dataset's frames, and the codecs that suit them."""
        dataset = self.controls["dataset"].value
        source = self._sources[dataset]
        self.controls["frame"].max = len(source) - 1
        frame = codecs.FrameType(self._painter(dataset).layout.frame_shape, source.dtype)
        codec = self.controls["codec"]
        names = tuple(name for name in codecs.names() if _suits(name, frame))
        if names != codec.options:
            chosen = codec.value
            codec.options = names
            codec.value = chosen if chosen in names else names[0]

    def _fit_codec(self, change: object = None) -> None:
        """Offer the codec's levels, starting at its default."""
        codec = self.controls["codec"].value
        levels = _levels(codec)
        level = self.controls["level"]
        level.disabled = not levels
        if levels:
            with level.hold_trait_notifications():
                level.min = levels[0]
                level.max = levels[-1]
                level.value = _default_level(codec)
        self._fit_rle()

    def _fit_rle(self, change: object = None) -> None:
        """Grey out the options of ``rle`` where they are ignored."""
        auto_slice = self.controls["auto_slice"]
        auto_slice.disabled = self.controls["codec"].value != "rle"
        self.controls["len_type"].disabled = auto_slice.disabled or auto_slice.value

    def _show(
        self, dataset: str, frame: int, codec: str, level: int, elem_type: str, len_type: str, auto_slice: bool
    ) -> View:
        named_type = None if elem_type == "own" else elem_type
        options: dict[str, Any] = {}
        if codec == "rle":
            if auto_slice:
                len_type = "uint8"
            options.update(elem_type=named_type, len_type=len_type, auto_slice=auto_slice)
        levels = _levels(codec)
        if levels:
            options["level"] = level
            if hasattr(codecs.get(codec), "levels"):
                options["level"] = min(levels, key=lambda other: abs(other - level))
        chosen = codecs.get(codec, **options)

        source = self._sources[dataset]
        index = min(frame, len(source) - 1)
        item = source[index]
        facts, pictures = _round_trip(source, index, chosen, named_type, self._painter(dataset))
        facts["Frame"] = f"{item.shape} {item.dtype}, {item.nbytes:,} bytes"
        sheet = draw_sheet(pictures, 3)
        header = ["Codec", f"{chosen!r} on {named_type or item.dtype} values"]
        return View(as_png(sheet), Table(header, facts.items(), source.note))


def _suits(name: str, frame: codecs.FrameType) -> bool:
    try:
        return codecs.get(name).suits(frame)
    except ValueError:  # a user's codec may need arguments
        return False


def _levels(name: str) -> list[int]:
    """The levels that the slider offers, in ascending order."""
    codec = codecs.get(name)
    if not isinstance(getattr(codec, "level", None), int):
        return []
    levels = sorted({*getattr(codec, "levels", _USUAL_LEVELS), _default_level(name)})
    if built_in_class(codec):
        return [level for level in levels if level in _LEVELS]
    return levels


def _default_level(name: str) -> int:
    return getattr(codecs.get(name), "level", 0)


def _round_trip(
    source: Frames, index: int, codec: Codec, elem_type: str | None, paint: Painter
) -> tuple[Facts, list[Picture]]:
    """Store a frame and read it back. Each group of channels is shown as it was, with its runs, and decoded."""
    item = source[index]
    originals = paint(item, "The frame")
    try:
        values = cast_exactly(item, np.dtype(elem_type or item.dtype))
    except ValueError as refusal:
        return {"Refused": str(refusal)}, originals
    decoded = np.empty_like(item)  # with the frame's palette, if it has one
    try:
        growth = watch_growth(_with_lead(source, index, codec, elem_type), codec, elem_type)
        decoded[...] = growth.array[-1]
        seconds = time_batches(growth.array, len(growth.array))
    except Exception as error:  # a user's codec can raise anything
        return {"Failed": f"{type(error).__name__}: {error}"}, originals

    facts = _storage_facts(growth, item, decoded, codec)
    if elem_type and _would_use_value_table(item, values.dtype, codec):
        facts["Value table"] = (
            "off, because an element dtype is named. With 'own', a table numbers the frame's few values, "
            "so that each takes one byte"
        )
    planes = np.ascontiguousarray(planes_of(values, paint.layout))
    starts = _encoded_run_starts(planes, codec)
    facts["Runs"] = _listed_runs(planes, np.flatnonzero(starts))
    record = _record(growth)
    facts["Encoded"] = textwrap.shorten(f"{len(record):,} bytes: {record[:30].hex(' ')}", 72, placeholder=" …")
    facts["Decode time"] = format_time(seconds)

    pictures = []
    for original, result in zip(originals, paint(decoded, "Decoded"), strict=True):
        marks = starts[original.channels].any(axis=0), INK
        pictures += [original, original.marked("Where runs start (black)", marks), result]
    return facts, pictures


def _with_lead(source: Frames, index: int, codec: Codec, elem_type: str | None) -> np.ndarray:
    """A frame, after some of those that came before it in its env."""
    env, last = divmod(index % len(source), source.steps)
    lead = STEPS_TO_FIND_STACK
    # The libraries' codecs are slow, and learn nothing from earlier frames.
    if codec.traits.learns or not hasattr(codec, "level"):
        lead = np.clip(_MOST_LEAD_BYTES // source.frame_bytes, lead, _MOST_LEAD_STEPS)
    *earlier, frame = source.of_env(env).read(range(max(last - lead, 0), last + 1))[:, 0]
    if elem_type:  # the verdict is on the last frame, so leave out earlier ones that would be refused
        earlier = [other for other in earlier if (cast(other, np.dtype(elem_type)) == other).all()]
    return np.stack([*earlier, frame])


def _storage_facts(growth: Growth, item: np.ndarray, decoded: np.ndarray, codec: Codec) -> Facts:
    """What the last step of a scratch array cost, and how it is stored."""
    array, added, learned = growth
    ratio = "free"
    cost = "nothing, since it repeats the frame before"
    if added[-1]:
        ratio = format_ratio(item.nbytes / added[-1])
        cost = f"{added[-1]:,} bytes, with {ENTRY} to find each record"
    if learned[-1]:
        cost += f" and {learned[-1]:,} of dictionary"
    mean = format_ratio(len(array) * item.nbytes / array.store.payload_bytes)
    storage = array.codec
    coded_bytes = sum(part.pipeline.coded.nbytes for part in array.store.writing_parts if part.pipeline)
    if len(_record(growth)) == coded_bytes and codec.name != "none":
        storage += " (but raw, since it did not shrink)"
    verdict = "exact"
    if decoded.tobytes() != item.tobytes():
        verdict = "NOT EXACT"
    return {
        "Ratio": ratio,
        "Round trip": verdict,
        "Mean ratio": f"{mean}, for this step and the {len(array) - 1} before it",
        "Stored as": f"{storage}; this step adds {cost}",
    }


def _record(growth: Growth) -> bytes:
    """The encoded bytes of the last step's newest frame. A frame that repeats the one before has none."""
    if not growth.added[-1]:
        return b""
    return b"".join(part.streams.newest_record(0) for part in growth.array.store.writing_parts)


def _listed_runs(planes: np.ndarray, starts: np.ndarray) -> str:
    lengths = np.diff(starts, append=planes.size)[:_RUNS_LISTED]
    runs = [f"{length:,} of {planes.flat[start]!s}" for start, length in zip(starts, lengths, strict=False)]
    if len(starts) > _RUNS_LISTED:
        runs.append("…")
    return f"{len(starts):,}: {', '.join(runs)}"


def _encoded_run_starts(planes: np.ndarray, codec: Codec) -> np.ndarray:
    """Flags for where runs start. For ``rle``, these include the runs that it splits."""
    starts = run_starts(planes)
    if isinstance(codec, Rle):
        runs = np.frombuffer(codec.encode(planes), [("value", planes.dtype), ("length", codec.len_type)])
        starts[...] = False
        starts.flat[np.cumsum(runs["length"], dtype=int) - runs["length"]] = True
    return starts


def _would_use_value_table(item: np.ndarray, stored: np.dtype, codec: Codec) -> bool:
    """Whether a store that was left to choose would make these values shorter than ``stored`` does."""
    if stored.itemsize == 1 or not codec.traits.any_values:
        return False
    if isinstance(codec, Rle):  # it names the element dtype itself
        codec = Rle()
    return ValueTable.name in watch_growth(item[None], codec, None).array.codec
