"""One look for every figure. Nothing here changes matplotlib's global settings or uses pyplot.

The other modules take matplotlib's names from here, where a failed import says which extra to install.
"""

import io

from sb3buf.extras import needs_extra
from sb3buf.lab._colours import BLUE, GREEN, GREY, INK, ORANGE, PINK, RED, SKY

with needs_extra("notebooks"):
    import matplotlib
    from cycler import cycler
    from matplotlib.axes import Axes as Axes
    from matplotlib.cm import ScalarMappable as ScalarMappable
    from matplotlib.figure import Figure
    from matplotlib.font_manager import findfont as findfont
    from matplotlib.patches import Patch as Patch

# A decorator for the functions that draw.
styled = matplotlib.rc_context(
    {
        "figure.dpi": 110,
        "figure.facecolor": "white",
        "figure.constrained_layout.use": True,
        "font.size": 10,
        "text.color": INK,
        "text.parse_math": False,  # users' names stay text
        "axes.facecolor": "white",
        "axes.edgecolor": GREY,
        "axes.titlesize": 9.5,
        "axes.titlelocation": "left",
        "axes.axisbelow": True,
        "axes.prop_cycle": cycler(color=[BLUE, ORANGE, GREEN, RED, SKY, PINK]),
        "grid.color": "#E8E8E8",
        "legend.frameon": False,
        "legend.fontsize": 9,
        "legend.handlelength": 1.2,
        "image.interpolation": "nearest",
    }
)


class Chart(Figure):
    """A Figure that shows itself in a notebook. Its first argument is its (width, height) in inches."""

    @styled
    def png(self) -> bytes:
        file = io.BytesIO()
        self.savefig(file, format="png", dpi=self.dpi)
        return file.getvalue()

    _repr_png_ = png
