"""TrajectoryBuffer: the store for any nest of named arrays, without SB3.

The buffer has three parts. Its fields hold the values. Its ring (``ring.py``) is the write position, and knows where
episodes end. A sampler (``samplers.py`` or ``window_priorities.py``) chooses among the ring's steps.

This module makes and saves the buffer. Its other methods come from ``steps.py``, ``writer.py`` and ``reader.py``.
"""

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from sb3buf.buffers.episodes import EndFields
from sb3buf.buffers.names import next_step_keys
from sb3buf.buffers.nests import Nest, flatten
from sb3buf.buffers.offsets import OffsetsByName
from sb3buf.buffers.reader import StepReader
from sb3buf.buffers.ring import Ring
from sb3buf.buffers.sources import Source, episode_source
from sb3buf.buffers.spaces import check_storable, items_of, space_from_example, space_from_state, space_state
from sb3buf.buffers.window_priorities import WindowPriorities
from sb3buf.buffers.writer import StepWriter
from sb3buf.codecs.options import TRAJECTORY_OPTIONS, Options
from sb3buf.io.states import MOST_ENVS, State
from sb3buf.storage.atomic import between_calls
from sb3buf.storage.field import PickledRows
from sb3buf.storage.fields import Fields
from sb3buf.storage.inputs import check_count
from sb3buf.storage.keys import label

if TYPE_CHECKING:
    import torch as th
    from torch.utils.data import Dataset


class TrajectoryBuffer(StepWriter, StepReader):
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
    _own_attributes = "_space", "_fields", "ring", "_rule", "_newest", "_random", "_priorities", "device"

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

    def __repr__(self) -> str:
        return f"<TrajectoryBuffer of {self.batch_size} envs × {len(self):,} of {self.max_length:,} steps>"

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

        A Hugging Face ``Dataset`` whose columns are nested needs its ``flatten()`` first.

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
        buffer._extend(source, done, first)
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
            buffer._extend(source, first=None if split else np.arange(source.steps) == 0)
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
                    joined._copy_envs(part, first_env)
        return joined

    # For torch, which is loaded only here

    @property
    def device(self) -> "th.device | None":
        """Where ``decode_on="gpu"`` puts batches. None means the current CUDA device."""
        return self.__dict__.get("device")  # where a pickle of release 0.3.0 puts it

    @device.setter
    def device(self, device: "th.device | str | None") -> None:
        import torch as th

        self.__dict__["device"] = None if device is None else th.device(device)

    def as_dataset(self, num_steps: int | None = None, *, offsets: OffsetsByName | None = None) -> "Dataset":
        """A torch dataset of everything that :meth:`sample` could give with these arguments."""
        from sb3buf.buffers.dataset import Windows  # which loads torch

        return Windows(self, num_steps, self._checked_request(num_steps, offsets))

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
