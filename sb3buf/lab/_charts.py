"""Charts of sizes, speeds, memory and learning."""

import os
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from sb3buf.lab._colours import BLUE, GREY, INK, ORANGE
from sb3buf.lab._style import Chart, byte_ticks, styled
from sb3buf.lab._table import Table
from sb3buf.lab._trace import MemoryTrace
from sb3buf.storage.budget import format_bytes
from sb3buf.storage.report import MemoryReport

_DASHES = ["-", "--", "-.", ":"]
_LABEL_PLACES = [(7, 0, "left"), (-7, 0, "right"), (0, 11, "center"), (0, -11, "center")]
_LABEL_PLACES += [(x, y, side) for x, side in ((4, "left"), (-4, "right")) for y in (10, -10)]
_FAR = 24  # a name this far from its point gets a line to it
_LABEL_PLACES += [(0, y, "center") for y in (_FAR, -_FAR, _FAR + 14, -_FAR - 14)]


@styled
def plot_sizes(sizes: Table | MemoryReport | Mapping[str, float], label: str = "Memory held") -> Chart:
    """A bar for each size in bytes, on a logarithmic axis. A memory report has two for each key."""
    stored, title = None, sizes.title if isinstance(sizes, Table) else ""
    if isinstance(sizes, MemoryReport):
        sizes, stored = _report_bars(sizes)
    sizes = sizes.sizes if isinstance(sizes, Table) else sizes
    if not sizes or min(sizes.values()) < 1:
        raise ValueError(f"sizes must name at least one size, each of a byte or more, not {sizes!r:.80}")
    chart = Chart(8.5, 0.9 + 0.34 * (len(sizes) + bool(title)))
    draw_bars(chart.subplots(subplot_kw={"title": title}), sizes, label, blue=stored)
    return chart


def _report_bars(report: MemoryReport) -> tuple[dict[str, float], set[str]]:
    """The sizes by name, and the names of those that are stored."""
    parts = [*report.keys.items(), *([] if len(report.keys) == 1 else [("total", report)])]
    sizes: dict[str, float] = {}
    stored = set()
    for name, part in parts:
        if part.uncompressed and part.codec != "plain":
            sizes[f"{name}, uncompressed"] = part.uncompressed
        stored.add(name := f"{name}, {'stored' if part.keys else part.codec}")
        sizes[name] = part.stored
    return sizes, stored


def draw_bars(
    axes: Any, sizes: Mapping[str, float], label: str, limit: float | None = None, blue: Collection[str] | None = None
) -> None:
    """``limit`` is drawn as a line. The bars named in ``blue`` stand out, or else the smallest."""
    values = [float(size) for size in sizes.values()]
    blue = [name for name, size in sizes.items() if size == min(values)] if blue is None else blue
    bars = axes.barh(range(len(values)), values, color=[BLUE if name in blue else GREY for name in sizes])
    box = {"facecolor": "white", "edgecolor": "none", "pad": 1}
    axes.bar_label(bars, [format_bytes(size) for size in values], padding=4, bbox=box)
    axes.set_yticks(range(len(values)), list(sizes))
    axes.set_xscale("log")
    low, high = byte_ticks(axes.xaxis, [*values, limit or values[0]])
    axes.set(xlim=(low, high * (high / low) ** 0.12), ylim=(len(values) - 0.4, -0.6), xlabel=f"{label} (log scale)")
    axes.grid(axis="x")
    if limit:
        axes.axvline(limit, color=ORANGE, linestyle="--", linewidth=2)
        axes.text(limit, -0.7, f"RAM: {format_bytes(limit)}", ha="center", va="bottom")


@styled
def plot_tradeoff(table: Table) -> Chart:
    """Size against decoding time, for a table from :func:`compare` or :func:`masks_table`."""
    if not getattr(table, "decode_seconds", None):
        raise ValueError("plot_tradeoff takes a table with speeds, such as compare() gives")
    chart = Chart(8.5, 6)
    axes = chart.subplots()
    points = {name: (seconds * 1e6, table.sizes[name]) for name, seconds in table.decode_seconds.items()}
    times, sizes = np.array(list(points.values())).T
    axes.scatter(times, sizes, color=[BLUE if size == sizes.min() else GREY for size in sizes], zorder=3)
    axes.set(xscale="log", yscale="log", xlim=(times.min() / 2, times.max() * 2))
    ticks = [step * 10.0**power for power in range(-3, 7) for step in (1, 2, 5)]
    ticks = [tick for tick in ticks if times.min() / 2 <= tick <= times.max() * 2]
    axes.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
    axes.set_xticks([], minor=True)
    low, high = byte_ticks(axes.yaxis, sizes.tolist())
    low = sizes.min() / 1.5 if sizes.max() > 100 * sizes.min() else low  # a wide range has ticks to spare
    axes.set(ylim=(low, high), title="Lower is smaller, further left is faster")
    axes.set(xlabel="Time to decode a frame (µs, log scale)", ylabel="Memory held (log scale)")
    axes.grid()
    _name_points(chart, axes, points)
    return chart


