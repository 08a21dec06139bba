"""TrajectoryBuffer: the store for any nest of named arrays, without SB3."""

import math
import operator
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
from gymnasium import spaces
from numpy.typing import ArrayLike

from sb3buf.buffers.decode_on import ChoosesDecoder, DecodeOn
from sb3buf.buffers.episodes import EpisodeRule, find_ends
from sb3buf.buffers.names import is_terminal_observation, next_step_keys
from sb3buf.buffers.nests import flatten, unflatten
from sb3buf.buffers.offsets import Offsets
from sb3buf.buffers.samplers import Ring, WindowSampler
from sb3buf.buffers.sources import Arrays, episode_arrays
from sb3buf.buffers.spaces import check_storable, items_of, space_from_example, space_from_state, space_state
from sb3buf.codecs.options import Dtypes, Method, resolve_keys
from sb3buf.io.states import MOST_ENVS, stored_array
from sb3buf.storage import FormatError
from sb3buf.storage.atomic import between_calls, finish
from sb3buf.storage.budget import Directory
from sb3buf.storage.fields import Fields, Row, label, subscripts, take_slots
from sb3buf.storage.indexing import gives_view
from sb3buf.storage.inputs import as_numbers, check_count, fit_batch, piece_length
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
    :param decode_on: with ``"gpu"``, :meth:`sample` gives torch tensors on ``device``. See docs/gpu.md.

    The other arguments are those of docs/arguments.md.
    """

    _kind = "TrajectoryBuffer"
    _own_attributes = "_space", "device", "_fields", "_ring", "_sampler", "_rule", "_newest", "_listed"
    _newest: Row | None = None  # what the rule reads in each env's newest step, so that an add decodes nothing
    _listed: tuple[Any, Any] = (None, None)  # what the episodes were last listed for, and that list

    def __init__(
        self,
        spec: Any,
        batch_size: int = 1,
        max_length: int = 1000,
        *,
        seed: int | None = None,
        end_fields: str | Sequence[str] | None = None,
        compression_method: Method = "auto",
        compression_kwargs: Mapping[str, Any] | None = None,
        decompression_kwargs: Mapping[str, Any] | None = None,
        dtypes: Dtypes = None,
        auto_slice: bool = False,
        max_bytes: int | None = None,
        decode_on: DecodeOn = "cpu",
        directory: Directory = None,
    ) -> None:
        check_count(batch_size, "batch_size")
        check_count(max_length, "max_length")
        if batch_size > MOST_ENVS:
            raise ValueError(f"batch_size is the number of envs, whose limit is {MOST_ENVS:,}, not {batch_size:,}")
        self._space = space_from_example(spec)
        check_storable(self._space)
        items = items_of(self._space)
        options = resolve_keys(compression_method, compression_kwargs, dtypes, auto_slice, decompression_kwargs)
        shape = int(max_length), int(batch_size)
        self._rule = EpisodeRule(items, end_fields)
        self._fields = Fields(items, (*shape, 1), options, max_bytes, leaders=next_step_keys(items))
        self._ring = Ring(np.zeros(shape, np.bool_), np.zeros(shape, np.bool_), np.zeros(shape[1], np.int64))
        self._sampler = WindowSampler(seed)
        self.decode_on = decode_on
        self._store_budget.use_directory(directory)

    @classmethod
    def from_arrays(
        cls, arrays: Any, done: ArrayLike | None = None, *, env_axis: bool = True, max_length: int | None = None,
        first: ArrayLike | None = None, **options: Any,
    ) -> "TrajectoryBuffer":  # fmt: skip
        """Compress a nest of (steps, envs, ...) arrays, a few steps at a time if they are memmaps, h5py's or the like.

        :param done: (steps, envs) flags that end episodes. Where this or ``first`` is given, no mark is looked for.
        :param first: (steps, envs) flags that begin episodes, so that the step before each ends one. So does the last.
        :param env_axis: False for arrays of (steps, ...), which become one env.
        :param max_length: the steps to keep for each env; by default, just as many as there are.
        :param options: the constructor's.
        """
        source = Arrays(arrays, env_axis)
        buffer = cls(source.example, source.envs, source.steps if max_length is None else max_length, **options)
        buffer._extend(source, done, first)
        return buffer

    @classmethod
    def from_episodes(
        cls, episodes: Iterable[Any], *, max_length: int | None = None, **options: Any
    ) -> "TrajectoryBuffer":
        """Compress episodes, one at a time, into one env. Each is a dict, group or dataclass of (steps, ...) arrays.

        A field ``x`` with one row more than the others becomes ``x`` and ``next_x``. A lone flag goes to the last step,
        and a lone number to every step. Fields that are None or empty nests are left out.

        :param max_length: the steps to keep; by default, just as many as there are, which takes a pass to count.
        :param options: the constructor's.
        """
        if isinstance(episodes, Mapping):
            raise TypeError("from_episodes takes a list of episodes; for a dict or a group of them, pass its values()")
        if max_length is None:
            if isinstance(episodes, Iterator):
                raise ValueError("an iterator of episodes cannot be counted beforehand, so give max_length, or a list")
            max_length = sum(episode_arrays(it).steps for it in episodes)
        buffer = None
        for number, source in enumerate(map(episode_arrays, episodes)):
            if buffer is None:
                buffer = cls(source.example, 1, max_length, **options)
            flatten(source.example, buffer.space, f"episode {number}")  # which checks its names
            buffer._extend(source, first=np.arange(source.steps) == 0)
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
        :param options: the constructor's. The codec, the end fields and the directory default to the first's.
        """
        parts = list(recordings)
        if not parts or not all(isinstance(it, TrajectoryBuffer) for it in parts):
            raise ValueError(f"join takes one or more TrajectoryBuffers, not {parts!r:.80}")
        items, envs = parts[0]._fields.items, math.gcd(*(it.batch_size for it in parts))
        for number, other in enumerate(it._fields.items for it in parts):
            if odd := sorted(label(key) for key in {**items, **other} if items.get(key) != other.get(key)):
                raise ValueError(f"recordings 0 and {number} differ in the presence, shape or dtype of {odd}")
        steps = np.concatenate([it._ring.held for it in parts]).reshape(-1, envs).sum(axis=0).max()
        codec = {} if "compression_method" in options else parts[0]._fields.options.arguments()
        like_first = {"end_fields": parts[0].end_fields, "directory": parts[0]._store_budget.directory}
        options = codec | like_first | options
        joined = cls(parts[0].space, envs, max(int(steps), 1) if max_length is None else max_length, **options)
        for part in parts:
            with part._fields.lock:
                part._store_budget.verify_frames()
                for first in range(0, part.batch_size, envs):
                    joined._copy_envs(part, np.arange(first, first + envs))
        return joined

    @property
    def space(self) -> spaces.Space:
        """The space of one step of one env."""
        return self._space

    @property
    def end_fields(self) -> list[str] | None:
        """The fields that end an episode, or None for the usual marks. Assigning it affects only later steps."""
        return None if self._rule.end_fields is None else list(self._rule.end_fields)

    @end_fields.setter
    def end_fields(self, names: str | Sequence[str] | None) -> None:
        rule = EpisodeRule(self._fields.items, names)
        with self._fields.lock:
            self._newest = None
            self._rule = rule

    @property
    def device(self) -> "th.device | None":
        """Where ``decode_on="gpu"`` puts batches. None means the current CUDA device."""
        return vars(self).get("device")  # where a pickle of release 0.3.0 puts it

    @device.setter
    def device(self, device: "th.device | str | None") -> None:
        import torch as th

        vars(self)["device"] = None if device is None else th.device(device)

    @property
    def batch_size(self) -> int:
        """The number of envs."""
        return self._fields.envs

    @property
    def max_length(self) -> int:
        """The number of steps that are kept for each env."""
        return self._fields.rows

    @property
    def fields(self) -> Any:
        """The nest of (max_length, batch_size, ...) arrays themselves: in time order until the ring wraps."""
        return unflatten(self._fields.arrays[0], self.space)

    @property
    def nbytes(self) -> int:
        """All the bytes that are held."""
        return self._fields.nbytes + self._ring.ends.nbytes + self._ring.cuts.nbytes

    def memory_report(self) -> MemoryReport:
        """Stored and uncompressed bytes, their ratio and the codec, for each field.

        A ``terminal_observation`` counts as data only in the steps that end an episode.
        """
        with self._fields.lock:
            steps, ends = int(self._ring.held.sum()), int(np.count_nonzero(self._ring.ends))
            return self._fields.report(lambda key: ends if is_terminal_observation(key) else steps)

    def __len__(self) -> int:
        """The steps held for each env; where envs have been left out of steps, the fewest that one holds."""
        return len(self._ring)

    def __repr__(self) -> str:
        return f"<TrajectoryBuffer of {self.batch_size} envs × {len(self):,} of {self.max_length:,} steps>"

    def add_batch(self, step: Any, done: ArrayLike | None = None, *, mask: ArrayLike | None = None) -> None:
        """Add one step of every env, each array with a leading axis of ``batch_size``; or raise and add nothing.

        :param done: a flag for each env that says whether this step ends its episode, whatever the step's fields say.
        :param mask: a flag for each env. Those that are false are left out of this step, and get no gap for it.
        """
        row, ring = self._fields.conform(flatten(step, self._space), "step"), self._ring
        present = ring.every_env if mask is None else self._flags(mask, "mask")
        has_every_env = mask is None or present.all()
        with self._fields.lock:
            rule = self._rule
            ends = rule.ends(row, ring.envs) if done is None else self._flags(done, "done")
            starts = np.zeros(ring.envs, np.bool_)
            cuts = ring.midway.copy()
            newest = None
            if rule.earlier_keys and done is None:
                newest = {key: row[key].copy() for key in rule.earlier_keys}
                if not rule.plainly_follows(self._newest, row):
                    starts, midway = self._look_back(row, present)
                    cuts |= midway
            self._newest = None
            number = ring.next_step
            if number is not None and has_every_env and not np.count_nonzero(starts):
                finish(self._commit_step, number, self._fields.prepare(row), ends, cuts)
            else:
                items = {key: values[present] for key, values in row.items()}
                self._append(present[None], items, ends[present], cuts[present], starts[present])
            if has_every_env:
                self._newest = newest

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

    def end_episodes(self, mask: ArrayLike | None = None, *, cut: bool = False) -> None:
        """Make the newest step of every env, or of those in ``mask``, the last of its episode.

        :param cut: the running episodes were broken off, as when a recording is resumed, so they are not whole.
        """
        ending = self._ring.every_env if mask is None else self._flags(mask, "mask")
        with self._fields.lock:
            finish(self._ring.end_newest, ending, cut)

    def __getitem__(self, key: Any) -> Any:
        """``buffer[steps, envs]``, where step 0 is an env's oldest and -1 its newest: a nest of decoded arrays."""
        if isinstance(key, str):
            raise TypeError(f"index by steps and envs; for one field, use buffer.fields[{key!r}]")
        with self._fields.lock:
            steps = self._read(self._ring.places(key))
        if not gives_view(key):
            return steps
        # A write to these would look like one to the buffer, and be lost.
        refusal = "indexing a TrajectoryBuffer gives a copy. Call .copy() to change that, or write to buffer.fields"
        arrays = {name: unwritable(array, refusal) for name, array in flatten(steps, self._space).items()}
        return unflatten(arrays, self._space)

    def sample(
        self, batch_size: int, num_steps: int | None = None, *, cross_episodes: bool = False, return_info: bool = False,
        offsets: Mapping[str, Sequence[int]] | None = None,
    ) -> Any:  # fmt: skip
        """Windows of (batch_size, num_steps, ...), drawn evenly from all that lie within one episode.

        Without ``num_steps``, single steps of (batch_size, ...).

        :param cross_episodes: draw also from the windows that run on from one episode into the env's next.
        :param return_info: give ``(batch, info)``. For each step, ``info["indices"]`` is what :meth:`update` takes,
            and ``info["is_first"]`` and ``info["is_last"]`` say whether it begins or ends an episode.
        :param offsets: in place of windows, draw evenly from all steps, and give only these fields, each at its own
            offsets from the step, as in ``{"observation/front": [-1, 0], "action": range(16)}``. Beyond an episode's
            ends its first or last step is repeated, and ``"<name>_is_pad"`` is true.
        """
        length, ring = 1 if num_steps is None else num_steps, self._ring
        check_count(batch_size, "batch_size")
        check_count(length, "num_steps")
        request = self._request(offsets, num_steps is not None or cross_episodes)
        with self._fields.lock:
            places = self._sampler.draw(ring, batch_size, length, cross_episodes)
            batch = self._read(places, num_steps, request, as_tensors=self.decode_on == "gpu")
            if not return_info:
                return batch
            indices = ring.indices(places, num_steps)
            is_first, is_last = ring.are_first(indices), ring.ends.take(ring.slots(indices))
        return batch, {"indices": indices, "is_first": is_first, "is_last": is_last}

    def update(self, indices: ArrayLike, values: Any) -> np.ndarray:
        """Write some fields back to sampled steps, and return which of those steps were still held.

        The others have been overwritten since, and are skipped. Episodes keep their ends. After an error, nothing has
        been written.

        :param indices: ``info["indices"]`` of :meth:`sample`, or any part of it.
        :param values: a nest of the fields to change, whose arrays have the shape of ``indices`` and then their own.
        """
        indices = as_numbers(indices, "indices")
        if indices.dtype.kind not in "iu":
            raise ValueError(f"indices must be integers, not {indices.dtype}")
        items, ring = self._fields.conform_items(flatten(values), indices.shape, "values"), self._ring
        flat = indices.ravel().astype(np.int64, copy=False)
        with self._fields.lock:
            held = ring.still_held(flat)
            if np.count_nonzero(held) < held.size:
                flat, items = flat[held], {key: it[held] for key, it in items.items()}
            self._newest = None
            self._fields.put(ring.slots(flat), items)
        return held.reshape(indices.shape)

    def episodes(self, whole_only: bool = False) -> Iterator[Any]:
        """Each episode as (steps, ...), in the order in which they began, and by env where they began together.

        :param whole_only: leave out those still running, those that were cut, and those whose start may be lost.
        """
        with self._fields.lock:
            added, spans = self._ring.added.sum(), self._spans(whole_only)
        for place, length in spans:
            episode = self._read(place, length)
            if self._ring.added.sum() != added:
                raise RuntimeError("the buffer was added to while its episodes were being walked")
            yield episode

    def count_episodes(self, whole_only: bool = False) -> int:
        """How many :meth:`episodes` would give. Nothing is decoded."""
        return len(self._spans(whole_only))

    def episode(self, number: int, whole_only: bool = False) -> Any:
        """One of those that :meth:`episodes` would give, counting from 0, or back from -1."""
        with self._fields.lock:
            spans = self._spans(whole_only)
            if not -len(spans) <= operator.index(number) < len(spans):
                raise IndexError(f"there is no episode {number} among {len(spans)}")
            return self._read(*spans[number])

    def as_dataset(
        self, num_steps: int | None = None, *, offsets: Mapping[str, Sequence[int]] | None = None
    ) -> "Dataset[Any]":
        """A torch dataset of everything that :meth:`sample` could give with these arguments."""
        from sb3buf.buffers.dataset import Windows

        if num_steps is not None:
            check_count(num_steps, "num_steps")
        return Windows(self, num_steps, self._request(offsets, num_steps is not None))

    def _request(self, offsets: Mapping[str, Sequence[int]] | None, windows: bool) -> Offsets | None:
        if offsets is not None and windows:
            raise ValueError("offsets take the place of a window, so give neither num_steps nor cross_episodes")
        return None if offsets is None else Offsets(self.space, offsets)

    def _flags(self, flags: ArrayLike, name: str) -> np.ndarray:
        return fit_batch(as_numbers(flags, name), self.batch_size, (), name).astype(np.bool_)

    def _commit_step(self, number: int, prepared: Sequence[Row], ends: np.ndarray, cuts: np.ndarray) -> None:
        ring = self._ring
        row = number % ring.rows
        self._fields.commit(row, prepared)
        ring.ends[row] = ends
        ring.cuts[row] = cuts
        ring.midway.fill(False)
        ring.reach(number + 1)

    def _look_back(self, row: Row, present: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Where a step shows that the running episode is over, and where it may lack its own start. Hold the lock."""
        ring = self._ring
        slots = ring.newest_slots()
        earlier = self._newest or self._fields.gather(slots, keys=self._rule.earlier_keys)[0]
        starts, midway = self._rule.between(earlier, row, ring.ends.take(slots), present & (ring.added > 0))
        if not len(ring):
            midway |= self._rule.midway(row, ring.envs) & (ring.added == 0)
        return starts, midway

    def _append(
        self,
        present: np.ndarray,
        items: Row,
        ends: np.ndarray,
        cuts: np.ndarray,
        starts: np.ndarray | bool = False,
        undo: bool = True,
    ) -> None:
        """Add the steps that are marked in (steps, envs), whose conformed items come in that order. Hold the lock.

        :param starts: the steps that end the episode of the step before, or cut it if they are among ``cuts``.
        """
        ring = self._ring
        slots, added = ring.next_slots(present), ring.added + present.sum(axis=0)
        before = ring.slots(slots - ring.envs)

        def advance() -> None:
            ring.ends.put(before[starts], True)
            ring.cuts.put(before[starts & cuts], True)
            ring.ends.put(slots, ends)
            ring.cuts.put(slots, cuts)
            ring.midway[present[0]] = False
            ring.reach(added)

        self._fields.put(slots, items, advance, undo)

    def _extend(self, source: Arrays, done: ArrayLike | None = None, first: ArrayLike | None = None) -> None:
        """Add arrays of steps to a buffer that nobody has been given yet."""
        ends, cuts = find_ends(source, self._rule, done, first)
        length = min(piece_length(source.step_bytes), self.max_length)
        for start in range(0, source.steps, length):
            stop = min(start + length, source.steps)
            present = np.ones((stop - start, source.envs), np.bool_)
            self._fill(present, source.read(start, stop, source.items), ends[start:stop], cuts[start:stop])

    def _copy_envs(self, part: "TrajectoryBuffer", envs: np.ndarray) -> None:
        """Add some envs of a recording to a buffer that nobody has been given yet. Hold the recording's lock."""
        ring = part._ring
        self.end_episodes(cut=True)
        length = min(piece_length(part._fields.item_bytes * len(envs)), self.max_length)
        for start in range(0, ring.longest, length):
            steps = np.arange(start, min(start + length, ring.longest))[:, None]
            present = steps < ring.held[envs]
            slots = ring.slots(ring.indices((steps * ring.envs + envs)[present]))
            items = {key: take_slots(array, slots) for key, array in part._fields.arrays[0].items()}
            lost_start = (steps == 0) & (ring.added[envs] > ring.rows)
            self._fill(present, items, ring.ends.take(slots), ring.cuts.take(slots) | lost_start[present])

    def _fill(self, present: np.ndarray, values: Row, ends: np.ndarray, cuts: np.ndarray) -> None:
        items = self._fields.conform_items(values, (ends.size,), "step")
        with self._fields.lock:
            self._append(present, items, ends.ravel(), cuts.ravel(), undo=False)

    def _spans(self, whole_only: bool) -> np.ndarray:
        with self._fields.lock:
            if self._listed[0] != (wanted := (self._ring.changes, whole_only)):
                self._listed = wanted, self._ring.episodes(whole_only)
            return self._listed[1]

    def _read(
        self, places: np.ndarray, length: int | None = None, offsets: Offsets | None = None, as_tensors: bool = False
    ) -> Any:
        gather = partial(self._gather, as_tensors=as_tensors)
        with self._fields.lock:
            if offsets:
                return offsets.read(self._ring, places, gather, self._as_tensor if as_tensors else np.asarray)
            row = gather(self._ring.slots(self._ring.indices(places, length)))
        return unflatten(row, self._space)

    def _gather(self, slots: np.ndarray, keys: Collection[Any] | None = None, as_tensors: bool = False) -> Row:
        flat = slots.ravel()
        row = self._gather_tensors(flat, keys) if as_tensors else self._fields.gather(flat, keys=keys)[0]
        return {key: it.reshape(slots.shape + it.shape[1:]) for key, it in row.items()}

    @between_calls
    def _state(self) -> dict[str, Any]:
        with self._fields.lock:
            position = {
                "ends": self._ring.ends.copy(),
                "cuts": self._ring.cuts.copy(),
                "added": self._ring.added.copy(),
            }
            settings = {"random": self._sampler.random.bit_generator.state, "end_fields": self.end_fields}
            return {"space": space_state(self.space), **position, **settings, "fields": self._fields.state()}

    def _restore(self, state: dict[str, Any]) -> None:
        self._space = space_from_state(state["space"])
        ends = stored_array(state["ends"], np.bool_, (None, None), "array of episode ends")
        cuts = stored_array(state["cuts"], np.bool_, ends.shape, "array of episode cuts")
        added = stored_array(state["added"], np.int64, ends.shape[1:], "count of added steps")
        if not ends.size or not 0 <= added.min() <= added.max() < (1 << 62) // len(added):
            raise FormatError(f"{added} steps cannot have been added to a buffer of shape {ends.shape}")
        self._ring, self._sampler = Ring(ends, cuts, added), WindowSampler(None)
        self._fields = Fields.from_state(state["fields"], items_of(self.space), (len(ends), len(added), 1))
        self._rule = EpisodeRule(self._fields.items, state["end_fields"])
        self._sampler.random.bit_generator.state = state["random"]
