"""First use: the notice, the cache of kernels wherever it lies, and `sb3buf warmup`."""

import os
import re
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import numba
import pytest
from oracle import run_python

from sb3buf._kernels import cache

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
HOST_SOURCES = [it for it in (ROOT / "sb3buf").rglob("*.py") if it.parent.name != "gpu"]
KERNELS = """
    from _mine import OWN
    from sb3buf._kernels import jit, tables

    @jit.kernel
    def constants():
        return tables.PADDING + OWN

    @jit.kernel
    def doubled(number):
        return 2 * number
"""
USE = "import mine; print(mine.constants(), mine.doubled(4), len(mine.doubled.stats.cache_hits))"
COMPILED, LOADED = "108 8 0\n", "108 8 1\n"
# Root may write anywhere, unless it gives that right up.
HUMBLE = ["setpriv", "--bounding-set=-dac_override", "--inh-caps=-dac_override"] * (os.geteuid() == 0)


@pytest.fixture
def image(tmp_path):
    """A copy of the package with an empty cache, two quick kernels, and the home folder."""
    image = tmp_path / "image"
    shutil.copytree(ROOT / "sb3buf", image / "sb3buf", ignore=shutil.ignore_patterns("__pycache__"))
    (image / "mine.py").write_text(textwrap.dedent(KERNELS))
    (image / "_mine.py").write_text("OWN = 100\n")
    yield image
    allow_writing(image, True)


def allow_writing(folder, allowed):
    subprocess.run(["chmod", "-R", "u+w" if allowed else "a-w", folder], check=True)


def start(image, code=USE, **variables):
    home = {"HOME": image, "XDG_CACHE_HOME": image / "cache", "NUMBA_CACHE_DIR": "", "SB3BUF_QUIET": ""}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    command = [*HUMBLE, sys.executable, "-B", "-c", textwrap.dedent(code)]
    return subprocess.Popen(command, cwd=image, env=os.environ | home | variables, **pipes)


def run(*arguments, **variables):
    return start(*arguments, **variables).communicate()


def test_the_first_process_says_once_that_it_compiles_and_the_second_says_nothing(image):
    out, err = run(image)
    assert out == COMPILED and err.count("\n") == 1 and "compiling kernels" in err
    assert run(image) == (LOADED, "")


def test_a_notebook_gets_the_notice_as_plain_output_and_not_in_red(image):
    code = """
        from jupyter_client.manager import run_kernel

        def show(message):
            if message["msg_type"] == "stream":
                for line in message["content"]["text"].splitlines():
                    print(message["content"]["name"], line[:25])

        with run_kernel() as kernel:
            kernel.execute_interactive("import mine; mine.constants(); mine.doubled(4)", output_hook=show, timeout=300)
    """
    pytest.importorskip("ipykernel")
    assert run(image, code)[0] == "stdout sb3buf: compiling kernels\n"


def test_a_script_that_only_imports_ipykernel_keeps_its_output_clean(image):
    pytest.importorskip("ipykernel")
    assert run(image, "import ipykernel.iostream; " + USE)[0] == COMPILED


def test_the_notice_can_be_turned_off(image):
    assert run(image, SB3BUF_QUIET="1") == (COMPILED, "")


@pytest.mark.parametrize("folder", ["", "chosen"])
def test_a_cache_that_has_become_read_only_is_used(folder, image):
    assert run(image, NUMBA_CACHE_DIR=folder)[0] == COMPILED
    assert [it.relative_to(image).parts[0] for it in image.rglob("*.nbc")] == [folder or "__pycache__"] * 2
    allow_writing(image, False)
    assert run(image, NUMBA_CACHE_DIR=folder) == (LOADED, "")


def test_what_a_read_only_cache_lacks_goes_to_the_users_folder(image, tmp_path):
    run(image, "import mine; mine.constants()")
    allow_writing(image, False)
    assert [run(image, XDG_CACHE_HOME=tmp_path / "cache")[0] for _ in range(2)] == [COMPILED, LOADED]
    assert ["doubled" in it.name for it in (tmp_path / "cache").rglob("*.nbc")] == [True]


