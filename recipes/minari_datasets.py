"""A recording to a Minari dataset and back, an episode at a time; and from there into a replay buffer."""

import os
import tempfile
from typing import Any
from unittest.mock import patch

import minari
import numpy as np
from ale_py.vector_env import AtariVectorEnv
from minari.data_collector import EpisodeBuffer

import sb3buf

STEPS, ENVS, LONGEST_EPISODE = 70, 2, 120


def with_final(observations: Any, finals: Any) -> Any:
    """Minari keeps an episode's final observation after the others."""
    if isinstance(observations, dict):
        return {key: with_final(it, finals[key]) for key, it in observations.items()}
    return np.concatenate([observations, finals[-1:]])


def to_minari(recording: sb3buf.TrajectoryBuffer, dataset_id: str) -> minari.MinariDataset:
    spaces = {"observation_space": recording.space["observation"], "action_space": recording.space["action"]}
    # Unless it is told not to, Minari stores images as JPEG, which changes them.
    dataset = minari.create_dataset_from_buffers(dataset_id, [], **spaces, jpeg_encoding=False)
    for episode in recording.episodes(whole_only=True):
        if episode["terminated"][-1] or episode["truncated"][-1]:  # only then is the final observation known
            steps = EpisodeBuffer(
                observations=with_final(episode["observation"], episode["terminal_observation"]),
                actions=episode["action"],
                rewards=episode["reward"],
                terminations=episode["terminated"],
                truncations=episode["truncated"],
            )
            dataset.update_dataset_from_buffer([steps])
    return dataset


def from_minari(dataset: minari.MinariDataset) -> sb3buf.TrajectoryBuffer:
    return sb3buf.TrajectoryBuffer.from_episodes(dataset, max_length=int(dataset.total_steps))


def record() -> sb3buf.TrajectoryBuffer:
    env = sb3buf.VectorRecorder(AtariVectorEnv("breakout", ENVS, max_num_frames_per_episode=LONGEST_EPISODE), STEPS)
    env.action_space.seed(0)
    env.reset(seed=0)
    for _ in range(STEPS):
        env.step(env.action_space.sample())
    env.close()
    return env.buffer


if __name__ == "__main__":
    played = record()
    with tempfile.TemporaryDirectory() as folder, patch.dict(os.environ, MINARI_DATASETS_PATH=folder):
        to_minari(played, "breakout/random-v0")
        back = from_minari(minari.load_dataset("breakout/random-v0"))
    replay = sb3buf.CompressedReplayBuffer(len(back), played.space["observation"], played.space["action"])
    added = sb3buf.fill_replay(replay, back)
    print(replay.memory_report())

    for before, after in zip(played.episodes(whole_only=True), back.episodes(), strict=True):
        assert np.array_equal(before["terminal_observation"][-1], after["next_observations"][-1])
        assert all(np.array_equal(before[key], after[f"{key}s"]) for key in ("observation", "action", "reward"))
        assert np.array_equal(
            [before["terminated"], before["truncated"]], [after["terminations"], after["truncations"]]
        )
    assert added == len(back) and replay.dones.sum() == back.count_episodes() > 1
    print(f"{back.count_episodes()} episodes came back unchanged, as {added} transitions.")
