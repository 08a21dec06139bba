"""Will a buffer of these frames fit in your memory? A sample of them goes through a real store."""

import math
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from sb3buf.codecs.options import resolve_keys
from sb3buf.estimates import DISK_FACTOR, extrapolate
from sb3buf.io.scratch import free_space
from sb3buf.lab._charts import draw_bars
from sb3buf.lab._colours import layout_of
from sb3buf.lab._lazy_frames import Frames
from sb3buf.lab._opening import open_frames
from sb3buf.lab._panel import Choice, Count, Panel, View
from sb3buf.lab._style import Chart, styled
from sb3buf.lab._table import Table
from sb3buf.storage.budget import available_memory, format_bytes
from sb3buf.storage.fields import Fields
from sb3buf.storage.usage import tail_slack

_RESOLUTIONS = [(84, 84), (160, 120), (256, 144), (320, 240), (640, 480)]
_STACKS = [1, 2, 3, 4, 8]
_RAM_GIB = [4, 8, 16, 32, 64, 128, 256, 1024]
_SIZE_ARGUMENTS = {"rollout": "n_steps", "replay": "buffer_size"}

_STRETCH = 128  # steps in a row, since codecs draw on earlier frames
# A sample ends at the first of these. The time to encode goes by the bytes that come out as well as those that go in.
_MOST_FRAMES, _MOST_RAW, _MOST_WRITTEN = 16_384, 640 << 20, 8 << 20
_FEWEST_STEPS = 16
_ROWS = 1 << 14  # enough for segments of their usual size


