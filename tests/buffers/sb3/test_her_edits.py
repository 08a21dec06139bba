"""An edited HER buffer samples as SB3's does after it is stored or compressed, or it refuses to be stored."""

import pickle

import numpy as np
import pytest
from oracle import assert_same_samples
from stable_baselines3 import SAC, HerReplayBuffer
from stable_baselines3.common.vec_env import DummyVecEnv
from toys import Reach, transitions

import sb3buf


def filled(cls, env, steps=45):
    buffer = cls(40, env.observation_space, env.action_space, env, "cpu", copy_info_dict=True)
    for transition in transitions(env, steps):
        buffer.add(*transition)
    return buffer


@pytest.fixture
def env():
    return DummyVecEnv([lambda: Reach(continuous=True, shape=(36, 36, 1))])


@pytest.mark.parametrize("how", ["pickle", "file", "compress"])
@pytest.mark.parametrize(("name", "value"), [("her_ratio", 0.25), ("n_sampled_goal", 1)])
def test_the_share_of_relabelled_samples_is_kept(how, name, value, env, tmp_path):
    theirs = filled(HerReplayBuffer, env)
    ours = filled(HerReplayBuffer if how == "compress" else sb3buf.CompressedHerReplayBuffer, env)
    setattr(ours, name, value)
    theirs.her_ratio = 0.25 if name == "her_ratio" else 0.5
    if how == "compress":  # SB3's buffer draws by this alone
        ours.her_ratio = theirs.her_ratio
    if how == "compress":
        model = SAC("MultiInputPolicy", env, buffer_size=40, replay_buffer_class=HerReplayBuffer, device="cpu")
        model.replay_buffer = ours
        sb3buf.compress(model)
        ours = model.replay_buffer
    else:
        sb3buf.save(ours, tmp_path / "her")
        ours = sb3buf.load(tmp_path / "her") if how == "file" else pickle.loads(pickle.dumps(ours))
        ours.set_env(env)
    assert isinstance(ours, sb3buf.CompressedHerReplayBuffer)
    assert_same_samples(ours, theirs)


@pytest.mark.parametrize(
    ("name", "edit", "cause"),
    [
        ("infos", lambda it: it[:20], "20 infos for 40"),
        ("ep_start", lambda it: it + 41, "outside the buffer"),
        ("_current_ep_start", lambda it: np.tile(it, 2), "episode starts"),
    ],
)
def test_what_would_not_load_does_not_replace_a_checkpoint(name, edit, cause, env, tmp_path):
    buffer = filled(sb3buf.CompressedHerReplayBuffer, env)
    sb3buf.save(buffer, tmp_path / "her")
    setattr(buffer, name, edit(getattr(buffer, name)))
    with pytest.raises(ValueError, match=cause):
        sb3buf.save(buffer, tmp_path / "her")
    assert sb3buf.load(tmp_path / "her").pos == 5


def test_a_buffer_that_was_reset_samples_as_a_new_one(env):
    ours = filled(sb3buf.CompressedHerReplayBuffer, env)
    ours.reset()
    for transition in transitions(env, 20):
        ours.add(*transition)
    assert_same_samples(ours, filled(HerReplayBuffer, env, 20), 100)


def test_a_file_keeps_the_types_within_an_info(env, tmp_path):
    buffer, info = filled(sb3buf.CompressedHerReplayBuffer, env, 3), {(1, 2): [(3,), [4]], "": (np.int8(5), True, None)}
    buffer.infos[1, 0] = info
    sb3buf.save(buffer, tmp_path / "her")
    assert repr(sb3buf.load(tmp_path / "her").infos[1, 0]) == repr(info)
