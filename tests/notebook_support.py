"""What the tests of the notebooks share."""

import re

from notebooks.execute import tags

# What depends on the machine, and what stands in for it when outputs are compared.
_MASKS = {
    r"[\d,.]+ µs": "TIME",
    r"(?<=\|) +| +(?=\|)": "",  # a table's padding follows the digits of its timings
    r"-{3,}": "---",  # and its rule follows its padding
    r"available +[\d,.]+ [KMGT]?i?B": "available MEMORY",
    r"(?<=B  )(fits|does not fit)|(?<=B\|)(yes|no)(?=\|)": "VERDICT",
}


def masked(text):
    for pattern, replacement in _MASKS.items():
        text = re.sub(pattern, replacement, text)
    return text


def compared(cell, outputs):
    """Each output's kinds and text. Of a cell tagged ``varies``, such as a trained agent's score, only the kinds."""
    lines = []
    for output in outputs:
        lines.append(output.get("name") or " ".join(sorted(output.data)))
        if "varies" not in tags(cell):
            lines += masked(output.get("text") or output.data["text/plain"]).splitlines()
    return lines
