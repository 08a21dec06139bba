"""The controls that panels are made of."""

import html
from collections.abc import Sequence
from typing import Any

from sb3buf.extras import require
from sb3buf.lab.counts import parse_count

widgets = require("ipywidgets", "notebooks")

import traitlets  # noqa: E402

_LABEL, _HANDLE, _OVERHANG = 96, 8, 28  # in pixels
_FRAME_MILLISECONDS = 150


class Choice(widgets.SelectionSlider):  # type: ignore[name-defined]
    """A slider over a few options. Its ``box`` shows them all, each under its place."""

    value: Any
    options: Any

    def __init__(self, label: str, options: Sequence[Any], value: Any = None) -> None:
        value = options[0] if value is None else value
        super().__init__(options=list(options), value=value, readout=False, continuous_update=False, **_look(label))
        self.layout.width, self.layout.height, self.layout.margin = "100%", "22px", "0"
        self._ticks = widgets.HTML(layout={"margin": f"0 {_HANDLE}px 0 {_LABEL + 2 * _HANDLE}px", "height": "20px"})
        self.box = widgets.VBox([self, self._ticks], layout={"max_width": "100%"})
        self.observe(self._draw_ticks, ["options", "value", "disabled"])  # before any view, which may raise
        self._draw_ticks()

    def offer(self, options: Sequence[Any]) -> None:
        """Change the options, and keep the value if it is among them."""
        if tuple(options) != self.options:
            value = self.value if self.value in options else options[0]
            self.options = list(options)
            self.value = value

    def _draw_ticks(self, change: Any = None) -> None:
        labels = [str(option) for option in self.options]
        gaps = max(len(labels) - 1, 1)
        ticks = "".join(
            f'<span style="position:absolute;left:{100 * place / gaps:.2f}%;transform:translateX(-50%);'
            f'font-weight:{700 if self.options[place] == self.value else 400}">{html.escape(label)}</span>'
            for place, label in enumerate(labels)
        )
        look = f"font-size:11px;line-height:16px;white-space:nowrap;opacity:{0.4 if self.disabled else 1}"
        self._ticks.value = f'<div style="position:relative;{look}">{ticks}</div>'
        gap = max(8 * max(map(len, labels), default=0) + 4, 30)
        overhang = max(_OVERHANG, 4 * len(labels[-1])) if labels else 0  # half of the last label lies past the end
        self.box.layout.padding = f"0 {overhang}px 0 0"
        self.box.layout.width = f"{_LABEL + 3 * _HANDLE + overhang + gaps * gap}px"


class Count(widgets.Text):  # type: ignore[name-defined]
    """A number that is typed freely. A browser's own number box would read 1e6 as 1, and refuse commas.

    Its value is an int, or else the text that is none, so that the view can say what is wrong.
    """

    min, max = 1, 10**10
    value = traitlets.Any("").tag(sync=True, to_json=lambda it, _: f"{it:,}" if isinstance(it, int) else str(it))

    def __init__(self, label: str, value: int) -> None:
        super().__init__(value, continuous_update=False, **_look(label, 200))

    def read(self, typed: Any) -> int:
        count = parse_count(str(int(typed) if isinstance(typed, float) and typed.is_integer() else typed), self.min)
        if count > self.max:
            raise ValueError(f"{count:,} is more than {self.max:,}")
        return count

    @traitlets.validate("value")
    def _as_number(self, proposal: Any) -> Any:
        try:
            return self.read(proposal.value)
        except ValueError:
            return proposal.value


def number(label: str, largest: int, width: int = 400) -> Any:
    return widgets.IntSlider(max=largest, **_look(label, width))


def switch(label: str) -> Any:
    return widgets.Checkbox(description=label, indent=False, layout={"width": "110px"})


def text(label: str, value: str) -> Any:
    return widgets.Text(value, **_look(label, 280))


def player(slider: Any) -> Any:
    """A play button that moves a slider."""
    play = widgets.Play(max=slider.max, interval=_FRAME_MILLISECONDS)
    widgets.jslink((play, "value"), (slider, "value"))
    widgets.dlink((slider, "max"), (play, "max"))
    return play


def _look(label: str, width: int = 400) -> dict[str, Any]:
    return {"description": label, "style": {"description_width": f"{_LABEL}px"}, "layout": {"width": f"{width}px"}}
