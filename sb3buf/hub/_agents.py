"""The hub's agents: stock SB3 models, the reward that they learn from, and their saved policies.

A policy is saved as safetensors weights and a JSON description, so loading one runs no code from the file.
"""

import hashlib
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
from sb3buf.hub._catalogue import (
    Folder,
    agent_name,
    data_folder,
    read_record,
    record_path,
    task_name,
    weights_path,
    whole_number,
)

ALGORITHMS: dict[str, Any] = {"ppo": PPO, "dqn": DQN}
HYPERPARAMETERS: dict[str, dict[str, Any]] = {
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

_REWARD_SCALES = {
    "basic": 0.01,
    "deadly_corridor": 0.01,
    "health_gathering": 0.01,
    "health_gathering_supreme": 0.01,
    "rocket_basic": 0.01,
    "simpler_basic": 0.01,
    "take_cover": 0.01,
}
_MEDIKIT_BONUS = 1.0


def _policy_kwargs() -> dict[str, Any]:
    return {"features_extractor_class": MaskCNN, "net_arch": []}


def build_model(agent: str, env_id: str, seed: int = 0, **overrides: Any) -> BaseAlgorithm:
    """The untrained, stock SB3 model that ``train`` starts from, on four envs of masks.

    ``overrides`` go to the algorithm's constructor. ``model.env.close()`` stops the games.
    """
    agent, task, seed = _learner_name(agent), task_name(env_id), whole_number("seed", seed, 0)
    env = DummyVecEnv([lambda: LearnerReward(Monitor(DoomEnv(task)), task)] * N_ENVS)
    arguments = {"policy_kwargs": _policy_kwargs(), "device": "cpu", **HYPERPARAMETERS[agent], **overrides}
    try:
        model = ALGORITHMS[agent]("CnnPolicy", env, seed=seed, **arguments)
    except BaseException:
        env.close()
        raise
    env.seed(seed * N_ENVS)  # SB3 gives env i seed + i, so consecutive seeds would share three games
    if not (model.verbose or model.tensorboard_log):
        model.set_logger(Logger(None, []))  # SB3's default leaves an empty folder behind at each learn()
    return model


class LearnerReward(gym.Wrapper):
    """Scales rewards to about 1, and in health gathering pays for each medikit.

    There the game pays only for survival. A mask does not show health, and without the bonus a short
    PPO run does no better than standing still. All that the hub reports is in the game's own units.
    """

    def __init__(self, env: gym.Env, task: str) -> None:
        super().__init__(env)
        self._scale = _REWARD_SCALES.get(task, 1.0)
        self._bonus = _MEDIKIT_BONUS if task.startswith("health_gathering") else 0.0
        self._health = 0.0

    def reset(self, **kwargs: Any) -> tuple[Any, dict[str, Any]]:
        obs, info = self.env.reset(**kwargs)
        self._health = info.get("HEALTH", 0.0)
        return obs, info

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        obs, reward, terminated, truncated, info = self.env.step(action)
        before, self._health = self._health, info.get("HEALTH", 0.0)
        shaped = float(reward) * self._scale + self._bonus * (self._health > before)
        return obs, shaped, terminated, truncated, info


def pack_policy(policy: BasePolicy) -> tuple[bytes, dict[str, Any]]:
    """A policy's weights, and the description from which ``load_model`` rebuilds it."""
    space, actions = policy.observation_space, policy.action_space
    assert isinstance(space, spaces.Box) and isinstance(actions, spaces.Discrete)
    weights = safetensors.torch.save({name: p.detach().cpu() for name, p in _acting(policy).items()})
    return weights, {
        "shape": list(space.shape),
        "classes": int(space.high.max()) + 1,
        "actions": int(actions.n),
        "sha256": hashlib.sha256(weights).hexdigest(),
    }


def load_model(
    agent: str, env_id: str, seed: int = 0, device: torch.device | str = "cpu", folder: Folder = None
) -> BasePolicy:
    """A trained SB3 policy, ready for ``predict``. The shipped ones are those of seed 0.

    :param agent: ``"ppo"`` or ``"dqn"``.
    :param env_id: the scenario that it was trained on, as ``"basic"`` or ``"sb3buf/basic-v0"``.
    :param folder: where :func:`train` saved your own runs; by default the shipped ones.
    """
    agent, root = _learner_name(agent), data_folder(folder)
    path = record_path(root, agent, env_id, seed)
    if not (path.is_file() and weights_path(path).is_file()):
        held = [p.relative_to(root / "runs").with_suffix("") for p in root.glob("runs/*/*/*.safetensors")]
        raise FileNotFoundError(
            f"{root} has no {agent} model for {env_id} with seed {seed}; "
            f"it has {', '.join(sorted(p.as_posix() for p in held)) or 'no models'}"
        )
    description, weights = read_record(path).get("policy"), weights_path(path).read_bytes()
    if not isinstance(description, dict) or description.get("sha256") != hashlib.sha256(weights).hexdigest():
        raise ValueError(f"{weights_path(path)} is damaged, or is not the file that {path.name} describes")

    with torch.random.fork_rng(devices=[]):  # the initial weights must not use up the caller's seed
        policy = ALGORITHMS[agent].policy_aliases["CnnPolicy"](
            spaces.Box(0, description["classes"] - 1, tuple(description["shape"]), np.uint8),
            spaces.Discrete(description["actions"]),
            lambda _: 0.0,
            **_policy_kwargs(),
        )
    tensors, parameters = safetensors.torch.load(weights), _acting(policy)
    if {name: t.shape for name, t in tensors.items()} != {name: p.shape for name, p in parameters.items()}:
        raise ValueError(f"{weights_path(path)} does not fit this version's {agent} network")
    with torch.no_grad():
        for name, parameter in parameters.items():
            parameter.copy_(tensors[name])
    if agent == "dqn":
        policy.q_net_target.load_state_dict(policy.q_net.state_dict())
    policy.set_training_mode(False)
    return policy.to(get_device(device))


def _learner_name(agent: str) -> str:
    if (name := agent_name(agent)) not in ALGORITHMS:
        raise ValueError(f"the {name} agent has no model; choose from {', '.join(ALGORITHMS)}")
    return name


def _acting(policy: BasePolicy) -> dict[str, torch.nn.Parameter]:
    """Each parameter once, without DQN's target network, which only training reads."""
    return {name: p for name, p in policy.named_parameters() if not name.startswith("q_net_target.")}
