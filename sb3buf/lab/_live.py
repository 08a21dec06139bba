"""A learning curve that grows while a model trains."""

import time
from collections.abc import Callable

import numpy as np
from stable_baselines3.common.callbacks import BaseCallback

from sb3buf.extras import needs_extra
from sb3buf.lab._charts import line_chart
from sb3buf.lab._style import Chart

with needs_extra("notebooks"):
    from IPython import get_ipython
    from IPython.display import DisplayHandle

_WINDOW = 20  # episodes in the running mean
_REDRAW_SECONDS = 3


class LiveCurve(BaseCallback):
    """Plots each episode's return in the notebook. The envs need SB3's ``Monitor``.

    ``returns[i]`` is the return of the episode that ended at ``steps[i]``. A ``learn`` that counts its steps
    from zero again starts a new curve.
    """

    def __init__(self) -> None:
        super().__init__()
        self.steps: list[int] = []
        self.returns: list[float] = []

    def figure(self) -> Chart:
        """The curve so far, as a matplotlib figure."""
        means = [np.mean(self.returns[max(end - _WINDOW, 0) : end]) for end in range(1, len(self.returns) + 1)]
        lines: dict = {"an episode": [(self.steps, self.returns)], f"mean of the last {_WINDOW}": [(self.steps, means)]}
        return line_chart(lines, "Env steps", "Episode return (game points)", styles=[".", "-"])

    def _on_training_start(self) -> None:
        if not self.num_timesteps:
            self.steps = []
            self.returns = []
        self._output = DisplayHandle()
        self._draw(self._output.display)

    def _on_step(self) -> bool:
        for info in self.locals["infos"]:
            if "episode" in info:
                self.steps.append(self.num_timesteps)
                self.returns.append(float(info["episode"]["r"]))
        if time.monotonic() > self._drawn_at + _REDRAW_SECONDS:
            self._draw(self._output.update)
        return True

    def _on_training_end(self) -> None:
        self._draw(self._output.update)

    def _draw(self, show: Callable[[Chart], None]) -> None:
        if get_ipython():
            show(self.figure())
        self._drawn_at = time.monotonic()
