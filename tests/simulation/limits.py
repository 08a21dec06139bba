"""The library's internal limits, drawn so small that what is rare in real use comes every few steps."""

import zlib
from types import SimpleNamespace
from unittest.mock import patch

from sb3buf.buffers.sb3 import _torch_threads
from sb3buf.codecs import groups as bounds
from sb3buf.codecs import matches, planes, selection, tiles, transforms
from sb3buf.io import checksums, container, packs, snapshots
from sb3buf.storage import (
    _threads,
    ahead,
    budget,
    decoder,
    groups,
    housekeeping,
    inputs,
    references,
    store,
    streams,
    writer,
)

# For each constant, the modules that hold it, and the values that it may take besides its real one.
CHOICES = {
    "_SMALLEST_TAIL": ([streams], [1, 16, 100]),
    "_USUAL_SEAL": ([streams], [1, 64, 500]),
    "SEGMENTS_PER_STREAM": ([streams, references], [2, 8]),
    "_FEWEST_ROWS_TO_SWEEP": ([references], [1, 2]),
    "_GROWTH_TO_COMPACT": ([housekeeping], [0, 1]),
    "_SPARSE_SHARE": ([housekeeping], [0.95]),
    "_TOLERATED_WASTE": ([housekeeping], [0, 0.01]),
    "_MOST_NARROW_FRAMES": ([housekeeping], [30]),
    "_MOST_PIPELINES": ([housekeeping], [1, 3]),
    "_FEW_ROWS": ([writer], [0]),
    "_SHORT_STEPS": ([housekeeping], [3, 4]),
    "_RUN": ([housekeeping], [1, 3]),
    "_LONG_STEPS": ([housekeeping], [4, 9]),
    "_FIRST_LONG_TRIAL": ([selection], [1, 10]),
    "_RAREST_LONG_TRIALS": ([selection], [20, 100]),
    "FEWEST_LONG_FRAMES": ([selection], [2]),
    "TICK": ([store, groups, housekeeping, selection], [1, 4, 8]),
    "_RAREST_REVIEWS": ([selection], [(2, 4), (16, 16)]),
    "_INCUMBENT_WEIGHT": ([selection], [1.0, 1.5]),
    "_TO_JOIN": ([bounds], [0.3, 0.8, 1.1]),
    "_TO_CHANGE": ([bounds], [9]),
    "_LONGEST_GAP": ([groups], [2, 5]),
    "_RAREST_TRIALS": ([groups], [2, 5]),
    "_MOST_GROUPINGS": ([groups], [1, 2]),
    "_MOST_BYTES_TO_MOVE": ([groups], [0]),
    "_MOST_ENTRIES": ([transforms], [4, 9, 30]),
    "_LONGEST_IDLE": ([writer], [1, 2, 5]),
    "_KEYFRAME_INTERVAL": ([tiles], [1, 2, 5]),
    "_LARGEST_CONTEXT": ([planes], [0, 2000]),
    "_KEYS": ([matches], [0, 2]),
    "_PLACES": ([matches], [0, 3000]),
    "_THREADED_BYTES": ([decoder, groups], [1]),
    "_TEAM_BYTES": ([decoder], [1]),
    "_FEWEST_BYTES": ([ahead], [1]),
    "_PIECE_BYTES": ([decoder, groups, inputs], [1, 5000]),
    "CHUNK": ([checksums], [512]),
    "_SMALLEST_MAPPED": ([container], [512]),
    "_FEWEST_ZEROS": ([container], [1]),
    "_PLAIN_CHUNK": ([snapshots], [300, 2000]),
    "_LEAST_USE": ([snapshots], [0, 0.9]),
    "_SMALLEST_PACK": ([packs], [500, 3000, 20000]),
    "_TAILS_BESIDE_DISK": ([streams], [100]),
    "_TAIL_BESIDE_DISK": ([streams], [1]),
    "_QUIET_READS": ([decoder], [1]),
}
# These take the value that another has drawn, by a rule of their own.
FOLLOWERS = {
    "_RUN": [
        (housekeeping, "_MOST_BYTES_TO_REWRITE", lambda rows: rows << 17),
        (housekeeping, "_MOST_SLOTS_TO_CHECK", lambda rows: 4 * rows),
    ],
    "_MOST_GROUPINGS": [(budget, "MOST_EFFORT", int)],
    "_PIECE_BYTES": [(decoder, "_PYTHON_PIECE_BYTES", int), (decoder, "_LONGEST_PIECE", lambda size: min(size, 3))],
}


def draw(random):
    limits = {name: values[random.integers(len(values))] for name, (_, values) in CHOICES.items()}
    limits = {name: value for name, value in limits.items() if random.random() < 0.8}
    limits["arbitrary bounds"] = bool(random.random() < 0.7)
    return limits | {"threads": int(random.choice([1, 1, 1, 3])), "frames of tiles": int(random.choice([1, 2, 5, 50]))}


def arbitrary_bounds(frames, *_):
    """Any groups are lossless. These change far more often than a trial's would, and cost no trial."""
    channels = frames.shape[1]
    choices = [(0, channels), (0, 1, channels), (0, channels - 1, channels), (0, 1, channels - 1, channels)]
    return tuple(sorted(set(choices[zlib.crc32(frames.tobytes()) % len(choices)])))


def patches(limits):
    yield patch.object(bounds, "_FEWEST_PIXELS", 1)
    if limits["arbitrary bounds"]:
        yield patch.object(groups, "best_bounds", arbitrary_bounds)
    for name, (modules, _) in CHOICES.items():
        if name in limits:
            yield from (patch.object(module, name, limits[name]) for module in modules)
            for module, follower, rule in FOLLOWERS.get(name, []):
                yield patch.object(module, follower, rule(limits[name]))
    yield patch.object(_threads, "THREADS", limits["threads"])
    yield patch.object(_torch_threads, "th", SimpleNamespace(get_num_threads=lambda: limits["threads"]))
    yield patch.object(ahead, "_left_a_core", lambda *_: True)
    yield patch.object(_threads, "in_background", lambda work: work())

    def run_tiles(encoder, *arguments, run=tiles._TileEncoder.run):
        """A dictionary must have room for one frame and its backdrop, so its limit depends on the frames."""
        count = len(encoder._corners)
        tiles._LARGEST_DICTIONARY = 16 * (1 + limits["frames of tiles"] * (count + count // 8 + 1))
        return run(encoder, *arguments)

    yield patch.object(tiles, "_LARGEST_DICTIONARY", None)
    yield patch.object(tiles._TileEncoder, "run", run_tiles)
