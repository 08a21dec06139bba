import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from oracle import run_python

ROOT = Path(__file__).parents[2]


def test_the_store_loads_neither_torch_nor_sb3_nor_the_distributed_package(tmp_path):
    script = """
        import sys, numpy as np, sb3buf
        buffer = sb3buf.TrajectoryBuffer(np.zeros((40, 40), np.uint8), alpha=0.6)
        buffer.add(np.ones((40, 40), np.uint8))
        buffer.update_priorities([0], [2])
        sb3buf.save(buffer, sys.argv[1])
        print(sb3buf.load(sys.argv[1]).sample(2).sum())
        print(*{"torch", "stable_baselines3", "ray", "sb3buf.distributed"} & set(sys.modules))
    """
    assert run_python(script, tmp_path / "file").split() == ["3200"]


@pytest.mark.slow
def test_torchs_thread_count_stays_and_every_start_method_works_after_use(tmp_path):
    (tmp_path / "main.py").write_text("""
import multiprocessing, numpy as np, sb3buf

def checksum(array):
    array[0] = array[1]
    return int(array[np.arange(200) % 20 + 1].sum())  # large enough for threads

def report(array, results):
    results.put(checksum(array))

if __name__ == "__main__":
    import torch
    torch.set_num_threads(1)
    frames = (np.indices((21, 2, 144, 256)).sum(axis=0) // 40).astype(np.uint8)
    array = sb3buf.CompressedArray.from_array(frames)
    assert checksum(array) == 10 * frames[1:].sum()
    for method in ("fork", "forkserver", "spawn"):
        context = multiprocessing.get_context(method)
        results = context.Queue()
        child = context.Process(target=report, args=(array, results), daemon=True)
        child.start()
        print(results.get(timeout=120) == checksum(array))
    print(torch.get_num_threads())
""")
    script = "import runpy, sys; runpy.run_path(sys.argv[1], run_name='__main__')"
    assert run_python(script, tmp_path / "main.py", SB3BUF_THREADS="2").split() == ["True"] * 3 + ["1"]


@pytest.mark.slow
def test_works_where_no_cache_folder_is_writable(tmp_path):
    # Permissions do not bind root, but nobody can make a folder where a file is.
    shutil.copytree(ROOT / "sb3buf", tmp_path / "sb3buf", ignore=shutil.ignore_patterns("__pycache__"))
    for folder in [tmp_path, *(init.parent for init in tmp_path.rglob("__init__.py"))]:
        (folder / "__pycache__").touch()
    script = """
        import sys
        sys.path.insert(0, sys.argv[1])
        import numpy as np, sb3buf
        rle = sb3buf.codecs.get("rle")
        print(sb3buf.__file__.startswith(sys.argv[1]), rle.decode(rle.encode(np.ones(9)), np.empty(9)).sum())
    """
    nowhere = str(tmp_path / "__pycache__")
    assert run_python(script, tmp_path, HOME=nowhere, XDG_CACHE_HOME=nowhere, NUMBA_CACHE_DIR="").split() == [
        "True",
        "9.0",
    ]
    assert not list(tmp_path.rglob("*.nbi"))


@pytest.mark.slow
def test_the_wheel_holds_the_command_and_the_hub(tmp_path):
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=ROOT, check=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")
    assert "sb3buf = sb3buf.cli:main" in next(tmp_path.glob("site/*.dist-info/entry_points.txt")).read_text()
    assert (tmp_path / "site" / "sb3buf" / "py.typed").is_file()
    stubs = [{it.relative_to(root) for it in root.glob("sb3buf/**/*.pyi")} for root in (ROOT, tmp_path / "site")]
    assert stubs[0] == stubs[1] != set()  # lazy_loader reads them
    script = """
        import os, sys
        os.chdir(sys.argv[1])
        sys.path.insert(0, sys.argv[1])
        import sb3buf.cli, sb3buf.hub
        print(sb3buf.hub.__file__.startswith(sys.argv[1]), len(sb3buf.hub.load_recording("masks")))
    """
    assert run_python(script, tmp_path / "site").split() == ["True", "4096"]
