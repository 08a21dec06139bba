"""A buffer's episodes, a step at a time, and where its bytes go.

matplotlib is too slow to follow a slider. So the plots are drawn once for an episode, and Pillow adds the frame and
the cursor for each step.
"""

import html
import io
import math
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageOps

from sb3buf.io.paths import PathOrFile, full_path, is_path, open_to_write
from sb3buf.lab._colours import ORANGE, Picture, painter_of
from sb3buf.lab._contents import is_buffer
from sb3buf.lab._opening import frames_in, open_source, resolve_path
from sb3buf.lab._panel import Panel, View, choice, player, slider, widgets
from sb3buf.lab._recordings import open_recording, recording_of
from sb3buf.lab._sheet import as_png, draw_sheet
from sb3buf.lab._style import Axes, Chart, styled
from sb3buf.lab._table import Table
from sb3buf.lab._tracks import Tracks
from sb3buf.lab.text import check_index
from sb3buf.storage.array import CompressedArray
from sb3buf.storage.budget import format_bytes

_GIF_WIDTH = 256  # narrower frames are enlarged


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
        self._painter = cache(lambda key: painter_of(tracks.frames(key, 0)))
        self._plots = lru_cache(4)(self._draw_plots)
        self._step = slider("step")
        self._env = slider("env", max=len(tracks.ends) - 1)
        self._episode = slider("episode", continuous_update=False)
        self._start_episode()
        self._env.observe(self._start_episode, "value")
        self._episode.observe(self._start_episode, "value")
        controls = {"step": self._step, "env": self._env, "episode": self._episode, "key": choice("key", tracks.keys)}
        super().__init__(self._show, controls, [player(self._step)])

        self._file_name = widgets.Text("episode.gif", description="GIF file")
        self._outcome = widgets.HTML()
        save = widgets.Button(description="Save")
        save.on_click(self._save)
        self.widget.children += (widgets.HBox([self._file_name, save, self._outcome]),)

    def save_gif(self, path: PathOrFile, fps: float = 10, **values: Any) -> None:
        """Save the episode that is shown. ``values`` stand in for the controls ``env``, ``episode`` and ``key``."""
        if not 0.01 <= fps <= 50:
            raise ValueError(f"a GIF plays at 0.01 to 50 frames a second, not {fps!r}")
        if is_path(path):
            suffix = full_path(path).suffix
            if suffix.lower() not in ("", ".gif"):
                raise ValueError(f"this saves a GIF and no {suffix} file, so the name must end in .gif")
        _, env, episode, key = self._chosen(values).values()
        steps = self._tracks.episode(env, episode)
        frames = self._tracks.frames(key, env)
        images = (_enlarged(self._painter(key)(frames[step])) for step in steps)
        with open_to_write(path) as file:
            next(images).save(file, "GIF", save_all=True, append_images=images, duration=1000 / fps, loop=0)

    def still(self, **values: Any) -> View:
        if "env" in values or "episode" in values:
            values.setdefault("step", 0)
        return super().still(**values)

    def _start_episode(self, change: object = None) -> None:
        lengths = np.diff(self._tracks.bounds(self._env.value))
        self._episode.max = len(lengths) - 1  # first, since moving the step shows the episode
        self._step.value = 0
        self._step.max = lengths[self._episode.value] - 1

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

    def _show(self, step: int, env: int, episode: int, key: str) -> View:
        tracks = self._tracks
        steps = tracks.episode(env, episode)
        check_index("step", step, len(steps))
        position = steps[step]
        frames = tracks.frames(key, env)
        stretch = tracks.stretch(key, env, position)

        sheet = draw_sheet(self._painter(key)(frames[position], f"Episode {episode}, step {step:,}"), 1)
        plots, axes = self._plots(key, env, steps, stretch)
        page = Image.new("RGB", (plots.width + sheet.width, max(plots.height, sheet.height)), "white")
        page.paste(sheet)
        page.paste(plots, (sheet.width, 0))
        cursor = sheet.width + axes.transData.transform((step, 0))[0]
        ImageDraw.Draw(page).line((cursor, 0, cursor, plots.height - axes.bbox.y0), ORANGE, 2)

        added = tracks.step_bytes(key, env, stretch)
        facts = {"bytes": f"{added[position - stretch.start]:,}", **tracks.numbers(env, position)}
        facts["episode ends"] = "yes" if tracks.ends[env][position] else "no"
        note = f"This env has {frames}. A step's bytes are what it adds to a scratch store."
        for name, size in tracks.sizes.items():
            note += f" {name!r} takes {format_bytes(size)} in all."
        return View(as_png(page), Table(list(facts), [list(facts.values())], note, tracks.sizes))

    @styled
    def _draw_plots(self, key: str, env: int, episode: range, stretch: range) -> tuple[Image.Image, Axes]:
        """The actions, rewards and bytes of those steps of an episode that lie in a stretch, and the lowest plot."""
        steps = np.intersect1d(episode, stretch)
        series = self._tracks.series(env, steps)
        series["bytes"] = self._tracks.step_bytes(key, env, stretch)[steps - stretch.start, None]
        edges = np.append(steps, steps[-1] + 1) - episode.start - 0.5
        chart = Chart((6.5, 3.6))
        plots = chart.subplots(len(series), sharex=True, squeeze=False)
        for [axes], (name, values) in zip(plots, series.items(), strict=True):
            rows = values.real.T.astype(float)
            if len(rows) == 1:
                axes.stairs(rows[0], edges, baseline=None)
            else:  # a row for each number, which is darker where the number is larger
                axes.pcolormesh(edges, np.arange(len(rows) + 1) - 0.5, rows, cmap="Blues")
            axes.set_ylabel(name)
        axes.set_xlabel("Step of this episode")
        return Image.open(io.BytesIO(chart.png())), axes


def _enlarged(pictures: list[Picture]) -> Image.Image:
    """The pictures of a frame side by side, as one frame of a GIF."""
    image = Image.fromarray(np.hstack([picture.pixels for picture in pictures]))
    return ImageOps.scale(image, math.ceil(_GIF_WIDTH / max(image.size)), Image.Resampling.NEAREST)
