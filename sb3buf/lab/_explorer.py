"""One frame through one codec, under sliders."""

import timeit
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from sb3buf import codecs
from sb3buf.codecs.casting import cast, cast_exactly
from sb3buf.codecs.rle import Rle
from sb3buf.lab._colours import INK, as_planes, faded, rgb, to_rgb
from sb3buf.lab._controls import Choice, number
from sb3buf.lab._frames import Frames
from sb3buf.lab._panel import Panel, View
from sb3buf.lab._sheet import Cell, sheet
from sb3buf.lab._sources import open_frames
from sb3buf.lab._table import Table, format_ratio, format_time

_ELEMENT_TYPES = ["own", "bool", "int8", "uint8", "uint16", "float16", "float32"]
_LENGTH_TYPES = ["uint8", "uint16", "uint32"]
_LOWEST_LEVEL, _HIGHEST_LEVEL = -5, 15  # higher ones are too slow to follow a slider
_RUNS_LISTED, _BYTES_LISTED = 6, 24


def codec_explorer(datasets: Mapping[str, Any] | None = None) -> Panel:
    """Sliders for the codec, its options and the frame; shows the runs, bytes, speed and round trip.

    :param datasets: by name, anything that :func:`open_frames` takes or gives. By default, shipped recordings.
    """
    if datasets is not None and not (isinstance(datasets, Mapping) and datasets):
        raise ValueError("datasets must be a dict of at least one name and its frames, such as {'mine': frames}")
    sources = _shipped() if datasets is None else {name: open_frames(it) for name, it in datasets.items()}
    first = next(iter(sources.values()))
    controls = {
        "dataset": Choice("dataset", list(sources)),
        "frame": number("frame", len(first) - 1),
        "codec": Choice("codec", codecs.names(), "rle"),
        "level": number("level", 0),
        "elem_type": Choice("element dtype", _ELEMENT_TYPES),
        "len_type": Choice("length dtype", _LENGTH_TYPES, "uint16"),
        "auto_slice": Choice("auto-slice", [False, True]),
    }

    def fit_controls(change: Any = None) -> None:
        """Grey out what the codec ignores, and keep the numbers in range."""
        controls["frame"].max = len(sources[controls["dataset"].value]) - 1
        name, levels = controls["codec"].value, _levels(controls["codec"].value)
        controls["level"].disabled = not levels
        if levels:
            with controls["level"].hold_trait_notifications():
                controls["level"].min, controls["level"].max = levels[0], levels[-1]
        controls["auto_slice"].disabled = name != "rle"
        controls["len_type"].disabled = name != "rle" or controls["auto_slice"].value

    def view(dataset: str, frame: int, codec: str, level: int, elem_type: str, len_type: str, auto_slice: bool) -> View:
        options: dict[str, Any] = {"len_type": len_type, "auto_slice": auto_slice} if codec == "rle" else {}
        if levels := _levels(codec):
            options["level"] = min(max(level, levels[0]), levels[-1])
        original = sources[dataset][min(frame, len(sources[dataset]) - 1)]
        dtype = original.dtype if elem_type == "own" else np.dtype(elem_type)
        return _round_trip(original, codecs.get(codec, **options), dtype)

    fit_controls()
    for name in ("dataset", "codec", "auto_slice"):
        controls[name].observe(fit_controls, "value")
    for name in ("auto", "rle", "edges", "tiles"):  # load their kernels now, not at the first move
        codec = codecs.get(name)
        for sample in (np.zeros((32, 32), np.uint8), np.zeros((32, 32), np.float32)):
            codec.decode(codec.encode(sample), sample)
    return Panel(view, controls)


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


def _levels(name: str) -> list[int]:
    return [it for it in getattr(codecs.get(name), "_levels", ()) if _LOWEST_LEVEL <= it <= _HIGHEST_LEVEL]


def _round_trip(frame: np.ndarray, codec: codecs.Codec, dtype: np.dtype) -> View:
    facts = [("Frame", f"{frame.shape} {frame.dtype}, {frame.nbytes:,} bytes")]
    original = Cell("The frame", to_rgb(frame))
    try:
        values = cast_exactly(frame, dtype)
    except ValueError as refusal:
        damaged = cast(cast(frame, dtype), frame.dtype)
        lost = cast(frame, dtype) != frame
        cells = [
            original,
            Cell("Values that would change (black)", _marked(frame, lost)),
            Cell(f"What {dtype} would keep", to_rgb(damaged)),
        ]
        facts += [("Refused", str(refusal)), ("Would change", f"{lost.sum():,} of {frame.size:,} values")]
        return View(sheet(cells), Table(["Codec", repr(codec)], facts))

    data, out = codec.encode(values), np.empty(values.shape, dtype)
    seconds = min(timeit.repeat(lambda: codec.decode(data, out), number=1, repeat=3))
    returned = codec.decode(data, out)
    decoded = cast(out if returned is None else returned, frame.dtype)
    starts = _run_starts(values, codec, data)
    lengths = np.diff(starts[: _RUNS_LISTED + 1], append=values.size)[: min(len(starts), _RUNS_LISTED)]
    runs = ", ".join(f"{length:,} of {values.flat[at]!s}" for at, length in zip(starts, lengths, strict=False))
    facts += [
        ("Runs", f"{len(starts):,}: {runs}{', …' * (len(starts) > _RUNS_LISTED)}"),
        ("Encoded", f"{len(data):,} bytes: {data[:_BYTES_LISTED].hex(' ')}{' …' * (len(data) > _BYTES_LISTED)}"),
        ("Ratio", format_ratio(frame.nbytes / max(len(data), 1))),
        ("Decode time", format_time(seconds)),
        ("Round trip", "exact" if decoded.tobytes() == frame.tobytes() else "NOT EXACT"),
    ]
    marks = np.zeros(frame.size, bool)
    marks[starts] = True
    cells = [original, Cell("Where runs start (black)", _marked(frame, marks)), Cell("Decoded", to_rgb(decoded))]
    return View(sheet(cells), Table(["Codec", repr(codec)], facts))


def _run_starts(values: np.ndarray, codec: codecs.Codec, data: bytes) -> np.ndarray:
    """The runs that ``rle`` wrote, splits included; for other codecs, those of the frame."""
    if isinstance(codec, Rle):
        record = np.dtype([("value", values.dtype), ("length", "uint8" if codec.auto_slice else codec.len_type)])
        lengths = np.frombuffer(data, record)["length"].astype(np.int64)
        return np.cumsum(lengths) - lengths
    flat = values.reshape(-1)
    return np.flatnonzero(np.append(True, flat[1:] != flat[:-1]))


def _marked(frame: np.ndarray, marks: np.ndarray) -> np.ndarray:
    pixels = faded(to_rgb(frame))
    pixels[as_planes(marks.reshape(frame.shape))[-1]] = rgb(INK)
    return pixels
