"""Run notebooks and store their outputs: ``python notebooks/execute.py [NOTEBOOK ...]``."""

import argparse
import os
import secrets
import time
from pathlib import Path

import nbformat
from nbclient import NotebookClient
from nbformat import NotebookNode
from nbformat.v4 import new_code_cell, new_output

NOTEBOOKS = sorted(Path(__file__).parent.glob("*.ipynb"))
PATIENCE = 1200  # seconds; a limit for a hang
WIDGET = "application/vnd.jupyter.widget-view+json"
RUN = "run the notebook from its first cell to this one"
STILL = f"*This is a still picture. To get its controls, {RUN}.*"
WITHHELD = f"*Atari's frames are not ours to store. To see this picture, {RUN}.*"


class Runner(NotebookClient):
    """A notebook and its kernel, which lives within ``with runner.setup_kernel():``."""

    def __init__(self, path: Path) -> None:
        self.notebook = nbformat.read(path, as_version=4)
        self.cells = [cell for cell in self.notebook.cells if cell.cell_type == "code"]
        super().__init__(
            nbformat.v4.new_notebook(metadata=self.notebook.metadata),
            resources={"metadata": {"path": str(path.parent)}},
            record_timing=False,
            store_widget_state=False,
            coalesce_streams=True,
            startup_timeout=PATIENCE,
            iopub_timeout=PATIENCE,
        )

    def run(self, source: str) -> list[NotebookNode]:
        """The outputs of some code. An exception in it raises CellExecutionError."""
        self.nb.cells = [new_code_cell(source)]
        return self.execute_cell(self.nb.cells[0], 0).outputs

    def outputs_to_store(self, cell: NotebookNode) -> list[NotebookNode]:
        """Run a cell. A widget dies with its kernel, so a still picture takes its place."""
        outputs = self.run(cell.source)
        if outputs and holds(outputs[-1], WIDGET):
            printed = [output for output in outputs if output.output_type == "stream"]
            still = self.run(f"display(Out[{outputs[-1].execution_count}].still())")
            return [*printed, *still, caption(STILL)]
        if "atari-picture" in tags(cell):
            return [caption(WITHHELD) if holds(it, "image/png") else it for it in outputs]
        return outputs


def holds(output: NotebookNode, kind: str) -> bool:
    return kind in output.get("data", {})


def tags(cell: NotebookNode) -> list[str]:
    return cell.metadata.get("tags", [])


def caption(text: str) -> NotebookNode:
    return new_output("display_data", {"text/markdown": text, "text/plain": text.strip("*")})


def execute(path: Path) -> None:
    runner = Runner(path)
    with runner.setup_kernel():
        for number, cell in enumerate(runner.cells, 1):
            cell.outputs, cell.execution_count = runner.outputs_to_store(cell), number
            for output in cell.outputs:
                if output.output_type == "execute_result":
                    output.execution_count = number
    nbformat.write(runner.notebook, path)


if __name__ == "__main__":
    # Without a token, Ray's first start writes one to the home folder, and says so.
    os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex())
    os.environ["SB3BUF_QUIET"] = "1"  # the notice of compiling is not for keeping
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("notebooks", nargs="*", type=Path, default=NOTEBOOKS)
    for each in parser.parse_args().notebooks:
        start = time.perf_counter()
        execute(each)
        seconds, size = time.perf_counter() - start, each.stat().st_size
        print(f"{each.name}: {seconds:.0f} s, {size // 1000} kB", flush=True)
