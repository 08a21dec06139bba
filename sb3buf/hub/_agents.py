"""The hub's agents: stock SB3 models and their hyperparameters."""

from typing import Any

from stable_baselines3 import DQN, PPO
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv

from sb3buf.envs import DoomEnv, MaskCNN
from sb3buf.hub._names import agent_name, task_name, whole_number
from sb3buf.hub._rewards import LearnerReward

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


def policy_kwargs() -> dict[str, Any]:
    return {"features_extractor_class": MaskCNN, "net_arch": []}


def build_model(agent: str, env_id: str, seed: int = 0, **overrides: Any) -> BaseAlgorithm:
    """The untrained, stock SB3 model that ``train`` starts from, on four envs of masks.

    ``overrides`` go to the algorithm's constructor. ``model.env.close()`` stops the games.
    """
    agent, task, seed = agent_name(agent), task_name(env_id), whole_number("seed", seed, 0)
    if agent not in ALGORITHMS:
        raise ValueError(f"the {agent} agent has no model; choose from {', '.join(ALGORITHMS)}")
    env = DummyVecEnv([lambda: LearnerReward(Monitor(DoomEnv(task)), task)] * N_ENVS)
    arguments = {"policy_kwargs": policy_kwargs(), "device": "cpu", **HYPERPARAMETERS[agent], **overrides}
    try:
        model = ALGORITHMS[agent]("CnnPolicy", env, seed=seed, **arguments)
    except BaseException:
        env.close()
        raise
    env.seed(seed * N_ENVS)  # SB3 gives env i seed + i, so consecutive seeds would share three games
    if not (model.verbose or model.tensorboard_log):
        model.set_logger(Logger(None, []))  # SB3's default leaves an empty folder behind at each learn()
    return model
