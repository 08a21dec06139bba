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
        self.rows = [[str(cell) for cell in row] for row in rows]
        for row in self.rows:
            if len(row) != len(header):
                raise ValueError(f"the header has {len(header)} columns, but the row {row} has {len(row)}")
        self.note = note
        self.sizes = dict(sizes or {})
        self.decode_seconds = dict(decode_seconds or {})
        self.title = str(title)

    def __repr__(self) -> str:
        lines = [list(map(_as_markdown, row)) for row in (self.header, *self.rows)]
        header, rule, *rows = self._laid_out(lines, "pipe").splitlines()
        # The rule gets spaces, as in the manual's tables: |:---|---:| becomes | -- | -: |.
        rule = re.sub(r"[:-]-(-*[:-])", r" \1 ", rule)
        table = "\n".join([header, rule, *rows])
        return f"{_as_markdown(self.title)}\n\n{table}\n\n{_as_markdown(self.note)}".strip()

    def html(self) -> str:
        """The table as a notebook shows it, with its title and its note."""
        page = self._laid_out([self.header, *self.rows], "html")
        # tabulate names no side for a column of text, which Jupyter would then set to the right.
        page = re.sub("<(t[dh])>", r'<\1 style="text-align: left;">', page)
        if self.title:
            page = f"<p><b>{escape(self.title)}</b></p>{page}"
        if self.note:
            page += f"<p><small>{escape(self.note)}</small></p>"
        return page

    _repr_html_ = html

    def _laid_out(self, lines: list[list[str]], form: str) -> str:
        sides = []
        for _, *cells in zip(self.header, *self.rows, strict=True):
            is_numeric = all(_NUMBER.fullmatch(cell) for cell in cells)
            sides.append("right" if is_numeric else "left")
        return tabulate(lines, "firstrow", form, colalign=sides, disable_numparse=True)


def _as_markdown(text: str) -> str:
    """Escape whatever Markdown would take for markup."""
    return re.sub(r"([\\|<`*\[])", r"\\\1", printable(text))
