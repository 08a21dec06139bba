"""`python -m benchmarks` is the one command for every section."""

import math
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks import measure
from sb3buf.storage import ahead


def run(*arguments):
    command = [sys.executable, "-m", "benchmarks", *arguments]
    return subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)


def test_a_shrunken_section_gives_its_table_and_writes_no_page():
    done = run("windows", "--shrink", "100")
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("| no ") == 2
    assert "Wrote the pages" not in done.stdout


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["disks"], "unknown name 'disks'"),
        (["disk", "--only", "ours"], "do not apply to the section disk"),
        (["training", "--against", "HEAD"], "--against applies to"),
        (["peers", "--against", "nowhere"], "no revision 'nowhere'"),
        (["--shrink", "0"], "must be positive"),
    ],
)
def test_an_option_that_would_be_ignored_is_refused(arguments, cause):
    done = run(*arguments)
    assert done.returncode == 2
    assert cause in done.stderr


def test_sampling_is_timed_without_the_look_ahead(monkeypatch):
    monkeypatch.setattr(ahead, "_SHORTEST_PAUSE", 0)  # raises if the benchmark's switch has been renamed
    measure._stop_looking_ahead()
    assert math.inf == ahead._SHORTEST_PAUSE
