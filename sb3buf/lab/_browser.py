"""A buffer's episodes, a step at a time, and where its bytes go.

The charts are drawn once for an episode, and a cursor moves over them.
"""

import html
import os
from bisect import bisect_right
from collections.abc import Callable, Iterator, Mapping
from functools import cache, lru_cache
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np
from PIL import Image, ImageDraw

import sb3buf
from sb3buf.io.places import Place, is_path, writing
from sb3buf.lab._colours import BLUE, GREEN, GREY, INK, ORANGE
from sb3buf.lab._opening import file_kind
from sb3buf.lab._panel import Choice, Panel, View, number, player, text, widgets
from sb3buf.lab._sheet import Cell, draw_cells, lines_for
from sb3buf.lab._style import Chart, png, styled
from sb3buf.lab._table import Table
from sb3buf.lab._tracks import Tracks
from sb3buf.storage.budget import format_bytes

from matplotlib.ticker import FuncFormatter, MaxNLocator  # isort: skip  # after _style, which names the extra

_WIDTH, _LEFT, _UPPER, _LOWER = 1568, 528, 400, 250  # pixels of the picture
_GIF_WIDTH = 256  # narrower frames are enlarged
_LONGEST_LISTED = 8

_DPI = 160
_MOST_POINTS, _MOST_ENDS, _MOST_ACTIONS, _MOST_KEYS = 1000, 200, 12, 5


def browse(source: Any) -> "Browser":
    """Controls for the env, the episode and the step; shows the frame, the actions, the rewards and the bytes.

    :param source: a TrajectoryBuffer, a rollout or replay buffer (compressed or stock), or the path of a file
        from ``sb3buf.save``. Anything else that :func:`open_frames` takes is shown as one episode of frames.
    :return: a :class:`Panel`. Its ``save_gif(path, fps=10)`` saves the episode that is shown, or the one that the
        keywords ``env``, ``episode`` and ``key`` name.
    """
    if isinstance(source, str | os.PathLike) and file_kind(Path(source).expanduser()) == "sb3buf":
        source = sb3buf.load(source, mmap=True)
    return Browser(Tracks(source))


