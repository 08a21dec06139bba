"""The README's table of mask sizes, measured again from data/."""

from pathlib import Path

import numpy as np
import pytest

from sb3buf import CompressedArray, hub, lab
from sb3buf.lab._masks import _ROWS

README = Path(__file__).parents[1] / "README.md"
UNITS = {"B": 1, "KiB": 2**10, "MiB": 2**20, "GiB": 2**30}
ROUNDING = 0.005  # of three significant figures
LIBRARY_VERSIONS = {"gzip": 0.1, "zstd": 0.05, "lz4": 0.05}
GZIP_STRIDE = 4  # gzip is slow, and a quarter of the steps gives its size well within that slack
ADVICE = "paste the output of `sb3buf table --recording` into README.md"


def parse(markdown):
    header, _, *rows = [[it.strip() for it in line.split("|")[1:-1]] for line in markdown.splitlines() if "|" in line]
    return {row[0]: dict(zip(header, row, strict=True)) for row in rows}


def size(frames, how, stride):
    if not isinstance(how, dict):
        return len(frames) * frames.frame_bytes * np.dtype(how).itemsize
    steps = np.arange(0, frames.steps, stride)
    array = CompressedArray((len(steps), frames.envs, *frames.shape), frames.dtype, **how)
    for rows in np.array_split(np.arange(len(steps)), 64):
        for row, items in zip(rows.tolist(), frames.read(steps[rows]), strict=True):
            array[row] = items
    return stride * array.nbytes


def test_the_masks_table_has_not_drifted():
    _, start, rest = README.read_text(encoding="utf-8").partition("<!-- masks-table -->")
    block, end, _ = rest.partition("<!-- /masks-table -->")
    assert start and end, "README.md has no masks table between its markers"
    stated, frames = parse(block), lab.open_frames(hub.load_recording("masks"))
    assert list(stated) == list(_ROWS), ADVICE
    for name, (how, published) in _ROWS.items():
        number, unit = stated[name]["Size"].split()
        tolerance = ROUNDING + sum(slack for library, slack in LIBRARY_VERSIONS.items() if name.startswith(library))
        measured = size(frames, how, stride=GZIP_STRIDE if name.startswith("gzip") else 1)
        assert float(number) * UNITS[unit] == pytest.approx(measured, rel=tolerance), f"{name}: {ADVICE}"
        assert stated[name]["sb3-extra-buffers 0.1"] == published, ADVICE
