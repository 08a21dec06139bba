"""Sliders, and the picture and table that answer them."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from sb3buf.lab._controls import Choice, widgets
from sb3buf.lab._table import Table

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
