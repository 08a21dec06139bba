"""A buffer's episodes, a step at a time, and where its bytes go.

matplotlib is too slow to follow a slider. So the charts are drawn once for an episode, and Pillow adds the frame and
the cursors for each step.
"""

import html
import io
import math
import os
from bisect import bisect_right
from collections import Counter
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageOps

from sb3buf.io.paths import PathOrFile, open_to_write
from sb3buf.lab._charts import draw_bars
from sb3buf.lab._colours import GREY, ORANGE, painter_of
from sb3buf.lab._contents import is_buffer
from sb3buf.lab._opening import frames_in, open_source, resolve_path
from sb3buf.lab._panel import Choice, Panel, View, check_index, player, slider, widgets
from sb3buf.lab._recordings import open_recording, recording_of
from sb3buf.lab._sheet import as_png, draw_sheet
from sb3buf.lab._style import Axes, Chart, styled
from sb3buf.lab._table import Table
from sb3buf.lab._tracks import Tracks
from sb3buf.lab.text import shortened
from sb3buf.storage.array import CompressedArray
from sb3buf.storage.budget import format_bytes

_GIF_WIDTH = 256  # narrower frames are enlarged
_MOST_ACTIONS = 12
_MOST_KEYS = 4


def browse(source: object, **options: Any) -> "Browser":
    """Controls for the env, the episode and the step; shows the frame, the actions, the rewards and the bytes.

    :param source: a TrajectoryBuffer, a rollout or replay buffer (compressed or stock), or anything else that
        :func:`open_recording` takes. A lone array or a run of pictures is shown as one episode, and is not copied.
    :param options: those of :func:`open_recording`.
    :return: a :class:`Panel`. Its ``save_gif(path, fps=10)`` saves the episode that is shown, or the one that the
        keywords ``env``, ``episode`` and ``key`` name.
    """
    source = resolve_path(source)
    if options:
        source = open_recording(source, **options)
    elif not is_buffer(source) and not isinstance(source, CompressedArray):
        opened = open_source(source)
        flat_arrays = opened.parts.get("", {})  # there are none if each episode lies apart
        source = frames_in(opened) if len(flat_arrays) == 1 else recording_of(opened)
    return Browser(Tracks(source))


