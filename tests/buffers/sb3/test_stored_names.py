"""A pickle names classes and functions by their module paths. Those that any release wrote still open, whole."""

import gzip
import pickle

import named_samples
import numpy as np
import pytest
import samples
from oracle import assert_same
from stable_baselines3 import DQN
from toys import Masks

import sb3buf
import sb3buf.distributed


def stored(*names):
    """Runs a test with each name, and the path of each release's pickle of that name."""
    return pytest.mark.parametrize(("name", "path"), samples.stored(names, "{}.pkl.gz"))


def load(path):
    return pickle.loads(gzip.decompress(path.read_bytes()))


def assert_draw_alike(draw, loaded, built):
    batches = []
    for buffer in (loaded, built):
        np.random.seed(0)
        batches.append(draw(buffer))
    assert_same(*batches)


@stored(*(kind.lower() for kind in named_samples.CONTRIB))
def test_a_contrib_rollout_gives_its_batches(name, path):
    pytest.importorskip("sb3_contrib")
    loaded = load(path)
    built = named_samples.BUILDERS[name]()
    assert type(loaded) is type(built)
    assert_draw_alike(lambda buffer: list(buffer.get(4)), loaded, built)


@stored("dataset")
def test_a_dataset_gives_its_windows(name, path):
    loaded = load(path)
    built = named_samples.BUILDERS[name]()
    assert len(loaded) == len(built) > 0
    assert_same(list(loaded), list(built))


@stored("replaced-arrays", "own-class")
def test_a_replay_buffer_gives_its_batches_and_takes_more_steps(name, path):
    loaded = load(path)
    built = named_samples.BUILDERS[name]()
    assert type(loaded).__name__ == type(built).__name__
    assert type(loaded.observations) is type(built.observations)
    for steps in (range(0), range(14, 17)):
        for buffer in (loaded, built):
            samples.replay("replay", steps, buffer)
        assert_draw_alike(lambda buffer: buffer.sample(64), loaded, built)


@stored("compressed-dqn", "prioritized-dqn")
def test_a_whole_model_keeps_its_transitions_and_goes_on_learning(name, path):
    loaded = load(path)
    built = named_samples.BUILDERS[name]()
    assert isinstance(loaded, sb3buf.PrioritizedDQN if name == "prioritized-dqn" else sb3buf.compressed(DQN))
    assert_draw_alike(lambda model: model.replay_buffer.sample(4), loaded, built)
    loaded.set_env(Masks())
    loaded.learning_starts = 0
    assert loaded.learn(8).replay_buffer.size() == 9


@pytest.mark.xdist_group("ray")
@stored("episodes", "prioritized-episodes", "episodes-state")
def test_an_rllib_buffer_keeps_its_episode_and_takes_another(name, path):
    pytest.importorskip("ray.rllib")
    loaded = load(path)
    if name == "episodes-state":
        state = loaded
        loaded = sb3buf.distributed.CompressedEpisodeReplayBuffer(50)
        loaded.set_state(state)
    another = named_samples.episode()
    another.id_ = "another"
    loaded.add([another])
    assert len(loaded) == 2 * named_samples.STEPS
    for drawn in loaded.sample(32, n_step=1, batch_length_T=0, sample_episodes=True):
        assert_same(drawn.get_observations(0), samples.picture(drawn.t_started))


@pytest.mark.xdist_group("ray")
@stored("rllib-classes")
def test_an_rllib_checkpoint_finds_its_classes(name, path):
    pytest.importorskip("ray.rllib")
    assert load(path) == named_samples.rllib_classes()
