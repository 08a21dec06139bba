import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import sb3buf
from sb3buf import hub
from sb3buf.envs import workload
from sb3buf.hub import data_folder
from sb3buf.hub._train import _SCORE_SEED, _save

LEARNERS = ("ppo", "dqn")


@pytest.fixture
def folder(tmp_path):
    """A user's folder that holds a copy of the shipped PPO runs on basic."""
    shutil.copytree(data_folder() / "runs/ppo/basic", tmp_path / "my runs/runs/ppo/basic")
    return tmp_path / "my runs"


def shipped_returns(agent, task, seed):
    return np.array(json.loads((data_folder() / f"runs/{agent}/{task}/seed{seed}.json").read_text())["returns"])


def test_scores_are_runs_by_tasks():
    scores = hub.load_scores()
    assert {agent: array.shape for agent, array in scores.items()} == dict.fromkeys(hub.AGENTS, (3, 3))
    assert scores["dqn"][2, 1] == shipped_returns("dqn", hub.TASKS[1], 2).mean()
    chosen = hub.load_scores(tasks=["health_gathering", "sb3buf/basic-v0"])
    assert np.array_equal(chosen["ppo"], scores["ppo"][:, [2, 0]])


def test_curves_are_runs_by_points():
    curves = hub.load_curves()
    assert tuple(curves) == LEARNERS
    for by_kind in curves.values():
        for kind in ("train", "eval"):
            assert tuple(by_kind[kind]) == hub.TASKS
            for steps, returns in by_kind[kind].values():
                assert returns.shape == (3, len(steps)) and (np.diff(steps) > 0).all()
                assert returns[:, -1].mean() > np.nanmean(returns[:, :2])


def test_other_views_have_three_runs_of_their_own():
    seen = []
    for views in ("rgb", "mask", ("rgb", "mask")):
        steps, returns = hub.load_curves(observation=views)["ppo"]["train"]["defend_the_center"]
        assert returns.shape == (3, 40) and steps[-1] == 71_680
        assert hub.load_scores(tasks=["defend_the_center"], observation=views)["ppo"].shape == (3, 1)
        seen += [tuple(run) for run in returns]
    assert len(set(seen)) == 9
    with pytest.raises(FileNotFoundError, match="no runs that observe 'depth'"):
        hub.load_curves(observation="depth")
    with pytest.raises(ValueError, match="observation must be"):
        hub.load_curves(observation="../basic")


@pytest.mark.slow
def test_a_run_on_other_views_lies_beside_that_on_masks_and_loads(folder):
    views, before = ("depth", "mask"), hub.load_scores(folder)
    run = hub.train("ppo", "basic", steps=4, folder=folder, episodes=1, observation=views)
    assert np.array_equal(hub.load_scores(folder)["ppo"], before["ppo"])
    assert hub.load_scores(folder, observation=views)["ppo"].tolist() == [[run.score]]
    policy = hub.load_model("ppo", "basic", folder=folder, observation=views)
    assert policy.observation_space == run.policy.observation_space
    assert hub.evaluate(policy, "basic", 1, _SCORE_SEED, observation=views).tolist() == run.returns.tolist()
    for other in ("mask", views[::-1]):
        with pytest.raises(ValueError, match="not made for observation"):
            hub.evaluate(policy, "basic", 1, observation=other)


@pytest.mark.parametrize("task", hub.TASKS)
@pytest.mark.parametrize("agent", LEARNERS)
@pytest.mark.slow
def test_a_shipped_model_reproduces_its_score(agent, task):
    episodes = {"basic": 6, "defend_the_center": 3, "health_gathering": 1}[task]
    recorded = shipped_returns(agent, task, 0)
    returns = hub.evaluate(hub.load_model(agent, task), task, episodes, _SCORE_SEED)
    # These are the score's first episodes; another CPU's rounding may send them another way.
    spread = max(recorded.std(), 0.15 * recorded.mean())  # a perfect score has no spread of its own
    assert abs(returns.mean() - recorded[:episodes].mean()) <= 3 * spread / episodes**0.5
    assert returns.mean() > shipped_returns("random", task, 0).mean()


@pytest.mark.parametrize("agent, steps", [("ppo", 512), ("dqn", 1040)])
@pytest.mark.slow
def test_a_trained_run_loads_from_a_users_folder(tmp_path, agent, steps):
    threads = torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        run = hub.train(agent.upper(), "sb3buf/basic-v0", seed=7, steps=steps, folder=tmp_path, episodes=1)
        assert torch.get_num_threads() == 3
    finally:
        torch.set_num_threads(threads)
    assert {path.name for path in tmp_path.rglob("*.*")} == {"seed7.json", "seed7.safetensors"}
    assert hub.load_scores(tmp_path)[agent].tolist() == [[run.score]]
    for kind, curve in run.curves.items():
        assert curve.steps[-1] == steps
        np.testing.assert_equal(hub.load_curves(tmp_path)[agent][kind]["basic"], curve)

    generator = torch.get_rng_state()
    loaded = hub.load_model(agent, "basic", 7, folder=tmp_path).state_dict()
    assert torch.equal(generator, torch.get_rng_state())
    for name, tensor in run.policy.state_dict().items():
        assert "target" in name or torch.equal(loaded[name], tensor)


def test_the_random_agent_repeats_its_shipped_episodes(tmp_path):
    run = hub.train("random", "basic", seed=1, folder=tmp_path, episodes=3)
    assert np.array_equal(run.returns, shipped_returns("random", "basic", 1)[:3])
    assert hub.load_curves(tmp_path) == {}


