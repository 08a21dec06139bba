"""The compressed episode buffers beside RLlib's own. Nothing here starts Ray; DQN runs in test_ray_cluster.py."""

import copy
import gc
import pickle
import tracemalloc

import numpy as np
import pytest
from distributed_games import Blocks, assert_same
from gymnasium.wrappers import FrameStackObservation
from ray.rllib.env.single_agent_episode import SingleAgentEpisode
from ray.rllib.utils.replay_buffers import EpisodeReplayBuffer, PrioritizedEpisodeReplayBuffer

import sb3buf
from sb3buf.codecs.options import OPTIONS
from sb3buf.distributed import CompressedEpisodeReplayBuffer, CompressedPrioritizedEpisodeReplayBuffer

pytestmark = pytest.mark.xdist_group("ray")

UNIFORM = CompressedEpisodeReplayBuffer, EpisodeReplayBuffer
PRIORITIZED = CompressedPrioritizedEpisodeReplayBuffer, PrioritizedEpisodeReplayBuffer
TRANSITIONS = {"n_step": 1, "batch_length_T": 0, "sample_episodes": True}


def rounds(make=Blocks, envs=3, length=2, numpy=True):
    """Endless lists of chunks, as an env runner cuts them."""

    def begin(env, seed=None):
        episode = SingleAgentEpisode(observation_space=env.observation_space, action_space=env.action_space)
        episode.add_env_reset(*env.reset(seed=seed))
        return episode

    games = [make() for _ in range(envs)]
    running = [begin(env, seed) for seed, env in enumerate(games)]
    while True:
        chunks = []
        for number, env in enumerate(games):
            episode = running[number]
            while len(episode) < length and not episode.is_done:
                action = episode.t % 3
                obs, reward, terminated, truncated, info = env.step(action)
                episode.add_env_step(obs, action, reward, info, terminated=terminated, truncated=truncated)
            running[number] = begin(env) if episode.is_done else episode.cut(len_lookback_buffer=1)
            chunks.append(episode.to_numpy() if numpy else episode)
        yield chunks


def fill(buffers, source, count):
    for _, chunks in zip(range(count), source, strict=False):
        for buffer in buffers:
            buffer.add(chunks)


def sample(buffer, **options):
    buffer.rng = np.random.default_rng(3)
    drawn = buffer.sample(12, **options)
    if isinstance(drawn, dict):
        return drawn
    return [
        [
            [part.data, part.lookback, part.finalized]
            for part in (e.observations, e.actions, e.rewards, e.infos, *e.extra_model_outputs.values())
        ]
        + [e.t_started, e.is_terminated, e.is_truncated, e.observation_space, e.observations.space]
        for e in drawn
    ]


@pytest.mark.parametrize(
    ("kind", "numpy"), [("image", True), ("float", False), ("dict", True), ("dict", False), ("tuple", True)]
)
def test_samples_equal_rllibs_through_evictions(kind, numpy):
    ours, stock = (cls(60, batch_length_T=0) for cls in UNIFORM)
    ways = [
        TRANSITIONS,
        {**TRANSITIONS, "n_step": 3},
        {**TRANSITIONS, "n_step": (1, 4)},
        {**TRANSITIONS, "batch_length_T": 4, "lookback": 1},
    ]
    if kind in ("image", "float") or not numpy:  # RLlib's own cannot batch nests of arrays
        ways.append({"batch_length_T": 5})
    source = rounds(lambda: Blocks(kind), numpy=numpy)
    for _ in range(4):
        fill([ours, stock], source, 6)
        for way in ways:
            assert_same(sample(ours, **way), sample(stock, **way))
    assert ours.get_added_timesteps() > 2 * len(ours) == 2 * len(stock)


@pytest.mark.parametrize("to_numpy", [False, True])
def test_prioritized_samples_equal_rllibs(to_numpy):
    ours, stock = (cls(60, alpha=0.6) for cls in PRIORITIZED)
    source = rounds()
    for _ in range(4):
        fill([ours, stock], source, 6)
        assert_same(*(sample(buffer, n_step=2, beta=0.4, to_numpy=to_numpy) for buffer in (ours, stock)))
        for buffer in (ours, stock):
            buffer.update_priorities(np.arange(1.0, 13.0))


def test_chunks_of_one_episode_in_one_call_are_stored_once_and_left_unchanged():
    chunks = [chunk for _, some in zip(range(8), rounds(envs=1), strict=False) for chunk in some]
    before = copy.deepcopy(chunks)
    ours, stock = (cls(100, batch_length_T=0) for cls in UNIFORM)
    ours.add(chunks), stock.add(chunks)
    assert_same(sample(ours, **TRANSITIONS), sample(stock, **TRANSITIONS))
    assert all(one.observations == other.observations for one, other in zip(chunks, before, strict=True))
    assert ours.memory_report().uncompressed == sum(episode.observations.data.nbytes for episode in stock.episodes)


