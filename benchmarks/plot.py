"""Size against sampling speed, a panel for each workload."""

from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from benchmarks.contenders import CONTENDERS
from benchmarks.results import TITLES, Entry, speedup

# Okabe and Ito's colours. Shapes differ too, so that nothing rests on colour alone.
_STYLES: dict[str, dict[str, Any]] = {
    "ours": {"marker": "*", "color": "#D55E00", "markersize": 17, "zorder": 4},
    "ours-1": {"marker": "*", "color": "#D55E00", "markersize": 14, "fillstyle": "none", "zorder": 4},
    "release": {"marker": "*", "color": "#999999", "markersize": 12},
    "stock": {"marker": "o", "color": "#000000"},
    "stock-optimized": {"marker": "o", "color": "#000000", "fillstyle": "none"},
    "extra-zstd": {"marker": "^", "color": "#0072B2"},
    "extra-rle": {"marker": ">", "color": "#56B4E9"},
    "extra-gzip": {"marker": "v", "color": "#0072B2", "fillstyle": "none"},
    "cpprb": {"marker": "s", "color": "#009E73"},
    "torchrl": {"marker": "D", "color": "#CC79A7"},
    "tianshou": {"marker": "P", "color": "#E69F00"},
}


def plot(entries: dict[str, Entry], path: Path) -> None:
    names = [name for name in TITLES if name in entries]
    figure = Figure((11, 10), layout="constrained")
    panels = figure.subplots(3, 3).ravel()
    legend: dict[str, Any] = {}
    for name, axes in zip(names, panels, strict=False):
        _panel(axes, entries[name])
        axes.set_title(TITLES[name], fontsize=10)
        legend |= {line.get_label(): line for line in axes.lines}
    for axes in panels[len(names) :]:
        axes.set_axis_off()
    order = [contender.label for contender in CONTENDERS.values()]
    labels = sorted(legend, key=lambda label: order.index(label) if label in order else len(order))
    panels[len(names)].legend([legend[label] for label in labels], labels, loc="center", frameon=False)
    figure.suptitle("Memory after filling against sampling speed at batch 256: up and to the left is better")
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=110)


def _panel(axes: Axes, entry: Entry) -> None:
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
