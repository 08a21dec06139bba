"""Choosing a format by trying the candidates on recent items."""

from collections.abc import Callable
from contextlib import suppress

import numpy as np

from sb3buf.codecs._auto import Auto
from sb3buf.codecs._base import Codec, FrameType
from sb3buf.codecs._edges import Edges
from sb3buf.codecs._libraries import Raw, Zstd
from sb3buf.codecs._palette import ColourTable, Palette, PaletteFull
from sb3buf.codecs._records import JOB_COLUMNS, JOB_END, JOB_FRAME, JOB_KIND, JOB_STREAM, RAW
from sb3buf.codecs._tiles import Tiles, fits
from sb3buf.storage._format import Format, takes_colours
from sb3buf.storage._layout import Layout, detect

# Sizes are weighed by how slowly each codec decodes, and against the cost of changing codec.
_ZSTD_WEIGHT = 1.3
_DENSE_EDGES_WEIGHT, _DENSE_SHARE = 1.7, 1 / 16  # edges' time grows with the record, and here passes zstd's
_INCUMBENT_WEIGHT = 0.7
_WORTHWHILE = 0.9  # of the raw size; tiles, whose trial is optimistic, must reach a quarter of this
_NEW_TILE_SHARE = 0.25  # a trial starts with an empty dictionary; a real one already has most tiles
_SAMPLE_FRAMES = 4


def choose(
    history: np.ndarray,
    codec: Codec,
    current: Format | None,
    narrow: bool,
    new_tables: bool,
    tile_cost: Callable[[float], float],
) -> tuple[Format, float]:
    """The format for items like (streams, steps, *shape), and the bytes it should take for each frame.

    :param narrow: whether wide values may go through a value table.
    :param new_tables: whether a table may be started, besides those that ``current`` has.
    :param tile_cost: corrects the trial of tiles from experience.
    """
    shape, dtype = history.shape[2:], history.dtype
    layout = detect(history, current.layout if current else Layout.unstacked(shape))
    newest = np.ascontiguousarray(layout.frames(history.reshape(-1, *shape))[:, -1])

    values = colours = None
    with suppress(PaletteFull):
        if narrow and dtype.itemsize in (2, 4, 8):
            table = (current and current.values) or (Palette(dtype.itemsize) if new_tables else None)
            if table:
                newest, values = table.narrow(newest), table
    if not isinstance(codec, Auto):
        return Format(layout, dtype, codec, values), np.inf
    with suppress(PaletteFull):
        if takes_colours(layout, dtype, values):
            kept = current.colours if current and (current.layout, current.values) == (layout, values) else None
            pixels = kept or (ColourTable() if new_tables else None)
            if pixels:
                planes = newest.view(np.uint8).reshape(len(newest), layout.planes, -1)
                newest, colours = pixels.narrow(planes), pixels

    frame = Format(layout, dtype, codec, values, colours).coded
    sizes = _trial(newest.view(np.uint8).reshape(*history.shape[:2], frame.nbytes), frame, tile_cost)
    if not sizes:
        return Format(layout, dtype, current.codec if current else Zstd(3), values, colours), 0.0

    def cost(candidate: Codec) -> float:
        weight = _ZSTD_WEIGHT if isinstance(candidate, Zstd) else 1.0
        if isinstance(candidate, Edges) and sizes[candidate] > _DENSE_SHARE * frame.nbytes:
            weight = _DENSE_EDGES_WEIGHT
        return sizes[candidate] * weight * (_INCUMBENT_WEIGHT if current and candidate == current.codec else 1.0)

    best = min(sizes, key=cost)
    return Format(layout, dtype, best, values, colours), sizes[best]


def _trial(frames: np.ndarray, frame: FrameType, tile_cost: Callable[[float], float]) -> dict[Codec, float]:
    """Bytes for each frame of (streams, steps, bytes), by codec. Blank and repeated frames cost nothing anyway."""
    real = np.asarray(frames.any(axis=2))
    real[:, 1:] &= (frames[:, 1:] != frames[:, :-1]).any(axis=2)
    streams, steps = np.nonzero(real)
    if not len(steps):
        return {}
    jobs = np.zeros((len(steps), JOB_COLUMNS), np.int64)
    jobs[:, JOB_STREAM], jobs[:, JOB_FRAME] = streams, streams * frames.shape[1] + steps
    flat = frames.reshape(-1)

    def encode(codec: Codec, jobs: np.ndarray, warm_up: np.ndarray) -> float:
        encoder = codec._encoder(frame, len(frames), lambda _: None)
        for part in (warm_up.copy(), jobs.copy()):
            records = new_tiles = 0
            while len(part):
                context, before = encoder.context, encoder.context.used if encoder.context else 0
                _, done = encoder.encode(flat, part)
                records += int(part[done - 1, JOB_END] + frame.nbytes * (part[:done, JOB_KIND] == RAW).sum())
                new_tiles += encoder.context.used - before * (encoder.context is context) if encoder.context else 0
                part = part[done:]
        return (records + _NEW_TILE_SHARE * new_tiles) / len(jobs)

    sample = jobs[:: -max(len(jobs) // _SAMPLE_FRAMES, 1)][:_SAMPLE_FRAMES]
    limit = _WORTHWHILE * frame.nbytes
    sizes: dict[Codec, float] = {}
    if (size := encode(Zstd(3), sample, jobs[:0])) < limit:
        sizes[Zstd(3)] = size
        if (size := encode(Edges(), sample, jobs[:0])) < limit:
            sizes[Edges()] = size
    first = np.diff(streams, prepend=-1) > 0
    if (
        fits(frame.height, frame.width)
        and not first.all()
        and (size := tile_cost(encode(Tiles(), jobs[~first], jobs[first]))) < limit / 4
    ):
        sizes[Tiles()] = size
    return sizes or {Raw(): frame.nbytes}
