"""TrajectoryBuffer: the store for any nest of named arrays, without SB3."""

import operator
from collections.abc import Iterator
from numbers import Integral
from typing import TYPE_CHECKING, Any

import numpy as np
from gymnasium import spaces
from numpy.typing import ArrayLike

from sb3buf.buffers._fields import Fields, HoldsFields, Options
from sb3buf.buffers._report import MemoryReport
from sb3buf.buffers._spaces import flatten, leaves, nest, space_from_example, space_from_state, space_state, subscripts
from sb3buf.storage import FormatError
from sb3buf.storage._indexing import select
from sb3buf.storage._inputs import as_numbers, fit_batch
from sb3buf.storage._state import restoring, stamp, stored_array

if TYPE_CHECKING:
    from torch.utils.data import Dataset

_END_FIELDS = [("done",), ("terminated",), ("truncated",)]
_GUESSES = 4  # rounds of drawing windows blindly before listing the valid ones


class TrajectoryBuffer(HoldsFields):
    """The last ``max_length`` steps of each of ``batch_size`` envs.

    A step is an array, or a nest of dicts and tuples of arrays. It ends an episode when ``done`` is passed
    with it, or else when one of its own scalar fields ``done``, ``terminated`` or ``truncated`` is true.

    :param spec: a Gymnasium space, or one example step without a batch axis.
    :param seed: for :meth:`sample`, which uses no other generator.
    :param options: ``compression_method``, ``compression_kwargs``, ``dtypes``, ``auto_slice``, ``max_bytes``.
    """

    __module__ = "sb3buf"

    def __init__(
        self, spec: Any, batch_size: int = 1, max_length: int = 1000, *, seed: int | None = None, **options: Any
    ) -> None:
        _check_positive(batch_size=batch_size, max_length=max_length)
        self.space: spaces.Space = space_from_example(spec)
        items = dict(leaves(self.space))
        space_state(self.space)  # refuse now a key that could not be saved later
        self._fields = Fields(items, int(max_length), int(batch_size), 1, Options.parse(**options))
        self._ends = np.zeros((max_length, batch_size), np.bool_)
        self._added = 0
        self._random = np.random.Generator(np.random.PCG64(seed))

    @property
    def batch_size(self) -> int:
        return self._fields.envs

    @property
    def max_length(self) -> int:
        return self._fields.rows

    @property
    def fields(self) -> Any:
        """The nest of (max_length, batch_size, ...) arrays themselves: in time order until the ring wraps."""
        return nest(self.space, self._fields.arrays[0])

    @property
    def nbytes(self) -> int:
        return self._fields.budget.held + self._ends.nbytes

    def memory_report(self) -> MemoryReport:
        """Stored and uncompressed bytes, their ratio and the codec, for each field."""
        return self._fields.report(len(self))

    def __len__(self) -> int:
        """The steps held for each env."""
        return min(self._added, self.max_length)

    def __repr__(self) -> str:
        return f"<TrajectoryBuffer of {self.batch_size} envs × {len(self):,} of {self.max_length:,} steps>"

    def add_batch(self, step: Any, done: ArrayLike | None = None) -> None:
        """Add one step of every env, each array with a leading axis of ``batch_size``; or raise and add nothing."""
        row = self._fields.conform(dict(flatten(self.space, step)), "step")
        if done is None:
            flags = [row[path].reshape(-1) for path in _END_FIELDS if path in row and row[path].size == self.batch_size]
            ends = np.any(flags, axis=0)
        else:
            ends = fit_batch(as_numbers(done, "done"), self.batch_size, (), "done")
        position = self._added % self.max_length
        self._fields.commit(position, 0, self._fields.stage(row)[0])
        self._ends[position] = ends
        self._added += 1

    def add(self, step: Any, done: bool | None = None) -> None:
        """Add one step, without a batch axis, to a buffer of one env."""
        if self.batch_size != 1:
            path, value = next(flatten(self.space, step))
            wanted = (self.batch_size, *self._fields.items[path][0])
            raise ValueError(
                f"add takes the step of a lone env, but batch_size is {self.batch_size}: step{subscripts(path)} has "
                f"shape {np.shape(value)}; stack the envs' steps to {wanted} and call add_batch"
            )
        self.add_batch(step, done)

    def end_episodes(self) -> None:
        """Make the newest step of every env the last of its episode, as when the envs are reset early."""
        if self._added:
            self._ends[(self._added - 1) % self.max_length] = True

    def __getitem__(self, key: Any) -> Any:
        """``buffer[steps, envs]``, where step 0 is the oldest held: a nest of decoded arrays."""
        if isinstance(key, str):
            raise TypeError(f"index by steps and envs; for one field, use buffer.fields[{key!r}]")
        selection = select(key, (len(self), self.batch_size), 0)
        if selection is None:
            raise IndexError("a TrajectoryBuffer is indexed by steps and then envs")
        return self._read(*np.divmod(selection[0], self.batch_size))

    def sample(self, batch_size: int, num_steps: int | None = None) -> Any:
        """Windows of (batch_size, num_steps, ...), drawn evenly from all that lie within one episode.

        Without ``num_steps``, single steps of (batch_size, ...).
        """
        length = 1 if num_steps is None else num_steps
        _check_positive(batch_size=batch_size, num_steps=length)
        starts, envs = np.divmod(self._draw_windows(batch_size, length), self.batch_size)
        return self._read(starts, envs) if num_steps is None else self._read_windows(starts, envs, length)

    def episodes(self, whole_only: bool = False) -> Iterator[Any]:
        """Each episode as (steps, ...), in the order in which they began, and by env where they began together.

        :param whole_only: leave out those still running, and those whose start may have been overwritten.
        """
        added, ends = self._added, self._ends_in_order()
        spans = []
        for env in range(self.batch_size):
            cuts = [0, *(np.flatnonzero(ends[:-1, env]) + 1).tolist(), len(self)]
            spans += [(start, env, stop) for start, stop in zip(cuts, cuts[1:], strict=False) if start < stop]  # noqa: RUF007
        for start, env, stop in sorted(spans):
            if self._added != added:
                raise RuntimeError("the buffer was added to while its episodes were being walked")
            if not whole_only or (ends[stop - 1, env] and (start or added <= self.max_length)):
                yield self._read(np.arange(start, stop), env)

    def as_dataset(self, num_steps: int | None = None) -> "Dataset[Any]":
        """A torch dataset of every window that :meth:`sample` could give."""
        from sb3buf.buffers._dataset import Windows

        _check_positive(num_steps=1 if num_steps is None else num_steps)
        return Windows(self, num_steps)

    def _rows(self, steps: Any) -> Any:
        return (steps + (self._added - len(self))) % self.max_length

    def _ends_in_order(self) -> np.ndarray:
        return self._ends[self._rows(np.arange(len(self)))]

    def _read(self, steps: np.ndarray, envs: Any) -> Any:
        slots = np.asarray(self._rows(steps) * self.batch_size + envs, np.int64)
        values = self._fields.read(slots.reshape(-1))[0]
        return nest(self.space, {path: it.reshape(slots.shape + it.shape[1:]) for path, it in values.items()})

    def _read_windows(self, starts: np.ndarray, envs: np.ndarray, length: int) -> Any:
        return self._read(starts[..., None] + np.arange(length), envs[..., None])

    def _windows(self, length: int) -> np.ndarray:
        """Every valid window, as first step × batch_size + env."""
        if length > len(self):
            return np.zeros(0, np.int64)
        ends = self._ends_in_order()
        episode = np.cumsum(ends, axis=0) - ends
        return np.flatnonzero(episode[length - 1 :] == episode[: len(self) - length + 1])

    def _draw_windows(self, count: int, length: int) -> np.ndarray:
        drawn = np.zeros(0, np.int64)
        for _ in range(_GUESSES if length <= len(self) else 0):
            guesses = self._random.integers((len(self) - length + 1) * self.batch_size, size=2 * count)
            starts, envs = np.divmod(guesses[:, None], self.batch_size)
            crossing = self._ends[self._rows(starts + np.arange(length - 1)), envs].any(axis=1)
            drawn = np.concatenate([drawn, guesses[~crossing]])[:count]
            if len(drawn) == count:
                return drawn
        windows = self._windows(length)
        if not len(windows):
            raise ValueError(f"no episode in the buffer has {length} steps; it holds {len(self)} for each env")
        return np.concatenate([drawn, self._random.choice(windows, count - len(drawn))])

    def _state(self) -> dict[str, Any]:
        return stamp(
            "TrajectoryBuffer",
            space=space_state(self.space),
            ends=self._ends,
            added=self._added,
            random=self._random.bit_generator.state,
            fields=self._fields.state(),
        )

    def _restore(self, state: dict[str, Any]) -> None:
        with restoring(state, "TrajectoryBuffer"):
            self.space = space_from_state(state["space"])
            self._ends = stored_array(state["ends"], np.bool_, (None, None), "array of episode ends")
            self._added = operator.index(state["added"])
            if not self._ends.size or not 0 <= self._added < 1 << 62:
                raise FormatError(f"{self._added} steps cannot have been added to a buffer of shape {self._ends.shape}")
            rows, envs = self._ends.shape
            self._fields = Fields.from_state(state["fields"], dict(leaves(self.space)), rows, envs, 1)
            self._random = np.random.Generator(np.random.PCG64())
            self._random.bit_generator.state = state["random"]


def _check_positive(**counts: Any) -> None:
    for name, count in counts.items():
        if not isinstance(count, Integral) or count < 1:
            raise ValueError(f"{name} must be a positive integer, not {count!r}")
