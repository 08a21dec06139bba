"""Run notebooks and store their outputs: ``python notebooks/execute.py [NOTEBOOK ...]``, by default all."""

import argparse
import time
from pathlib import Path

import nbformat
from nbclient import NotebookClient


def execute(path: Path) -> None:
    notebook = nbformat.read(path, as_version=4)
    options = {"record_timing": False, "store_widget_state": False, "coalesce_streams": True}
    NotebookClient(notebook, resources={"metadata": {"path": str(path.parent)}}, **options).execute()
    for cell in notebook.cells:
        for output in cell.get("outputs", []):
            # A widget lives in its kernel. Without this, a reopened notebook shows an error in its place.
            output.get("data", {}).pop("application/vnd.jupyter.widget-view+json", None)
    nbformat.write(notebook, path)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("notebooks", nargs="*", type=Path, default=sorted(Path(__file__).parent.glob("*.ipynb")))
    for each in parser.parse_args().notebooks:
        start = time.perf_counter()
        execute(each)
        print(f"{each.name}: {time.perf_counter() - start:.0f} s, {each.stat().st_size // 1000} kB", flush=True)
