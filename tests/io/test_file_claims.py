"""A small file cannot make load take much memory, whatever sizes it claims."""

import copy
import io
import json
import pickle
import tracemalloc
import zipfile
from contextlib import contextmanager, suppress

import numpy as np
import pytest
import samples
from gymnasium import spaces
from oracle import assert_same, box

import sb3buf
from sb3buf import FormatError

HUGE = [16_000, 16_000]


@contextmanager
def little_memory():
    tracemalloc.start()
    try:
        yield
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 16 << 20


def saved(stored):
    sb3buf.save(stored, file := io.BytesIO())
    file.seek(0)
    return file


def manifest_of(file):
    return json.loads(zipfile.ZipFile(file).read("sb3buf.json"))


def with_manifest(file, manifest):
    with zipfile.ZipFile(file) as old, zipfile.ZipFile(edited := io.BytesIO(), "w") as new:
        for name in old.namelist():
            new.writestr(name, json.dumps(manifest) if name == "sb3buf.json" else old.read(name))
    edited.seek(0)
    return edited


@pytest.mark.parametrize("claim", ["one leaf", "many leaves", "one full bound", "observation_space", "action_space"])
def test_a_space_that_the_file_does_not_hold_is_refused_at_once(claim):
    uneven = spaces.Box(0, np.array([1, 2]), dtype=np.uint8)
    if claim.endswith("space"):
        file = saved(sb3buf.CompressedReplayBuffer(4, box((40, 40)), box((2,)), "cpu"))
    else:
        file = saved(sb3buf.TrajectoryBuffer(uneven if "bound" in claim else box((40, 40)), max_length=4))
    manifest = manifest_of(file)
    if claim == "many leaves":
        file = saved(sb3buf.TrajectoryBuffer(spaces.Tuple([box((40, 40))] * 60), max_length=4))
        for _, leaf in (manifest := manifest_of(file))["space"]["spaces"]:
            leaf["shape"] = [2000, 2000]
    else:
        manifest[claim if claim.endswith("space") else "space"]["shape"] = HUGE
    with little_memory(), pytest.raises(FormatError, match="not fit"):
        sb3buf.load(with_manifest(file, manifest))


@pytest.mark.parametrize("space", [box((3000, 3000)), spaces.Box(-np.inf, 1, (1500, 1500), np.float32)])
def test_a_small_file_of_truly_large_steps_loads_in_little_memory(space):
    buffer, step = sb3buf.TrajectoryBuffer(space, max_length=2, compression_method="zstd"), np.ones_like(space.low)
    buffer.add(step)
    file = saved(buffer)
    with little_memory():
        loaded = sb3buf.load(file)
    for each in (loaded, sb3buf.load(saved(loaded)), pickle.loads(pickle.dumps(loaded))):
        assert repr(each.space) == repr(space) and step in each.space
        for name in ("low", "high", "bounded_below", "bounded_above"):
            assert np.array_equal(getattr(each.space, name), getattr(space, name))
        assert_same(each[0, 0], step)


def test_members_that_overlap_cannot_hold_more_than_the_file():
    file = saved(sb3buf.TrajectoryBuffer.from_arrays(np.ones((1, 1, 100_000), np.uint8), compression_method="plain"))
    manifest = manifest_of(file)
    (large,) = manifest["fields"]["arrays"][0]
    manifest["spare"] = [{**large, "$array": number} for number in range(100, 400)]
    with zipfile.ZipFile(edited := with_manifest(file, manifest), "a") as archive:
        for spare in manifest["spare"]:
            archive.filelist.append(copy.copy(archive.getinfo(str(large["$array"]))))
            archive.filelist[-1].filename = str(spare["$array"])
        archive.comment = b""  # so that the directory is written again
    edited.seek(0)
    with little_memory(), pytest.raises(FormatError, match="size of member 100"):
        sb3buf.load(edited)


def test_a_manifest_that_is_nested_without_end_is_refused():
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        archive.writestr("sb3buf", b"")
        archive.writestr("sb3buf.json", "[" * 100_000)
    file.seek(0)
    with pytest.raises(FormatError, match="manifest is damaged"):
        sb3buf.load(file)


def places(node):
    for key, value in node.items() if isinstance(node, dict) else enumerate(node) if isinstance(node, list) else ():
        yield node, key
        yield from places(value)


@pytest.mark.slow
@pytest.mark.parametrize("name", samples.FILES)
def test_no_number_or_shape_in_a_manifest_decides_what_load_allocates(name):
    file = saved(sb3buf.load(samples.fixture(f"{name}.sb3buf")))
    sb3buf.load(file)
    manifest = manifest_of(file)
    numbers = [(node, key) for node, key in places(manifest) if type(node[key]) is int and key != "$array"]
    shapes = [(node, key) for node, key in places(manifest) if "shape" in str(key) and "$array" not in node]
    assert numbers and shapes
    edits = [[(*place, 200_000_000)] for place in numbers] + [[(*place, HUGE)] for place in shapes]
    # Shapes that are enlarged together still agree with each other.
    for shape in {tuple(node[key]) for node, key in shapes if node[key]}:
        larger = [*shape[:-1], shape[-1] * (30_000_000 // int(np.prod(shape)))]
        edits.append([(node, key, larger) for node, key in shapes if tuple(node[key]) == shape])
    for edit in edits:
        before = [(node, key, node[key]) for node, key, _ in edit]
        for node, key, value in edit:
            node[key] = value
        with little_memory(), suppress(FormatError):
            sb3buf.load(with_manifest(file, manifest))
        for node, key, value in before:
            node[key] = value
