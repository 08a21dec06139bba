"""The hub's agents: stock SB3 models, the reward that they learn from, and their saved policies.

A policy is saved as safetensors weights and a JSON description, so loading one runs no code from the file.
"""

from copy import deepcopy
from hashlib import sha256
from typing import Any

import gymnasium as gym
import numpy as np
import safetensors.torch
import torch
from gymnasium import spaces
from stable_baselines3 import DQN, PPO
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.utils import get_device
from stable_baselines3.common.vec_env import DummyVecEnv

from sb3buf.envs import DoomEnv, MaskCNN
from sb3buf.envs.views import Views, view_names, views_space
from sb3buf.hub._runs import Folder, Summary, agent_name, data_folder, read_summary, summary_path, task_name
from sb3buf.storage.inputs import check_count

_ALGORITHMS: dict[str, Any] = {"ppo": PPO, "dqn": DQN}
_POLICY_KWARGS = {"features_extractor_class": MaskCNN, "net_arch": []}
HYPERPARAMETERS: dict[str, dict[str, float]] = {
    "ppo": {
        "learning_rate": 7e-4,
        "n_steps": 128,
        "batch_size": 64,
        "n_epochs": 3,
        "ent_coef": 0.01,
    },
    "dqn": {
        "learning_rate": 5e-4,
        "buffer_size": 50_000,
        "learning_starts": 1_000,
        "batch_size": 32,
        "train_freq": 2,
        "n_steps": 5,
        "target_update_interval": 1_000,
        "exploration_fraction": 0.3,
        "exploration_final_eps": 0.05,
    },
}
N_ENVS = 4

# The scenarios whose rewards count in hundreds.
_LARGE_REWARDS = (
    "basic",
    "deadly_corridor",
    "health_gathering",
    "health_gathering_supreme",
    "rocket_basic",
    "simpler_basic",
    "take_cover",
)


def build_model(agent: str, env_id: str, seed: int = 0, observation: Views = "mask", **overrides: Any) -> BaseAlgorithm:
    """The untrained, stock SB3 model that ``train`` starts from, on four envs.

    ``overrides`` go to the algorithm's constructor. ``model.env.close()`` stops the games.
    """
    agent = _learner_name(agent)
    task = task_name(env_id)
    check_count(seed, "seed", least=0)
    seed = int(seed)
    views = view_names(observation)  # as a tuple, with which even the screen alone has its channels first
    env = DummyVecEnv([lambda: LearnerReward(Monitor(DoomEnv(task, views)), task)] * N_ENVS)
    arguments = {"policy_kwargs": deepcopy(_POLICY_KWARGS), "device": "cpu", **HYPERPARAMETERS[agent], **overrides}
    try:
        model = _ALGORITHMS[agent]("CnnPolicy", env, seed=seed, **arguments)
    except BaseException:
        env.close()
        raise
    env.seed(seed * N_ENVS)  # SB3 gives env i seed + i, so consecutive seeds would share three games
    if not (model.verbose or model.tensorboard_log):
        model.set_logger(Logger(None, []))  # SB3's default leaves an empty folder behind at each learn()
    return model


class LearnerReward(gym.Wrapper):
    """Scales rewards to about 1, and in health gathering pays 1 for each medikit.

    There the game pays only for survival. A mask does not show health, and without the bonus a short
    PPO run does no better than standing still. All that the hub reports is in the game's own units.
    """

    def __init__(self, env: gym.Env, task: str) -> None:
        super().__init__(env)
        self._task = task

    def reset(self, **kwargs: Any) -> tuple[np.ndarray, dict]:
        obs, info = self.env.reset(**kwargs)
        self._last_info = info
        return obs, info

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict]:
        obs, reward, terminated, truncated, info = self.env.step(action)
        reward = float(reward)
        if self._task in _LARGE_REWARDS:
            reward *= 0.01
        if self._task.startswith("health_gathering") and info["HEALTH"] > self._last_info["HEALTH"]:
            reward += 1
        self._last_info = info
        return obs, reward, terminated, truncated, info


def pack_policy(policy: BasePolicy) -> tuple[bytes, Summary]:
    """A policy's weights, and the description from which ``load_model`` rebuilds it."""
    weights = safetensors.torch.save(_acting_weights(policy))
    return weights, {
        "shape": policy.observation_space.shape,
        "actions": spaces.flatdim(policy.action_space),
        "sha256": sha256(weights).hexdigest(),
    }


def load_model(
    agent: str,
    env_id: str,
    seed: int = 0,
    device: torch.device | str = "cpu",
    folder: Folder = None,
    observation: Views = "mask",
) -> BasePolicy:
    """A trained SB3 policy, ready for ``predict``. The shipped ones are those of seed 0.

    :param agent: ``"ppo"`` or ``"dqn"``.
    :param env_id: the scenario that it was trained on, as ``"basic"`` or ``"sb3buf/basic-v0"``.
    :param folder: where :func:`train` saved your own runs; by default the shipped ones.
    :param observation: what the agent saw.
    """
    agent = _learner_name(agent)
    root = data_folder(folder)
    summary = summary_path(root, agent, env_id, seed, observation)
    path = summary.with_suffix(".safetensors")
    if not path.is_file():
        held = sorted(other.relative_to(root / "runs").as_posix() for other in root.glob("runs/**/*.safetensors"))
        raise FileNotFoundError(
            f"{root} has no {agent} model for {env_id} with seed {seed}; it has {', '.join(held) or 'no models'}"
        )
    description = read_summary(summary).get("policy", {})
    weights = path.read_bytes()
    if description.get("sha256") != sha256(weights).hexdigest():
        raise ValueError(f"{path} is damaged, or is not the file that {summary.name} describes")

    _, height, width = description["shape"]
    space = views_space(observation, height, width)
    actions: spaces.Space = spaces.Discrete(description["actions"])
    policy_class = _ALGORITHMS[agent].policy_aliases["CnnPolicy"]
    with torch.random.fork_rng(devices=[]):  # the initial weights must not use up the caller's seed
        policy = policy_class(space, actions, lr_schedule=lambda _: 0.0, **deepcopy(_POLICY_KWARGS))
    tensors = safetensors.torch.load(weights)
    if _shapes(tensors) != _shapes(_acting_weights(policy)):
        raise ValueError(f"{path} does not fit this version's {agent} network")
    policy.load_state_dict(tensors, strict=False)  # the file names a shared layer only once
    if agent == "dqn":
        policy.q_net_target.load_state_dict(policy.q_net.state_dict())
    policy.set_training_mode(False)
    return policy.to(get_device(device))


def _learner_name(agent: str) -> str:
    name = agent_name(agent)
    if name not in _ALGORITHMS:
        raise ValueError(f"the {name} agent has no model; choose from {', '.join(_ALGORITHMS)}")
    return name


def _acting_weights(policy: BasePolicy) -> dict[str, torch.Tensor]:
    """Each parameter once, without DQN's target network, which only training reads."""
    return {name: weight.data for name, weight in policy.named_parameters() if not name.startswith("q_net_target.")}


def _shapes(weights: dict[str, torch.Tensor]) -> dict[str, torch.Size]:
    return {name: weight.shape for name, weight in weights.items()}
