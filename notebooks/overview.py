"""``python notebooks/overview.py FILE.png`` draws the README's picture again."""

import argparse
from pathlib import Path

import numpy as np

from sb3buf.envs import CLASS_NAMES, DoomView
from sb3buf.lab._charts import draw_bars
from sb3buf.lab._colours import CLASS_COLOURS
from sb3buf.lab._doom import capture
from sb3buf.lab._measuring import masks_table
from sb3buf.lab._style import Chart, styled
from sb3buf.lab._table import Table

_BARS = {
    "float32 (stock SB3)": "SB3, float32",
    "uint8 (stock SB3)": "SB3, uint8",
    "RLE flatten": "RLE",
    "gzip-9": "gzip-9",
    "auto (default)": "sb3buf",
}


@styled
def overview(view: DoomView, table: Table) -> Chart:
    chart = Chart((11.5, 2.7), dpi=150)
    screen, mask, bars = chart.subplots(1, 3, width_ratios=[1, 1, 1.05])
    screen.imshow(view.screen)
    screen.set_title("What Doom draws")
    mask.imshow(CLASS_COLOURS[view.mask])
    mask.set_title("The class mask an agent sees")
    for value in np.unique(view.mask):
        mask.plot([], [], "s", color=CLASS_COLOURS[value] / 255, label=CLASS_NAMES[value])
    spacing = {"columnspacing": 0.6, "handletextpad": 0, "borderpad": 0}
    mask.legend(
        loc="upper center", bbox_to_anchor=(0.5, 0), ncols=4, fontsize=8, **spacing
    ).set_in_layout(False)
    for axes in (screen, mask):
        axes.set_axis_off()
    draw_bars(bars, {label: table.sizes[name] for name, label in _BARS.items()}, "Memory held")
    bars.set_xticks([2**20, 2**25, 2**30])
    bars.set_xlim(right=bars.get_xlim()[1] * 3)
    bars.set_title("16,384 masks, stored without loss")
    return chart


def main() -> None:
    parser = argparse.ArgumentParser(description="Draw the README's picture again.")
    parser.add_argument(
        "file", type=Path, help="where to write; in a checkout, docs/images/overview.png"
    )
    path = parser.parse_args().file
    views = capture("deathmatch", 300, seed=3, buttons=["MOVE_FORWARD", "TURN_LEFT", "ATTACK"])
    monster = CLASS_NAMES.index("Monster")
    gibs = CLASS_NAMES.index("Gibs")
    views = [view for view in views if gibs not in view.mask]  # spatter hides the scene

    def interest(view: DoomView) -> int:
        """Many classes make a good picture, and so does a monster that is near."""
        return len(np.unique(view.mask)) ** 2 * min((view.mask == monster).sum(), 2000)

    busiest = max(views, key=interest)
    path.write_bytes(overview(busiest, masks_table(progress=True)).png())


if __name__ == "__main__":
    main()
