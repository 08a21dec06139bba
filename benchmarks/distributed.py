"""Other machines: Ray's actors, a remote game, and RLlib's replay.

Imports are local, since the game's process runs this module too and must load neither torch nor Ray.
"""

import json
import subprocess
import sys
import time
import zlib
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from functools import partial
from typing import Any

import numpy as np
import psutil
from gymnasium import spaces

import sb3buf
from benchmarks.markdown import Row
from sb3buf import distributed, envs, lab
from sb3buf.envs import DoomEnv

Figures = dict[str, Any]

BUTTONS = ("MOVE_FORWARD", "TURN_LEFT", "TURN_RIGHT", "MOVE_LEFT", "MOVE_RIGHT", "ATTACK")  # the masks workload's
MASKS = partial(DoomEnv, "deathmatch", buttons=BUTTONS, multi_discrete=True)


def _masks_actions(steps: int) -> list[np.ndarray]:
    return [transition.action for transition in envs.workload("masks", steps)]


def _play(env: Any, actions: list[np.ndarray]) -> tuple[float, float]:
    """Seconds, and bytes over the loopback interface, for each step of one env."""

    def loopback() -> int:
        return sum(nic.bytes_sent for name, nic in psutil.net_io_counters(True).items() if name in ("lo", "lo0"))

    env.seed(0)
    env.reset()
    sent, start = loopback(), time.perf_counter()
    for action in actions:
        env.step(action)
    count = len(actions) * env.num_envs
    return (time.perf_counter() - start) / count, (loopback() - sent) / count


def actors(shrink: int) -> Iterator[Row]:
    """The masks workload, in the best of three runs. Whatever else uses loopback meanwhile is counted too."""
    from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv

    steps = max(1024 // shrink, 1)
    actions = _masks_actions(steps)
    makers: dict[str, Callable[..., Any]] = {
        "DummyVecEnv": DummyVecEnv,
        "SubprocVecEnv": SubprocVecEnv,
        "RayVecEnv, 2 envs an actor": partial(distributed.RayVecEnv, envs_per_actor=2),
        "RayVecEnv, 4 envs an actor": partial(distributed.RayVecEnv, envs_per_actor=4),
    }
    for name, make in makers.items():
        runs = []
        with closing(make([MASKS] * 4)) as env:
            for _ in range(3):
                start = time.process_time()
                seconds, traffic = _play(env, actions)
                runs.append((seconds, traffic, (time.process_time() - start) / (4 * steps)))
        seconds, traffic, learner = np.min(runs, axis=0)
        yield {
            "Env": name,
            "Steps a second": 1 / seconds,
            "Learner's CPU, µs": learner,
            "Traffic, B": traffic if "Ray" in name else None,
        }


def game(address: str) -> None:
    """The client: plays Doom's grey screen until the server closes, then prints what it sent."""
    from PIL import Image

    checksums = []

    def frame(screen: np.ndarray) -> np.ndarray:
        return np.asarray(Image.fromarray(screen).convert("L"), np.float32)[..., None] / 255

    buttons = (*BUTTONS, "MOVE_BACKWARD", "SPEED", "USE")
    env = DoomEnv("deathmatch", "rgb", (320, 240), buttons=buttons, multi_discrete=True)
    with closing(env), distributed.PolicyClient(address, connect_timeout=0) as client, suppress(ConnectionError):
        obs = frame(env.reset(seed=0)[0])
        while True:
            episode, terminated, truncated = client.start_episode(), False, False
            while not (terminated or truncated):
                checksums.append(zlib.crc32(obs.tobytes()))
                screen, reward, terminated, truncated, _ = env.step(client.get_action(episode, obs))
                client.log_returns(episode, reward)
                obs = frame(screen)
            client.end_episode(episode, obs, truncated)
            obs = frame(env.reset()[0])
    loaded = [name for name in ("torch", "stable_baselines3", "ray") if name in sys.modules]
    print(json.dumps({"checksums": checksums, "sent": client.bytes_sent, "loaded": loaded}))


def remote_figures(steps: int) -> Figures:
    """One PPO rollout and update, on stacks of four float32 frames from a ViZDoom in another process."""
    import torch
    from stable_baselines3 import PPO
    from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
    from stable_baselines3.common.vec_env import VecFrameStack

    class SmallCNN(BaseFeaturesExtractor):  # SB3 transposes only uint8 images
        def __init__(self, space: spaces.Box) -> None:
            super().__init__(space, 16 * 7 * 10)
            self.convolution = torch.nn.Conv2d(4, 16, 8, stride=8)

        def forward(self, stacks: torch.Tensor) -> torch.Tensor:
            return self.convolution(stacks[:, ::4, ::4].permute(0, 3, 1, 2)).relu().flatten(1)

    screen = spaces.Box(0, 1, (240, 320, 1), np.float32)
    server = distributed.PolicyServer(screen, spaces.MultiDiscrete([2] * 9), port=0, wait_timeout=300)
    code = f"from benchmarks.distributed import game; game({server.address!r})"
    with subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE) as client:
        with closing(server):
            model = PPO(
                "CnnPolicy",
                VecFrameStack(server, 4),
                n_steps=steps,
                n_epochs=1,
                rollout_buffer_class=sb3buf.CompressedRolloutBuffer,
                policy_kwargs={"features_extractor_class": SmallCNN},
                seed=0,
                device="cpu",
            )
            before = model.policy.parameters_to_vector()
            with lab.MemoryTrace() as trace:
                model.learn(steps)
        sent = json.loads(client.communicate()[0])
    buffer: Any = model.rollout_buffer
    report = buffer.memory_report()
    newest = (zlib.crc32(buffer.observations[step][..., -1].tobytes()) for step in range(steps))
    return {
        "stock buffer, bytes": report.uncompressed,
        "our buffer, bytes": report.stored,
        "times smaller": round(report.ratio, 1),
        "growth of the server's resident memory, bytes": trace.grown[-1],
        "raw frame, bytes": 240 * 320 * 4,
        "sent a frame, bytes": round(sent["sent"] / len(sent["checksums"])),
        "frames exact": sum(ours == theirs for ours, theirs in zip(newest, sent["checksums"], strict=False)),
        "weights changed": not np.array_equal(before, model.policy.parameters_to_vector()),
        "client loaded": ", ".join(sent["loaded"]) or "neither torch, SB3 nor Ray",
    }


