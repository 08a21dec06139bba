"""decode_on="gpu". numba reads NUMBA_ENABLE_CUDASIM once, so gpu_cases.py runs in a process of its own."""

import re
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch as th
from oracle import ACTIONS, assert_same_samples, box, run_python, sprites, transition
from packaging.requirements import Requirement
from stable_baselines3 import PPO
from stable_baselines3.common.buffers import ReplayBuffer
from toys import Masks

import sb3buf

needs_extra = pytest.mark.skipif(not find_spec("numba_cuda"), reason="needs the cuda extra")
FRAMES = sprites(np.random.default_rng(0), 9, (24, 28))


def run_cases(simulated):
    code = "import sys, pytest; sys.exit(pytest.main(['-q', '--tb=short', '-p', 'no:cacheprovider', sys.argv[1]]))"
    printed = run_python(code, Path(__file__).with_name("gpu_cases.py"), NUMBA_ENABLE_CUDASIM=simulated, timeout=1500)
    assert " passed" in printed


def filled(buffer):
    for number in range(8):
        buffer.add(*transition(FRAMES[number][None], FRAMES[number + 1][None], 1))
    return buffer


@needs_extra
@pytest.mark.slow
def test_the_cases_in_the_simulator():
    run_cases("1")


@needs_extra
@pytest.mark.gpu
@pytest.mark.skipif(not th.cuda.is_available(), reason="needs a CUDA device")
def test_the_cases_on_a_gpu():
    run_cases("0")


@needs_extra
@pytest.mark.slow
def test_every_kernel_compiles_to_ptx_with_its_stores_and_without_floats(monkeypatch):
    from sb3buf.gpu._decoder import KERNELS
    from sb3buf.gpu._runtime import argument_types, cuda
    from sb3buf.gpu._transfer import copy_rows
    from sb3buf.gpu.support import CODECS

    # numba asks the driver for this when a kernel calls a device function.
    monkeypatch.setattr("numba.cuda.dispatcher.get_current_device", lambda: SimpleNamespace(compute_capability=(7, 5)))
    assert KERNELS.keys() == CODECS
    for kernel in (copy_rows, *KERNELS.values()):
        ptx, _ = cuda.compile_ptx(kernel, argument_types(kernel), cc=(7, 5))
        assert ".entry" in ptx and "st.global" in ptx
        assert not re.search(r"\.f(32|64)", ptx), "numba has made a float of signed and unsigned integers"
        # The simulator cannot show that a compiler has dropped stores. Only a frame's last step stores two bytes.
        assert kernel is copy_rows or "st.global.u16" in ptx


@needs_extra
@pytest.mark.slow
def test_the_benchmark_runs_without_the_other_extras():
    code = """
        import runpy, sys
        sys.modules.update(dict.fromkeys(["ale_py", "cv2", "matplotlib", "pandas", "ray", "sb3_contrib", "vizdoom"]))
        sys.path.insert(0, sys.argv[1])
        sys.setswitchinterval(1e-4)  # the simulator polls its threads
        sys.argv[1] = "gpu"
        runpy.run_module("benchmarks", run_name="__main__")
    """
    printed = run_python(code, Path(__file__).parents[2], NUMBA_ENABLE_CUDASIM="1")
    assert "Stock ÷ device" in printed and len(re.findall(r"\| +1 \|.*× \|$", printed, re.MULTILINE)) == 4


def test_without_a_cuda_device_it_warns_and_the_host_decodes():
    with pytest.warns(RuntimeWarning, match="needs a CUDA device"):
        ours = sb3buf.CompressedReplayBuffer(8, box(FRAMES.shape[1:]), ACTIONS, "cpu", decode_on="gpu")
    assert_same_samples(filled(ours), filled(ReplayBuffer(8, ours.observation_space, ACTIONS, "cpu")))
    assert (ours.decode_on, ours.memory_report().device_bytes) == ("gpu", 0)


def test_a_model_that_decodes_on_a_gpu_opens_without_one(tmp_path):
    with pytest.warns(RuntimeWarning, match="needs a CUDA device"):
        sb3buf.compress(PPO("MlpPolicy", Masks(), n_steps=8, batch_size=8, device="cpu"), decode_on="gpu").save(
            tmp_path / "model"
        )
        model = PPO.load(tmp_path / "model", Masks(), device="cpu")
    assert model.learn(8).rollout_buffer.decode_on == "gpu"


def test_an_unknown_place_is_refused():
    with pytest.raises(ValueError, match="decode_on must be 'cpu' or 'gpu', not 'cuda'"):
        sb3buf.TrajectoryBuffer(FRAMES[0], decode_on="cuda")


@pytest.mark.parametrize(
    ("name", "broken", "working"), [("numpy", "2.5.0", "2.4.6"), ("cuda-bindings", "13.0.3", "13.5.1")]
)
def test_the_extra_excludes_versions_that_break_numba_cuda(name, broken, working):
    project = pytest.importorskip("tomllib").loads((Path(__file__).parents[2] / "pyproject.toml").read_text())
    extra = map(Requirement, project["project"]["optional-dependencies"]["cuda"])
    (allowed,) = (it.specifier for it in extra if it.name == name and (not it.marker or it.marker.evaluate()))
    assert broken not in allowed and working in allowed


def test_a_missing_extra_is_named():
    code = """
        import sys, numpy, sb3buf
        sys.modules["numba_cuda"] = None
        try:
            sb3buf.TrajectoryBuffer(numpy.zeros(3), decode_on="gpu")
        except ModuleNotFoundError as error:
            print(error)
    """
    assert 'pip install "sb3buf[cuda]"' in run_python(code, NUMBA_ENABLE_CUDASIM="1")