class Browser(Panel):
    """The panel that :func:`browse` gives."""

    def __init__(self, tracks: Tracks) -> None:
        self._tracks = tracks
        self._painter = cache(lambda key: painter_of(tracks.pictures[key]))
        self._charts = lru_cache(4)(self._draw_charts)
        envs = len(tracks.ends)
        self._step = slider("step", 640)
        self._env = slider("env", 280, max=envs - 1, disabled=envs == 1, continuous_update=False)
        self._episode = slider("episode", 380, continuous_update=False)
        self._key = Choice("key", list(tracks.pictures), disabled=len(tracks.pictures) == 1)
        self._position = slider("step of env", 640, continuous_update=False)

        self._start_episode()
        self._env.observe(self._start_episode, "value")
        self._episode.observe(self._start_episode, "value")
        self._step.observe(self._follow, "value")
        self._position.observe(self._seek, "value")
        controls = {"step": self._step, "env": self._env, "episode": self._episode, "key": self._key}
        super().__init__(self._show, controls, [player(self._step)])

        to_peak = widgets.Button(description="Go to the peak")
        to_peak.on_click(self._seek_peak)
        self.widget.children[0].children += (widgets.HBox([self._position, to_peak]),)
        self._file_name = widgets.Text("episode.gif", description="GIF file")
        self._outcome = widgets.HTML()
        save = widgets.Button(description="Save")
        save.on_click(self._save)
        self.widget.children += (widgets.HBox([self._file_name, save, self._outcome]),)

    def save_gif(self, path: PathOrFile, fps: float = 10, **values: Any) -> None:
        """Save the episode that is shown. ``values`` stand in for the controls ``env``, ``episode`` and ``key``."""
        if not 0.01 <= fps <= 50:
            raise ValueError(f"a GIF plays at 0.01 to 50 frames a second, not {fps!r}")
        if isinstance(path, str | bytes | os.PathLike):
            suffix = Path(os.fsdecode(path)).suffix
            if suffix.lower() not in ("", ".gif"):
                raise ValueError(f"this saves a GIF and no {suffix} file, so the name must end in .gif")
        _, env, episode, key = self._chosen(values).values()
        steps = self._steps_of(env, episode)

        def picture(step: int) -> Image.Image:
            pictures = self._painter(key)(self._tracks.frames(key, env)[step])
            image = Image.fromarray(np.hstack([picture.pixels for picture in pictures]))
            return ImageOps.scale(image, math.ceil(_GIF_WIDTH / max(image.size)), Image.Resampling.NEAREST)

        pictures = (picture(step) for step in steps)
        with open_to_write(path) as file:
            next(pictures).save(file, "GIF", save_all=True, append_images=pictures, duration=1000 / fps, loop=0)

    def still(self, **values: Any) -> View:
        if "env" in values or "episode" in values:
            values.setdefault("step", 0)
        return super().still(**values)

    # The controls

    def _start_episode(self, change: object = None) -> None:
        lengths = np.diff(self._tracks.bounds(self._env.value))
        self._episode.max = len(lengths) - 1  # first, since moving the step shows the episode
        self._step.value = 0
        self._step.max = lengths[self._episode.value] - 1
        self._follow()

    def _follow(self, change: object = None) -> None:
        """Move the slider that counts steps across episodes to the step that is shown."""
        bounds = self._tracks.bounds(self._env.value)
        with self._position.hold_trait_notifications():  # so _seek finds nothing left to move
            self._position.max = bounds[-1] - 1
            self._position.value = bounds[self._episode.value] + self._step.value

    def _seek(self, change: object) -> None:
        """Show the step that the slider across episodes points at."""
        position = self._position.value
        bounds = self._tracks.bounds(self._env.value)
        episode = bisect_right(bounds, position) - 1
        # A new episode starts at step 0, and takes this slider there and back. The page must hear only the outcome.
        with self._position.hold_sync():
            self._episode.value = episode
            self._step.value = position - bounds[episode]

    def _seek_peak(self, button: object) -> None:
        """Go to the costliest step of the chart of bytes, apart from its first, which starts from next to nothing."""
        stretch = self._tracks.stretch(self._key.value, self._env.value, self._position.value)
        added, _ = self._tracks.step_bytes(self._key.value, self._env.value, stretch)
        self._position.value = stretch[np.append(0, added[1:]).argmax()]

    def _save(self, button: object) -> None:
        try:
            path = Path(self._file_name.value).expanduser().absolute()
            if path.exists():
                raise FileExistsError(f"{path} exists already; type another name")
            self.save_gif(path)
            outcome = f"Saved {path}"
        except (OSError, ValueError, RuntimeError) as error:  # Jupyter would only log it
            outcome = f"Not saved: {error}"
        self._outcome.value = html.escape(outcome)

    # The view

    def _steps_of(self, env: int, episode: int) -> range:
        """The steps of an episode, as far as they are held."""
        check_index("env", env, len(self._tracks.ends))
        self._tracks.check_current(env)
        bounds = self._tracks.bounds(env)
        check_index("episode", episode, len(bounds) - 1)
        return range(bounds[episode], bounds[episode + 1])

    def _show(self, step: int, env: int, episode: int, key: str) -> View:
        tracks = self._tracks
        steps = self._steps_of(env, episode)
        check_index("step", step, len(steps))
        position = steps[step]
        stretch = tracks.stretch(key, env, position)

        charts, episode_plots, bytes_plot = self._charts(key, env, steps, stretch)
        plots = charts.convert("RGB")
        for axes in episode_plots:
            _draw_cursor(plots, axes, step)
        _draw_cursor(plots, bytes_plot, position)
        pictures = self._painter(key)(tracks.frames(key, env)[position], f"Episode {episode}, step {step:,}")
        sheet = draw_sheet(pictures, 1)
        page = Image.new("RGB", (sheet.width + plots.width, max(sheet.height, plots.height)), "white")
        page.paste(sheet)
        page.paste(plots, (sheet.width, 0))

        added, learned = np.array(tracks.step_bytes(key, env, stretch))[:, position - stretch.start]
        facts = [("bytes", f"{added:,}")]
        if learned:
            facts.append(("of which dictionary", f"{learned:,}"))
        ends = "yes" if tracks.ends[env][position] else "no"
        facts.append(("episode ends", ends))
        for name, values in tracks.numbers(env, position).items():
            spec = ".4g" if values.dtype.kind == "f" else ""
            facts.append((name, " ".join(format(value, spec) for value in values.tolist())))
        names, texts = zip(*facts, strict=True)
        note = f"{tracks.kind}: {tracks.pictures[key]}. A step's bytes are what it adds to a scratch store."
        return View(as_png(page), Table(names, [texts], note, tracks.sizes))

    @styled
    def _draw_charts(self, key: str, env: int, steps: range, stretch: range) -> tuple[Image.Image, list[Axes], Axes]:
        """The charts, and the plots in them that get a cursor: the episode's, and that of bytes."""
        series = self._tracks.series(env, steps)
        chart = Chart((6.5, 1.4 * (len(series) + 2)), dpi=160)
        *episode_plots, bytes_plot, keys_plot = chart.subplots(len(series) + 2)
        for axes, (role, values) in zip(episode_plots, series.items(), strict=True):
            _plot_series(axes, values, 0)
            axes.set(xlabel="Step of this episode", ylabel=role)
        added, _ = self._tracks.step_bytes(key, env, stretch)
        _plot_series(bytes_plot, added[:, None], stretch.start)
        last_steps = stretch.start + np.flatnonzero(self._tracks.ends[env][stretch])
        bytes_plot.vlines(last_steps + 0.5, 0, added.max(), GREY, "dotted", linewidth=0.8)
        bytes_plot.set(xlabel="Step of this env, from the oldest held (dotted: an episode ends)", ylabel="bytes")

        sizes = +Counter(self._tracks.sizes)  # a logarithmic axis has no place for zero
        largest = {shortened(name): size for name, size in sizes.most_common(_MOST_KEYS)}
        draw_bars(keys_plot, largest, f"The largest keys, of {format_bytes(sizes.total())} in all", [shortened(key)])
        return Image.open(io.BytesIO(chart.png())), episode_plots, bytes_plot


def _plot_series(axes: Axes, values: np.ndarray, first_step: int) -> None:
    """Plot (steps, numbers): one number as a line, and several as a row each."""
    rows = values[:, :_MOST_ACTIONS].real.T.astype(float)
    if len(rows) == 1:
        axes.stairs(rows[0], first_step + np.arange(len(values) + 1) - 0.5, baseline=None, linewidth=1.2)
    else:
        image = axes.imshow(rows, "Blues", aspect="auto")
        axes.figure.colorbar(image, cax=axes.inset_axes((1.01, 0, 0.02, 1)))
    axes.margins(x=0)
    axes.locator_params(integer=True)


def _draw_cursor(page: Image.Image, axes: Axes, step: int) -> None:
    x, _ = axes.transData.transform((step, 0))
    # matplotlib counts pixels from the bottom, and Pillow from the top.
    ImageDraw.Draw(page).line([(x, page.height - y) for y in axes.bbox.intervaly], ORANGE, 3)
