"""Stored files and pickles, and what is particular to the container file."""

import json
import os
import pickle
import signal
import subprocess
import sys
import tracemalloc
import zipfile

import numpy as np
import pytest
import samples
from oracle import assert_same, assert_same_epoch, needs_posix, noise, run_python
from ways import contents

import sb3buf
from sb3buf import FormatError
from sb3buf.io.upgrade import VERSION


@pytest.mark.parametrize(("name", "path"), samples.stored([*samples.FILES, "unfilled"], "{}.sb3buf"))
def test_stored_files_open(name, path):
    loaded, expected = sb3buf.load(path), samples.build(name)
    assert type(loaded) is type(expected)
    dense = samples.arrays().get(name.removeprefix("array-"))
    assert_same(contents(loaded), dense[0] if dense else contents(expected))


@pytest.mark.parametrize("folder", samples.FORMATS, ids=lambda folder: folder.name)
@pytest.mark.parametrize("name", samples.PICKLES)
def test_stored_pickles_open(name, folder):
    data = (folder / f"{name}.pkl").read_bytes()
    assert folder != samples.FIXTURES or b"sb3buf." not in data, "a pickle of format 1 names only public classes"
    if name == "rollout":
        assert_same_epoch(pickle.loads(data), samples.build(name))
    else:
        assert_same(contents(pickle.loads(data)), contents(samples.build(name)))


@pytest.mark.parametrize("name", samples.SETTINGS)
def test_stored_frames_decode(name):
    frame, data = np.tile(samples.picture(3), (3, 3)), (samples.fixture(f"{name}.frame")).read_bytes()
    assert_same(sb3buf.codecs.get(samples.SETTINGS[name]).decode(data, np.empty_like(frame)), frame)


def test_a_large_plain_array_is_mapped_aligned_and_written_to_in_memory_only(tmp_path):
    dense, path = noise(np.random.default_rng(0), (900, 1, 9999)), tmp_path / "file"
    sb3buf.save(sb3buf.TrajectoryBuffer.from_arrays(dense, compression_method="plain"), path)
    saved = path.read_bytes()
    assert_same(sb3buf.load(path)[:], dense)
    tracemalloc.start()
    try:
        mapped = sb3buf.load(path, mmap=True)
        held, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert held < dense.nbytes / 10 and mapped.fields.ctypes.data % 64 == 0
    mapped.add_batch(dense[4])
    assert_same(mapped[:], dense[[*range(1, 900), 4]])
    assert path.read_bytes() == saved


def repack(source, target, change=lambda manifest: None, compression=zipfile.ZIP_STORED, level=None):
    """A copy with an edited manifest and valid checksums."""
    with zipfile.ZipFile(source) as old, zipfile.ZipFile(target, "w", compression, compresslevel=level) as new:
        manifest = json.loads(old.read("sb3buf.json"))
        change(manifest)
        for name in old.namelist():
            new.writestr(name, json.dumps(manifest) if name == "sb3buf.json" else old.read(name))
    return target


REPLAY = samples.FIXTURES / "replay.sb3buf"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda state: state.update(version=99), "format version 99.*upgrade sb3buf"),
        (lambda state: state.update(version=VERSION + 1), "upgrade sb3buf"),
        (lambda state: state.update(version=0), "not sb3buf data"),
        (lambda state: state["rewards"].update(shape=[-10, -2]), "not a shape"),
        (lambda state: state["observation_space"].update(shape=[0, 10**6, 10**6]), "exceeds the limit"),
        (lambda state: state.update(kind="os.system"), "does not know"),
        (lambda state: state["rewards"].update(shape=[10**9, 10**6]), "fits neither the manifest nor the file"),
        (lambda state: state["rewards"].update(dtype="object"), "not a dtype"),
        (lambda state: state["observation_space"].update(shape=[10**6, 10**6]), "exceeds the limit"),
        (lambda state: state["fields"].update(codec={"id": "os.system"}), "unknown codec"),
        (lambda state: state.update(pos=10), "pos 10 and buffer_size .* do not fit"),
        (lambda state: state.update(dones=state["rewards"]), "used twice"),
        (lambda state: state.pop("gamma"), "gamma"),
    ],
)
def test_a_bad_manifest_names_its_fault(change, message, tmp_path):
    with pytest.raises(FormatError, match=message):
        sb3buf.load(repack(REPLAY, tmp_path / "file", change))


