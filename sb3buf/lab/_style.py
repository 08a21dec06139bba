"""One look for every figure. Nothing here changes matplotlib's global settings or uses pyplot."""

import functools
import io
import math
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

from PIL import Image

from sb3buf.extras import require
from sb3buf.lab._colours import BLUE, GREEN, GREY, INK, ORANGE, PINK, RED, SKY

matplotlib = require("matplotlib", "notebooks")

from matplotlib.figure import Figure  # noqa: E402

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_STYLE = {
    "figure.dpi": 110,
    "figure.facecolor": "white",
    "font.size": 10,
    "text.color": INK,
    "text.parse_math": False,  # users' names stay text
    "axes.facecolor": "white",
    "axes.edgecolor": GREY,
    "axes.titlesize": 11,
    "axes.titlelocation": "left",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "axes.prop_cycle": matplotlib.cycler(color=[BLUE, ORANGE, GREEN, RED, SKY, PINK]),
    "grid.color": "#E8E8E8",
    "legend.frameon": False,
    "image.interpolation": "nearest",
}
_UNITS = ["B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"]


def styled(draw: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    @functools.wraps(draw)
    def wrapper(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        with matplotlib.rc_context(_STYLE):
            return draw(*args, **kwargs)

    return wrapper


class Chart(Figure):
    """A Figure that shows itself in a notebook."""

    def __init__(self, width: float, height: float, layout: Any = "constrained") -> None:
        super().__init__((width, height), layout=layout)

    @styled
    def _image(self) -> Image.Image:
        file = io.BytesIO()
        self.savefig(file, format="rgba", dpi=self.dpi)
        return Image.frombytes("RGBA", (int(self.bbox.width), int(self.bbox.height)), file.getvalue()).convert("RGB")

    def _repr_png_(self) -> bytes:
        return png(self._image())


def png(image: Image.Image) -> bytes:
    file = io.BytesIO()
    image.convert("RGB").save(file, "PNG", compress_level=4)
    return file.getvalue()


def byte_ticks(axis: Any, sizes: Sequence[float]) -> tuple[float, float]:
    """Put round binary sizes on a logarithmic axis, and return limits that hold ``sizes``."""
    low, high = max(min(sizes) / 2, 1), max(sizes) * 2
    steps = (1, 10, 100) if math.log2(high / low) < 22 else (1,)
    ticks = {step * 1024**power: f"{step} {unit}" for power, unit in enumerate(_UNITS) for step in steps}
    low = max(tick for tick in ticks if tick <= max(low, min(sizes) / 1.2))
    high = max(high, min((tick for tick in ticks if tick > low), default=high))
    shown = {float(tick): label for tick, label in ticks.items() if low <= tick <= high}
    axis.set_ticks(list(shown), list(shown.values()))
    axis.set_ticks([], minor=True)
    return float(low), high
