"""Controls, and the picture and table that answer them."""

import html
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from sb3buf.extras import require
from sb3buf.lab._table import Table
from sb3buf.lab.counts import parse_count

widgets = require("ipywidgets", "notebooks")

import traitlets  # noqa: E402

_LABEL, _HANDLE, _OVERHANG = 96, 8, 28  # in pixels
_FRAME_MILLISECONDS = 150
_HINT = "The controls need a running kernel. To get them, run the notebook from its first cell to this one."


class View(NamedTuple):
    """A PNG picture and the facts that go with it."""

    picture: bytes
    table: Table | None = None

    def _ipython_display_(self) -> None:
        from IPython.display import Image, display

        display(Image(self.picture, alt="What the sliders show"), *([self.table] if self.table else []))


class Panel:
    """Shows ``view(**values)`` under the controls that give those values, again whenever one moves.

    ``controls`` holds them by name, and ``shown`` is the latest view. Unlike ``ipywidgets.interact``, this
    hides no exception: setting a control's value raises whatever ``view`` raised.
    """

    def __init__(self, view: Callable[..., View], controls: dict[str, Any], extras: Sequence[Any] = ()) -> None:
        self._view, self.controls = view, controls
        self._picture = widgets.Image(layout={"max_width": "min(100%, 1040px)", "align_self": "flex-start"})
        self._facts = widgets.HTML(layout={"max_width": "1040px"})
        self._facts.add_class("jp-RenderedHTMLCommon")
        self._values: dict[str, Any] | None = None  # those that ``shown`` answers
        boxes = [it.box if isinstance(it, Choice) else it for it in controls.values()]
        sliders = widgets.HBox([*extras, *boxes], layout={"flex_flow": "row wrap"})
        self._hint_class = f"sb3buf-hint-{sliders.model_id}"
        hidden = f".{self._hint_class},.jp-OutputArea-child:has(.{self._hint_class})"
        while_alive = widgets.HTML(f"<style>{hidden}{{display:none}}</style>", layout={"display": "none"})
        sliders.children = (while_alive, *sliders.children)
        self.widget = widgets.VBox([sliders, self._picture, self._facts])
        self._refresh()
        for control in controls.values():
            control.observe(self._refresh, "value")

    def still(self, **values: Any) -> View:
        """The view as plain output, which shows without a kernel. ``values`` stand in for the controls'."""
        return self._view(**self._chosen(values))

    def _chosen(self, values: dict[str, Any]) -> dict[str, Any]:
        if unknown := set(values) - set(self.controls):
            raise ValueError(f"there is no control {min(unknown)!r}, only {', '.join(self.controls)}")
        for name, value in values.items():
            if value not in (options := getattr(self.controls[name], "options", [value])):
                raise ValueError(f"{name} must be one of {options}, not {value!r}")
        return {name: control.value for name, control in self.controls.items()} | values

    def _refresh(self, change: Any = None) -> None:
        values = {name: control.value for name, control in self.controls.items()}
        if self._values and all(values[name] is it for name, it in self._values.items()):
            return  # one control has moved another, whose turn came first
        self._values = None
        try:
            self.shown = self.still()
        except Exception as error:  # Jupyter would only log it, and leave the old answer on the page
            self._facts.value = Table(["Error"], [[f"{type(error).__name__}: {error}"]])._repr_html_()
            self._picture.layout.visibility = "hidden"
            raise
        self._values, self._picture.value, self._picture.layout.visibility = values, self.shown.picture, None
        self._facts.value = self.shown.table._repr_html_() if self.shown.table else ""

    def _repr_mimebundle_(self, **options: Any) -> dict[str, Any]:
        from IPython.display import display

        # A widget dies with its kernel, and Jupyter then shows only "model not found". This hint is saved beside it.
        hint = f'<p class="{self._hint_class}"><em>{_HINT}</em></p>'
        display({"text/html": hint, "text/plain": _HINT}, raw=True)
        return {**self.widget._repr_mimebundle_(**options), "text/plain": repr(self)}

    def __repr__(self) -> str:
        return f"Run the notebook up to this cell for sliders: {', '.join(self.controls)}"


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
