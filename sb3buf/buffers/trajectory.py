"""TrajectoryBuffer: the store for any nest of named arrays, without SB3."""

import operator
from collections.abc import Iterator, Mapping
from itertools import pairwise
from numbers import Integral
from typing import TYPE_CHECKING, Any

import numpy as np
from gymnasium import spaces
from numpy.typing import ArrayLike

from sb3buf.buffers.decoding import ChoosesDecoder, DecodeOn
from sb3buf.buffers.nests import flatten, unflatten
from sb3buf.buffers.samplers import Ring, WindowSampler
from sb3buf.buffers.spaces import items_of, space_from_example, space_from_state, space_state
from sb3buf.codecs.options import Dtypes, Method, resolve_keys
from sb3buf.io.states import stored_array
from sb3buf.storage import FormatError
from sb3buf.storage.fields import Fields, subscripts
from sb3buf.storage.indexing import select
from sb3buf.storage.inputs import as_numbers, fit_batch
from sb3buf.storage.report import MemoryReport

if TYPE_CHECKING:
    from torch.utils.data import Dataset

_END_FIELDS = "done", "terminated", "truncated"


class TrajectoryBuffer(ChoosesDecoder):
    """The last ``max_length`` steps of each of ``batch_size`` envs.

    A step is an array, or a nest of dicts and tuples of arrays. It ends an episode when ``done`` is passed
    with it, or else when one of its own scalar fields ``done``, ``terminated`` or ``truncated`` is true.

    :param spec: a Gymnasium space, or one example step without a batch axis.
    :param seed: for :meth:`sample`, which uses no other generator.

    The other arguments are those of :class:`CompressedArray`.
    """

    _kind = "TrajectoryBuffer"
    _own_attributes = "space", "_fields", "_ring", "_sampler"

    def __init__(
        self,
        spec: Any,
        batch_size: int = 1,
        max_length: int = 1000,
        *,
        seed: int | None = None,
        compression_method: Method = "auto",
        compression_kwargs: Mapping[str, Any] | None = None,
        decompression_kwargs: Mapping[str, Any] | None = None,
        dtypes: Dtypes = None,
        auto_slice: bool = False,
        max_bytes: int | None = None,
        decode_on: DecodeOn = "cpu",
    ) -> None:
        _check_positive(batch_size=batch_size, max_length=max_length)
        self.space: spaces.Space = space_from_example(spec)
        items, options = items_of(self.space), resolve_keys(compression_method, compression_kwargs, dtypes, auto_slice)
        space_state(self.space)  # refuse now a key that could not be saved later
        self._fields = Fields(items, (int(max_length), int(batch_size), 1), options, max_bytes)
        self._ring, self._sampler = Ring(np.zeros((max_length, batch_size), np.bool_)), WindowSampler(seed)
        self.decode_on = decode_on

    @property
    def batch_size(self) -> int:
        return self._fields.envs

    @property
    def max_length(self) -> int:
        return self._fields.rows

    @property
    def fields(self) -> Any:
        """The nest of (max_length, batch_size, ...) arrays themselves: in time order until the ring wraps."""
        return unflatten(self._fields.arrays[0], self.space)

    @property
    def nbytes(self) -> int:
        return self._fields.nbytes + self._ring.ends.nbytes

    def memory_report(self) -> MemoryReport:
        """Stored and uncompressed bytes, their ratio and the codec, for each field."""
        return self._fields.report(len(self))

    def __len__(self) -> int:
        """The steps held for each env."""
        return len(self._ring)

    def __repr__(self) -> str:
        return f"<TrajectoryBuffer of {self.batch_size} envs × {len(self):,} of {self.max_length:,} steps>"

    def add_batch(self, step: Any, done: ArrayLike | None = None) -> None:
        """Add one step of every env, each array with a leading axis of ``batch_size``; or raise and add nothing."""
        row, ring = self._fields.conform(flatten(step, self.space), "step"), self._ring
        if done is None:
            ends = np.any([row[key].ravel() for key in _END_FIELDS if key in row and row[key].size == ring.envs], 0)
        else:
            ends = fit_batch(as_numbers(done, "done"), self.batch_size, (), "done")
        with self._fields.lock:
            self._fields.write(ring.added % ring.rows, row)
            ring.ends[ring.added % ring.rows], ring.added = ends, ring.added + 1

    def add(self, step: Any, done: bool | None = None) -> None:
        """Add one step, without a batch axis, to a buffer of one env."""
        if self.batch_size != 1:
            key, value = next(iter(flatten(step, self.space).items()))
            wanted = (self.batch_size, *self._fields.items[key][0])
            raise ValueError(
                f"add takes the step of a lone env, but batch_size is {self.batch_size}: step{subscripts(key)} has "
                f"shape {np.shape(value)}; stack the envs' steps to {wanted} and call add_batch"
            )
        self.add_batch(step, done)

    def end_episodes(self) -> None:
        """Make the newest step of every env the last of its episode, as when the envs are reset early."""
        with self._fields.lock:
            if len(self):
                self._ring.ends[self._ring.row(len(self) - 1)] = True

    def __getitem__(self, key: Any) -> Any:
        """``buffer[steps, envs]``, where step 0 is the oldest held: a nest of decoded arrays."""
        if isinstance(key, str):
            raise TypeError(f"index by steps and envs; for one field, use buffer.fields[{key!r}]")
        with self._fields.lock:
            selection = select(key, (len(self), self.batch_size), 0)
            if selection is None:
                raise IndexError("a TrajectoryBuffer is indexed by steps and then envs")
            return self._read(selection[0])

    def sample(self, batch_size: int, num_steps: int | None = None) -> Any:
        """Windows of (batch_size, num_steps, ...), drawn evenly from all that lie within one episode.

        Without ``num_steps``, single steps of (batch_size, ...).
        """
        length = 1 if num_steps is None else num_steps
        _check_positive(batch_size=batch_size, num_steps=length)
        with self._fields.lock:
            return self._read(self._sampler.draw(self._ring, batch_size, length), num_steps)

    def episodes(self, whole_only: bool = False) -> Iterator[Any]:
        """Each episode as (steps, ...), in the order in which they began, and by env where they began together.

        :param whole_only: leave out those still running, and those whose start may have been overwritten.
        """
        added, ends = self._ring.added, self._ring.ends_in_order()
        spans = []
        for env in range(self.batch_size):
            cuts = [0, *(np.flatnonzero(ends[:-1, env]) + 1).tolist(), len(self)]
            spans += [(start, env, stop) for start, stop in pairwise(cuts) if start < stop]
        for start, env, stop in sorted(spans):
            if not whole_only or (ends[stop - 1, env] and (start or added <= self.max_length)):
                episode = self._read(np.arange(start, stop) * self.batch_size + env)
                if self._ring.added != added:
                    raise RuntimeError("the buffer was added to while its episodes were being walked")
                yield episode

    def as_dataset(self, num_steps: int | None = None) -> "Dataset[Any]":
        """A torch dataset of every window that :meth:`sample` could give."""
        from sb3buf.buffers.dataset import Windows

        _check_positive(num_steps=1 if num_steps is None else num_steps)
        return Windows(self, num_steps)

    def _read(self, places: np.ndarray, length: int | None = None) -> Any:
        with self._fields.lock:
            slots = self._ring.slots(places, length)
            (row,) = self._fields.gather(slots.ravel())
        return unflatten({key: it.reshape(slots.shape + it.shape[1:]) for key, it in row.items()}, self.space)

    def _state(self) -> dict[str, Any]:
        with self._fields.lock:
            position = {"ends": self._ring.ends.copy(), "added": self._ring.added}
            random = self._sampler.random.bit_generator.state
            return {"space": space_state(self.space), **position, "random": random, "fields": self._fields.state()}

    def _restore(self, state: dict[str, Any]) -> None:
        self.space = space_from_state(state["space"])
        ends = stored_array(state["ends"], np.bool_, (None, None), "array of episode ends")
        ring = self._ring = Ring(ends, operator.index(state["added"]))
        if not ends.size or not 0 <= ring.added * ring.envs < 1 << 62:
            raise FormatError(f"{ring.added} steps cannot have been added to a buffer of shape {ends.shape}")
        self._fields = Fields.from_state(state["fields"], items_of(self.space), (ring.rows, ring.envs, 1))
        self._sampler = WindowSampler(None)
        self._sampler.random.bit_generator.state = state["random"]


def _check_positive(**counts: Any) -> None:
    for name, count in counts.items():
        if not isinstance(count, Integral) or count < 1:
            raise ValueError(f"{name} must be a positive integer, not {count!r}")
