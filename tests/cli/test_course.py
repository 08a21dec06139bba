"""`sb3buf notebooks DIR`, and the course that it writes for someone without a clone."""

import os
import re
import subprocess
import sys
import zipfile
from pathlib import Path

import nbformat
import pytest

from sb3buf import course
from sb3buf.cli import main

ROOT = Path(__file__).parents[2]
FIRST = "notebooks/01_capture.ipynb"


def files(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def prose(path):
    if path.suffix == ".md":
        return re.sub(r"```.*?```", "", path.read_text(encoding="utf-8"), flags=re.DOTALL)
    return "\n".join(cell.source for cell in nbformat.read(path, as_version=4).cells if cell.cell_type == "markdown")


@pytest.fixture
def release(monkeypatch):
    """Stands for installing a release that ships these files."""
    return lambda **texts: monkeypatch.setattr(course, "_shipped", lambda: {k: v.encode() for k, v in texts.items()})


def test_it_writes_every_notebook_and_recipe_and_every_link_leads_to_a_file(tmp_path, capsys):
    folder = tmp_path / "my course" / "é"
    assert main(["notebooks", str(folder)]) == 0
    written = files(folder)
    assert f"Wrote {len(written) - 1} files" in capsys.readouterr().out
    for path in [*ROOT.glob("notebooks/*.ipynb"), *ROOT.glob("recipes/*.py")]:
        assert written[path.relative_to(ROOT).as_posix()] == path.read_bytes()
    pages = [*folder.rglob("*.md"), *folder.rglob("*.ipynb")]
    links = [page.parent / link for page in pages for link in re.findall(r"\]\((?!\w+:)([^)#]+)", prose(page))]
    assert len(links) > 100
    assert not [link for link in links if not link.is_file()], "ship these too: see sb3buf/course.py"


def test_the_plain_reader_of_the_format_imports_where_it_is_written(tmp_path):
    course.write_course(tmp_path)
    done = subprocess.run([sys.executable, "-E", "-c", "import reference"], cwd=tmp_path / "tests", capture_output=True)
    assert done.returncode == 0, done.stderr.decode()


def test_nbval_finds_a_clone_s_notebooks_without_the_developers_plugins():
    command = [sys.executable, "-m", "pytest", "-p", "no:xdist", "--nbval", "--collect-only", "-q", "notebooks"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True)
    assert done.returncode == 0 and b"01_capture" in done.stdout, (done.stdout + done.stderr).decode()


def test_a_second_run_keeps_what_was_changed_and_restores_what_was_deleted(tmp_path, capsys):
    (tmp_path / "README.md").write_text("the reader's own project")
    course.write_course(tmp_path)
    (tmp_path / FIRST).write_text("my notes")
    before = files(tmp_path)
    (tmp_path / "docs/arguments.md").unlink()
    assert main(["notebooks", str(tmp_path)]) == 0
    assert files(tmp_path) == before and before["README.md"] == b"the reader's own project"
    output = capsys.readouterr().out
    assert "Wrote 1 file to" in output and re.findall(r"^  (.*)", output, re.MULTILINE) == [FIRST, "README.md"]


def test_a_new_release_updates_only_the_files_that_are_as_an_old_one_wrote_them(tmp_path, release):
    release(read="1", changed="1", undone="1")
    course.write_course(tmp_path)
    for name in ("changed", "undone"):
        (tmp_path / name).write_text("mine")
    release(read="2", changed="2", undone="2", new="2")
    assert course.write_course(tmp_path) == (["read", "new"], ["changed", "undone"])
    (tmp_path / "undone").write_text("1")
    assert course.write_course(tmp_path) == (["undone"], ["changed"])
    assert [(tmp_path / name).read_text() for name in ("read", "changed", "undone", "new")] == ["2", "mine", "2", "2"]


@pytest.mark.parametrize("record", [b"", b"[1]", b"7", b"\xff"])
def test_with_a_damaged_record_every_file_that_differs_is_kept(tmp_path, release, record):
    release(page="1")
    course.write_course(tmp_path)
    next(tmp_path.glob(".*")).write_bytes(record)
    release(page="2")
    assert course.write_course(tmp_path) == ([], ["page"]) and (tmp_path / "page").read_text() == "1"


def test_links_and_folders_in_a_file_s_place_are_kept(tmp_path, release):
    release(linked="1")
    course.write_course(folder := tmp_path / "course")
    (folder / "linked").rename(tmp_path / "moved")
    (folder / "linked").symlink_to(tmp_path / "moved")
    (folder / "dangling").symlink_to(tmp_path / "absent")
    (folder / "folder").mkdir()
    release(linked="2", dangling="2", folder="2")
    assert course.write_course(folder) == ([], ["linked", "dangling", "folder"])
    assert (tmp_path / "moved").read_text() == "1" and not (tmp_path / "absent").exists()


@pytest.mark.parametrize("name", ["course", "course/docs"])
def test_a_file_in_a_folder_s_place_stops_it_before_anything_is_written(tmp_path, capsys, name):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("mine")
    assert main(["notebooks", str(tmp_path / "course")]) == 1
    assert f"{tmp_path / name} must be a folder" in capsys.readouterr().err
    assert files(tmp_path) == {name: b"mine"}


def test_a_full_disk_leaves_whole_files_that_a_later_release_still_updates(tmp_path, release, monkeypatch):
    def second_fails(source, target, replace=os.replace):
        if Path(target).name == "second":
            raise OSError("No space left on device")
        replace(source, target)

    release(first="1", second="1")
    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(os, "replace", second_fails)
        course.write_course(tmp_path)
    assert set(files(tmp_path)) == {"first", ".sb3buf-notebooks.json"}
    release(first="2", second="2")
    assert course.write_course(tmp_path) == (["first", "second"], [])


@pytest.mark.slow
def test_a_wheel_writes_the_same_course_and_nbval_passes_there(tmp_path):
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=ROOT, check=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(site := tmp_path / "site")

    def python(*arguments):
        environment = {**os.environ, "PYTHONPATH": str(site)}  # which comes before the checkout's install
        done = subprocess.run([sys.executable, *arguments], cwd=tmp_path, env=environment, capture_output=True)
        assert done.returncode == 0, (done.stdout + done.stderr).decode()
        return done.stdout.decode()

    assert python("-c", "import sb3buf.hub; print(sb3buf.hub.data_folder())").startswith(str(site))
    python("-m", "sb3buf.cli", "notebooks", "from wheel")
    course.write_course(tmp_path / "from checkout")
    assert files(tmp_path / "from wheel") == files(tmp_path / "from checkout")

    # This one opens shipped files by their paths.
    assert " passed" in python("-m", "pytest", "--nbval", "from wheel/notebooks/06_your_own_data.ipynb")