class Noise(Blocks):
    def render(self):
        return self.np_random.integers(256, size=(self.size, self.size, 3), dtype=np.uint8)

    def step(self, action):
        obs, reward, _, _, info = super().step(action)
        return obs, reward, False, self.time == 50, info


def test_stacks_of_interleaved_envs_share_their_frames():
    buffer = CompressedEpisodeReplayBuffer(10_000)
    fill([buffer], rounds(lambda: FrameStackObservation(Noise(), 4), length=1), 150)
    assert buffer.memory_report().ratio > 3  # noise does not compress, so only sharing can give this


def test_memory_levels_off_and_the_report_covers_it():
    source = rounds(Noise, envs=2, length=25)
    fill([CompressedEpisodeReplayBuffer()], source, 2)  # loads the kernels
    tracemalloc.start()
    try:
        buffer = CompressedEpisodeReplayBuffer(500)
        fill([buffer], source, 45)
        gc.collect()  # RLlib's spent episodes wait in reference cycles
        held = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert 0.8 * held < buffer.observation_nbytes < min(held, (500 + 4 * 256) * 42 * 42 * 3)


@pytest.mark.parametrize("classes", [UNIFORM, PRIORITIZED])
def test_state_restores_into_a_used_buffer_and_both_go_on(classes):
    ours, stock, restored = (cls(60, batch_length_T=0) for cls in (*classes, classes[0]))
    source = rounds(lambda: Blocks("dict"))
    fill([ours, stock], source, 15)
    fill([restored], rounds(), 2)
    restored.set_state(pickle.loads(pickle.dumps(ours.get_state())))
    for _ in range(2):
        assert_same(sample(restored, **TRANSITIONS), sample(stock, **TRANSITIONS))
        assert_same(sample(ours, **TRANSITIONS), sample(stock, **TRANSITIONS))
        fill([ours, stock, restored], source, 3)


@pytest.mark.parametrize(
    ("change", "cause"),
    [({"version": 99}, "version 99"), ({"pages": {}}, "page 0"), ({"prioritized": True}, "prioritized")],
)
def test_a_bad_state_changes_nothing(change, cause):
    buffer, other = (CompressedEpisodeReplayBuffer(60, batch_length_T=0) for _ in range(2))
    fill([buffer], rounds(), 3), fill([other], rounds(), 5)
    before = sample(buffer, **TRANSITIONS)
    with pytest.raises(sb3buf.FormatError, match=cause):
        buffer.set_state({**other.get_state(), **change})
    assert_same(sample(buffer, **TRANSITIONS), before)


def test_a_refused_add_changes_nothing():
    ours, stock = (cls(60, batch_length_T=0) for cls in UNIFORM)
    source = rounds(length=1)
    fill([ours, stock], source, 1)
    good = next(source)
    broken = copy.deepcopy(next(chunk for chunk in good if chunk.t_started))
    broken.observations.data += 1
    for bad, error, cause in [
        (next(rounds(lambda: Blocks(size=20)))[0], ValueError, r"\(20, 20, 3\).*\(42, 42, 3\)"),
        (next(rounds(lambda: Blocks("float")))[0], ValueError, "float32.*uint8"),
        (next(rounds(lambda: Blocks("dict")))[0], ValueError, "nested"),
        (SingleAgentEpisode(observations=["text"]), ValueError, "numbers"),
        (broken, ValueError, "does not begin with"),
        ({"obs": 1}, TypeError, "SingleAgentEpisode"),
    ]:
        with pytest.raises(error, match=cause):
            ours.add([*(chunk for chunk in good if chunk.id_ != broken.id_), bad])
    ours.add(good), stock.add(good)
    assert_same(sample(ours, **TRANSITIONS), sample(stock, **TRANSITIONS))


def test_compression_arguments():
    buffer = CompressedEpisodeReplayBuffer(compression_method="gzip", compression_kwargs={"level": 1})
    fill([buffer], rounds(), 2)
    assert "gzip" in buffer.memory_report().codec
    with pytest.raises(ValueError, match="nearest is 'zstd'"):
        CompressedEpisodeReplayBuffer(compression_method="zsdt")


def test_no_argument_of_the_other_buffers_is_ignored():
    """RLlib's constructor takes any keyword."""
    ours = OPTIONS - {"compression_method", "compression_kwargs"}
    assert "directory" in ours
    for name in ours:
        with pytest.raises(TypeError, match=f"takes no {name}"):
            CompressedPrioritizedEpisodeReplayBuffer(10, **{name: 1})