def test_without_any_cache_there_is_one_warning_and_warmup_fails(image):
    allow_writing(image, False)
    out, err = run(image, PYTHONWARNINGS="always")
    assert out == COMPILED and err.count("RuntimeWarning") == 1 and "NUMBA_CACHE_DIR" in err
    out, err = run(image, "from sb3buf.cli import main; print(main(['warmup']))")
    assert out == "1\n" and "NUMBA_CACHE_DIR" in err


@pytest.mark.parametrize("kind", ["nbi", "nbc"])
def test_a_damaged_file_is_compiled_again_and_replaced(kind, image):
    run(image)
    for path in image.rglob(f"*.{kind}"):
        path.write_bytes(path.read_bytes()[:40])
    assert [run(image)[0] for _ in range(2)] == [COMPILED, LOADED]


def test_editing_a_source_that_a_kernel_draws_on_compiles_it_again(image):
    run(image)
    with open(image / "sb3buf/_kernels/tables.py", "a") as tables:
        tables.write("PADDING = 16\n")
    assert run(image)[0] == "116 8 0\n"
    (image / "_mine.py").write_text("OWN = 200\n")
    assert run(image)[0] == "216 8 0\n"


def test_a_module_that_is_reloaded_after_an_edit_gets_new_code(image):
    code = """
        import importlib, pathlib, mine
        print(mine.doubled(4))
        source = pathlib.Path("mine.py")
        source.write_text(source.read_text().replace("2 * number", "20 * number"))
        print(importlib.reload(mine).doubled(4))
    """
    assert run(image, code)[0] == "8\n80\n"


def test_a_full_cache_folder_gives_the_warning(image):
    code = """
        import errno, numba.core.caching as caching, mine
        def save(file, *arguments, real=caching.IndexDataCacheFile.save):
            if "__pycache__" in file._cache_path:
                raise OSError(errno.ENOSPC, "No space left on device")
            real(file, *arguments)
        caching.IndexDataCacheFile.save = save
        print(mine.doubled(4))
    """
    out, err = run(image, code)
    assert out == "8\n" and "NUMBA_CACHE_DIR" in err


def test_checked_and_unchecked_code_are_kept_apart(image):
    assert [run(image, NUMBA_BOUNDSCHECK=flag)[0] for flag in "011"] == [COMPILED, COMPILED, LOADED]


def test_eight_processes_start_together_on_an_empty_cache_and_none_spoils_anothers_code(image):
    code = """
        import sys, numpy as np, mine
        print("ready", flush=True)
        print(*(mine.doubled(np.dtype(kind).type(3)) for kind in input().split()))
        print(len(mine.doubled.stats.cache_hits))
    """
    kinds = ["i1", "u1", "i2", "u2", "i4", "u4", "f4", "f8"]
    processes = [start(image, code) for _ in kinds]
    assert [it.stdout.readline() for it in processes] == ["ready\n"] * 8
    for process, kind in zip(processes, kinds, strict=True):
        print(kind, file=process.stdin, flush=True)
    assert [it.communicate()[0].split() for it in processes] == [["6", "0"]] * 6 + [["6.0", "0"]] * 2
    assert start(image, code).communicate(" ".join(kinds))[0].split() == ["ready", *"666666", "6.0", "6.0", "8"]


def test_warmup_reaches_every_kernel_and_leaves_buffers_nothing_to_compile(tmp_path):
    code = """
        import sys, every_use
        from sb3buf import cli

        assert cli.main(["warmup"]) == 0
        print(len(every_use.kernels()), [it.__name__ for it in every_use.kernels() if not it.signatures])
        warmed = every_use.variants()
        for use in every_use.USES:
            use(sys.argv[1])
        print(sorted(every_use.variants() - warmed))
    """
    declared = sum(len(re.findall("^@kernel$", it.read_text(encoding="utf-8"), re.M)) for it in HOST_SOURCES)
    assert run_python(code, tmp_path).splitlines()[1:] == [f"{declared} []", "[]"]


@pytest.mark.skipif(numba.version_info.short > cache._NEWEST_TESTED, reason="this numba starts its compiler")
def test_cached_kernels_run_without_the_compiler():
    script = """
        import sys, numpy as np, samples
        for name, (dense, _) in samples.arrays().items():
            assert np.array_equal(samples.build("array-" + name)[:], dense)
        print("numba.np.linalg" in sys.modules)
    """
    run_python(script)  # fills the cache
    assert run_python(script).split() == ["False"]
