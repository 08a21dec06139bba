"""Every buffer agrees with stock SB3 or NumPy, whatever its limits, and whatever strikes during a call."""

import sys
from pathlib import Path

import pytest

if sys.version_info < (3, 11):
    pytest.skip("the simulation reads the exception tables of Python 3.11", allow_module_level=True)

from simulation import faults, running
from simulation.search import missing, search

from sb3buf.storage.store import Store

pytestmark = pytest.mark.slow


def test_a_round_of_runs_finds_nothing_and_meets_every_rare_event():
    assert not missing(search(0))


def test_the_files_that_faults_single_out_exist():
    """A file that was renamed would silently be struck less often."""
    names = {file.name for folder in faults.FOLDERS for file in Path(folder).rglob("*.py")}
    assert names >= {*faults.SERVE_MANY_CALLS, *faults.DEPEND_ON_FILLING}


def test_a_failure_prints_a_short_program_that_fails_again(monkeypatch):
    def commit(store, row, column, prepared, real=Store.commit):
        if row != 2:
            real(store, row, column, prepared)

    with monkeypatch.context() as broken:
        broken.setattr(Store, "commit", commit)
        with pytest.raises(AssertionError, match=r"^seed \d+ failed") as failure:
            search(0)
        program = str(failure.value).split("\n\n")[-1]
        assert 1 <= program.count("Call(") <= 3 < len(running.plan(int(str(failure.value).split()[1])))
        with pytest.raises(AssertionError):
            exec(program, {})
    exec(program, {})
