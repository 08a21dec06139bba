"""What a buffer of any size would hold, from a sample of frames that goes through a real store."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from sb3buf.codecs.options import resolve_keys
from sb3buf.estimates import extrapolate
from sb3buf.lab._frames import Frames
from sb3buf.storage.fields import Fields
from sb3buf.storage.usage import tail_slack

_STRETCH = 128  # steps in a row, since codecs draw on earlier frames
# A sample ends at the first of these. The time to encode goes by the bytes that come out as well as those that go in.
_MOST_FRAMES, _MOST_RAW, _MOST_WRITTEN = 16_384, 640 << 20, 8 << 20
_FEWEST_STEPS = 16
_ROWS = 1 << 14  # enough for segments of their usual size


class Forecast(NamedTuple):
    """In bytes. Frames are counted once each, however they are stacked."""

    envs: int  # in the sample
    written: list[int]  # after each of its steps, from 0
    shared: int  # tables and workspaces
    kept: int  # a frame of an env's newest item, which stays uncompressed
    slack: float  # of an env's open segment
    reference: int  # an entry of the index
    codec: str

    def held(self, rows: int, envs: int, stack: int, columns: int) -> float:
        """:param columns: 2 for a buffer that has ``next_obs``, or else 1."""
        records = extrapolate(self.written, (rows + columns - 1) * envs / self.envs)
        for_each_env = stack * self.kept + min(self.slack, records / envs) + rows * columns * self.reference
        return float(self.shared + records + envs * for_each_env)


def forecast(source: Frames, convert: Callable[[np.ndarray], np.ndarray]) -> Forecast | None:
    """None for items so short that a buffer keeps them plain.

    :param convert: turns one step of the source, (envs, *shape), into one frame of each env.
    """
    first = convert(source.read(np.array([0]))[0])
    fields = Fields({None: (first.shape[1:], first.dtype)}, (_ROWS, source.envs, 1), resolve_keys(), None)
    if not fields.stores:
        return None
    store, written = fields.stores[None], [0]
    most = min(_MOST_FRAMES // source.envs, _MOST_RAW // first.nbytes)
    for row, step in enumerate(_spread(source.steps)[: max(most, _FEWEST_STEPS)]):
        fields.commit(row, fields.prepare({None: convert(source.read(np.array([step]))[0])}))
        written.append(store.written)
        if store.written > _MOST_WRITTEN and row + 1 >= _FEWEST_STEPS:
            break
    assert store._pipeline
    kept, slack = store._pipeline.shared.nbytes, tail_slack(store)
    shared = max(store.nbytes - store.index_bytes - store.written - slack - source.envs * kept, 0)
    index = store.index_bytes // (_ROWS * source.envs)
    return Forecast(source.envs, written, shared, kept, slack / source.envs, index, store.describe())


def _spread(steps: int) -> np.ndarray:
    """Every step, in stretches that are shuffled, so that any first part stands for the whole."""
    stretches = np.array_split(np.arange(steps), max(steps // _STRETCH, 1))
    return np.concatenate([stretches[it] for it in np.random.default_rng(0).permutation(len(stretches))])
