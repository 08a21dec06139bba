"""A spawned process reads the files of a mapped buffer or of a directory, and gets no copy of their frames."""

import gc
import os
import pickle
import shutil

import numpy as np
import pytest
from oracle import assert_same, needs_posix
from torch.utils.data import ConcatDataset, DataLoader, default_collate, get_worker_info
from ways import spawning

import sb3buf

FRAMES = np.random.default_rng(0).integers(256, size=(120, 256, 256), dtype=np.uint8)
OFFSETS = {"image": [0], "time": [0]}


def recording(frames=FRAMES, **options):
    arrays = {"image": frames, "time": np.arange(len(frames))}
    return sb3buf.TrajectoryBuffer.from_arrays(arrays, env_axis=False, compression_method="lz4-block", **options)


def on_disk(kind, folder):
    if kind == "directory":
        return recording(directory=folder / "frames")
    sb3buf.save(recording(), folder / kind, incremental=kind == "snapshot")
    return sb3buf.load(folder / kind, mmap=True)


def files_in(folder):
    return sorted(it for it in folder.rglob("*") if it.is_file())


def with_disk_bytes(samples):
    reports = [it._buffer.memory_report() for it in get_worker_info().dataset.datasets]
    return default_collate(samples), [it.disk_bytes for it in reports]


@pytest.mark.slow
def test_a_spawned_worker_reads_the_same_files_and_leaves_them_alone(tmp_path):
    buffers = [on_disk(kind, tmp_path) for kind in ("file", "snapshot", "directory")]
    dataset, files = ConcatDataset(it.as_dataset(offsets=OFFSETS) for it in buffers), files_in(tmp_path)
    loader = DataLoader(dataset, 120, num_workers=1, collate_fn=with_disk_bytes, multiprocessing_context="spawn")
    batches, disk_bytes = zip(*loader, strict=True)
    assert_same([it["image"][:, 0].numpy() for it in batches], [FRAMES] * 3)
    assert disk_bytes[0] == [it.memory_report().disk_bytes for it in buffers] and min(disk_bytes[0]) > FRAMES.nbytes / 2
    assert files_in(tmp_path) == files


@pytest.mark.parametrize("kind", ["file", "snapshot", "directory"])
def test_only_the_pickle_for_a_new_process_depends_on_the_files(kind, tmp_path):
    dataset = on_disk(kind, tmp_path).as_dataset(offsets=OFFSETS)
    with spawning():
        assert len(pickle.dumps(dataset)) < FRAMES.nbytes / 2
    ordinary = pickle.dumps(dataset)
    del dataset
    shutil.rmtree(tmp_path)
    assert_same(pickle.loads(ordinary)[:]["image"][:, 0], FRAMES)


def test_a_directory_keeps_its_files_until_the_process_has_gone(tmp_path):
    buffer = on_disk("directory", tmp_path)
    packs = list(tmp_path.rglob("*.pack"))
    with spawning() as process:
        sent = pickle.dumps(buffer)
    for time, frame in enumerate(np.concatenate([~FRAMES] * 2)):
        buffer.add({"image": frame, "time": time})
    assert_same(pickle.loads(sent)[:, 0]["image"], FRAMES)
    del process
    gc.collect()
    assert packs and not any(it.exists() for it in packs)


@needs_posix
def test_a_file_that_was_saved_over_is_never_taken_for_the_mapped_one(tmp_path):
    buffer = on_disk("file", tmp_path)
    with spawning():
        before = pickle.dumps(buffer)
        sb3buf.save(recording(~FRAMES), tmp_path / "file")
        replaced = pickle.dumps(buffer)
        with pytest.raises(sb3buf.FormatError, match="replaced or truncated"):
            pickle.loads(before)
        os.remove(tmp_path / "file")
        deleted = pickle.dumps(buffer)
    for sent in (replaced, deleted):
        assert_same(pickle.loads(sent)[:, 0]["image"], FRAMES)
