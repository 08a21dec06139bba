"""Numbers and names as people type and read them. The command line uses these too, so this imports nothing heavy."""

import re
from decimal import Decimal

# Digits, perhaps in groups, and perhaps an exponent. "1,5" and "1.000" are left out: countries read them differently.
_COUNT = re.compile(r"([0-9]+|[0-9]{1,3}([,_ ][0-9]{2,3})*[,_ ][0-9]{3}|[0-9]+(_[0-9]+)+)((\.[0-9]+)?e[0-9]{1,2})?")


def parse_count(text: str, least: int = 1) -> int:
    """Read a whole number that is typed as ``1000000``, ``1,000,000``, ``1_000_000``, ``1e6`` or ``2.5e5``."""
    typed = text.strip().lower()
    if _COUNT.fullmatch(typed):
        count = Decimal(re.sub("[,_ ]", "", typed))
        if count >= least and count == int(count):
            return int(count)
    raise ValueError(f"{text!r} is not a whole number of at least {least}")


def check_index(name: str, index: int, count: int) -> None:
    """Refuse a number that is not that of one of ``count`` things."""
    if not 0 <= index < count:
        raise ValueError(f"{name} must be from 0 to {count - 1}, not {index}")


def printable(text: str) -> str:
    """Spell out control characters. Names come from files, and must not break a line or steer a terminal."""
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in text)


def counted(count: int, noun: str) -> str:
    """A count with its noun, such as ``1 frame`` or ``1,000 frames``."""
    if count == 1:
        return f"1 {noun}"
    return f"{count:,} {noun}s"


def format_ratio(ratio: float) -> str:
    if ratio >= 100:
        return f"{ratio:,.0f}×"
    return f"{ratio:.1f}×"


def format_time(seconds: float) -> str:
    return f"{seconds * 1e6:,.1f} µs"
