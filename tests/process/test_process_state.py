"""We leave the process as we found it: whatever belongs to the whole of it is the same after each thing that we do."""

import importlib
import logging
import multiprocessing
import os
import pickle
import pkgutil
import random
import signal
import sys
import threading
import warnings
from contextlib import suppress

import matplotlib
import numpy as np
import psutil
import pytest
import torch as th
from oracle import ACTIONS, box, needs_posix, run_python, sprites, transition
from stable_baselines3 import DQN, PPO
from toys import Pixels

CHANGES = "os.chdir", "os.putenv", "os.unsetenv", "resource.setrlimit", "sys.settrace", "sys.setprofile"
OTHERS = "numba", "sb3_contrib", "matplotlib.pyplot", "ipywidgets", "websockets.sync.server", "tqdm.auto"
SKIPPED = "__main__", "sb3buf.gpu."  # they run a program, or need a device


def process_state():
    mask = os.umask(0o22)
    os.umask(mask)
    process = psutil.Process()
    # One filter is ours, for something untrue that SB3 says of our own classes. It can match nothing else.
    filters = [entry for entry in warnings.filters if "`Compressed" not in getattr(entry[1], "pattern", "")]
    return {
        "working folder": os.getcwd(),
        **{f"the variable {name}": value for name, value in os.environ.items()},
        "umask": mask,
        "signal handlers": [signal.getsignal(number) for number in signal.valid_signals()],
        "blocked signals": signal.pthread_sigmask(signal.SIG_BLOCK, []),
        "warnings": (filters, warnings.showwarning, warnings.formatwarning),
        "logging": (logging.root.level, list(logging.root.handlers)),
        "interpreter": (list(sys.path), sys.excepthook, sys.stdout, sys.stderr, sys.getswitchinterval()),
        "start method": multiprocessing.get_start_method(allow_none=True),
        "NumPy's settings": (np.geterr(), np.get_printoptions()),
        "torch's settings": (th.get_num_threads(), th.get_default_dtype(), th.is_grad_enabled()),
        "matplotlib's settings": {name: value for name, value in dict.items(matplotlib.rcParams) if name != "backend"},
        "threads that keep it alive": [thread for thread in threading.enumerate() if not thread.daemon],
        "children": process.children(),
        "open files": process.open_files(),
        "generators": pickle.dumps((random.getstate(), np.random.get_state(), th.get_rng_state().numpy())),
    }


def import_everything(folder):
    import sb3buf

    for module in pkgutil.walk_packages(sb3buf.__path__, "sb3buf."):
        if not any(part in module.name for part in SKIPPED):
            with suppress(ImportError):  # it needs Ray
                importlib.import_module(module.name)


def use_arrays(folder):
    import sb3buf

    frames = sprites(np.random.default_rng(0), 200, (150, 150))[:, None]
    for method in ("auto", "zstd"):
        array = sb3buf.CompressedArray.from_array(frames, compression_method=method, directory=folder)
        array[3][0] += 1
        assert array.sum() > frames.sum()  # enough for the helper threads
        sb3buf.save(array, os.path.join(folder, method), incremental=method == "auto")
        pickle.loads(pickle.dumps(sb3buf.load(os.path.join(folder, method), mmap=True)))


def use_a_recording(folder):
    import sb3buf

    frames = sprites(np.random.default_rng(0), 40, (30, 30))[:, None]
    recording = sb3buf.TrajectoryBuffer.from_arrays({"frame": frames}, done=np.arange(40)[:, None] % 8 == 7)
    recording.sample(4, 2)
    list(sb3buf.TrajectoryBuffer.join([recording, recording]).episodes())


def fill_and_convert(folder):
    import sb3buf

    frames = sprites(np.random.default_rng(0), 41, (30, 30))[:, None, None]
    buffer = sb3buf.CompressedPrioritizedReplayBuffer(30, box((1, 30, 30)), ACTIONS, "cpu")
    for step in range(40):
        buffer.add(*transition(frames[step], frames[step + 1], 1))
    sb3buf.compress(buffer, compression_method="zstd").memory_report()


def train(folder):
    import sb3buf

    model = sb3buf.compressed(DQN)("MlpPolicy", Pixels(), buffer_size=50, learning_starts=5, n_steps=2, device="cpu")
    model.learn(20).save_replay_buffer(os.path.join(folder, "replay"))
    model.load_replay_buffer(os.path.join(folder, "replay"))
    sb3buf.compress(PPO("MlpPolicy", Pixels(), n_steps=8, batch_size=8, n_epochs=1, device="cpu")).learn(8)


def fork(folder):
    if not (child := os.fork()):
        os._exit(0)
    os.waitpid(child, 0)


def check_everything(folder):
    """Run in a new process, since importing is among the things that we do. What others' imports do is theirs."""
    sys.modules["ray"] = None  # which takes long to import
    for name in OTHERS:
        importlib.import_module(name)
    DQN("MlpPolicy", Pixels(), buffer_size=50, learning_starts=5, device="cpu").learn(20)
    assert "sb3buf" not in sys.modules
    th.set_num_threads(3)
    for work in (import_everything, use_arrays, use_a_recording, fill_and_convert, train, fork):
        before = process_state()
        changes = []  # other threads would see these, even if they were undone
        sys.addaudithook(
            lambda event, arguments, seen=changes: event in CHANGES and seen.append((event, arguments[:1]))
        )
        work(folder)
        after = process_state()
        if work is train:  # SB3 draws from them, and test_training.py compares the results
            after["generators"] = before["generators"]
        differences = [name for name in before | after if before.get(name) != after.get(name)]
        assert not differences and not changes, f"{work.__name__}: {differences}, {changes}"


@needs_posix
@pytest.mark.slow
def test_nothing_that_we_do_changes_what_belongs_to_the_whole_process(tmp_path):
    script = "import sys, test_process_state; test_process_state.check_everything(sys.argv[1])"
    run_python(script, tmp_path, SB3BUF_THREADS="2")