class Browser(Panel):
    """What :func:`browse` gives."""

    def __init__(self, tracks: Tracks) -> None:
        self._tracks = tracks
        self._episode_timeline = lru_cache(4)(self._draw_episode)
        self._buffer_timeline = cache(self._draw_buffer)
        controls = {
            "step": number("step", 0, 640),
            "env": number("env", tracks.envs - 1, 280),
            "episode": number("episode", 0, 380),
            "key": Choice("key", list(tracks.frames)),
        }
        controls["env"].disabled = tracks.envs == 1
        controls["key"].box.layout.display = "none" if len(tracks.frames) == 1 else None

        def fit_controls(change: Any = None) -> None:
            lengths = np.diff(tracks.cuts(controls["env"].value))
            controls["episode"].max = len(lengths) - 1  # first, since moving the step shows the episode
            controls["step"].value = 0
            controls["step"].max = lengths[controls["episode"].value] - 1

        fit_controls()
        for name in ("env", "episode"):
            controls[name].continuous_update = False
            controls[name].observe(fit_controls, "value")
        super().__init__(self._show, controls, [player(controls["step"])])
        self.widget.children[0].children += (self._seeking(),)
        self.widget.children += (self._saving(),)

    def save_gif(self, path: Place, fps: float = 10, **values: Any) -> None:
        """Save the episode that is shown. ``values`` stand in for the controls ``env``, ``episode`` and ``key``."""
        if not 0.01 <= fps <= 50:
            raise ValueError(f"a GIF plays at 0.01 to 50 frames a second, not {fps!r}")
        if is_path(path) and (suffix := Path(os.fsdecode(cast(Any, path))).suffix).lower() not in ("", ".gif"):
            raise ValueError(f"this saves a GIF and no {suffix} file, so the name must end in .gif")
        chosen = self._chosen(values)
        pictures = self._pictures(chosen["key"], chosen["env"], self._tracks.span(chosen["env"], chosen["episode"]))
        with writing(path) as file:
            next(pictures).save(file, "GIF", save_all=True, append_images=pictures, duration=1000 / fps, loop=0)

    def still(self, **values: Any) -> View:
        return super().still(**({"step": 0} if values.keys() & {"env", "episode"} else {}) | values)

    def _pictures(self, key: str, env: int, span: range) -> Iterator[Image.Image]:
        paint = self._tracks.painter(key)
        for step in span:
            image = Image.fromarray(paint(self._tracks.item(key, step, env)))
            scale = -(-_GIF_WIDTH // max(image.size))
            yield image.resize((scale * image.width, scale * image.height), Image.Resampling.NEAREST)

    def _show(self, step: int, env: int, episode: int, key: str) -> View:
        tracks = self._tracks
        span = tracks.span(env, episode)
        if not 0 <= step < len(span):
            raise ValueError(f"step must be from 0 to {len(span) - 1}, not {step}")
        frame, paint = tracks.item(key, span[step], env), tracks.painter(key)
        cell = Cell(f"Episode {episode}, step {step:,} of {len(span):,}", paint(frame), paint.legend(frame))
        upper = draw_cells([cell], lines_for(len(cell.legend)))
        scale = min((_UPPER) / upper.height, 1)
        page = Image.new("RGB", (_WIDTH, _UPPER + _LOWER), "white")
        page.paste(upper.resize((int(scale * upper.width), int(scale * upper.height))))
        page.paste(self._episode_timeline(env, span).at(step), (_LEFT, 0))
        page.paste(self._buffer_timeline(key, env).at(span[step]), (0, _UPPER))

        total, dictionaries = (it[span[step]] for it in tracks.step_bytes(key, env))
        facts = {"bytes": f"{total:,}"} | ({"of which dictionary": f"{dictionaries:,}"} if dictionaries else {})
        facts["episode ends"] = "yes" if tracks.ends[env][span[step]] else "no"
        numbers = [(name, _listed(it)) for name, it in tracks.numbers(span[step], env, _LONGEST_LISTED).items()]
        names, texts = zip(*facts.items(), *numbers, strict=True)
        note = f"{tracks.kind}: {tracks.frames[key]}. A step's bytes are what it is the first to need."
        return View(png(page), _Facts(names, [texts], note, tracks.sizes))

    def _draw_episode(self, env: int, span: range) -> "Timeline":
        return episode_timeline(self._tracks.series(span, env), len(span), (_WIDTH - _LEFT, _UPPER))

    def _draw_buffer(self, key: str, env: int) -> "Timeline":
        tracks, step_bytes = self._tracks, self._tracks.step_bytes(key, env).total
        return buffer_timeline(key, step_bytes, tracks.ends[env], tracks.sizes, (_WIDTH, _LOWER))

    def _seeking(self) -> Any:
        """A slider along the chart of bytes, which counts steps across episodes; and a button for that chart's peak."""
        tracks, (step, env, episode, key) = self._tracks, self.controls.values()
        slider, button = number("step of env", 0, 640), widgets.Button(description="Go to the peak")
        slider.continuous_update = False
        moving = False  # while one side moves the other, that must not answer

        def answer(move: Callable[[list[int]], None]) -> Callable[[Any], None]:
            def observer(change: Any) -> None:
                nonlocal moving
                if not moving:
                    moving = True
                    try:
                        move(tracks.cuts(env.value))
                    finally:
                        moving = False

            return observer

        @answer
        def follow(cuts: list[int]) -> None:
            slider.max, slider.value = cuts[-1] - 1, cuts[episode.value] + step.value

        @answer
        def lead(cuts: list[int]) -> None:
            episode.value = bisect_right(cuts, slider.value) - 1
            step.value = slider.value - cuts[episode.value]

        follow(None)
        for control in (step, env, episode):
            control.observe(follow, "value")
        slider.observe(lead, "value")
        button.on_click(lambda _: setattr(slider, "value", peak_of(tracks.step_bytes(key.value, env.value).total)))
        return widgets.HBox([slider, button])

    def _saving(self) -> Any:
        name, button, outcome = text("GIF file", "episode.gif"), widgets.Button(description="Save"), widgets.HTML()

        def save(button: Any) -> None:
            try:
                path = Path(name.value).expanduser().absolute()
                if path.exists():
                    raise FileExistsError(f"{path} exists already; type another name")
                self.save_gif(path)
                outcome.value = html.escape(f"Saved {path}")
            except (OSError, ValueError, RuntimeError) as error:  # Jupyter would only log it
                outcome.value = html.escape(f"Not saved: {error}")

        button.on_click(save)
        return widgets.HBox([name, button, outcome])


class _Facts(Table):
    """One row, whose columns flow on into further lines where the page is too narrow for them."""

    def _repr_html_(self) -> str:
        columns = (Table([name], [[text]])._repr_html_() for name, text in zip(self.header, *self.rows, strict=True))
        boxes = "".join(f'<div style="max-width:100%;overflow-wrap:anywhere">{it}</div>' for it in columns)
        return f'<div style="display:flex;flex-wrap:wrap">{boxes}</div><p><small>{html.escape(self.note)}</small></p>'


def _listed(values: np.ndarray) -> str:
    return " ".join(f"{it:.4g}" if isinstance(it, float) else str(it) for it in values.ravel().tolist())


class Timeline(NamedTuple):
    """A picture, and for each of its plots the pixels of step 0, of one step, of its top and of its bottom."""

    image: Image.Image
    plots: list[tuple[float, float, float, float]]

    def at(self, step: int) -> Image.Image:
        image = self.image.copy()
        for start, each, top, bottom in self.plots:
            ImageDraw.Draw(image).line([(start + step * each, top), (start + step * each, bottom)], ORANGE, 3)
        return image


@styled
def episode_timeline(series: Mapping[str, np.ndarray], steps: int, size: tuple[int, int]) -> Timeline:
    """:param series: each is (steps, numbers)."""
    chart = _chart(size)
    plots: Any = chart.subplots(len(series), sharex=True, squeeze=False)[:, 0] if series else []
    chart.subplots_adjust(136 / size[0], 76 / size[1], 0.98, 1 - 12 / size[1], hspace=0.2)
    for axes, (name, values) in zip(plots, series.items(), strict=True):
        shown = values[:, :_MOST_ACTIONS].real.astype(float)
        if shown.shape[1] == 1:
            line = {"color": GREEN if name == "reward" else BLUE, "drawstyle": "steps-mid", "linewidth": 1.2}
            axes.plot([-0.5, *range(steps), steps - 0.5], np.pad(shown[:, 0], 1, "edge"), **line)
            axes.yaxis.set_major_locator(MaxNLocator(3, integer=values.dtype.kind in "biu", min_n_ticks=1))
        else:  # a row for each part of the action, darker where it is larger
            extent = -0.5, steps - 0.5, shown.shape[1] - 0.5, -0.5
            axes.imshow(shown.T, "Blues", aspect="auto", extent=extent)
            axes.yaxis.set_major_locator(MaxNLocator(3, integer=True))
        axes.set(ylabel=name, xlim=(-0.5, steps - 0.5))
        axes.xaxis.set_major_locator(MaxNLocator(8, integer=True, min_n_ticks=1))
    if len(plots):
        plots[-1].set_xlabel("Step of this episode")
    return _drawn(chart, plots)


@styled
def buffer_timeline(
    name: str, step_bytes: np.ndarray, ends: np.ndarray, keys: Mapping[str, int], size: tuple[int, int]
) -> Timeline:
    """The bytes of each step with the ends of episodes, and beside them the bytes of each key."""
    chart = _chart(size)
    bottom, height = 76 / size[1], 1 - 116 / size[1]
    time, bars = chart.add_axes((0.08, bottom, 0.52, height)), chart.add_axes((0.76, bottom, 0.23, height))
    means, edges = _binned(step_bytes)
    time.stairs(means, edges - 0.5, color=BLUE, fill=True)
    highest, marked = means.max(), np.flatnonzero(ends)
    if 0 < len(marked) <= _MOST_ENDS:
        time.plot(marked + 0.5, [1.1 * highest] * len(marked), "v", color=INK, markersize=3, clip_on=False)
    key = "; ▾ an episode ends" * (0 < len(marked) <= _MOST_ENDS)
    time.set(title=f"Bytes for a step of {_short(name)}{key}", xlabel="Step of this env, from the oldest held")
    time.set(xlim=(-0.5, len(step_bytes) - 0.5), ylim=(0, 1.15 * highest or 1))
    for axis, ticks in ((time.xaxis, 6), (time.yaxis, 3)):
        axis.set(
            major_locator=MaxNLocator(ticks, integer=True), major_formatter=FuncFormatter(lambda x, _: f"{x:,.0f}")
        )

    largest = sorted(keys.items(), key=lambda it: -it[1])
    if len(largest) > _MOST_KEYS:
        rest = largest[_MOST_KEYS - 1 :]
        largest[_MOST_KEYS - 1 :] = [(f"{len(rest)} more", sum(size for _, size in rest))]
    names, sizes = zip(*largest, strict=True)
    drawn = bars.barh(range(len(sizes)), sizes, color=[BLUE if it == name else GREY for it in names])
    bars.bar_label(drawn, [format_bytes(it) for it in sizes], padding=3, fontsize=9)
    bars.set_yticks(range(len(sizes)), map(_short, names), fontsize=9)
    bars.set(title="Bytes by key", xticks=[], xlim=(0, 1.5 * max(sizes)), ylim=(_MOST_KEYS - 0.5, -0.5))
    bars.set_xlabel(f"{format_bytes(sum(sizes))} in all")
    bars.spines["bottom"].set_visible(False)
    return _drawn(chart, [time])


def peak_of(step_bytes: np.ndarray) -> int:
    """The costliest step under the highest point of their chart, apart from the first, which starts from nothing."""
    step_bytes = np.append(0, step_bytes[1:])
    means, edges = _binned(step_bytes)
    start, stop = edges[means.argmax() :][:2]
    return int(start + step_bytes[start:stop].argmax())


def _binned(step_bytes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The means of as many steps as a pixel shows, and the steps between them."""
    edges = np.linspace(0, len(step_bytes), min(len(step_bytes), _MOST_POINTS) + 1, dtype=int)
    return np.add.reduceat(step_bytes, edges[:-1]) / np.diff(edges), edges


def _short(name: str) -> str:
    return name if len(name) <= 20 else f"{name[:7]}…{name[-12:]}"


def _chart(size: tuple[int, int]) -> Chart:
    chart = Chart(size[0] / _DPI, size[1] / _DPI, layout="none")
    chart.set_dpi(_DPI)
    return chart


def _drawn(chart: Chart, plots: Any) -> Timeline:
    image, places = chart._image(), []
    for axes in plots:
        (start, _), (following, _) = axes.transData.transform([(0, 0), (1, 0)])
        places.append((start, following - start, image.height - axes.bbox.y1, image.height - axes.bbox.y0))
    return Timeline(image, places)
