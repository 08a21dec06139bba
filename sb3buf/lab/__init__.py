"""What the notebooks call: tables, figures and widgets, for the shipped frames or your own.

Each name is imported when first used, so the tables work without the ``notebooks`` extra.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from sb3buf.lab._animation import animate
    from sb3buf.lab._browser import browse
    from sb3buf.lab._calculator import memory_calculator
    from sb3buf.lab._capture import capture
    from sb3buf.lab._charts import plot_curves, plot_memory, plot_sizes, plot_tradeoff
    from sb3buf.lab._compare import compare
    from sb3buf.lab._drawings import draw_changes, draw_row_above, draw_runs
    from sb3buf.lab._explorer import codec_explorer
    from sb3buf.lab._extras import require_extras
    from sb3buf.lab._lines import plot_lines
    from sb3buf.lab._live import LiveCurve
    from sb3buf.lab._masks import masks_table
    from sb3buf.lab._panel import Panel
    from sb3buf.lab._pictures import draw_errors, draw_frames, draw_tiles
    from sb3buf.lab._replay import replay_savings, replay_table
    from sb3buf.lab._scrubber import scrubber
    from sb3buf.lab._sources import open_frames
    from sb3buf.lab._table import Table
    from sb3buf.lab._trace import MemoryTrace

_MODULES = {
    "LiveCurve": "_live",
    "MemoryTrace": "_trace",
    "Panel": "_panel",
    "Table": "_table",
    "browse": "_browser",
    "animate": "_animation",
    "capture": "_capture",
    "codec_explorer": "_explorer",
    "compare": "_compare",
    "draw_changes": "_drawings",
    "draw_errors": "_pictures",
    "draw_frames": "_pictures",
    "draw_row_above": "_drawings",
    "draw_runs": "_drawings",
    "draw_tiles": "_pictures",
    "masks_table": "_masks",
    "memory_calculator": "_calculator",
    "open_frames": "_sources",
    "plot_curves": "_charts",
    "plot_lines": "_lines",
    "plot_memory": "_charts",
    "plot_sizes": "_charts",
    "plot_tradeoff": "_charts",
    "replay_savings": "_replay",
    "replay_table": "_replay",
    "require_extras": "_extras",
    "scrubber": "_scrubber",
}

__all__ = [
    "LiveCurve",
    "MemoryTrace",
    "Panel",
    "Table",
    "animate",
    "browse",
    "capture",
    "codec_explorer",
    "compare",
    "draw_changes",
    "draw_errors",
    "draw_frames",
    "draw_row_above",
    "draw_runs",
    "draw_tiles",
    "masks_table",
    "memory_calculator",
    "open_frames",
    "plot_curves",
    "plot_lines",
    "plot_memory",
    "plot_sizes",
    "plot_tradeoff",
    "replay_savings",
    "replay_table",
    "require_extras",
    "scrubber",
]


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
