"""Whole numbers as people type them."""

import re
from decimal import Decimal

_COUNT = re.compile(r"([0-9]+|[0-9]{1,3}([,_ ][0-9]{2,3})*[,_ ][0-9]{3}|[0-9]+(_[0-9]+)+)((\.[0-9]+)?e[0-9]{1,2})?")


def parse_count(text: str, least: int = 1) -> int:
    """``1000000``, ``1,000,000``, ``1_000_000``, ``1e6`` or ``2.5e5``."""
    if _COUNT.fullmatch(typed := text.strip().lower()):
        count = Decimal(re.sub("[,_ ]", "", typed))
        if count >= least and count == int(count):
            return int(count)
    raise ValueError(f"{text!r} is not a whole number of at least {least}")
