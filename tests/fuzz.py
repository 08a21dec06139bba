"""Mutates encoded frames and files (keeping their checksums valid), and reads them back.

Anything but a result or a FormatError is a failure. For a longer run than the test's:
NUMBA_BOUNDSCHECK=1 python tests/fuzz.py ROUNDS SEED
"""

import json
import resource
import sys
import tempfile
import warnings
import zipfile
from collections import Counter
from pathlib import Path

import numba
import numpy as np
import psutil
import samples
from oracle import blobs

import sb3buf

ODD_VALUES = [
    -1,
    0,
    1,
    2,
    3,
    7,
    64,
    2**31,
    2**63,
    10**30,
    0.5,
    None,
    True,
    "",
    "last",
    "wide",
    "tiles",
    "edges",
    "rle",
    "float64",
    "uint8",
    [],
    [0],
    [1, 1],
    [2**40],
    {},
]


def mutate(random, data):
    data = bytearray(data)
    for _ in range(random.integers(1, 4) if data else 0):
        # Entries lie at a segment's end, and headers at a frame's start.
        at = int(len(data) * random.choice([random.random(), random.beta(0.3, 0.3) * 0.999]))
        width = random.choice([1, 1, 2, 4, 16])
        patch = [bytes([data[at] ^ 1 << random.integers(8)]), random.bytes(width), b"\xff" * width, bytes(width)]
        patch = patch[random.integers(4)][: len(data) - at]
        data[at : at + len(patch)] = patch
    return bytes(data)


def mutate_tree(random, node):
    keys = list(node) if isinstance(node, dict) else range(len(node))
    key = keys[random.integers(len(keys))]
    if isinstance(node[key], dict | list) and node[key] and random.random() < 0.9:
        mutate_tree(random, node[key])
    elif random.random() < 0.1:
        del node[key]
    else:
        node[key] = ODD_VALUES[random.integers(len(ODD_VALUES))]


def frames(random, rounds):
    for setting in samples.SETTINGS.values():
        codec = sb3buf.codecs.get(setting)
        masks = blobs(random, (40, 70)), blobs(random, (130, 300)), blobs(random, (30, 31)) / np.float32(9)
        for frame in (*masks, samples.scroller(1)[0]):
            data = codec.encode(frame)
            for _ in range(rounds):
                mutant = mutate(random, data)[: random.choice([len(data)] * 4 + [random.integers(len(data))])]
                yield lambda: codec.decode(mutant, np.empty_like(frame))  # noqa: B023


def read_all(path, mmap):
    loaded = sb3buf.load(path, mmap=mmap)
    if hasattr(loaded, "observations"):
        arrays = loaded.next_observations
        [array[:] for array in (arrays.values() if isinstance(arrays, dict) else [arrays])]
        loaded._fields.gather(*[np.arange(loaded.rewards.size)] * 2)
    elif isinstance(loaded, sb3buf.TrajectoryBuffer):
        loaded.gather(loaded.indices())  # a mutant's envs may hold different numbers of steps
        if loaded.alpha is not None and len(windows := loaded.indices(2)):
            loaded.update_priorities(windows[:1], [1])
            loaded.sample(4, 2)
    else:
        loaded[:]


def files(random, rounds, path):
    for name in samples.FILES:
        original = samples.fixture(f"{name}.sb3buf")
        with zipfile.ZipFile(original) as archive:
            members = {member: archive.read(member) for member in archive.namelist()}
        for _ in range(rounds):
            choice, mutant = random.random(), dict(members)
            if choice < 0.3:
                manifest = json.loads(members["sb3buf.json"])
                mutate_tree(random, manifest)
                mutant["sb3buf.json"] = json.dumps(manifest)
            else:
                member = random.choice(list(members)[2:])
                mutant[member] = mutate(random, members[member])
            path.unlink(missing_ok=True)
            with zipfile.ZipFile(path, "w") as archive:
                for member, data in mutant.items():
                    archive.writestr(member, data)
            if choice > 0.9:
                path.write_bytes(mutate(random, original.read_bytes()))
            yield lambda: read_all(path, mmap=random.random() < 0.3)


def main(rounds, seed):
    assert numba.config.BOUNDSCHECK, "run with NUMBA_BOUNDSCHECK=1"
    warnings.simplefilter("ignore")
    read_all(samples.FIXTURES / "replay.sb3buf", mmap=False)  # loads torch, before memory is limited
    limit = psutil.Process().memory_info().data + (2 << 30)
    resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))
    random, outcomes = np.random.default_rng(seed), Counter()
    with tempfile.TemporaryDirectory() as folder:
        for kind, cases in [("frames", frames(random, rounds)), ("files", files(random, rounds, Path(folder, "f")))]:
            for attempt in cases:
                try:
                    attempt()
                    outcomes[f"{kind} read"] += 1
                except sb3buf.FormatError:
                    outcomes[f"{kind} refused"] += 1
    print(json.dumps(outcomes))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
