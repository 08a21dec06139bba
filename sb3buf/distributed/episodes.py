"""RLlib's episode replay buffers, with observations compressed.

RLlib's own code adds, evicts and samples episodes in which each observation is only a number: a reference into the
buffer's pages. The references in a sample are then replaced by what they stand for, so samples are exact by
construction.

Pickles name this module, and hold these classes' attributes.
"""

import copy
import dataclasses
import math
import sys
from collections import deque
from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import Space

from sb3buf.buffers.nests import Nest
from sb3buf.codecs.options import Options, split_options
from sb3buf.distributed._pages import Leaves, Pages
from sb3buf.extras import needs_extra
from sb3buf.io.states import State, restoring, stamp
from sb3buf.storage.inputs import as_numbers
from sb3buf.storage.report import MemoryReport

with needs_extra("ray"):
    import tree
    from ray.rllib.env.single_agent_episode import SingleAgentEpisode
    from ray.rllib.env.utils.infinite_lookback_buffer import InfiniteLookbackBuffer
    from ray.rllib.utils.replay_buffers import EpisodeReplayBuffer, PrioritizedEpisodeReplayBuffer
    from ray.rllib.utils.serialization import gym_space_from_dict, gym_space_to_dict

_KIND = "CompressedEpisodeReplayBuffer"


