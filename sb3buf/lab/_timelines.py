"""The charts of the buffer browser. They are drawn once for an episode, and a cursor moves over them."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageDraw

from sb3buf.lab._colours import BLUE, GREEN, GREY, INK, ORANGE
from sb3buf.lab._style import Chart, styled
from sb3buf.storage.budget import format_bytes

from matplotlib.ticker import FuncFormatter, MaxNLocator  # isort: skip  # after _style, which names the extra

_DPI = 160
_MOST_POINTS, _MOST_ENDS, _MOST_ACTIONS, _MOST_KEYS = 1000, 200, 12, 5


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
