"""A table that prints as Markdown and shows as HTML."""

import re
from collections.abc import Iterable, Mapping, Sequence
from html import escape

from tabulate import tabulate

from sb3buf.lab.text import printable

_NUMBER = re.compile(r"-?[\d,.]+(×|%| (B|[KMGT]i?B|µs))?|–")


class Table:
    """Rows of text under a header. Columns of numbers are set to the right.

    ``sizes`` (bytes) and ``decode_seconds`` (for one frame) hold the measurements behind the text, by row.
    ``title`` says what was measured. It stands above the table, and above a chart of it.
    """

    def __init__(
        self,
        header: Sequence[str],
        rows: Iterable[Sequence[object]],
        note: str = "",
        sizes: Mapping[str, float] | None = None,
        decode_seconds: Mapping[str, float] | None = None,
        title: str = "",
    ) -> None:
        self.header = [str(cell) for cell in header]
        self.rows = []
        for row in rows:
            cells = [str(cell) for cell in row]
            if len(cells) != len(header):
                raise ValueError(f"the header has {len(header)} columns, but the row {cells} has {len(cells)}")
            self.rows.append(cells)
        self.note = note
        self.sizes = dict(sizes or {})
        self.decode_seconds = dict(decode_seconds or {})
        self.title = str(title)

    def __repr__(self) -> str:
        lines = [list(map(_as_markdown, row)) for row in (self.header, *self.rows)]
        table = tabulate(lines, "firstrow", "pipe", colalign=self._sides(), disable_numparse=True)
        header, rule, *rows = table.splitlines()
        # The rule gets spaces, as in the manual's tables: |:---|---:| becomes | -- | -: |.
        rule = re.sub(r"[:-]-(-*[:-])", r" \1 ", rule)
        table = "\n".join([header, rule, *rows])
        return f"{_as_markdown(self.title)}\n\n{table}\n\n{_as_markdown(self.note)}".strip()

    def html(self) -> str:
        """The table as a notebook shows it, with its title and its note."""
        # tabulate's HTML names no side for a column of text, which Jupyter would then set to the right.
        sides = self._sides()

        def line(cells: list[str], tag: str) -> str:
            text = ""
            for cell, side in zip(cells, sides, strict=True):
                text += f'<{tag} style="text-align:{side};padding:.2em .8em">{escape(cell)}</{tag}>'
            return f"<tr>{text}</tr>\n"

        body = "".join(line(row, "td") for row in self.rows)
        page = f"<table><thead>{line(self.header, 'th')}</thead><tbody>{body}</tbody></table>"
        if self.title:
            page = f"<p><b>{escape(self.title)}</b></p>{page}"
        if self.note:
            page += f"<p><small>{escape(self.note)}</small></p>"
        return page

    def _repr_html_(self) -> str:
        return self.html()

    def _sides(self) -> list[str]:
        sides = []
        for _, *cells in zip(self.header, *self.rows, strict=True):
            is_numeric = all(_NUMBER.fullmatch(cell) for cell in cells)
            sides.append("right" if is_numeric else "left")
        return sides


def _as_markdown(text: str) -> str:
    """Escape whatever Markdown would take for markup."""
    return re.sub(r"([\\|<`*\[])", r"\\\1", printable(text))