@pytest.mark.slow
def test_the_demo_reports_reward_and_memory(capsys, monkeypatch):
    monkeypatch.setattr("sb3buf.hub._train._DEMO_EPISODES", 1)
    hub.demo(steps=512)
    printed = capsys.readouterr()
    assert "before" in printed.out and "after" in printed.out and "ratio" in printed.out.lower()
    assert "512/512" in printed.err


@pytest.mark.parametrize(
    "arguments, message",
    [
        (("../ppo", "basic"), "unknown agent"),
        (("ppo", "../basic"), "unknown env_id"),
        (("ppo", "basic", "0/.."), "seed"),
        (("ppo", "basic", -1), "seed"),
        (("ppo", "basic", 0, 0), "steps"),
    ],
)
def test_train_refuses_bad_arguments_and_writes_nothing(tmp_path, arguments, message):
    with pytest.raises(ValueError, match=message):
        hub.train(*arguments, folder=tmp_path)
    assert not list(tmp_path.iterdir())


def test_what_is_missing_is_named(folder, tmp_path):
    with pytest.raises(FileNotFoundError, match="it has ppo/basic/seed0"):
        hub.load_model("ppo", "basic", 1, folder=folder)
    with pytest.raises(ValueError, match="has no model"):
        hub.load_model("random", "basic")
    with pytest.raises(ValueError, match="no runs on take_cover"):
        hub.load_scores(folder, ["take_cover"])
    with pytest.raises(FileNotFoundError, match="holds no runs"):
        hub.load_scores(tmp_path)
    with pytest.raises(FileNotFoundError, match="no folder"):
        hub.load_curves(tmp_path / "absent")


def test_runs_that_make_no_array_are_refused(folder):
    basic, other = folder / "runs/ppo/basic", folder / "runs/ppo/defend_the_center"
    other.mkdir()
    shutil.copy(data_folder() / "runs/ppo/defend_the_center/seed0.json", other)
    with pytest.raises(ValueError, match="as many runs on each task"):
        hub.load_scores(folder)
    assert hub.load_scores(folder, ["basic"])["ppo"].shape == (3, 1)
    shutil.copy(other / "seed0.json", basic / "seed3.json")
    with pytest.raises(ValueError, match="do not line up"):
        hub.load_curves(folder)


@pytest.mark.parametrize(
    "suffix, damage, message",
    [
        ("safetensors", lambda data: data[:-1] + bytes([data[-1] ^ 1]), "damaged"),
        ("json", lambda data: data[:100], "not valid JSON"),
        ("json", lambda data: b"[]", "not the record"),
        ("json", lambda data: data.replace(b'"format": 1', b'"format": 2'), "format 2"),
        ("json", lambda data: data.replace(b'"actions": 4', b'"actions": 5'), "does not fit"),
    ],
)
def test_a_damaged_model_is_refused(folder, suffix, damage, message):
    path = folder / f"runs/ppo/basic/seed0.{suffix}"
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(ValueError, match=message):
        hub.load_model("ppo", "basic", folder=folder)


def test_shipped_recordings_hold_their_workloads():
    for name, steps in hub.RECORDINGS.items():
        recording = hub.load_recording(name)
        assert (len(recording), recording.batch_size) == (steps, 4)
        assert recording[-1, 0]["observation"].shape == (3 if name == "rgb" else 1, 144, 256)
    start = hub.load_recording("masks")[:20]
    for step, (obs, _, action, reward, done, _) in enumerate(workload("masks", steps=20)):
        played = {"observation": obs, "action": action, "reward": reward, "done": done}
        np.testing.assert_equal({key: field[step] for key, field in start.items()}, played)


def test_a_users_recording(tmp_path):
    stream = workload("noise", steps=3)
    (tmp_path / "recordings").mkdir()
    sb3buf.save(hub.record(stream), tmp_path / "recordings/mine.sb3buf")
    assert np.array_equal(hub.load_recording("mine", tmp_path)[:]["observation"], [t.obs for t in stream])
    with pytest.raises(FileNotFoundError, match="it has mine"):
        hub.load_recording("masks", tmp_path)
    with pytest.raises(FileNotFoundError, match="it has mine"):
        hub.load_recording("../recordings/mine", tmp_path)


def test_a_run_whose_weights_cannot_be_written_leaves_the_earlier_record(tmp_path):
    (record := tmp_path / "seed0.json").write_text("earlier")
    (tmp_path / "seed0.safetensors").mkdir()
    with pytest.raises(ValueError, match="folder"):
        _save(hub.Run("ppo", "basic", 0, 0, np.zeros(1), {}, hub.load_model("ppo", "basic")), record)
    assert record.read_text() == "earlier" and len(list(tmp_path.iterdir())) == 2


def test_an_empty_path_is_not_taken_for_the_current_folder(folder, monkeypatch):
    monkeypatch.chdir(folder)
    with pytest.raises(ValueError, match="must be the path of a folder"):
        hub.train("random", "basic", episodes=1, folder="")
    with pytest.raises(ValueError, match="must be the path of a folder"):
        hub.load_scores("")
    command = [sys.executable, data_folder() / "rebuild.py", "recordings", ""]
    assert "must be the path of a folder" in subprocess.run(command, capture_output=True, text=True).stderr
    assert [path.as_posix() for path in Path().glob("*/*")] == ["runs/ppo"]
