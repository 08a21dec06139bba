"""One frame, into a real store and out again, under sliders."""

import timeit
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from sb3buf import codecs
from sb3buf._kernels.tables import ENTRY, USED
from sb3buf.codecs import Codec
from sb3buf.codecs.casting import cast, cast_exactly
from sb3buf.codecs.rle import Rle
from sb3buf.codecs.transforms import ValueTable
from sb3buf.lab._colours import INK, Painter, faded, painter_of, rgb
from sb3buf.lab._lazy_frames import Frames
from sb3buf.lab._opening import open_frames
from sb3buf.lab._panel import Choice, Panel, View, number, switch
from sb3buf.lab._sheet import Cell, draw_cells, lines_for
from sb3buf.lab._style import png
from sb3buf.lab._table import Table, format_ratio, format_time
from sb3buf.storage import CompressedArray
from sb3buf.storage.usage import newest_record, payload_bytes, row_bytes

_ELEMENT_TYPES = ["own", "bool", "int8", "uint8", "uint16", "float16", "float32"]
_LENGTH_TYPES = ["uint8", "uint16", "uint32"]
_LOWEST_LEVEL, _HIGHEST_LEVEL = -5, 15  # higher ones are too slow to follow a slider

_RUNS_LISTED, _BYTES_LISTED = 6, 20
_LEAD_STEPS, _LEAD_BYTES = 64, 4 << 20
_SHORT_LEAD = 5  # enough for a store to find a stack. The libraries' codecs are slow, and learn nothing from more
_NO_VALUE_TABLE = (
    "off, because an element dtype is named. With 'own', a table numbers the frame's few values, "
    "so that each takes one byte"
)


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


class _Stored(NamedTuple):
    array: CompressedArray  # whose last item is the one shown
    size: int  # of its new records with their entries, and of what it added to a dictionary
    learned: int  # that last part


def round_trip(source: Frames, index: int, codec: Codec, elem_type: str | None, paint: Painter) -> View:
    item, dtype = source[index], np.dtype(elem_type or source.dtype)
    header = ["Codec", f"{codec!r} on {dtype} values"]
    cells = [Cell("The frame", paint(item), paint.legend(item))]
    about = ("Frame", f"{item.shape} {item.dtype}, {item.nbytes:,} bytes")

    def view(facts: list[tuple[str, str]], *more: Cell) -> View:
        lines = max(lines_for(len(cells[0].legend), 3), 1)
        picture = draw_cells([*cells, *more], lines, 3)
        return View(png(picture), Table(header, [*facts, about], source.note))

    def painted(values: np.ndarray) -> np.ndarray:
        frame = np.empty_like(item)  # with its palette, if it has one
        frame[...] = values
        return paint(frame)

    def marked(marks: np.ndarray) -> np.ndarray:
        pixels = faded(cells[0].pixels)
        pixels[marks.reshape(-1, *pixels.shape[:2]).any(axis=0)] = rgb(INK)
        return pixels

    try:
        values = cast_exactly(item, dtype)
    except ValueError as refusal:
        lost = cast(item, dtype) != item
        return view(
            [("Refused", str(refusal)), ("Would change", f"{lost.sum():,} of {item.size:,} values")],
            Cell("Values that would change (black)", marked(paint.layout.frames(lost[None])[0, -1])),
            Cell(f"What {dtype} would keep", painted(cast(cast(item, dtype), item.dtype))),
        )
    try:
        array, size, learned = _store(source, index, codec, elem_type)
        decoded, seconds = array[-1], _decoding_time(array)
    except Exception as error:  # a user's codec can raise anything
        failure = [("Failed", f"{type(error).__name__}: {error}")]
        return view(failure, *[Cell("", np.full_like(cells[0].pixels, 255))] * 2)

    newest = np.ascontiguousarray(paint.layout.frames(values[None])[0, -1])
    starts, marks = _run_starts(newest, codec), np.zeros(newest.size, bool)
    marks[starts] = True
    lengths = np.diff(starts[: _RUNS_LISTED + 1], append=newest.size)[: min(len(starts), _RUNS_LISTED)]
    runs = ", ".join(f"{length:,} of {newest.flat[at]!s}" for at, length in zip(starts, lengths, strict=False))
    record = newest_record(array._store, 0) if size else b""
    listed = f": {record[:_BYTES_LISTED].hex(' ')}{' …' * (len(record) > _BYTES_LISTED)}" * bool(record)
    ratio = format_ratio(item.nbytes / size) if size else "free"
    mean = format_ratio(len(array) * item.nbytes / payload_bytes(array._store))
    exact = "exact" if decoded.tobytes() == item.tobytes() else "NOT EXACT"
    if not size:
        cost = "nothing, since it repeats the frame before"
    else:
        cost = f"{size:,} bytes, with {ENTRY} to find each record" + f" and {learned:,} of dictionary" * bool(learned)
    raw = array._store._pipeline and len(record) == array._store._pipeline.coded.nbytes and codec.name != "none"
    facts = [
        ("Ratio", ratio),
        ("Round trip", exact),
        ("Mean ratio", f"{mean}, for this step" + f" and the {len(array) - 1} before it" * (len(array) > 1)),
        ("Stored as", f"{array.codec}{' (but raw, since it did not shrink)' * bool(raw)}; this step adds {cost}"),
        *([("Value table", _NO_VALUE_TABLE)] if elem_type and _suits_value_table(item, dtype, codec) else []),
        ("Runs", f"{len(starts):,}: {runs}{', …' * (len(starts) > _RUNS_LISTED)}"),
        ("Encoded", f"{len(record):,} bytes{listed}"),
        ("Decode time", format_time(seconds)),
    ]
    return view(facts, Cell("Where runs start (black)", marked(marks)), Cell("Decoded", painted(decoded)))