def _name_points(chart: Chart, axes: Any, points: Mapping[str, tuple[float, float]]) -> None:
    """Put each name where it covers the fewest names and points. Timings move them from run to run."""
    chart.draw_without_rendering()
    dots = axes.transData.transform(list(points.values()))
    taken: list[Any] = []
    for name, point in points.items():
        notes = [
            axes.annotate(name, point, (x, y), textcoords="offset points", ha=side, va="center", fontsize=9)
            for x, y, side in _LABEL_PLACES
        ]
        boxes = [note.get_window_extent() for note in notes]
        clashes = [box.padded(2).count_overlaps(taken) + box.padded(3).count_contains(dots) for box in boxes]
        taken.append(boxes[best := int(np.argmin(clashes))])
        for note in notes[:best] + notes[best + 1 :]:
            note.remove()
        if abs(height := _LABEL_PLACES[best][1]) >= _FAR:
            line = {"arrowstyle": "-", "color": GREY, "linewidth": 0.6, "shrinkA": 6}
            axes.annotate("", point, (0, height), textcoords="offset points", arrowprops=line)


@styled
def plot_memory(traces: Mapping[str, MemoryTrace]) -> Chart:
    """A line for each named trace."""
    if not traces:
        raise ValueError("traces must name at least one MemoryTrace")
    lines = {name: [(trace.seconds, np.divide(trace.grown, 2**20))] for name, trace in traces.items()}
    return _line_chart(lines, "Time (s)", "Growth of resident memory (MiB)")


@styled
def plot_curves(folder: str | os.PathLike[str] | None = None, kind: str = "train") -> Chart:
    """The hub's ``"train"`` or ``"eval"`` curves, or those in ``folder``: the mean of the seeds, and their range."""
    from sb3buf import hub

    if kind not in ("train", "eval"):
        raise ValueError(f"kind must be 'train' or 'eval', not {kind!r}")
    curves = {agent: kinds[kind] for agent, kinds in hub.load_curves(folder).items()}
    tasks = sorted({task for by_task in curves.values() for task in by_task})
    if not tasks:
        raise ValueError("there are only runs of the random agent, which has no curves")
    chart, lines = Chart(max(3.2 * len(tasks), 5), 3.4), {}
    for axes, task in zip(chart.subplots(1, len(tasks), squeeze=False)[0], tasks, strict=True):
        for number, (agent, by_task) in enumerate(curves.items()):
            if task in by_task:
                steps, returns, colour = by_task[task].steps / 1000, by_task[task].returns, f"C{number}"
                lines[agent.upper()] = axes.plot(steps, returns.mean(0), _DASHES[number], color=colour)[0]
                axes.fill_between(steps, returns.min(0), returns.max(0), color=colour, alpha=0.2, linewidth=0)
        if (random := hub.load_scores(folder, [task]).get("random")) is not None:
            lines["random play"] = axes.axhline(random.mean(), color=INK, linestyle=":")
        axes.set(title=task, xlabel="Env steps (thousands)")
        axes.grid()
    chart.axes[0].set_ylabel("Episode return (game points)")
    chart.legend(list(lines.values()), list(lines), loc="outside lower center", ncols=len(lines))
    return chart


@styled
def plot_lines(runs: Mapping[str, Sequence[ArrayLike]], xlabel: str, ylabel: str) -> Chart:
    """A colour for each name, and a line for each of its runs. A run has a value for each step, and any length."""
    if not runs or not all(len(lines) and all(np.ndim(it) == 1 for it in lines) for lines in runs.values()):
        raise ValueError("runs must give each name a list of runs, each a list of numbers, such as {'a': [[3, 2, 1]]}")
    return _line_chart({name: [(run,) for run in lines] for name, lines in runs.items()}, xlabel, ylabel)


def _line_chart(named: Mapping[str, Sequence[tuple[Any, ...]]], xlabel: str, ylabel: str) -> Chart:
    """A line is (x, y), or (y,) for one value a step."""
    chart = Chart(8.5, 3.4)
    axes = chart.subplots()
    for number, (name, lines) in enumerate(named.items()):
        for line in lines:
            (drawn,) = axes.plot(*line, _DASHES[number % len(_DASHES)], color=f"C{number}")
        drawn.set_label(name)
    axes.set(xlabel=xlabel, ylabel=ylabel)
    axes.grid()
    axes.legend()
    return chart