def _chunks(name: str, steps: int) -> Iterator[list[Any]]:
    """A workload as RLlib's env runner would deliver it, four steps of each env at a time."""
    from ray.rllib.env.single_agent_episode import SingleAgentEpisode

    running: dict[int, Any] = {}
    for step in envs.workload(name, steps):
        chunks = []
        for env, done in enumerate(step.done.tolist()):
            episode = running.pop(env, None)
            if episode is None:
                episode = SingleAgentEpisode()
                episode.add_env_reset(step.obs[env])
            episode.add_env_step(step.next_obs[env], step.action[env], step.reward[env], terminated=done)
            ready = done or len(episode) == 4
            if not done:
                running[env] = episode.cut() if ready else episode
            if ready:
                chunks.append(episode.to_numpy())
        if chunks:
            yield chunks


def rllib(shrink: int) -> Iterator[Row]:
    """The bytes of observations in RLlib's EpisodeReplayBuffer and in ours, filled with the same episodes."""
    from ray.rllib.utils.replay_buffers import EpisodeReplayBuffer

    for name, all_steps in (("masks", 4096), ("MsPacman", 10_000)):
        steps = max(all_steps // shrink, 4)
        capacity = 4 * steps
        stock = EpisodeReplayBuffer(capacity, batch_length_T=0)
        ours = distributed.CompressedEpisodeReplayBuffer(capacity, batch_length_T=0)
        for chunks in _chunks(name, steps):
            stock.add(chunks)
            ours.add(chunks)
        held = sum(episode.observations.data.nbytes for episode in stock.episodes)
        yield {"Data": name, "Steps": len(ours), "RLlib's, MB": float(held), "Ours, MB": float(ours.observation_nbytes)}


def remote(shrink: int) -> Iterator[Row]:
    steps = max(10_240 // shrink, 2)
    figures = remote_figures(steps)
    if figures["frames exact"] != steps:
        raise RuntimeError("the buffer's frames are not those that the game sent")
    yield {
        "A raw frame, B": figures["raw frame, bytes"],
        "Sent, B": figures["sent a frame, bytes"],
        "Stock buffer, MB": float(figures["stock buffer, bytes"]),
        "Ours, MB": float(figures["our buffer, bytes"]),
        "Process, MB": float(figures["growth of the server's resident memory, bytes"]),
    }
