"""What the explorer shows: one item, into a real store and out again."""

import timeit
from typing import NamedTuple

import numpy as np

from sb3buf._kernels.tables import ENTRY, USED
from sb3buf.codecs import Codec
from sb3buf.codecs.casting import cast, cast_exactly
from sb3buf.codecs.rle import Rle
from sb3buf.codecs.transforms import ValueTable
from sb3buf.lab._colours import INK, Painter, faded, rgb
from sb3buf.lab._frames import Frames
from sb3buf.lab._panel import View
from sb3buf.lab._sheet import Cell, draw_cells, lines_for
from sb3buf.lab._style import png
from sb3buf.lab._table import Table, format_ratio, format_time
from sb3buf.storage import CompressedArray
from sb3buf.storage.usage import newest_record, payload_bytes, row_bytes

_RUNS_LISTED, _BYTES_LISTED = 6, 20
_LEAD_STEPS, _LEAD_BYTES = 64, 4 << 20
_SHORT_LEAD = 5  # enough for a store to find a stack. The libraries' codecs are slow, and learn nothing from more
_NO_VALUE_TABLE = (
    "off, because an element dtype is named. With 'own', a table numbers the frame's few values, "
    "so that each takes one byte"
)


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
