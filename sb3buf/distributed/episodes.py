"""RLlib's episode replay buffers, with observations compressed.

RLlib's own code adds, evicts and samples episodes in which each observation is only a number. The
numbers in a sample are then replaced by what they stand for, so samples are exact by construction.
"""

import copy
import math
import sys
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tree
from ray.rllib.env.single_agent_episode import SingleAgentEpisode
from ray.rllib.env.utils.infinite_lookback_buffer import InfiniteLookbackBuffer
from ray.rllib.utils.replay_buffers import EpisodeReplayBuffer, PrioritizedEpisodeReplayBuffer
from ray.rllib.utils.serialization import gym_space_from_dict, gym_space_to_dict

from sb3buf.codecs.options import OPTIONS, Method, resolve
from sb3buf.distributed._pages import Pages
from sb3buf.io.states import restoring, stamp
from sb3buf.storage.inputs import as_numbers
from sb3buf.storage.report import MemoryReport

_KIND = "CompressedEpisodeReplayBuffer"


class CompressedEpisodeReplayBuffer(EpisodeReplayBuffer):
    """RLlib's ``EpisodeReplayBuffer``, with observations compressed. It takes RLlib's arguments and these:

    :param compression_method: ``"auto"``, a name such as ``"zstd3"``, or a codec's config.
    :param compression_kwargs: arguments for the codec.
    """

    def __init__(
        self,
        capacity: int = 10000,
        *,
        compression_method: Method = "auto",
        compression_kwargs: Mapping[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        for name in kwargs:
            if name in OPTIONS:  # RLlib's constructor would ignore it
                raise TypeError(f"{type(self).__name__} takes compression_method and compression_kwargs, not {name}")
        codec, elem_type = resolve(compression_method, compression_kwargs)
        super().__init__(capacity, **kwargs)
        self._pages = Pages(capacity, {"compression_method": codec, "dtypes": {"elem_type": elem_type}})
        self._structure: Any = None  # an observation's nest, with None for each leaf
        # Held once: a Box's bounds outweigh a compressed episode, and RLlib copies them into each.
        self._space: Any = None

    def add(self, episodes: Any, *args: Any, **kwargs: Any) -> None:  # type: ignore[override]  # as RLlib's
        """Add episodes, or chunks of them. If an observation is refused, none is added."""
        chunks = list(episodes) if isinstance(episodes, list | tuple) else [episodes]
        latest: dict[str, Any] = {}
        try:
            numbered = [self._numbered(chunk, latest) for chunk in chunks]
        except BaseException:
            self._pages.sweep(_references(self.episodes))
            raise
        for chunk in chunks:
            self._space = self._space if chunk.observation_space is None else chunk.observation_space
        super().add(numbered, *args, **kwargs)
        if self._pages.grown:
            self._pages.sweep(_references(self.episodes))

    def sample(self, *args: Any, **kwargs: Any) -> Any:
        """What RLlib's buffer would return."""
        sample: Any = super().sample(*args, **kwargs)
        if isinstance(sample, dict):
            references = sample["obs"]
            leaves = self._pages.read(references.reshape(-1))
            values = np.array(self._items(leaves)) if tree.is_nested(self._structure) else leaves[0]
            return {**sample, "obs": values.reshape(*references.shape, *values.shape[1:])}
        leaves, start = self._pages.read(_references(sample)), 0
        for episode in sample:
            observations = episode.observations
            own = [leaf[start : start + len(observations.data)] for leaf in leaves]
            start += len(observations.data)
            observations.data = tree.unflatten_as(self._structure, own) if observations.finalized else self._items(own)
            episode.observation_space = self._space
        return sample

    @property
    def observation_nbytes(self) -> int:
        """All bytes held for observations, including the numbers that stand for them in episodes."""
        held = sum(array.nbytes for arrays in self._pages.pages.values() for array in arrays)
        for data in (episode.observations.data for episode in self.episodes):
            held += data.nbytes if isinstance(data, np.ndarray) else sum(map(sys.getsizeof, [data, *data]))
        return held

    def memory_report(self) -> MemoryReport:
        """Bytes held for observations, against what the arrays of RLlib's buffer take."""
        arrays = next(reversed(self._pages.pages.values()), [])
        size = sum(math.prod(array.shape[1:]) * array.dtype.itemsize for array in arrays)
        count = sum(len(episode.observations.data) for episode in self.episodes)
        codec = "; ".join(dict.fromkeys(array.codec for array in arrays))
        sizes = self.observation_nbytes, count * size
        return MemoryReport(*sizes, codec, keys={"observations": MemoryReport(*sizes, codec)})

    def get_state(self) -> dict[str, Any]:
        """A versioned state that can be pickled, and stays compressed."""
        return stamp(
            _KIND,
            rllib=super().get_state(),
            prioritized=isinstance(self, PrioritizedEpisodeReplayBuffer),
            pages=dict(self._pages.pages),
            structure=self._structure,
            space=None if self._space is None else gym_space_to_dict(self._space),
        )

    def set_state(self, state: dict[str, Any]) -> None:
        """Become what ``get_state`` described, or raise FormatError and stay as before."""
        with restoring(state, _KIND) as state:
            if state["prioritized"] != isinstance(self, PrioritizedEpisodeReplayBuffer):
                raise ValueError("a prioritized and a uniform buffer cannot take each other's state")
            before = self.get_state(), self.episodes
            space = None if state["space"] is None else gym_space_from_dict(state["space"])
            structure, pages = state["structure"], copy.copy(self._pages)
            try:
                self.episodes = deque()  # RLlib restores episodes only into an empty buffer
                super().set_state(copy.deepcopy(state["rllib"]))
                pages.restore(dict(state["pages"]), _references(self.episodes))
            except BaseException:
                super().set_state(before[0]["rllib"])
                self.episodes = before[1]
                raise
            self._pages, self._structure, self._space = pages, structure, space

    def _numbered(self, chunk: Any, latest: dict[str, Any]) -> SingleAgentEpisode:
        """A copy of the chunk that holds references. ``latest`` has those of earlier chunks in the same call."""
        if not isinstance(chunk, SingleAgentEpisode):
            raise TypeError(f"this buffer holds SingleAgentEpisode, not {type(chunk).__name__}")
        given = chunk.observations
        items = self._split(given)
        if chunk.id_ not in latest and chunk.id_ in self.episode_id_to_index:
            number = self.episode_id_to_index[chunk.id_] - self._num_episodes_evicted
            latest[chunk.id_] = self.episodes[number].observations.data

        # A later chunk begins with observations that its episode ends with already.
        known = np.array(latest.get(chunk.id_, [])[-given.lookback - 1 :], np.int64)
        references = dict.fromkeys(range(len(items)), -1)
        if len(known) and items:
            stored = zip(known.tolist(), zip(*self._pages.read(known), strict=True), strict=True)
            for at, (reference, leaves) in enumerate(stored, given.lookback + 1 - len(known)):
                if all(a.tobytes() == b.tobytes() for a, b in zip(leaves, items[at], strict=True)):
                    references[at] = reference
            if references[given.lookback] < 0:
                raise ValueError(f"a chunk of episode {chunk.id_} does not begin with the episode's last observation")
        data = [old if old >= 0 else self._pages.append(chunk.id_, items[at]) for at, old in references.items()]
        if chunk.is_done:
            self._pages.release(chunk.id_)

        latest[chunk.id_] = data
        numbered = copy.copy(chunk)
        numbered.observations = InfiniteLookbackBuffer(np.array(data) if given.finalized else data, given.lookback)
        numbered.observation_space = numbered._last_added_observation = None
        return numbered

    def _split(self, observations: InfiniteLookbackBuffer) -> list[list[np.ndarray]]:
        """The leaves of each observation, checked against those that are stored."""
        data = observations.data
        if observations.finalized:
            data = [tree.unflatten_as(data, leaves) for leaves in zip(*tree.flatten(data), strict=True)]
        items = [[as_numbers(leaf, "an observation") for leaf in tree.flatten(item)] for item in data]
        if not items:
            return items
        if arrays := next(iter(self._pages.pages.values()), None):
            wanted = [(array.shape[1:], array.dtype.name) for array in arrays]
        else:
            wanted = [(leaf.shape, leaf.dtype.name) for leaf in items[0]]
            self._structure = tree.map_structure(lambda _: None, data[0])
        for item, leaves in zip(data, items, strict=True):
            if (structure := tree.map_structure(lambda _: None, item)) != self._structure:
                raise ValueError(f"an observation is nested as {structure}, but earlier ones as {self._structure}")
            if (found := [(leaf.shape, leaf.dtype.name) for leaf in leaves]) != wanted:
                raise ValueError(f"an observation has the shapes and dtypes {found}, but earlier ones have {wanted}")
        return items

    def _items(self, leaves: Sequence[np.ndarray]) -> list[Any]:
        return [tree.unflatten_as(self._structure, item) for item in zip(*leaves, strict=True)]


class CompressedPrioritizedEpisodeReplayBuffer(CompressedEpisodeReplayBuffer, PrioritizedEpisodeReplayBuffer):
    """RLlib's ``PrioritizedEpisodeReplayBuffer``, which is DQN's default, with observations compressed.

    It takes RLlib's arguments, and those of :class:`CompressedEpisodeReplayBuffer`.
    """


def _references(episodes: Sequence[SingleAgentEpisode]) -> np.ndarray:
    return np.concatenate([np.zeros(0, np.int64), *(np.asarray(e.observations.data, np.int64) for e in episodes)])
