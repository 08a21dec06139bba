"""Policies as safetensors weights and a JSON description: loading one runs no code from the file."""

import hashlib
from typing import Any

import numpy as np
import safetensors.torch
import torch
from gymnasium import spaces
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.utils import get_device

from sb3buf.hub._agents import ALGORITHMS, policy_kwargs
from sb3buf.hub._files import Folder, data_folder, read_record, record_path, weights_path
from sb3buf.hub._names import agent_name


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
    agent, root = agent_name(agent), data_folder(folder)
    if agent not in ALGORITHMS:
        raise ValueError(f"the {agent} agent has no model; choose from {', '.join(ALGORITHMS)}")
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
            **policy_kwargs(),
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


def _acting(policy: BasePolicy) -> dict[str, torch.nn.Parameter]:
    """Each parameter once, without DQN's target network, which only training reads."""
    return {name: p for name, p in policy.named_parameters() if not name.startswith("q_net_target.")}
