"""Charts of sizes, speeds, memory and learning."""

import itertools
import os
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import ArrayLike

from sb3buf import hub
from sb3buf.lab._colours import BLUE, GREY, INK, ORANGE
from sb3buf.lab._style import Axes, Chart, styled
from sb3buf.lab._table import Table
from sb3buf.lab._trace import MemoryTrace
from sb3buf.storage.budget import format_bytes
from sb3buf.storage.report import MemoryReport

_DASHES = ["-", "--", "-.", ":"]


@styled
def plot_sizes(sizes: Table | MemoryReport | Mapping[str, float], label: str = "Memory held") -> Chart:
    """A bar for each size in bytes, on a logarithmic axis. A memory report has two for each compressed key."""
    title = ""
    if isinstance(sizes, Table):
        title = sizes.title
        sizes = sizes.sizes
    elif isinstance(sizes, MemoryReport):
        sizes = _report_sizes(sizes)
    if not sizes or min(sizes.values()) < 1:
        raise ValueError(f"sizes must name at least one size, each of a byte or more, not {sizes!r:.80}")
    lines = sum(len(str(name).splitlines()) for name in sizes)
    chart = Chart((8.5, 1 + 0.34 * lines))
    draw_bars(chart.add_subplot(title=title), sizes, label)
    return chart


def _report_sizes(report: MemoryReport) -> dict[str, float]:
    sizes: dict[str, float] = {}
    for name, part in report.keys.items():
        if part.uncompressed and part.codec != "plain":
            sizes[f"{name}, uncompressed"] = part.uncompressed
        storage = part.codec.replace("; ", "\n")  # a line for each group of channels
        sizes[f"{name}, {storage}"] = part.stored
    return sizes


def draw_bars(axes: Axes, sizes: Mapping[str, float], label: str, ram: int = 0) -> None:
    """Bars of bytes, of which the smallest stands out. ``ram`` is drawn as a line."""
    values = [float(size) for size in sizes.values()]
    colours = [BLUE if size == min(values) else GREY for size in values]
    bars = axes.barh(range(len(sizes)), values, color=colours, tick_label=list(sizes))
    axes.bar_label(bars, fmt=format_bytes, padding=6, backgroundcolor="white")
    if ram:
        values.append(ram)
        axes.axvline(ram, color=ORANGE, linestyle="--", linewidth=2, zorder=0.8)
        axes.text(ram, -0.7, f"RAM: {format_bytes(ram)}", ha="center")
    low = min(values) / 3
    high = max(values) * (max(values) / low) ** 0.15  # with room for the last label
    axes.set_xscale("log", base=2)
    axes.locator_params("x", numticks=7)
    axes.xaxis.set_major_formatter(_byte_label)
    axes.set(xlim=(low, high), xlabel=f"{label} (log scale)")
    axes.invert_yaxis()
    axes.grid(axis="x")


def _byte_label(size: float, tick: float) -> str:
    return format_bytes(size)


@styled
def plot_tradeoff(table: Table) -> Chart:
    """Size against decoding time, for a table from :func:`compare` or :func:`masks_table`."""
    if not getattr(table, "decode_seconds", None):
        raise ValueError("plot_tradeoff takes a table with speeds, such as compare() gives")
    chart = Chart((8.5, 6))
    axes = chart.add_subplot(
        title="Lower is smaller, further left is faster",
        xlabel="Time to decode a frame (µs, log scale)",
        ylabel="Memory held (log scale)",
    )
    # The legend lists the names in the order of their points, from the top down.
    names = sorted(table.decode_seconds, key=table.sizes.__getitem__, reverse=True)
    for name, marker in zip(names, itertools.cycle("osD^v<>PX*h")):
        axes.loglog(table.decode_seconds[name] * 1e6, table.sizes[name], marker, markersize=9, label=name, base=2)
    axes.grid()
    chart.legend(loc="outside right center")
    axes.xaxis.set_major_formatter("{x:g}")
    axes.yaxis.set_major_formatter(_byte_label)
    return chart


@styled
def plot_curves(folder: str | os.PathLike[str] | None = None, kind: str = "train") -> Chart:
    """The hub's ``"train"`` or ``"eval"`` curves, or those in ``folder``: the mean of the seeds, and their range."""
    if kind not in ("train", "eval"):
        raise ValueError(f"kind must be 'train' or 'eval', not {kind!r}")
    curves = {agent: kinds[kind] for agent, kinds in hub.load_curves(folder).items()}
    tasks = sorted(set().union(*curves.values()))
    if not tasks:
        raise ValueError("there are only runs of the random agent, which has no curves")
    chart = Chart((max(3.2 * len(tasks), 5), 3.4))
    lines = {}
    for column, task in enumerate(tasks, 1):
        axes = chart.add_subplot(1, len(tasks), column, title=task, xlabel="Env steps (thousands)")
        for number, (agent, by_task) in enumerate(curves.items()):
            if task in by_task:
                steps = by_task[task].steps / 1000
                returns = by_task[task].returns
                (lines[agent.upper()],) = axes.plot(steps, returns.mean(0), f"C{number}{_DASHES[number]}")
                axes.fill_between(steps, returns.min(0), returns.max(0), facecolor=f"C{number}", alpha=0.2)
        scores = hub.load_scores(folder, [task])
        if "random" in scores:
            lines["random play"] = axes.axhline(scores["random"].mean(), color=INK, linestyle=":")
        axes.grid()
    chart.axes[0].set_ylabel("Episode return (game points)")
    chart.legend(lines.values(), lines, loc="outside lower center", ncols=len(lines))
    return chart


def plot_memory(traces: Mapping[str, MemoryTrace]) -> Chart:
    """A line for each named trace."""
    if not traces:
        raise ValueError("traces must name at least one MemoryTrace")
    lines = {name: [(trace.seconds, np.divide(trace.grown, 2**20))] for name, trace in traces.items()}
    return line_chart(lines, "Time (s)", "Growth of resident memory (MiB)")


def plot_lines(runs: Mapping[str, Sequence[ArrayLike]], xlabel: str, ylabel: str) -> Chart:
    """A colour for each name, and a line for each of its runs. A run has a value for each step, and any length."""
    if not runs or any(set(map(np.ndim, its_runs)) != {1} for its_runs in runs.values()):
        raise ValueError("runs must give each name a list of runs, each a list of numbers, such as {'a': [[3, 2, 1]]}")
    lines = {name: [(run,) for run in its_runs] for name, its_runs in runs.items()}
    return line_chart(lines, xlabel, ylabel)


@styled
def line_chart(
    lines: Mapping[str, Sequence[tuple]], xlabel: str, ylabel: str, styles: Sequence[str] = _DASHES
) -> Chart:
    """Named groups of lines. A line is (x, y), or (y,) for one value a step."""
    chart = Chart((8.5, 3.4))
    axes = chart.add_subplot(xlabel=xlabel, ylabel=ylabel)
    for number, (name, group) in enumerate(lines.items()):
        for line in group:
            axes.plot(*line, styles[number % len(styles)], color=f"C{number}")
        axes.lines[-1].set_label(name)
    axes.grid()
    axes.legend()
    return chart
