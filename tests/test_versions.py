"""The ranges in pyproject.toml agree with the versions that are tested, and the release has one number."""

import re
from pathlib import Path

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.version import Version

import sb3buf

ROOT = Path(__file__).parents[1]
RANGES = {
    it.name: it for it in map(Requirement, re.findall(r'"([\w\[\]-]+>=[^"]+)"', (ROOT / "pyproject.toml").read_text()))
}


def pins(name):
    return {key: Version(it) for key, it in re.findall(r"^([\w-]+)==([\w.]+)", (ROOT / name).read_text(), re.MULTILINE)}


def test_the_oldest_pins_are_the_lower_bounds():
    oldest = pins("constraints-oldest.txt")
    unpinned = {"cuda-bindings", "hatchling", "ipywidgets", "jupyterlab", "matplotlib", "nbval", "numba-cuda", "ray"}
    assert set(RANGES) - set(oldest) == unpinned
    for name in set(RANGES) & set(oldest):
        (lowest,) = (Version(it.version) for it in RANGES[name].specifier if it.operator == ">=")
        assert (oldest[name].major, oldest[name].minor) == (lowest.major, lowest.minor), name


def test_ray_is_held_to_the_tested_series():
    (specifier,) = set(re.findall(r'"ray\[rllib\]([^";]+)', (ROOT / "pyproject.toml").read_text()))
    tested, allowed = pins("constraints.txt")["ray"], SpecifierSet(specifier)
    assert [f"{tested.major}.{tested.minor + step}" in allowed for step in (-1, 0, 1)] == [False, True, False]


def test_the_package_the_project_and_the_citation_name_one_version():
    assert f'\nversion = "{sb3buf.__version__}"\n' in (ROOT / "pyproject.toml").read_text()
    assert f"\nversion: {sb3buf.__version__}\n" in (ROOT / "CITATION.cff").read_text()
