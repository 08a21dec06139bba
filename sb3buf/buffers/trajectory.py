"""TrajectoryBuffer: the store for any nest of named arrays, without SB3.

The buffer has three parts. Its fields hold the values. Its ring (``ring.py``) is the write position, and knows where
episodes end. A sampler (``samplers.py`` or ``window_priorities.py``) chooses among the ring's steps. ``writer.py`` adds
steps to the first two.
"""

import copy
import math
import operator
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
from gymnasium import spaces
from numpy.typing import ArrayLike

from sb3buf.buffers.decode_on import ChoosesDecoder
from sb3buf.buffers.episodes import EndFields
from sb3buf.buffers.names import ROLES, next_step_keys
from sb3buf.buffers.nests import Nest, flatten, unflatten
from sb3buf.buffers.offsets import Offsets, OffsetsByName
from sb3buf.buffers.priorities import exponent
from sb3buf.buffers.ring import Flags, Indices, Positions, Ring
from sb3buf.buffers.samplers import draw_windows, list_windows
from sb3buf.buffers.sources import Source, episode_source
from sb3buf.buffers.spaces import check_storable, items_of, space_from_example, space_from_state, space_state
from sb3buf.buffers.window_priorities import WindowPriorities
from sb3buf.buffers.writer import StepWriter
from sb3buf.codecs.options import TRAJECTORY_OPTIONS, Options
from sb3buf.io.states import MOST_ENVS, State, frozen
from sb3buf.storage.atomic import atomically, between_calls
from sb3buf.storage.budget import Lock
from sb3buf.storage.field import PickledRows
from sb3buf.storage.fields import Fields
from sb3buf.storage.indexing import gives_view
from sb3buf.storage.inputs import as_numbers, check_count, fit_batch
from sb3buf.storage.keys import Key, label, path, subscripts
from sb3buf.storage.report import MemoryReport
from sb3buf.storage.views import unwritable

if TYPE_CHECKING:
    import torch as th
    from torch.utils.data import Dataset


