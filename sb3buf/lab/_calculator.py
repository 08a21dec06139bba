"""Will a buffer of these frames fit in your memory? A sample of them goes through a real store."""

from functools import cache

import numpy as np

from sb3buf import hub
from sb3buf.codecs.options import Options
from sb3buf.estimates import Forecast
from sb3buf.lab._charts import draw_bars
from sb3buf.lab._colours import layout_of
from sb3buf.lab._frames import Frames
from sb3buf.lab._opening import open_frames
from sb3buf.lab._panel import Panel, View, choice, traitlets, widgets
from sb3buf.lab._style import Chart, styled
from sb3buf.lab._table import Table
from sb3buf.lab.text import parse_count
from sb3buf.storage.budget import available_memory, format_bytes
from sb3buf.storage.fields import Fields

_RESOLUTIONS = ["84×84", "160×120", "256×144", "320×240", "640×480"]
_SIZE_ARGUMENTS = {"rollout": "n_steps", "replay": "buffer_size"}
_LARGEST_COUNT = 10**10

_STRETCH = 128  # steps that are sampled in a row, since codecs draw on earlier frames
_FEWEST_STEPS = 16
# After those, a sample ends at the first of these limits. Encoding takes time for the bytes both in and out.
_MOST_FRAMES = 16_384
_MOST_RAW = 640 << 20
_MOST_WRITTEN = 8 << 20


def memory_calculator(frames: object = None) -> Panel:
    """Controls for a buffer's dimensions; shows what its observations would take, and whether that fits.

    The control ``steps`` is what SB3 is given: ``n_steps`` for a rollout buffer, which counts the steps of
    each env, and ``buffer_size`` for a replay buffer, which counts those of all envs together.

    :param frames: what :func:`open_frames` takes or gives; by default the shipped masks. A sample of them goes
        through a real store, and the controls start at their own resolution, dtype and stack.
    """
    if frames is None:
        frames = hub.load_recording("masks")
    return _Calculator(open_frames(frames))


class _Count(widgets.Text):
    """A box for a number, which Python may set to an int. A browser's own would read 1e6 as 1, and refuse commas."""

    value = traitlets.Any().tag(sync=True, to_json=lambda value, _: str(value))


def _read_count(typed: object) -> int:
    count = parse_count(str(typed).removesuffix(".0"))
    if count > _LARGEST_COUNT:
        raise ValueError(f"{count:,} is more than {_LARGEST_COUNT:,}")
    return count


class _Calculator(Panel):
    def __init__(self, source: Frames) -> None:
        self._source = source
        self._layout = layout_of(source)
        self._forecast = cache(self._forecast_of)

        height, width = (1, *self._layout.frame_shape)[-2:]
        self._own_resolution = f"{width}×{height}"
        resolutions = [self._own_resolution]
        if height > 1:  # a vector has no other
            resolutions += _RESOLUTIONS
        dtypes = [name for name in (source.dtype.name, "float32", "float64") if np.can_cast(source.dtype, name)]
        stack = self._layout.stack
        controls = {
            "buffer": choice("buffer", _SIZE_ARGUMENTS),
            "envs": _Count(4, description="n_envs", continuous_update=False),
            "steps": _Count(4096, description="steps", continuous_update=False),
            "stack": choice("frame stack", sorted({1, 2, 3, 4, 8, stack}), value=stack),
            "resolution": choice("resolution", resolutions),
            "dtype": choice("dtype", dtypes),
            "ram": choice("RAM (GiB)", ["free now", 4, 8, 16, 32, 64, 128, 256, 1024]),
        }
        super().__init__(self._show, controls)

    @styled
    def _show(
        self, buffer: str, envs: int, steps: int, stack: int, resolution: str, dtype: str, ram: int | str
    ) -> View:
        envs = _read_count(envs)
        steps = _read_count(steps)
        rows = steps
        columns = 1
        if buffer == "replay":  # its size counts the steps of all envs, and it also has next_obs
            rows = max(steps // envs, 1)
            columns = 2
        transitions = rows * envs
        once = transitions * self._frames(0, resolution, dtype)[0].nbytes
        stock = once * stack * columns
        limit = max(available_memory(), 1)
        if ram != "free now":
            limit = int(ram) << 30

        forecast = self._forecast(resolution, dtype)
        ours = stock
        if forecast.codec != "plain":  # very small frames stay uncompressed
            ours = forecast.total_bytes(rows, envs, stack, columns)
        note = (
            f"A {buffer} buffer with n_envs={envs:,} and {_SIZE_ARGUMENTS[buffer]}={steps:,} holds {transitions:,} "
            f"transitions, here of {resolution} {dtype} in stacks of {stack}. The estimate comes from a sample of "
            f"{self._source}, stored as {forecast.codec}. With directory=, the frames stay on disk instead."
        )

        sizes = {"stock SB3": stock, "each frame once": once, "sb3buf (estimate)": ours}
        lines = []
        for name, size in sizes.items():
            fits = "yes" if size <= limit else "no"
            lines.append((name, format_bytes(size / transitions), format_bytes(size), fits))
        chart = Chart((8.5, 1.6))
        chart.set_layout_engine("none")  # one would double the time of a move
        draw_bars(chart.add_axes((0.17, 0.29, 0.8, 0.55)), sizes, "Memory for observations", ram=limit)
        return View(chart.png(), Table(["Storage", "A transition", "In all", "Fits"], lines, note, sizes))

    def _frames(self, step: int, resolution: str, dtype: str) -> np.ndarray:
        """The newest frame of each env at a step, resized by repeating or dropping pixels."""
        frames = self._layout.newest_frames(self._source.read_step(step))
        if resolution != self._own_resolution:
            for axis, length in zip((-1, -2), map(int, resolution.split("×")), strict=True):
                frames = frames.take(np.arange(length) * frames.shape[axis] // length, axis)
        return frames.astype(dtype, copy=False)

    def _forecast_of(self, resolution: str, dtype: str) -> Forecast:
        first = self._frames(0, resolution, dtype)
        dims = _MOST_FRAMES, len(first), 1  # that many rows give segments their usual size
        forecast = Forecast(Fields({None: (first.shape[1:], first.dtype)}, dims, Options().compression, None))
        most_steps = min(_MOST_FRAMES // len(first), _MOST_RAW // first.nbytes)
        for count, step in enumerate(_shuffled_stretches(self._source.steps), 1):
            forecast.add(self._frames(step, resolution, dtype))
            if count >= _FEWEST_STEPS and (count >= most_steps or forecast.written[-1] > _MOST_WRITTEN):
                break
        return forecast


def _shuffled_stretches(steps: int) -> np.ndarray:
    """Every step, in stretches that are shuffled, so that any first part stands for the whole."""
    stretches = np.array_split(np.arange(steps), max(steps // _STRETCH, 1))
    np.random.default_rng(0).shuffle(stretches)
    return np.concatenate(stretches)