def _store(source: Frames, index: int, codec: Codec, elem_type: str | None) -> _Stored:
    """Write an item after some of those that came before it in its env."""
    env, step = divmod(range(len(source))[index], source.steps)
    lead = _SHORT_LEAD if hasattr(codec, "level") else min(_LEAD_STEPS, _LEAD_BYTES // source.frame_bytes)
    items = [
        source.read(np.array([it]))[0, env].copy() for it in range(max(step - max(lead, _SHORT_LEAD), 0), step + 1)
    ]
    if elem_type:  # the verdict is on this frame, so leave out earlier ones that would be refused
        items = [it for it in items[:-1] if (cast(it, np.dtype(elem_type)) == it).all()] + items[-1:]
    shape, options = (len(items), *source.shape), {"elem_type": elem_type}
    array = CompressedArray(shape, source.dtype, env_axis=False, compression_method=codec, dtypes=options)
    streams = array._store.streams
    for row, item in enumerate(items):
        context, known = streams.context_block, streams.blocks.table[streams.context_block, USED]
        array[row] = item
    learned = int(streams.blocks.table[streams.context_block, USED] - known * (context == streams.context_block))
    return _Stored(array, int(row_bytes(array._store, 0)[-1]) + learned, learned)


def _suits_value_table(item: np.ndarray, stored: np.dtype, codec: Codec) -> bool:
    """Whether a store that was left to choose would make these values shorter than ``stored`` does."""
    if stored.itemsize == 1 or not codec.traits.any_values:
        return False
    free = Rle() if isinstance(codec, Rle) else codec  # rle names the element dtype itself
    return ValueTable.name in CompressedArray.from_array(item[None], env_axis=False, compression_method=free).codec


def _decoding_time(array: CompressedArray) -> float:
    """For one item. One alone would mostly time Python, so this decodes all that are held."""
    slots = np.arange(len(array))
    return min(timeit.repeat(lambda: array._store.read(slots, reuse=True), number=1, repeat=3)) / len(array)


def _run_starts(frame: np.ndarray, codec: Codec) -> np.ndarray:
    """The runs that ``rle`` writes, splits included; for other codecs, those of the frame."""
    if isinstance(codec, Rle):
        record = np.dtype([("value", frame.dtype), ("length", codec.len_type)])
        lengths = np.frombuffer(codec.encode(frame), record)["length"].astype(np.int64)
        return np.cumsum(lengths) - lengths
    flat = frame.reshape(-1)
    return np.flatnonzero(np.append(True, flat[1:] != flat[:-1]))