def test_a_mapped_buffer_can_be_added_to_whatever_its_file_calls_frozen(tmp_path):
    path = repack(samples.fixture("trajectory.sb3buf"), tmp_path / "file", lambda it: it["ends"].update(frozen=True))
    resumed = samples.trajectory(range(14, 16), sb3buf.load(path, mmap=True))
    assert_same(contents(resumed), contents(samples.trajectory(range(16))))


@pytest.mark.parametrize("mmap", [False, True])
def test_damaged_and_foreign_files_name_their_fault(mmap, tmp_path):
    data, path = REPLAY.read_bytes(), tmp_path / "file"
    np.savez(tmp_path / "foreign.npz", a=1)
    with zipfile.ZipFile(REPLAY) as archive:
        largest = max(archive.infolist()[2:], key=lambda info: info.file_size).header_offset + 60
    extra_size = largest - 32  # that field of the member's header
    for content, message in [
        (b"", "empty"),
        (data[: len(data) // 2], "truncated"),
        (data[:-1], "truncated"),
        (data[:largest] + bytes([data[largest] ^ 1]) + data[largest + 1 :], "checksum"),
        (pickle.dumps(samples.build("replay")), "not an sb3buf file"),
        ((tmp_path / "foreign.npz").read_bytes(), "not an sb3buf file"),
        (repack(REPLAY, path, compression=zipfile.ZIP_DEFLATED).read_bytes(), "damaged"),
        (repack(REPLAY, path, compression=zipfile.ZIP_DEFLATED, level=0).read_bytes(), "repacked"),
        (data[:extra_size] + b"\xff\xff" + data[extra_size + 2 :], "does not lie uncompressed in the file"),
    ]:
        path.write_bytes(content)
        with pytest.raises(ValueError, match=f"cannot load .*file.*{message}"):
            sb3buf.load(path, mmap=mmap)


def test_a_newer_pickle_is_refused():
    array = sb3buf.CompressedArray.__new__(sb3buf.CompressedArray)
    with pytest.raises(FormatError, match="upgrade"):
        array.__setstate__({**samples.build("array-none").__getstate__(), "version": 99})


def test_the_state_of_another_kind_is_refused():
    blank = sb3buf.CompressedReplayBuffer.__new__(sb3buf.CompressedReplayBuffer)
    with pytest.raises(FormatError, match="holds a 'CompressedPrioritizedReplayBuffer', not a CompressedReplayBuffer"):
        blank.__setstate__(samples.build("prioritized").__getstate__())


SAVE_OVER = """
import resource, signal, sys, sb3buf, numpy as np
array = sb3buf.CompressedArray.from_array(np.random.default_rng(0).integers(256, size=(50, 1, 9999), dtype="u1"))
signal.signal(signal.SIGXFSZ, {handler})
resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, 200_000))
sb3buf.save(array, sys.argv[1])
"""


@pytest.mark.parametrize("fault", ["kill", "full disk"])
@needs_posix
def test_a_save_that_dies_half_way_leaves_the_earlier_file_whole(fault, tmp_path):
    path = tmp_path / "file"
    path.write_bytes(REPLAY.read_bytes())
    # A limit on file size refuses a write as a full disk does; its signal marks the moment for the kill.
    handler = "lambda *_: signal.raise_signal(signal.SIGKILL)" if fault == "kill" else "signal.SIG_IGN"
    result = subprocess.run([sys.executable, "-c", SAVE_OVER.format(handler=handler), path], capture_output=True)
    if fault == "kill":
        assert result.returncode == -signal.SIGKILL
    else:
        assert b"File too large" in result.stderr and os.listdir(tmp_path) == ["file"]
    assert path.read_bytes() == REPLAY.read_bytes()


@pytest.mark.slow
@needs_posix
def test_more_than_4_gib_saves_and_loads_and_maps_into_less_memory_than_it_takes(tmp_path):
    frame = noise(np.random.default_rng(0), (1, 2048, 2048))
    array = sb3buf.CompressedArray((1040, *frame.shape), compression_method="none")
    for row in range(1040):
        frame.reshape(-1).view(np.int32)[[0, -1]] = row
        array[row] = frame
    assert array.nbytes > 1 << 32
    try:
        sb3buf.save(array, tmp_path / "file")
        del array
        assert_same(sb3buf.load(tmp_path / "file")[-1], frame)
        script = """
            import resource, sys, psutil, sb3buf
            limit = psutil.Process().memory_info().data + (1 << 30)
            resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))
            print(*sb3buf.load(sys.argv[1], mmap=True)[[0, 500, 1039], 0].view("i4")[:, -1, -1])
        """
        assert run_python(script, tmp_path / "file").split() == ["0", "500", "1039"]
    finally:
        (tmp_path / "file").unlink(missing_ok=True)
