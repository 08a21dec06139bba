"""A learning curve that grows while a model trains."""

import time
from typing import Any

import numpy as np
from stable_baselines3.common.callbacks import BaseCallback

from sb3buf.extras import require
from sb3buf.lab._colours import BLUE, GREY
from sb3buf.lab._style import Chart, styled

_WINDOW = 20
_REDRAW_SECONDS = 3.0


class LiveCurve(BaseCallback):
    """Plots each episode's return in the notebook. The envs need SB3's ``Monitor``.

    ``returns[i]`` is the return of the episode that ended at ``steps[i]``. A ``learn`` that counts its steps
    from zero again starts a new curve.
    """

    def __init__(self) -> None:
        super().__init__()
        self.steps: list[int] = []
        self.returns: list[float] = []
        self._output: Any = None
        self._drawn = 0.0

    @styled
    def figure(self) -> Chart:
        """The curve so far, as a matplotlib figure."""
        chart = Chart(8.5, 3.6)
        axes = chart.subplots()
        means = [np.mean(self.returns[max(end - _WINDOW, 0) : end]) for end in range(1, len(self.returns) + 1)]
        axes.plot(self.steps, self.returns, ".", color=GREY, markersize=3, label="an episode")
        axes.plot(self.steps, means, color=BLUE, linewidth=2, label=f"mean of the last {_WINDOW}")
        axes.set(xlabel="Env steps", ylabel="Episode return (game points)")
        axes.set_xlim(0, max(self.locals.get("total_timesteps", 1), self.num_timesteps))
        axes.grid()
        chart.legend(loc="outside lower center", ncols=2)
        return chart

    def _on_training_start(self) -> None:
        if not self.num_timesteps:
            self.steps, self.returns = [], []
        if require("IPython", "notebooks").get_ipython():
            self._output = require("IPython.display", "notebooks").display(self.figure(), display_id=True)
            self._drawn = time.monotonic()

    def _on_step(self) -> bool:
        for info in self.locals["infos"]:
            if "episode" in info:
                self.steps.append(self.num_timesteps)
                self.returns.append(float(info["episode"]["r"]))
        if time.monotonic() - self._drawn > _REDRAW_SECONDS:
            self._redraw()
        return True

    def _on_training_end(self) -> None:
        self._redraw()

    def _redraw(self) -> None:
        if self._output:
            self._output.update(self.figure())
        self._drawn = time.monotonic()
