"""One small pickle for each class or function of ours that a user's pickle may name by its module path.

`python tests/named_samples.py FORMAT` stores those that the format's folder lacks, as the sb3buf that is imported
writes them. It never replaces one. They are gzipped, since each holds its space's bounds.
"""

import gzip
import sys

import cloudpickle
import numpy as np
import samples
import torch as th
from gymnasium import spaces
from oracle import ACTIONS, step
from stable_baselines3 import DQN
from toys import Masks

import sb3buf

IMAGE = spaces.Box(0, 255, (3, 24, 40), np.uint8)
STEPS = 4
CONTRIB = ["Maskable", "MaskableDict", "Recurrent", "RecurrentDict"]


def contrib_rollout(kind):
    from sb3_contrib.common.recurrent.type_aliases import RNNStates

    is_keyed = kind.endswith("Dict")
    space = spaces.Dict(view=IMAGE) if is_keyed else IMAGE
    buffer_class = getattr(sb3buf, f"Compressed{kind.removesuffix('Dict')}RolloutBuffer")
    if kind.startswith("Maskable"):
        buffer = buffer_class(STEPS, space, ACTIONS, "cpu", n_envs=2)
        extra = {"action_masks": np.ones((2, 5), bool)}
    else:
        buffer = buffer_class(STEPS, space, ACTIONS, (STEPS, 1, 2, 3), "cpu", n_envs=2)
        state = th.ones(1, 2, 3), th.zeros(1, 2, 3)
        extra = {"lstm_states": RNNStates(state, state)}
    for time in range(STEPS):
        observation = {"view": samples.stack(time)} if is_keyed else samples.stack(time)
        buffer.add(*step(observation, 2), **extra)
    return buffer


def episode():
    from ray.rllib.env.single_agent_episode import SingleAgentEpisode

    frames = [samples.picture(time) for time in range(STEPS + 1)]
    return SingleAgentEpisode(
        "only", observations=frames, actions=[1] * STEPS, rewards=[0.5] * STEPS, terminated=True, len_lookback_buffer=0
    )


def episodes(kind):
    import sb3buf.distributed

    buffer = getattr(sb3buf.distributed, f"Compressed{kind}EpisodeReplayBuffer")(50)
    buffer.add([episode()])
    return buffer


def rllib_classes():
    """An algorithm's checkpoint holds its class, and its config holds the buffer's."""
    import sb3buf.distributed as module

    return [module.DQNWithReplay, module.CompressedEpisodeReplayBuffer, module.CompressedPrioritizedEpisodeReplayBuffer]


def replaced_arrays():
    buffer = samples.replay("replay")
    buffer.observations = np.array(buffer.observations) // 2
    buffer.next_observations = sb3buf.CompressedArray.from_array(np.array(buffer.next_observations) + 1)
    return buffer


def own_class():
    class Mine(sb3buf.CompressedReplayBuffer):
        pass

    return samples.replay("replay", buffer=Mine(20, IMAGE, spaces.MultiDiscrete([3, 99]), "cpu", 2))


def whole_model(algorithm):
    settings = {"buffer_size": 20, "policy_kwargs": {"net_arch": []}, "seed": 0, "device": "cpu"}
    model = algorithm("MlpPolicy", Masks(), **settings)
    model.env = None
    frames = np.arange(2 * 144, dtype=np.uint8).reshape(2, 1, 1, 12, 12) % 4
    model.replay_buffer.add(frames[0], frames[1], np.ones(1), np.ones(1), np.zeros(1), [{}])
    return model


BUILDERS = {
    **{kind.lower(): lambda kind=kind: contrib_rollout(kind) for kind in CONTRIB},
    "dataset": lambda: samples.trajectory().as_dataset(2),
    "episodes": lambda: episodes(""),
    "prioritized-episodes": lambda: episodes("Prioritized"),
    "episodes-state": lambda: episodes("").get_state(),
    "rllib-classes": rllib_classes,
    "replaced-arrays": replaced_arrays,
    "own-class": own_class,
    "compressed-dqn": lambda: whole_model(sb3buf.compressed(DQN)),
    "prioritized-dqn": lambda: whole_model(sb3buf.PrioritizedDQN),
}

if __name__ == "__main__":
    folder = samples.FORMATS[int(sys.argv[1]) - 1]
    for name, build in BUILDERS.items():
        path = folder / f"{name}.pkl.gz"
        if path.exists():
            continue
        try:
            pickled = cloudpickle.dumps(build(), protocol=4)
        except Exception as error:  # a release that lacks the feature has nothing to store
            print(f"{name}: {error!r}")
            continue
        path.write_bytes(gzip.compress(pickled, mtime=0))
