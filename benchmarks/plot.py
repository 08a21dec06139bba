"""Size against sampling speed, a panel for each workload."""

from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from benchmarks.contenders import CONTENDERS
from benchmarks.tables import Comparison, speedup
from benchmarks.workloads import TITLES

# Okabe and Ito's colours. Shapes differ too, so that nothing rests on colour alone.
_STYLES: dict[str, dict[str, Any]] = {
    "ours": {"marker": "*", "color": "#D55E00", "markersize": 17, "zorder": 4},
    "ours-1": {"marker": "*", "color": "#D55E00", "markersize": 14, "fillstyle": "none", "zorder": 4},
    "stock": {"marker": "o", "color": "#000000"},
    "stock-optimized": {"marker": "o", "color": "#000000", "fillstyle": "none"},
    "extra-zstd": {"marker": "^", "color": "#0072B2"},
    "extra-rle": {"marker": ">", "color": "#56B4E9"},
    "extra-gzip": {"marker": "v", "color": "#0072B2", "fillstyle": "none"},
    "cpprb": {"marker": "s", "color": "#009E73"},
    "torchrl": {"marker": "D", "color": "#CC79A7"},
    "tianshou": {"marker": "P", "color": "#E69F00"},
}


def plot(entries: dict[str, Comparison], path: Path) -> None:
    figure = Figure((11, 10), layout="constrained")
    *panels, spare = figure.subplots(3, 3).ravel()
    for (name, title), axes in zip(TITLES.items(), panels, strict=True):
        _panel(axes, entries[name])
        axes.set_title(title, fontsize=10)
    lines = {line.get_label(): line for line in panels[1].lines}  # Atari has every contender
    spare.legend(lines.values(), lines, loc="center", frameon=False)
    spare.set_axis_off()
    figure.suptitle("Memory after filling against sampling speed at batch 256: up and to the left is better")
    figure.savefig(path, dpi=110)


def _panel(axes: Axes, entry: Comparison) -> None:
    for name, row in entry["rows"].items():
        style = {"markersize": 8, "markeredgewidth": 1.3, "linestyle": "none", **_STYLES[name]}
        axes.plot(row["resident"], speedup(entry, 256, name), label=CONTENDERS[name].label, **style)
    fill = entry["rows"]["stock"]["sample"]["256"] / entry["plain_fill"]["256"]
    axes.axhline(fill, color="0.45", linestyle="--", linewidth=1, label="limit: plain fill of the output")
    if solid := entry["limits"].get("solid"):
        axes.axvline(solid, color="0.45", linestyle=":", linewidth=1.3, label="limit: solid zstd19")
    axes.set(xscale="log", yscale="log", xlabel="resident bytes per transition", ylabel="speed (× stock SB3)")
    axes.margins(0.1)
    axes.grid(color="0.92")
    for axis, (low, high) in ((axes.xaxis, axes.get_xlim()), (axes.yaxis, axes.get_ylim())):
        subs = (1,) if high > 100 * low else (1, 2, 5) if high > 8 * low else (1, 1.5, 2, 3, 5, 7)
        axis.set_major_locator(LogLocator(subs=subs))
        axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value / 1e3:g}k" if value >= 1e3 else f"{value:g}"))
        axis.set_minor_formatter(NullFormatter())
