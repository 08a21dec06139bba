"""Envs × steps × resolution × dtype, against your memory."""

from functools import cache
from typing import Any

import numpy as np

from sb3buf import codecs
from sb3buf.lab._charts import draw_bars
from sb3buf.lab._colours import as_planes
from sb3buf.lab._panel import Panel, View, choice
from sb3buf.lab._sources import open_frames
from sb3buf.lab._style import Chart, styled
from sb3buf.lab._table import Table
from sb3buf.storage.budget import available_memory, format_bytes

_RESOLUTIONS = ["84×84", "160×120", "256×144", "320×240", "640×480"]
_STEPS = [128, 512, 1024, 2048, 4096, 10_000, 25_000, 100_000, 250_000, 1_000_000]
_RAM_GIB = [4, 8, 16, 32, 64, 128, 256, 1024]
_SAMPLES = 16


def memory_calculator(frames: Any = None) -> Panel:
    """Sliders for a buffer's dimensions; shows what its observations would take, and whether that fits.

    :param frames: what :func:`open_frames` takes or gives; by default the shipped masks. A few of them are
        resized and encoded to find the compressed size.
    """
    if frames is None:
        from sb3buf.hub import load_recording

        frames = load_recording("masks")
    source = open_frames(frames)
    samples = [as_planes(source[index]) for index in np.linspace(0, len(source) - 1, _SAMPLES, dtype=int)]

    @cache
    def frame_bytes(resolution: str, dtype: str) -> tuple[int, float]:
        """Raw and encoded."""
        width, height = map(int, resolution.split("×"))
        rows, columns = samples[0].shape[1:]
        ys, xs = np.arange(height) * rows // height, np.arange(width) * columns // width
        resized = [sample.take(ys, 1).take(xs, 2).astype(dtype) for sample in samples]
        return resized[0].nbytes, float(np.mean([len(codecs.get("auto").encode(it)) for it in resized]))

    @styled
    def view(envs: int, steps: int, resolution: str, dtype: str, stack: int, buffer: str, ram: Any) -> View:
        raw, encoded = frame_bytes(resolution, dtype)
        copies = stack * (2 if buffer == "replay" else 1)
        each = {"stock SB3": raw * copies, "each frame once": raw, "sb3buf (estimate)": encoded}
        sizes = {name: size * envs * steps for name, size in each.items()}
        limit = max(available_memory(), 1) if ram == "free now" else ram << 30
        chart = Chart(8.5, 2.1, layout="none")  # a layout engine would double the time of a move
        draw_bars(chart.add_axes((0.17, 0.24, 0.8, 0.62)), sizes, "Memory for observations", limit)
        rows = [
            (name, format_bytes(each[name]), format_bytes(size), "yes" if size <= limit else "no")
            for name, size in sizes.items()
        ]
        note = (
            f"A {buffer} buffer of {envs} envs × {steps:,} steps of {resolution} {dtype}, in stacks of {stack}. "
            f"The estimate is the payload of {_SAMPLES} resized frames, each encoded alone; "
            "sb3buf.estimate measures a real env, with everything that a buffer holds."
        )
        return View(chart._repr_png_(), Table(["Storage", "A step", "In all", "Fits"], rows, note, sizes))

    dtypes = [source.dtype.name, *(it for it in ("float32", "float64") if np.can_cast(source.dtype, it))]
    controls = {
        "envs": choice("envs", [2**power for power in range(9)], 4),
        "steps": choice("steps", _STEPS, 4096),
        "resolution": choice("resolution", _RESOLUTIONS, "256×144"),
        "dtype": choice("dtype", list(dict.fromkeys(dtypes))),
        "stack": choice("frame stack", [1, 2, 4, 8]),
        "buffer": choice("buffer", ["rollout", "replay"]),
        "ram": choice("RAM (GiB)", ["free now", *_RAM_GIB]),
    }
    frame_bytes(_RESOLUTIONS[0], controls["dtype"].options[-1])  # load the value table's kernels now
    return Panel(view, controls)