class CompressedEpisodeReplayBuffer(EpisodeReplayBuffer):
    """RLlib's ``EpisodeReplayBuffer``, with observations compressed. It takes RLlib's arguments and these:

    :param compression_method: ``"auto"``, a name such as ``"zstd3"``, or a codec's config.
    :param compression_kwargs: arguments for the codec.
    """

    def __init__(self, capacity: int = 10000, **kwargs: Any) -> None:
        # RLlib's constructor ignores what it does not know, so our other arguments are refused here.
        ours, rllibs = split_options(kwargs)
        options = Options.parse(type(self).__name__, ours, ("compression_method", "compression_kwargs"))
        codec = options.only_codec()
        super().__init__(capacity, **rllibs)
        dtypes = {"elem_type": options.compression.elem_type}
        self._pages = Pages(capacity, {"compression_method": codec, "dtypes": dtypes})
        self._structure: Nest = None  # an observation's nest, with None for each leaf
        # Held once: a Box's bounds outweigh a compressed episode, and RLlib copies them into each.
        self._space: Space | None = None

    def add(self, episodes: Any, *args: Any, **kwargs: Any) -> None:  # type: ignore[override]  # as RLlib's
        """Add episodes, or chunks of them. If an observation is refused, none is added."""
        chunks = episodes if isinstance(episodes, list | tuple) else [episodes]
        latest: dict[str, list[int]] = {}
        try:
            numbered = [self._store_chunk(chunk, latest) for chunk in chunks]
            super().add(numbered, *args, **kwargs)
        finally:
            if self._pages.grown:
                self._pages.sweep(_references(self.episodes))
        for chunk in chunks:
            if chunk.observation_space is not None:
                self._space = chunk.observation_space

    def sample(self, *args: Any, **kwargs: Any) -> Any:
        """What RLlib's buffer would return: a list of episodes, or a batch as a dict."""
        sample: Any = super().sample(*args, **kwargs)
        if isinstance(sample, dict):
            references = sample["obs"]
            leaves = self._pages.read(references.ravel())
            obs = leaves[0]
            if tree.is_nested(self._structure):
                obs = np.array(self._unstack(leaves))
            sample["obs"] = obs.reshape(*references.shape, *obs.shape[1:])
            return sample

        leaves = self._pages.read(_references(sample))
        start = 0
        for episode in sample:
            end = start + len(episode.observations.data)
            own_leaves = [leaf[start:end] for leaf in leaves]
            if episode.observations.finalized:
                episode.observations.data = tree.unflatten_as(self._structure, own_leaves)
            else:
                episode.observations.data = self._unstack(own_leaves)
            episode.observation_space = self._space
            start = end
        return sample

    @property
    def observation_nbytes(self) -> int:
        """All bytes held for observations, including the numbers that stand for them in episodes."""
        held = 0
        for page in self._pages.pages.values():
            held += sum(array.nbytes for array in page)
        for episode in self.episodes:
            references = episode.observations.data
            if isinstance(references, np.ndarray):
                held += references.nbytes
            else:
                held += sum(sys.getsizeof(part) for part in [references, *references])
        return held

    def memory_report(self) -> MemoryReport:
        """Bytes held for observations, against what the arrays of RLlib's buffer take."""
        page = self._pages.newest()
        item_bytes = sum(math.prod(array.shape[1:]) * array.dtype.itemsize for array in page)
        uncompressed = item_bytes * len(_references(self.episodes))
        codec = "; ".join(dict.fromkeys(array.codec for array in page))
        report = MemoryReport(self.observation_nbytes, uncompressed, codec)
        return dataclasses.replace(report, keys={"observations": report})

    def get_state(self) -> State:
        """A versioned state that can be pickled, and stays compressed."""
        space = None if self._space is None else gym_space_to_dict(self._space)
        return stamp(
            _KIND,
            rllib=super().get_state(),
            prioritized=isinstance(self, PrioritizedEpisodeReplayBuffer),
            pages=dict(self._pages.pages),
            structure=self._structure,
            space=space,
        )

    def set_state(self, state: State) -> None:
        """Become what ``get_state`` described, or raise FormatError and stay as before."""
        with restoring(state, _KIND) as state:
            if state["prioritized"] != isinstance(self, PrioritizedEpisodeReplayBuffer):
                raise ValueError("a prioritized and a uniform buffer cannot take each other's state")
            space = None if state["space"] is None else gym_space_from_dict(state["space"])
            structure = state["structure"]
            earlier_state = super().get_state()
            earlier_episodes = self.episodes
            pages = copy.copy(self._pages)
            try:
                self.episodes = deque()  # RLlib restores episodes only into an empty buffer
                super().set_state(copy.deepcopy(state["rllib"]))
                pages.restore(dict(state["pages"]), _references(self.episodes))
            except BaseException:
                super().set_state(earlier_state)
                self.episodes = earlier_episodes
                raise
            self._pages = pages
            self._structure = structure
            self._space = space

    def _store_chunk(self, chunk: SingleAgentEpisode, latest: dict[str, list[int]]) -> SingleAgentEpisode:
        """Store a chunk's observations, and return a copy of the chunk that holds their references.

        :param latest: the references of the last chunk of each episode that this call of ``add`` has stored.
        """
        if not isinstance(chunk, SingleAgentEpisode):
            raise TypeError(f"this buffer holds SingleAgentEpisode, not {type(chunk).__name__}")
        if chunk.id_ not in latest and chunk.id_ in self.episode_id_to_index:
            index = self.episode_id_to_index[chunk.id_] - self._num_episodes_evicted
            latest[chunk.id_] = self.episodes[index].observations.data
        earlier = latest.get(chunk.id_, [])

        # A later chunk begins with the observation that its episode ends with, after a few that it looks back on.
        given = chunk.observations
        references = []
        for position, leaves in enumerate(self._split(given)):
            steps_back = given.lookback - position
            if 0 <= steps_back < len(earlier):
                reference = int(earlier[-1 - steps_back])
                if self._pages.holds(reference, leaves):
                    references.append(reference)
                    continue
                if steps_back == 0:
                    raise ValueError(
                        f"a chunk of episode {chunk.id_} does not begin with the episode's last observation"
                    )
            references.append(self._pages.append(chunk.id_, leaves))
        if chunk.is_done:
            self._pages.release(chunk.id_)
        latest[chunk.id_] = references

        numbered = copy.copy(chunk)
        data = np.array(references) if given.finalized else references
        numbered.observations = InfiniteLookbackBuffer(data, given.lookback)
        numbered.observation_space = None
        numbered._last_added_observation = None  # noqa: SLF001
        return numbered

    def _split(self, observations: InfiniteLookbackBuffer) -> list[Leaves]:
        """The leaves of each observation of a chunk. All must be like the first that was stored."""
        data = observations.data
        if observations.finalized:  # then it is one nest, whose leaves have an axis of time
            data = [tree.unflatten_as(data, leaves) for leaves in zip(*tree.flatten(data), strict=True)]
        wanted = [(array.shape[1:], array.dtype.name) for array in self._pages.newest()]
        items: list[Leaves] = []
        for observation in data:
            leaves = [as_numbers(leaf, "an observation") for leaf in tree.flatten(observation)]
            structure = tree.map_structure(lambda _: None, observation)
            found = [(leaf.shape, leaf.dtype.name) for leaf in leaves]
            if not wanted:  # this is the buffer's first
                wanted = found
                self._structure = structure
            if structure != self._structure or found != wanted:
                raise ValueError(
                    f"an observation is nested as {structure} and has the shapes and dtypes {found}, "
                    f"but earlier ones are nested as {self._structure} and have {wanted}"
                )
            items.append(leaves)
        return items

    def _unstack(self, leaves: Leaves) -> list[Nest]:
        """A list of observations, from leaves that have an axis of time."""
        return [tree.unflatten_as(self._structure, item) for item in zip(*leaves, strict=True)]


class CompressedPrioritizedEpisodeReplayBuffer(CompressedEpisodeReplayBuffer, PrioritizedEpisodeReplayBuffer):
    """RLlib's ``PrioritizedEpisodeReplayBuffer``, which is DQN's default, with observations compressed.

    It takes RLlib's arguments, and those of :class:`CompressedEpisodeReplayBuffer`.
    """


def _references(episodes: Sequence[SingleAgentEpisode]) -> np.ndarray:
    """The references of all these episodes, in order."""
    each = [np.asarray(episode.observations.data, np.int64) for episode in episodes]
    return np.concatenate([np.zeros(0, np.int64), *each])
