"""Each notebook in a real kernel, under a reader who changes its choices, stops its training and runs cells again.

The changed choices are small ones, so that running every cell twice is quick. Then the same kernel runs the notebook as
it is written, and must give the stored outputs.
"""

import asyncio
import base64
import io
from contextlib import contextmanager

import psutil
import pytest
from nbclient.exceptions import CellExecutionError
from notebook_support import compared
from PIL import Image
from ray_support import assert_ended, ray_folder

from notebooks.execute import NOTEBOOKS, PATIENCE, WITHHELD, Runner, caption, tags

pytestmark = pytest.mark.slow

FLOATS = """
def make_env():
    space = gym.spaces.Box(0, 1, (96, 96, 1), np.float32)
    return gym.wrappers.TransformObservation(Catch(), lambda it: it.transpose(1, 2, 0) / np.float32(255), space)
STEPS, FILE = 20, "../data/recordings/my_way_home.sb3buf"
"""
DICT = """
def make_env():
    return DoomEnv("basic", "dict", resolution=(160, 120))
STEPS, FILE = 20, "../data/masks/00.png"
"""
CHANGES = {
    "01_capture": ['SCENARIO, ACTION, STEPS = "deathmatch", 0, 10'],
    "02_codecs": ['RECORDING, STEPS = "rgb", 16'],
    "03_memory_tables": ['RECORDING, FRAMES, GAMES, STEPS = "my_way_home", 32, ["Pong"], 10'],
    "04_ppo": ['SCENARIO, CODEC, TRAINING_STEPS, EPISODES = "defend_the_center", "rle", 512, 1'],
    "05_replay": ['GAME, STEPS, TRAINING_STEPS, DOOM_STEPS = "Breakout", 20, 100, 10'],
    "06_your_own_data": [FLOATS, DICT],
    "07_distributed": ['SCENARIO, GIGABITS, PACE, STEPS = "my_way_home", 0.05, 1000, 64'],
    "08_rendered_frames": ['RECORDING, GROUP = "rgb", 48'],
    "09_priorities_and_sequences": [
        'ALPHA, STATES, SCENARIO, TRAINING_STEPS, WINDOW = 1, 4, "defend_the_center", 200, 3'
    ],
}
# What must hold at the end of a notebook, where the outputs vary or are pictures.
CLAIMS = {
    "04_ppo": "trained > random + 50",
    "06_your_own_data": "{'slopes', 'auto'} < set(lab.compare(FOLDER).sizes)",  # although "careless" is registered
    "09_priorities_and_sequences": "2 * prioritized < uniform",
}

# Training says when it is under way, and cannot end before the interrupt has come, however slow that is.
UNDER_WAY = "training is under way"
HOLD_TRAINING = f"""
def _hold():
    import time
    from unittest import mock
    from stable_baselines3.common.callbacks import BaseCallback

    def on_step(self, go_on=BaseCallback.on_step):
        if self.n_calls == 10:
            print({UNDER_WAY!r}, flush=True)
        return go_on(self)

    def on_training_end(self):
        while True:
            time.sleep(0.1)

    return mock.patch.multiple(BaseCallback, on_step=on_step, on_training_end=on_training_end)

_held = _hold()
_held.start();
"""


class Reader(Runner):
    def process_message(self, msg, cell, cell_index):
        if msg["msg_type"] == "stream" and UNDER_WAY in msg["content"]["text"]:
            self._stopping = asyncio.ensure_future(self.km.interrupt_kernel())  # what the stop button calls
        return super().process_message(msg, cell, cell_index)

    def stop_during(self, cell):
        self.run(HOLD_TRAINING)
        with pytest.raises(CellExecutionError, match="KeyboardInterrupt"):
            self.run(cell.source)
        self.run("_held.stop();")

    def value(self, expression):
        return self.run(expression)[0].data["text/plain"]

    def assert_nothing_is_left_running(self):
        assert_ended(psutil.Process(self.km.provisioner.pid).children(recursive=True))
        assert "PolicyServer" not in self.value("__import__('threading').enumerate()")


@contextmanager
def reading(path):
    reader = Reader(path)
    reader.timeout = PATIENCE
    with ray_folder(), reader.setup_kernel():
        yield reader


def skip_the_training_of_04(reader):
    """In a fresh kernel, sb3buf must not be charged for the warm-up."""
    for cell in reader.cells:
        if "needs-training" not in tags(cell) and "TRAINING_STEPS, callback" not in cell.source:
            reader.run(cell.source)
    ours, stock = (int(reader.value(f"traces[{name!r}].grown[-1]")) for name in ("sb3buf", "SB3"))
    assert ours < stock - 4 * 256 * 144 * 256 / 2  # half of the rollout's raw size


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_any_cell_can_be_stopped_run_again_or_changed(path):
    with reading(path) as reader:
        if path.stem == "04_ppo":
            skip_the_training_of_04(reader)

        choices, *lesson = reader.cells
        for changes in CHANGES[path.stem]:
            reader.run(f"{choices.source}\n{changes}")
            for cell in lesson:
                first = compared(cell, reader.outputs_to_store(cell))
                assert ("training" in tags(cell)) == (".learn(" in cell.source)
                if "training" in tags(cell):
                    reader.stop_during(cell)
                    reader.assert_nothing_is_left_running()
                assert compared(cell, reader.outputs_to_store(cell)) == first, cell.source

        for cell in reader.cells:
            outputs = reader.outputs_to_store(cell)
            assert compared(cell, outputs) == compared(cell, cell.outputs), cell.source
            if "atari-picture" in tags(cell):
                assert outputs == [caption(WITHHELD)]  # so the cell did draw a picture
            if "lab.animate" in cell.source:
                assert Image.open(io.BytesIO(base64.b64decode(cell.outputs[0].data["image/png"]))).n_frames > 10
        if path.stem in CLAIMS:
            assert reader.value(f"bool({CLAIMS[path.stem]})") == "True"
        reader.assert_nothing_is_left_running()
