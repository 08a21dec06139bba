"""Controls, and the picture and table that answer them."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from sb3buf.extras import needs_extra
from sb3buf.lab._table import Table
from sb3buf.lab.text import parse_count

with needs_extra("notebooks"):
    import ipywidgets as widgets
    import traitlets
    from IPython import display

Values = dict[str, Any]  # the values of controls, by their names

_LABEL_STYLE = {"description_width": "96px"}
_HINT = "The controls need a running kernel. To get them, run the notebook from its first cell to this one."


class View(NamedTuple):
    """A PNG picture and the facts that go with it."""

    picture: bytes
    table: Table | None = None

    def _ipython_display_(self) -> None:
        display.display(display.Image(self.picture, alt="What the sliders show"))
        if self.table:
            display.display(self.table)


class Panel:
    """Shows ``view(**values)`` under the controls that give those values, again whenever one moves.

    ``controls`` holds them by name, and ``shown`` is the latest view. Unlike ``ipywidgets.interact``, this
    hides no exception: setting a control's value raises whatever ``view`` raised.
    """

    def __init__(
        self, view: Callable[..., View], controls: dict[str, widgets.Widget], extras: Sequence[widgets.Widget] = ()
    ) -> None:
        self.controls = controls
        self._view = view
        self._shown_values: Values | None = None
        self._picture = widgets.Image(layout={"max_width": "min(100%, 1040px)", "align_self": "flex-start"})
        self._facts = widgets.HTML(layout={"max_width": "1040px", "overflow": "auto"}).add_class(
            "jp-RenderedHTMLCommon"
        )

        # A widget dies with its kernel, and Jupyter then shows only "model not found". So a hint is saved beside it,
        # which this style hides for as long as the widget lives.
        self._hint_class = f"sb3buf-hint-{self._picture.model_id}"
        style = f"<style>.{self._hint_class},.jp-OutputArea-child:has(.{self._hint_class}){{display:none}}</style>"
        hider = widgets.HTML(style, layout={"display": "none"})

        boxes = [getattr(control, "box", control) for control in controls.values()]
        top = widgets.HBox([hider, *extras, *boxes], layout={"flex_flow": "row wrap"})
        self.widget = widgets.VBox([top, self._picture, self._facts])
        self._refresh()
        for control in controls.values():
            control.observe(self._refresh, "value")

    def still(self, **values: Any) -> View:
        """The view as plain output, which shows without a kernel. ``values`` stand in for the controls'."""
        return self._view(**self._chosen(values))

    def _chosen(self, values: Values) -> Values:
        """The value of every control, with some replaced."""
        for name, value in values.items():
            if name not in self.controls:
                raise ValueError(f"there is no control {name!r}, only {', '.join(self.controls)}")
            options = getattr(self.controls[name], "options", [value])
            if value not in options:
                raise ValueError(f"{name} must be one of {options}, not {value!r}")
        return {name: control.value for name, control in self.controls.items()} | values

    def _refresh(self, change: object = None) -> None:
        values = self._chosen({})
        # One control may have moved another, whose turn came first. A user's control may hold arrays, hence `is`.
        if self._shown_values and all(values[name] is self._shown_values[name] for name in values):
            return
        self._shown_values = None
        try:
            self.shown = self._view(**values)
        except Exception as error:  # Jupyter would only log it, and leave the old answer on the page
            self._picture.layout.visibility = "hidden"
            self._facts.value = Table(["Error"], [[f"{type(error).__name__}: {error}"]]).html()
            raise
        self._shown_values = values
        self._picture.value = self.shown.picture
        self._picture.layout.visibility = None
        self._facts.value = self.shown.table.html() if self.shown.table else ""

    def _repr_mimebundle_(self, **options: Any) -> dict[str, object]:
        hint = f'<p class="{self._hint_class}"><em>{_HINT}</em></p>'
        display.display({"text/html": hint, "text/plain": _HINT}, raw=True)
        return self.widget._repr_mimebundle_(**options) | {"text/plain": repr(self)}

    def __repr__(self) -> str:
        return f"Run the notebook up to this cell for sliders: {', '.join(self.controls)}"


class Choice(widgets.SelectionSlider):
    """A slider over a few options. Its ``box`` also lists them."""

    def __init__(self, label: str, options: Sequence, **traits: Any) -> None:
        super().__init__(options=options, description=label, continuous_update=False, style=_LABEL_STYLE, **traits)
        self.layout = {"width": "auto", "min_width": "300px"}
        listed = widgets.Label(layout={"margin": "0 16px 4px 106px"}, style={"font_size": "11px"})
        widgets.dlink((self, "options"), (listed, "value"), lambda options: " · ".join(map(str, options)))
        self.box = widgets.VBox([self, listed])


def _with_commas(value: object, widget: object) -> str:
    if isinstance(value, int):
        return f"{value:,}"
    return str(value)


class Count(widgets.Text):
    """A number that is typed freely. A browser's own number box would read 1e6 as 1, and refuse commas.

    Its value is an int, or else the text that is none, so that the view can say what is wrong.
    """

    max = 10**10
    value = traitlets.Any("").tag(sync=True, to_json=_with_commas)

    def __init__(self, label: str, value: int) -> None:
        super().__init__(value, description=label, continuous_update=False, style=_LABEL_STYLE)
        self.layout.width = "200px"

    def read(self, typed: object) -> int:
        if isinstance(typed, float) and typed.is_integer():
            typed = int(typed)
        count = parse_count(str(typed))
        if count > self.max:
            raise ValueError(f"{count:,} is more than {self.max:,}")
        return count

    @traitlets.validate("value")
    def _as_number(self, proposal: traitlets.Bunch) -> object:
        try:
            return self.read(proposal.value)
        except ValueError:
            return proposal.value


def slider(label: str, width: int = 400, **traits: Any) -> widgets.IntSlider:
    return widgets.IntSlider(description=label, style=_LABEL_STYLE, layout={"width": f"{width}px"}, **traits)


def player(steps: widgets.IntSlider) -> widgets.Play:
    """A play button that moves a slider."""
    play = widgets.Play(interval=150)
    widgets.dlink((steps, "max"), (play, "max"))
    widgets.jslink((play, "value"), (steps, "value"))
    return play


def check_index(name: str, index: int, count: int) -> None:
    """Refuse a value that was given to ``still`` and lies beyond its slider."""
    if not 0 <= index < count:
        raise ValueError(f"{name} must be from 0 to {count - 1}, not {index}")
