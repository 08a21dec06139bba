"""A run that is stopped and resumed, and ends on the very weights of one that was never stopped."""

import pickle
import random
import tempfile
from pathlib import Path

import numpy as np
import torch as th
from stable_baselines3 import DQN
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env

import sb3buf

STEPS, CRASH_AT = 400, 200
SETTINGS = {"buffer_size": 300, "learning_starts": 50, "n_steps": 3, "target_update_interval": 70, "seed": 0}
CompressedDQN = sb3buf.compressed(DQN)


def save(model: DQN, folder: Path) -> None:
    """Beside what SB3 saves, a run depends on its envs and on four random generators."""
    model.save(folder / "model")
    model.save_replay_buffer(folder / "buffer")
    generators = random.getstate(), np.random.get_state(), th.get_rng_state(), model.action_space.np_random
    (folder / "world.pkl").write_bytes(pickle.dumps((model.env, generators)))


def load(folder: Path) -> DQN:
    env, (python, numpy, torch, actions) = pickle.loads((folder / "world.pkl").read_bytes())
    model = CompressedDQN.load(folder / "model", env, device="cpu", force_reset=False)
    model.load_replay_buffer(folder / "buffer", truncate_last_traj=False)  # the episodes go on
    random.setstate(python)  # last, since loading seeds them all again
    np.random.set_state(numpy)
    th.set_rng_state(torch)
    model.action_space.np_random.bit_generator.state = actions.bit_generator.state
    return model


class SaveAndCrash(BaseCallback):
    def __init__(self, folder: Path) -> None:
        super().__init__()
        self.folder = folder

    def _on_rollout_start(self) -> None:
        """Here each step so far is stored and trained on. In ``_on_step``, the newest is neither."""
        if self.model.num_timesteps == CRASH_AT:
            save(self.model, self.folder)

    def _on_step(self) -> bool:
        return self.num_timesteps < CRASH_AT + 20


def start(algorithm: type[DQN]) -> DQN:
    return algorithm("MlpPolicy", make_vec_env("CartPole-v1", 2), device="cpu", **SETTINGS)


def finish(model: DQN) -> th.Tensor:
    model.learn(STEPS - model.num_timesteps, reset_num_timesteps=False)
    return th.nn.utils.parameters_to_vector(model.policy.parameters())


if __name__ == "__main__":
    never_stopped = finish(start(DQN))
    with tempfile.TemporaryDirectory() as name:
        start(CompressedDQN).learn(STEPS, SaveAndCrash(folder := Path(name)))
        assert th.equal(finish(load(folder)), never_stopped)

        usual = CompressedDQN.load(folder / "model", make_vec_env("CartPole-v1", 2), device="cpu")
        usual.load_replay_buffer(folder / "buffer")
        assert not th.equal(finish(usual), never_stopped)
    print("The resumed run ends on the weights of stock SB3's unbroken run. The usual resume does not.")
