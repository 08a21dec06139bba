"""Any quantity through several runs."""

from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import ArrayLike

from sb3buf.lab._charts import _DASHES
from sb3buf.lab._style import Chart, styled


@styled
def plot_lines(runs: Mapping[str, Sequence[ArrayLike]], xlabel: str, ylabel: str) -> Chart:
    """A colour for each name, and a line for each of its runs. A run has a value for each step, and any length."""
    if not runs or not all(len(lines) and all(np.ndim(it) == 1 for it in lines) for lines in runs.values()):
        raise ValueError("runs must give each name a list of runs, each a list of numbers, such as {'a': [[3, 2, 1]]}")
    chart = Chart(8.5, 3.4)
    axes = chart.subplots()
    for number, (name, lines) in enumerate(runs.items()):
        for line in lines:
            (drawn,) = axes.plot(line, _DASHES[number % len(_DASHES)], color=f"C{number}")
        drawn.set_label(name)
    axes.set(xlabel=xlabel, ylabel=ylabel)
    axes.grid()
    axes.legend()
    return chart
