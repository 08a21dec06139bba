"""Numbers and tables as Markdown that also reads well in a terminal."""

from collections.abc import Iterable, Sequence

MISSING = "–"


def number(value: float | None) -> str:
    """Three significant digits or the whole number, whichever is longer."""
    if value is None:
        return MISSING
    return f"{value:,.{0 if abs(value) >= 100 else 1 if abs(value) >= 10 else 2}f}"


def times(ratio: float) -> str:
    return f"{ratio:.2g}×" if abs(ratio) < 0.1 else f"{number(ratio)}×"


def microseconds(seconds: float) -> str:
    return number(seconds * 1e6)


def megabytes(size: float) -> str:
    return f"{number(size / 1e6)} MB"


def table(head: Sequence[str], rows: Iterable[Sequence[str]], text_columns: int = 1) -> str:
    """The first ``text_columns`` are aligned left, and the rest right."""
    lines = [head, *rows]
    widths = [max(3, *map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * (width - 1) + ("-" if i < text_columns else ":") for i, width in enumerate(widths)])
    align = [str.ljust if i < text_columns else str.rjust for i in range(len(widths))]
    return "\n".join(
        "| " + " | ".join(pad(cell, width) for pad, cell, width in zip(align, line, widths, strict=True)) + " |"
        for line in lines
    )
