"""Controls, and the picture and table that answer them."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from sb3buf.extras import needs_extra
from sb3buf.lab._table import Table

with needs_extra("notebooks"):
    import ipywidgets as widgets
    import traitlets as traitlets
    from IPython import display

_LOOK = {"style": {"description_width": "96px"}, "layout": {"width": "340px"}}
_HINT = "*If no controls show below, run the notebook from its first cell to this one.*"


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
        self._picture = widgets.Image(layout={"align_self": "flex-start"})
        self._facts = widgets.HTML(layout={"overflow": "auto"})
        self._facts.add_class("jp-RenderedHTMLCommon")  # which gives tables the notebook's look
        top = widgets.HBox([*extras, *controls.values()], layout={"flex_flow": "row wrap"})
        self.widget = widgets.VBox([top, self._picture, self._facts])
        self._refresh()
        for control in controls.values():
            control.observe(self._refresh, "value")

    def still(self, **values: Any) -> View:
        """The view as plain output, which shows without a kernel. ``values`` stand in for the controls'."""
        return self._view(**self._chosen(values))

    def _chosen(self, values: dict[str, Any]) -> dict[str, Any]:
        """The value of every control, with some replaced."""
        for name, value in values.items():
            if name not in self.controls:
                raise ValueError(f"there is no control {name!r}, only {', '.join(self.controls)}")
            options = getattr(self.controls[name], "options", [value])
            if value not in options:
                raise ValueError(f"{name} must be one of {options}, not {value!r}")
        return {name: control.value for name, control in self.controls.items()} | values

    def _refresh(self, change: object = None) -> None:
        try:
            self.shown = self.still()
        except Exception as error:  # Jupyter would only log it, and leave the old answer on the page
            self._picture.layout.visibility = "hidden"
            self._facts.value = Table(["Error"], [[f"{type(error).__name__}: {error}"]]).html()
            raise
        self._picture.value = self.shown.picture
        self._picture.layout.visibility = None
        self._facts.value = self.shown.table.html() if self.shown.table else ""

    def _repr_mimebundle_(self, **options: Any) -> dict[str, object]:
        # A widget dies with its kernel, and Jupyter then shows only "model not found".
        display.display_markdown(_HINT, raw=True)
        return self.widget._repr_mimebundle_(**options) | {"text/plain": repr(self)}

    def __repr__(self) -> str:
        return f"Run the notebook up to this cell for sliders: {', '.join(self.controls)}"


def choice(label: str, options: Iterable, **traits: Any) -> widgets.SelectionSlider:
    """A slider over a few options, of which any that is repeated counts once."""
    options = list(dict.fromkeys(options))
    return widgets.SelectionSlider(options=options, description=label, continuous_update=False, **_LOOK, **traits)


def slider(label: str, **traits: Any) -> widgets.IntSlider:
    return widgets.IntSlider(description=label, **_LOOK, **traits)


def player(steps: widgets.IntSlider) -> widgets.Play:
    """A play button that moves a slider."""
    play = widgets.Play(interval=150)
    widgets.dlink((steps, "max"), (play, "max"))
    widgets.jslink((play, "value"), (steps, "value"))
    return play
