"""Will a buffer of these frames fit in your memory?"""

import math
from functools import cache
from typing import Any

import numpy as np

from sb3buf.lab._charts import draw_bars
from sb3buf.lab._controls import Choice, Count
from sb3buf.lab._forecast import Forecast, forecast
from sb3buf.lab._panel import Panel, View
from sb3buf.lab._sources import open_frames
from sb3buf.lab._stacks import layout_of
from sb3buf.lab._style import Chart, styled
from sb3buf.lab._table import Table
from sb3buf.storage.budget import available_memory, format_bytes

_RESOLUTIONS = [(84, 84), (160, 120), (256, 144), (320, 240), (640, 480)]
_STACKS = [1, 2, 3, 4, 8]
_RAM_GIB = [4, 8, 16, 32, 64, 128, 256, 1024]
_SIZE_ARGUMENTS = {"rollout": "n_steps", "replay": "buffer_size"}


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
