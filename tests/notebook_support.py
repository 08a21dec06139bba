"""A reader of a notebook, in a real kernel."""

import asyncio
import json
import re
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest
from nbclient.exceptions import CellExecutionError
from nbval.plugin import get_sanitize_patterns
from notebook_flow import flows
from ray_support import assert_ended, ray_folder

from notebooks.execute import PATIENCE, Runner

_RULES = get_sanitize_patterns((Path(__file__).parents[1] / "notebooks" / "nbval.cfg").read_text(encoding="ascii"))

# Training says when it is under way, and cannot end before the interrupt has come, however slow that is.
_UNDER_WAY = "training is under way"
_HOLD_TRAINING = f"""
def _hold():
    import time
    from unittest import mock
    from stable_baselines3.common.callbacks import BaseCallback

    def on_step(self, go_on=BaseCallback.on_step):
        if self.n_calls == 10:
            print({_UNDER_WAY!r}, flush=True)
        return go_on(self)

    def on_training_end(self):
        while True:
            time.sleep(0.1)

    return mock.patch.multiple(BaseCallback, on_step=on_step, on_training_end=on_training_end)

_held = _hold()
_held.start();
"""


class Code(str):
    """A choice that is written into the first cell as it stands, without quotes."""

    __repr__ = str.__str__


def sanitized(text):
    """As nbval compares it."""
    for pattern, replacement in _RULES:
        text = re.sub(pattern, replacement, text)
    return text


def text_of(outputs):
    return "\n".join(output.get("text") or output.data["text/plain"] for output in outputs)


def compared(outputs):
    """The kinds of each output, and their text."""
    return [output.get("name") or sorted(output.data) for output in outputs], sanitized(text_of(outputs))


def numbers(text):
    return [float(it.replace(",", "")) for it in re.findall(r"(?<![\w.])-?\d[\d,]*(?:\.\d+)?", text)]


def rows(text):
    """The other cells of a Markdown table's rows, by the first."""
    _, _, *body = [[it.strip() for it in line.split("|")[1:-1]] for line in text.splitlines() if line[:1] == "|"]
    return {name: cells for name, *cells in body}


class Reader(Runner):
    """Changes choices and code, and then runs just the cells that this affects, each when it is first needed."""

    def __init__(self, path):
        super().__init__(path)
        self.timeout = PATIENCE
        self._written = [cell.source for cell in self.cells]
        self._choices = {}
        self._outputs = {}  # by the number of each cell that is up to date

    def choose(self, edits=(), **choices):
        """Take the notebook as it is written, but for these choices, and these pairs of old and new code."""
        sources = list(self._written)
        for old, new in edits:
            (number,) = (number for number, source in enumerate(sources) if old in source)
            sources[number] = sources[number].replace(old, new)
        first = flows(sources)[0]
        assert set(choices) <= first.results | first.functions
        sources[0] += "".join(f"\n{name} = {value!r}" for name, value in choices.items())

        changed = {name for name in {*choices, *self._choices} if choices.get(name) != self._choices.get(name)}
        for number, (cell, source, flow) in enumerate(zip(self.cells, sources, flows(sources), strict=True)):
            if number and (source != cell.source or flow.reads & changed or number not in self._outputs):
                changed |= flow.results | flow.functions
                self._outputs.pop(number, None)
            cell.source = source
        self._choices, self._outputs[0] = choices, self.run(sources[0])

    def cell(self, words):
        (found,) = (cell for cell in self.cells if words in cell.source)
        return found

    def outputs(self, cell):
        """Its outputs, after running the imports and those cells above it that it needs."""
        number = self.cells.index(cell)
        if number not in self._outputs:
            *above, flow = flows([it.source for it in self.cells])[: number + 1]
            makers = {name: at for at, it in enumerate(above) for name in it.results | it.functions}
            for at in sorted({1, *(makers[name] for name in flow.reads & set(makers))} - {number}):
                self.outputs(self.cells[at])
            self.run_alone(cell)
        return self._outputs[number]

    def run_alone(self, cell):
        """Run it whatever the state of the others. A reader must see no warning."""
        outputs = self._outputs[self.cells.index(cell)] = self.outputs_to_store(cell)
        assert not [output.text for output in outputs if output.get("name") == "stderr"], cell.source
        return outputs

    def run_all(self):
        for cell in self.cells:
            self.outputs(cell)

    def text(self, words):
        """What the one cell with these words in its code shows."""
        return text_of(self.outputs(self.cell(words)))

    def value(self, expression):
        code = f"print(__import__('json').dumps({expression}, default=lambda it: it.tolist()))"
        return json.loads(text_of(self.run(code)))

    def process_message(self, msg, cell, cell_index):
        if msg["msg_type"] == "stream" and _UNDER_WAY in msg["content"]["text"]:
            self._stopping = asyncio.ensure_future(self.km.interrupt_kernel())  # what the stop button calls
        return super().process_message(msg, cell, cell_index)

    def stop_during(self, cell):
        self.run(_HOLD_TRAINING)
        with pytest.raises(CellExecutionError, match="KeyboardInterrupt"):
            self.run(cell.source)
        self.run("_held.stop();")
        self._outputs.pop(self.cells.index(cell), None)
        self.assert_nothing_is_left_running()

    def assert_nothing_is_left_running(self):
        assert_ended([it for it in psutil.Process(self.km.provisioner.pid).children(True) if not _is_pythons(it)])
        assert "PolicyServer" not in self.value("str(__import__('threading').enumerate())")


def _is_pythons(process):
    """From Python 3.14, even a progress bar's lock starts this helper, which ends with the kernel."""
    with suppress(psutil.Error):
        return sys.version_info >= (3, 14) and "multiprocessing.resource_tracker" in " ".join(process.cmdline())


@contextmanager
def reading(path):
    reader = Reader(path)
    with ray_folder(), reader.setup_kernel():
        yield reader
        reader.assert_nothing_is_left_running()