class TrajectoryBuffer(ChoosesDecoder):
    """The last ``max_length`` steps of each of ``batch_size`` envs.

    A step is an array, or a nest of dicts and tuples of arrays. Fields named like ``obs`` and ``next_obs`` share
    their frames.

    :param spec: a Gymnasium space, or one example step without a batch axis.
    :param batch_size: the number of envs.
    :param max_length: the steps to keep for each env. After that many, each new step overwrites the oldest.
    :param seed: for :meth:`sample`, which uses no other generator.
    :param end_fields: the names of the scalar fields that end an episode, with ``"outer/inner"`` for a nested one.
        By default, the usual marks count, such as ``done``, ``is_first`` and ``episode_index``. See docs/sequences.md.
    :param alpha: draw each window in proportion to ``priority ** alpha`` of its first step. By default, steps have no
        priorities. See docs/priorities.md.
    :param options: the compression arguments of docs/arguments.md. With ``decode_on="gpu"``, :meth:`sample` gives
        torch tensors on ``device``; see docs/gpu.md.
    """

    _kind = "TrajectoryBuffer"
    _own_attributes = "_space", "_fields", "ring", "_writer", "_random", "_priorities", "device"
    _priorities: WindowPriorities | None = None

    def __init__(
        self,
        spec: Nest,
        batch_size: int = 1,
        max_length: int = 1000,
        *,
        seed: int | None = None,
        end_fields: EndFields = None,
        alpha: float | None = None,
        **options: Any,
    ) -> None:
        parsed = Options.parse("TrajectoryBuffer", options, TRAJECTORY_OPTIONS)
        check_count(batch_size, "batch_size")
        check_count(max_length, "max_length")
        if batch_size > MOST_ENVS:
            raise ValueError(f"batch_size is the number of envs, whose limit is {MOST_ENVS:,}, not {batch_size:,}")
        self._space = space_from_example(spec)
        check_storable(self._space)

        items = items_of(self._space)
        shape = int(max_length), int(batch_size)
        self._fields = Fields(items, (*shape, 1), parsed.compression, parsed.max_bytes, leaders=next_step_keys(items))
        self.ring = Ring(np.zeros(shape, np.bool_), np.zeros(shape, np.bool_), np.zeros(shape[1], np.int64))
        self._random = np.random.Generator(np.random.PCG64(seed))
        self.end_fields = end_fields
        self.alpha = alpha
        self.decode_on = parsed.decode_on
        self._fields.budget.use_directory(parsed.directory)

    # Making a buffer from data

    @classmethod
    def from_arrays(
        cls,
        arrays: Nest,
        done: ArrayLike | None = None,
        *,
        env_axis: bool = True,
        max_length: int | None = None,
        first: ArrayLike | None = None,
        **options: Any,
    ) -> "TrajectoryBuffer":
        """Compress a nest of (steps, envs, ...) arrays, a few steps at a time if they are memmaps, h5py's or the like.

        :param done: (steps, envs) flags that end episodes. Where this or ``first`` is given, no mark is looked for.
        :param first: (steps, envs) flags that begin episodes, so that the step before each ends one. So does the last.
        :param env_axis: False for arrays of (steps, ...), which become one env.
        :param max_length: the steps to keep for each env; by default, just as many as there are.
        :param options: the constructor's.
        """
        source = Source(arrays, env_axis)
        if max_length is None:
            max_length = source.steps
        buffer = cls(source.example, source.envs, max_length, **options)
        buffer._writer.extend(source, done, first)
        return buffer

    @classmethod
    def from_episodes(
        cls, episodes: Iterable[Nest], *, max_length: int | None = None, split: bool = False, **options: Any
    ) -> "TrajectoryBuffer":
        """Compress episodes, one at a time, into one env. Each is a dict, group or dataclass of (steps, ...) arrays.

        A field ``x`` with one row more than the others becomes ``x`` and ``next_x``. A lone flag goes to the last step,
        and a lone number to every step. Fields that are None or empty nests are left out.

        :param max_length: the steps to keep; by default, just as many as there are, which takes a pass to count.
        :param split: each may be a run of several episodes, parted by the usual marks. An unfinished one is cut.
        :param options: the constructor's.
        """
        if isinstance(episodes, Mapping):
            raise TypeError("from_episodes takes a list of episodes; for a dict or a group of them, pass its values()")
        if max_length is None:
            if isinstance(episodes, Iterator):
                raise ValueError("an iterator of episodes cannot be counted beforehand, so give max_length, or a list")
            max_length = sum(episode_source(episode).steps for episode in episodes)
        buffer: TrajectoryBuffer | None = None
        for number, episode in enumerate(episodes):
            source = episode_source(episode)
            if buffer is None:
                buffer = cls(source.example, 1, max_length, **options)
            flatten(source.example, buffer.space, f"episode {number}")  # which checks its names
            buffer._writer.extend(source, first=None if split else np.arange(source.steps) == 0)
            buffer.end_episodes(cut=True)
        if buffer is None:
            raise ValueError("from_episodes takes one or more episodes")
        return buffer

    @classmethod
    def join(
        cls, recordings: Iterable["TrajectoryBuffer"], *, max_length: int | None = None, **options: Any
    ) -> "TrajectoryBuffer":
        """A new buffer with the steps of each recording in turn. No episode runs on from one into the next.

        Its ``batch_size`` is the largest that divides theirs; the further envs of a recording follow its first ones.

        :param max_length: the steps to keep for each env; by default, just as many as there are.
        :param options: the constructor's. The codec, end fields, alpha and directory default to the first's.
        """
        parts = list(recordings)
        if not parts or not all(isinstance(part, TrajectoryBuffer) for part in parts):
            raise ValueError(f"join takes one or more TrajectoryBuffers, not {parts!r:.80}")
        first: TrajectoryBuffer = parts[0]
        for number, part in enumerate(parts):
            unshared = items_of(first.space).items() ^ items_of(part.space).items()
            if unshared:
                names = sorted({label(key) for key, _ in unshared})
                raise ValueError(f"recordings 0 and {number} differ in the presence, shape or dtype of {names}")

        envs = math.gcd(*(part.batch_size for part in parts))
        if max_length is None:
            held = np.concatenate([part.ring.held for part in parts])
            max_length = held.reshape(-1, envs).sum(axis=0).max(initial=1)
        if "compression_method" not in options:
            options = first._fields.options.arguments() | options
        options = {
            "end_fields": first.end_fields,
            "alpha": first.alpha,
            "directory": first.store_budget.directory,
        } | options
        joined = cls(first.space, envs, max_length, **options)
        for part in parts:
            with part.lock:
                part.store_budget.verify_frames()
                for first_env in range(0, part.batch_size, envs):
                    joined.end_episodes(cut=True)
                    joined._append_envs(part, first_env)
        return joined

    def _append_envs(self, part: "TrajectoryBuffer", first_env: int) -> None:
        """Add the steps of as many of a recording's envs as this has, with their priorities."""
        envs = np.arange(self.batch_size)
        earlier = self.ring.added.copy()
        self._writer.copy(flatten(part.fields), part.ring, first_env)
        if self.alpha is not None and part.alpha is not None:
            steps = np.arange(part.ring.longest)[:, None]
            positions = steps * part.batch_size + first_env + envs
            indices = (earlier + steps) * self.batch_size + envs
            present = part.ring.holds(positions)
            self.update_priorities(indices[present], part.priorities.take(part.ring.slots_at(positions[present])))

    # Attributes

    @property
    def space(self) -> spaces.Space:
        """The space of one step of one env."""
        return self._space

    @property
    def batch_size(self) -> int:
        """The number of envs."""
        return self.ring.envs

    @property
    def max_length(self) -> int:
        """The number of steps that are kept for each env."""
        return self.ring.rows

    @property
    def fields(self) -> Nest:
        """The nest of (max_length, batch_size, ...) arrays themselves: in time order until the ring wraps."""
        with self.lock:  # an update in another thread may be replacing one
            return unflatten(self._fields.arrays[0], self.space)

    @property
    def end_fields(self) -> EndFields:
        """The fields that end an episode, or None for the usual marks. Assigning it affects only later steps."""
        return copy.copy(self._writer.rule.end_fields)

    @end_fields.setter
    def end_fields(self, names: EndFields) -> None:
        with self.lock:
            self._writer = StepWriter(self._fields, self.ring, names)

    @property
    def alpha(self) -> float | None:
        """How much priorities count. A new number applies to those that are held, and None discards them."""
        return None if self._priorities is None else self._priorities.alpha

    @alpha.setter
    def alpha(self, alpha: float | None) -> None:
        with self.lock:
            if alpha is None:
                self._priorities = None
            elif self._priorities is None:
                self._priorities = WindowPriorities(self.ring, alpha)
            elif exponent(alpha, "alpha") != self.alpha:
                self._priorities = WindowPriorities.from_state(self._priorities.state() | {"alpha": alpha}, self.ring)

    @property
    def priorities(self) -> np.ndarray:
        """A read-only copy of each step's priority, laid out as :attr:`fields` are."""
        with self.lock:
            priorities = self._needed_priorities().state()["priorities"]
        return frozen(priorities.reshape(self.max_length, self.batch_size))

    @property
    def device(self) -> "th.device | None":
        """Where ``decode_on="gpu"`` puts batches. None means the current CUDA device."""
        return self.__dict__.get("device")  # where a pickle of release 0.3.0 puts it

    @device.setter
    def device(self, device: "th.device | str | None") -> None:
        import torch as th

        self.__dict__["device"] = None if device is None else th.device(device)

    @property
    def lock(self) -> Lock:
        """While a thread holds this, no other changes the buffer.

        :meta private:
        """
        return self._fields.lock

    @property
    def nbytes(self) -> int:
        """All the bytes that are held."""
        nbytes = self._fields.nbytes + self.ring.ends.nbytes + self.ring.cuts.nbytes
        if self._priorities is not None:
            nbytes += self._priorities.nbytes
        return nbytes

    def memory_report(self) -> MemoryReport:
        """Stored and uncompressed bytes, their ratio and the codec, for each field.

        A ``terminal_observation`` counts as data only in the steps that end an episode.
        """

        def filled_slots(key: Key) -> int:
            if any(name in ROLES["terminal_observation"] for name in path(key)):
                return int(self.ring.ends.sum())
            return int(self.ring.held.sum())

        with self.lock:
            return self._fields.report(filled_slots)

    def __len__(self) -> int:
        """The steps held for each env; where envs have been left out of steps, the fewest that one holds."""
        return len(self.ring)

    def __repr__(self) -> str:
        return f"<TrajectoryBuffer of {self.batch_size} envs × {len(self):,} of {self.max_length:,} steps>"

    # Writing

    def add_batch(self, step: Nest, done: ArrayLike | None = None, *, mask: ArrayLike | None = None) -> None:
        """Add one step of every env, each array with a leading axis of ``batch_size``; or raise and add nothing.

        :param done: a flag for each env that says whether this step ends its episode, whatever the step's fields say.
        :param mask: a flag for each env. Those that are false are left out of this step, and get no gap for it.
        """
        row = self._fields.conform(flatten(step, self._space), "step")
        ends = present = None
        if done is not None:
            ends = self._flags(done, "done")
        if mask is not None:
            present = self._flags(mask, "mask")
        with self.lock:
            self._writer.add(row, ends, present)

    def add(self, step: Nest, done: bool | None = None) -> None:
        """Add one step, without a batch axis, to a buffer of one env."""
        if self.batch_size != 1:
            key, value = next(iter(flatten(step, self.space).items()))
            wanted = (self.batch_size, *self._fields.items[key][0])
            raise ValueError(
                f"add takes the step of a lone env, but batch_size is {self.batch_size}: step{subscripts(key)} has "
                f"shape {np.shape(value)}; stack the envs' steps to {wanted} and call add_batch"
            )
        self.add_batch(step, done)

    def end_episodes(self, mask: ArrayLike | None = None, *, cut: bool = False) -> None:
        """Make the newest step of every env, or of those in ``mask``, the last of its episode.

        :param cut: the running episodes were broken off, as when a recording is resumed, so they are not whole.
        """
        if mask is None:
            mask = np.ones(self.batch_size)
        with self.lock:
            atomically(self.ring.end_newest, self._flags(mask, "mask"), cut)

    def update(self, indices: ArrayLike, values: Nest) -> np.ndarray:
        """Write some fields back to sampled steps, and return which of those steps were still held.

        The others have been overwritten since, and are skipped. Episodes keep their ends. After an error, nothing has
        been written. A field that ``auto`` cannot shrink becomes a NumPy array; see docs/sequences.md.

        :param indices: ``info["indices"]`` of :meth:`sample`, or any part of it.
        :param values: a nest of the fields to change, whose arrays have the shape of ``indices`` and then their own.
        """
        indices = _checked_indices(indices)
        items = self._fields.conform_items(flatten(values), indices.shape, "values")
        flat = indices.ravel()
        with self.lock:
            held = self.ring.still_holds(flat)
            if np.count_nonzero(held) < held.size:
                flat = flat[held]
                items = {key: array[held] for key, array in items.items()}
            self._writer.overwrite(self.ring.slots(flat), items)
        return held.reshape(indices.shape)

    def update_priorities(self, indices: ArrayLike, priorities: ArrayLike) -> np.ndarray:
        """Give sampled steps their priorities, and return which were still held, as :meth:`update` does.

        :param indices: ``info["indices"]`` of :meth:`sample`, or any part of it.
        :param priorities: one for each index; or one for each window, which goes to its first step.
        """
        indices = _checked_indices(indices)
        values = as_numbers(priorities, "priorities")
        if indices.ndim == 2 and values.shape in ((len(indices),), (len(indices), 1)):
            indices = indices[:, 0]
        if values.shape not in (indices.shape, (*indices.shape, 1)) or values.dtype.kind == "c":
            raise ValueError(
                f"priorities must be real numbers, one for each window or for each of the {indices.shape} indices, "
                f"not {values.dtype} of shape {values.shape}"
            )
        with self.lock:
            held = self._needed_priorities().update(indices.ravel(), values.astype(np.float64).ravel())
        return held.reshape(indices.shape)

    def _needed_priorities(self) -> WindowPriorities:
        if self._priorities is None:
            raise ValueError("this buffer has no priorities; give it an alpha, as in buffer.alpha = 0.6")
        return self._priorities

    # Reading

    def sample(
        self,
        batch_size: int,
        num_steps: int | None = None,
        *,
        cross_episodes: bool = False,
        return_info: bool = False,
        offsets: OffsetsByName | None = None,
        beta: float = 0.4,
    ) -> Nest:
        """Windows of (batch_size, num_steps, ...), drawn from all that lie within one episode.

        They are drawn evenly, unless the buffer has an ``alpha``. Without ``num_steps``, they are single steps of
        (batch_size, ...).

        :param cross_episodes: draw also from the windows that run on from one episode into the env's next.
        :param return_info: give ``(batch, info)``. For each step, ``info["indices"]`` is what :meth:`update` takes,
            and ``info["is_first"]`` and ``info["is_last"]`` say whether it begins or ends an episode.
        :param offsets: in place of windows, draw from all steps, and give only these fields, each at its own
            offsets from the step, as in ``{"observation/front": [-1, 0], "action": range(16)}``. Beyond an episode's
            ends its first or last step is repeated, and ``"<name>_is_pad"`` is true.
        :param beta: with an ``alpha``, ``info["weights"]`` has a weight for each draw. This is how far those undo the
            bias of priorities, from 0 for not at all to 1 for wholly.
        """
        check_count(batch_size, "batch_size")
        request = self._checked_request(num_steps, offsets, cross_episodes)
        length = 1 if num_steps is None else num_steps
        beta = exponent(beta, "beta")
        with self.lock:
            if self._priorities is None:
                positions = draw_windows(self.ring, self._random, batch_size, length, cross_episodes)
                return self._batch(positions, num_steps, request, return_info)
            positions, weights = self._priorities.draw(self._random, batch_size, length, cross_episodes, beta)
            return self._batch(positions, num_steps, request, return_info, weights=weights.astype(np.float32))

    def indices(self, num_steps: int | None = None, *, cross_episodes: bool = False) -> np.ndarray:
        """The index of the first step of every window that is held; or without ``num_steps``, of every step."""
        self._checked_request(num_steps, None)
        with self.lock:
            return self.ring.indices(list_windows(self.ring, num_steps or 1, cross_episodes))

    def gather(
        self,
        indices: ArrayLike,
        num_steps: int | None = None,
        *,
        offsets: OffsetsByName | None = None,
        return_info: bool = False,
    ) -> Nest:
        """What :meth:`sample` would give had it drawn these first steps. A window may run on into the next episode.

        :param indices: some of :meth:`indices`, or of the ``info["indices"]`` of a batch.
        :raises IndexError: a step has been overwritten, or its window runs on beyond its env's newest step.
        """
        indices = _checked_indices(indices)
        request = self._checked_request(num_steps, offsets)
        length = int(num_steps or 1)
        ring = self.ring
        span = min(length - 1, ring.rows) * ring.envs
        with self.lock:
            positions = ring.positions(indices)
            is_whole = ring.still_holds(indices) & ring.holds(positions + span)
            if not is_whole.all():
                raise IndexError(f"the buffer does not hold {length} steps from the index {indices[~is_whole][0]} on")
            return self._batch(positions, num_steps, request, return_info)

    def _batch(
        self,
        positions: Positions,
        num_steps: int | None,
        offsets: Offsets | None,
        return_info: bool,
        **info: np.ndarray,
    ) -> Nest:
        """What ``sample`` and ``gather`` return."""
        batch = self.read(positions, num_steps, offsets, as_tensors=self.decode_on == "gpu")
        if not return_info:
            return batch
        ring = self.ring
        indices = ring.indices(positions, num_steps)
        return batch, {"indices": indices, "is_first": ring.is_first(indices), "is_last": ring.is_last(indices), **info}

    def as_dataset(self, num_steps: int | None = None, *, offsets: OffsetsByName | None = None) -> "Dataset":
        """A torch dataset of everything that :meth:`sample` could give with these arguments."""
        from sb3buf.buffers.dataset import Windows  # which loads torch

        return Windows(self, num_steps, self._checked_request(num_steps, offsets))

    def __getitem__(self, key: object) -> Nest:
        """``buffer[steps, envs]``, where step 0 is an env's oldest and -1 its newest: a nest of decoded arrays."""
        if isinstance(key, str):
            raise TypeError(f"index by steps and envs; for one field, use buffer.fields[{key!r}]")
        with self.lock:
            steps = self.read(self.ring.select(key))
        if not gives_view(key):
            return steps
        # A write to these would look like one to the buffer, and be lost.
        refusal = "indexing a TrajectoryBuffer gives a copy. Call .copy() to change that, or write to buffer.fields"
        arrays = {name: unwritable(array, refusal) for name, array in flatten(steps).items()}
        return unflatten(arrays, steps)

    def episodes(self, whole_only: bool = False) -> Iterator[Nest]:
        """Each episode as (steps, ...), in the order in which they began, and by env where they began together.

        :param whole_only: leave out those still running, those that were cut, and those whose start may be lost.
        """
        with self.lock:
            added = self.ring.added.sum()
            spans = self.ring.episodes(whole_only)
        for position, length in spans:
            episode = self.read(position, length)
            if self.ring.added.sum() != added:
                raise RuntimeError("the buffer was added to while its episodes were being walked")
            yield episode

    def count_episodes(self, whole_only: bool = False) -> int:
        """How many :meth:`episodes` would give. Nothing is decoded."""
        with self.lock:
            return len(self.ring.episodes(whole_only))

    def episode(self, number: int, whole_only: bool = False) -> Nest:
        """One of those that :meth:`episodes` would give, counting from 0, or back from -1."""
        with self.lock:
            spans = self.ring.episodes(whole_only)
            if not -len(spans) <= operator.index(number) < len(spans):
                raise IndexError(f"there is no episode {number} among {len(spans)}")
            return self.read(*spans[number])

    def read(
        self,
        positions: Positions,
        num_steps: int | None = None,
        offsets: Offsets | None = None,
        as_tensors: bool = False,
    ) -> Nest:
        """The steps, windows or offsets at some positions of the ring. Every read ends here; it checks nothing.

        :meta private:
        """
        gather = partial(self._gather, as_tensors=as_tensors)
        with self.lock:
            indices = self.ring.indices(positions, num_steps)
            if offsets is None:
                return gather(indices, self._space)
            as_mask = self._as_tensor if as_tensors else np.asarray
            return offsets.read(self.ring, indices, gather, as_mask)

    def _gather(self, indices: Indices, space: Nest, key: Key = None, *, as_tensors: bool) -> Nest:
        """Some steps as (*indices.shape, ...): all of each, or the part of the space that has a key."""
        slots = self.ring.slots(indices).ravel()
        keys = flatten(space, key=key)
        row: dict[Key, Nest]
        if as_tensors:
            row = self._gather_tensors(slots, keys)
        else:
            [row] = self._fields.gather(slots, keys=keys)
        arrays = {name: items.reshape(indices.shape + items.shape[1:]) for name, items in row.items()}
        return unflatten(arrays, space, key)

    def _checked_request(
        self, num_steps: int | None, offsets: OffsetsByName | None, cross_episodes: bool = False
    ) -> Offsets | None:
        """Check the arguments that say what a sample is, and give its offsets, if any."""
        if num_steps is not None:
            check_count(num_steps, "num_steps")
        if offsets is None:
            return None
        if num_steps or cross_episodes:
            raise ValueError("offsets take the place of a window, so give neither num_steps nor cross_episodes")
        return Offsets(self.space, offsets)

    def _flags(self, flags: ArrayLike, name: str) -> Flags:
        """An argument that has a flag for each env."""
        return fit_batch(as_numbers(flags, name), self.batch_size, (), name).astype(np.bool_)

    # Saving

    @between_calls
    def _state(self) -> State:
        with self.lock:
            state = {
                "space": space_state(self.space),
                **self.ring.state(),
                "random": self._random.bit_generator.state,
                "end_fields": self.end_fields,
                "fields": self._fields.state(),
            }
            if self._priorities is not None:
                state |= self._priorities.state()
            return state

    def __getstate__(self) -> State:
        state = super().__getstate__()
        # An array that has taken a store's place must not make the pickle as large as a full buffer.
        stored = state["fields"]["arrays"]
        for number, field in enumerate(self._fields.by_key.values()):
            if field.spec.codec and isinstance(stored[number], list):
                stored[number] = [PickledRows(array) for array in stored[number]]
        return state

    def _restore(self, state: State) -> None:
        self._space = space_from_state(state["space"])
        self.ring = Ring.from_state(state)
        self._fields = Fields.from_state(state["fields"], items_of(self.space), (self.max_length, self.batch_size, 1))
        self._fields.count_rows(self.ring.longest)
        self._random = np.random.Generator(np.random.PCG64())
        self._random.bit_generator.state = state["random"]
        self.end_fields = state["end_fields"]
        self._priorities = WindowPriorities.from_state(state, self.ring) if "alpha" in state else None


def _checked_indices(indices: ArrayLike) -> Indices:
    numbers = as_numbers(indices, "indices")
    if numbers.dtype.kind not in "iu" and numbers.size:
        raise ValueError(f"indices must be integers, not {numbers.dtype}")
    return numbers.astype(np.int64, copy=False)