def memory_calculator(frames: Any = None) -> Panel:
    """Controls for a buffer's dimensions; shows what its observations would take, and whether that fits.

    The control ``steps`` is what SB3 is given: ``n_steps`` for a rollout buffer, which counts the steps of
    each env, and ``buffer_size`` for a replay buffer, which counts those of all envs together.

    :param frames: what :func:`open_frames` takes or gives; by default the shipped masks. A sample of them goes
        through a real store, and the controls start at their own resolution, dtype and stack.
    """
    if frames is None:
        from sb3buf.hub import load_recording

        frames = load_recording("masks")
    source = open_frames(frames)
    layout = layout_of(source)
    *planes, height, width = (1, 1, *layout.frame_shape)
    sizes = sorted({(width, height), *(_RESOLUTIONS if height > 1 else ())}, key=math.prod)
    resolutions = {f"{across}×{down}": (across, down) for across, down in sizes}

    @cache
    def measured(resolution: str, dtype: str) -> Forecast | None:
        across, down = resolutions[resolution]

        def convert(items: np.ndarray) -> np.ndarray:
            newest = layout.frames(items)[:, -1]
            if (across, down) != (width, height):
                newest = newest.take(np.arange(down) * height // down, -2).take(np.arange(across) * width // across, -1)
            return newest.astype(dtype, copy=False)

        return forecast(source, convert)

    @styled
    def view(buffer: str, envs: Any, steps: Any, stack: int, resolution: str, dtype: str, ram: Any) -> View:
        argument = _SIZE_ARGUMENTS[buffer]
        envs, steps = controls["envs"].read(envs), controls["steps"].read(steps)
        rows, columns = (max(steps // envs, 1), 2) if buffer == "replay" else (steps, 1)
        once = rows * envs * math.prod([*planes, *resolutions[resolution]]) * np.dtype(dtype).itemsize
        stock, sample = once * stack * columns, measured(resolution, dtype)
        ours = sample.held(rows, envs, stack, columns) if sample else stock
        held = {"stock SB3": stock, "each frame once": once, "sb3buf (estimate)": ours}
        limit = max(available_memory(), 1) if ram == "free now" else ram << 30
        chart = Chart(8.5, 1.6, layout="none")  # a layout engine would double the time of a move
        draw_bars(chart.add_axes((0.17, 0.29, 0.8, 0.55)), held, "Memory for observations", limit)
        lines = [
            (name, format_bytes(size / (rows * envs)), format_bytes(size), "yes" if size <= limit else "no")
            for name, size in held.items()
        ]
        note = (
            f"A {buffer} buffer with n_envs={envs:,} and {argument}={steps:,} holds {rows * envs:,} transitions, "
            f"here of {resolution} {dtype} in stacks of {stack}. "
        )
        if sample:
            resized = " resized" * (resolutions[resolution] != (width, height))
            stored = (len(sample.written) - 1) * sample.envs
            note += f"The estimate comes from storing {stored:,}{resized} frames as {sample.codec}. "
            note += _directory_advice(ours) * (ours > limit)
        else:
            note += "Frames this small stay uncompressed. "
        note += f"The source is {source}."
        return View(chart._repr_png_(), Table(["Storage", "A transition", "In all", "Fits"], lines, note, held))

    dtypes = [source.dtype.name, *(it for it in ("float32", "float64") if np.can_cast(source.dtype, it))]
    controls: dict[str, Any] = {
        "buffer": Choice("buffer", list(_SIZE_ARGUMENTS)),
        "envs": Count("n_envs", 4),
        "steps": Count(_SIZE_ARGUMENTS["rollout"], 4096),
        "stack": Choice("frame stack", sorted({*_STACKS, layout.stack}), layout.stack),
        "resolution": Choice("resolution", list(resolutions), f"{width}×{height}"),
        "dtype": Choice("dtype", list(dict.fromkeys(dtypes))),
        "ram": Choice("RAM (GiB)", ["free now", *_RAM_GIB]),
    }
    steps = controls["steps"]
    controls["buffer"].observe(lambda change: setattr(steps, "description", _SIZE_ARGUMENTS[change.new]), "value")
    return Panel(view, controls)


class Forecast(NamedTuple):
    """In bytes. Frames are counted once each, however they are stacked."""

    envs: int  # in the sample
    written: list[int]  # after each of its steps, from 0
    shared: int  # tables and workspaces
    kept: int  # a frame of an env's newest item, which stays uncompressed
    slack: float  # of an env's open segment
    reference: int  # an entry of the index
    codec: str

    def held(self, rows: int, envs: int, stack: int, columns: int) -> float:
        """:param columns: 2 for a buffer that has ``next_obs``, or else 1."""
        records = extrapolate(self.written, (rows + columns - 1) * envs / self.envs)
        for_each_env = stack * self.kept + min(self.slack, records / envs) + rows * columns * self.reference
        return float(self.shared + records + envs * for_each_env)


def forecast(source: Frames, convert: Callable[[np.ndarray], np.ndarray]) -> Forecast | None:
    """None for items so short that a buffer keeps them plain.

    :param convert: turns one step of the source, (envs, *shape), into one frame of each env.
    """
    first = convert(source.read(np.array([0]))[0])
    fields = Fields({None: (first.shape[1:], first.dtype)}, (_ROWS, source.envs, 1), resolve_keys(), None)
    if not fields.stores:
        return None
    store, written = fields.stores[None], [0]
    most = min(_MOST_FRAMES // source.envs, _MOST_RAW // first.nbytes)
    for row, step in enumerate(_spread(source.steps)[: max(most, _FEWEST_STEPS)]):
        fields.commit(row, fields.prepare({None: convert(source.read(np.array([step]))[0])}))
        written.append(store.written)
        if store.written > _MOST_WRITTEN and row + 1 >= _FEWEST_STEPS:
            break
    assert store._pipeline
    kept, slack = store._pipeline.shared.nbytes, tail_slack(store)
    shared = max(store.nbytes - store.index_bytes - store.written - slack - source.envs * kept, 0)
    index = store.index_bytes // (_ROWS * source.envs)
    return Forecast(source.envs, written, shared, kept, slack / source.envs, index, store.describe())


def _spread(steps: int) -> np.ndarray:
    """Every step, in stretches that are shuffled, so that any first part stands for the whole."""
    stretches = np.array_split(np.arange(steps), max(steps // _STRETCH, 1))
    return np.concatenate([stretches[it] for it in np.random.default_rng(0).permutation(len(stretches))])


def _directory_advice(size: float) -> str:
    needed, free = DISK_FACTOR * size, free_space(".")
    return (
        f"With directory=, the frames stay on disk instead. That takes up to {format_bytes(needed)}, which "
        f"{'fits' if needed <= free else 'does not fit'} in the {format_bytes(free)} free on this folder's disk. "
    )
