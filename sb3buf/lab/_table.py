"""A table that prints as Markdown and shows as HTML."""

import html
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

_NUMBER = re.compile(r"-?[\d,.]+(×|%| (B|[KMGT]i?B|µs))?|–")


class Table:
    """Rows of text under a header. Columns of numbers are set to the right.

    ``sizes`` (bytes) and ``decode_seconds`` (for one frame) hold the measurements behind the text, by row.
    ``title`` says what was measured. It stands above the table, and above a chart of it.
    """

    def __init__(
        self,
        header: Sequence[str],
        rows: Iterable[Sequence[Any]],
        note: str = "",
        sizes: Mapping[str, float] | None = None,
        decode_seconds: Mapping[str, float] | None = None,
        title: str = "",
    ) -> None:
        self.header, self.note, self.title = [str(cell) for cell in header], note, str(title)
        self.rows = [[str(cell) for cell in row] for row in rows]
        self.sizes, self.decode_seconds = dict(sizes or {}), dict(decode_seconds or {})
        for row in self.rows:
            if len(row) != len(self.header):
                raise ValueError(f"the header has {len(self.header)} columns, but the row {row} has {len(row)}")

    def __repr__(self) -> str:
        lines = [[_markdown(cell) for cell in row] for row in (self.header, *self.rows)]
        columns = [
            (max(3, *map(len, cells)), right)
            for cells, right in zip(zip(*lines, strict=True), self._numeric(), strict=True)
        ]
        lines.insert(1, ["-" * (width - 1) + (":" if right else "-") for width, right in columns])
        padded = (
            [f"{cell:{'>' if right else '<'}{width}}" for cell, (width, right) in zip(line, columns, strict=True)]
            for line in lines
        )
        text = "\n".join(f"| {' | '.join(cells)} |" for cells in padded)
        return "\n\n".join(filter(None, [_markdown(self.title), text, _markdown(self.note)]))

    def _repr_html_(self) -> str:
        sides = ["right" if right else "left" for right in self._numeric()]

        def line(cells: list[str], tag: str) -> str:
            inner = (
                f'<{tag} style="text-align:{side};padding:.2em .8em">{html.escape(cell)}</{tag}>'
                for cell, side in zip(cells, sides, strict=True)
            )
            return f"<tr>{''.join(inner)}</tr>\n"

        body = "".join(line(row, "td") for row in self.rows)
        note = f"<p><small>{html.escape(self.note)}</small></p>" if self.note else ""
        title = f"<p><b>{html.escape(self.title)}</b></p>" if self.title else ""
        return f"{title}<table><thead>{line(self.header, 'th')}</thead><tbody>{body}</tbody></table>{note}"

    def _numeric(self) -> list[bool]:
        return [all(_NUMBER.fullmatch(row[column]) for row in self.rows) for column in range(len(self.header))]


def _markdown(text: str) -> str:
    return re.sub(r"([\\|<`*\[])", r"\\\1", printable(text))


def printable(text: str) -> str:
    """Names come from files, and must not break a line or steer a terminal."""
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in text)


def format_ratio(ratio: float) -> str:
    return f"{ratio:,.0f}×" if ratio >= 100 else f"{ratio:.1f}×"


def format_time(seconds: float) -> str:
    return f"{seconds * 1e6:,.1f} µs"
